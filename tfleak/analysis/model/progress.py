"""Works out how far a process is through the loops it was last seen in, and where those end."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise

from tfleak.analysis.model.phases import CLOCKS, Phase
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.timeline import Series
from tfleak.recording.events import ENDLESS, Loop, Node, Sample

_TIME_TO_END = 1.0  # seconds that a job may take to exit once it is told to
STEPS_AT_THE_ENDS = 2.5  # a sample may come before a step is counted, or after


@dataclass(frozen=True)
class Level:
    """One of a set of nested loops."""

    loop: Loop
    rounds: int | None  # how many it is planned to make
    is_estimated: bool = False  # `rounds` is only a dataset's likely length


@dataclass(frozen=True, eq=False)
class Progress:
    """A process's position at each of some samples, in rounds of its outermost loop."""

    process: Process
    phase: Phase
    indices: Sequence[int]  # of samples
    positions: Series
    levels: Sequence[Level] = ()  # outermost first
    is_placed: bool = False  # otherwise positions are only steps or seconds

    @property
    def now(self) -> float:
        return self.positions[-1]

    @property
    def span(self) -> float:
        return self.now - self.positions[0]

    @property
    def left(self) -> float | None:
        """Return the distance to the planned end, or None if that is unknown."""
        rounds = self.levels[0].rounds if self.is_placed else None
        return None if rounds is None else max(rounds - self.now, 0)

    @cached_property
    def periods(self) -> list[float]:
        """Return the length of one round of each loop that has another inside, outermost first.

        A single loop is included if its rounds are long enough to be sampled several times.
        """
        if not self.is_placed:
            return []
        lengths = [1.0]
        for level in self.levels[1:]:
            if not level.rounds:
                break
            lengths.append(lengths[-1] / level.rounds)
        if len(self.levels) > 1:
            return lengths[: len(self.levels) - 1]
        return lengths if self._has_long_rounds else []

    @property
    def _has_long_rounds(self) -> bool:
        return len(set(self.positions)) > 2 * len(set(map(int, self.positions)))

    def left_of_round(self, depth: int) -> float | None:
        """Return the distance to the end of the current round of the loop at this depth."""
        period = self.periods[depth] if 0 <= depth < len(self.periods) else None
        return None if period is None else period - self.now % period

    @property
    def steps_are_rounds(self) -> bool:
        """Return whether each round of the innermost loop makes one step."""
        return self.pace("step") == self._innermost_rounds

    @property
    def _innermost_rounds(self) -> int:
        """Return the innermost loop's rounds for each of the outermost's, or 0 if unknown."""
        if not self.is_placed:
            return 0
        return math.prod(level.rounds or 0 for level in self.levels[1:])

    def pace(self, unit: str) -> float | None:
        """Return how many steps, seconds or other repetitions make a position, after warm-up."""
        first = int(len(self.indices) * self.process.policy.warm_up)
        span = self.now - self.positions[first]
        samples = self.process.timeline.samples
        before, after = samples[self.indices[first]], samples[self.indices[-1]]
        if unit in CLOCKS:
            count = (after.time - before.time) / (60 if unit == "minute" else 1)
        elif unit == "step" and after.steps > before.steps:
            count = after.steps - before.steps
            if abs(count - self._innermost_rounds * span) <= STEPS_AT_THE_ENDS:
                return self._innermost_rounds or None
        elif any(axis.unit == unit for axis in self.phase.axes):
            # The phase may leave out its last few samples.
            last = max(bisect_right(self.indices, self.phase.indices[-1]) - 1, 0)
            span = self.positions[last] - self.positions[0]
            count = self.phase.repetitions_between(unit, 0, self.indices[-1])
            count = min(count, max(round(count / max(span, 1)), 1) * span)
        else:
            return None
        return count / span if span else None

    def count_at(self, unit: str, ahead: float) -> float | None:
        """Return how many steps, epochs or other repetitions will have run this far ahead."""
        pace, last = self.pace(unit), self.indices[-1]
        if not pace:
            return None
        done: float = self.process.timeline.samples[last].steps
        if unit != "step" or not done:
            if all(axis.unit != unit for axis in self.phase.axes):
                return None
            done = self.phase.repetitions_between(unit, 0, last)
        if abs(done - self.now * pace) <= STEPS_AT_THE_ENDS and unit == "step":
            done = self.now * pace
        return done + ahead * pace


def find_progress(process: Process) -> Progress | None:
    """Return how far the process is in the loop that it was last seen in, unless it has left it."""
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
    loops = {loop.id: loop for loop in process.timeline.all(Loop)}
    indices = []
    for index, sample in enumerate(samples):
        if not _is_in_phase(sample, phase) or not sample.loops:
            continue
        if all(len(state) == 3 and state[0] in loops for state in sample.loops):
            indices.append(index)
    if not indices:
        return Progress(process, phase, phase.indices, phase.axes[-1].values)

    indices = _latest_pass(indices, samples)
    nest = _LoopNest(process, loops, [samples[index] for index in indices])
    positions = nest.positions(range(len(indices)), 0)
    levels = list(nest.levels())
    if positions is None:
        return Progress(process, phase, phase.indices, phase.axes[-1].values, levels)
    positions = list(accumulate(positions, max))
    return Progress(process, phase, indices, positions, levels, is_placed=True)


def _is_in_phase(sample: Sample, phase: Phase) -> bool:
    return phase.code is not None and sample.phase == phase.code.id


def _has_left(phase: Phase, samples: Sequence[Sample]) -> bool:
    """Return whether the process has been outside a phase for longer than it takes to exit."""
    inside = (sample for sample in reversed(samples) if _is_in_phase(sample, phase))
    last_inside = next(inside, samples[phase.indices[-1]])
    seconds_outside = samples[-1].time - last_inside.time
    return seconds_outside > max(_TIME_TO_END, phase.policy.minor * phase.seconds)


