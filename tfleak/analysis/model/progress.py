"""Works out how far a process is through the loops it was last seen in, and where those end."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby, pairwise

from tfleak.analysis.model.counters import LoopCounter
from tfleak.analysis.model.phases import CLOCKS, Phase
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.timeline import Series
from tfleak.recording.events import ENDLESS, Loop, Node, Sample

# An iteration that is sampled at more positions than this has a rise and fall of its own.
_POSITIONS_PER_LONG_ITERATION = 2

_TIME_TO_END = 1.0  # seconds that a job may take to exit once it is told to
_LEFT_SHARE = 0.1  # of a phase's duration. A job that has been outside it for longer has left it
STEPS_AT_THE_ENDS = 2.5  # a sample may come before a step is counted, or after


@dataclass(frozen=True)
class LoopLevel:
    """One of a set of nested loops."""

    loop: Loop
    planned: int | None  # how many iterations it is planned to make
    is_estimated: bool = False  # `planned` is only a dataset's likely length


@dataclass(frozen=True, eq=False)
class Progress:
    """How far a process had come at each sample of one phase.

    A "position" is a number of iterations of the outermost loop, with a fraction for the one under
    way. Distances, such as `left`, are differences between positions.
    """

    process: Process
    phase: Phase
    indices: Sequence[int]  # of samples
    positions: Series
    levels: Sequence[LoopLevel] = ()  # outermost first
    counts_iterations: bool = False  # otherwise positions are only steps or seconds
    _iterations_by_depth: dict[int, list[int]] = field(default_factory=dict, init=False, repr=False)

    @property
    def now(self) -> float:
        return self.positions[-1]

    @property
    def span(self) -> float:
        return self.now - self.positions[0]

    @property
    def left(self) -> float | None:
        """Return the distance to the planned end, or None if that is unknown."""
        planned = self.levels[0].planned if self.counts_iterations else None
        return None if planned is None else max(planned - self.now, 0)

    @cached_property
    def periods(self) -> list[float]:
        """Return the length of one iteration of each loop that has another inside, outermost first.

        A single loop is included if its iterations are long enough to be sampled several times.
        """
        if not self.counts_iterations:
            return []
        lengths = [1.0]
        for level in self.levels[1:]:
            if not level.planned:
                break
            lengths.append(lengths[-1] / level.planned)
        if len(self.levels) > 1:
            return lengths[: len(self.levels) - 1]
        return lengths if self._has_long_iterations else []

    @property
    def _has_long_iterations(self) -> bool:
        sampled_iterations = {int(position) for position in self.positions}
        return len(set(self.positions)) > _POSITIONS_PER_LONG_ITERATION * len(sampled_iterations)

    def iterations_done(self, depth: int) -> list[int]:
        """Return, for each of `indices`, how many iterations the loop at this depth has finished.

        The counts are lower bounds, and go on rising when an inner loop starts again.
        """
        if depth < 0:
            return [0] * len(self.indices)
        depth = min(depth, self._deepest_nesting)
        if depth not in self._iterations_by_depth:
            self._iterations_by_depth[depth] = self._count_iterations(depth)
        return self._iterations_by_depth[depth]

    def has_finished_iteration(self, depth: int) -> bool:
        """Return whether the loop at this depth has been seen to finish an iteration."""
        return self.iterations_done(depth)[-1] > 0

    @cached_property
    def _deepest_nesting(self) -> int:
        return max(len(self.process.counters.running_at(at)) for at in self.indices)

    def _count_iterations(self, depth: int) -> list[int]:
        """Compute `iterations_done` by adding up what the loop gained between samples."""
        counters = self.process.counters
        outer = self.iterations_done(depth - 1)
        counts: list[int] = []
        total = 0
        # An injected agent did not see the loop begin.
        last_done = None if self.process.is_injected else 0
        for number, at in enumerate(self.indices):
            # Each iteration of the loop around this one finishes at least one of this one.
            outer_gain = outer[number] - outer[number - 1] if number else outer[0]
            gain = 0
            loops = counters.running_at(at)
            if len(loops) > depth:
                loop = loops[depth]
                done = loop.counts.get(at)
                if done is not None:
                    if last_done is not None:
                        gain = outer_gain * loop.planned.get(at, 0) + done - last_done
                    last_done = done
                elif number:
                    stand_in = counters.stand_in_for(loop, is_innermost=loop is loops[-1])
                    if stand_in:
                        gain = stand_in.counts[at] - stand_in.counts[self.indices[number - 1]]
            total += max(gain, outer_gain)
            counts.append(total)
        return counts

    def left_of_iteration(self, depth: int) -> float | None:
        """Return the distance to the end of the current iteration of the loop at this depth."""
        period = self.periods[depth] if 0 <= depth < len(self.periods) else None
        return None if period is None else period - self.now % period

    @property
    def steps_are_iterations(self) -> bool:
        """Return whether each iteration of the innermost loop makes one step."""
        return self.pace("step") == self._innermost_iterations

    @property
    def _innermost_iterations(self) -> int:
        """Return the innermost loop's iterations in one of the outermost's, or 0 if unknown."""
        if not self.counts_iterations:
            return 0
        return math.prod(level.planned or 0 for level in self.levels[1:])

    def pace(self, unit: str) -> float | None:
        """Return how many steps, seconds or other repetitions make a position, after warm-up."""
        first = int(len(self.indices) * self.process.policy.warm_up)
        span = self.now - self.positions[first]
        before, after = self.indices[first], self.indices[-1]
        times, steps = self.process.timeline.times, self.process.counters.steps.series
        if unit in CLOCKS:
            count = (times[after] - times[before]) / (60 if unit == "minute" else 1)
        elif unit == "step" and steps[after] > steps[before]:
            count = steps[after] - steps[before]
            # Where the steps agree with the loops' plan, the plan gives the exact pace.
            if abs(count - self._innermost_iterations * span) <= STEPS_AT_THE_ENDS:
                return self._innermost_iterations or None
        elif self._phase_counts(unit):
            return self._pace_from_phase(unit)
        else:
            return None
        return count / span if span else None

    def _phase_counts(self, unit: str) -> bool:
        return any(axis.unit == unit for axis in self.phase.axes)

    def _pace_from_phase(self, unit: str) -> float | None:
        """Return the pace of one of the phase's own units, such as epochs."""
        # The phase may leave out its last few samples.
        last = max(bisect_right(self.indices, self.phase.indices[-1]) - 1, 0)
        span = self.positions[last] - self.positions[0]
        if not span:
            return None
        count = self.phase.repetitions_between(unit, 0, self.indices[-1])
        # The count includes the repetition under way, so cap it at a whole number per position.
        whole_pace = max(round(count / max(span, 1)), 1)
        return min(count, whole_pace * span) / span

    def count_at(self, unit: str, ahead: float) -> float | None:
        """Return how many steps, epochs or other repetitions will have run this far ahead."""
        pace, last = self.pace(unit), self.indices[-1]
        if not pace:
            return None
        steps = self.process.counters.steps.counts[last]
        done: float
        if unit == "step" and steps:
            done = steps
        elif self._phase_counts(unit):
            done = self.phase.repetitions_between(unit, 0, last)
        else:
            return None
        if unit == "step" and abs(done - self.now * pace) <= STEPS_AT_THE_ENDS:
            done = self.now * pace
        return done + ahead * pace


