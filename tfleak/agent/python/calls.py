"""Works out from the stack which call into TensorFlow is running, and who made it."""

from __future__ import annotations

import os
import re
from types import FrameType
from typing import Hashable, NamedTuple

from tfleak.agent.python import bytecode, frames, library_paths, variables
from tfleak.recording.events import Call, UserText
from tfleak.recording.events.common import Lookups

_MAX_FRAMES = 8
_LONGEST_STATEMENT = 20_000  # bytes of bytecode
_DATA_FOLDER = os.path.join("python", "data", "")
_DISTRIBUTE_FOLDER = os.path.join("python", "distribute", "")
_DECORATORS = re.compile(
    r"error_handler|.*wrap.*|new_func|.*decorat.*|.*creator|inner.*|__call__|<.*"
)
# A dataset that one of these builds is TensorFlow's doing.
_CONSUMING = re.compile(r"_.*|.*iterator|make_initializer|reduce|save|get_single_element")


class _OwnedFrame(NamedTuple):
    frame: FrameType
    owner: str  # as `frames.owner` gives it


class CallPath:
    """The stack outward from a frame inside TensorFlow. Do not keep one: it refers to frames."""

    def __init__(self, start: FrameType | None, default_name: str) -> None:
        self._start = start
        self._inside: list[FrameType] = []  # TensorFlow's frames, up to the call into it
        self._outside: list[_OwnedFrame] = []  # the user's and other libraries' frames after that
        has_left_tensorflow = False
        for frame in frames.outward(start):
            owner = frames.original_owner(frame)
            if owner == frames.TENSORFLOW:
                if not has_left_tensorflow:
                    self._inside.append(frame)
            elif owner != frames.PYTHON:
                has_left_tensorflow = True
                if owner != frames.GENERATED:
                    self._outside.append(_OwnedFrame(frame, owner))

        is_distributing = any(
            _DISTRIBUTE_FOLDER in frame.f_code.co_filename for frame in self._inside
        )
        folder = _DISTRIBUTE_FOLDER if is_distributing else _DATA_FOLDER
        entries = [frame for frame in self._inside if folder in frame.f_code.co_filename]
        self._entry = entries[-1] if entries else None  # the public function that was called
        self._written_name = _called_name(self._entry) if self._entry else default_name
        self.by_tensorflow = is_distributing or bool(_CONSUMING.fullmatch(self._written_name))

    def stage_key(self) -> Hashable:
        """Return a key that is equal whenever the same path reaches the same call."""
        places = ((frames.origin(frame), frame.f_lasti) for frame, _ in self._outside)
        return (self._written_name, *places)

    def inner_key(self) -> Hashable:
        """Return a key that tells apart the datasets which one call builds."""
        inside = (frame for frame in self._inside if _DATA_FOLDER in frame.f_code.co_filename)
        return tuple((frame.f_code.co_name, frame.f_lineno, frame.f_lasti) for frame in inside)

    def describe(self) -> Call:
        """Return the Call record: what was called, through which library, and from where."""
        call = Call([], UserText(self._stage_name()))
        library = self._library_entry()
        if library:
            call.library = UserText(library.owner)
            call.library_call = UserText(_called_name(library.frame))
            below = library_paths.frames_below_user(self._start)
            call.library_path = library_paths.describe(below) or None
        callers = self.callers()
        for frame in callers[:_MAX_FRAMES]:
            call.frames.append(frames.describe(*frames.origin(frame)))
        if callers:
            name = self.name_in_source()
            call.lookups = Lookups(UserText(name), lookup_lines(callers[0], name))
        return call

    def name_in_source(self) -> str:
        """Return the name of what the user called, in TensorFlow or in a library."""
        library = self._library_entry()
        return _called_name(library.frame) if library else self._written_name

    def argument_equal_to(self, size: int) -> str | None:
        """Return the parameter of the user's call that has this value, if exactly one does."""
        library = self._library_entry()
        entry = library.frame if library else self._entry
        if entry is None:
            return None
        code = entry.f_code
        equal = []
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            value = variables.read(entry, name)
            if type(value) is int and value == size:
                equal.append(name)
        return equal[0] if len(equal) == 1 else None

    def callers(self) -> list[FrameType]:
        """Return the user's frames, innermost first. If there is none, return a library's."""
        own = [frame for frame, owner in self._outside if owner == frames.USER]
        return own or [frame for frame, _ in self._outside[:1]]

    def _library_entry(self) -> _OwnedFrame | None:
        """Return the function that the user called in a library, if a library made this call."""
        owners = [owner for _, owner in self._outside]
        if frames.USER not in owners or owners[0] == frames.USER:
            return None
        in_library = self._outside[: owners.index(frames.USER)]
        for candidate in reversed(in_library):
            _, _, function = frames.origin(candidate.frame)
            if not _DECORATORS.fullmatch(function):
                return candidate
        return in_library[-1]

    def _stage_name(self) -> str:
        """Return the called name, or for `apply(f(...))`, the name of `f`."""
        if self._written_name == "apply" and self._entry:
            applied = variables.read(self._entry, "transformation_func")
            maker, is_closure, _ = getattr(applied, "__qualname__", "").partition(".<locals>")
            if is_closure:
                return str(maker)
        return self._written_name


def lookup_lines(frame: FrameType, name: str) -> list[int]:
    """Return the line of each lookup of this attribute that comes shortly before a frame's call.

    They tell which call is running in a chain such as `data.map(f).map(g)`.
    """
    code = frame.f_code
    start = max(frame.f_lasti - _LONGEST_STATEMENT, 0)
    offsets = []
    for instruction in bytecode.find(code, ("LOAD_ATTR", "LOAD_METHOD"), start, frame.f_lasti + 1):
        if bytecode.name_of(code, instruction) == name:
            offsets.append(instruction.offset)
    if len(offsets) < 2:
        return []  # the call is the first of its chain
    table = bytecode.LineTable(code)
    lines = [table.line_at(offset) for offset in offsets]
    if frames.owner(frame) == frames.GENERATED:  # AutoGraph writes each statement on one line
        _, original_line, _ = frames.origin(frame)
        return [original_line for line in lines if line == frame.f_lineno]
    return lines


def entry_name(called: list[FrameType]) -> str:
    """Return what the user called, given a library's frames under theirs, innermost first."""
    if not called:
        return ""
    named = [frame for frame in called if not _DECORATORS.fullmatch(frame.f_code.co_name)]
    return _called_name((named or called)[-1])


def plain_name(name: str) -> str:
    """Return a name as the user wrote it, without TensorFlow's version or AutoGraph's prefix."""
    if name == "eager_py_func":
        return "py_function"
    return re.sub(r"^tf__|_?[vV][12]$", "", name)


def _called_name(frame: FrameType) -> str:
    _, _, name = frames.origin(frame)
    if name == "__init__":
        name = type(variables.read(frame, "self")).__name__
    return plain_name(name)
