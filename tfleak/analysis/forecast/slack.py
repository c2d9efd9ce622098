"""What growth drags along: the allocator's free space, and temporaries that grow with it."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tfleak.analysis.accounts.books import Books
from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.forecast.term import Term
from tfleak.analysis.forecast.trend import Curve, Trend, measure
from tfleak.analysis.model.progress import Progress
from tfleak.analysis.model.timeline import Series, total
from tfleak.report import Verdict
from tfleak.report.words import MIB

# Of what grows: low, likely and high. It comes in jumps, which a short look may miss.
_USUAL_SLACK = (0.0, 0.03, 0.15)
_ENOUGH_TO_SHOW_IT = 300 * MIB
_CLAIM = "Temporary copies, or memory that is freed but kept for reuse, grow with it"


def terms(
    judgement: Judgement, progress: Progress, growth: Sequence[Term], rate: float
) -> Iterator[Term]:
    """`rate` is that of the other terms together."""
    books, policy = judgement.books, progress.process.policy
    idle = (each.resident for each in books.accounts if each.holder.is_slack)
    slack = Trend() if books.space.pool else _steady(total(idle, len(books.total)), progress)
    peaks = _steady(_highs(books, progress), progress)
    # Free space also rises when a buffer drains, which adds nothing to the job's size.
    unexplained = max(measure(books.total, progress).rate - rate, 0)
    free = (min(slack.low, unexplained), min(slack.rate, unexplained), slack.high)
    # Temporaries take up free space while they last, so the two do not add.
    beside = [max(own, peak - rate) for own, peak in zip(free, peaks.rates, strict=True)]
    for term in (each for each in growth if each.likely.rate):
        seen = (each / rate if rate and term.likely.rate < math.inf else 0 for each in beside)
        unseen = 0 if books.space.pool else min(_ENOUGH_TO_SHOW_IT / (rate * progress.span or 1), 1)
        shares = map(max, seen, (share * unseen for share in _USUAL_SLACK))
        low, likely, high = (c.times(share) for c, share in zip(term.curves, shares, strict=True))
        yield Term(low, likely, high, _CLAIM)
    if not rate and peaks.rise >= policy.least_leak:
        yield Term(Curve(), Curve(peaks.rate), Curve(peaks.high), "Each step's peak goes on rising")
    elif not rate and slack.rise >= policy.least_leak:
        is_a_fault = any(group.verdict is Verdict.ALLOCATOR for group in judgement.findings)
        likely = Curve(slack.rate if is_a_fault else 0)
        yield Term(
            Curve(),
            likely,
            Curve(slack.high),
            "Memory that is freed but kept for reuse goes on growing",
        )


def _steady(series: Series, progress: Progress) -> Trend:
    trend = measure(series, progress)
    is_much = trend.rise >= progress.process.policy.least_noticeable
    return trend if is_much and trend.low > 0 and math.isinf(trend.fading) else Trend()


def _highs(books: Books, progress: Progress) -> Series:
    """The most that has been live within a step, since warm-up."""
    space = books.space
    samples = space.process.timeline.samples
    peaks = (
        [s.peak for s in space.pool.states] if space.pool else [s.live_peak or 0 for s in samples]
    )
    warm = progress.positions[0] + progress.process.policy.warm_up * progress.span
    first = progress.indices[max(bisect_right(progress.positions, warm) - 1, 0)]
    return [*peaks[:first], *accumulate(peaks[first:], max)]
