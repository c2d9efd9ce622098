"""Says what the findings mean for the job, or what a run without any has shown."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tfleak.analysis.accounts import segmenter
from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.model.long_calls import LongCall
from tfleak.analysis.model.phases import CLOCKS, Phase
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.timeline import minus
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.deletions import freed_but_resident
from tfleak.report import Finding, Forecast, Kind, Method, Run, Stall, Verdict
from tfleak.report.asides import WHAT_GREW
from tfleak.report.words import a, counted, duration, size

_MOST_REMARKS = 3
_ADVISED_STEPS = 20
_RAN_OUT = (Kind.LARGEST_AT_THE_END, Kind.POOL_EXHAUSTED)


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    headline: str
    details: list[str]


def decide(
    findings: Sequence[Finding],
    judgements: Sequence[Judgement],
    run: Run,
    pause: Stall | LongCall | None,
    forecast: Forecast,
) -> Answer:
    remarked = [(g, text) for each in judgements for g in each.harmless if (text := _remark(g))]
    remarks = [text for _, text in remarked]
    if not any(finding.verdict is Verdict.ALLOCATOR for finding in findings):
        hosts = (each.books for each in judgements if not each.books.space.pool)
        remarks += (text for books in hosts for text in freed_but_resident(books))
    if findings:
        answer = _of(findings[0], forecast)
        if answer.verdict is not Verdict.LEAK:
            remarks = [*(doubt.headline for doubt in _doubts(judgements)[:1]), *remarks]
    else:
        answer = _without_findings(judgements, run, pause, forecast.summary)
    if loaded := _describe_loaded_data(judgements, beside_findings=bool(findings)):
        answer = replace(answer, details=[loaded, *answer.details])
    if isinstance(pause, LongCall):
        answer = replace(answer, details=[pause.description, *answer.details])
    rest = [text for text in _fits(answer, findings, forecast) if text not in answer.headline]
    answer = replace(answer, details=[*rest, *answer.details])
    return replace(answer, details=answer.details + list(dict.fromkeys(remarks))[:_MOST_REMARKS])


def _fits(answer: Answer, findings: Sequence[Finding], forecast: Forecast) -> list[str]:
    """The forecast's sentences, without those that go without saying."""
    host, gpu = forecast.summary, forecast.gpu_summary
    is_unknown = not (forecast.peak_host_bytes or forecast.ahead) and forecast.fits is None
    if answer.verdict is Verdict.INCONCLUSIVE and is_unknown:
        return []
    if findings and findings[0].kind in _RAN_OUT:
        lacks = forecast.fits is False
        host = host if lacks and forecast.peak_host_bytes else ""
        gpu = gpu if lacks and forecast.peak_gpu_bytes else ""
    return [*filter(None, (host, gpu, forecast.batch_summary))]


def _describe_loaded_data(judgements: Sequence[Judgement], beside_findings: bool) -> str | None:
    """Name the growth that was excused as loaded data, unless there is too little to matter."""
    groups = [
        group
        for judgement in judgements
        for group in judgement.harmless
        if group.lead.explanation.is_loaded
    ]
    if not groups:
        return None
    policy = groups[0].lead.case.policy
    total = sum(group.fault.held for group in groups)
    if total < (policy.least_retained if beside_findings else policy.least_leak):
        return None
    groups.sort(key=lambda group: -group.fault.held)
    large = [g for g in groups[1:_MOST_REMARKS] if g.fault.held >= policy.minor * total]
    named = [groups[0], *large]
    parts = [_describe_growth(group) for group in named]
    rest = total - sum(group.fault.held for group in named)
    if rest >= policy.minor * total:
        parts.append(f"{size(rest)} elsewhere")
    return (
        f"Growth taken for data, not for a leak: {', '.join(parts)}. Check that the job needs all"
        " of it at once."
    )


def _describe_growth(group: Group) -> str:
    """Return a phrase such as "610 MiB from train.py:7 (in `results`)"."""
    account = group.account
    text = f"{size(group.fault.held)} {'from' if account.line else 'of'} {account.name}"
    if account.space.pool:
        text += " on a GPU"
    for kept, share in keepers.shares(group.lead.case).items():
        if kept.is_users and share >= group.lead.case.policy.most:
            return f"{text} (in `{kept.keeper.reference.expression}`)"
    return text


def _remark(group: Group) -> str | None:
    """Of growth that ends, and is too small for a finding."""
    describe, fault = group.lead.explanation.describe, group.fault
    is_noticeable = fault.held >= group.lead.case.policy.least_noticeable
    has_end = group.ends or not fault.shape.growth
    is_holder = not (group.account.stage or group.account.holder.is_slack)
    return describe(fault).remark if describe and is_noticeable and has_end and is_holder else None


