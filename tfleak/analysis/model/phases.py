"""Finds the phases of a job: the parts that repeat, against whose repetitions growth is judged."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from tfleak.analysis.model.counters import Counters
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.analysis.policy import Policy
from tfleak.recording import events
from tfleak.recording.events import StepLabel
from tfleak.recording.events.kinds import HandlerUnit, PhaseKind

# A helper's loop depends on a phase only if it ran this many times as long after it as before.
_LATER_WORK_FACTOR = 3
# Building a model or loading its weights updates variables once or twice. Training does so more.
_MIN_UPDATES = 3
# From this many seconds on, a rate per minute is easier to read than one per second.
_COUNT_MINUTES_FROM = 300

# A loop variable is the user's word for a repetition only when it is one of these.
_UNIT_NAMES = re.compile(
    r"(?:\w*_)?(epoch|episode|trial|fold|round|run|generation|step|iteration)(?:_?(?:i|idx|index|id|no|num))?"
)
CLOCKS = ("second", "minute")
# The kinds of phase that serving.py makes. The first three are their own units.
HANDLED: tuple[HandlerUnit, ...] = ("request", "task", "call")
BACKGROUND: PhaseKind = "background"  # a thread or coroutine works in a loop of its own
UNCOUNTED: PhaseKind = "uncounted"  # no handler is known, so only steps or time can be counted
SEARCH: PhaseKind = "search"  # searches.py makes these, with the unit as their variable
_SERVED = (*HANDLED, BACKGROUND, UNCOUNTED)

# A later phase with steps is the real work if it takes this share of an earlier pass's time.
_WORK_TIME_SHARE = 0.5
_SAME_PACE_RATIO = 1.25  # two axes whose totals are this close count the same repetitions
# A loop is the loop of the steps if this share of single steps came with a new iteration.
_STEPS_WITH_AN_ITERATION = 0.75
# A count that rose by one at more than this share of the samples may only be counting samples.
_MAX_SAMPLES_WITH_A_RISE = 0.6


@dataclass(frozen=True)
class Axis:
    """One counter, or the clock, over the samples of a phase."""

    unit: str
    values: Series  # the count at each of the phase's samples
    repetitions: int

    @cached_property
    def seen(self) -> int:
        """Return the number of distinct repetitions that were sampled."""
        return len(set(self.values))


@dataclass(frozen=True, eq=False, kw_only=True)
class Phase:
    """One of the job's outermost loops, a Keras call outside any, a search, or serving."""

    code: events.Phase | None  # the loop or call, or None for progress outside any known loop
    indices: Sequence[int]  # of its samples
    axes: list[Axis]  # coarsest first
    seconds: float
    at_steps: Sequence[bool]  # whether each sample was taken at a step, and not by the timer
    policy: Policy
    steps: int = 0
    step_unit: str = "step"  # what the samples' count of steps counts in this phase
    epochs: int = 0
    iterations: int = 0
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
    def reported_axis(self) -> Axis:
        """Return the axis to report in where no leak sets one: the finest, or a search's trials."""
        return self.judging_axis if self.kind == SEARCH else self.axes[-1]

    @property
    def kind(self) -> PhaseKind | None:
        return self.code.kind if self.code else None

    @property
    def may_be_loading(self) -> bool:
        """Return whether it is one pass that neither trains nor serves requests."""
        return not (self.trains or self.kind in ("request", SEARCH) or _has_epochs(self))

    @property
    def is_served(self) -> bool:
        return self.kind in _SERVED

    @property
    def unit(self) -> str:
        """Return the user's word for one iteration of the loop."""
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


def find_phases(counters: Counters, policy: Policy) -> list[Phase]:
    """Return the phases in which something repeated, in the order in which they ended."""
    timeline = counters.timeline
    codes = {code.id: code for code in timeline.all(events.Phase)}
    labels = timeline.all(StepLabel)
    step_label = labels[-1].label if labels else None
    phases = []
    for phase_id, indices in _samples_by_phase(counters):
        code = None if phase_id is None else codes.get(phase_id)
        phase = _build_phase(counters, indices, code, step_label, policy)
        if phase:
            phases.append(phase)
    return [
        replace(phase, is_preparation=_prepares(phase, phases[position + 1 :], timeline))
        for position, phase in enumerate(phases)
    ]


