"""Answers "how many repetitions have there been?" with one list of counters for a process.

A recording spreads its counts over several fields of `Sample` and over `Handled` events. This is
the module that decodes them. Phases, progress, branches and serving all read the result.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tfleak.analysis.model.timeline import Timeline
from tfleak.recording.events import Frame, Handled, Handler, Loop


@dataclass(frozen=True, eq=False)
class Counter:
    """The number of times that something has happened, at the samples of one process."""

    # One of the totals: step, epoch, element or iteration.
    # Or a handler's unit: request, task or call.
    # Or the kind of a loop: loop, fit, epoch, evaluate or predict.
    kind: str
    # Maps a sample's index to the count. Totals and handlers have a count at every sample. A loop
    # has one only while it runs, and only if its finished iterations can be read.
    counts: dict[int, int]
    site: Frame | None = None  # a total has none, since it adds up many sites
    parent: "Counter | None" = None  # the counter within whose repetitions this one advances
    # Maps a sample's index to the count at which the loop was then planned to end, if known.
    planned: dict[int, int] = field(default_factory=dict)

    @cached_property
    def series(self) -> list[int]:
        """The count at every sample, for a counter that has one at every sample."""
        return list(self.counts.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopCounter(Counter):
    """The finished iterations of one loop. The count restarts whenever the loop does."""

    loop: Loop
    depth: int  # 0 for an outermost loop


class ConditionReading(NamedTuple):
    """The numbers in a branch's condition, such as `step % 100 == 0`, at one sample."""

    counter: float | None
    limit: float | None
    period: float | None


class Counters:
    """All the counters of one process. `all` lists them, with each parent before its children."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        samples = timeline.samples
        self.epochs = _total("epoch", (sample.epochs for sample in samples))  # begun by Keras
        self.steps = _total("step", (sample.steps for sample in samples))
        self.elements = _total("element", (sample.drawn or 0 for sample in samples))
        # The agent adds up the iterations of all outermost loops, and of the loops directly inside
        # them. Where a loop has no variable to read, it sees at most one iteration in each sample.
        self.outer_iterations = _total("iteration", (sample.rounds for sample in samples))
        self.inner_iterations = _total(
            "iteration", (sample.inner_rounds for sample in samples), self.outer_iterations
        )
        self.handlers = _read_handlers(timeline)  # the finished calls, by handler id
        self._loops: dict[tuple[LoopCounter | None, int], LoopCounter] = {}
        self._running = self._fill_loop_counters()
        self.all: list[Counter] = [
            self.epochs,
            self.steps,
            self.elements,
            self.outer_iterations,
            self.inner_iterations,
            *self.handlers.values(),
            *self._loops.values(),
        ]

    def running_at(self, sample: int) -> list[LoopCounter]:
        """Return the loops that the process was in at a sample, outermost first."""
        return self._running[sample]

    def stand_in_for(self, counter: LoopCounter, is_innermost: bool) -> Counter | None:
        """Return a total to use for a loop whose own count cannot be read, if there is one.

        A total does not restart with the loop, so only its differences mean anything.
        """
        if counter.kind == "fit":
            return self._finished_epochs
        if counter.kind != "loop":  # Keras makes one step in each iteration of its other loops
            return self.steps
        if counter.depth == 0:
            return self.outer_iterations
        if counter.depth == 1:
            return self.inner_iterations
        return self.steps if is_innermost else None

    def has_advanced(self, earlier: int, later: int) -> bool:
        """Return whether the job's own work advanced between two samples.

        Calls of handlers do not count, because a job that is stuck may still serve its metrics.
        """
        loops = self.running_at(later)
        if loops and loops != self.running_at(earlier):
            return True
        for counter in self.all:
            # A loop that has been left, as it is at exit, has no count. That is no progress.
            if counter in self.handlers.values() or later not in counter.counts:
                continue
            if counter.counts[later] != counter.counts.get(earlier):
                return True
        return False

    def conditions_at(self, sample: int) -> Iterator[tuple[float | None, ConditionReading]]:
        """Yield the id and the numbers of each branch condition that was read at a sample."""
        for reading in self.timeline.samples[sample].counters or ():
            if len(reading) == 4:
                condition_id, counter, limit, period = reading
                yield condition_id, ConditionReading(counter, limit, period)

    @cached_property
    def _finished_epochs(self) -> Counter:
        return _total("epoch", (max(begun - 1, 0) for begun in self.epochs.series))

    def _fill_loop_counters(self) -> list[list[LoopCounter]]:
        """Fill in the loops' counters, and return the loops that were running at each sample."""
        events: dict[int | None, Loop] = {loop.id: loop for loop in self.timeline.all(Loop)}
        running = []
        for index, sample in enumerate(self.timeline.samples):
            nest: list[LoopCounter] = []
            running.append(nest)
            states = sample.loops or []
            if not all(len(state) == 3 and state[0] in events for state in states):
                continue  # the recording is damaged
            for loop_id, done, planned in states:
                counter = self._loop_counter(events[loop_id], nest[-1] if nest else None)
                if done is not None:
                    counter.counts[index] = done
                if planned is not None:
                    counter.planned[index] = planned
                nest.append(counter)
        return running

    def _loop_counter(self, loop: Loop, parent: LoopCounter | None) -> LoopCounter:
        """Return a loop's counter. A helper's loop has one for each loop that calls the helper."""
        key = (parent, loop.id)
        if key not in self._loops:
            depth = parent.depth + 1 if parent else 0
            self._loops[key] = LoopCounter(
                loop.kind, {}, loop.frame, parent, loop=loop, depth=depth
            )
        return self._loops[key]


def _total(kind: str, counts: Iterable[int], parent: Counter | None = None) -> Counter:
    return Counter(kind, dict(enumerate(counts)), parent=parent)


def handler_changes(timeline: Timeline) -> dict[int, list[tuple[int, Handled]]]:
    """Map each handler's id to its running totals, each with the index of its sample."""
    changes = defaultdict(list)
    for at, handled in timeline.indexed(Handled):
        changes[handled.handler].append((at, handled))
    return dict(changes)


def _read_handlers(timeline: Timeline) -> dict[int, Counter]:
    """Map each handler's id to the counter of its finished calls."""
    changes = handler_changes(timeline)
    counters: dict[int, Counter] = {}
    # A handler's id is higher than that of the handler within whose calls it runs.
    for handler in sorted(timeline.all(Handler), key=lambda handler: handler.id):
        if handler.id in changes:
            ended = timeline.to_series(changes[handler.id], lambda handled: handled.ended)
            parent = None if handler.within is None else counters.get(handler.within)
            counts = dict(enumerate(map(int, ended)))
            counters[handler.id] = Counter(handler.unit, counts, handler.frame, parent)
    return counters
