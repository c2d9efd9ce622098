"""The repetitions against which growth is judged: which phases count, and in what unit."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tfleak.analysis.report import Growth
from tfleak.analysis.thresholds import MIN_REPETITIONS
from tfleak.analysis.trend import Trend, envelope_of, find_trend, level_at
from tfleak.recording.events import Phase, Sample

# A loop variable is the user's word for a repetition only when it is one of these.
_UNIT_NAMES = re.compile(
    r"(?:\w*_)?(epoch|episode|trial|fold|round|run|generation|step|iteration)(?:_?(?:i|idx|index|id|no|num))?"
)


@dataclass(frozen=True)
class Axis:
    unit: str
    values: Sequence[float]  # one for each of the phase's samples

    @property
    def repetitions(self) -> int:
        return int(self.values[-1] - self.values[0]) + 1

    @property
    def seen(self) -> int:
        return len(set(self.values))


@dataclass(frozen=True)
class Rise:
    """How a series grew over one phase."""

    trend: Trend
    growth: Growth
    phase: "Stretch"


@dataclass
class Stretch:
    """The samples of one phase."""

    phase: Phase | None
    indices: list[int]
    axes: list[Axis]  # coarsest first
    steps: int
    epochs: int
    seconds: float

    @property
    def long_enough(self) -> bool:
        return any(axis.seen >= MIN_REPETITIONS for axis in self.axes)

    @property
    def judging_axis(self) -> Axis:
        """The coarsest that repeats enough: what comes and goes within a repetition drops out."""
        return next((axis for axis in self.axes if axis.seen >= MIN_REPETITIONS), self.axes[-1])

    def rise(self, series: Sequence[float]) -> Rise:
        """`series` has a value for every sample of the process."""
        values = [series[index] for index in self.indices]
        axis = self.judging_axis
        trend = find_trend(zip(axis.values, values, strict=True))
        unit = axis
        for finer in self.axes[self.axes.index(axis) + 1 :]:
            if trend.total and _grows_within(unit, finer, values, trend.total):
                unit = finer
        if not trend.steady:
            unit = next((a for a in self.axes if a.seen >= 3), unit)
        rate = trend.rate if unit is axis else trend.rate * axis.repetitions / unit.repetitions
        growth = Growth(bytes=max(round(rate), 1), per=unit.unit, repetitions=unit.repetitions)
        return Rise(trend, growth, self)

    def peak_rise(self, peaks: Sequence[float]) -> Rise | None:
        """The same for the highest value of each epoch or round, if there are enough of those."""
        axis = self.judging_axis
        if axis is self.axes[-1]:
            return None
        highest: dict[float, float] = defaultdict(float)
        for repetition, index in zip(axis.values, self.indices, strict=True):
            highest[repetition] = max(highest[repetition], peaks[index])
        trend = find_trend(highest.items())
        growth = Growth(bytes=round(trend.rate), per=axis.unit, repetitions=axis.repetitions)
        return Rise(trend, growth, self)


def find_stretches(
    samples: Sequence[Sample], phases: dict[int, Phase], step_label: str | None
) -> list[Stretch]:
    """Every phase that repeated, in the order in which they ended."""
    members: dict[int | None, list[int]] = defaultdict(list)
    for index, (before, sample) in enumerate(pairwise(samples), start=1):
        advanced = sample.steps > before.steps or (sample.drawn or 0) > (before.drawn or 0)
        if sample.phase is not None or (advanced and index < len(samples) - 1):
            members[sample.phase].append(index)
    stretches = (
        _stretch(samples, indices, phases.get(phase) if phase else None, step_label)
        for phase, indices in sorted(members.items(), key=lambda member: member[1][-1])
    )
    return [stretch for stretch in stretches if stretch.axes]


def worth_judging(stretches: Sequence[Stretch]) -> list[Stretch]:
    """Leaves out the phases that grow by their nature.

    Keras's `predict` collects its results. One pass that is followed by the real work is loading
    data or extracting features for it.
    """
    candidates = [s for s in stretches if not (s.phase and s.phase.kind == "predict")]
    judged = []
    for position, stretch in enumerate(candidates):
        later = [s for s in candidates[position + 1 :] if s.long_enough and s.steps]
        followed_by_work = any(
            s.epochs > 1 or s.steps > stretch.steps / 2 or s.seconds > stretch.seconds / 2
            for s in later
        )
        if stretch.epochs > 1 or not followed_by_work:
            judged.append(stretch)
    return judged


def _stretch(
    samples: Sequence[Sample], indices: list[int], phase: Phase | None, step_label: str | None
) -> Stretch:
    own = [samples[index] for index in indices]
    steps = Axis(step_label or "step", [sample.steps for sample in own])
    epochs = Axis("epoch", [sample.epochs for sample in own])
    named = _UNIT_NAMES.fullmatch((phase and phase.variable or "").lower())
    rounds = Axis(named[1] if named else "iteration", [sample.rounds for sample in own])
    if step_label:
        candidates = [steps]
    else:
        candidates = [steps, epochs] + ([rounds] if _counts_every_round(rounds) else [])
        if epochs.repetitions * 1.2 >= steps.repetitions and epochs.seen > 1:
            candidates[:2] = epochs, steps  # the job makes a new iterator for every step
        if steps.seen < MIN_REPETITIONS:
            candidates += _finer_than_steps(own, rounds)
    axes: list[Axis] = []
    for axis in candidates:
        same = any(0.8 <= axis.repetitions / other.repetitions <= 1.25 for other in axes)
        if axis.seen > 1 and not same:
            axes.append(axis)
    axes.sort(key=lambda axis: axis.repetitions)
    before = samples[indices[0] - 1]
    step_count, epoch_count = own[-1].steps - before.steps, own[-1].epochs - before.epochs
    return Stretch(phase, indices, axes, step_count, epoch_count, own[-1].time - before.time)


def _finer_than_steps(own: Sequence[Sample], rounds: Axis) -> list[Axis]:
    """For a loop that makes no call that counts as a step, or draws inside one tf.function."""
    inner = Axis("iteration", [sample.inner_rounds for sample in own])
    drawn = Axis("step", [sample.drawn or 0 for sample in own])
    if drawn.seen >= MIN_REPETITIONS:
        return [drawn]
    if inner.seen > rounds.seen and _counts_every_round(inner):
        return [inner]
    if any(
        axis.seen >= MIN_REPETITIONS and not _counts_every_round(axis) for axis in (rounds, inner)
    ):
        return [_Seconds("second", [sample.time for sample in own])]
    return []


class _Seconds(Axis):
    @property
    def repetitions(self) -> int:
        return max(round(self.values[-1] - self.values[0]), 1)


def _counts_every_round(axis: Axis) -> bool:
    """A loop with no counter is seen to turn at most once a sample, however fast it goes."""
    jumps = any(after - before > 1 for before, after in pairwise(axis.values))
    return jumps or axis.seen <= len(axis.values) * 0.6


def _grows_within(coarse: Axis, fine: Axis, values: Sequence[float], total: float) -> bool:
    """Whether the growth goes on in the middle of the coarse repetitions, not only between them."""
    if fine.repetitions < 3 * coarse.repetitions:
        return False
    lowest: dict[float, float] = {}
    bounds: dict[float, list[float]] = {}
    for repetition, place, value in zip(coarse.values, fine.values, values, strict=True):
        lowest[place] = min(value, lowest.get(place, value))
        bounds.setdefault(repetition, [place, place])[1] = place
    envelope = envelope_of(sorted(lowest.items()))
    inside = sum(
        level_at(envelope, start + 0.8 * (end - start))
        - level_at(envelope, start + 0.3 * (end - start))
        for start, end in bounds.values()
    )
    return inside > total / 4