def _of(first: Finding, forecast: Forecast) -> Answer:
    on_host, growth = first.device == "host", first.growth
    mark = " (estimated)" if first.method is Method.ESTIMATED else ""
    fits = forecast.summary if on_host else forecast.gpu_summary or ""
    if growth is None:
        fits = "" if first.kind in _RAN_OUT else fits
        return Answer(first.verdict, f"{first.summary}{mark}. {fits}".strip(), [])
    where = "" if on_host else f" on {first.place_of_memory}"
    seen = counted(growth.repetitions, growth.per)
    rate = f"{size(growth.bytes)} per {growth.per}{where}{mark}"
    if growth.total_bytes and size(growth.total_bytes) != size(growth.bytes):
        rate = (
            f"{size(growth.total_bytes)} per {growth.per}{where}{mark} in all"
            f" ({size(growth.bytes)} from the worst leak)"
        )
    return Answer(Verdict.LEAK, f"{rate}, over {seen}. {fits}".strip(), [])


def _without_findings(
    judgements: Sequence[Judgement], run: Run, pause: Stall | LongCall | None, fits: str
) -> Answer:
    """`healthy` is earned: enough was seen, and nothing that grew is in doubt."""
    if not judgements:
        peak = f" Memory peaked at {size(run.peak_host_bytes)}." if run.peak_host_bytes else ""
        return Answer(Verdict.INCONCLUSIVE, f"No Python job was seen for long enough.{peak}", [])
    processes = dict.fromkeys(each.books.space.process for each in judgements)
    phases = [(process, phase) for process in processes for phase in process.phases]
    listed = "; ".join(_phase(*each) for each in phases[:5] if each[0].has_agent)
    seen = [*([f"Watched: {listed}."] if listed else []), *_what_grew(judgements)]
    for doubt in _doubts(judgements)[:1]:
        return replace(doubt, details=[*doubt.details, *seen])
    judged = [phase for _, phase in phases if phase.long_enough and not phase.is_preparation]
    if not judged:
        return _too_short(run, seen, is_watched=any(process.has_agent for process in processes))
    main = max(judged, key=lambda phase: phase.seconds)
    finest, policy = main.axes[-1], main.policy
    length = (
        duration(main.seconds)
        if finest.unit in CLOCKS
        else counted(finest.repetitions, finest.unit)
    )
    if pause and pause.seconds >= min(policy.tolerance * (run.seconds or 0), policy.long_stall):
        what = "stopped making progress" if isinstance(pause, Stall) else "was in one long call"
        headline = f"The job {what} after step {pause.step:,}. Until then, nothing leaked."
        return Answer(Verdict.INCONCLUSIVE, headline, seen)
    if (run.end, run.exit_code) != ("exited", 0) and (unseen := _unseen_rhythm(processes)):
        where, unit = unseen
        headline = (
            f"The job {'is' if run.is_running else 'stopped'} in {where}, so what {a(unit)} leaves"
            f" behind was not seen. Nothing leaked over {length}."
        )
        advice = (
            f"Run it for at least {counted(policy.fewest_repetitions, unit)}, on less data if"
            " need be."
        )
        return Answer(Verdict.INCONCLUSIVE, headline, [advice, *seen])
    # A leak that looks like loading would not have shown, so promise nothing after any loading.
    has_loaded = _describe_loaded_data(judgements, beside_findings=False)
    details = seen if has_loaded else [_smallest_visible_leak(main), *seen]
    grown = max(map(_growth_of, judgements))
    headline = f"No growth over {length}."
    if grown >= policy.least_leak:
        headline = f"No leak over {length}."
    return Answer(Verdict.HEALTHY, f"{headline} {fits}".strip(), details)


def _smallest_visible_leak(main: Phase) -> str:
    finest, policy = main.axes[-1], main.policy
    smallest = size(max(policy.least_noticeable / finest.repetitions, 1))
    text = f"A leak of {smallest} per {finest.unit} or more would have shown."
    if 0 < main.epochs < policy.fewest_repetitions and finest.unit != "epoch":
        text += f" One between epochs needs {policy.fewest_repetitions} epochs to show."
    return text


