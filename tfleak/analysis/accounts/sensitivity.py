"""Finds the smallest leak that a run would have shown, by adding leaks to what it measured.

How small that is depends on the number of repetitions, and on how much the accounts vary anyway.
"""

from tfleak.analysis.accounts import shapes
from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.model.phases import Phase
from tfleak.analysis.model.timeline import Series

# The first leak to try gains this many times the least growth that is noticed, since warm-up and
# the last repetition do not count.
_FIRST_MARGIN = 1.5
# Untraced growth up to this share of the named holders' growth is taken for their bookkeeping.
_BOOKKEEPING_SHARE = 0.25
_MAX_DOUBLINGS = 6  # A promise about a still larger leak would be of no use.
_MAX_LINES = 3  # Each costs several fits, and the lines that vary most hide a leak best.


def smallest_visible_leak(breakdown: Breakdown, phase: Phase) -> float | None:
    """Return the bytes per finest repetition at which a leak shows, or None if none is certain to.

    The leak is tried on the lines that vary most, and in the memory that is traced to no line.
    """
    positions = phase.axes[-1].values
    span = positions[-1] - positions[0]
    if not span:
        return None
    bookkeeping = _BOOKKEEPING_SHARE * breakdown.named_growth.get(phase, 0)
    rate = _FIRST_MARGIN * max(phase.policy.least_noticeable, bookkeeping) / span
    places = _best_hiding_places(breakdown, phase)
    for _ in range(_MAX_DOUBLINGS + 1):
        if all(_would_show(series, phase, rate) for series in places):
            return max(rate, 1)
        rate *= 2
    return None


def _best_hiding_places(breakdown: Breakdown, phase: Phase) -> list[Series]:
    """Return the sizes of the accounts in which a leak is hardest to see. They may be negative."""

    def variation(account: Account) -> float:
        sizes = [account.bytes[index] for index in phase.indices]
        return max(sizes) - min(sizes)

    own = [account for account in breakdown.accounts if not account.is_worker]
    lines = sorted((account for account in own if account.line), key=variation, reverse=True)
    places = [account.bytes for account in lines[:_MAX_LINES]]

    timeline = breakdown.space.process.timeline
    untraced = timeline.total(one.bytes for one in own if one.holder is Holder.UNEXPLAINED)
    if breakdown.space.has_lines:
        # Untraced memory is what is resident beyond the other accounts. So a leak there is first
        # taken for the writing of pages that those have allocated.
        unwritten = timeline.total(account.untouched for account in own if account.untouched)
        untraced = [size - part for size, part in zip(untraced, unwritten, strict=True)]
    return [*places, untraced]


def _would_show(sizes: Series, phase: Phase, rate: float) -> bool:
    """Return whether an account would grow noticeably if it leaked `rate` bytes a repetition."""
    positions = phase.axes[-1].values
    leaking = list(sizes)
    for index, position in zip(phase.indices, positions, strict=True):
        leaking[index] += rate * (position - positions[0])
    shape = shapes.classify([max(size, 0) for size in leaking], [phase], 0, len(leaking) - 1)
    return shape.grows and shape.gained >= phase.policy.least_noticeable
