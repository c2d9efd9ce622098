"""Weighs a job's large peaks against its other faults, so that each is reported once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.arbiter.group import Group
from tfleak.analysis.arbiter.judgement import Judgement
from tfleak.analysis.arbiter.selection import Candidate
from tfleak.report import Kind, Verdict

# These kinds are known by their size or shape alone, so a rule's finding may be their cause.
_MEASURED_ONLY = (Kind.LARGE_PEAK, Kind.BACKLOG, Kind.MANY_INTERMEDIATES)


@dataclass(frozen=True, kw_only=True, eq=False)
class LargePeak(Candidate):
    """Memory that is a large share of a peak, whether or not any sample saw it."""

    explained: Sequence[Account] = ()  # the accounts whose growth it caused
    is_before_the_work: bool = False  # it was reached before the job's last loop began

    def accounts_in(self, breakdown: Breakdown) -> list[Account]:
        grown = [account for account in self.explained if account in breakdown.accounts]
        return [*super().accounts_in(breakdown), *grown]


def without_side_effects(
    judgements: Sequence[Judgement], peaks: Sequence[LargePeak]
) -> list[Judgement]:
    """Drop the findings and doubts about growth that is only part of a large peak."""
    explained = {account for peak in peaks for account in peak.explained}

    def others(groups: Sequence[Group]) -> list[Group]:
        return [group for group in groups if group.lead.case.account not in explained]

    return [
        replace(judgement, findings=others(judgement.findings), doubts=others(judgement.doubts))
        for judgement in judgements
    ]


def with_large_peaks(selected: Sequence[Candidate], peaks: Sequence[LargePeak]) -> list[Candidate]:
    """Add each large peak that is more than another view of a fault which is already selected."""
    result = list(selected)
    for peak in peaks:
        if peak.kind not in _MEASURED_ONLY:
            # A known cause says more than that some line had the most when memory ran out.
            result = [
                other
                for other in result
                if not (other.kind is Kind.LARGEST_AT_THE_END and _has_most_of(peak, other))
            ]
        if not any(_accounts_for(other, peak) for other in result):
            result.append(peak)
    return result


def _accounts_for(fault: Candidate, peak: LargePeak) -> bool:
    if fault.kind is Kind.POOL_EXHAUSTED and fault.memory == peak.memory:
        return True  # Its evidence lists what filled the pool.
    if not _has_most_of(fault, peak):
        return False
    if fault.verdict is Verdict.ALLOCATOR:
        # No setting lowers a peak of live memory. But one can return it before the work begins.
        return peak.is_before_the_work
    # With no known cause, a peak may be a copy of what a holder has.
    may_be_its_effect = peak.kind in _MEASURED_ONLY and fault.kind is not peak.kind
    return may_be_its_effect or fault.location.has_same_line(peak.location)


def _has_most_of(one: Candidate, other: Candidate) -> bool:
    """Return whether one fault is in the same memory as another, and large enough to explain it."""
    least_bytes = other.space.process.policy.cause_share * (other.held_bytes or 0)
    return one.memory == other.memory and (one.held_bytes or 0) >= least_bytes
