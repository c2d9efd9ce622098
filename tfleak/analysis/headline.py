"""Writes a report's headline and details from its conclusion and its forecast.

This is the last step of the analysis. Nothing reads or edits these sentences afterwards.
"""

from tfleak.analysis.verdict import (
    AmbiguousGrowth,
    BriefGrowth,
    Conclusion,
    EndedInPause,
    HolderSize,
    Length,
    LoadedData,
    NoJobSeen,
    NoLeak,
    Reason,
    Sensitivity,
    TooFewEpochs,
    TooFewTrials,
    TooShort,
    WatchedPhase,
)
from tfleak.report import Finding, Forecast, Kind, Method, Verdict
from tfleak.report.notes import HeadlineNote, Note, Remark, WhatGrewMost
from tfleak.report.words import counted, duration, size, with_article

_MAX_REMARKS = 3  # so that the details fit on one screen
_ADVISED_STEPS = 20  # a few times the fewest that can be judged
# Any other kind of phase is named after its Keras method.
_PHASE_NAMES: dict[str | None, str] = {
    "loop": "the loop",
    "search": "the search",
    "request": "the handler",
    "task": "the task",
    "call": "the function",
    "background": "the background loop",
    "uncounted": "the code",
}


def write(
    conclusion: Conclusion, forecast: Forecast, always_show_host: bool = False
) -> tuple[str, list[Note]]:
    """Return the headline and the details.

    `always_show_host` keeps the forecast for host memory even where the conclusion would make it
    redundant. Set it if that forecast is about more than this run, such as a whole node.
    """
    reason = conclusion.reason
    host, gpu, batch = _forecast_sentences(conclusion, forecast)
    if always_show_host:
        host = forecast.summary

    # The headline ends with the forecast for the memory that it is about.
    ending = None
    if isinstance(reason, Finding) and not _ran_out(reason):
        if reason.device == "host":
            ending, host = host, None
        else:
            ending, gpu = gpu, None
    elif isinstance(reason, NoLeak):
        ending, host = host, None

    headline = _state(reason)
    if ending:
        headline += f" {ending}"
    details: list[Note] = [HeadlineNote(text) for text in (host, gpu, batch) if text]
    return headline, details + _details(conclusion)


def _ran_out(reason: Reason) -> bool:
    kinds = (Kind.LARGEST_AT_THE_END, Kind.POOL_EXHAUSTED)
    return isinstance(reason, Finding) and reason.kind in kinds


def _forecast_sentences(
    conclusion: Conclusion, forecast: Forecast
) -> tuple[str | None, str | None, str | None]:
    """Return the forecast for the host, the GPU and the batch size, or None for a redundant one."""
    is_unknown = forecast.fits is None and not forecast.peak_host_bytes and not forecast.ahead
    if conclusion.verdict is Verdict.INCONCLUSIVE and is_unknown:
        return None, None, None
    if not _ran_out(conclusion.reason):
        return forecast.summary, forecast.gpu_summary, forecast.batch_summary
    # After memory has run out, a forecast is news only if it says how much the job needs.
    host = gpu = None
    if forecast.fits is False and forecast.peak_host_bytes:
        host = forecast.summary
    if forecast.fits is False and forecast.peak_gpu_bytes:
        gpu = forecast.gpu_summary
    return host, gpu, forecast.batch_summary


def _details(conclusion: Conclusion) -> list[Note]:
    """Return the sentences that go under the headline, other than the forecast's."""
    details: list[Note] = []
    if conclusion.long_call:
        details.append(HeadlineNote(conclusion.long_call))
    follow_up = _follow_up(conclusion.reason)
    if follow_up:
        details.append(HeadlineNote(follow_up))
    if conclusion.loaded:
        details.append(Remark(_describe_loaded_data(conclusion.loaded)))
    if conclusion.watched:
        details.append(Remark(f"Watched: {', '.join(map(_describe_phase, conclusion.watched))}."))
    if conclusion.grew_most:
        holders = [(_name_holder(holder), holder.bytes) for holder in conclusion.grew_most]
        details.append(WhatGrewMost(tuple(holders)))

    remarks = list(dict.fromkeys(conclusion.remarks))
    if conclusion.doubt:
        remarks.insert(0, _state(conclusion.doubt))
    return details + [Remark(text) for text in remarks[:_MAX_REMARKS]]


