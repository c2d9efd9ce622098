"""Classifies how a series of sizes changes over the run: level, growing, a sawtooth, and so on.

Every rate comes from `analysis.trend`. This module chooses the phase, the axis and the part of the
series to fit, and names the shapes that are not steady growth. A "floor" is the lowest point of one
repetition (a step or an epoch), and a point's "position" is its repetition number.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import compress, groupby, pairwise
from statistics import median, median_low

from tfleak.analysis import trend
from tfleak.analysis.model.phases import SEARCH, Axis, Phase
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.policy import Policy
from tfleak.analysis.trend import Point
from tfleak.report import Growth

_FINAL_RELEASE_SHARE = 0.1  # of a phase. Memory that is freed this late goes with the loop's end
_ONSET_LOOKBACK = 6  # points. A pause no longer than this is not the start of late growth
_MIN_JUMPS = 3  # two may be a coincidence
# A rise has reached new highs if this share of it is above all earlier levels. Less is asked of
# repeated jumps, which are compared with the first half of the series, and so with their own start.
_NEW_HIGH_SHARE = 0.5
_NEW_HIGH_SHARE_OF_JUMPS = 0.25
# As shares of the usual level's rise: the least depth of a dip that can hide it, and the least by
# which the dips themselves must rise. If they rise less, the memory is really given back.
_DEEP_DIP_SHARE = 0.25
_DIP_RISE_SHARE = 0.5

# As shares of a sawtooth's height: the least fall that empties it, and the largest small rise.
_EMPTYING_SHARE = 0.5
_SMALL_RISE_SHARE = 0.25
_LATE_TROUGH_SHARE = 0.1  # troughs are still rising if their later half has this share of the rise

_FINAL_LEVEL_SHARE = 0.05  # of the samples: the last ones, which give a series' final level
_KEPT_SHARE = 0.5  # a series that ends below this share of its highest level has not stayed full
_FILLING_RATE_SHARE = 0.1  # of its mean rate. A series that has slowed to less has filled
_NEGLIGIBLE_SHARE = 0.1  # a rise this small beside the level, or beside the gain, is a detail

# Growth is stated per step, and not per epoch, if an epoch has this many steps, and this share of
# the growth comes within the epochs.
_MIN_INNER_REPETITIONS = 3
_INNER_GROWTH_SHARE = 0.25


class Form(Enum):
    """The ways in which a series of sizes can change over a phase."""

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


def classify(series: Series, phases: Sequence[Phase], first: int, last: int) -> Shape:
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
    """Look for each kind of growth in one phase, and else say how the series settled."""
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
    rate = trend.steady_rate(trend.find_floors(highest), phase.policy)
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


def _trim_final_release(series: Series, phase: Phase) -> Phase:
    """End the phase at the series' peak, if most of the rise is freed just before the end.

    A pipeline runs ahead, so its generator frees its memory a few steps before the loop ends.
    """
    values = [series[index] for index in phase.indices]
    positions = phase.axes[-1].values
    highest = values.index(max(values))
    span = positions[-1] - positions[0]
    peaks_near_end = positions[-1] - positions[highest] <= _FINAL_RELEASE_SHARE * span
    if peaks_near_end and values[-1] < (values[0] + values[highest]) / 2:
        return phase.between(0, phase.indices[highest])
    return phase


def _find_steady_growth(values: Series, phase: Phase, baseline: float) -> Shape | None:
    """Find growth at a steady rate through the whole phase."""
    axis = phase.judging_axis
    points = _points(axis, values)
    floors = trend.find_floors(points)
    rate = trend.steady_rate(floors, phase.policy)
    if not rate:
        floors = _floors_without_dips(points)
        rate = trend.steady_rate(floors, phase.policy)
    if not rate:
        return None

    # Going by the rate leaves out any unrelated jump. What was measured caps the result.
    warm_up = trend.warm_up_length(floors, phase.policy)
    warm_position, warm_value = trend.lower_envelope(floors)[warm_up]
    warm_up_repetitions = axis.repetitions - (axis.values[-1] - warm_position)
    final = max(values[-1], floors[-1][1])
    gained = min(
        rate * axis.repetitions,
        final - min(baseline, *values),
        final - warm_value + rate * warm_up_repetitions,
    )

    # Report the rate in the finest unit in which the growth shows, or else for each trial.
    unit = axis
    is_per_trial = phase.kind == SEARCH and axis.unit == phase.unit
    for finer in phase.axes[phase.axes.index(axis) + 1 :]:
        if not is_per_trial and _grows_within(unit, finer, values, gained, phase):
            unit = finer
    return Shape(Form.GROWING, gained, growth=_growth(rate, axis, unit, phase))


def _floors_without_dips(points: Sequence[Point]) -> list[Point]:
    """Return floors made from the usual level of each repetition, or [] if those would mislead.

    A job that replaces a model or a function frees the old one first. A sample catches that moment
    in only some repetitions, and such dips make steady growth look like a few jumps. They may be
    left out if they rise too, since the memory is then not all given back.
    """
    usual, depths = [], []
    for position, repetition in groupby(points, _position):
        values = [value for _, value in repetition]
        usual.append((position, median_low(values)))
        depths.append(median_low(values) - min(values))
    floors = trend.find_floors(usual)
    rise = _rise_between_thirds(floors)
    first_third = max(len(depths) // 3, 1)
    has_deep_dips = max(depths[first_third:], default=0) >= _DEEP_DIP_SHARE * rise
    dips_rise = _rise_between_thirds(trend.find_floors(points)) >= _DIP_RISE_SHARE * rise
    return floors if has_deep_dips and dips_rise else []


def _rise_between_thirds(floors: Sequence[Point]) -> float:
    """Return by how much the last third's lowest floor is above the first third's."""
    third = max(len(floors) // 3, 1)
    return min(value for _, value in floors[-third:]) - min(value for _, value in floors[:third])


def _find_late_growth(values: Series, phase: Phase) -> Shape | None:
    """Find steady growth that begins partway, by trying the last half, quarter, and so on."""
    positions = phase.axes[-1].values
    span = positions[-1] - positions[0]
    if not span:
        return None
    envelope = trend.lower_envelope(_points(phase.axes[-1], values))
    share = 1 / 2
    while True:
        tail_start = bisect_right(positions, positions[-1] - share * span) - 1
        if len(set(positions[tail_start:])) < phase.policy.fewest_repetitions:
            return None
        rate = trend.steady_rate(trend.find_floors(envelope[tail_start:]), phase.policy)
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
    while onset and min(detrended[max(onset - _ONSET_LOOKBACK, 0) : onset]) < detrended[onset]:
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
    earlier = trend.find_floors(envelope[: onset + 1])
    if len(earlier) < policy.fewest_rises or trend.fit(earlier).rate >= rate:
        return None
    # It must reach new highs, or it may be the last tooth of a sawtooth.
    above_earlier = envelope[-1][1] - trend.sustained_level(values[: onset + 1], policy)
    if above_earlier < _NEW_HIGH_SHARE * shape.gained:
        return None
    if tail.judging_axis.seen < policy.fewest_repetitions:
        return None

    # The growth may have begun at any time since the previous sample.
    before_onset = min(
        envelope[onset][1] - envelope[onset - 1][1],
        rate * trend.span(envelope[onset - 1 : onset + 1]),
    )
    is_long = trend.span(envelope[onset:]) >= policy.shortest_onset * trend.span(envelope)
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
    floors = trend.find_floors(_points(axis, values))
    warm_up = 0
    if len(floors) >= policy.fewest_repetitions:
        warm_up = trend.warm_up_length(floors, policy)
    envelope = trend.lower_envelope(floors[warm_up:])
    gained = envelope[-1][1] - envelope[0][1]
    least_jump = gained / policy.fewest_repetitions
    jumps = [position for position, rise in trend.rises(envelope) if rise > least_jump]

    # Two jumps may be a coincidence, unless the job has had too few epochs to make more.
    few_epochs = _MIN_JUMPS <= phase.axes[0].seen < policy.fewest_repetitions
    fewest_jumps = 2 if few_epochs else _MIN_JUMPS
    if len(jumps) < fewest_jumps:
        return None

    above_first_half = floors[-1][1] - max(value for _, value in floors[: len(floors) // 2])
    if above_first_half < _NEW_HIGH_SHARE_OF_JUMPS * gained:
        return None
    longest_pause = max(after - before for before, after in pairwise(jumps))
    span = trend.span(envelope)
    is_overdue = envelope[-1][0] - jumps[-1] > trend.OVERDUE_FACTOR * longest_pause
    if longest_pause < policy.warm_up * span or is_overdue:
        return None
    unit = next((unit for unit in phase.axes if unit.seen >= _MIN_JUMPS), axis)
    return Shape(Form.UNEVEN, gained, growth=_growth(gained / span, axis, unit, phase))


def _find_final_rises(values: Series, phase: Phase) -> Shape | None:
    """Find growth in the last few samples alone, which are too few to give a steady rate."""
    policy, axis = phase.policy, phase.axes[-1]
    floors = _lowest_per_position(_points(axis, values))
    start = len(floors) - 1
    while start and floors[start][1] - floors[start - 1][1] >= policy.least_noticeable:
        start -= 1
    rises = len(floors) - 1 - start
    if not _MIN_JUMPS <= rises <= start:
        return None
    gained = floors[-1][1] - floors[start][1]
    above_earlier = floors[-1][1] - max(value for _, value in floors[: start + 1])
    if above_earlier < max(policy.least_leak, _NEW_HIGH_SHARE * gained):
        return None
    tail = _phase_since(phase, bisect_left(axis.values, floors[start][0]))
    growth = _growth(gained / trend.span(floors[start:]), tail.axes[-1], tail.axes[-1], tail)
    return Shape(Form.UNEVEN, gained, onset=tail.indices[0], growth=growth)


def _find_sawtooth(values: Series, policy: Policy) -> Shape | None:
    """Find a series that fills in many small rises and is then emptied.

    A step's temporaries are emptied too, but they come in one large rise.
    """
    height = max(values) - min(values)
    least_fall = _EMPTYING_SHARE * height
    falls = [
        index for index in range(1, len(values)) if values[index - 1] - values[index] > least_fall
    ]
    if not falls:
        return None
    # Emptying can take more than one sample, so a trough is the lowest value until the next fall.
    troughs = [min(values[start:end]) for start, end in pairwise([*falls, len(values)])]
    rises = [after - before for before, after in pairwise(values) if after > before]
    small_rises = [rise for rise in rises if rise <= _SMALL_RISE_SHARE * height]
    if len(small_rises) < policy.fewest_rises * (len(troughs) + 1):
        return None
    if sum(small_rises) < sum(rises) / 2:
        return None
    left_behind = _rise_of_troughs([values[0], *troughs], max(small_rises))
    return Shape(Form.SAWTOOTH, height, left_behind=left_behind)


def _rise_of_troughs(troughs: Series, error: float) -> float:
    """Return how far a sawtooth's lowest points rose, or 0 if they have stopped rising.

    A trough is seen only at the next sample, and so may read too high by `error`.
    """
    rise = troughs[-1] - troughs[0] - error
    later_half = troughs[-1] - troughs[(len(troughs) - 1) // 2] - error
    return rise if rise > 0 and later_half >= _LATE_TROUGH_SHARE * rise else 0


def _classify_settling(values: Series, phase: Phase, baseline: float) -> Shape:
    """Classify a series that has no steady growth, by how it reached its final level."""
    policy, axis = phase.policy, phase.axes[-1]
    points = _points(axis, values)
    # The last few values may all include temporaries, so the final level is their minimum.
    last_few = max(round(len(values) * _FINAL_LEVEL_SHARE), 2)
    level = min(values[-last_few:])
    floors = _lowest_per_position(points)
    envelope = [(position, min(value, level)) for position, value in trend.lower_envelope(floors)]
    gained = level - envelope[0][1]
    has_drained = level < _KEPT_SHARE * trend.sustained_level(values, policy)
    if has_drained or not trend.is_gradual(envelope, gained, policy):
        return _classify_one_off(envelope, level, policy)

    lows = [value for _, value in trend.lower_envelope(points)]
    full_at = bisect_left(lows, level)
    filled = Shape(Form.FILLED, level - min(baseline, *values), end=phase.indices[full_at])
    span = trend.span(envelope)
    if not trend.is_still_rising(envelope, _FILLING_RATE_SHARE * gained / span):
        return Shape(Form.ONE_OFF, gained) if _is_negligible(gained, level, policy) else filled

    fitted = trend.fit(envelope)
    if fitted.decay >= trend.SLOWEST_DECAY:
        return replace(filled, form=Form.UNEVEN, growth=_growth(gained / span, axis, axis, phase))
    if _is_negligible(gained + fitted.to_come, level, policy):
        return Shape(Form.ONE_OFF, gained)
    return replace(filled, form=Form.FILLING, to_come=fitted.to_come)


def _classify_one_off(envelope: Sequence[Point], level: float, policy: Policy) -> Shape:
    """Classify a series that did not rise gradually, by what it gained after warm-up."""
    after_warm_up = envelope[trend.warm_up_length(envelope, policy) - 1 :]
    gained = level - after_warm_up[0][1]
    if gained <= 0:
        return Shape()
    if _is_negligible(gained, level, policy):
        return Shape(Form.ONE_OFF, gained)
    jumps = [rise for _, rise in trend.rises(after_warm_up) if rise > _NEGLIGIBLE_SHARE * gained]
    return Shape(Form.ONE_OFF, gained, jumps=len(jumps))


def _is_negligible(rise: float, level: float, policy: Policy) -> bool:
    """Return whether a rise that ends is too small to say how the series reached `level`."""
    return rise < min(_NEGLIGIBLE_SHARE * level, policy.least_retained)


def _grows_within(coarse: Axis, fine: Axis, values: Series, gained: float, phase: Phase) -> bool:
    """Return whether growth goes on inside the coarse repetitions, and not only between them."""
    if fine.repetitions < _MIN_INNER_REPETITIONS * coarse.repetitions:
        return False
    all_indices = range(len(values))
    indices = list(compress(all_indices, phase.at_steps)) or all_indices
    envelope = trend.lower_envelope([(fine.values[index], values[index]) for index in indices])
    point_at = dict(zip(indices, envelope, strict=True))
    rates = []
    for _, repetition in groupby(indices, lambda index: coarse.values[index]):
        # A repetition's first sample may come before its set-up has finished.
        points = [point_at[index] for index in repetition][1:]
        if points and trend.span(points):
            rates.append((points[-1][1] - points[0][1]) / trend.span(points))
    if not rates:
        return False
    return median(rates) > _INNER_GROWTH_SHARE * gained / fine.repetitions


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
