"""Describes a trial: a rerun of the job with one change, compared with a rerun that has none."""

from tfleak.recording.events import Trial
from tfleak.report import TrialRow
from tfleak.report.words import size

CONFIRMED = "confirmed"
HELPS = "helps"
NO_EFFECT = "no effect"
BROKE = "broke the run"
NOT_TRIED = "not tried"

# Changes to these stages affect only buffering, as does one to a reader's `buffer_size`.
_BUFFER_ONLY_STAGES = ("prefetch", "map")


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
