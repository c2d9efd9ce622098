"""Records how far the job is through each of the loops that it is in, and what comes after."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any, Callable, Hashable, Sequence

from tfleak.agent.ahead import keras_fit, later_work
from tfleak.agent.ahead.branches import LoopReading
from tfleak.agent.ahead.statements import Lines
from tfleak.agent.journal import Journal
from tfleak.agent.python import extents, frames, plans, source, values, variables
from tfleak.agent.python.draws import Draws
from tfleak.recording.events import Loop, Sample, UserText, Work

_MOST_LOOPS, _DEEPEST, _MOST_RESETS = 400, 4, 40


class _Running:
    """One of the user's loops, or their call of Keras, on the stack. Do not keep one."""

    def __init__(
        self, frame: FrameType, line: int, enclosing: Sequence[tuple[FrameType, source.Loop]]
    ) -> None:
        self.frame, self.line = frame, line
        self.enclosing = enclosing  # the user's loops around it
        # The user's frames above this one, as far as that of the enclosing loop.
        self.callers: list[FrameType] = []
        last = enclosing[-1][0] if enclosing else None
        caller = frame
        while caller is not last and caller.f_back is not None:
            caller = caller.f_back
            if frames.owner(caller) == frames.USER:
                self.callers.append(caller)
        # A function's loop is followed by other work each time that it is called from elsewhere.
        lines = [each.f_lineno for each in self.callers]
        self.key = (frame.f_code.co_filename, line, len(enclosing), *lines)


