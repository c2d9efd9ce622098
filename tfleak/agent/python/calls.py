"""Works out, from the stack, which call into TensorFlow is running and who made it."""

from __future__ import annotations

import os
import re
from types import FrameType
from typing import Hashable

from tfleak.agent.python import frames, source, variables
from tfleak.recording.events import Call, UserText

_MAX_FRAMES = 8
_DATA = os.path.join("python", "data", "")
_DISTRIBUTE = os.path.join("python", "distribute", "")
_DECORATORS = re.compile(
    r"error_handler|.*wrap.*|new_func|.*decorat.*|.*creator|inner.*|__call__|<.*"
)
# A dataset that one of these builds is TensorFlow's doing.
_CONSUMING = re.compile(r"_.*|.*iterator|make_initializer|reduce|save|get_single_element")


class CallPath:
    """The stack outward from a frame inside TensorFlow. Do not keep one: it refers to frames."""

    def __init__(self, start: FrameType | None, default_name: str) -> None:
        stack = [(frame, frames.true_owner(frame)) for frame in frames.outward(start)]
        stack = [(frame, owner) for frame, owner in stack if owner != frames.PYTHON]
        depth = next((i for i, (_, owner) in enumerate(stack) if owner != frames.TENSORFLOW), None)
        self._inside = [frame for frame, _ in stack[:depth]]
        self._outside = [
            (frame, owner)
            for frame, owner in stack[len(self._inside) :]
            if owner not in (frames.TENSORFLOW, frames.GENERATED)
        ]
        files = [frame.f_code.co_filename for frame in self._inside]
        distributing = any(_DISTRIBUTE in file for file in files)
        folder = _DISTRIBUTE if distributing else _DATA
        entries = [frame for frame, file in zip(self._inside, files) if folder in file]
        self._entry = entries[-1] if entries else None
        self._written_name = _called_name(self._entry) if self._entry else default_name
        self.by_tensorflow = distributing or bool(_CONSUMING.fullmatch(self._written_name))

    def stage_key(self) -> Hashable:
        """Equal for every dataset that one call builds, each time that the same path reaches it."""
        places = ((frames.origin(frame), frame.f_lasti) for frame, _ in self._outside)
        return (self._written_name, *places)

    def inner_key(self) -> Hashable:
        """Tells apart the datasets of one call."""
        inside = (frame for frame in self._inside if _DATA in frame.f_code.co_filename)
        return tuple((frame.f_code.co_name, frame.f_lineno, frame.f_lasti) for frame in inside)

    def describe(self) -> Call:
        call = Call([], UserText(self._stage_name()))
        written = self._written_name
        library = self._library_entry()
        if library:
            written = _called_name(library[0])
            call.library, call.library_call = UserText(library[1]), UserText(written)
        for frame in self._own_frames()[:_MAX_FRAMES]:
            filename, line, function = frames.origin(frame)
            if not call.frames:
                line = source.line_of_call(frame, written)
            call.frames.append(frames.describe(filename, line, function))
        return call

    def argument_equal_to(self, size: int) -> str | None:
        """The parameter of the user's call that has this value, if exactly one does."""
        library = self._library_entry()
        entry = library[0] if library else self._entry
        if entry is None:
            return None
        code = entry.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        values = ((name, variables.read(entry, name)) for name in parameters)
        equal = [name for name, value in values if type(value) is int and value == size]
        return equal[0] if len(equal) == 1 else None

    def _own_frames(self) -> list[FrameType]:
        own = [frame for frame, owner in self._outside if owner == frames.USER]
        return own or [frame for frame, _ in self._outside[:1]]

    def _library_entry(self) -> tuple[FrameType, str] | None:
        """The function that the user called in a library, when a library made this call."""
        between: list[tuple[FrameType, str]] = []
        for frame, owner in self._outside:
            if owner == frames.USER:
                named = [e for e in between if not _DECORATORS.fullmatch(frames.origin(e[0])[2])]
                return (named or between)[-1] if between else None
            between.append((frame, owner))
        return None

    def _stage_name(self) -> str:
        if self._written_name == "apply" and self._entry:
            applied = variables.read(self._entry, "transformation_func")
            maker, is_closure, _ = getattr(applied, "__qualname__", "").partition(".<locals>")
            if is_closure:
                return str(maker)
        return self._written_name


def entry_name(called: list[FrameType]) -> str:
    """What the user called, from the library's frames under theirs, innermost first."""
    named = [frame for frame in called if not _DECORATORS.fullmatch(frame.f_code.co_name)]
    return _called_name((named or called)[-1]) if called else ""


def plain_name(name: str) -> str:
    """As the user wrote it, without TensorFlow's version or AutoGraph's prefix."""
    return "py_function" if name == "eager_py_func" else re.sub(r"^tf__|_?[vV][12]$", "", name)


def _called_name(frame: FrameType) -> str:
    name = frames.origin(frame)[2]
    if name == "__init__":
        name = type(variables.read(frame, "self")).__name__
    return plain_name(name)
