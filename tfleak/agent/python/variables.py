"""Reads a frame's variables, and changes nothing.

Before Python 3.13, `f_locals` rewrites the dict that the job's own `locals()` returned, keeps every
value alive, and under a tracer is written back over the variables. So the frame itself is read.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from types import CodeType, FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_Slots = ctypes.POINTER(ctypes.py_object)
_CELL = type((lambda value: lambda: value)(0).__closure__[0])  # type: ignore[index]
# In 3.11 and 3.12, the frame object points to a record of nine words and then the variables.
_RECORD_AT, _WORDS_BEFORE = object.__basicsize__ + _WORD, 9
_UNBOUND = object()


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & 1)


def read(frame: FrameType, name: str, default: Any = None) -> Any:
    """Return a variable's value, or `default` if it has none. At module level it is a global."""
    if not is_function(frame):
        return frame.f_globals.get(name, default)
    if sys.version_info >= (3, 13):
        return frame.f_locals.get(name, default)
    place = _places(frame.f_code).get(name)
    value = _UNBOUND if place is None else _value(frame, *place)
    return default if value is _UNBOUND else value


def read_all(frame: FrameType) -> dict[str, Any]:
    """Those of a function. Do not keep them."""
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    found = ((name, _value(frame, *place)) for name, place in _places(frame.f_code).items())
    return {name: value for name, value in found if value is not _UNBOUND}


def offset_in_frame(code: CodeType, name: str) -> tuple[int, bool] | None:
    """In bytes, from the start of what the ledger takes for a frame, and whether it has a cell."""
    if name not in _places(code):
        return None
    slot, is_cell = _places(code)[name]
    if sys.version_info < (3, 11):
        return FrameType.__basicsize__ + (slot - 1) * _WORD, is_cell
    return (_WORDS_BEFORE + (sys.version_info >= (3, 14)) + slot) * _WORD, is_cell


def _places(code: CodeType) -> dict[str, tuple[int, bool]]:
    return _slots_of(code.co_varnames, code.co_cellvars, code.co_freevars)


@functools.lru_cache(maxsize=512)
def _slots_of(
    plain: tuple[str, ...], cells: tuple[str, ...], free: tuple[str, ...]
) -> dict[str, tuple[int, bool]]:
    """Each variable's slot, and whether that has a cell."""
    shares_a_slot = sys.version_info >= (3, 11)  # an argument that an inner function uses
    names = (*plain, *(name for name in cells if not (shares_a_slot and name in plain)), *free)
    return {name: (at, name in cells or name in free) for at, name in enumerate(names)}


def _value(frame: FrameType, slot: int, is_cell: bool) -> Any:
    """One call follows the pointers and takes a reference, so no thread can come in between."""
    try:
        if sys.version_info >= (3, 11):
            value = _Slots.from_address(id(frame) + _RECORD_AT)[_WORDS_BEFORE + slot]
        else:
            first = id(frame) + FrameType.__basicsize__ - _WORD
            value = ctypes.py_object.from_address(first + slot * _WORD).value
        return value.cell_contents if is_cell and type(value) is _CELL else value
    except ValueError:
        return _UNBOUND