class Itinerary:
    def __init__(self, journal: Journal, subject_of: Callable[[Any], int | None]) -> None:
        self.draws = Draws()
        self._journal = journal
        self._subject_of = subject_of
        self._known: dict[Hashable, int] = {}
        self._readings: dict[Hashable, LoopReading | None] = {}

    def fill(
        self,
        sample: Sample,
        loops: Sequence[tuple[FrameType, source.Loop]],
        keras_run: tuple[FrameType, FrameType] | None,
    ) -> None:
        """Set the sample's `loops` and `counters`. `keras_run` is the user's frame and Keras's."""
        turns, counters = [], []
        reading = None
        for depth, (frame, loop) in enumerate(loops[:_DEEPEST]):
            running = _Running(frame, loop.first_line, loops[:depth])
            if depth == 0 or frame is not loops[depth - 1][0]:
                reading = self._reading(running, frame)
                counters += reading.read_counters(frame) if reading else []
            turns.append(self._of_loop(running, loop, reading))
        if keras_run and len(loops) < _DEEPEST:
            caller, run = keras_run
            running = _Running(caller, caller.f_lineno, loops)
            if plans.KERAS_RUNS[run.f_code.co_name] != "fit":
                turns.append(self._of_batches(running, run, plans.KERAS_RUNS[run.f_code.co_name]))
            else:
                turns += self._of_fit(running, run)
                reading = self._reading(running, run) if _has_begun(run) else None
                counters += reading.read_counters(run) if reading else []
        if turns and all(turn[0] for turn in turns):
            sample.loops, sample.counters = turns, counters or None

    def _reading(self, running: _Running, frame: FrameType) -> LoopReading | None:
        """Read the loop's source, the first time. `frame` is the one that has its variables."""
        key = (running.key, frame is running.frame)
        if key not in self._readings and len(self._readings) < _MOST_LOOPS:
            self._readings[key] = None  # if it fails, it is not tried in every sample
            file = running.frame.f_code.co_filename
            if frame is running.frame:
                loop = _loop_on(running.line, file)
            else:
                loop = keras_fit.read(frame).loop
            place = Lines(file, running.line, running.line)
            depth = len(running.enclosing)
            self._readings[key] = LoopReading(self._journal, frame, loop, place, depth)
        return self._readings.get(key)

    def _of_loop(
        self, running: _Running, loop: source.Loop, reading: LoopReading | None
    ) -> list[int | None]:
        frame = running.frame
        plan = plans.plans_in(frame.f_code.co_filename)[loop.first_line]
        consumer, drawn = self.draws.at(frame, plan.header)
        extent = extents.of_loop(plan, loop.variable, frame).or_else(extents.Extent(drawn))

        def describe(event: Loop) -> None:
            has_exit = reading is not None and loop.first_line in reading.can_end_early
            event.may_stop_early = has_exit or plan.has_other_test
            event.resets = [UserText(name) for name in plan.resets[:_MOST_RESETS]]
            event.followed_by = _work_after(running)

        return [self._id("loop", running, consumer, describe), *extent]

    def _of_batches(self, running: _Running, run: FrameType, kind: str) -> list[int | None]:
        def describe(event: Loop) -> None:
            event.batch_size, event.examples = extents.batching(run)
            event.followed_by = _work_after(running)

        loop = self._id(kind, running, self._dataset(run, "x"), describe)
        return [loop, *extents.of_batches(run)]

    def _of_fit(self, running: _Running, run: FrameType) -> list[list[int | None]]:
        """Its callbacks are known only once it has begun, so it is described again then."""
        has_begun = _has_begun(run)

        def describe_epochs(event: Loop) -> None:
            event.validation = self._dataset(run, "validation_data")
            event.batch_size, event.examples = extents.batching(run)
            event.followed_by = _work_after(running)
            reading = self._reading(running, run) if has_begun else None
            if reading is None:
                return
            fit = keras_fit.read(run)
            event.may_stop_early = bool(reading.can_end_early) or fit.fewest_epochs is not None
            if not reading.can_end_early:
                event.fewest_rounds = fit.fewest_epochs or 0
            if later_work.in_block(run, keras_fit.FILE, fit.afterwards, fit.loop):
                event.followed_by.insert(0, Work("callback", event.frame))

        def describe_steps(event: Loop) -> None:
            reading = self._reading(running, run) if has_begun else None
            event.may_stop_early = bool(reading and keras_fit.STEPS_LINE in reading.can_end_early)

        epochs = self._id("fit", running, None, describe_epochs, has_begun)
        steps = self._id("epoch", running, self._dataset(run, "x"), describe_steps, has_begun)
        return [[epochs, *extents.of_epochs(run)], [steps, *extents.of_batches(run)]]

    def _dataset(self, run: FrameType, argument: str) -> int | None:
        given = variables.read(run, argument)
        return self._subject_of(values.attribute(given, "_variant_tensor_attr"))

    def _id(
        self,
        kind: str,
        running: _Running,
        dataset: int | None,
        describe: Callable[[Loop], None],
        has_begun: bool = True,
    ) -> int | None:
        key = (kind, running.key, dataset, has_begun)
        if key not in self._known and len(self._known) < _MOST_LOOPS:
            code = running.frame.f_code
            place = frames.describe(code.co_filename, running.line, code.co_name)
            event = Loop(self._journal.new_id(), kind, place, dataset)
            describe(event)
            self._known[key] = event.id
            self._journal.define(event)
        return self._known.get(key)


def _has_begun(fit: FrameType) -> bool:
    """Keras first splits off the validation data, and puts the callbacks in a CallbackList."""
    if "epoch" not in fit.f_code.co_varnames:  # before TensorFlow 2.2, the loop is elsewhere
        return True
    return variables.read(fit, "epoch") is not None


def _loop_on(line: int, file: str) -> list[ast.stmt]:
    for node in ast.walk(source.parse(file)):
        if isinstance(node, (ast.For, ast.While)) and node.lineno == line:
            return [node]
    return []


def _work_after(running: _Running) -> list[Work]:
    places = [(running.frame, running.line)]
    places += [(caller, caller.f_lineno) for caller in running.callers]
    found: dict[str, Work] = {}
    for frame, line in places:
        last_line = None
        if running.enclosing and frame is running.enclosing[-1][0]:
            last_line = running.enclosing[-1][1].last_line
        for kind, site in later_work.after_line(frame, line, last_line).items():
            if kind not in found:
                found[kind] = Work(kind, frames.describe(site.file, site.first, ""))
    return list(found.values())
