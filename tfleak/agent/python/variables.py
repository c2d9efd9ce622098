"""Reads a frame's variables, and changes nothing.

Before Python 3.13, `f_locals` rewrites the dict that the job's own `locals()` returned, keeps every
value alive, and under a tracer is written back over the variables. So the frame itself is read:
https://github.com/python/cpython/blob/v3.10.0/Include/cpython/frameobject.h
https://github.com/python/cpython/blob/v3.12.0/Include/internal/pycore_frame.h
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
# From 3.11, the frame object points to a `_PyInterpreterFrame`, which ends with the variables.
_F_FRAME = object.__basicsize__ + _WORD  # the offset of that pointer
_WORDS_BEFORE_VARIABLES = 10 if sys.version_info >= (3, 14) else 9
_CO_OPTIMIZED = 1
_UNBOUND = object()


def is_function(frame: FrameType) -> bool:
    """Return whether a frame runs a function, and not the body of a module or a class."""
    return bool(frame.f_code.co_flags & _CO_OPTIMIZED)


def read(frame: FrameType, name: str, default: Any = None) -> Any:
    """Return a variable's value, or `default` if it has none. At module level it is a global."""
    if not is_function(frame):
        return frame.f_globals.get(name, default)
    if sys.version_info >= (3, 13):
        return frame.f_locals.get(name, default)
    slot = _slots(frame.f_code).get(name)
    if slot is None:
        return default
    value = _read_slot(frame, *slot)
    return default if value is _UNBOUND else value


def read_all(frame: FrameType) -> dict[str, Any]:
    """Return a function's bound variables. The caller must not keep them beyond the sample."""
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    found = {}
    for name, slot in _slots(frame.f_code).items():
        value = _read_slot(frame, *slot)
        if value is not _UNBOUND:
            found[name] = value
    return found


def offset_in_frame(code: CodeType, name: str) -> tuple[int, bool] | None:
    """Return a variable's byte offset in the frame that the ledger reads, and if it is a cell."""
    if name not in _slots(code):
        return None
    slot, is_cell = _slots(code)[name]
    if sys.version_info < (3, 11):
        return FrameType.__basicsize__ + (slot - 1) * _WORD, is_cell
    return (_WORDS_BEFORE_VARIABLES + slot) * _WORD, is_cell


def _slots(code: CodeType) -> dict[str, tuple[int, bool]]:
    return _assign_slots(code.co_varnames, code.co_cellvars, code.co_freevars)


@functools.lru_cache(maxsize=512)
def _assign_slots(
    plain: tuple[str, ...], cells: tuple[str, ...], free: tuple[str, ...]
) -> dict[str, tuple[int, bool]]:
    """Map each variable to its index in the frame's `localsplus`, and whether that has a cell."""
    names = list(plain)
    for name in cells:
        # From 3.11, an argument that an inner function uses has one slot and not two.
        if sys.version_info < (3, 11) or name not in plain:
            names.append(name)
    names += free
    return {name: (slot, name in cells or name in free) for slot, name in enumerate(names)}


def _read_slot(frame: FrameType, slot: int, is_cell: bool) -> Any:
    """Return the value in a slot, or _UNBOUND.

    One ctypes call follows the pointers and takes a reference, so no thread can run in between.
    """
    try:
        if sys.version_info >= (3, 11):
            value = _Slots.from_address(id(frame) + _F_FRAME)[_WORDS_BEFORE_VARIABLES + slot]
        else:
            first = id(frame) + FrameType.__basicsize__ - _WORD
            value = ctypes.py_object.from_address(first + slot * _WORD).value
        return value.cell_contents if is_cell and type(value) is _CELL else value
    except ValueError:
        return _UNBOUND
