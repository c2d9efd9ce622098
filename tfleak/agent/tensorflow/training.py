"""Watches the signs of training: updates of variables, and gradient tapes that stay open.

https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/backprop.py
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, Callable, Tuple

from tfleak.agent.python import frames
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Event, OpenTape, Sample

_MAX_TAPES = 64
# An ordinary tape is open for a part of one step, which can span a sample or two.
_SAMPLES_UNTIL_REPORTED = 4

Place = Tuple[str, int, str]  # a file, line and function


class UpdateCounter:
    """Counts the moments at which the job changes a variable, which tell training from loading."""

    def __init__(self) -> None:
        self.count = 0
        self._is_eager: Callable[[], bool] | None = None
        self._latest_function: weakref.ref[Any] | None = None
        self._updating_functions: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self) -> None:
        """Count an assignment or a gradient tape.

        If it is being traced, every later call of the traced `tf.function` counts too.
        """
        self.count += 1
        if self._latest_function is None:
            return
        if self._is_eager is None:
            self._is_eager = hooks.find("eager.context", "executing_eagerly")
        function = self._latest_function()
        if function is not None and not self._is_eager():
            self._updating_functions.add(function)

    def add_eager(self, _: object = None) -> None:
        """Like `add`, for an update that is known not to have been traced."""
        self.count += 1

    def function_called(self, function: Any) -> None:
        """Note that eager code has called a `tf.function`."""
        self._latest_function = weakref.ref(function)
        if function in self._updating_functions:
            self.count += 1


@dataclass
class _Tape:
    """One gradient tape. Its times are numbers of samples."""

    place: Place  # where it was opened
    opened_at: int
    paused_at: int | None = None
    longest_pause: int | None = None  # set once it has been resumed


class TapeWatcher:
    """Reports the oldest tape that has been recording for several samples.

    A tape that is paused and resumed, or entered again, keeps all that it has recorded.
    """

    def __init__(self) -> None:
        self._tapes: dict[int, _Tape] = {}  # by the GradientTape's id, oldest first
        self._samples = 0
        self._reported: _Tape | None = None

    def opening(self, tape_id: int, is_new: bool, place: Place | None) -> None:
        """Note that a GradientTape begins or resumes recording. A new one may reuse an id."""
        tape = self._tapes.get(tape_id)
        if tape and not is_new:
            self._resume(tape)
            return
        self._tapes.pop(tape_id, None)
        if len(self._tapes) >= _MAX_TAPES:
            self._drop_finished_tapes()
        if place and len(self._tapes) < _MAX_TAPES:
            self._tapes[tape_id] = _Tape(place, self._samples)

    def closing(self, tape_id: int) -> None:
        tape = self._tapes.get(tape_id)
        if tape:
            tape.paused_at = self._samples

    def events(self, _: Sample) -> list[Event]:
        self._samples += 1
        oldest = next(filter(self._is_in_use, list(self._tapes.values())), None)
        if oldest and self._samples - oldest.opened_at < _SAMPLES_UNTIL_REPORTED:
            oldest = None
        if oldest is self._reported:
            return []
        self._reported = oldest
        if oldest is None:
            return [OpenTape(None)]
        return [OpenTape(frames.describe(*oldest.place))]

    def _resume(self, tape: _Tape) -> None:
        pause = self._samples - tape.paused_at if tape.paused_at else 0
        tape.longest_pause = max(tape.longest_pause or 0, pause)
        tape.paused_at = None

    def _drop_finished_tapes(self) -> None:
        tapes = list(self._tapes.items())  # a copy, since another thread may add one
        self._tapes = {key: tape for key, tape in tapes if self._is_in_use(tape)}

    def _is_in_use(self, tape: _Tape) -> bool:
        """Return whether a tape is recording, or is likely to be resumed, as it was before."""
        if tape.paused_at is None:
            return True
        if tape.longest_pause is None:
            return False
        # Pauses vary, and can straddle samples, so twice the longest and a little more is allowed.
        return self._samples - tape.paused_at <= 2 * tape.longest_pause + 2
