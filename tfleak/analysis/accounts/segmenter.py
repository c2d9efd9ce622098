"""Gives a series its shape over the whole run.

It works on the lower envelope: at each point, the least that the series ever is again. Temporaries
and the teeth of a saw never raise that.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate, compress, groupby, pairwise
from statistics import median

from tfleak.analysis.model.phases import Axis, Phase
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.policy import Policy
from tfleak.report import Growth

Point = tuple[float, float]  # a repetition, and a value

_BINS = 48


class Form(Enum):
    LEVEL = auto()
    ONE_OFF = auto()  # it rose in a jump or two, and stayed
    SAWTOOTH = auto()  # it fills by degrees, and is emptied
    FILLED = auto()  # it rose by degrees, and stopped
    FILLING = auto()  # it rises ever more slowly, towards a ceiling
    UNEVEN = auto()  # it still rises, but in too few jumps or for too short a time to tell
    GROWING = auto()  # steadily, since some onset


@dataclass(frozen=True)
class Shape:
    form: Form = Form.LEVEL
    gained: float = 0
    phase: Phase | None = None  # in which it did so
    onset: int = 0  # the samples at which that began and ended
    end: int = 0
    growth: Growth | None = None  # if it is growing or uneven
    to_come: float = 0  # if it is filling
    jumps: int = 0  # of a one-off
    left_behind: float = 0  # of a sawtooth: by how much its lowest points have risen

    @property
    def grows(self) -> bool:
        return self.form is Form.GROWING

    @property
    def has_risen(self) -> bool:
        """By degrees, whether or not it goes on."""
        return self.form not in (Form.LEVEL, Form.ONE_OFF)


def weightiest(shapes: Iterable[Shape], policy: Policy) -> Shape:
    def weight(shape: Shape) -> tuple[bool, bool, float]:
        leaks = shape.grows and shape.gained >= policy.least_leak
        in_the_work = shape.phase is not None and not shape.phase.is_preparation
        return leaks and in_the_work, leaks, shape.gained

    return max(shapes, key=weight, default=Shape())


def over_the_run(series: Series, phases: Sequence[Phase], first: int, last: int) -> Shape:
    """The series is known from its `first` sample to its `last`."""
    within = (p for p in phases if p.indices[0] < last and first < p.indices[-1])
    shapes = [segment(series, phase, first, last) for phase in within]
    shape = weightiest(shapes, phases[0].policy) if shapes else Shape()
    if shape.grows:  # one fault can run on through several loops
        in_all = sum(each.gained for each in shapes if each.grows)
        return replace(shape, gained=max(shape.gained, min(in_all, max(series) - min(series))))
    return shape


def segment(series: Series, whole: Phase, first: int, last: int) -> Shape:
    phase = _before_letting_go(series, whole.between(first, last))
    start, end = phase.indices[0], phase.indices[-1]
    values = [series[index] for index in phase.indices]
    # What was there when it was first seen came since its process began.
    was_seen = whole.seen_from_start and (start > first or not start)
    before = series[max(start - 1, 0)] if was_seen else 0
    if max(values) <= min(values):
        return Shape(phase=whole, onset=start, end=end)
    shape = (
        _steady(values, phase, before)
        or _late(values, phase)
        or _jumps(values, phase)
        or _last_rises(values, phase)
    )
    is_trickle = shape and shape.gained < phase.policy.least_noticeable
    after_a_flood = min(values[-2:]) - min(values) >= phase.policy.least_leak
    if not shape or (is_trickle and after_a_flood):
        shape = _sawtooth(values, phase.policy) or _settling(values, phase, before)
    return replace(shape, phase=whole, onset=shape.onset or start, end=shape.end or end)


def of_peaks(peaks: Series, phase: Phase) -> Shape:
    """For what is filled afresh in each epoch or round, if there are enough of those."""
    axis = phase.judging_axis
    own = zip(axis.values, (peaks[index] for index in phase.indices), strict=True)
    highest = [max(points) for _, points in groupby(own, lambda point: point[0])]
    rate = _steady_rate(_floors(highest), phase.policy) if axis is not phase.axes[-1] else None
    if not rate:
        return Shape()
    gained = min(rate * axis.repetitions, highest[-1][1])
    ends = phase.indices[0], phase.indices[-1]
    return Shape(Form.GROWING, gained, phase, *ends, _growth(rate, axis, axis, phase))


def is_climbing(series: Series, policy: Policy) -> bool:
    """At its highest when it was last there, and higher than a while before. It needs no steps."""
    peak = max(series)
    held = [value for value in series if value > peak * policy.minor**2]
    earlier = held[: int(len(held) * (1 - policy.tolerance))]
    is_highest = len(held) >= policy.fewest_rises and held[-1] >= policy.nearly_all * peak
    return is_highest and held[-1] > (1 + policy.minor * policy.tolerance) * max(earlier)


def lasting(series: Series, policy: Policy) -> float:
    """The most that it was for several samples on end."""
    windows = zip(*(series[skipped:] for skipped in range(policy.fewest_rises)), strict=False)
    return max(map(min, windows), default=min(series, default=0))


def _before_letting_go(series: Series, phase: Phase) -> Phase:
    """A pipeline runs ahead, so its generator lets go a few steps before the loop ends."""
    values, finest = [series[index] for index in phase.indices], phase.axes[-1].values
    highest = values.index(max(values))
    near_the_end = finest[-1] - finest[highest] <= phase.policy.minor * (finest[-1] - finest[0])
    if near_the_end and values[-1] < (values[0] + values[highest]) / 2:
        return phase.between(0, phase.indices[highest])
    return phase


def _steady(values: Series, phase: Phase, before: float) -> Shape | None:
    axis = phase.judging_axis
    floors = _floors(list(zip(axis.values, values, strict=True)))
    rate = _steady_rate(floors, phase.policy)
    if not rate:
        return None
    # The rate leaves out a jump that has nothing to do with it.
    warm = _envelope(floors)[_warm(floors, phase.policy)]
    end, beyond = max(values[-1], floors[-1][1]), axis.repetitions - (axis.values[-1] - warm[0])
    gained = min(rate * axis.repetitions, end - min(before, *values), end - warm[1] + rate * beyond)
    unit = axis
    for finer in phase.axes[phase.axes.index(axis) + 1 :]:
        unit = finer if _grows_within(unit, finer, values, gained, phase) else unit
    return Shape(Form.GROWING, gained, growth=_growth(rate, axis, unit, phase))


def _late(values: Series, phase: Phase) -> Shape | None:
    """It must break new ground, or it may be the last tooth of a saw; and speed up, or it may be
    the end of warm-up."""
    policy, places = phase.policy, phase.axes[-1].values
    envelope, span = _envelope(list(zip(places, values, strict=True))), places[-1] - places[0]
    share = 1 / 2
    while span:
        middle = bisect_right(places, places[-1] - share * span) - 1
        if len(set(places[middle:])) < policy.fewest_repetitions:
            break
        share /= 2
        rate = _steady_rate(_floors(envelope[middle:]), policy)
        if not rate:
            continue
        # Growth began where the envelope last ran at less than half that rate.
        bent = [value - rate / 2 * place for place, value in envelope]
        start = middle if bent[middle] <= min(bent[middle:]) else bent.index(min(bent[middle:]))
        while start and min(bent[max(start - _BINS // 8, 0) : start]) < bent[start]:
            start -= 1
        tail = _since(phase, start)
        shape = _steady(values[start:], tail, envelope[start][1])
        earlier = _floors(envelope[: start + 1])
        if not shape or len(earlier) < policy.fewest_rises or median(_thirds(earlier)) >= rate:
            continue
        is_new = (
            envelope[-1][1] - lasting(values[: start + 1], policy) >= policy.most * shape.gained
        )
        is_long = places[-1] - places[start] >= policy.shortest_onset * span
        if is_new and tail.judging_axis.seen >= policy.fewest_repetitions:
            # It may have begun anywhere since the sample before.
            early = min(
                envelope[start][1] - envelope[start - 1][1],
                rate * _span(envelope[start - 1 : start + 1]),
            )
            form = Form.GROWING if is_long else Form.UNEVEN
            return replace(
                shape, form=form, onset=phase.indices[start], gained=shape.gained + early
            )
    return None


def _since(phase: Phase, start: int) -> Phase:
    tail = phase.between(phase.indices[start], phase.indices[-1])
    axes = [replace(a, repetitions=max(round(a.values[-1] - a.values[0]), 1)) for a in tail.axes]
    share = axes[-1].repetitions / max(phase.axes[-1].repetitions, 1)
    often = [axis for axis in axes if axis.seen >= phase.policy.fewest_repetitions]
    return replace(tail, axes=often or axes[-1:], seconds=phase.seconds * share)


def _jumps(values: Series, phase: Phase) -> Shape | None:
    """A few like jumps to new ground, with the next one not yet overdue."""
    policy, axis = phase.policy, phase.judging_axis
    floors = _floors(list(zip(axis.values, values, strict=True)))
    envelope = _envelope(
        floors[_warm(floors, policy) * (len(floors) >= policy.fewest_repetitions) :]
    )
    gained = envelope[-1][1] - envelope[0][1]
    jumps = [place for place, rise in _rises(envelope) if rise > gained / policy.fewest_repetitions]
    # Two are a coincidence, unless the job has had only a few epochs to make more.
    few_epochs = policy.again_and_again <= phase.axes[0].seen < policy.fewest_repetitions
    if len(jumps) < policy.again_and_again - few_epochs:
        return None
    new_ground = floors[-1][1] - max(value for _, value in floors[: len(floors) // 2])
    pause, span = max(after - before for before, after in pairwise(jumps)), _span(envelope)
    is_due = envelope[-1][0] - jumps[-1] <= (1 + policy.most) * pause
    if new_ground < policy.tolerance * gained or pause < policy.warm_up * span or not is_due:
        return None
    unit = next((each for each in phase.axes if each.seen >= policy.again_and_again), axis)
    return Shape(Form.UNEVEN, gained, growth=_growth(gained / span, axis, unit, phase))


def _last_rises(values: Series, phase: Phase) -> Shape | None:
    """Find growth in the last few samples alone, which are too few to give a steady rate."""
    policy, axis = phase.policy, phase.axes[-1]
    points = zip(axis.values, values, strict=True)
    floors = [min(own) for _, own in groupby(points, lambda point: point[0])]
    start = len(floors) - 1
    while start and floors[start][1] - floors[start - 1][1] >= policy.least_noticeable:
        start -= 1
    rises = len(floors) - 1 - start
    if not policy.again_and_again <= rises <= start:
        return None
    gained = floors[-1][1] - floors[start][1]
    new_ground = floors[-1][1] - max(value for _, value in floors[: start + 1])
    if new_ground < max(policy.least_leak, policy.most * gained):
        return None
    tail = _since(phase, bisect_left(axis.values, floors[start][0]))
    growth = _growth(gained / _span(floors[start:]), tail.axes[-1], tail.axes[-1], tail)
    return Shape(Form.UNEVEN, gained, onset=tail.indices[0], growth=growth)


def _sawtooth(values: Series, policy: Policy) -> Shape | None:
    """It fills by many small rises, unlike a step's temporaries."""
    height = max(values) - min(values)
    changes = [after - before for before, after in pairwise(values)]
    troughs = [after for before, after in pairwise(values) if before - after > policy.most * height]
    small = [change for change in changes if 0 < change <= policy.tolerance * height]
    is_gradual = len(small) >= policy.fewest_rises * (len(troughs) + 1)
    if troughs and is_gradual and sum(small) >= policy.most * sum(max(c, 0) for c in changes):
        left_behind = _rise_of_troughs([values[0], *troughs], max(small), policy)
        return Shape(Form.SAWTOOTH, height, left_behind=left_behind)
    return None


