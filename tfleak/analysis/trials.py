"""Describes a trial: a rerun of the job with one change, compared with a rerun that has none."""

from tfleak.recording.events import Trial
from tfleak.recording.events.reruns import (
    CONFIRMED,
    HELPS,
    NEXT_SUSPECT,
    RECOMMENDED,
    STAND_IN,
)
from tfleak.report import TrialRow
from tfleak.report.words import size, upper_first

# Changes to these stages affect only buffering, as does one to a reader's `buffer_size`.
_BUFFER_ONLY_STAGES = ("prefetch", "map")


def changed_call(change: str) -> str | None:
    """Return the name of the call that a change alters, or None if it alters the whole job.

    A recording has a change only as the text that `Change.__str__` in agent/trials/changes.py
    writes: "shuffle@train.py:14=100" for a call, and otherwise "gc" or "arena-max=2".
    """
    name, separator, _ = change.partition("@")
    return name if separator else None


def _changes_results(change: str) -> bool:
    """Return whether a change from `--try` can alter the elements that the job trains on."""
    stage = changed_call(change)
    if stage is None:
        return False
    return stage not in _BUFFER_ONLY_STAGES and not stage.endswith("Dataset")


def describe(trial: Trial) -> TrialRow:
    """Return the report's row for a trial."""
    parts = [f"{trial.words}:"]
    if trial.before_bytes is not None and trial.after_bytes is not None:
        parts.append(f"{trial.measure} {size(trial.before_bytes)} -> {size(trial.after_bytes)}.")
    parts.append(f"{upper_first(trial.outcome)}.")
    if trial.reason:
        parts.append(trial.reason)
    what_was_tested = _say_what_was_tested(trial)
    if what_was_tested:
        parts.append(what_was_tested)
    return TrialRow(
        change=trial.change,
        outcome=trial.outcome,
        measure=trial.measure,
        before_bytes=trial.before_bytes,
        after_bytes=trial.after_bytes,
        text=" ".join(parts),
    )


def _say_what_was_tested(trial: Trial) -> str | None:
    """Return a sentence on whether the change is a recommended fix, and whether it is harmless."""
    # Only a change that saved memory might be kept, so only that one needs the warning.
    needs_warning = trial.outcome in (CONFIRMED, HELPS) and _changes_results(trial.change)
    warning = ": it can change results" if needs_warning else ""
    if trial.basis == RECOMMENDED:
        caution = ", but it can change results" if needs_warning else ""
        return f"The report recommends this fix{caution}."
    if trial.basis == STAND_IN:
        return f"The fix cannot be applied from outside, so this only tests the cause{warning}."
    if trial.basis == NEXT_SUSPECT:
        return f"The report does not blame this stage, so this only tests it as a cause{warning}."
    if needs_warning:
        return f"This only tests the cause{warning}."
    return None