def _state(reason: Reason) -> str:
    """Return the sentences that give the reason for the verdict."""
    match reason:
        case Finding():
            return _state_finding(reason)
        case NoJobSeen():
            return f"No Python job was seen for long enough.{_peak_sentence(reason.peak_bytes)}"
        case AmbiguousGrowth():
            return reason.doubt
        case BriefGrowth(growth=growth):
            where = f", most at {reason.holder}" if reason.holder else ""
            return (
                f"Memory rose by {size(reason.gained_bytes)}, about {size(growth.bytes)} per"
                f" {growth.per}{where}, but the run was too short to call that a leak."
            )
        case TooFewTrials():
            return (
                f"The search at {reason.location} began only {counted(reason.begun, 'trial')}, so"
                " what each trial leaves behind was not seen. Run it for at least"
                f" {counted(reason.needed, 'trial')}, on less data if need be."
            )
        case TooShort(run=run):
            if not reason.has_agent:
                return f"Too short to tell: watched for {duration(run.seconds or 0)}."
            steps = counted(run.steps, "step")
            return f"Too short to tell: {steps} seen.{_peak_sentence(run.peak_host_bytes)}"
        case EndedInPause():
            what = "stopped making progress" if reason.is_stall else "entered one long call"
            return f"Nothing leaked until the job {what}."
        case TooFewEpochs(unit=unit):
            verb = "is" if reason.is_running else "stopped"
            planned = f" of {reason.planned:,}" if reason.planned else ""
            return (
                f"The job {verb} in {unit} {reason.current}{planned}, so what"
                f" {with_article(unit)} leaves behind was not seen. Nothing leaked over"
                f" {_describe_length(reason.length)}."
            )
        case NoLeak():
            what = "leak" if reason.has_grown else "growth"
            return f"No {what} over {_describe_length(reason.length)}."


def _state_finding(finding: Finding) -> str:
    estimated = " (estimated)" if finding.method is Method.ESTIMATED else ""
    growth = finding.growth
    if growth is None:
        return f"{finding.opening}{estimated}."
    where = "" if finding.device == "host" else f" on {finding.device_in_words}"
    per = f"per {growth.per}{where}{estimated}"
    rate = f"{size(growth.bytes)} {per}"
    if growth.total_bytes and size(growth.total_bytes) != size(growth.bytes):
        rate = f"{size(growth.total_bytes)} {per} in all ({size(growth.bytes)} from the worst leak)"
    return f"{rate}, over {counted(growth.repetitions, growth.per)}."


def _follow_up(reason: Reason) -> str | None:
    """Return advice for an inconclusive run, or how far a healthy one can be trusted."""
    match reason:
        case BriefGrowth(growth=growth, began_late=True):
            return (
                f"It began late, in the last {counted(growth.repetitions, growth.per)}. Run the job"
                " for longer to see whether it goes on."
            )
        case BriefGrowth(growth=growth):
            needed = counted(reason.repetitions_needed, growth.per)
            return f"Run it for at least {needed}, not {growth.repetitions:,}."
        case TooShort():
            return _advise_a_longer_run(reason)
        case TooFewEpochs():
            needed = counted(reason.needed, reason.unit)
            return f"Run it for at least {needed}, on less data if need be."
        case NoLeak() if reason.sensitivity:
            return _describe_sensitivity(reason.sensitivity)
    return None


def _advise_a_longer_run(reason: TooShort) -> str:
    if not reason.has_agent:
        return "Watch for longer: several epochs, if you can."
    if reason.run.end == "exception":
        return "Fix the job's error and run it again."
    if reason.run.steps < _ADVISED_STEPS:
        advice = (
            f"Run it for longer: at least {_ADVISED_STEPS} steps, or {reason.fewest_epochs} epochs"
            " if you suspect a leak between epochs."
        )
    else:
        advice = "No one loop was sampled often enough. Let the main one run for longer."
    return f"{advice} If tfleak missed your loop, call `tfleak.step()` once in each pass."


def _describe_sensitivity(sensitivity: Sensitivity) -> str:
    text = f"A leak of {size(sensitivity.bytes)} per {sensitivity.per} or more would have shown."
    outer = sensitivity.outer_needed
    if outer:
        text += (
            f" To rule out a leak per {outer.unit}, run at least"
            f" {counted(outer.number, outer.unit)}."
        )
    return text


def _peak_sentence(peak_bytes: int | None) -> str:
    return f" Memory peaked at {size(peak_bytes)}." if peak_bytes else ""


def _describe_length(length: Length) -> str:
    if length.count:
        return counted(length.count.number, length.count.unit)
    return duration(length.seconds)


def _describe_phase(phase: WatchedPhase) -> str:
    return f"{_PHASE_NAMES.get(phase.kind, f'`{phase.kind}`')} at {phase.location}"


def _name_holder(holder: HolderSize) -> str:
    return f"{holder.name} on a GPU" if holder.on_gpu else holder.name


def _describe_loaded_data(loaded: LoadedData) -> str:
    """Return sentences that list the growth which was taken for the job's data."""
    parts = []
    for holder in loaded.largest:
        preposition = "from" if holder.is_line else "of"
        part = f"{size(holder.bytes)} {preposition} {_name_holder(holder)}"
        if holder.keeper:
            part += f" (in `{holder.keeper}`)"
        parts.append(part)
    if loaded.other_bytes:
        parts.append(f"{size(loaded.other_bytes)} elsewhere")
    return (
        f"This growth looks like loaded data, not a leak: {', '.join(parts)}. Check that the job"
        " needs all of it at once."
    )