def find_progress(process: Process) -> Progress | None:
    """Return the process's progress in its last seen loop, or None if that loop has ended."""
    samples = process.timeline.samples
    last = next((sample for sample in reversed(samples) if sample.phase is not None), None)
    phases = process.phases
    if last:
        phases = [phase for phase in phases if phase.code and phase.code.id == last.phase]
    if not phases or _has_left(phases[-1], samples):
        return None
    return progress_in(process, phases[-1])


def progress_in(process: Process, phase: Phase) -> Progress:
    """Return how far the process came in one of its phases, which may have ended since."""
    samples = process.timeline.samples
    indices = []
    for index, sample in enumerate(samples):
        if _is_in_phase(sample, phase) and process.counters.running_at(index):
            indices.append(index)
    if not indices:
        return Progress(process, phase, phase.indices, phase.axes[-1].values)

    indices = _latest_pass(indices, process)
    nest = _LoopNest(process, indices)
    positions = nest.positions(indices, 0)
    levels = list(nest.levels())
    if positions is None:
        return Progress(process, phase, phase.indices, phase.axes[-1].values, levels)
    positions = list(accumulate(positions, max))
    return Progress(process, phase, indices, positions, levels, counts_iterations=True)


def _is_in_phase(sample: Sample, phase: Phase) -> bool:
    return phase.code is not None and sample.phase == phase.code.id


def _has_left(phase: Phase, samples: Sequence[Sample]) -> bool:
    """Return whether the process has been outside a phase for longer than it takes to exit."""
    inside = (sample for sample in reversed(samples) if _is_in_phase(sample, phase))
    last_inside = next(inside, samples[phase.indices[-1]])
    seconds_outside = samples[-1].time - last_inside.time
    return seconds_outside > max(_TIME_TO_END, _LEFT_SHARE * phase.seconds)


def _latest_pass(indices: list[int], process: Process) -> list[int]:
    """Return the samples since the outermost loop last started, as it may have run before."""
    last_loop = process.counters.running_at(indices[-1])[0]
    done = last_loop.counts.get(indices[-1])
    for start in range(len(indices) - 1, 0, -1):
        earlier = indices[start - 1]
        loop = process.counters.running_at(earlier)[0]
        done_earlier = loop.counts.get(earlier)
        if done_earlier is None:
            continue
        if loop is not last_loop or (done is not None and done_earlier > done):
            return indices[start:]
        done = done_earlier
    return indices


