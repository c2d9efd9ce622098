"""Finds the user's own loops on the stack, and counts their rounds from their variables."""

from __future__ import annotations

from types import FrameType
from typing import Callable, Hashable, List, Tuple

from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import PATH_DEPTH
from tfleak.agent.python import frames, source, variables
from tfleak.agent.python.itinerary import Itinerary
from tfleak.agent.python.plans import KERAS_RUNS
from tfleak.recording.events import Phase, Sample, UserText

_MAX_PHASES = 200
_LEAST_GROWTH = 256 << 10  # of the whole process, where lines are not measured
# The files of TensorFlow's calls that count as steps.
_STEP_FILES = ("polymorphic_function.py", "def_function.py", "session.py", "iterator_ops.py")
_UNKNOWN: list[int | None] = [None, None, None]

CallPath = List[Tuple[str, int]]  # the user's files and lines, innermost first


def _is_keras_run(frame: FrameType) -> bool:
    return frames.owner(frame) == frames.KERAS and frame.f_code.co_name in KERAS_RUNS


def _may_take_long(frame: FrameType) -> bool:
    """Return whether a call can allocate for minutes, to trace, compile or fill a buffer."""
    if frames.is_tracer(frame) or _is_keras_run(frame):
        return True
    is_tensorflows = frames.owner(frame) == frames.TENSORFLOW
    return is_tensorflows and frame.f_code.co_filename.endswith(_STEP_FILES)


class _Rounds:
    """A lower bound, where a loop has no counter and turns faster than it is looked at."""

    def __init__(self) -> None:
        self.count = 0
        self._place: Hashable = None
        self._mark = 0

    def observe(
        self, frame: FrameType, loop: source.Loop, done: int | None, outer_round: int = 0
    ) -> None:
        value = variables.read(frame, loop.variable) if loop.variable else None
        place = (frame.f_code.co_filename, loop.first_line, outer_round)
        if loop.counts and type(value) is int:
            mark = value
            # Until the loop assigns it, the variable still has its value from an earlier loop.
            passed = mark - self._mark if mark >= self._mark else 1
        elif loop.variable:
            mark = value if type(value) is int else id(value)
            passed = mark != self._mark
        else:
            mark = frame.f_lasti
            passed = mark < self._mark
        if self._place is None and loop.counts and done:
            self.count += done  # a process may be first sampled in the middle of its loop
        self.count += passed if place == self._place else 1
        self._place, self._mark = place, mark


