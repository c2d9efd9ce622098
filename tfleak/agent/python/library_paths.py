"""Records the frames of libraries below the user's line, with the settings that they have read.

The frames of TensorFlow, Keras and NumPy are left out. `resolve` works out which recorded values
belong to a line's condition, and which to its arguments.
"""

from __future__ import annotations

import itertools
from collections import Counter
from types import CodeType, FrameType
from typing import Any, Hashable, Sequence

from tfleak.agent.python import bytecode, frames, value_table
from tfleak.recording.events import LibraryFrame, UserText
from tfleak.recording.events.common import UNRECORDED_STRING

# Of a longer path, the frames in between are dropped.
_INNERMOST_FRAMES, _OUTERMOST_FRAMES = 10, 2
_BYTECODE_READ = 3000  # bytes before the running instruction, which is about a hundred lines
_MAX_VALUES = 48  # of one frame
_LONGEST_STRING = 40
_MAX_PATHS_COUNTED = 64  # for one subject
# A line that calls one of these says what it does, so their own lines would add nothing.
_NOT_SHOWN = (frames.PYTHON, frames.GENERATED, frames.TENSORFLOW, frames.KERAS, "numpy")


def frames_below_user(start: FrameType | None) -> list[FrameType]:
    """Return the libraries' frames from `start` out to the user's nearest line, innermost first.

    Return none if there is no such line. Do not keep the result.
    """
    below: list[FrameType] = []
    for frame in frames.outward(start):
        owner = frames.original_owner(frame)
        if owner == frames.USER:
            return below
        if owner not in _NOT_SHOWN:
            below.append(frame)
    return []


def key_of(below: Sequence[FrameType]) -> Hashable:
    """Return a key that is equal for the same lines of the same libraries."""
    return tuple(map(frames.origin, below))


def describe(below: Sequence[FrameType]) -> list[LibraryFrame]:
    """Return the records of the frames that `frames_below_user` has found."""
    path = []
    for parts in _by_function(below):
        values: dict[str, UserText] = {}
        for part in reversed(parts):
            values.update(_values_read_by(part))
        package = UserText(frames.original_owner(parts[0]))
        line = frames.describe(*frames.origin(parts[0]))
        path.append(LibraryFrame(package, line, recorded_values=values))
    return path


def is_shown(filename: str) -> bool:
    """Return whether a file that is not the user's belongs on a path."""
    return frames.owner_of_file(filename) not in _NOT_SHOWN


def describe_place(filename: str, line: int) -> LibraryFrame:
    """Return the record of a line whose frame has gone, so that it has no values."""
    package = UserText(frames.owner_of_file(filename))
    return LibraryFrame(package, frames.describe(filename, line, ""), recorded_values={})


def _by_function(below: Sequence[FrameType]) -> list[list[FrameType]]:
    """Group the frames by call. AutoGraph turns each branch and loop into a frame of its own."""
    calls: list[list[FrameType]] = []
    previous = None
    for frame in below:
        file, _, function = frames.origin(frame)
        is_generated = frames.owner(frame) == frames.GENERATED
        if is_generated and (file, function) == previous:
            calls[-1].append(frame)
        else:
            calls.append([frame])
        previous = (file, function)
    del calls[_INNERMOST_FRAMES:-_OUTERMOST_FRAMES]
    return calls


class CommonestPaths:
    """Counts the paths that lead to each subject, so that only the commonest is described."""

    def __init__(self) -> None:
        self._counts: dict[int, Counter[Hashable]] = {}
        self._leaders: dict[int, Hashable] = {}

    def takes_lead(self, subject: int, path: Hashable) -> bool:
        """Count a path, and return whether it has just become the subject's commonest.

        It must have twice the count of the last one, so that two do not take turns.
        """
        counts = self._counts.get(subject) or self._counts.setdefault(subject, Counter())
        if path not in counts and len(counts) >= _MAX_PATHS_COUNTED:
            return False
        counts[path] += 1
        if subject in self._leaders and counts[path] < 2 * counts[self._leaders[subject]]:
            return False
        self._leaders[subject] = path
        return True


def _values_read_by(frame: FrameType) -> dict[str, UserText]:
    """Return the plain values of a frame's parameters, and of what its code has looked up so far.

    Both `params.cache` and `params["cache"]` have the key "params.cache".
    """
    code = frame.f_code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    nearest_first = reversed(_lookups_before(code, frame.f_lasti))
    values: dict[str, UserText] = {}
    for variable, *names in itertools.chain(([name] for name in parameters), nearest_first):
        key, found = variable, value_table.frame_variable(frame, variable)
        for name in names:
            member = value_table.setting(found, name)
            if member is not value_table.MISSING:  # it is for a method, as in `params.get("cache")`
                key, found = f"{key}.{name}", member
        text = _plain_text(found, code)
        if text is not None:
            values[key] = UserText(text)
            if len(values) == _MAX_VALUES:
                break
    return values


def _lookups_before(code: CodeType, offset: int) -> list[list[str]]:
    """Return each variable loaded before an offset, with the attributes and keys after it."""
    lookups: list[list[str]] = []
    for instruction in bytecode.between(code, max(offset - _BYTECODE_READ, 0), offset):
        if instruction.opname.startswith(bytecode.VARIABLE_LOADS):
            lookups += [[name] for name in bytecode.names_of(code, instruction)]
        elif lookups and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            lookups[-1].append(bytecode.name_of(code, instruction))
        elif lookups and instruction.opname == "LOAD_CONST":
            constant = code.co_consts[instruction.argument]
            if type(constant) is str:
                lookups[-1].append(constant)
    return lookups


def _plain_text(found: Any, code: CodeType) -> str | None:
    """Return None, a bool, a number or a string as source text. Return None for anything else.

    A string may be a secret or data, so its text is given only if the code itself has it.
    """
    if found is None or type(found) is bool or type(found) is float:
        return repr(found)
    if type(found) is int:
        return repr(found) if found.bit_length() <= 64 else None
    if type(found) is not str:
        return None
    is_in_code = found in [constant for constant in code.co_consts if type(constant) is str]
    if not found or (is_in_code and len(found) <= _LONGEST_STRING and found.isprintable()):
        return f'"{found}"'
    return UNRECORDED_STRING
