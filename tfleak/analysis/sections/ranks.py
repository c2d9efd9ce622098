"""Joins the ranks of one job, and points at those that differ."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median_low

from tfleak.analysis.arbiter import Judgement, threat
from tfleak.analysis.diagnosis import Diagnosis
from tfleak.analysis.forecast import nodes, request
from tfleak.analysis.policy import DEFAULT
from tfleak.report import Finding, RankRow, Report, Verdict
from tfleak.report.notes import MissingRanks, list_ranks
from tfleak.report.words import size

_UNUSUAL_PEAK_FACTOR = 1.25  # ranks that do the same work peak within this factor of the median
_FITS_FROM_BEST_TO_WORST = (True, None, False)


def report_for_run(diagnosis: Diagnosis) -> Report:
    """Return the report of one run, which may be a rank that shares its limit with unseen ones."""
    [judged] = request.recommend(nodes.judge_shared_limits([diagnosis]))
    return judged.report


def report_for_ranks(diagnoses: Mapping[int, Diagnosis], expected: int | None = None) -> Report:
    """Return the worst rank's report, with every rank's findings, notes and GPUs.

    `diagnoses` is by rank, and `expected` is how many ranks the job had.
    """
    judged = request.recommend(nodes.judge_shared_limits(list(diagnoses.values())))
    by_rank = dict(zip(diagnoses, judged, strict=True))

    rows, findings, gpus = [], [], []
    for rank in sorted(by_rank):
        draft = by_rank[rank].draft
        rows += draft.ranks or [_row_from_report(rank, draft)]
        gpus += [replace(gpu, rank=rank) for gpu in draft.gpus]
        for finding in draft.findings:
            findings.append(replace(finding, rank=rank) if finding.rank is None else finding)

    notes = [note for diagnosis in judged for note in diagnosis.draft.notes]
    missing = [rank for rank in range(expected or 0) if rank not in by_rank]
    if missing and expected:
        notes.append(MissingRanks(tuple(missing), expected))

    worst = min(sorted(by_rank), key=lambda rank: _worst_first(by_rank[rank].draft))
    shown = by_rank[worst]
    is_running = any(diagnosis.draft.run.is_running for diagnosis in judged)
    draft = replace(
        shown.draft,
        findings=sorted(findings, key=threat),
        gpus=gpus,
        notes=list(dict.fromkeys(notes)),
        shown_rank=worst,
        run=replace(shown.draft.run, is_running=is_running),
    )
    merged = _take_worst_forecast(replace(shown, draft=draft), by_rank)
    return add_rank_table(merged, rows).report


def _worst_first(report: Report) -> tuple[object, ...]:
    """Return a sort key: by the worst finding, then by other trouble, then by the highest peak."""
    first_finding = threat(report.findings[0]) if report.findings else (len(Verdict), 0.0)
    return (
        first_finding,
        report.run.end != "oom-killed",
        report.stall is None,
        report.verdict is not Verdict.INCONCLUSIVE,
        -(report.run.peak_host_bytes or 0),
    )


def _take_worst_forecast(merged: Diagnosis, by_rank: Mapping[int, Diagnosis]) -> Diagnosis:
    """Give the job the answer of the rank that fits least, since it fits only if all of them do."""

    def severity(diagnosis: Diagnosis) -> int:
        return _FITS_FROM_BEST_TO_WORST.index(diagnosis.forecast.fits)

    rank = max(sorted(by_rank), key=lambda rank: severity(by_rank[rank]))
    if severity(by_rank[rank]) <= severity(merged):
        return merged
    worst = by_rank[rank].forecast
    sentences = [sentence for sentence in (worst.summary, worst.gpu_summary) if sentence]
    if sentences:
        summary = f"In rank {rank}: {' '.join(sentences)}"
    else:
        summary = f"Can't tell if rank {rank} fits."
    forecast = replace(merged.forecast, fits=worst.fits, summary=summary)
    draft = replace(merged.draft, forecast=forecast)
    return replace(merged, draft=draft, is_forecast_overruled=True)


def _row_from_report(rank: int, report: Report) -> RankRow:
    run = report.run
    return RankRow(
        rank=rank,
        host=run.host,
        verdict=report.verdict,
        steps=run.steps,
        peak_host_bytes=run.peak_host_bytes,
        end=run.end,
    )


def rows_in_one_recording(
    judgements: Sequence[Judgement], findings: Sequence[Finding]
) -> list[RankRow]:
    """Return a row for each rank that one tfleak watched, as when it started their launcher."""
    by_rank: dict[int, list[Judgement]] = {}
    for judgement in judgements:
        rank = judgement.breakdown.space.process.rank
        if rank is not None:
            by_rank.setdefault(rank, []).append(judgement)
    rows = []
    for rank, own in sorted(by_rank.items()):
        samples = []
        for judgement in own:
            samples += judgement.breakdown.space.process.timeline.samples
        rows.append(
            RankRow(
                rank=rank,
                verdict=_rank_verdict(rank, own, findings),
                steps=max(sample.steps for sample in samples),
                peak_host_bytes=max(sample.rss or 0 for sample in samples) or None,
            )
        )
    return rows


def _rank_verdict(rank: int, own: Sequence[Judgement], findings: Sequence[Finding]) -> Verdict:
    for finding in findings:  # the worst comes first
        if finding.rank == rank:
            return finding.verdict
    if any(judgement.doubts for judgement in own):
        return Verdict.INCONCLUSIVE
    for judgement in own:
        if any(phase.long_enough for phase in judgement.breakdown.space.process.phases):
            return Verdict.HEALTHY
    return Verdict.INCONCLUSIVE


def add_rank_table(diagnosis: Diagnosis, rows: Sequence[RankRow]) -> Diagnosis:
    """If there are several ranks, add their rows, merge their findings and say which differ."""
    if len(rows) < 2:
        return diagnosis
    findings = _merge_findings_across_ranks(diagnosis.draft.findings)
    differences = _find_differences(rows, findings)
    table = [replace(row, differs=differences.get(row.rank)) for row in rows]
    return replace(
        diagnosis,
        draft=replace(diagnosis.draft, findings=findings, ranks=table),
        rank_summary=_summarize_differences(differences, len(rows), findings),
    )


def _merge_findings_across_ranks(findings: Sequence[Finding]) -> list[Finding]:
    """Return the first finding of each fault, with all the ranks that have that fault."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        # Each rank may have a GPU with another number.
        key = (finding.kind, finding.file, finding.line, finding.device == "host")
        first = merged.get(key, replace(finding, ranks=[]))
        ranks = finding.ranks or [finding.rank or 0]
        merged[key] = replace(first, ranks=sorted({*first.ranks, *ranks}))
    return list(merged.values())


