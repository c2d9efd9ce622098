"""Joins the ranks of one job, and points at those that differ."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median_low

from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.findings import threat
from tfleak.analysis.policy import DEFAULT
from tfleak.analysis.sections import nodes
from tfleak.report import Finding, Forecast, RankRow, Report, Verdict
from tfleak.report.words import size


def merge(reports: Mapping[int, Report], expected: int | None = None) -> Report:
    """Return the worst rank's report, with every rank's findings and GPUs."""
    reports = dict(zip(reports, nodes.judge_shared_limits([*reports.values()]), strict=True))
    rows = [
        row
        for rank, report in sorted(reports.items())
        for row in report.ranks or [_row(rank, report)]
    ]
    findings = [
        replace(found, rank=rank if found.rank is None else found.rank)
        for rank, report in sorted(reports.items())
        for found in report.findings
    ]
    findings.sort(key=threat)

    def badness(rank: int) -> tuple[object, ...]:
        report = reports[rank]
        first = threat(report.findings[0]) if report.findings else (len(Verdict), 0.0)
        unwell = (
            report.run.end == "oom-killed",
            bool(report.stall),
            report.verdict == "inconclusive",
        )
        return first, *(not sign for sign in unwell), -(report.run.peak_host_bytes or 0)

    worst = min(sorted(reports), key=badness)
    notes = [note for report in reports.values() for note in report.notes]
    missing = sorted(set(range(expected or 0)) - set(reports))
    if missing:
        notes.append(f"{_listed(missing)} of {expected} left no recording here.")
    merged = replace(
        reports[worst],
        findings=findings,
        gpus=[
            replace(gpu, rank=rank)
            for rank, report in sorted(reports.items())
            for gpu in report.gpus
        ],
        notes=list(dict.fromkeys(notes)),
        shown_rank=worst,
        run=replace(reports[worst].run, is_running=any(r.run.is_running for r in reports.values())),
    )
    return with_ranks(_with_worst_forecast(merged, reports), rows)


def _with_worst_forecast(merged: Report, reports: Mapping[int, Report]) -> Report:
    """Give the job the answer of the rank that fits least, since it fits only if all of them do."""

    def doubt(report: Report) -> int:
        return (True, None, False).index(report.forecast.fits if report.forecast else None)

    shown = merged.forecast
    rank = max(sorted(reports), key=lambda rank: doubt(reports[rank]))
    if shown is None or doubt(reports[rank]) <= doubt(merged):
        return merged
    worst = reports[rank].forecast or Forecast(summary="")
    said = worst.summary
    if worst.gpu_summary:
        said = f"{said} {worst.gpu_summary}"
    summary = f"In rank {rank}: {said}" if said else f"Can't tell if rank {rank} fits."
    headline, details = merged.headline, [text for text in merged.details if text != shown.summary]
    if shown.summary and shown.summary in headline:
        headline = headline.replace(shown.summary, summary)
    else:
        details.insert(0, summary)
    forecast = replace(shown, fits=worst.fits, summary=summary)
    return replace(merged, headline=headline, details=details, forecast=forecast)


def rows_of(judgements: Sequence[Judgement], findings: Sequence[Finding]) -> list[RankRow]:
    """For ranks that one tfleak started. Empty unless there are several."""
    by_rank: dict[int, list[Judgement]] = {}
    for each in judgements:
        if (rank := each.books.space.process.rank) is not None:
            by_rank.setdefault(rank, []).append(each)
    worst = {finding.rank: finding.verdict for finding in reversed(findings)}
    rows = []
    for rank, own in sorted(by_rank.items()):
        processes = [each.books.space.process for each in own]
        samples = [sample for process in processes for sample in process.timeline.samples]
        is_clear = any(phase.long_enough for process in processes for phase in process.phases)
        is_clear &= not any(each.doubts for each in own)
        rows.append(
            RankRow(
                rank=rank,
                verdict=worst.get(rank, Verdict.HEALTHY if is_clear else Verdict.INCONCLUSIVE),
                steps=max(sample.steps for sample in samples),
                peak_host_bytes=max(sample.rss or 0 for sample in samples) or None,
            )
        )
    return rows if len(rows) > 1 else []


def with_ranks(report: Report, rows: list[RankRow]) -> Report:
    """One finding for each fault, with the ranks that have it."""
    if len(rows) < 2:
        return report
    alike: dict[object, Finding] = {}
    for found in report.findings:
        key = (found.kind, found.file, found.line, found.device[:3])
        first = alike.get(key, replace(found, ranks=[]))
        alike[key] = replace(
            first, ranks=sorted({*first.ranks, *(found.ranks or [found.rank or 0])})
        )
    findings = list(alike.values())
    reasons = _differences(rows, findings)
    rows = [replace(row, differs=reasons.get(row.rank)) for row in rows]
    reason, _ = Counter(reasons.values()).most_common(1)[0] if reasons else (None, 0)
    reason = reasons.get(findings[0].rank or 0, reason) if findings else reason
    odd = [rank for rank, why in reasons.items() if why == reason]
    lead = f"All {len(rows)} ranks are alike."
    if odd:
        lead = f"{_listed(odd)} of {len(rows)} differ{'s' if len(odd) == 1 else ''}: {reason}."
    details = [line for line in report.details if not line.startswith(("Rank", "All "))]
    return replace(report, findings=findings, ranks=rows, details=[lead, *details])


def _row(rank: int, report: Report) -> RankRow:
    run = report.run
    return RankRow(
        rank=rank,
        host=run.host,
        verdict=report.verdict,
        steps=run.steps,
        peak_host_bytes=run.peak_host_bytes,
        end=run.end,
    )


def _differences(rows: Sequence[RankRow], findings: Sequence[Finding]) -> dict[int, str]:
    reasons: dict[int, str] = {}
    for found in (each for each in findings if len(each.ranks) < len(rows)):
        what = "leak" if found.verdict == "leak" else "finding"
        where = f" at {found.file}:{found.line}" if found.file else ""
        for rank in found.ranks:
            reasons.setdefault(rank, f"the others do not have the {what}{where}")
    usual = median_low(row.peak_host_bytes or 0 for row in rows)
    for row in rows:
        peak = row.peak_host_bytes or 0
        if row.end == "oom-killed" and any(other.end != row.end for other in rows):
            reasons.setdefault(
                row.rank,
                "it alone ran out of memory"
                if sum(o.end == row.end for o in rows) == 1
                else "they ran out of memory",
            )
        elif peak > max((1 + DEFAULT.tolerance) * usual, usual + DEFAULT.least_retained):
            reasons.setdefault(row.rank, f"the usual peak is only {size(usual)}")
    return reasons


def _listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:8]))}{more}"
