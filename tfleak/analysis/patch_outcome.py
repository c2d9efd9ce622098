"""Describes what `tfleak fix` tested, and gives each finding the patch that was offered for it."""

from collections.abc import Sequence
from dataclasses import replace

from tfleak.recording.events import PatchEffect, PatchOutcome, PatchTrial
from tfleak.report import Finding, Patch
from tfleak.report.words import size, upper_first

_OFFERED = ("safe", "unsafe")
_LABELS = {
    "safe": "Safe",
    "unsafe": "Unsafe",
    "dropped": "Dropped",
    "not tried": "Not tried",
    "no patch": "No patch",
}


def with_patches(findings: Sequence[Finding], outcome: PatchOutcome | None) -> list[Finding]:
    """Return the findings, each with the figures of its tested patch if it has one."""
    patches: dict[tuple[str | None, int | None], Patch] = {}
    for trial in outcome.trials if outcome else ():
        if trial.verdict in _OFFERED and trial.effect:
            key = (trial.kind, trial.line)
            patches[key] = _patch(trial, trial.effect, patches.get(key))
    return [replace(one, patch=patches.get((one.kind, one.line))) for one in findings]


def _patch(trial: PatchTrial, effect: PatchEffect, earlier: Patch | None) -> Patch:
    """Return a trial's figures, joined to those of an earlier patch for the same finding."""
    changes = [earlier.changes] if earlier and earlier.changes else []
    if trial.verdict == "unsafe":
        changes.append(trial.reason)
    ratio = effect.step_time_ratio
    if earlier and ratio is not None:
        ratio = None if earlier.step_time_ratio is None else ratio * earlier.step_time_ratio
    return Patch(
        safe=trial.verdict == "safe" and (earlier is None or earlier.safe),
        changes=" ".join(changes) or None,
        before_bytes=earlier.before_bytes if earlier else effect.before_bytes,
        after_bytes=effect.after_bytes,
        step_time_ratio=ratio,
    )


def describe_outcome(outcome: PatchOutcome | None) -> list[str]:
    """Return a paragraph for each trial, the offered patches first."""
    if outcome is None:
        return []
    offered = [trial for trial in outcome.trials if trial.verdict in _OFFERED]
    paragraphs = [describe_patch_trial(trial) for trial in offered]
    if outcome.combined and len(offered) > 1:
        paragraphs.append(f"All together: {describe_effect(outcome.combined)}")
    others = [trial for trial in outcome.trials if trial.verdict not in _OFFERED]
    return paragraphs + [describe_patch_trial(trial) for trial in others]


def describe_patch_trial(trial: PatchTrial, *, with_effect: bool = True) -> str:
    parts = [f"{_LABELS.get(trial.verdict, trial.verdict)}:", trial.summary, trial.reason]
    if with_effect and trial.effect and trial.verdict in _OFFERED:
        parts.append(describe_effect(trial.effect))
    return " ".join(dict.fromkeys(parts))  # without the source, both texts are one placeholder


def describe_effect(effect: PatchEffect) -> str:
    """Return sentences on the memory before and after, the results and the step time."""
    before, after = size(effect.before_bytes), size(effect.after_bytes)
    sentences = [f"{upper_first(effect.measure)} {before} -> {after}."]
    if effect.growth_before:
        growth_after = size(effect.growth_after) if effect.growth_after else "none found"
        sentences.append(
            f"Growth {size(effect.growth_before)} per {effect.growth_unit} -> {growth_after}."
        )
    sentences.append(effect.results)
    ratio, low, high = effect.step_time_ratio, effect.step_time_low, effect.step_time_high
    if ratio is None or low is None or high is None:
        sentences.append("There were too few steps to compare their time.")
    else:
        sentences.append(f"Step time {_change(ratio)} ({_change(low)} to {_change(high)}).")
    return " ".join(sentences)


def _change(ratio: float) -> str:
    """Return a ratio as a signed percentage, such as "+3%"."""
    return f"{round(100 * (ratio - 1)):+}%"
