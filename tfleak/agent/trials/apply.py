"""Applies the changes that `--try` asked for, and records whether each took effect."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import sys
from types import FrameType, ModuleType
from typing import Any, Callable

from tfleak.agent.journal import Journal
from tfleak.agent.python import calls, frames
from tfleak.agent.settings import Settings
from tfleak.agent.tensorflow.hooks import find
from tfleak.agent.trials import changes
from tfleak.agent.trials.changes import CallPosition, Change
from tfleak.recording.events import Tried, UserText
from tfleak.recording.writer import now

_LONGEST_ERROR = 200  # characters


class Trials:
    """Applies the changes of one run, by wrapping methods or by making calls between steps."""

    def __init__(self, journal: Journal, settings: Settings) -> None:
        self._journal = journal
        self._changes = [changes.parse(text) for text in settings.changes]
        self._positions: dict[Change, CallPosition] = {}
        for change, fields in zip(self._changes, settings.call_positions):
            if fields:
                self._positions[change] = CallPosition(*fields)
        self._cleanups = [change for change in self._changes if change.name in changes.CALLS]
        self._applied: set[Change] = set()
        self._model_classes: list[type] = []
        self._next_cleanup = 0.0

    def attach_to_tensorflow(self) -> None:
        """Wrap each dataset method or reader class that a change names."""
        for change in self._changes:
            if change.name not in (*changes.SIZE_ARGUMENTS, *changes.CAN_BE_BYPASSED):
                continue
            if change.name.endswith("Dataset"):
                self._wrap(find("data.ops.readers", change.name + "V2"), "__init__", change)
            else:
                self._wrap(find("data.ops.dataset_ops", "DatasetV2"), change.name, change)

    def watch_keras(self, module: ModuleType) -> None:
        """Wrap each method of a Keras module's `Model` that a change names."""
        model_class = vars(module).get("Model")
        if isinstance(model_class, type) and model_class not in self._model_classes:
            self._model_classes.append(model_class)
            for change in self._changes:
                if change.name in changes.KERAS_CALLS:
                    self._wrap(model_class, change.name, change)

    def repetition(self, is_due: bool, on_jobs_thread: bool) -> None:
        """Make the repeated calls, such as `gc.collect()`.

        They are slow, so when no sample is due they get at most half of the job's time.
        """
        if not is_due and now() < self._next_cleanup:
            return
        began = now()
        for change in list(self._cleanups):
            try:
                if _clean_up(change.name, on_jobs_thread):
                    self._record_applied(change)
            except Exception as error:
                self._cleanups.remove(change)
                detail = UserText(f"{type(error).__name__}: {error}"[:_LONGEST_ERROR])
                self._journal.write(Tried(UserText(str(change)), detail))
        self._next_cleanup = now() + (now() - began)

    def _wrap(self, owner: type, attribute: str, change: Change) -> None:
        """Replace a method with one that applies the change when the chosen line calls it."""
        method = getattr(owner, attribute)
        # The job's copy of `inspect` made the method's `__signature__`, so it must read it too.
        inspect = sys.modules["inspect"]
        signature = inspect.signature(method)

        @functools.wraps(method)
        def changed(*args: Any, **kwargs: Any) -> Any:
            if not self._is_chosen_call(change):
                return method(*args, **kwargs)
            self._record_applied(change)
            if change.value is None:  # the stage is bypassed
                return args[0]
            bound = signature.bind(*args, **kwargs)
            _set_size(bound.arguments, change.name, change.value)
            return method(*bound.args, **bound.kwargs)

        replacement: Callable[..., Any] = changed
        if change.name not in changes.KERAS_CALLS:
            changed.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph skips it
        if isinstance(inspect.getattr_static(owner, attribute), staticmethod):
            replacement = staticmethod(changed)
        setattr(owner, attribute, replacement)

    def _is_chosen_call(self, change: Change) -> bool:
        """Return whether the running call comes from the file and line that a change names."""
        callers = calls.CallPath(sys._getframe(), change.name).callers()
        if not callers:
            return False
        file, line, _ = frames.origin(callers[0])
        if not change.is_in(frames.absolute(file), frames.absolute(os.curdir)):
            return False
        position = self._positions.get(change)
        if position is None:  # the file was not found, or the line calls a library that does it
            return line == change.line
        return _is_at(callers[0], change.name, position)

    def _record_applied(self, change: Change) -> None:
        if change not in self._applied:
            self._applied.add(change)
            self._journal.write(Tried(UserText(str(change))))


def _is_at(frame: FrameType, name: str, position: CallPosition) -> bool:
    """Return whether a frame is making one of the calls that a position has chosen."""
    _, line, function = frames.origin(frame)
    lines = range(position.first_line, position.last_line + 1)
    if line not in lines or position.in_lambda not in (None, function == "<lambda>"):
        return False
    lookups = sum(lookup in lines for lookup in calls.lookup_lines(frame, name))
    # The statement's nth call of this name is running once the name has been looked up n times.
    # No lookups are reported for the first call of a chain.
    call_number = max(lookups, 1)
    if call_number > len(position.is_chosen):  # as when a lookup is not followed by a call
        return position.is_chosen[-1]
    return position.is_chosen[call_number - 1]


def _set_size(arguments: dict[str, Any], method: str, size: int) -> None:
    """Change a call's bound arguments so that its buffer, batch or source has this size."""
    parameter = "batch_size" if method in changes.KERAS_CALLS else changes.SIZE_ARGUMENTS[method]
    if parameter == "tensors":
        arguments[parameter] = _first_rows(arguments[parameter], size)
        return
    arguments[parameter] = size
    if parameter == "cycle_length" and arguments.get("num_parallel_calls") is not None:
        arguments["num_parallel_calls"] = size  # TensorFlow refuses more than `cycle_length`


def _first_rows(data: Any, count: int) -> Any:
    if isinstance(data, dict):
        return {key: _first_rows(part, count) for key, part in data.items()}
    if isinstance(data, tuple):
        parts = [_first_rows(part, count) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else tuple(parts)
    return None if data is None else data[:count]


def _clean_up(name: str, on_jobs_thread: bool) -> bool:
    """Make one of the repeated calls, and return whether it could be made now."""
    if name == "gc":
        gc.collect()
    elif name == "malloc-trim":
        ctypes.CDLL(None).malloc_trim(0)
    elif on_jobs_thread and "tensorflow" in sys.modules:  # Keras's state is per thread
        sys.modules["tensorflow"].keras.backend.clear_session()
    else:
        return False
    return True
