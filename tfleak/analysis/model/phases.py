"""Finds the phases of a job: the parts that repeat, against whose repetitions growth is judged."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.analysis.policy import Policy
from tfleak.recording import events
from tfleak.recording.events import Sample, StepLabel

# A loop variable is the user's word for a repetition only when it is one of these.
_UNIT_NAMES = re.compile(
    r"(?:\w*_)?(epoch|episode|trial|fold|round|run|generation|step|iteration)(?:_?(?:i|idx|index|id|no|num))?"
)
CLOCKS = ("second", "minute")
# The kinds of phase that serving.py makes. The first three are their own units.
HANDLED, BACKGROUND, UNCOUNTED = ("request", "task", "call"), "background", "uncounted"
_SERVED = (*HANDLED, BACKGROUND, UNCOUNTED)


@dataclass(frozen=True)
class Axis:
    """One way to count a phase's progress, such as in steps, in epochs or in seconds."""

    unit: str
    values: Series  # the count at each of the phase's samples
    repetitions: int

    @cached_property
    def seen(self) -> int:
        """Return the number of distinct repetitions that were sampled."""
        return len(set(self.values))


@dataclass(frozen=True, eq=False, kw_only=True)
class Phase:
    """One of the job's outermost loops, a Keras call outside any, or a period of serving."""

    code: events.Phase | None
    indices: Sequence[int]  # of its samples
    axes: list[Axis]  # coarsest first
    seconds: float
    at_steps: Sequence[bool]
    policy: Policy
    steps: int = 0
    epochs: int = 0
    rounds: int = 0
    is_nested: bool = False  # another loop runs within it
    trains: bool = False  # it updates variables
    is_preparation: bool = False  # one pass that trains nothing, and the real work follows it
    seen_from_start: bool = True

    @cached_property
    def long_enough(self) -> bool:
        """Return whether the phase has lasted and repeated enough for growth to be judged."""
        has_lasted = self.seconds >= self.policy.shortest_watch
        return has_lasted and self.judging_axis.seen >= self.policy.fewest_repetitions

    @cached_property
    def judging_axis(self) -> Axis:
        """Return the coarsest axis that repeats enough, or else the finest.

        On a coarse axis, memory that comes and goes within one repetition drops out.
        """
        enough = (axis for axis in self.axes if axis.seen >= self.policy.fewest_repetitions)
        return next(enough, self.axes[-1])

    @property
    def kind(self) -> str | None:
        return self.code.kind if self.code else None

    @property
    def may_be_loading(self) -> bool:
        """Return whether it is one pass that neither trains nor serves requests."""
        return not (self.trains or self.kind == "request" or _has_epochs(self))

    @property
    def is_served(self) -> bool:
        return self.kind in _SERVED

    @property
    def unit(self) -> str:
        """Return the user's word for one round of the loop."""
        if self.is_served:
            return self.axes[-1].unit
        return _unit_of(self.code) or "iteration"

    def between(self, first_sample: int, last_sample: int) -> "Phase":
        """Return the part of the phase between two samples, inclusive. It is never empty."""
        end = max(bisect_right(self.indices, last_sample), 1)
        start = min(bisect_left(self.indices, first_sample), end - 1)
        if (start, end) == (0, len(self.indices)):
            return self
        axes = [replace(axis, values=axis.values[start:end]) for axis in self.axes]
        return replace(
            self, indices=self.indices[start:end], axes=axes, at_steps=self.at_steps[start:end]
        )

    def repetitions_between(self, unit: str, first_sample: int, last_sample: int) -> float:
        """Return how many repetitions of `unit` passed between two samples of the process."""
        axis = next(axis for axis in self.axes if axis.unit == unit)

        def count_at(sample: int) -> float:
            position = bisect_right(self.indices, sample) - 1
            if position >= 0:
                return axis.values[position]
            # Before the phase began, its first repetition was still to come.
            return axis.values[0] if unit in CLOCKS else axis.values[0] - 1

        return count_at(last_sample) - count_at(first_sample)