def _rise_of_troughs(troughs: Series, error: float, policy: Policy) -> float:
    """Return how far a sawtooth's lowest points rose, or 0 if they have stopped rising.

    A trough is seen only at the next sample, and so may read too high by `error`.
    """
    rise = troughs[-1] - troughs[0] - error
    later_half = troughs[-1] - troughs[(len(troughs) - 1) // 2] - error
    return rise if rise > 0 and later_half >= policy.minor * rise else 0


def _settling(values: Series, phase: Phase, before: float) -> Shape:
    policy, axis = phase.policy, phase.axes[-1]
    points = list(zip(axis.values, values, strict=True))
    # The last few values may all be temporaries.
    level = min(values[-max(round(len(values) * policy.minor / 2), 2) :])
    each = [min(own) for _, own in groupby(points, lambda point: point[0])]
    envelope = [(place, min(value, level)) for place, value in _envelope(each)]
    gained = level - envelope[0][1]
    if not _is_gradual(envelope, gained, policy) or level < policy.most * lasting(values, policy):
        after_warm_up = envelope[_warm(envelope, policy) - 1 :]
        gained = level - after_warm_up[0][1]
        jumps = sum(rise > policy.minor * gained for _, rise in _rises(after_warm_up))
        jumps = 0 if _is_detail(gained, level, policy) else jumps
        return Shape(Form.ONE_OFF, gained, jumps=jumps) if gained > 0 else Shape()
    full = next(i for i, (_, value) in enumerate(_envelope(points)) if value >= level)
    shape = Shape(Form.FILLED, level - min(before, *values), end=phase.indices[full])
    if not _still_going(envelope, policy.minor * gained / _span(envelope), policy):
        return Shape(Form.ONE_OFF, gained) if _is_detail(gained, level, policy) else shape
    first, second, last = _thirds(envelope)
    slowing = min(last / second if second else 1, (last / first) ** 0.5 if first else 1)
    if slowing >= policy.nearly_all:
        growth = _growth(gained / _span(envelope), axis, axis, phase)
        return replace(shape, form=Form.UNEVEN, growth=growth)
    to_come = last * _span(envelope) / 3 * slowing / (1 - slowing)
    if _is_detail(gained + to_come, level, policy):
        return Shape(Form.ONE_OFF, gained)
    return replace(shape, form=Form.FILLING, to_come=to_come)


def _is_detail(rise: float, level: float, policy: Policy) -> bool:
    """A small rise that ends says nothing of how the rest came to be there."""
    return rise < min(policy.minor * level, policy.least_retained)


def _steady_rate(floors: Sequence[Point], policy: Policy) -> float | None:
    """After warm-up it climbs in each third, in several rises, and is climbing at the end."""
    if len(floors) < policy.fewest_repetitions:
        return None
    floors = floors[_warm(floors, policy) :]
    envelope = _envelope(floors)
    first, second, last = rates = _thirds(envelope)
    rate = median(rates)  # one jump spoils only one third
    tails_off = last < policy.slowing**2 * rate
    tails_off |= second < policy.slowing * first and last < policy.slowing * second
    if rate <= 0 or min(rates) < policy.slowest_third * rate or tails_off:
        return None
    gained = min(rate * _span(floors), envelope[-1][1] - envelope[0][1])
    # Noise lifts the end of an envelope, but not the middle of the values.
    values, third = [value for _, value in floors], max(len(floors) // 3, 1)
    is_clear = median(values[-third:]) - median(values[:third]) >= policy.tolerance * gained
    is_clear &= median(abs(b - a) for a, b in pairwise(values)) <= policy.most * gained
    is_going = _still_going(envelope, rate, policy)
    return rate if is_clear and is_going and _is_gradual(envelope, gained, policy) else None


def _is_gradual(envelope: Sequence[Point], gained: float, policy: Policy) -> bool:
    """No rise counts for more than its share, which is larger where samples are far apart."""
    counted = sum(
        min(y1 - y0, gained * max(1 / policy.fewest_rises, (x1 - x0) / (_span(envelope) or 1)))
        for (x0, y0), (x1, y1) in pairwise(envelope)
    )
    if sum(rise > 0 for _, rise in _rises(envelope)) < policy.fewest_rises:
        return False
    return gained > 0 and counted >= (1 - policy.most / policy.fewest_rises) * gained


def _still_going(envelope: Sequence[Point], rate: float, policy: Policy) -> bool:
    """Its last stretch is longer than any of its pauses, and has its share of the growth."""
    rises, span = _rises(envelope), _span(envelope)
    risen_at = [at for at, rise in rises if rise > policy.tolerance * rate * span / len(rises)]
    pause = max((after - before for before, after in pairwise(risen_at)), default=0)
    tail = max(policy.minor * span, (1 + policy.most) * pause)
    end, level = envelope[-1]
    return level - _level_at(envelope, end - tail) >= policy.tolerance * rate * tail


def _grows_within(coarse: Axis, fine: Axis, values: Series, gained: float, phase: Phase) -> bool:
    """Whether growth goes on inside the coarse repetitions, and not only between them."""
    if fine.repetitions < phase.policy.again_and_again * coarse.repetitions:
        return False
    chosen = list(compress(range(len(values)), phase.at_steps)) or range(len(values))
    envelope = _envelope([(fine.values[index], values[index]) for index in chosen])
    rates = []
    for _, members in groupby(zip(chosen, envelope, strict=True), lambda m: coarse.values[m[0]]):
        # A repetition's first sample may come before its set-up has finished.
        points = [point for _, point in members][1:]
        if points and _span(points):
            rates.append((points[-1][1] - points[0][1]) / _span(points))
    return bool(rates) and median(rates) > phase.policy.tolerance * gained / fine.repetitions


def _growth(rate: float, axis: Axis, unit: Axis, phase: Phase) -> Growth:
    """`rate` is along `axis`."""
    repetitions = max(unit.repetitions, 1)
    each = rate if unit is axis else rate * axis.repetitions / repetitions
    return Growth(
        bytes=max(round(each), 1),
        per=unit.unit,
        repetitions=unit.repetitions,
        seconds_each=round(phase.seconds / repetitions, 6),
    )


def _floors(points: Sequence[Point]) -> list[Point]:
    """The lowest point of each repetition, or of each of at most _BINS runs of them."""
    start, width = points[0][0], _span(points) / _BINS
    lowest: dict[float, Point] = {}
    for point in points:
        key = min((point[0] - start) // width, _BINS - 1) if width else 0
        if key not in lowest or point[1] < lowest[key][1]:
            lowest[key] = point
    return sorted(lowest.values())


def _warm(points: Sequence[Point], policy: Policy) -> int:
    return max(int(len(points) * policy.warm_up), 1)


def _envelope(points: Sequence[Point]) -> list[Point]:
    lows = list(accumulate((value for _, value in reversed(points)), min))
    return [(place, low) for (place, _), low in zip(points, reversed(lows), strict=True)]


def _rises(envelope: Sequence[Point]) -> list[Point]:
    return [(after[0], after[1] - before[1]) for before, after in pairwise(envelope)]


def _level_at(envelope: Sequence[Point], place: float) -> float:
    after = min(max(bisect_right(envelope, (place, float("inf"))), 1), len(envelope) - 1)
    (x0, y0), (x1, y1) = envelope[after - 1], envelope[after]
    return y0 + (y1 - y0) * min(max((place - x0) / (x1 - x0), 0), 1) if x1 > x0 else y1


def _span(points: Sequence[Point]) -> float:
    return points[-1][0] - points[0][0]


def _thirds(envelope: Sequence[Point]) -> list[float]:
    """The rate in each."""
    corners = [envelope[round((len(envelope) - 1) * i / 3)] for i in range(4)]
    return [(y1 - y0) / (x1 - x0) if x1 > x0 else 0 for (x0, y0), (x1, y1) in pairwise(corners)]
