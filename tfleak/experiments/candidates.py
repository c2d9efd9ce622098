"""Chooses the changes that `tfleak verify` tries.

A finding's own fix is tried wherever `--try` can express it. Otherwise its stage is capped or
bypassed, which tests the diagnosis but not the fix. If that saves nothing, the next suspect is
tried: the finding's other fixes, and then further findings and the largest other stages. The common
remedies come last.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfleak.agent.trials import changes
from tfleak.agent.trials.changes import Change
from tfleak.experiments.compare import NOISE_BYTES
from tfleak.recording.events.reruns import NEXT_SUSPECT, RECOMMENDED, STAND_IN
from tfleak.report import Finding, Report, StageRow, Verdict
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
_MAX_FALLBACKS = 4  # for all the findings together, since each may cost a rerun too
# A buffer of this many elements is a suspect however little it seems to hold, since each element
# may keep memory that is charged to another stage.
_MANY_ELEMENTS = 100
_SMALL_READ_BUFFER = 1 << 18  # bytes: little enough that many open files take next to nothing
_SHRINK_FACTOR = 16  # This leaves so little in a buffer that nearly all of it must be saved.
_SMALL_BUFFER = 10  # elements, for a buffer whose length is unknown


@dataclass(frozen=True)
class CandidateChange:
    """A change to try, and what it has to do with the report."""

    change: Change
    basis: str | None = None  # a value of `Trial.basis`
    target: Finding | None = None  # the finding whose stage it changes
    # What to try in turn if this change saves nothing, until one does.
    fallbacks: tuple["CandidateChange", ...] = ()


def for_findings(report: Report) -> list[CandidateChange]:
    """Return a change, with its fallbacks, for each of the worst findings that can be tested."""
    by_change: dict[Change, CandidateChange] = {}
    for finding in report.findings:
        candidate = for_finding(finding, report)
        if candidate:
            by_change.setdefault(candidate.change, candidate)
    first_choices = list(by_change.values())

    planned = {candidate.change for candidate in first_choices[:_MAX_FINDINGS]}
    planned.update(common_remedies(report))
    room = _MAX_FALLBACKS
    candidates: list[CandidateChange] = []
    for candidate in first_choices[:_MAX_FINDINGS]:
        suspects = _other_changes(candidate.target, report) if candidate.target else []
        if not candidates:  # Other holders are suspected only of the worst finding's memory.
            suspects += first_choices[_MAX_FINDINGS:] + _for_other_stages(report)
        fallbacks = []
        for suspect in suspects:
            if room and suspect.change not in planned:
                planned.add(suspect.change)
                fallbacks.append(suspect)
                room -= 1
        candidates.append(replace(candidate, fallbacks=tuple(fallbacks)))
    return candidates


def _other_changes(finding: Finding, report: Report) -> list[CandidateChange]:
    """Return all of a finding's fixes that `--try` can express, and then a cap on its stage."""
    changes_to_try = [
        CandidateChange(change, RECOMMENDED, finding)
        for change in _recommended_changes(finding, report)
    ]
    smallest = _shrink_stage(finding, report)
    if smallest:
        changes_to_try.append(CandidateChange(smallest, target=finding))
    return changes_to_try


def _for_other_stages(report: Report) -> list[CandidateChange]:
    """Return a change for each large stage that no finding blames, the largest first."""
    blamed = {(finding.stage, finding.file, finding.line) for finding in report.findings}
    suspects = []
    for row in sorted(report.stages, key=lambda row: -(row.peak_bytes or 0)):
        if row.added_by or row.device != "host" or (row.name, row.file, row.line) in blamed:
            continue
        is_large = (row.peak_bytes or 0) >= NOISE_BYTES
        change = _shrink_row(row)
        if change is None or (change.value == _SMALL_BUFFER and not row.peak_elements):
            continue  # Its size is unknown, so that cap may be no smaller.
        if is_large or (row.peak_elements or 0) >= _MANY_ELEMENTS:
            suspects.append(CandidateChange(change, NEXT_SUSPECT))
    return suspects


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
    for row in report.stages:
        if (row.name, row.file, row.line) == (finding.stage, finding.file, finding.line):
            return _shrink_row(row)
    return None


def _shrink_row(row: StageRow) -> Change | None:
    stage, file, line = row.name, row.file, row.line
    if not (file and line):
        return None
    if stage in changes.SIZE_ARGUMENTS:
        return Change(stage, _small_size(stage, row.peak_elements), file, line)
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
