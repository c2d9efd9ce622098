"""How far a process is through the loops that it was last seen in, and where those end."""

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

_TIME_TO_END = 1.0
STEPS_AT_THE_ENDS = 2.5  # a sample may come before a step is counted, or after


@dataclass(frozen=True)
class Level:
    loop: Loop
    rounds: int | None
    is_estimated: bool = False  # its rounds are, from a dataset's likely length


@dataclass(frozen=True, eq=False)
class Progress:
    """Positions count rounds of the outermost loop."""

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
        """To the planned end."""
        rounds = self.levels[0].rounds if self.is_placed else None
        return None if rounds is None else max(rounds - self.now, 0)

    @cached_property
    def periods(self) -> list[float]:
        """The length of one round of each loop that has another inside it."""
        lengths = [1.0] if self.is_placed else []
        for level in self.levels[1:]:
            if not (level.rounds and lengths):
                break
            lengths.append(lengths[-1] / level.rounds)
        return lengths[: max(len(self.levels) - 1, int(self._has_long_rounds))]

    @property
    def _has_long_rounds(self) -> bool:
        return len({*self.positions}) > 2 * len({*map(int, self.positions)})

    def left_of_round(self, depth: int) -> float | None:
        period = self.periods[depth] if 0 <= depth < len(self.periods) else None
        return None if period is None else period - self.now % period

    @property
    def steps_are_rounds(self) -> bool:
        """Those of the innermost loop."""
        return self.pace("step") == self._innermost_rounds

    @property
    def _innermost_rounds(self) -> int:
        return math.prod(level.rounds or 0 for level in self.levels[1:]) * self.is_placed

    def pace(self, unit: str) -> float | None:
        """How many steps, seconds or other repetitions go to one position, after warm-up."""
        first = int(len(self.indices) * self.process.policy.warm_up)
        ends, span = (self.indices[first], self.indices[-1]), self.now - self.positions[first]
        before, after = (self.process.timeline.samples[at] for at in ends)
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
            count = self.phase.repetitions_between(unit, 0, ends[1])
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
    phases = [p for p in process.phases if not last or (p.code and p.code.id == last.phase)]
    if not phases or _has_left(phases[-1], samples):
        return None
    return progress_in(process, phases[-1])


def progress_in(process: Process, phase: Phase) -> Progress:
    """Return how far the process came in one of its phases, which may have ended since."""
    samples = process.timeline.samples
    unplaced = Progress(process, phase, phase.indices, phase.axes[-1].values)
    loops = {loop.id: loop for loop in process.timeline.all(Loop)}
    known = [
        at
        for at, sample in enumerate(samples)
        if phase.code and sample.phase == phase.code.id and sample.loops
        if all(len(turn) == 3 and turn[0] in loops for turn in sample.loops)
    ]
    if not known:
        return unplaced
    known = _latest_pass(known, samples)
    route = _Route(process, loops, [samples[at] for at in known])
    positions, levels = route.positions(range(len(known)), 0), [*route.levels()]
    if positions is None:
        return Progress(process, phase, phase.indices, unplaced.positions, levels)
    return Progress(process, phase, known, [*accumulate(positions, max)], levels, is_placed=True)


def _has_left(phase: Phase, samples: Sequence[Sample]) -> bool:
    """It may take a moment to end, once it is told to."""
    own = (s.time for s in reversed(samples) if phase.code and s.phase == phase.code.id)
    since = samples[-1].time - next(own, samples[phase.indices[-1]].time)
    return since > max(_TIME_TO_END, phase.policy.minor * phase.seconds)


def _latest_pass(known: list[int], samples: Sequence[Sample]) -> list[int]:
    """The job may have been through the same loop before."""
    turns = [(samples[at].loops or [[]])[0] for at in known]
    place, done = turns[-1][0], turns[-1][1]
    for start in range(len(known) - 1, 0, -1):
        loop, earlier, _ = turns[start - 1]
        if earlier is not None and (loop != place or (done is not None and earlier > done)):
            return known[start:]
        done = done if earlier is None else earlier
    return known