def find_phases(timeline: Timeline, policy: Policy) -> list[Phase]:
    """Return the phases in which something repeated, in the order in which they ended."""
    samples = timeline.samples
    codes = {code.id: code for code in timeline.all(events.Phase)}
    labels = timeline.all(StepLabel)
    step_label = labels[-1].label if labels else None
    members: dict[int | None, list[int]] = defaultdict(list)
    for index, (before, sample) in enumerate(pairwise(samples), start=1):
        advanced = sample.steps > before.steps or (sample.drawn or 0) > (before.drawn or 0)
        if sample.phase is not None or (advanced and index < len(samples) - 1):
            members[sample.phase].append(index)

    phases = []
    for phase_id, indices in sorted(members.items(), key=lambda member: member[1][-1]):
        phase = _build_phase(samples, indices, codes.get(phase_id or 0), step_label, policy)
        if phase:
            phases.append(phase)
    return [
        replace(phase, is_preparation=_prepares(phase, phases[position + 1 :], timeline))
        for position, phase in enumerate(phases)
    ]


def by_the_clock(timeline: Timeline, policy: Policy) -> Phase:
    """Return the whole run as one timed phase, for a job whose repetitions cannot be seen."""
    seconds = timeline.times[-1] - timeline.times[0]
    unit, length = ("minute", 60) if seconds >= 300 else ("second", 1)
    axis = Axis(unit, [time / length for time in timeline.times], max(round(seconds / length), 1))
    indices = range(len(timeline.samples))
    at_steps = [False for _ in indices]
    return Phase(
        code=None, indices=indices, axes=[axis], seconds=seconds, at_steps=at_steps, policy=policy
    )


def _prepares(phase: Phase, later: Sequence[Phase], timeline: Timeline) -> bool:
    """Return whether a phase is one pass that trains nothing, with the real work after it."""
    if not phase.may_be_loading:
        return False
    for work in later:
        if work.trains:
            return True
        if not work.long_enough:
            continue
        if work.kind == "request":
            return True
        # A helper's loop is one phase, however often the helper is called. What the helper could
        # already do before this phase ran, it does not need this phase's data for.
        seconds = work.seconds
        if work.indices[0] < phase.indices[0]:
            before, after = _seconds_before_and_after(work, phase, timeline)
            if after < phase.policy.again_and_again * before:
                continue
            seconds = after
        if _has_epochs(work):
            return True
        if work.steps and seconds > phase.policy.most * phase.seconds:
            return True
        if not phase.steps and seconds > phase.seconds:
            return True
    return False


def _has_epochs(phase: Phase) -> bool:
    return phase.epochs > 1 or _unit_of(phase.code) == "epoch"


def _seconds_before_and_after(work: Phase, phase: Phase, timeline: Timeline) -> tuple[float, float]:
    """Return how long `work` ran before `phase` began, and how long after it ended."""
    times = timeline.times
    before = sum(times[at] - times[at - 1] for at in work.indices if at < phase.indices[0])
    after = sum(times[at] - times[at - 1] for at in work.indices if at > phase.indices[-1])
    return before, after


def _unit_of(code: events.Phase | None) -> str | None:
    """Return the unit that a loop's variable names, such as "epoch" for `epoch_idx`."""
    if not code or not code.variable:
        return None
    match = _UNIT_NAMES.fullmatch(code.variable.lower())
    return match[1] if match else None


def _build_phase(
    samples: Sequence[Sample],
    indices: list[int],
    code: events.Phase | None,
    step_label: str | None,
    policy: Policy,
) -> Phase | None:
    """Return the phase that has the samples at `indices`, or None if nothing in it repeated."""
    own = [samples[index] for index in indices]
    # The phase's first and last few steps fall between its own samples and their neighbours.
    before, after = samples[indices[0] - 1], samples[min(indices[-1] + 1, len(samples) - 1)]
    if after.phase is not None:
        after = own[-1]
    may_have_begun_earlier = indices[0] == 1  # than the process's first sample
    if may_have_begun_earlier:
        before = Sample(before.time)

    def make_axis(unit: str, count: Callable[[Sample], float]) -> Axis:
        values = [count(sample) for sample in own]
        return Axis(unit, values, round(max(count(after) - count(before), values[-1] - values[0])))

    steps = make_axis(step_label or "step", lambda sample: sample.steps)
    epochs = make_axis("epoch", lambda sample: sample.epochs)
    rounds = make_axis(_unit_of(code) or "iteration", lambda sample: sample.rounds)
    if any(rounds.unit == other.unit and other.seen > 1 for other in (steps, epochs)):
        rounds = replace(rounds, unit="iteration")
    kind = code.kind if code else None
    if kind and kind in _SERVED:
        candidates = [_serving_axis(kind, steps, samples, indices, policy)]
        epochs = replace(epochs, repetitions=0)
        rounds = replace(rounds, repetitions=0)
    elif step_label:
        candidates = [steps]
    else:
        candidates = _loop_axes(steps, epochs, rounds, make_axis, policy)
    axes = _distinct_axes(candidates, policy)
    if not axes:
        return None

    updates = len({sample.updates for sample in own})
    phase = Phase(
        code=code,
        indices=indices,
        axes=axes,
        seconds=own[-1].time - before.time,
        at_steps=[sample.at_step for sample in own],
        policy=policy,
        steps=0 if kind in ("task", "call") else steps.repetitions,
        epochs=epochs.repetitions,
        rounds=rounds.repetitions,
        is_nested=own[-1].inner_rounds > before.inner_rounds,
        trains=updates >= policy.again_and_again or kind == "fit",
        seen_from_start=not may_have_begun_earlier,
    )
    # Once its last repetition has begun, a loop may already be freeing what it held.
    last = axes[-1].values.index(axes[-1].values[-1])
    if last >= 2 and not own[last].at_step:
        last -= 1
    return phase.between(0, indices[last])


