"""Finds the user's loops on the stack, gives each sample its phase, and counts iterations."""

from __future__ import annotations

from types import FrameType
from typing import Any, Callable, Hashable, List, Tuple

from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import PATH_DEPTH
from tfleak.agent.python import frames, variables
from tfleak.agent.python.code_loops import CodeLoop, loops_at
from tfleak.agent.python.loop_progress import KerasRun, LoopRecorder, RunningLoop
from tfleak.recording.events import Event, Phase, Sample
from tfleak.recording.events.kinds import PhaseKind
from tfleak.recording.events.raw import LoopStates

_MAX_PHASES = 200
_MIN_GROWTH = 256 << 10  # of the whole process, where lines are not measured
# The files of TensorFlow's calls that count as steps.
_STEP_FILES = ("polymorphic_function.py", "def_function.py", "session.py", "iterator_ops.py")

CallPath = List[Tuple[str, int]]  # the user's files and lines, innermost first


class _IterationCounter:
    """Counts the iterations of the loops at one depth.

    The count is a lower bound for a loop that has no counter and is quicker than the samples.
    """

    def __init__(self) -> None:
        self.count = 0
        self._place: Hashable = None
        self._mark = 0

    def observe(self, loop: RunningLoop, outer_iteration: int = 0) -> None:
        """Add the iterations that a loop has made since it was last observed."""
        frame, code = loop
        mark = _mark_of(loop)
        place = (frame.f_code.co_filename, code.first_line, outer_iteration)
        if place != self._place:
            self.count += 1
        elif mark is None:
            if frame.f_lasti < self._mark:
                self.count += 1
        elif _has_counter(loop) and mark >= self._mark:
            self.count += mark - self._mark
        elif mark != self._mark:
            # A counter falls when the loop first assigns a variable that an earlier loop has used.
            self.count += 1
        self._place = place
        self._mark = frame.f_lasti if mark is None else mark


def _mark_of(loop: RunningLoop) -> int | None:
    """Return a number that changes with the loop's variable, or None if it has no variable."""
    if loop.code.variable is None:
        return None
    value = variables.read(loop.frame, loop.code.variable)
    return value if type(value) is int else id(value)


def _has_counter(loop: RunningLoop) -> bool:
    variable = loop.code.variable or ""
    return loop.code.counts_by_one and type(variables.read(loop.frame, variable)) is int