class LoopWatcher:
    def __init__(
        self,
        journal: Journal,
        itinerary: Itinerary,
        handlers_around: Callable[[FrameType], list[int]],
    ) -> None:
        self._journal = journal
        self._handlers_around = handlers_around
        self._fill_in_loops = journal.guard(itinerary.fill)
        self._phases: dict[Hashable, int] = {}
        self._outer = _Rounds()
        self._inner = _Rounds()
        self._ignored: set[tuple[str, source.Loop]] = set()
        self._last_position: Hashable = None
        self._most_anonymous = 0

    def ignore_loops_around(self, innermost: FrameType) -> None:
        """They do not turn while a block runs."""
        for frame in frames.outward(innermost):
            if frames.owner(frame) == frames.USER:
                self._ignored.update((frame.f_code.co_filename, n) for n in source.loops_at(frame))

    def fill(
        self,
        sample: Sample,
        innermost: FrameType | None,
        working_paths: Callable[[], list[CallPath] | None],
    ) -> None:
        """Fill in which loops the thread is in, and how often they have turned."""
        loops, keras_run = self._loops_around(innermost)
        self._fill_in_loops(sample, loops, keras_run)
        (_, done, planned), (_, inner_done, _), *_ = (sample.loops or []) + [_UNKNOWN] * 2
        if loops:
            frame, loop = loops[0]
            self._outer.observe(frame, loop, done)
            if len(loops) > 1:
                self._inner.observe(*loops[1], inner_done, self._outer.count)
            sample.phase = self._phase("loop", frame, loop.first_line, loop.variable, planned)
            if innermost and self._has_turned_unseen(sample, *loops[-1], innermost, working_paths):
                rounds = self._inner if len(loops) > 1 else self._outer
                rounds.count += 1
            self._last_position = self._position(sample, loops[-1][0])
        elif keras_run:
            caller, kind = keras_run[0], KERAS_RUNS[keras_run[1].f_code.co_name]
            epochs = planned if kind == "fit" else None
            sample.phase = self._phase(kind, caller, caller.f_lineno, None, epochs)
        sample.rounds, sample.inner_rounds = self._outer.count, self._inner.count

    def _loops_around(
        self, innermost: FrameType | None
    ) -> tuple[list[tuple[FrameType, source.Loop]], tuple[FrameType, FrameType] | None]:
        """Return the user's loops, outermost first, and any Keras run inside them.

        A Keras run is the frame of its caller, and that of `fit`, `evaluate` or `predict`.
        """
        loops: list[tuple[FrameType, source.Loop]] = []
        caller = None
        for frame in reversed(list(frames.outward(innermost))):
            if frames.owner(frame) == frames.USER:
                caller = frame
                file, around = frame.f_code.co_filename, source.loops_at(frame)
                loops += ((frame, loop) for loop in around if (file, loop) not in self._ignored)
            elif _is_keras_run(frame):
                return loops, (caller, frame) if caller else None
            elif frames.is_tracer(frame):
                break  # a loop that is being traced is not the job's rhythm
        return loops, None

    def _position(self, sample: Sample, frame: FrameType) -> Hashable:
        counts = (sample.steps, self._outer.count, self._inner.count)
        return frame.f_code.co_filename, frame.f_lineno, counts

    def _has_turned_unseen(
        self,
        sample: Sample,
        frame: FrameType,
        loop: source.Loop,
        innermost: FrameType,
        working_paths: Callable[[], list[CallPath] | None],
    ) -> bool:
        """Return whether a loop has come round, though it stands where it stood at the last sample.

        A timer finds a `while True` loop at the same `sleep` every time. What it has allocated in
        between tells it from a loop that is stuck there.
        """
        if loop.counts or self._position(sample, frame) != self._last_position:
            return False
        if any(map(_may_take_long, frames.outward(innermost))):
            return False
        paths = working_paths()
        if paths is None:
            return loop.is_while and self._has_process_grown(sample)
        # One call of a library may also go on allocating, so a loop's own line proves less.
        is_one_line = loop.last_line <= loop.first_line + 1
        is_short_call = frames.owner(innermost) in (frames.USER, frames.TENSORFLOW)
        trusts_any_line = loop.is_while and (is_one_line or is_short_call)
        for path in paths:
            lines = [
                line
                for file, line in path
                if file == frame.f_code.co_filename and loop.first_line <= line <= loop.last_line
            ]
            if lines and frame.f_lineno not in lines:
                return True
            # A path of full length may have been cut off before it reached the loop.
            if trusts_any_line and (lines or len(path) == PATH_DEPTH):
                return True
        return False

    def _has_process_grown(self, sample: Sample) -> bool:
        anonymous = sample.anonymous or 0
        if anonymous - self._most_anonymous < _LEAST_GROWTH:
            return False
        self._most_anonymous = anonymous
        return True

    def _phase(
        self,
        kind: str,
        frame: FrameType,
        line: int,
        variable: str | None,
        planned: int | None,
    ) -> int | None:
        key = (kind, frame.f_code.co_filename, line)
        if key not in self._phases and len(self._phases) < _MAX_PHASES:
            self._phases[key] = self._journal.new_id()
            place = frames.describe(frame.f_code.co_filename, line, frame.f_code.co_name)
            named = UserText(variable) if variable else None
            handlers = self._handlers_around(frame)
            self._journal.define(Phase(self._phases[key], kind, place, named, planned, handlers))
        return self._phases.get(key)