def _find_differences(rows: Sequence[RankRow], findings: Sequence[Finding]) -> dict[int, str]:
    """Map each rank that differs from the others to a clause that says how."""
    differences: dict[int, str] = {}
    for finding in findings:
        if len(finding.ranks) < len(rows):
            what = "leak" if finding.verdict is Verdict.LEAK else "finding"
            where = f" at {finding.file}:{finding.line}" if finding.file else ""
            for rank in finding.ranks:
                differences.setdefault(rank, f"the others do not have the {what}{where}")

    killed = sum(row.end == "oom-killed" for row in rows)
    usual_peak = median_low(row.peak_host_bytes or 0 for row in rows)
    highest_usual = max(_UNUSUAL_PEAK_FACTOR * usual_peak, usual_peak + DEFAULT.least_retained)
    for row in rows:
        if row.end == "oom-killed" and killed < len(rows):
            who = "it alone" if killed == 1 else "they"
            differences.setdefault(row.rank, f"{who} ran out of memory")
        elif (row.peak_host_bytes or 0) > highest_usual:
            differences.setdefault(row.rank, f"the usual peak is only {size(usual_peak)}")
    return differences


def _summarize_differences(
    differences: Mapping[int, str], count: int, findings: Sequence[Finding]
) -> str:
    """Name the ranks that differ as the worst finding's rank does, or else in the commonest way."""
    if not differences:
        return f"All {count} ranks are alike."
    [(difference, _)] = Counter(differences.values()).most_common(1)
    if findings:
        difference = differences.get(findings[0].rank or 0, difference)
    ranks = [rank for rank in differences if differences[rank] == difference]
    verb = "differs" if len(ranks) == 1 else "differ"
    return f"{list_ranks(ranks)} of {count} {verb}: {difference}."
