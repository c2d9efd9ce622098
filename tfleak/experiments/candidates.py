"""Chooses the changes that `tfleak verify` tries.

A finding's own fix is tried wherever `--try` can express it. Otherwise its stage is capped or
bypassed, which tests the diagnosis but not the fix. The common remedies come last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tfleak.agent.trials import changes
from tfleak.agent.trials.changes import Change
from tfleak.recording.events.reruns import RECOMMENDED, STAND_IN
from tfleak.report import Finding, Report, Verdict
from tfleak.report.fixes import (
    Fix,
    InsertCall,
    LowerArgument,
    NewCall,
    RemoveCache,
    SetArgument,
    SetVariable,
)
from tfleak.report.words import round_down

_MAX_FINDINGS = 3  # Each costs a rerun of the job.
_SMALL_READ_BUFFER = 1 << 18  # bytes: little enough that many open files take next to nothing
_SHRINK_FACTOR = 16  # This leaves so little in a buffer that nearly all of it must be saved.
_SMALL_BUFFER = 10  # elements, for a buffer whose length is unknown


@dataclass(frozen=True)
class CandidateChange:
    """A change to try, and what it has to do with the report."""

    change: Change
    basis: str | None = None  # RECOMMENDED or STAND_IN, unless it is only a common remedy
    target: Finding | None = None  # the finding whose stage it changes


def for_findings(report: Report) -> list[CandidateChange]:
    """Return one change for each of the worst findings that can be tested from outside."""
    by_change: dict[Change, CandidateChange] = {}
    for finding in report.findings:
        candidate = for_finding(finding, report)
        if candidate:
            by_change.setdefault(candidate.change, candidate)
    return list(by_change.values())[:_MAX_FINDINGS]


def for_finding(finding: Finding, report: Report) -> CandidateChange | None:
    """Return the first of a finding's fixes that `--try` can express, or else a stand-in."""
    recommended = _recommended_changes(finding, report)
    if recommended:
        change = recommended[0]
        return CandidateChange(change, RECOMMENDED, finding if change.file else None)
    stand_in = _shrink_stage(finding, report)
    return CandidateChange(stand_in, STAND_IN, finding) if stand_in else None


def for_chosen_changes(chosen: Sequence[Change], report: Report) -> list[CandidateChange]:
    """Return a candidate for each change that the user named with `--try`."""
    recommended = set()
    for finding in report.findings:
        recommended.update(_recommended_changes(finding, report))
    candidates = []
    for change in chosen:
        basis = RECOMMENDED if change in recommended else None
        candidates.append(CandidateChange(change, basis, _finding_at(change, report)))
    return candidates


def common_remedies(report: Report) -> list[Change]:
    """Return the changes that are commonly suggested for any job that grows."""
    names = [*changes.CALLS, "arena-max", *changes.ALLOCATORS]
    if any(finding.verdict is Verdict.ALLOCATOR for finding in report.findings):
        names.insert(0, "mmap-threshold")
    return [changes.parse(name) for name in names]


def _finding_at(change: Change, report: Report) -> Finding | None:
    """Return the finding whose stage a change alters, or None if it is a general remedy."""
    for finding in report.findings:
        if change.file and (finding.stage, finding.line) == (change.name, change.line):
            return finding
    return None


def _recommended_changes(finding: Finding, report: Report) -> list[Change]:
    expressed = [_express(fix, finding, report) for fix in finding.fixes]
    return [change for change in expressed if change]


def _express(fix: Fix, finding: Finding, report: Report) -> Change | None:
    """Return the `--try` change that does what a fix says, or None if there is none."""
    match fix:
        case InsertCall(call=NewCall.COLLECT, site=None):  # `--try` cannot call it at a given line.
            return Change("gc")
        case InsertCall(call=NewCall.MALLOC_TRIM):
            return Change("malloc-trim")
        case SetVariable(value=str(value)):
            for name, (variable, _) in changes.VARIABLES.items():
                if variable == fix.name:
                    return Change(name, int(value))
            return None

    # `--try` changes TensorFlow's arguments, and not those of a library that calls it.
    site = fix.site
    if site is None or site.library or site.file is None or site.line is None:
        return None
    size_argument = changes.SIZE_ARGUMENTS.get(site.name)
    match fix:
        case RemoveCache() if site.name in changes.CAN_BE_BYPASSED:
            return Change(site.name, None, site.file, site.line)
        case SetArgument(value=int(count)) if fix.argument == size_argument:
            return Change(site.name, count, site.file, site.line)
        case LowerArgument() if fix.argument == size_argument:
            return _shrink_stage(finding, report)  # The fix leaves the value open.
    return None


def _shrink_stage(finding: Finding, report: Report) -> Change | None:
    """Return a change that caps the finding's stage, or bypasses one that has no size."""
    stage, file, line = finding.stage, finding.file, finding.line
    rows = [row for row in report.stages if (row.name, row.file, row.line) == (stage, file, line)]
    if not (stage and file and line and rows):
        return None
    if stage in changes.SIZE_ARGUMENTS:
        return Change(stage, _small_size(stage, rows[0].peak_elements), file, line)
    if stage in changes.CAN_BE_BYPASSED:
        return Change(stage, None, file, line)
    return None


def _small_size(stage: str, peak_elements: int | None) -> int:
    """Return a value for a stage's size argument at which the stage holds next to nothing."""
    if stage.endswith("Dataset"):
        return _SMALL_READ_BUFFER
    if stage in ("prefetch", "map", "interleave"):
        return 1
    if peak_elements:
        return round_down(peak_elements / _SHRINK_FACTOR)
    return _SMALL_BUFFER