class _LoopNest:
    """Turns the counters of the nested loops at some samples into positions.

    Throughout, `samples` and `at` are indices of the process's samples.
    """

    def __init__(self, process: Process, samples: list[int]) -> None:
        self._process = process
        self._counters = process.counters
        self._samples = samples
        steps = process.counters.steps.series
        has_steps = steps[samples[-1]] > steps[samples[0]]
        self._clock = steps if has_steps else process.timeline.times

    def levels(self) -> Iterator[LoopLevel]:
        """Yield the loop that the job was in most often at each depth, outermost first."""
        for depth in range(max(self._depth_at(at) for at in self._samples)):
            in_loop = self._in_main_loop(self._samples, depth)
            yield self._level(in_loop[-1], depth)

    def positions(self, samples: Sequence[int], depth: int) -> list[float] | None:
        """Return the position at each sample, in iterations of the loop at this depth.

        The fraction of an iteration comes from the pace of whole ones. During the first iteration
        there is no pace yet, so it comes from the loop inside.
        """
        done = self._iterations_done(samples, depth)
        if done is None:
            return None
        iterations = [list(group) for _, group in groupby(samples, done.__getitem__)]
        if len(iterations) == 1:
            fractions = self._fractions_done(samples, depth + 1)
            if fractions is None:
                return None
            return [done[samples[0]] + fraction for fraction in fractions]

        starts = [group[0] for group in iterations]
        paces = []  # steps or seconds for one iteration
        for start, end in pairwise(starts):
            elapsed = self._clock[end] - self._clock[start]
            paces.append(elapsed / max(done[end] - done[start], 1))
        paces.append(paces[-1])  # for the iteration that is under way
        positions = []
        for group, start, pace in zip(iterations, starts, paces, strict=True):
            for at in group:
                elapsed = self._clock[at] - self._clock[start]
                fraction = min(elapsed / pace, 1) if pace else 0
                positions.append(done[start] + fraction)
        return positions

    def _depth_at(self, at: int) -> int:
        return len(self._counters.running_at(at))

    def _loop_at(self, at: int, depth: int) -> LoopCounter:
        return self._counters.running_at(at)[depth]

    def _fractions_done(self, samples: Sequence[int], depth: int) -> list[float] | None:
        """Return the fraction of the loop at this depth that is done at each sample."""
        in_loop = self._in_main_loop(samples, depth)
        planned = self._level(in_loop[-1], depth).planned if in_loop else None
        if not planned:
            return None
        positions = self.positions(in_loop, depth)
        if not positions:
            return None
        position_at = dict(zip(in_loop, positions, strict=True))
        fractions = [min(position_at.get(at, 0) / planned, 1) for at in samples]
        return list(accumulate(fractions, max))

    def _in_main_loop(self, samples: Sequence[int], depth: int) -> list[int]:
        """Return the samples that are in the loop most often seen at this depth."""
        by_line: dict[object, list[int]] = {}
        for at in samples:
            if self._depth_at(at) > depth:
                loop = self._loop_at(at, depth).loop
                by_line.setdefault((loop.kind, loop.frame.file, loop.frame.line), []).append(at)
        return max(by_line.values(), key=len, default=[])

    def _iterations_done(self, samples: Sequence[int], depth: int) -> dict[int, int] | None:
        """Map each sample to the finished iterations of the loop at this depth, if known."""
        counts = [self._loop_at(at, depth).counts.get(at) for at in samples]
        if counts[-1] is not None or counts.count(None) < len(counts) / 2:
            done = accumulate((count or 0 for count in counts), max)
            return dict(zip(samples, done, strict=True))

        first, last = samples[0], samples[-1]
        if any(self._depth_at(at) > depth + 1 for at in samples):
            stand_in = self._counters.stand_in_for(self._loop_at(last, depth), is_innermost=False)
        else:
            # An innermost loop is too fast for the agent to count, so take one step an iteration.
            stand_in = self._counters.steps
        if stand_in is None or not stand_in.counts[last]:
            return None
        planned = self._level(last, depth).planned
        if planned and stand_in.counts[last] - stand_in.counts[first] > planned:
            return None
        return {at: stand_in.counts[at] - stand_in.counts[first] for at in samples}

    def _level(self, at: int, depth: int) -> LoopLevel:
        """Return a loop with its planned count, or its dataset's likely length if that is less."""
        counter = self._loop_at(at, depth)
        loop, planned = counter.loop, counter.planned.get(at)
        node = dataset_of(self._process, loop)
        if node is None:
            return LoopLevel(loop, planned)
        likely = self._process.likely_sizes.cardinality(node)
        if likely is None or likely == ENDLESS or (planned and planned <= likely):
            return LoopLevel(loop, planned)
        return LoopLevel(loop, likely, self._process.exact_sizes.cardinality(node) != likely)


def dataset_of(process: Process, loop: Loop) -> Node | None:
    """Return the dataset that a loop iterates over, directly or through an iterator."""
    if loop.dataset is None:
        return None
    node_of = {consumer.id: consumer.node for consumer in process.topology.consumers}
    node_id = node_of.get(loop.dataset, loop.dataset)
    return process.topology.find_node(node_id)
