"""Judges a rerun with one change against a rerun with none."""

from tfleak.recording.events import Trial, UserText
from tfleak.report import Finding, Report, TrialRow
from tfleak.report.words import MIB, size

CONFIRMED, HELPS, NO_EFFECT, BROKE, NOT_TRIED = (
    "confirmed",
    "helps",
    "no effect",
    "broke the run",
    "not tried",
)
_ABOVE_NOISE = 24 * MIB
_TO_CONFIRM, _TO_HELP = 0.5, 0.25
_AS_FAR = 0.9
_ONLY_BUFFER = ("prefetch", "map")  # and a reader's `buffer_size`


def ran_well(report: Report) -> bool:
    return report.run.end == "limit" or (report.run.end, report.run.exit_code) == ("exited", 0)


def judge(
    change: str, words: str, stage: tuple[str, int] | None, before: Report, after: Report
) -> Trial:
    """`stage` is the name and line of the one that the change is aimed at."""
    trial = Trial(UserText(change), UserText(words), NO_EFFECT)
    [attempt] = after.run.changes
    if attempt.error or not ran_well(after):
        trial.outcome, trial.reason = BROKE, UserText(attempt.error or after.run.ending or "")
    elif not attempt.applied:
        reason = (
            "The job never built that stage." if stage else "It could not be applied to this job."
        )
        trial.outcome, trial.reason = NOT_TRIED, UserText(reason)
    elif after.run.end == "limit" and after.run.steps < _AS_FAR * before.run.steps:
        reason = (
            f"It was so slow that the job made only {after.run.steps:,} steps in the time allowed."
        )
        trial.outcome, trial.reason = BROKE, UserText(reason)
    else:
        own = [f for f in before.findings if (f.stage, f.line) == stage]
        _measure(trial, next(iter(own or before.findings), None), bool(own), before, after)
    return trial


def _measure(
    trial: Trial, target: Finding | None, is_aimed: bool, before: Report, after: Report
) -> None:
    # A peak can come from loading, before the fault. What the job settles at then says more.
    measures = {
        "peak": (before.run.peak_host_bytes or 0, after.run.peak_host_bytes or 0),
        "late in the run": (before.run.late_host_bytes or 0, after.run.late_host_bytes or 0),
    }
    at_stake = (target.held_bytes if target else None) or measures["peak"][0] // 2
    drops = {name: first - second for name, (first, second) in measures.items()}
    late_says_more = drops["peak"] < _TO_CONFIRM * at_stake and drops["late in the run"] > max(
        2 * drops["peak"], _ABOVE_NOISE
    )
    trial.measure = "late in the run" if late_says_more else "peak"
    trial.before_bytes, trial.after_bytes = measures[trial.measure]
    drop = drops[trial.measure]
    if drop < max(_TO_HELP * at_stake, min(_ABOVE_NOISE, _TO_CONFIRM * at_stake)):
        return
    leaked = [
        sum(f.held_bytes or 0 for f in r.findings if f.verdict == "leak") for r in (before, after)
    ]
    if (
        target
        and target.verdict == "leak"
        and leaked[1] > (1 - _TO_HELP) * leaked[0]
        and not is_aimed
    ):
        trial.reason = UserText("The job is smaller, but leaks as fast.")
        return
    trial.outcome = CONFIRMED if is_aimed and drop >= _TO_CONFIRM * at_stake else HELPS
    leak = next((finding.growth for finding in after.findings if finding.growth), None)
    if leak:
        trial.reason = UserText(f"It still leaks {size(leak.bytes)} per {leak.per}.")
    elif after.run.steps < _AS_FAR * before.run.steps:
        trial.reason = UserText(
            f"The job ended after {after.run.steps:,} steps, not {before.run.steps:,}."
        )


def _changes_results(change: str) -> bool:
    """Return whether a change from `--try` can alter the elements that the job trains on."""
    stage, is_of_a_stage, _ = change.partition("@")
    return bool(is_of_a_stage) and stage not in _ONLY_BUFFER and not stage.endswith("Dataset")


def describe(trial: Trial) -> TrialRow:
    figures = ""
    if trial.before_bytes is not None and trial.after_bytes is not None:
        figures = f" {trial.measure} {size(trial.before_bytes)} -> {size(trial.after_bytes)}."
    text = f"{trial.words}:{figures} {trial.outcome.capitalize()}. {trial.reason or ''}"
    if trial.outcome in (CONFIRMED, HELPS) and _changes_results(trial.change):
        text = f"{text.strip()} This only tests the cause: it can change results."
    return TrialRow(
        change=trial.change,
        outcome=trial.outcome,
        measure=trial.measure,
        before_bytes=trial.before_bytes,
        after_bytes=trial.after_bytes,
        text=text.strip(),
    )
