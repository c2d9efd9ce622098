"""Finds the lines that add the same ops to a graph again and again, as an unrolled loop does."""

from __future__ import annotations

import sys
from collections import Counter
from types import FrameType
from typing import Any, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.peaks.tracking import Registry
from tfleak.agent.python import frames
from tfleak.recording.events import Event, Frame, RepeatedOps

# Counting begins at this size of a graph, so that tracing a small function costs no more.
_LEAST_GRAPH_OPS = 300
# A loop over a deep model's blocks has fewer passes than this.
_LEAST_REPEATS = 100
_MAX_GRAPHS, _MAX_PATHS, _MAX_STACKS, _MAX_FRAMES = 50, 200, 500, 8
# AutoGraph runs a loop in one of these if it leaves it to Python. See
# https://github.com/tensorflow/tensorflow/blob/v2.15.0/tensorflow/python/autograph/operators/control_flow.py
_PYTHON_LOOPS = ("_py_for_stmt", "_py_while_stmt")
_GENERATOR_FLAG = 0x20  # `inspect.CO_GENERATOR`


class _Path:
    """The ops that were added to one graph under one call path of the user's."""

    def __init__(self) -> None:
        self.ops_by_stack: Counter[int] = Counter()  # by a hash of the whole stack
        self.lines: list[Frame] | None = None  # they are read once some op has repeated enough

    @property
    def repeats(self) -> int:
        """The count of the rarest op. The others may be in a library's own loop."""
        return min(list(self.ops_by_stack.values()), default=0)


class _Graph:
    def __init__(self) -> None:
        self.event_id: int | None = None
        self.ops = 0
        self.paths: dict[Hashable, _Path] = {}
        self.callers: list[Frame] = []


class RepeatedOpCounter:
    """Counts the ops of each large function's graph by their stacks, while it is traced."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._graphs: Registry[_Graph] = Registry(_MAX_GRAPHS)
        self._changed: set[_Graph] = set()

    def on_op_added(self, graph: Any, _: Any) -> None:
        if not graph.building_function or graph.version < _LEAST_GRAPH_OPS:
            return
        if self._graphs.get(graph) is None:
            self._graphs.add(graph, _Graph())
        record = self._graphs.get(graph)
        if record is None:
            return
        record.ops = graph.version

        stack = _frames_within_trace(sys._getframe())
        positions = [(id(frame.f_code), frame.f_lasti) for frame in stack]
        key = tuple(
            position
            for position, frame in zip(positions, stack)
            if frames.owner(frame) in (frames.USER, frames.GENERATED)
        )
        if key not in record.paths:
            if not key or len(record.paths) >= _MAX_PATHS:
                return
            record.paths[key] = _Path()
        path, whole_stack = record.paths[key], hash(tuple(positions))
        if whole_stack in path.ops_by_stack or len(path.ops_by_stack) < _MAX_STACKS:
            path.ops_by_stack[whole_stack] += 1

        if path.lines is None and path.ops_by_stack[whole_stack] >= _LEAST_REPEATS:
            path.lines = [] if _is_in_graph_loop(graph, stack) else _users_lines(stack)
            record.callers = _users_lines(list(frames.outward(stack[-1].f_back)))
        if path.lines:
            self._changed.add(record)

    def events(self) -> list[Event]:
        """Return an event for each graph with repeated ops that has grown since the last call."""
        self._graphs.forget_dead()
        events: list[Event] = []
        while self._changed:
            graph = self._changed.pop()
            paths = [path for path in list(graph.paths.values()) if path.lines]
            paths = [path for path in paths if path.repeats >= _LEAST_REPEATS]
            if not paths:
                continue
            # Those that repeat more often are in some inner loop, which may be short.
            outermost = min(paths, key=lambda path: path.repeats)
            graph.event_id = graph.event_id or self._journal.new_id()
            event = RepeatedOps(
                id=graph.event_id,
                graph_ops=graph.ops,
                ops=sum(sum(list(path.ops_by_stack.values())) for path in paths),
                repeats=outermost.repeats,
                frames=outermost.lines or [],
                callers=graph.callers,
            )
            events.append(event)
        return events


def _frames_within_trace(start: FrameType) -> list[FrameType]:
    """Return the frames from `start` out to the function that is being traced."""
    stack: list[FrameType] = []
    for frame in frames.outward(start):
        if frames.is_tracer(frame):
            return stack
        stack.append(frame)
    return []


def _is_in_graph_loop(graph: Any, stack: list[FrameType]) -> bool:
    """Return whether the innermost loop has become a `tf.while_loop`, whose body is traced once."""
    if "While" not in type(graph).__name__:
        return False
    return not any(frame.f_code.co_name in _PYTHON_LOOPS for frame in stack)


def _users_lines(stack: list[FrameType]) -> list[Frame]:
    """Return the user's lines, without those of generators, which only feed another line's loop."""
    places = []
    for frame in stack:
        code = frame.f_code
        is_generator = code.co_flags & _GENERATOR_FLAG and code.co_name != "<genexpr>"
        if not is_generator and frames.original_owner(frame) == frames.USER:
            places.append(frames.origin(frame))
    return [frames.describe(*place) for place in places[:_MAX_FRAMES]]