def _too_short(run: Run, seen: list[str], is_watched: bool) -> Answer:
    if not is_watched:
        headline = f"Too short to tell: watched for {duration(run.seconds or 0)}."
        return Answer(
            Verdict.INCONCLUSIVE, headline, ["Watch for longer: several epochs, if you can."]
        )
    advice = (
        f"Run it for longer: at least {_ADVISED_STEPS} steps, or 6 epochs if you suspect a leak"
        " between epochs."
        if run.steps < _ADVISED_STEPS
        else "No one loop was sampled often enough. Let the main one run for longer."
    ) + " If tfleak missed your loop, call `tfleak.step()` once in each pass."
    if run.end == "exception":
        advice = "Fix the job's error and run it again."
    peak = f" Memory peaked at {size(run.peak_host_bytes)}." if run.peak_host_bytes else ""
    headline = f"Too short to tell: {counted(run.steps, 'step')} seen.{peak}"
    return Answer(Verdict.INCONCLUSIVE, headline, [advice, *seen])


def _doubts(judgements: Sequence[Judgement]) -> list[Answer]:
    groups = (group for each in judgements for group in each.doubts)
    return [*map(_too_early, sorted(groups, key=lambda group: -group.fault.shape.gained))]


def _too_early(group: Group) -> Answer:
    shape, policy = group.fault.shape, group.lead.case.policy
    if group.lead.explanation.doubt or shape.growth is None:
        return Answer(Verdict.INCONCLUSIVE, group.lead.explanation.doubt or "", [])
    growth, account = shape.growth, group.lead.case.account
    enough = 2 * max(
        policy.least_leak // growth.bytes, growth.repetitions, policy.fewest_repetitions
    )
    where = f", most at {account.name}" if account.stage or account.line else ""
    needed = counted(round(enough), growth.per)
    advice = f"Run it for at least {needed}, not {growth.repetitions:,}."
    if shape.phase and shape.onset > max(shape.phase.indices[0], account.life[0]):
        advice = (
            f"It began late, in the last {counted(growth.repetitions, growth.per)}. Run the job for"
            " longer to see whether it goes on."
        )
    return Answer(
        Verdict.INCONCLUSIVE,
        f"Memory rose by {size(shape.gained)}, about {size(growth.bytes)} per {growth.per}{where},"
        " but the run was too short to call that a leak.",
        [advice],
    )


def _unseen_rhythm(processes: Iterable[Process]) -> tuple[str, str] | None:
    """The epoch or round in which a job was stopped, if too few came before it, and its unit."""
    for process in (each for each in processes if each.phases):
        phase, policy = process.phases[-1], process.policy
        code, finest = phase.code, phase.axes[-1].repetitions
        if code is None or code.kind not in ("fit", "loop"):
            continue
        unit, begun = ("epoch", phase.epochs) if code.kind == "fit" else (phase.unit, phase.rounds)
        # A loop with no counter and no loop inside may have turned for every step, unseen.
        is_counted = code.kind == "fit" or code.planned or phase.is_nested or unit != "iteration"
        is_outer = is_counted and finest > policy.again_and_again * begun
        if is_outer and begun < policy.again_and_again and begun != code.planned:
            planned = f" of {code.planned:,}" if code.planned else ""
            return f"{unit} {max(begun, 1)}{planned}", unit
    return None


def _what_grew(judgements: Sequence[Judgement]) -> list[str]:
    sizes: Counter[str] = Counter()
    for group in (group for each in judgements for group in each.harmless):
        account, policy = group.account, group.lead.case.policy
        if account.holder in (Holder.FILES, Holder.PEERS) or not group.lead.case.process.has_agent:
            continue
        before = (
            account.resident[account.space.process.timeline.start]
            if account.holder is Holder.IMPORTS
            else 0
        )
        held = (
            account.peak if account.stage else segmenter.lasting(account.resident, policy) - before
        )
        if held >= policy.least_leak and not (account.space.pool and account.holder.is_slack):
            sizes[account.name + (" on a GPU" if account.space.pool else "")] += round(held)
    largest = (f"{name} ({size(held)})" for name, held in sizes.most_common(_MOST_REMARKS))
    return [f"{WHAT_GREW}: {', '.join(largest)}."] if sizes else []


def _growth_of(judgement: Judgement) -> float:
    """Since the imports, apart from mapped files and a GPU's idle room."""
    books = judgement.books
    process = books.space.process
    files = (each.bytes for each in books.accounts if each.holder is Holder.FILES)
    whole = (
        books.in_use[0] if books.space.pool else minus(books.total, process.timeline.total(files))
    )
    return segmenter.lasting(whole, process.policy) - whole[process.timeline.start]


def _phase(process: Process, phase: Phase) -> str:
    counts = ", ".join(counted(axis.repetitions, axis.unit) for axis in phase.axes)
    if phase.code is None:
        return counts
    return f"{phase.kind} at {process.places.line(phase.code.frame)} ({counts})"
