"""The trend fit, which answers "is it growing, and how fast?" for every part of tfleak.

A window slides over the series, and each of its places gives one rate. The trend's rate is their
median, so a one-off jump, which spoils only the windows that contain it, does not change it. Where
the series has a rhythm, the window is a whole number of periods long, and whatever comes and goes
within a period drops out. The rates in the three thirds of the series show whether it is slowing.

A point is (position, value). A position is a count of steps or iterations, or a time, and rates are
in bytes per position.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import fmean, median, quantiles

from tfleak.analysis.model.phases import CLOCKS
from tfleak.analysis.model.progress import Progress
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.policy import Policy
from tfleak.report.words import MIB

Point = tuple[float, float]

_MAX_FLOORS = 48  # a long series is reduced to this many points before its shape is judged

# The window's length, as a share of the series. One jump then spoils under a third of the windows.
_WINDOW_SHARE = 0.2
_MIN_WINDOWS = 3  # for a median that one jump cannot spoil
# A rise is a stair if it is above this share of the mean rise between points. A series needs
# several stairs before their spacing is taken for its period.
_STAIR_SHARE = 0.25
_MIN_STAIRS = 4
# The windows have missed part of a steady leak if their rate is under this share of the leak's.
MISSED_RATE_SHARE = 0.75
# A rate that falls by less than this factor over a third of the series shows no ceiling.
SLOWEST_DECAY = 0.9

# Growth has stopped if its last stretch has under this share of the rate. That stretch is at least
# a share of the series, and a multiple of its longest earlier pause.
_STOPPED_RATE_SHARE = 0.25
_LAST_STRETCH_SHARE = 0.1
OVERDUE_FACTOR = 1.5

# A gain is more than noise if this share of it shows in the medians of the first and last thirds,
# and if neighbouring points usually differ by no more than the other share of it.
_MEDIAN_GAIN_SHARE = 0.25
_NOISE_SHARE = 0.5

# A rate is accelerating if it has risen by this many times its scatter, and by a noticeable amount.
_ACCELERATION_SIGNIFICANCE = 4
_MIN_ACCELERATION = MIB  # more in a late window than in an early one

# For `is_climbing`. A series is empty below the first share of its peak, and near its peak from the
# second on. It is climbing if its last quarter took it this far above all earlier values.
_EMPTY_SHARE = 0.01
_NEAR_PEAK_SHARE = 0.9
_CLIMBING_FACTOR = 1.025


@dataclass(frozen=True)
class Trend:
    """How fast a series rises. The default is a level series."""

    rate: float = 0  # the median over the windows, or the present rate if it is accelerating
    low: float = 0  # the quartiles
    high: float = 0
    mean: float = 0  # which includes any jumps
    # The rate of the lower envelope in each third of the points.
    early: float = 0
    middle: float = 0
    late: float = 0
    decay: float = 1  # the factor by which the rate is expected to change over the next third
    to_come: float = math.inf  # if it is slowing down, how much more it will rise
    span: float = 0  # the distance that the windows cover
    periods: float = 0  # that distance in iterations of an outer loop, if the windows follow one
    acceleration: float = 0
    possible_acceleration: float = 0  # one that was seen too weakly to be likely

    @property
    def rise(self) -> float:
        """Return how much the series rose over the span, leaving out its jumps."""
        return self.rate * self.span

    def has_paused(self, usual_rate: float, policy: Policy) -> bool:
        """Return whether the series rose far more slowly than `usual_rate` in any third."""
        return min(self.early, self.middle, self.late) < policy.slowest_third * usual_rate


@dataclass(frozen=True)
class _Windows:
    """The rates in all the places of a window that slides over a series."""

    rates: Sequence[Point]  # (the window's centre, its rate)
    length: float
    points: Sequence[Point]  # those after warm-up

    @property
    def end(self) -> float:
        return self.points[-1][0]

    @property
    def span(self) -> float:
        return self.end - self.rates[0][0] + self.length / 2

    def early_and_late(self) -> tuple[Point, Point]:
        """Return the median centre and rate of the first third of the windows, and of the last."""
        third = len(self.rates) // 3
        return _median_point(self.rates[:third]), _median_point(self.rates[-third:])


def fit(points: Sequence[Point], warm_up: int = 0) -> Trend:
    """Fit a trend to points in order of position, leaving out the first `warm_up` of them."""
    windows = _slide(points, points[warm_up][0])
    return _summarize(windows) if windows else Trend()


def fit_in_loop(series: Series, progress: Progress, since: int = 0) -> Trend:
    """Fit a trend for extrapolation, to a series' values in a loop from sample `since` on.

    The windows follow the iterations of an outer loop, if more than two were seen. The result has
    an acceleration, or a finite `to_come`, only if the evidence for that is clear.
    """
    policy = progress.process.policy
    points = _points_in_loop(series, progress, since)
    if len(points) < _MIN_WINDOWS:
        return Trend()
    period = next((length for length in progress.periods if span(points) > 2 * length), 0)
    windows = _slide(points, points[0][0] + max(policy.warm_up * span(points), period), period)
    if windows is None:
        return Trend()
    trend = replace(_summarize(windows), periods=windows.span / period if period else 0)
    steady = replace(trend, to_come=math.inf)

    has_few_periods = 0 < trend.periods < policy.fewest_rises
    if len(windows.rates) < _MIN_WINDOWS or has_few_periods or trend.rate <= 0:
        return steady
    # The thirds cut across periods, so the windows must show any slowing too. A jump early on makes
    # the early windows high as well, but then the last two thirds are alike.
    (_, early), (_, late) = windows.early_and_late()
    if late < policy.slowing * early and trend.late < SLOWEST_DECAY * trend.middle:
        return replace(trend, low=min(trend.low, late))

    accelerating = _find_acceleration(steady, windows)
    if accelerating is None:
        return steady
    # Against a clock, growth also speeds up whenever the job gets more of the CPU.
    is_by_clock = not progress.counts_iterations and progress.phase.axes[-1].unit in CLOCKS
    if is_by_clock or len(windows.rates) <= policy.fewest_repetitions:
        high = max(steady.high, accelerating.high)
        return replace(steady, high=high, possible_acceleration=accelerating.acceleration)
    return accelerating


def steady_rate(floors: Sequence[Point], policy: Policy) -> float | None:
    """Return the rate at which a series' floors rise after warm-up, or None if that is not steady.

    Steady growth shows in each third of the series, comes in several rises, and lasts to the end.
    """
    if len(floors) < policy.fewest_repetitions:
        return None
    warm_up = warm_up_length(floors, policy)
    whole_envelope = lower_envelope(floors)
    envelope = whole_envelope[warm_up:]
    measured_gain = envelope[-1][1] - envelope[0][1]
    if measured_gain <= 0:
        return None
    trend = fit(whole_envelope, warm_up)

    # Steadiness is judged with the jumps that recur in most thirds. Otherwise a trickle between
    # one jump in each epoch would pass for steady growth, and hide the jumps.
    usual = median((trend.early, trend.middle, trend.late))
    if usual <= 0 or trend.has_paused(usual, policy) or _tails_off(trend, usual, policy):
        return None
    gained = min(usual * span(envelope), measured_gain)
    is_steady = (
        _exceeds_noise(floors[warm_up:], gained)
        and is_still_rising(envelope, usual)
        and is_gradual(envelope, gained, policy)
    )
    if not is_steady:
        return None
    # If the rises are few and irregular, most windows can fall between them.
    with_all_rises = min(usual, trend.mean)
    return with_all_rises if trend.rate < MISSED_RATE_SHARE * with_all_rises else trend.rate


def is_gradual(envelope: Sequence[Point], gained: float, policy: Policy) -> bool:
    """Return whether a gain came in several rises, of which none dominates."""
    if gained <= 0 or sum(rise > 0 for _, rise in rises(envelope)) < policy.fewest_rises:
        return False
    equal_share = 1 / policy.fewest_rises
    length = span(envelope) or 1
    counted = 0.0
    for (x0, y0), (x1, y1) in pairwise(envelope):
        # A rise counts only up to its fair share, which is larger where samples are far apart.
        fair_share = max(equal_share, (x1 - x0) / length)
        counted += min(y1 - y0, gained * fair_share)
    # The fewest rises need not be equal, so half of one share may go uncounted.
    return counted >= (1 - equal_share / 2) * gained


def is_still_rising(envelope: Sequence[Point], rate: float) -> bool:
    """Return whether the envelope keeps up a fair part of `rate` in its last stretch.

    That stretch is longer than any earlier pause, so that a pause is not mistaken for the end.
    """
    stairs = _stair_positions(envelope, rate * span(envelope))
    longest_pause = max((after - before for before, after in pairwise(stairs)), default=0)
    stretch = max(_LAST_STRETCH_SHARE * span(envelope), OVERDUE_FACTOR * longest_pause)
    end, level = envelope[-1]
    return level - interpolate(envelope, end - stretch) >= _STOPPED_RATE_SHARE * rate * stretch


def is_climbing(series: Series, policy: Policy) -> bool:
    """Return whether a series was near its peak and still rising when it was last not empty.

    This needs no positions. It is for a stage's buffer, which fills at its own pace and may be
    emptied at any time.
    """
    peak = max(series)
    nonempty = [value for value in series if value > _EMPTY_SHARE * peak]
    if len(nonempty) < policy.fewest_rises or nonempty[-1] < _NEAR_PEAK_SHARE * peak:
        return False
    earlier = nonempty[: len(nonempty) * 3 // 4]
    return nonempty[-1] > _CLIMBING_FACTOR * max(earlier)


def sustained_level(series: Series, policy: Policy) -> float:
    """Return the highest level that a series kept for several samples in a row."""
    windows = zip(*(series[skipped:] for skipped in range(policy.fewest_rises)), strict=False)
    return max(map(min, windows), default=min(series, default=0))


def _points_in_loop(series: Series, progress: Progress, since: int) -> list[Point]:
    """Return one point for each position. Samples at steps are used, if most were taken there."""
    samples = progress.process.timeline.samples
    placed = zip(progress.positions, progress.indices, strict=True)
    placed_since = [(position, index) for position, index in placed if index >= since]
    at_steps = [(position, index) for position, index in placed_since if samples[index].at_step]
    if len(at_steps) > len(placed_since) / 2:
        index_at = dict(at_steps)
    else:
        index_at = dict(reversed(placed_since))  # the first sample at each position
    return [(position, series[index_at[position]]) for position in sorted(index_at)]


def _slide(points: Sequence[Point], start: float, period: float = 0) -> _Windows | None:
    """Return the rate in a window that ends at each point, and begins no earlier than `start`.

    The result is None if the points are all at one position.
    """
    after_start = [point for point in points if point[0] >= start] or points[-1:]
    length = _window_length(span(points), after_start, period)
    if length <= 0:
        return None
    end = points[-1][0]
    first_end = min(start + length, end)
    rates = []
    for position, value in points:
        if position >= first_end:
            earlier = interpolate(points, position - length)
            rates.append((position - length / 2, (value - earlier) / length))
    return _Windows(rates, length, after_start)


def _window_length(whole_span: float, points: Sequence[Point], period: float) -> float:
    """Return a window length that suits the rhythm of `points`, which are those after warm-up."""
    length = _WINDOW_SHARE * whole_span
    if period:
        return max(length // period, 1) * period
    spacing = _staircase_spacing(points)
    if spacing:
        length = max(round(length / spacing), 1) * spacing
    if len(points) > _MIN_WINDOWS:  # the last points may be far apart
        length = min(length, points[-_MIN_WINDOWS][0] - points[0][0])
    return length


def _staircase_spacing(points: Sequence[Point]) -> float | None:
    """Return the mean distance between the rises of a series that rises only now and then.

    A leak in every 50th step is such a series. A window of any other length would have sometimes
    one rise too many and sometimes one too few, and the median would then be one of the two.
    """
    if len(points) < 2:
        return None
    envelope = lower_envelope(points)
    stairs = _stair_positions(envelope, envelope[-1][1] - envelope[0][1])
    if not _MIN_STAIRS <= len(stairs) <= len(points) / 2:
        return None
    return (stairs[-1] - stairs[0]) / (len(stairs) - 1)


def _stair_positions(envelope: Sequence[Point], gained: float) -> list[float]:
    """Return the positions at which the envelope rose by more than a trickle."""
    least = _STAIR_SHARE * gained / (len(envelope) - 1)
    return [position for position, rise in rises(envelope) if rise > least]


def _summarize(windows: _Windows) -> Trend:
    """Return the trend that the windows show: their quartiles, and any slowing down."""
    rates = [rate for _, rate in windows.rates]
    low = usual = high = rates[0]
    if len(rates) > 1:
        low, usual, high = quantiles(rates, n=4, method="inclusive")
    early, middle, late = _rates_by_third(lower_envelope(windows.points))
    third = windows.span / 3
    decay = min(_change_over(third, middle, late), _change_over(third, early, late))

    # A rate that slows down is assumed to decay exponentially.
    to_come = math.inf
    if decay == 0:
        to_come = 0
    elif decay < 1:
        late_at, late_rate = late
        rate_now = late_rate * decay ** ((windows.end - late_at) / third)
        to_come = rate_now * third / -math.log(decay)
    return Trend(
        rate=usual,
        low=low,
        high=high,
        mean=fmean(rates),
        early=early[1],
        middle=middle[1],
        late=late[1],
        decay=decay,
        to_come=to_come,
        span=windows.span,
    )


def _rates_by_third(points: Sequence[Point]) -> list[Point]:
    """Return the centre and the rate of each third of the points."""
    corners = [points[round((len(points) - 1) * number / 3)] for number in range(4)]
    thirds = []
    for (x0, y0), (x1, y1) in pairwise(corners):
        rate = (y1 - y0) / (x1 - x0) if x1 > x0 else 0
        thirds.append(((x0 + x1) / 2, rate))
    return thirds


def _change_over(distance: float, before: Point, after: Point) -> float:
    """Return the factor by which a rate falls over `distance`, given it at two positions, or 1."""
    (x0, rate_before), (x1, rate_after) = before, after
    if rate_after >= rate_before or x1 <= x0:
        return 1
    return math.pow(rate_after / rate_before, distance / (x1 - x0))


def _tails_off(trend: Trend, usual: float, policy: Policy) -> bool:
    """Return whether the rate falls twice running, or by as much all at once at the end."""
    if trend.late < policy.slowing**2 * usual:
        return True
    slowed_first = trend.middle < policy.slowing * trend.early
    return slowed_first and trend.late < policy.slowing * trend.middle


def _find_acceleration(steady: Trend, windows: _Windows) -> Trend | None:
    """Return the trend with its acceleration and its present rate, if its rate clearly rises."""
    (early_at, early), (late_at, late) = windows.early_and_late()
    acceleration = (late - early) / (late_at - early_at)
    errors = [abs(rate - late - acceleration * (at - late_at)) for at, rate in windows.rates]
    _, median_error, scatter = quantiles(errors, n=4)
    # A jump adds scatter. Unlike a change of pace, it leaves the rate rising on both its sides.
    local = [(r1 - r0) / (x1 - x0) for (x0, r0), (x1, r1) in pairwise(windows.rates)]
    if median(local) > acceleration / 2:
        scatter = median_error
    least = max(_ACCELERATION_SIGNIFICANCE * scatter, _MIN_ACCELERATION / windows.length)
    if late - early <= least:
        return None
    rate = late + acceleration * (windows.end - late_at)
    return replace(
        steady, rate=rate, low=rate - scatter, high=rate + scatter, acceleration=acceleration
    )


def _exceeds_noise(floors: Sequence[Point], gained: float) -> bool:
    """Return whether a gain shows in the medians too. Noise alone can lift an envelope's end."""
    values = [value for _, value in floors]
    third = max(len(values) // 3, 1)
    rise_of_medians = median(values[-third:]) - median(values[:third])
    noise = median(abs(after - before) for before, after in pairwise(values))
    return rise_of_medians >= _MEDIAN_GAIN_SHARE * gained and noise <= _NOISE_SHARE * gained


def _median_point(points: Sequence[Point]) -> Point:
    return median(x for x, _ in points), median(y for _, y in points)


def find_floors(points: Sequence[Point]) -> list[Point]:
    """Return the lowest point at each position, or in each of some bins if there are many.

    The temporaries of a step do not raise them.
    """
    start, width = points[0][0], span(points) / _MAX_FLOORS
    lowest: dict[float, Point] = {}
    for point in points:
        key = min((point[0] - start) // width, _MAX_FLOORS - 1) if width else 0
        if key not in lowest or point[1] < lowest[key][1]:
            lowest[key] = point
    return sorted(lowest.values())


def lower_envelope(points: Sequence[Point]) -> list[Point]:
    """Replace each point's value with the lowest from there to the end.

    Neither temporaries nor the teeth of a sawtooth raise it.
    """
    lows = list(accumulate((value for _, value in reversed(points)), min))
    return [(position, low) for (position, _), low in zip(points, reversed(lows), strict=True)]


def warm_up_length(points: Sequence[Point], policy: Policy) -> int:
    """Return how many of the first points are warm-up."""
    return max(int(len(points) * policy.warm_up), 1)


def rises(points: Sequence[Point]) -> list[Point]:
    """Return (position, rise since the previous point) for each point after the first."""
    return [(after[0], after[1] - before[1]) for before, after in pairwise(points)]


def span(points: Sequence[Point]) -> float:
    return points[-1][0] - points[0][0]


def interpolate(points: Sequence[Point], position: float) -> float:
    """Return the value at a position, which is clamped to the ends of the points."""
    after = bisect_right(points, (position, math.inf))
    if after == 0:
        return points[0][1]
    if after == len(points):
        return points[-1][1]
    (x0, y0), (x1, y1) = points[after - 1], points[after]
    return y0 + (y1 - y0) * (position - x0) / (x1 - x0)
