"""Judges a trial: a rerun of the job with one change, compared with a rerun that has none."""

from tfleak.recording.events import Trial, UserText
from tfleak.report import Report, TrialRow
from tfleak.report.words import MIB, size

CONFIRMED = "confirmed"
HELPS = "helps"
NO_EFFECT = "no effect"
BROKE = "broke the run"
NOT_TRIED = "not tried"

_NOISE_BYTES = 24 * MIB  # a smaller difference between two runs may be chance
# The shares of the suspect's memory that a change must save for each outcome.
_SHARE_TO_CONFIRM = 0.5
_SHARE_TO_HELP = 0.25
_LEAST_SHARE_OF_STEPS = 0.9  # with fewer of the unchanged run's steps, a trial stopped early
# Changes to these stages affect only buffering, as does one to a reader's `buffer_size`.
_BUFFER_ONLY_STAGES = ("prefetch", "map")


def ran_well(report: Report) -> bool:
    """Return whether the job exited normally or ran until tfleak stopped it at a limit."""
    return report.run.end == "limit" or (report.run.end, report.run.exit_code) == ("exited", 0)


def judge(
    change: str, words: str, stage: tuple[str, int] | None, before: Report, after: Report
) -> Trial:
    """Return the outcome of a change, given the reports of the runs without it and with it.

    `words` describes the change. `stage` is the name and line of the stage that it is aimed at.
    """
    trial = Trial(UserText(change), UserText(words), NO_EFFECT)
    [attempt] = after.run.changes
    if attempt.error or not ran_well(after):
        trial.outcome = BROKE
        trial.reason = UserText(attempt.error or after.run.ending or "")
    elif not attempt.applied:
        trial.outcome = NOT_TRIED
        if stage:
            trial.reason = UserText("The job never built that stage.")
        else:
            trial.reason = UserText("It could not be applied to this job.")
    elif after.run.end == "limit" and _made_fewer_steps(before, after):
        trial.outcome = BROKE
        trial.reason = UserText(
            f"It was so slow that the job made only {after.run.steps:,} steps in the time allowed."
        )
    else:
        _judge_saving(trial, stage, before, after)
    return trial


def _judge_saving(
    trial: Trial, stage: tuple[str, int] | None, before: Report, after: Report
) -> None:
    """Fill in the figures and the outcome of a trial that ran, from the memory that it saved."""
    on_stage = [finding for finding in before.findings if (finding.stage, finding.line) == stage]
    suspects = on_stage or before.findings
    suspect = suspects[0] if suspects else None
    if suspect and suspect.held_bytes:
        at_stake = suspect.held_bytes
    else:
        at_stake = (before.run.peak_host_bytes or 0) // 2

    trial.measure, before_bytes, after_bytes = _choose_measure(before, after, at_stake)
    trial.before_bytes, trial.after_bytes = before_bytes, after_bytes
    saved = before_bytes - after_bytes
    enough_to_confirm = _SHARE_TO_CONFIRM * at_stake
    enough_to_help = max(_SHARE_TO_HELP * at_stake, min(_NOISE_BYTES, enough_to_confirm))
    if saved < enough_to_help:
        return
    leaks_as_much = _leaked_bytes(after) > (1 - _SHARE_TO_HELP) * _leaked_bytes(before)
    if suspect and suspect.verdict == "leak" and leaks_as_much and not on_stage:
        trial.reason = UserText("The job is smaller, but leaks as fast.")
        return

    trial.outcome = CONFIRMED if on_stage and saved >= enough_to_confirm else HELPS
    leak = next((finding.growth for finding in after.findings if finding.growth), None)
    if leak:
        trial.reason = UserText(f"It still leaks {size(leak.bytes)} per {leak.per}.")
    elif _made_fewer_steps(before, after):
        trial.reason = UserText(
            f"The job ended after {after.run.steps:,} steps, not {before.run.steps:,}."
        )


def _choose_measure(before: Report, after: Report, at_stake: int) -> tuple[str, int, int]:
    """Return the name of the figure that best shows a change's effect, and its value in each run.

    The peak can come from loading, before the fault begins. The level at which the job settles
    then says more.
    """
    peak_before, peak_after = before.run.peak_host_bytes or 0, after.run.peak_host_bytes or 0
    late_before, late_after = before.run.late_host_bytes or 0, after.run.late_host_bytes or 0
    peak_drop = peak_before - peak_after
    late_drop = late_before - late_after
    if peak_drop < _SHARE_TO_CONFIRM * at_stake and late_drop > max(2 * peak_drop, _NOISE_BYTES):
        return "late in the run", late_before, late_after
    return "peak", peak_before, peak_after


def _leaked_bytes(report: Report) -> int:
    return sum(finding.held_bytes or 0 for finding in report.findings if finding.verdict == "leak")


def _made_fewer_steps(before: Report, after: Report) -> bool:
    return after.run.steps < _LEAST_SHARE_OF_STEPS * before.run.steps


def _changes_results(change: str) -> bool:
    """Return whether a change from `--try` can alter the elements that the job trains on."""
    if "@" not in change:  # it is not aimed at a stage
        return False
    stage = change.partition("@")[0]
    return stage not in _BUFFER_ONLY_STAGES and not stage.endswith("Dataset")


def describe(trial: Trial) -> TrialRow:
    """Return the report's row for a trial."""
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
