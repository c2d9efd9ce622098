"""Selects the findings of a job, so that each fault is reported once.

One fault can show in several processes, on several devices, and as the error that it caused.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.arbiter.contradictions import possible_fixes
from tfleak.analysis.arbiter.group import Group
from tfleak.analysis.arbiter.judgement import Judgement
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.rules.rule import Description
from tfleak.report import Finding, Kind, Verdict


@dataclass(frozen=True)
class Location:
    """The line that a finding points to. It is empty if no line is known."""

    file: str | None = None
    line: int | None = None
    source: str | None = None
    called_from: tuple[str, ...] = ()
    stage: str | None = None  # the tf.data method or class that the line calls

    def has_same_line(self, other: "Location") -> bool:
        return (self.file, self.line) == (other.file, other.line)


def locate(process: Process, description: Description) -> Location:
    """Return the line that a description points to."""
    call = description.call
    stage = None
    if description.stage and call is description.stage.stage.call:
        stage = description.stage.name
    if call is None or not call.frames:
        return Location(stage=stage)
    frame = call.frames[0]
    callers = tuple(process.locations.callers(call.frames))
    return Location(process.locations.file(frame), frame.line, frame.source or None, callers, stage)


@dataclass(frozen=True, kw_only=True, eq=False)
class Candidate:
    """A fault that becomes a finding, unless it turns out to be part of another."""

    kind: Kind
    space: MemorySpace
    description: Description
    location: Location
    held_bytes: int | None
    ceiling_bytes: int | None = None
    group: Group | None = None  # None if the candidate is a moment at which memory ran out
    # The bytes that the same fault holds in other processes and on other devices, worst first.
    elsewhere: Sequence[tuple[MemorySpace, int]] = ()
    shortages: Sequence["Candidate"] = ()  # the out-of-memory errors that it caused
    duplicates: Sequence["Candidate"] = ()  # the candidates that `elsewhere` sums up

    @property
    def verdict(self) -> Verdict:
        # Running out of memory shows that too much was held, but not that it would grow for ever.
        return self.group.verdict if self.group else Verdict.RETAINED

    @property
    def still_filling(self) -> bool:
        return self.group is not None and self.group.footprint.is_filling

    @property
    def limit_bytes(self) -> int | None:
        return self.space.limit

    @property
    def device(self) -> str:
        """The device's name as a report has it."""
        return self.space.pool.label if self.space.pool else "host"

    @property
    def memory(self) -> tuple[int, str]:
        """The process id and device, which together identify the memory that the fault is in."""
        return self.space.process.pid, self.device

    def accounts_in(self, breakdown: Breakdown) -> list[Account]:
        """Return the accounts of a breakdown whose memory this fault explains."""
        accounts = []
        if self.group:
            for claim in self.group.claims:
                if claim.case.breakdown is breakdown:
                    accounts.append(claim.case.account)
        elif self.description.call and self.description.call.frames:
            # A single moment is in no account. What the samples saw of it is on its own line.
            place = place_of(self.description.call.frames[0])
            for account in breakdown.accounts:
                frames = account.call.frames if account.call else []
                stage = account.stage.name if account.stage else None
                is_same_holder = account.space is self.space and stage == self.location.stage
                if is_same_holder and frames and place_of(frames[0]) == place:
                    accounts.append(account)
        for duplicate in self.duplicates:
            accounts += duplicate.accounts_in(breakdown)
        return accounts


def threat(fault: Candidate | Finding) -> tuple[int, float]:
    """Return a sort key that puts the most serious fault first.

    Leaks come first, by their share of the limit, then holders by ceiling, then the allocator.
    """
    order = list(Verdict).index(fault.verdict)
    is_endless = fault.still_filling and fault.ceiling_bytes is None
    if (is_endless and fault.kind is Kind.CACHE) or fault.kind is Kind.POOL_EXHAUSTED:
        return order, -math.inf
    amount = fault.ceiling_bytes or fault.held_bytes or 0
    if fault.verdict is Verdict.LEAK:
        return order, -amount / (fault.limit_bytes or 1)
    return order, -amount