def _latest_pass(indices: list[int], samples: Sequence[Sample]) -> list[int]:
    """Return the samples since the outermost loop last started, as it may have run before."""
    states = [(samples[index].loops or [[]])[0] for index in indices]
    last_loop, done, _ = states[-1]
    for start in range(len(indices) - 1, 0, -1):
        loop, done_earlier, _ = states[start - 1]
        if done_earlier is None:
            continue
        if loop != last_loop or (done is not None and done_earlier > done):
            return indices[start:]
        done = done_earlier
    return indices


class _LoopNest:
    """Reads positions from the states of the nested loops in some samples.

    A state is (loop id, rounds done, rounds planned). `members` are indices into those samples.
    """

    def __init__(self, process: Process, loops: dict[int, Loop], samples: list[Sample]) -> None:
        self._process = process
        self._loops = loops
        self._samples = samples
        self._states = [sample.loops or [] for sample in samples]
        has_steps = samples[-1].steps > samples[0].steps
        self._clock = [sample.steps if has_steps else sample.time for sample in samples]

    def levels(self) -> Iterator[Level]:
        """Yield the loop that the job was in most often at each depth, outermost first."""
        members = range(len(self._samples))
        for depth in range(max(map(len, self._states))):
            in_loop = self._in_main_loop(members, depth)
            if in_loop:
                yield self._level(in_loop[-1], depth)

    def positions(self, members: Sequence[int], depth: int) -> list[float] | None:
        """Return the position at each member, in rounds of the loop at this depth.

        The fraction of a round comes from the pace of whole rounds. During the first round there
        is no pace yet, so it comes from the loop inside.
        """
        done = self._rounds_done(members, depth)
        if done is None:
            return None
        rounds = [list(group) for _, group in groupby(members, done.__getitem__)]
        if len(rounds) == 1:
            fractions = self._fractions_done(members, depth + 1)
            if fractions is None:
                return None
            return [done[members[0]] + fraction for fraction in fractions]

        starts = [(self._clock[group[0]], done[group[0]]) for group in rounds]
        paces = [(t1 - t0) / max(d1 - d0, 1) for (t0, d0), (t1, d1) in pairwise(starts)]
        paces.append(paces[-1])  # for the round that is under way
        positions = []
        for group, (start, count), pace in zip(rounds, starts, paces, strict=True):
            for at in group:
                fraction = min((self._clock[at] - start) / pace, 1) if pace else 0
                positions.append(count + fraction)
        return positions

    def _fractions_done(self, members: Sequence[int], depth: int) -> list[float] | None:
        """Return the fraction of the loop at this depth that is done at each member."""
        in_loop = self._in_main_loop(members, depth)
        planned = self._level(in_loop[-1], depth).rounds if in_loop else None
        if not planned:
            return None
        positions = self.positions(in_loop, depth)
        if not positions:
            return None
        position_at = dict(zip(in_loop, positions, strict=True))
        fractions = [min(position_at.get(at, 0) / planned, 1) for at in members]
        return list(accumulate(fractions, max))

    def _in_main_loop(self, members: Sequence[int], depth: int) -> list[int]:
        """Return the members that are in the loop most often seen at this depth."""
        by_line: dict[object, list[int]] = {}
        for at in members:
            if len(self._states[at]) > depth:
                loop = self._loops[self._states[at][depth][0] or 0]
                by_line.setdefault((loop.kind, loop.frame.file, loop.frame.line), []).append(at)
        return max(by_line.values(), key=len, default=[])

    def _rounds_done(self, members: Sequence[int], depth: int) -> dict[int, int] | None:
        """Map each member to the finished rounds of the loop at this depth, if those are known.

        A loop with no counter is taken to make one step in each round. If it has loops inside,
        it is slow enough for the agent to have counted its rounds.
        """
        counters = [self._states[at][depth][1] for at in members]
        if counters[-1] is not None or counters.count(None) < len(counters) / 2:
            done = accumulate((counter or 0 for counter in counters), max)
            return dict(zip(members, done, strict=True))

        samples = [self._samples[at] for at in members]
        has_inner_loop = any(len(self._states[at]) > depth + 1 for at in members)
        if not has_inner_loop:
            counts = [sample.steps for sample in samples]
        elif depth == 0:
            counts = [sample.rounds for sample in samples]
        elif depth == 1:
            counts = [sample.inner_rounds for sample in samples]
        else:
            return None
        planned = self._level(members[-1], depth).rounds
        if not counts[-1] or (planned and counts[-1] - counts[0] > planned):
            return None
        return {at: count - counts[0] for at, count in zip(members, counts, strict=True)}

    def _level(self, at: int, depth: int) -> Level:
        """Return a loop with its planned rounds, or its dataset's likely length if that is less."""
        loop_id, _, planned = self._states[at][depth]
        loop = self._loops[loop_id or 0]
        node = dataset_of(self._process, loop)
        if node is None:
            return Level(loop, planned)
        likely = self._process.lengths.cardinality(node)
        if likely is None or likely == ENDLESS or (planned and planned <= likely):
            return Level(loop, planned)
        return Level(loop, likely, self._process.arithmetic.cardinality(node) != likely)


def dataset_of(process: Process, loop: Loop) -> Node | None:
    """Return the dataset that a loop iterates over, directly or through an iterator."""
    node_of = {consumer.id: consumer.node for consumer in process.topology.consumers}
    node_id = node_of.get(loop.dataset or 0, loop.dataset)
    return process.topology.nodes.get(node_id or 0)
