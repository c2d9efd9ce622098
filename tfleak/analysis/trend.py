"""Decides whether a series grows steadily with its repetitions.

It works on the lower envelope: at each point, the least that the series ever is again. Temporaries
and the teeth of a sawtooth never raise that. Growth counts as steady when the envelope climbs in
each third of the run after warm-up, in several separate rises, and is still climbing at the end.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median

from tfleak.analysis.thresholds import MIN_LEAK, MIN_NOTICEABLE_GROWTH, MIN_REPETITIONS

Point = tuple[float, float]

_BINS = 48
_WARM_UP = 0.15
_LATEST_ONSET = 0.5


@dataclass(frozen=True)
class Trend:
    rate: float = 0.0  # for each repetition
    total: float = 0.0
    steady: bool = False

    @property
    def leaks(self) -> bool:
        return self.steady and self.total >= MIN_LEAK

    @property
    def suspicious(self) -> bool:
        """Growing, but by too little or in too few rises to tell."""
        return not self.leaks and self.total >= (MIN_NOTICEABLE_GROWTH if self.steady else MIN_LEAK)


def find_trend(points: Iterable[Point], fewest_jumps: int = 3) -> Trend:
    """`points` are (repetition, value), in order, with any number for each repetition."""
    floors = _floors(points)
    if len(floors) < MIN_REPETITIONS:
        return _irregular(floors, 0, fewest_jumps)
    warm = max(1, int(len(floors) * _WARM_UP))
    rate = _steady_rate(floors[warm:])
    if rate:
        lowest = min(value for _, value in floors)
        return Trend(rate, min(rate * _span(floors), floors[-1][1] - lowest), steady=True)
    late = int(len(floors) * _LATEST_ONSET)
    # A late start must break new ground, or it may be the last tooth of a saw; and speed up, or
    # it may be the end of warm-up.
    new_ground = floors[-1][1] - max(value for _, value in floors[:late])
    rate = _steady_rate(floors[late:]) if len(floors) - late >= 2 * MIN_REPETITIONS else None
    earlier = (floors[late][1] - floors[warm][1]) / _span(floors[warm : late + 1])
    if rate and rate > earlier and new_ground >= rate * _span(floors[late:]) / 2:
        return Trend(rate, min(rate * _span(floors[late:]), new_ground), steady=True)
    return _irregular(floors, warm, fewest_jumps)


def _floors(points: Iterable[Point]) -> list[Point]:
    """The lowest point of each repetition, or of each of at most _BINS runs of them."""
    ordered = list(points)
    if not ordered:
        return []
    start, width = ordered[0][0], _span(ordered) / _BINS
    lowest: dict[float, Point] = {}
    for point in ordered:
        key = min((point[0] - start) // width, _BINS - 1) if width else 0
        if key not in lowest or point[1] < lowest[key][1]:
            lowest[key] = point
    return sorted(lowest.values())


def envelope_of(floors: Sequence[Point]) -> list[Point]:
    lows = list(accumulate((value for _, value in reversed(floors)), min))
    return [(place, low) for (place, _), low in zip(floors, reversed(lows), strict=True)]


def _level_at(envelope: Sequence[Point], place: float) -> float:
    after = min(max(bisect_right(envelope, (place, float("inf"))), 1), len(envelope) - 1)
    (x0, y0), (x1, y1) = envelope[after - 1], envelope[after]
    return y0 + (y1 - y0) * min(max((place - x0) / (x1 - x0), 0), 1) if x1 > x0 else y1


def _span(points: Sequence[Point]) -> float:
    return points[-1][0] - points[0][0]


def _rates_by_third(envelope: Sequence[Point]) -> list[float]:
    corners = [envelope[round((len(envelope) - 1) * i / 3)] for i in range(4)]
    return [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in pairwise(corners)]


def _steady_rate(floors: Sequence[Point]) -> float | None:
    envelope = envelope_of(floors)
    first, second, last = rates = _rates_by_third(envelope)
    rate = median(rates)  # one jump spoils only one third
    tailing_off = last < 0.45 * rate or (second < 0.7 * first and last < 0.7 * second)
    if rate <= 0 or min(rates) < rate / 5 or tailing_off:
        return None
    growth = min(rate * _span(floors), envelope[-1][1] - envelope[0][1])
    rises = [(after[0], after[1] - before[1]) for before, after in pairwise(envelope)]
    in_four_or_more = sum(min(rise, growth / 4) for _, rise in rises) >= 0.85 * growth
    # Noise lifts the end of an envelope, but not the middle of the values.
    values, third = [value for _, value in floors], len(floors) // 3
    above_noise = median(values[-third:]) - median(values[:third]) >= growth / 4
    above_noise &= growth >= 2 * median(abs(after - before) for before, after in pairwise(values))
    going = _still_going(
        envelope, [at for at, rise in rises if rise > growth / 4 / len(rises)], rate
    )
    return rate if in_four_or_more and above_noise and going else None


def _still_going(envelope: Sequence[Point], risen_at: Sequence[float], rate: float) -> bool:
    longest_pause = max((after - before for before, after in pairwise(risen_at)), default=0)
    tail = max(0.12 * _span(envelope), 1.5 * longest_pause)
    end, level = envelope[-1]
    return level - _level_at(envelope, end - tail) >= rate * tail / 4


def _irregular(floors: Sequence[Point], warm: int, fewest_jumps: int) -> Trend:
    """Growth in a few like jumps to new ground, with the next one not yet overdue."""
    if len(floors) - warm < 3:
        return Trend()
    envelope = envelope_of(floors[warm:])
    total = envelope[-1][1] - envelope[0][1]
    rises = [(after[0], after[1] - before[1]) for before, after in pairwise(envelope)]
    jumps = [place for place, rise in rises if rise > total / 6]
    new_ground = floors[-1][1] - max(value for _, value in floors[: len(floors) // 2])
    if len(jumps) < fewest_jumps or new_ground < total / 4:
        return Trend()
    pause = max(after - before for before, after in pairwise(jumps))
    if pause < _span(envelope) / 6 or envelope[-1][0] - jumps[-1] > 1.5 * pause:
        return Trend()
    return Trend(total / _span(envelope), total)