def _samples_by_phase(counters: Counters) -> list[tuple[int | None, list[int]]]:
    """Return each phase id with the indices of its samples, in the order in which they ended.

    The id None collects the samples at which the job made progress outside any known loop.
    """
    samples = counters.timeline.samples
    steps, elements = counters.steps.series, counters.elements.series
    members: dict[int | None, list[int]] = defaultdict(list)
    for index in range(1, len(samples)):
        phase_id = samples[index].phase
        advanced = steps[index] > steps[index - 1] or elements[index] > elements[index - 1]
        if phase_id is not None or (advanced and index < len(samples) - 1):
            members[phase_id].append(index)
    return sorted(members.items(), key=lambda member: member[1][-1])


def by_the_clock(timeline: Timeline, policy: Policy) -> Phase:
    """Return the whole run as one timed phase, for a job whose repetitions cannot be seen."""
    seconds = timeline.times[-1] - timeline.times[0]
    unit, length = ("minute", 60) if seconds >= _COUNT_MINUTES_FROM else ("second", 1)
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
            if after < _LATER_WORK_FACTOR * before:
                continue
            seconds = after
        if _has_epochs(work):
            return True
        if work.steps and seconds > _WORK_TIME_SHARE * phase.seconds:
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
    if code.kind == SEARCH:
        return code.variable
    match = _UNIT_NAMES.fullmatch(code.variable.lower())
    return match[1] if match else None


class _Span:
    """The samples of one phase, over which a counter of the whole process becomes an axis."""

    def __init__(self, timeline: Timeline, indices: list[int]) -> None:
        self.indices = indices
        self._times = timeline.times
        # The phase's first and last few steps fall between its own samples and their neighbours.
        self._before = indices[0] - 1
        self._after = min(indices[-1] + 1, len(timeline.samples) - 1)
        if timeline.samples[self._after].phase is not None:
            self._after = indices[-1]
        # Otherwise the phase may have begun before the process's first sample.
        self.is_seen_from_start = indices[0] > 1
        self.seconds = self._times[indices[-1]] - self._times[self._before]

    def count_before(self, counts: Series) -> float:
        """Return a counter's value as the phase began."""
        return counts[self._before] if self.is_seen_from_start else 0

    def axis(self, unit: str, counts: Series) -> Axis:
        return self._axis_from(unit, counts, self.count_before(counts))

    def clock_axis(self) -> Axis:
        clock = self._axis_from("second", self._times, self._times[self._before])
        return replace(clock, repetitions=max(clock.repetitions, 1))

    def busy_axis(self) -> Axis:
        """Return a clock that stands still while the process is outside the phase."""
        busy = list(accumulate(self._times[at] - self._times[at - 1] for at in self.indices))
        return Axis("second", busy, max(round(busy[-1]), 1))

    def _axis_from(self, unit: str, counts: Series, count_before: float) -> Axis:
        values = [counts[index] for index in self.indices]
        repetitions = max(counts[self._after] - count_before, values[-1] - values[0])
        return Axis(unit, values, round(repetitions))


def _build_phase(
    counters: Counters,
    indices: list[int],
    code: events.Phase | None,
    step_label: str | None,
    policy: Policy,
) -> Phase | None:
    """Return the phase that has the samples at `indices`, or None if nothing in it repeated."""
    span = _Span(counters.timeline, indices)
    steps = span.axis(step_label or "step", counters.steps.series)
    epochs = span.axis("epoch", counters.epochs.series)
    iterations = span.axis(_unit_of(code) or "iteration", counters.outer_iterations.series)
    if any(iterations.unit == other.unit and other.seen > 1 for other in (steps, epochs)):
        iterations = replace(iterations, unit="iteration")
    kind = code.kind if code else None
    if kind and kind in _SERVED:
        candidates = [_serving_axis(kind, steps, span, policy)]
        epochs = replace(epochs, repetitions=0)
        iterations = replace(iterations, repetitions=0)
    elif step_label:
        candidates = [steps]
    elif kind == SEARCH:
        candidates = _search_axes(steps, epochs, iterations, counters, span, policy)
    else:
        candidates = _loop_axes(steps, epochs, iterations, counters, span, policy)
    axes = _distinct_axes(candidates)
    if not axes:
        return None

    samples = [counters.timeline.samples[index] for index in indices]
    updates = len({sample.updates for sample in samples})
    inner_iterations = counters.inner_iterations.series
    phase = Phase(
        code=code,
        indices=indices,
        axes=axes,
        seconds=span.seconds,
        at_steps=[sample.at_step for sample in samples],
        policy=policy,
        steps=0 if kind in ("task", "call") else steps.repetitions,
        step_unit=kind if kind in HANDLED else steps.unit,
        epochs=epochs.repetitions,
        iterations=iterations.repetitions,
        is_nested=inner_iterations[indices[-1]] > span.count_before(inner_iterations),
        trains=updates >= _MIN_UPDATES or kind == "fit",
        seen_from_start=span.is_seen_from_start,
    )
    return _without_last_repetition(phase)


