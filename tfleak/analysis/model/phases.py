"""The parts of a job that repeat, and the repetitions against which growth is judged."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
    unit: str
    values: Series  # one for each of the phase's samples
    repetitions: int

    @cached_property
    def seen(self) -> int:
        return len(set(self.values))


@dataclass(frozen=True, eq=False, kw_only=True)
class Phase:
    """One of the job's outermost loops, a Keras call outside any, or a spell of serving."""

    code: events.Phase | None
    indices: Sequence[int]  # of its samples
    axes: list[Axis]  # coarsest first
    seconds: float
    at_steps: Sequence[bool]
    policy: Policy
    steps: int = 0
    epochs: int = 0
    rounds: int = 0
    is_nested: bool = False  # another loop turns within it
    trains: bool = False  # it updates variables
    is_preparation: bool = False  # one pass that trains nothing, and the real work follows it
    seen_from_start: bool = True

    @cached_property
    def long_enough(self) -> bool:
        has_lasted = self.seconds >= self.policy.shortest_watch
        return has_lasted and self.judging_axis.seen >= self.policy.fewest_repetitions

    @cached_property
    def judging_axis(self) -> Axis:
        """The coarsest that repeats enough: what comes and goes within a repetition drops out."""
        enough = (axis for axis in self.axes if axis.seen >= self.policy.fewest_repetitions)
        return next(enough, self.axes[-1])

    @property
    def kind(self) -> str | None:
        return self.code.kind if self.code else None

    @property
    def may_be_loading(self) -> bool:
        """Whether it is one pass that neither trains nor serves requests."""
        return not (self.trains or self.kind == "request" or _has_epochs(self))

    @property
    def is_served(self) -> bool:
        return self.kind in _SERVED

    @property
    def unit(self) -> str:
        """The user's word for one round of the loop."""
        return self.axes[-1].unit if self.is_served else _unit_of(self.code) or "iteration"

    def between(self, first_sample: int, last_sample: int) -> "Phase":
        """It keeps at least one sample."""
        end = max(bisect_right(self.indices, last_sample), 1)
        start = min(bisect_left(self.indices, first_sample), end - 1)
        if (start, end) == (0, len(self.indices)):
            return self
        axes = [replace(axis, values=axis.values[start:end]) for axis in self.axes]
        return replace(
            self, indices=self.indices[start:end], axes=axes, at_steps=self.at_steps[start:end]
        )

    def repetitions_between(self, unit: str, first_sample: int, last_sample: int) -> float:
        axis = next(axis for axis in self.axes if axis.unit == unit)
        before = axis.values[0] - (unit not in CLOCKS)
        places = (bisect_right(self.indices, index) - 1 for index in (first_sample, last_sample))
        first, last = (axis.values[place] if place >= 0 else before for place in places)
        return last - first


def find_phases(timeline: Timeline, policy: Policy) -> list[Phase]:
    """Every one that repeated, in the order in which they ended."""
    samples, codes = timeline.samples, {each.id: each for each in timeline.all(events.Phase)}
    label = next((each.label for each in reversed(timeline.all(StepLabel))), None)
    members: dict[int | None, list[int]] = defaultdict(list)
    for index, (before, sample) in enumerate(pairwise(samples), start=1):
        advanced = sample.steps > before.steps or (sample.drawn or 0) > (before.drawn or 0)
        if sample.phase is not None or (advanced and index < len(samples) - 1):
            members[sample.phase].append(index)
    phases = [
        phase
        for id, indices in sorted(members.items(), key=lambda member: member[1][-1])
        for phase in _phase(samples, indices, codes.get(id or 0), label, policy)
    ]
    return [
        replace(phase, is_preparation=_prepares(phase, phases[position + 1 :], timeline))
        for position, phase in enumerate(phases)
    ]


def by_the_clock(timeline: Timeline, policy: Policy) -> Phase:
    """The whole run as one phase, for a job whose repetitions cannot be seen."""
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
    named = _UNIT_NAMES.fullmatch(((code and code.variable) or "").lower())
    return named[1] if named else None