def _distinct_axes(candidates: Sequence[Axis], policy: Policy) -> list[Axis]:
    """Return the axes that advance, coarsest first. Of two at the same pace, the first is kept."""
    axes: list[Axis] = []
    for axis in candidates:
        if axis.seen > 1 and not any(_same_pace(axis, other, policy) for other in axes):
            axes.append(axis)
    return sorted(axes, key=lambda axis: (axis.unit in CLOCKS, axis.repetitions))


def _serving_axis(
    kind: str, steps: Axis, samples: Sequence[Sample], indices: list[int], policy: Policy
) -> Axis:
    """Return the axis of a period of serving: calls, or else steps, or else busy seconds."""
    if kind in HANDLED:
        return replace(steps, unit=kind)
    if steps.seen >= policy.fewest_repetitions:
        return steps
    busy = list(accumulate(samples[at].time - samples[at - 1].time for at in indices))
    return Axis("second", busy, max(round(busy[-1]), 1))


def _loop_axes(
    steps: Axis,
    epochs: Axis,
    rounds: Axis,
    make_axis: Callable[[str, Callable[[Sample], float]], Axis],
    policy: Policy,
) -> list[Axis]:
    """Return the axes by which a loop might be counted, in order of preference."""
    enough = policy.fewest_repetitions
    axes = [epochs, steps]
    if _counts_every_round(rounds, policy) and not _rounds_are_steps(steps, rounds, policy):
        axes.append(rounds)
    if steps.seen >= enough:
        return axes

    # The loop makes no call that counts as a step, or draws its data inside one tf.function.
    drawn = make_axis("step", lambda sample: sample.drawn or 0)
    inner = make_axis("iteration", lambda sample: sample.inner_rounds)
    if drawn.seen >= enough:
        return [epochs, drawn, rounds]
    if inner.seen > rounds.seen and _counts_every_round(inner, policy):
        return [*axes, inner]
    for axis in (rounds, inner):
        if axis.seen >= enough and not _counts_every_round(axis, policy):
            clock = make_axis("second", lambda sample: sample.time)
            return [*axes, replace(clock, repetitions=max(clock.repetitions, 1))]
    return axes


def _same_pace(one: Axis, other: Axis, policy: Policy) -> bool:
    fewer, more = sorted((one.repetitions, other.repetitions))
    return more <= (1 + policy.tolerance) * fewer and one.unit not in CLOCKS


def _rounds_are_steps(steps: Axis, rounds: Axis, policy: Policy) -> bool:
    """Return whether a loop makes one round for each step, and only seems to have made fewer.

    This is judged from the intervals in which exactly one step was made, since those miss no round.
    """
    single_steps = with_a_round = 0
    for index in range(1, len(steps.values)):
        if steps.values[index] - steps.values[index - 1] == 1:
            single_steps += 1
            if rounds.values[index] > rounds.values[index - 1]:
                with_a_round += 1
    return (
        single_steps >= policy.fewest_repetitions
        and with_a_round >= (1 - policy.tolerance) * single_steps
        and rounds.repetitions < steps.repetitions
    )


def _counts_every_round(axis: Axis, policy: Policy) -> bool:
    """Return whether an axis's count can be trusted not to have missed rounds.

    A loop with no counter is seen to advance at most once for each sample, however fast it goes.
    """
    jumps = any(after - before > 1 for before, after in pairwise(axis.values))
    return jumps or axis.seen <= len(axis.values) * (policy.most + policy.minor)
