"""Classifies how a series of sizes changes over the run: level, growing, a sawtooth, and so on.

Most tests use the lower envelope, which at each point is the lowest value from there to the end.
Temporaries and the teeth of a sawtooth never raise it. A "floor" is the lowest point of one
repetition (a step or an epoch), and a point's "position" is its repetition number.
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

Point = tuple[float, float]  # (position, value)

_BINS = 48  # the most floors that a series is reduced to


class Form(Enum):
    LEVEL = auto()
    ONE_OFF = auto()  # it rose in a jump or two, and stayed
    SAWTOOTH = auto()  # it fills by degrees, and is emptied
    FILLED = auto()  # it rose by degrees, and stopped
    FILLING = auto()  # it rises ever more slowly, towards a ceiling
    UNEVEN = auto()  # it still rises, but in too few jumps or for too short a time to tell
    GROWING = auto()  # it has risen steadily since some onset


@dataclass(frozen=True)
class Shape:
    """The form of a series, with the size and the time of its rise."""

    form: Form = Form.LEVEL
    gained: float = 0
    phase: Phase | None = None  # the phase in which it gained that
    onset: int = 0  # the samples at which the rise began and ended
    end: int = 0
    growth: Growth | None = None  # the rate, for GROWING and UNEVEN
    to_come: float = 0  # for FILLING: how much more it is expected to gain
    jumps: int = 0  # for ONE_OFF: the number of large rises
    left_behind: float = 0  # for SAWTOOTH: by how much its lowest points have risen

    @property
    def grows(self) -> bool:
        return self.form is Form.GROWING

    @property
    def has_risen(self) -> bool:
        """Return whether it rose gradually, even if it has since stopped."""
        return self.form not in (Form.LEVEL, Form.ONE_OFF)


def most_significant(shapes: Iterable[Shape], policy: Policy) -> Shape:
    """Return the largest shape, preferring leaks, and among those one outside preparation."""

    def rank(shape: Shape) -> tuple[bool, bool, float]:
        leaks = shape.grows and shape.gained >= policy.least_leak
        in_main_work = shape.phase is not None and not shape.phase.is_preparation
        return leaks and in_main_work, leaks, shape.gained

    return max(shapes, key=rank, default=Shape())


def over_the_run(series: Series, phases: Sequence[Phase], first: int, last: int) -> Shape:
    """Classify a series in each phase, and return the most significant shape.

    The series is known from sample `first` to sample `last`, inclusive.
    """
    shapes = [
        _classify_in_phase(series, phase, first, last)
        for phase in phases
        if phase.indices[0] < last and first < phase.indices[-1]
    ]
    if not shapes:
        return Shape()
    shape = most_significant(shapes, phases[0].policy)
    if not shape.grows:
        return shape
    # One leak can continue through several loops.
    in_all_phases = sum(other.gained for other in shapes if other.grows)
    in_all_phases = min(in_all_phases, max(series) - min(series))
    return replace(shape, gained=max(shape.gained, in_all_phases))


def _classify_in_phase(series: Series, whole: Phase, first: int, last: int) -> Shape:
    phase = _trim_final_release(series, whole.between(first, last))
    policy = phase.policy
    start, end = phase.indices[0], phase.indices[-1]
    values = [series[index] for index in phase.indices]
    if max(values) <= min(values):
        return Shape(phase=whole, onset=start, end=end)

    # If its start was not seen, the series is taken to have risen from 0 since its process began.
    start_was_seen = whole.seen_from_start and (start > first or start == 0)
    baseline = series[max(start - 1, 0)] if start_was_seen else 0
    shape = (
        _find_steady_growth(values, phase, baseline)
        or _find_late_growth(values, phase)
        or _find_repeated_jumps(values, phase)
        or _find_final_rises(values, phase)
    )
    # Very slow growth must not hide a large rise that came before it.
    is_negligible = shape is not None and shape.gained < policy.least_noticeable
    has_large_rise = min(values[-2:]) - min(values) >= policy.least_leak
    if shape is None or (is_negligible and has_large_rise):
        shape = _find_sawtooth(values, policy) or _classify_settling(values, phase, baseline)
    return replace(shape, phase=whole, onset=shape.onset or start, end=shape.end or end)


def classify_peaks(peaks: Series, phase: Phase) -> Shape:
    """Find steady growth in the peaks of a buffer that is refilled in each epoch or round.

    The result is level if there is no such growth, or too few epochs to tell.
    """
    axis = phase.judging_axis
    if axis is phase.axes[-1]:
        return Shape()
    points = _points(axis, [peaks[index] for index in phase.indices])
    highest = [max(repetition) for _, repetition in groupby(points, _position)]
    rate = _steady_rate(_floors(highest), phase.policy)
    if not rate:
        return Shape()
    return Shape(
        Form.GROWING,
        gained=min(rate * axis.repetitions, highest[-1][1]),
        phase=phase,
        onset=phase.indices[0],
        end=phase.indices[-1],
        growth=_growth(rate, axis, axis, phase),
    )


def is_climbing(series: Series, policy: Policy) -> bool:
    """Return whether a series was near its peak and still rising when it was last not empty.

    This works without a count of steps.
    """
    peak = max(series)
    nonempty = [value for value in series if value > peak * policy.minor**2]
    if len(nonempty) < policy.fewest_rises or nonempty[-1] < policy.nearly_all * peak:
        return False
    earlier = nonempty[: int(len(nonempty) * (1 - policy.tolerance))]
    return nonempty[-1] > (1 + policy.minor * policy.tolerance) * max(earlier)


def lasting(series: Series, policy: Policy) -> float:
    """Return the highest level that a series kept for several samples in a row."""
    windows = zip(*(series[skipped:] for skipped in range(policy.fewest_rises)), strict=False)
    return max(map(min, windows), default=min(series, default=0))


def _trim_final_release(series: Series, phase: Phase) -> Phase:
    """End the phase at the series' peak, if most of the rise is freed just before the end.

    A pipeline runs ahead, so its generator frees its memory a few steps before the loop ends.
    """
    values = [series[index] for index in phase.indices]
    positions = phase.axes[-1].values
    highest = values.index(max(values))
    span = positions[-1] - positions[0]
    peaks_near_end = positions[-1] - positions[highest] <= phase.policy.minor * span
    if peaks_near_end and values[-1] < (values[0] + values[highest]) / 2:
        return phase.between(0, phase.indices[highest])
    return phase


def _find_steady_growth(values: Series, phase: Phase, baseline: float) -> Shape | None:
    """Find growth at a steady rate through the whole phase."""
    axis = phase.judging_axis
    floors = _floors(_points(axis, values))
    rate = _steady_rate(floors, phase.policy)
    if not rate:
        return None

    # Going by the rate leaves out any unrelated jump. What was measured caps the result.
    warm_position, warm_value = _envelope(floors)[_warm_up_length(floors, phase.policy)]
    warm_up_repetitions = axis.repetitions - (axis.values[-1] - warm_position)
    final = max(values[-1], floors[-1][1])
    gained = min(
        rate * axis.repetitions,
        final - min(baseline, *values),
        final - warm_value + rate * warm_up_repetitions,
    )

    # Report the rate in the finest unit in which the growth shows.
    unit = axis
    for finer in phase.axes[phase.axes.index(axis) + 1 :]:
        if _grows_within(unit, finer, values, gained, phase):
            unit = finer
    return Shape(Form.GROWING, gained, growth=_growth(rate, axis, unit, phase))


def _find_late_growth(values: Series, phase: Phase) -> Shape | None:
    """Find steady growth that begins partway, by trying the last half, quarter, and so on."""
    positions = phase.axes[-1].values
    span = positions[-1] - positions[0]
    if not span:
        return None
    envelope = _envelope(_points(phase.axes[-1], values))
    share = 1 / 2
    while True:
        tail_start = bisect_right(positions, positions[-1] - share * span) - 1
        if len(set(positions[tail_start:])) < phase.policy.fewest_repetitions:
            return None
        rate = _steady_rate(_floors(envelope[tail_start:]), phase.policy)
        if rate:
            onset = _find_onset(envelope, tail_start, rate)
            shape = _confirm_late_growth(values, phase, envelope, onset, rate)
            if shape:
                return shape
        share /= 2


def _find_onset(envelope: Sequence[Point], tail_start: int, rate: float) -> int:
    """Return the index at which the envelope last rose at less than half of `rate`."""
    # With half the rate subtracted, that point is a minimum.
    detrended = [value - rate / 2 * position for position, value in envelope]
    lowest = min(detrended[tail_start:])
    onset = tail_start if detrended[tail_start] <= lowest else detrended.index(lowest)
    lookback = _BINS // 8
    while onset and min(detrended[max(onset - lookback, 0) : onset]) < detrended[onset]:
        onset -= 1
    return onset


def _confirm_late_growth(
    values: Series, phase: Phase, envelope: Sequence[Point], onset: int, rate: float
) -> Shape | None:
    """Return the shape of the growth since `onset`, unless it has a harmless explanation."""
    policy = phase.policy
    tail = _phase_since(phase, onset)
    shape = _find_steady_growth(values[onset:], tail, envelope[onset][1])
    if not shape:
        return None
    # It must be faster than before, or it may be the end of warm-up.
    earlier = _floors(envelope[: onset + 1])
    if len(earlier) < policy.fewest_rises or median(_rates_by_third(earlier)) >= rate:
        return None
    # It must reach new highs, or it may be the last tooth of a sawtooth.
    above_earlier = envelope[-1][1] - lasting(values[: onset + 1], policy)
    if above_earlier < policy.most * shape.gained:
        return None
    if tail.judging_axis.seen < policy.fewest_repetitions:
        return None

    # The growth may have begun at any time since the previous sample.
    before_onset = min(
        envelope[onset][1] - envelope[onset - 1][1],
        rate * _span(envelope[onset - 1 : onset + 1]),
    )
    is_long = _span(envelope[onset:]) >= policy.shortest_onset * _span(envelope)
    return replace(
        shape,
        form=Form.GROWING if is_long else Form.UNEVEN,
        onset=phase.indices[onset],
        gained=shape.gained + before_onset,
    )


def _phase_since(phase: Phase, start: int) -> Phase:
    """Return the part of a phase from its sample number `start` on, with repetitions recounted."""
    tail = phase.between(phase.indices[start], phase.indices[-1])
    axes = [
        replace(axis, repetitions=max(round(axis.values[-1] - axis.values[0]), 1))
        for axis in tail.axes
    ]
    share = axes[-1].repetitions / max(phase.axes[-1].repetitions, 1)
    usable = [axis for axis in axes if axis.seen >= phase.policy.fewest_repetitions]
    return replace(tail, axes=usable or axes[-1:], seconds=phase.seconds * share)


def _find_repeated_jumps(values: Series, phase: Phase) -> Shape | None:
    """Find a few similar jumps to new highs, of which the next is not yet overdue."""
    policy, axis = phase.policy, phase.judging_axis
    floors = _floors(_points(axis, values))
    warm_up = _warm_up_length(floors, policy) if len(floors) >= policy.fewest_repetitions else 0
    envelope = _envelope(floors[warm_up:])
    gained = envelope[-1][1] - envelope[0][1]
    least_jump = gained / policy.fewest_repetitions
    jumps = [position for position, rise in _rises(envelope) if rise > least_jump]

    # Two jumps may be a coincidence, unless the job has had too few epochs to make more.
    few_epochs = policy.again_and_again <= phase.axes[0].seen < policy.fewest_repetitions
    fewest_jumps = policy.again_and_again - 1 if few_epochs else policy.again_and_again
    if len(jumps) < fewest_jumps:
        return None

    above_first_half = floors[-1][1] - max(value for _, value in floors[: len(floors) // 2])
    if above_first_half < policy.tolerance * gained:
        return None
    longest_pause = max(after - before for before, after in pairwise(jumps))
    span = _span(envelope)
    is_overdue = envelope[-1][0] - jumps[-1] > (1 + policy.most) * longest_pause
    if longest_pause < policy.warm_up * span or is_overdue:
        return None
    unit = next((unit for unit in phase.axes if unit.seen >= policy.again_and_again), axis)
    return Shape(Form.UNEVEN, gained, growth=_growth(gained / span, axis, unit, phase))


def _find_final_rises(values: Series, phase: Phase) -> Shape | None:
    """Find growth in the last few samples alone, which are too few to give a steady rate."""
    policy, axis = phase.policy, phase.axes[-1]
    floors = _lowest_per_position(_points(axis, values))
    start = len(floors) - 1
    while start and floors[start][1] - floors[start - 1][1] >= policy.least_noticeable:
        start -= 1
    rises = len(floors) - 1 - start
    if not policy.again_and_again <= rises <= start:
        return None
    gained = floors[-1][1] - floors[start][1]
    above_earlier = floors[-1][1] - max(value for _, value in floors[: start + 1])
    if above_earlier < max(policy.least_leak, policy.most * gained):
        return None
    tail = _phase_since(phase, bisect_left(axis.values, floors[start][0]))
    growth = _growth(gained / _span(floors[start:]), tail.axes[-1], tail.axes[-1], tail)
    return Shape(Form.UNEVEN, gained, onset=tail.indices[0], growth=growth)


def _find_sawtooth(values: Series, policy: Policy) -> Shape | None:
    """Find a series that fills in many small rises and is then emptied.

    A step's temporaries are emptied too, but they come in one large rise.
    """
    height = max(values) - min(values)
    falls = [i for i in range(1, len(values)) if values[i - 1] - values[i] > policy.most * height]
    if not falls:
        return None
    # Emptying can take more than one sample, so a trough is the lowest value until the next fall.
    troughs = [min(values[start:end]) for start, end in pairwise([*falls, len(values)])]
    rises = [after - before for before, after in pairwise(values) if after > before]
    small_rises = [rise for rise in rises if rise <= policy.tolerance * height]
    if len(small_rises) < policy.fewest_rises * (len(troughs) + 1):
        return None
    if sum(small_rises) < policy.most * sum(rises):
        return None
    left_behind = _rise_of_troughs([values[0], *troughs], max(small_rises), policy)
    return Shape(Form.SAWTOOTH, height, left_behind=left_behind)


def _rise_of_troughs(troughs: Series, error: float, policy: Policy) -> float:
    """Return how far a sawtooth's lowest points rose, or 0 if they have stopped rising.

    A trough is seen only at the next sample, and so may read too high by `error`.
    """
    rise = troughs[-1] - troughs[0] - error
    later_half = troughs[-1] - troughs[(len(troughs) - 1) // 2] - error
    return rise if rise > 0 and later_half >= policy.minor * rise else 0


def _classify_settling(values: Series, phase: Phase, baseline: float) -> Shape:
    """Classify a series that has no steady growth, by how it reached its final level."""
    policy, axis = phase.policy, phase.axes[-1]
    points = _points(axis, values)
    # The last few values may all include temporaries, so the final level is their minimum.
    last_few = max(round(len(values) * policy.minor / 2), 2)
    level = min(values[-last_few:])
    envelope = [
        (position, min(value, level)) for position, value in _envelope(_lowest_per_position(points))
    ]
    gained = level - envelope[0][1]
    if not _is_gradual(envelope, gained, policy) or level < policy.most * lasting(values, policy):
        return _classify_one_off(envelope, level, policy)

    full_at = next(index for index, (_, value) in enumerate(_envelope(points)) if value >= level)
    filled = Shape(Form.FILLED, level - min(baseline, *values), end=phase.indices[full_at])
    span = _span(envelope)
    if not _is_still_rising(envelope, policy.minor * gained / span, policy):
        return Shape(Form.ONE_OFF, gained) if _is_negligible(gained, level, policy) else filled

    # Assume that the rate keeps falling by the same factor with each third of the span.
    first, second, last = _rates_by_third(envelope)
    decay_since_second = last / second if second else 1
    decay_since_first = (last / first) ** 0.5 if first else 1
    decay = min(decay_since_second, decay_since_first)
    if decay >= policy.nearly_all:
        return replace(filled, form=Form.UNEVEN, growth=_growth(gained / span, axis, axis, phase))
    to_come = last * span / 3 * decay / (1 - decay)
    if _is_negligible(gained + to_come, level, policy):
        return Shape(Form.ONE_OFF, gained)
    return replace(filled, form=Form.FILLING, to_come=to_come)


def _classify_one_off(envelope: Sequence[Point], level: float, policy: Policy) -> Shape:
    """Classify a series that did not rise gradually, by what it gained after warm-up."""
    after_warm_up = envelope[_warm_up_length(envelope, policy) - 1 :]
    gained = level - after_warm_up[0][1]
    if gained <= 0:
        return Shape()
    if _is_negligible(gained, level, policy):
        return Shape(Form.ONE_OFF, gained)
    jumps = [rise for _, rise in _rises(after_warm_up) if rise > policy.minor * gained]
    return Shape(Form.ONE_OFF, gained, jumps=len(jumps))


def _is_negligible(rise: float, level: float, policy: Policy) -> bool:
    """Return whether a rise that ends is too small to say how the series reached `level`."""
    return rise < min(policy.minor * level, policy.least_retained)


def _steady_rate(floors: Sequence[Point], policy: Policy) -> float | None:
    """Return the growth per repetition after warm-up, or None if the growth is not steady.

    Steady growth shows in each third of the points, comes in several rises, and lasts to the end.
    """
    if len(floors) < policy.fewest_repetitions:
        return None
    floors = floors[_warm_up_length(floors, policy) :]
    envelope = _envelope(floors)
    rates = _rates_by_third(envelope)
    rate = median(rates)  # one jump spoils only one third
    if rate <= 0 or min(rates) < policy.slowest_third * rate or _tails_off(rates, policy):
        return None
    gained = min(rate * _span(floors), envelope[-1][1] - envelope[0][1])
    is_steady = (
        _exceeds_noise(floors, gained, policy)
        and _is_still_rising(envelope, rate, policy)
        and _is_gradual(envelope, gained, policy)
    )
    return rate if is_steady else None


def _tails_off(rates: Sequence[float], policy: Policy) -> bool:
    """Return whether the rates of three thirds slow down twice, or sharply at the end."""
    first, second, last = rates
    if last < policy.slowing**2 * median(rates):
        return True
    return second < policy.slowing * first and last < policy.slowing * second


def _exceeds_noise(floors: Sequence[Point], gained: float, policy: Policy) -> bool:
    """Return whether a gain shows in the medians too. Noise alone can lift an envelope's end."""
    values = [value for _, value in floors]
    third = max(len(values) // 3, 1)
    rise_of_medians = median(values[-third:]) - median(values[:third])
    noise = median(abs(after - before) for before, after in pairwise(values))
    return rise_of_medians >= policy.tolerance * gained and noise <= policy.most * gained


def _is_gradual(envelope: Sequence[Point], gained: float, policy: Policy) -> bool:
    """Return whether the gain came in several rises, of which none dominates."""
    rises = [rise for _, rise in _rises(envelope) if rise > 0]
    if gained <= 0 or len(rises) < policy.fewest_rises:
        return False
    span = _span(envelope) or 1
    capped_rises = []
    for (x0, y0), (x1, y1) in pairwise(envelope):
        # A rise counts only up to its fair share, which is larger where samples are far apart.
        fair_share = max(1 / policy.fewest_rises, (x1 - x0) / span)
        capped_rises.append(min(y1 - y0, gained * fair_share))
    return sum(capped_rises) >= (1 - policy.most / policy.fewest_rises) * gained


def _is_still_rising(envelope: Sequence[Point], rate: float, policy: Policy) -> bool:
    """Return whether the envelope keeps up a fair part of `rate` in its last stretch.

    That stretch is longer than any earlier pause, so that a pause is not mistaken for the end.
    """
    rises, span = _rises(envelope), _span(envelope)
    least_rise = policy.tolerance * rate * span / len(rises)
    rose_at = [position for position, rise in rises if rise > least_rise]
    longest_pause = max((after - before for before, after in pairwise(rose_at)), default=0)
    stretch = max(policy.minor * span, (1 + policy.most) * longest_pause)
    end, level = envelope[-1]
    return level - _interpolate(envelope, end - stretch) >= policy.tolerance * rate * stretch


def _grows_within(coarse: Axis, fine: Axis, values: Series, gained: float, phase: Phase) -> bool:
    """Return whether growth goes on inside the coarse repetitions, and not only between them."""
    if fine.repetitions < phase.policy.again_and_again * coarse.repetitions:
        return False
    all_indices = range(len(values))
    indices = list(compress(all_indices, phase.at_steps)) or all_indices
    envelope = _envelope([(fine.values[index], values[index]) for index in indices])
    point_at = dict(zip(indices, envelope, strict=True))
    rates = []
    for _, repetition in groupby(indices, lambda index: coarse.values[index]):
        # A repetition's first sample may come before its set-up has finished.
        points = [point_at[index] for index in repetition][1:]
        if points and _span(points):
            rates.append((points[-1][1] - points[0][1]) / _span(points))
    if not rates:
        return False
    return median(rates) > phase.policy.tolerance * gained / fine.repetitions


def _growth(rate: float, axis: Axis, unit: Axis, phase: Phase) -> Growth:
    """Convert a rate per repetition of `axis` to a `Growth` per repetition of `unit`."""
    repetitions = max(unit.repetitions, 1)
    bytes_per_unit = rate if unit is axis else rate * axis.repetitions / repetitions
    return Growth(
        bytes=max(round(bytes_per_unit), 1),
        per=unit.unit,
        repetitions=unit.repetitions,
        seconds_each=round(phase.seconds / repetitions, 6),
    )


def _points(axis: Axis, values: Series) -> list[Point]:
    return list(zip(axis.values, values, strict=True))


def _position(point: Point) -> float:
    return point[0]


def _lowest_per_position(points: Sequence[Point]) -> list[Point]:
    return [min(repetition) for _, repetition in groupby(points, _position)]


def _floors(points: Sequence[Point]) -> list[Point]:
    """Return the lowest point of each repetition, or of each of `_BINS` bins if there are more."""
    start, width = points[0][0], _span(points) / _BINS
    lowest: dict[float, Point] = {}
    for point in points:
        key = min((point[0] - start) // width, _BINS - 1) if width else 0
        if key not in lowest or point[1] < lowest[key][1]:
            lowest[key] = point
    return sorted(lowest.values())


def _warm_up_length(points: Sequence[Point], policy: Policy) -> int:
    return max(int(len(points) * policy.warm_up), 1)


def _envelope(points: Sequence[Point]) -> list[Point]:
    """Replace the value of each point with the lowest value from there to the end."""
    lows = list(accumulate((value for _, value in reversed(points)), min))
    return [(position, low) for (position, _), low in zip(points, reversed(lows), strict=True)]


def _rises(envelope: Sequence[Point]) -> list[Point]:
    """Return (position, rise since the previous point) for each point after the first."""
    return [(after[0], after[1] - before[1]) for before, after in pairwise(envelope)]


def _interpolate(envelope: Sequence[Point], position: float) -> float:
    """Return the envelope's value at a position, which is clamped to its ends."""
    after = bisect_right(envelope, (position, float("inf")))
    after = min(max(after, 1), len(envelope) - 1)
    (x0, y0), (x1, y1) = envelope[after - 1], envelope[after]
    if x1 <= x0:
        return y1
    fraction = min(max((position - x0) / (x1 - x0), 0), 1)
    return y0 + (y1 - y0) * fraction


def _span(points: Sequence[Point]) -> float:
    return points[-1][0] - points[0][0]


def _rates_by_third(envelope: Sequence[Point]) -> list[float]:
    """Return the growth per repetition in each third of the points."""
    corners = [envelope[round((len(envelope) - 1) * i / 3)] for i in range(4)]
    return [(y1 - y0) / (x1 - x0) if x1 > x0 else 0 for (x0, y0), (x1, y1) in pairwise(corners)]