def _phase(
    samples: Sequence[Sample],
    indices: list[int],
    code: events.Phase | None,
    step_label: str | None,
    policy: Policy,
) -> Iterator[Phase]:
    own = [samples[index] for index in indices]
    # The phase's first and last few steps fall between its own samples and their neighbours.
    before, after = samples[indices[0] - 1], samples[min(indices[-1] + 1, len(samples) - 1)]
    if after.phase is not None:
        after = own[-1]
    was_under_way = indices[0] == 1  # perhaps, when the process was first sampled
    if was_under_way:
        before = Sample(before.time)

    def axis(unit: str, count: Callable[[Sample], float]) -> Axis:
        values = [count(sample) for sample in own]
        return Axis(unit, values, round(max(count(after) - count(before), values[-1] - values[0])))

    steps = axis(step_label or "step", lambda sample: sample.steps)
    epochs = axis("epoch", lambda sample: sample.epochs)
    rounds = axis(_unit_of(code) or "iteration", lambda sample: sample.rounds)
    if any(rounds.unit == other.unit and other.seen > 1 for other in (steps, epochs)):
        rounds = replace(rounds, unit="iteration")
    kind = code.kind if code else None
    if kind in _SERVED:
        candidates = [_served(kind or "", steps, samples, indices, policy)]
        epochs, rounds = (replace(each, repetitions=0) for each in (epochs, rounds))
    else:
        candidates = [steps] if step_label else _rhythms(steps, epochs, rounds, axis, policy)
    axes: list[Axis] = []
    for each in candidates:  # of two that keep the same pace, the first gives its name
        if each.seen > 1 and not any(_same_pace(each, other, policy) for other in axes):
            axes.append(each)
    if not axes:
        return
    axes.sort(key=lambda each: (each.unit in CLOCKS, each.repetitions))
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
        seen_from_start=not was_under_way,
    )
    # After its last repetition has begun, a loop may already be letting go of what it held.
    last = axes[-1].values.index(axes[-1].values[-1])
    yield phase.between(0, indices[last] if own[last].at_step or last < 2 else indices[last - 1])


def _served(
    kind: str, steps: Axis, samples: Sequence[Sample], indices: list[int], policy: Policy
) -> Axis:
    if kind in HANDLED:
        return replace(steps, unit=kind)
    if steps.seen >= policy.fewest_repetitions:
        return steps
    busy = [*accumulate(samples[at].time - samples[at - 1].time for at in indices)]
    return Axis("second", busy, max(round(busy[-1]), 1))


def _rhythms(
    steps: Axis,
    epochs: Axis,
    rounds: Axis,
    axis: Callable[[str, Callable[[Sample], float]], Axis],
    policy: Policy,
) -> list[Axis]:
    enough = policy.fewest_repetitions
    is_own_rhythm = _counts_every_round(rounds, policy) and not _turns_with(steps, rounds, policy)
    found = [epochs, steps, *([rounds] if is_own_rhythm else [])]
    if steps.seen >= enough:
        return found
    # The loop makes no call that counts as a step, or draws inside one tf.function.
    drawn = axis("step", lambda sample: sample.drawn or 0)
    inner = axis("iteration", lambda sample: sample.inner_rounds)
    if drawn.seen >= enough:
        return [epochs, drawn, rounds]
    if inner.seen > rounds.seen and _counts_every_round(inner, policy):
        return [*found, inner]
    if any(a.seen >= enough and not _counts_every_round(a, policy) for a in (rounds, inner)):
        clock = axis("second", lambda sample: sample.time)
        return [*found, replace(clock, repetitions=max(clock.repetitions, 1))]
    return found


def _same_pace(one: Axis, other: Axis, policy: Policy) -> bool:
    fewer, more = sorted((one.repetitions, other.repetitions))
    return more <= (1 + policy.tolerance) * fewer and one.unit not in CLOCKS


def _turns_with(steps: Axis, rounds: Axis, policy: Policy) -> bool:
    """Whether a loop turned once for each step while every step was sampled, and only seems to
    have fallen behind since."""
    pairs = zip(pairwise(steps.values), pairwise(rounds.values), strict=True)
    turned = [r1 > r0 for (s0, s1), (r0, r1) in pairs if s1 - s0 == 1]
    kept_up = len(turned) >= policy.fewest_repetitions
    kept_up &= sum(turned) >= (1 - policy.tolerance) * len(turned)
    return kept_up and rounds.repetitions < steps.repetitions


def _counts_every_round(axis: Axis, policy: Policy) -> bool:
    """A loop with no counter is seen to turn at most once a sample, however fast it goes."""
    jumps = any(after - before > 1 for before, after in pairwise(axis.values))
    return jumps or axis.seen <= len(axis.values) * (policy.most + policy.minor)
