"""Completes the Loop and Phase events, and gives each Sample the progress of its loops."""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from tfleak.recording.events import Frame, Loop, Phase, Sample, UserText, raw
from tfleak.recording.streams import Stream
from tfleak.resolve import iterations
from tfleak.resolve.call_sites import frame_at
from tfleak.resolve.iterations import Iterations
from tfleak.source.evaluate import ValueTable
from tfleak.source.index import SourceFile, Sources
from tfleak.source.loops import LoopNode, LoopPlan, counter_of, find_loop, plan_of

_MAX_RESETS = 40
_KERAS_DEFAULT_BATCH_SIZE = 32
_EMPTY_TABLE = ValueTable(raw.Values([], is_complete=False))


@dataclass
class WaitingCaller:
    """A user's frame that will go on from this line when a loop has ended."""

    file: SourceFile
    line: int
    table: ValueTable  # has what the rest of its code mentions


@dataclass
class SeenLoop:
    """A Loop event, with its source and with what the agent saw around it the first time."""

    event: Loop
    context: raw.LoopContext
    file: SourceFile
    node: LoopNode | None  # None for Keras's loops, and if the source could not be read
    table: ValueTable  # of its frame, or of Keras's
    # Its own frame, and then the user's frames outward as far as that of the enclosing loop.
    callers: list[WaitingCaller]
    enclosing: "SeenLoop | None"

    @property
    def depth(self) -> int:
        """Return the number of loops around it."""
        return self.enclosing.depth + 1 if self.enclosing else 0

    @property
    def has_begun(self) -> bool:
        """Return False for a `fit` before its first epoch. It then gets new Loop events."""
        return self.context.has_begun

    @property
    def is_outermost_in_frame(self) -> bool:
        """Return whether it is the first loop of its frame, which for Keras is Keras's frame."""
        if self.event.kind != "loop":
            return self.event.kind != "epoch"
        return self.enclosing is None or len(self.callers) > 1

    @property
    def site(self) -> Hashable:
        """Return a key of the loop and its call path. It has a Loop event for each dataset."""
        return self.file.path, self.event.kind, self.depth, *(c.line for c in self.callers)

    @functools.cached_property
    def plan(self) -> LoopPlan | None:
        return plan_of(self.file, self.node) if self.node else None

    def count(self, state: raw.LoopState, table: ValueTable) -> Iterations:
        """Count its iterations at one moment."""
        if self.event.kind == "fit":
            return iterations.count_epochs(table)
        if self.event.kind != "loop":
            return iterations.count_batches(table)
        if self.plan is None:
            return Iterations(state.drawn)
        return iterations.count_loop(self.plan, state, table)

    def first_count(self) -> Iterations:
        """Count its iterations when it was first seen."""
        return self.count(self.context.state, self.table)


def complete_loops(stream: Stream, sources: Sources) -> None:
    """Fill in the Loop and Phase events from the source, and `Sample.loops` from the values."""
    seen = seen_loops(stream, sources)
    _complete_phases(stream.all(Phase), list(seen.values()))
    for loop in seen.values():
        _complete_loop(loop)
    for sample, running in _states_at_samples(stream, seen):
        sample.loops = []
        for loop, state, table in running:
            sample.loops.append([loop.event.id, *loop.count(state, table)])
    _add_unseen_iterations(stream.all(Sample), list(seen.values()))


def seen_loops(stream: Stream, sources: Sources) -> dict[int, SeenLoop]:
    """Return the stream's loops by their ids, in the order in which they were first seen."""
    events = {event.id: event for event in stream.all(Loop)}
    tables = _tables(stream)
    seen: dict[int, SeenLoop] = {}
    for context in stream.all(raw.LoopContext):
        event = events.get(context.state.loop)
        if event is None:
            continue  # its line of the stream was damaged
        file = sources.file(event.frame.file)
        callers = [
            WaitingCaller(
                sources.file(caller.file), caller.line, tables.get(caller.table, _EMPTY_TABLE)
            )
            for caller in context.callers
        ]
        node = None
        if event.kind == "loop":
            node = find_loop(file, callers[0].line, context.last_line, context.is_while)
        if node is not None:
            callers[0].line = file.first_line(node)
        table = tables.get(context.state.table, _EMPTY_TABLE).at(context.state.changes or [])
        enclosing = None if context.enclosing is None else seen.get(context.enclosing)
        seen[event.id] = SeenLoop(event, context, file, node, table, callers, enclosing)
    return seen


