"""How fast a series rises as the job goes on, and whether that rate itself changes."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median, quantiles

from tfleak.analysis.model.phases import CLOCKS
from tfleak.analysis.model.progress import Progress
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.policy import Policy
from tfleak.report.words import MIB

_LAG = 0.2  # of what was seen. One jump then spoils less than a third of the differences
_CLEAR = 4  # times the scatter


@dataclass(frozen=True)
class Trend:
    """Rates are for one position."""

    rate: float = 0  # now
    low: float = 0
    high: float = 0
    mean: float = 0  # with its jumps
    acceleration: float = 0
    possible_acceleration: float = 0  # one that is too weakly seen to be likely
    to_come: float = math.inf  # if it is slowing, all that is still to come
    rise: float = 0  # over what the rate was measured on
    periods: float = 0  # how many were compared with the one before, if it went by rounds


def fit_in_loop(series: Series, progress: Progress, since: int = 0) -> Trend:
    """Each sample is held against the same point of an earlier round, so that what comes and goes
    within a round drops out."""
    policy, samples = progress.process.policy, progress.process.timeline.samples
    own = [
        (p, at) for p, at in zip(progress.positions, progress.indices, strict=True) if at >= since
    ]
    at_steps = [(p, at) for p, at in own if samples[at].at_step]
    points = dict(at_steps if len(at_steps) > 0.5 * len(own) else own[::-1])
    places = sorted(points)
    if len(places) < policy.again_and_again:
        return Trend()
    values, span = [series[points[place]] for place in places], places[-1] - places[0]
    period = next((each for each in progress.periods if span > 2 * each), 0)
    lag = max(_LAG * span // period, 1) * period if period else _LAG * span
    start = places[0] + max(policy.warm_up * span, period) + lag
    rates = [
        (place - lag / 2, (value - _value_at(place - lag, places, values)) / lag)
        for place, value in zip(places, values, strict=True)
        if place >= min(start, places[-1])
    ]
    measured = places[-1] - rates[0][0] + lag / 2
    each = [rate for _, rate in rates]
    low, usual, high = quantiles(each, n=4, method="inclusive") if len(each) > 1 else each * 3
    rounds = measured / period if period else 0
    steady = Trend(usual, low, high, sum(each) / len(each), rise=usual * measured, periods=rounds)
    is_enough = len(rates) >= policy.again_and_again and not 0 < rounds < policy.fewest_rises
    if not is_enough or usual <= 0:
        return steady
    trend = _bent(steady, rates, places[-1], lag, policy)
    # Against a clock, growth also speeds up whenever the job gets more of the CPU.
    is_by_clock = not progress.is_placed and progress.phase.axes[-1].unit in CLOCKS
    if trend.acceleration and (is_by_clock or len(rates) <= policy.fewest_repetitions):
        return replace(
            steady, high=max(steady.high, trend.high), possible_acceleration=trend.acceleration
        )
    return trend


def _bent(
    steady: Trend, rates: list[tuple[float, float]], now: float, lag: float, policy: Policy
) -> Trend:
    third = len(rates) // 3
    (then, early), (lately, late) = (
        map(median, zip(*part, strict=True)) for part in (rates[:third], rates[-third:])
    )
    if late < policy.slowing * early:
        fading = late * (lately - then) / math.log(early / late) if late > 0 else 0
        return replace(steady, low=min(steady.low, late), to_come=fading)
    bend = (late - early) / (lately - then)
    _, usual, scatter = quantiles((abs(r - late - bend * (p - lately)) for p, r in rates), n=4)
    # A jump adds scatter. Unlike a change of pace, it leaves the rate rising on both its sides.
    if median((r1 - r0) / (p1 - p0) for (p0, r0), (p1, r1) in pairwise(rates)) > 0.5 * bend:
        scatter = usual
    if late - early <= max(_CLEAR * scatter, MIB / lag):
        return steady
    rate = late + bend * (now - lately)
    return replace(steady, rate=rate, low=rate - scatter, high=rate + scatter, acceleration=bend)


def _value_at(place: float, places: Series, values: Series) -> float:
    after = min(max(bisect_left(places, place), 1), len(places) - 1)
    share = (place - places[after - 1]) / (places[after] - places[after - 1])
    return values[after - 1] + (values[after] - values[after - 1]) * min(max(share, 0), 1)


Point = tuple[float, float]  # (position, value)


def interpolate(points: list[Point], position: float) -> float:
    """Return the value at a position, which is clamped to the ends of the sorted points."""
    after = bisect_right(points, (position, math.inf))
    if after == 0:
        return points[0][1]
    if after == len(points):
        return points[-1][1]
    (x0, y0), (x1, y1) = points[after - 1], points[after]
    return y0 + (y1 - y0) * (position - x0) / (x1 - x0)