class _Route:
    def __init__(self, process: Process, loops: dict[int, Loop], samples: list[Sample]) -> None:
        self._process, self._loops, self._samples = process, loops, samples
        self._turns = [sample.loops or [] for sample in samples]
        has_steps = samples[-1].steps > samples[0].steps
        self._clock = [sample.steps if has_steps else sample.time for sample in samples]

    def levels(self) -> Iterator[Level]:
        """At each depth, the loop that the job was in most often of late."""
        members = range(len(self._samples))
        for depth in range(max(map(len, self._turns))):
            if own := self._in_main_loop(members, depth):
                yield self._level(own[-1], depth)

    def positions(self, members: Sequence[int], depth: int) -> list[float] | None:
        """In rounds of the loop at this depth. Whole rounds set the pace for the one under way, and
        in the first it takes the loop inside to say."""
        done = self._done(members, depth)
        if done is None:
            return None
        rounds = [[*own] for _, own in groupby(members, done.__getitem__)]
        if len(rounds) == 1:
            shares = self._shares(members, depth + 1)
            return shares and [done[members[0]] + share for share in shares]
        starts = [(self._clock[own[0]], done[own[0]]) for own in rounds]
        paces = [(t1 - t0) / max(d1 - d0, 1) for (t0, d0), (t1, d1) in pairwise(starts)]
        return [
            count + (min((self._clock[at] - start) / pace, 1) if pace else 0)
            for own, (start, count), pace in zip(rounds, starts, [*paces, paces[-1]], strict=True)
            for at in own
        ]

    def _shares(self, members: Sequence[int], depth: int) -> list[float] | None:
        own = self._in_main_loop(members, depth)
        rounds = self._level(own[-1], depth).rounds if own else None
        positions = self.positions(own, depth) if rounds else None
        if not (rounds and positions):
            return None
        shares = dict(zip(own, positions, strict=True))
        return [*accumulate((min(shares.get(at, 0) / rounds, 1) for at in members), max)]

    def _in_main_loop(self, members: Sequence[int], depth: int) -> list[int]:
        by_line: dict[object, list[int]] = {}
        for at in (at for at in members if len(self._turns[at]) > depth):
            loop = self._loops[self._turns[at][depth][0] or 0]
            by_line.setdefault((loop.kind, loop.frame.file, loop.frame.line), []).append(at)
        return max(by_line.values(), key=len, default=[])

    def _done(self, members: Sequence[int], depth: int) -> dict[int, int] | None:
        """A loop that has no counter is taken to make one step in each round, unless it has loops
        inside, in which case it is slow enough to have been seen to turn."""
        told = [self._turns[at][depth][1] for at in members]
        if told[-1] is not None or sum(each is not None for each in told) > len(told) / 2:
            return dict(zip(members, accumulate((each or 0 for each in told), max), strict=True))
        samples = [self._samples[at] for at in members]
        if any(len(self._turns[at]) > depth + 1 for at in members):
            counts = [(s.rounds, s.inner_rounds, 0)[min(depth, 2)] for s in samples]
        else:
            counts = [sample.steps for sample in samples]
        rounds = self._level(members[-1], depth).rounds
        if not counts[-1] or (rounds and counts[-1] - counts[0] > rounds):
            return None
        return {at: count - counts[0] for at, count in zip(members, counts, strict=True)}

    def _level(self, at: int, depth: int) -> Level:
        id, _, rounds = self._turns[at][depth]
        loop, process = self._loops[id or 0], self._process
        node = dataset_of(process, loop)
        likely = process.lengths.cardinality(node) if node else None
        if node is None or likely in (None, ENDLESS) or (rounds and rounds <= (likely or 0)):
            return Level(loop, rounds)
        return Level(loop, likely, process.arithmetic.cardinality(node) != likely)


def dataset_of(process: Process, loop: Loop) -> Node | None:
    consumed = {each.id: each.node for each in process.topology.consumers}
    return process.topology.nodes.get(consumed.get(loop.dataset or 0, loop.dataset) or 0)