def samples_in_loops(
    stream: Stream, seen: dict[int, SeenLoop]
) -> Iterator[tuple[Sample, list[tuple[SeenLoop, ValueTable]]]]:
    """Yield each sample that is in a loop, with its loops and their tables, outermost first."""
    for sample, running in _states_at_samples(stream, seen):
        yield sample, [(loop, table) for loop, _, table in running]


def _tables(stream: Stream) -> dict[int | None, ValueTable]:
    return {recorded.id: ValueTable(recorded.values) for recorded in stream.all(raw.FrameValues)}


def _states_at_samples(
    stream: Stream, seen: dict[int, SeenLoop]
) -> Iterator[tuple[Sample, list[tuple[SeenLoop, raw.LoopState, ValueTable]]]]:
    """Yield each sample that is in a loop, with each running loop, its state and its table."""
    tables = _tables(stream)
    sample = None
    for event in stream.events:
        if isinstance(event, Sample):
            sample = event
        # Thinning can leave the states of a dropped sample behind another sample.
        if not isinstance(event, raw.LoopStates) or sample is None or sample.time != event.time:
            continue
        if not all(state.loop in seen for state in event.states):
            continue
        current = {}
        for state in event.states:  # of those that share a table, the last has its changes
            current[state.table] = tables.get(state.table, _EMPTY_TABLE).at(state.changes or [])
        yield sample, [(seen[state.loop], state, current[state.table]) for state in event.states]


def _complete_loop(loop: SeenLoop) -> None:
    event = loop.event
    if loop.plan is not None:
        event.frame = _header_of(loop)
        event.may_stop_early |= loop.plan.has_other_test
        event.resets = [UserText(name) for name in loop.plan.resets[:_MAX_RESETS]]
    first_input = loop.context.first_input
    if event.kind != "epoch" and first_input is not None and first_input.kind != "str":
        event.examples = first_input.length
    if event.examples:
        given = loop.table.variable("batch_size")
        event.batch_size = given if type(given) is int and given else _KERAS_DEFAULT_BATCH_SIZE


def _header_of(loop: SeenLoop) -> Frame:
    return frame_at(loop.file, loop.callers[0].line, loop.event.frame.function)


def _complete_phases(phases: list[Phase], seen: list[SeenLoop]) -> None:
    """Give each Phase the variable and the plan of the outermost loop that began it."""
    outermost: dict[Hashable, SeenLoop] = {}
    for loop in seen:
        if loop.enclosing is None:
            frame = loop.event.frame
            outermost.setdefault((loop.event.kind, frame.file, frame.line), loop)
    for phase in phases:
        first = outermost.get((phase.kind, phase.frame.file, phase.frame.line))
        if first is None:
            continue
        if phase.kind in ("loop", "fit"):
            phase.planned = first.first_count().planned
        if first.node is not None:
            variable, _ = counter_of(first.node)
            phase.variable = UserText(variable) if variable else None
            phase.frame = _header_of(first)


def _add_unseen_iterations(samples: list[Sample], seen: list[SeenLoop]) -> None:
    """Add the iterations that had passed when the agent began to count, in the middle of a loop."""
    outer, inner = _unseen_iterations(seen, depth=0), _unseen_iterations(seen, depth=1)
    for sample in samples:
        if sample.rounds:
            sample.rounds += outer
        if sample.inner_rounds:
            sample.inner_rounds += inner


def _unseen_iterations(seen: list[SeenLoop], depth: int) -> int:
    for loop in seen:
        if loop.event.kind == "loop" and loop.depth == depth:
            if loop.node is None:
                return 0
            _, counts_by_one = counter_of(loop.node)
            return (loop.first_count().done or 0) if counts_by_one else 0
    return 0