class LoopWatcher:
    """Finds the running loops at each sample, and counts their iterations.

    `subject_of` is as for LoopRecorder. `handlers_around` gives the Handlers around a frame.
    """

    def __init__(
        self,
        journal: Journal,
        subject_of: Callable[[Any], int | None],
        handlers_around: Callable[[FrameType], list[int]],
    ) -> None:
        self._journal = journal
        self._handlers_around = handlers_around
        self._recorder = recorder = LoopRecorder(journal, subject_of)
        self._read_states = journal.catch_errors(recorder.read)
        self._find_loops = journal.catch_errors(self._loops_around)
        self.iterator_counts = recorder.iterator_counts
        self.progress: Hashable = None  # changes when any loop of the last sample has advanced
        self._phases: dict[Hashable, int] = {}
        self._outer = _IterationCounter()
        self._inner = _IterationCounter()
        self._ignored: set[tuple[str, CodeLoop]] = set()
        self._last_position: Hashable = None
        self._most_anonymous = 0

    def ignore_loops_around(self, innermost: FrameType) -> None:
        """Leave out the loops around a watched block, which do not advance while it runs."""
        for frame in frames.outward(innermost):
            if frames.owner(frame) == frames.USER:
                self._ignored.update((frame.f_code.co_filename, loop) for loop in loops_at(frame))

    def read(
        self,
        sample: Sample,
        innermost: FrameType | None,
        working_paths: Callable[[], list[CallPath] | None],
    ) -> list[Event]:
        """Fill in the sample's phase and iteration counts, and return the events that follow it.

        `working_paths` gives the call paths that have allocated since the last sample, if known.
        """
        # Bytecode that cannot be read must not cost the job its samples.
        loops, keras_run = self._find_loops(innermost) or ([], None)
        states = self._read_states(loops, keras_run) or []
        drawn = [state.drawn for state in states]
        self.progress = (*map(_mark_of, loops), *drawn, *self._recorder.counter_values)
        if loops and innermost:
            self._count_iterations(sample, loops, innermost, working_paths)
            sample.phase = self._phase("loop", loops[0].frame, loops[0].code.first_line)
        elif keras_run:
            sample.phase = self._phase(keras_run.kind, keras_run.caller, keras_run.caller.f_lineno)
        sample.rounds, sample.inner_rounds = self._outer.count, self._inner.count
        return [LoopStates(sample.time, states)] if states else []

    def _loops_around(
        self, innermost: FrameType | None
    ) -> tuple[list[RunningLoop], KerasRun | None]:
        """Return the user's loops, outermost first, and any Keras run inside them."""
        loops: list[RunningLoop] = []
        caller = None
        for frame in reversed(list(frames.outward(innermost))):
            if frames.owner(frame) == frames.USER:
                caller = frame
                for loop in loops_at(frame):
                    if (frame.f_code.co_filename, loop) not in self._ignored:
                        loops.append(RunningLoop(frame, loop))
            elif frames.is_keras_run(frame):
                return loops, KerasRun(caller, frame) if caller else None
            elif frames.is_tracer(frame):
                break  # a loop that is being traced does not repeat the job's work
        return loops, None

    def _count_iterations(
        self,
        sample: Sample,
        loops: list[RunningLoop],
        innermost: FrameType,
        working_paths: Callable[[], list[CallPath] | None],
    ) -> None:
        """Update the counts of the outermost loop and of the one directly inside it."""
        self._outer.observe(loops[0])
        if len(loops) > 1:
            self._inner.observe(loops[1], self._outer.count)
        stands_still = self._position(sample, loops[-1].frame) == self._last_position
        if stands_still and self._has_repeated_unseen(sample, loops[-1], innermost, working_paths):
            counter = self._inner if len(loops) > 1 else self._outer
            counter.count += 1
        self._last_position = self._position(sample, loops[-1].frame)

    def _position(self, sample: Sample, frame: FrameType) -> Hashable:
        counts = (sample.steps, self._outer.count, self._inner.count)
        return frame.f_code.co_filename, frame.f_lineno, counts

    def _has_repeated_unseen(
        self,
        sample: Sample,
        loop: RunningLoop,
        innermost: FrameType,
        working_paths: Callable[[], list[CallPath] | None],
    ) -> bool:
        """Return whether a loop has repeated, though it stands where it stood at the last sample.

        A timer finds a `while True` loop at the same `sleep` every time. What it has allocated in
        between tells it from a loop that is stuck there.
        """
        frame, code = loop
        if code.counts_by_one or any(map(_may_take_long, frames.outward(innermost))):
            return False
        paths = working_paths()
        if paths is None:
            return code.is_while and self._check_process_growth(sample)
        # One call of a library may also go on allocating, so a loop's own line proves less.
        is_one_line = code.last_line <= code.first_line + 1
        is_short_call = frames.owner(innermost) in (frames.USER, frames.TENSORFLOW)
        trusts_any_line = code.is_while and (is_one_line or is_short_call)
        for path in paths:
            lines = [
                line
                for file, line in path
                if file == frame.f_code.co_filename and code.first_line <= line <= code.last_line
            ]
            if lines and frame.f_lineno not in lines:
                return True
            # A path of full length may have been cut off before it reached the loop.
            if trusts_any_line and (lines or len(path) == PATH_DEPTH):
                return True
        return False

    def _check_process_growth(self, sample: Sample) -> bool:
        """Return whether the process has grown past its high-water mark, and if so raise that."""
        anonymous = sample.anonymous or 0
        if anonymous - self._most_anonymous < _MIN_GROWTH:
            return False
        self._most_anonymous = anonymous
        return True

    def _phase(self, kind: PhaseKind, frame: FrameType, line: int) -> int | None:
        """Return the id of a Phase, which is recorded the first time. `resolve` completes it."""
        code = frame.f_code
        key = (kind, code.co_filename, line)
        if key not in self._phases and len(self._phases) < _MAX_PHASES:
            self._phases[key] = self._journal.new_id()
            place = frames.describe(code.co_filename, line, code.co_name)
            handlers = self._handlers_around(frame)
            self._journal.define(Phase(self._phases[key], kind, place, handlers=handlers))
        return self._phases.get(key)


def _may_take_long(frame: FrameType) -> bool:
    """Return whether a call can allocate for minutes, to trace, compile or fill a buffer."""
    if frames.is_tracer(frame) or frames.is_keras_run(frame):
        return True
    is_tensorflows = frames.owner(frame) == frames.TENSORFLOW
    return is_tensorflows and frame.f_code.co_filename.endswith(_STEP_FILES)