def select(
    judgements: Sequence[Judgement],
    exhausted_pools: Sequence[Candidate],
    largest_holder: Candidate | None,
) -> list[Candidate]:
    """Return one candidate for each fault of the job. Each of them becomes a finding.

    `exhausted_pools` has the requests for memory that failed. `largest_holder` is the line or stage
    that had the most when the job ran out of memory, if it did.
    """
    by_fault: dict[Hashable, list[Candidate]] = {}
    for judgement in judgements:
        for group in judgement.findings:
            candidate = _candidate_for(group)
            by_fault.setdefault(_fault_key(candidate), []).append(candidate)

    selected = []
    for duplicates in by_fault.values():
        selected += _merge_across_spaces(duplicates)
    for shortage in exhausted_pools:
        selected = _with_shortage(selected, shortage)
    if largest_holder and _is_unexplained(largest_holder, selected):
        selected.append(largest_holder)
    return selected


def _candidate_for(group: Group) -> Candidate:
    """Have a group's rule describe it, and return that as a candidate for a finding."""
    kind, describe = group.lead.kind, group.lead.explanation.describe
    assert kind and describe  # Any other group is harmless, or in doubt.
    space = group.lead.case.account.space
    description = describe(group.footprint)
    description = replace(description, fixes=possible_fixes(description.fixes, group.footprint))
    return Candidate(
        kind=kind,
        space=space,
        description=description,
        location=locate(space.process, description),
        held_bytes=group.footprint.held,
        ceiling_bytes=group.footprint.ceiling,
        group=group,
    )


def _fault_key(candidate: Candidate) -> Hashable:
    """Return a key that is equal for the same fault in different processes or on other devices."""
    location = candidate.location
    place: Hashable = candidate.device
    if location.line:
        place = (location.file, location.line, location.called_from)
    return candidate.kind.removeprefix("gpu-"), place, candidate.space.process.rank


def _merge_across_spaces(duplicates: Sequence[Candidate]) -> list[Candidate]:
    """Keep the candidates of the worst process and device, and note what the others hold.

    Several candidates in the same process and device are different faults that share a line, so all
    of those are kept.
    """

    def gpu_kinds_first(candidate: Candidate) -> tuple[bool, tuple[int, float]]:
        return not candidate.kind.startswith("gpu-"), threat(candidate)

    by_memory: dict[Hashable, list[Candidate]] = {}
    for candidate in sorted(duplicates, key=gpu_kinds_first):
        by_memory.setdefault(candidate.memory, []).append(candidate)
    kept, *others = by_memory.values()

    elsewhere = []
    for candidates in others:
        held = sum(candidate.held_bytes or 0 for candidate in candidates)
        elsewhere.append((candidates[0].space, held))
    merged = [candidate for candidates in others for candidate in candidates]
    return [replace(kept[0], elsewhere=elsewhere, duplicates=merged), *kept[1:]]


def _with_shortage(selected: list[Candidate], shortage: Candidate) -> list[Candidate]:
    """Add a failed request to the fault that caused it, or else as a fault of its own."""
    for position, candidate in enumerate(selected):
        if _has_caused(candidate, shortage):
            cause = replace(candidate, shortages=[*candidate.shortages, shortage])
            return [*selected[:position], cause, *selected[position + 1 :]]
    return [*selected, shortage]


def _has_caused(candidate: Candidate, shortage: Candidate) -> bool:
    """Return whether a fault is in the memory that ran out, and leaks or is on the same line."""
    if candidate.memory != shortage.memory:
        return False
    if candidate.verdict is Verdict.LEAK:
        return True
    return bool(shortage.location.line) and candidate.location.has_same_line(shortage.location)


def _is_unexplained(holder: Candidate, selected: Sequence[Candidate]) -> bool:
    """Return whether a holder is on a line of its own, and has more than all known faults do."""
    if any(candidate.location.has_same_line(holder.location) for candidate in selected):
        return False
    explained = sum(
        candidate.held_bytes or 0 for candidate in selected if candidate.device == "host"
    )
    return (holder.held_bytes or 0) >= max(holder.space.process.policy.least_retained, explained)