def _without_last_repetition(phase: Phase) -> Phase:
    """Cut a phase off as its last repetition begins, since the loop may then be freeing memory."""
    counts = phase.axes[-1].values
    last = counts.index(counts[-1])
    # A sample that the timer took may be from late in that repetition, so end before it, provided
    # that two samples remain.
    if last >= 2 and not phase.at_steps[last]:
        last -= 1
    return phase.between(0, phase.indices[last])


def _distinct_axes(candidates: Sequence[Axis]) -> list[Axis]:
    """Return the axes that advance, coarsest first. Of two at the same pace, the first is kept."""
    axes: list[Axis] = []
    for axis in candidates:
        if axis.seen > 1 and not any(_same_pace(axis, other) for other in axes):
            axes.append(axis)
    return sorted(axes, key=lambda axis: (axis.unit in CLOCKS, axis.repetitions))


def _serving_axis(kind: str, steps: Axis, span: _Span, policy: Policy) -> Axis:
    """Return the axis of a period of serving: calls, or else steps, or else busy seconds."""
    if kind in HANDLED:
        return replace(steps, unit=kind)
    if steps.seen >= policy.fewest_repetitions:
        return steps
    return span.busy_axis()


def _loop_axes(
    steps: Axis, epochs: Axis, iterations: Axis, counters: Counters, span: _Span, policy: Policy
) -> list[Axis]:
    """Return the axes by which a loop might be counted, in order of preference."""
    enough = policy.fewest_repetitions
    axes = [epochs, steps]
    if _misses_none(iterations) and not _iterations_are_steps(steps, iterations, policy):
        axes.append(iterations)
    if steps.seen >= enough:
        return axes

    # The loop makes no call that counts as a step, or draws its data inside one tf.function.
    elements = span.axis("step", counters.elements.series)
    inner = span.axis("iteration", counters.inner_iterations.series)
    if elements.seen >= enough:
        return [epochs, elements, iterations]
    if inner.seen > iterations.seen and _misses_none(inner):
        return [*axes, inner]
    for axis in (iterations, inner):
        if axis.seen >= enough and not _misses_none(axis):
            return [*axes, span.clock_axis()]
    return axes


def _search_axes(
    steps: Axis, epochs: Axis, trials: Axis, counters: Counters, span: _Span, policy: Policy
) -> list[Axis]:
    """Return the axes by which a search might be counted, in order of preference."""
    others = [epochs, steps]
    # The count of a loop that starts again in each trial misses iterations, so it is a last resort.
    if trials.seen < policy.fewest_repetitions:
        others = _loop_axes(steps, epochs, trials, counters, span, policy)
    if trials.unit == "trial":
        return [trials, *others]
    return [*others, trials]  # an unknown library's call may be just an epoch


def _same_pace(one: Axis, other: Axis) -> bool:
    fewer, more = sorted((one.repetitions, other.repetitions))
    return more <= _SAME_PACE_RATIO * fewer and one.unit not in CLOCKS


def _iterations_are_steps(steps: Axis, iterations: Axis, policy: Policy) -> bool:
    """Return whether a loop makes one iteration for each step, and only seems to have made fewer.

    This is judged from the intervals that had exactly one step, since those miss no iteration.
    """
    single_steps = with_an_iteration = 0
    for index in range(1, len(steps.values)):
        if steps.values[index] - steps.values[index - 1] == 1:
            single_steps += 1
            if iterations.values[index] > iterations.values[index - 1]:
                with_an_iteration += 1
    return (
        single_steps >= policy.fewest_repetitions
        and with_an_iteration >= _STEPS_WITH_AN_ITERATION * single_steps
        and iterations.repetitions < steps.repetitions
    )


def _misses_none(iterations: Axis) -> bool:
    """Return whether a count of iterations can be trusted not to have missed any.

    A loop with no counter is seen to advance at most once for each sample, however fast it goes.
    """
    jumps = any(after - before > 1 for before, after in pairwise(iterations.values))
    return jumps or iterations.seen <= len(iterations.values) * _MAX_SAMPLES_WITH_A_RISE
