"""The offsets at which each version of CPython keeps what the ledger reads, on 64-bit machines.

The ledger is built without Python's headers, so it is given these when it is loaded. The frame is
`PyFrameObject` up to 3.10, and `_PyInterpreterFrame` from 3.11:
https://github.com/python/cpython/blob/v3.10.0/Include/cpython/frameobject.h
https://github.com/python/cpython/blob/v3.11.0/Include/internal/pycore_frame.h
https://github.com/python/cpython/blob/v3.14.0/Include/internal/pycore_interpframe_structs.h
The thread state is in pystate.h, and the generator in genobject.h:
https://github.com/python/cpython/blob/v3.12.0/Include/cpython/pystate.h
https://github.com/python/cpython/blob/v3.12.0/Include/cpython/genobject.h
"""

from __future__ import annotations

import ctypes
import sys
from types import CodeType
from typing import Any

# thread_frame, cframe_frame, frame_back, frame_code, frame_position, position_unit
_FRAMES = {
    (3, 7): (24, -1, 24, 32, 104, 1),
    (3, 8): (24, -1, 24, 32, 104, 1),
    (3, 9): (24, -1, 24, 32, 104, 1),
    (3, 10): (24, -1, 24, 32, 96, 2),
    (3, 11): (56, 8, 48, 32, 56, 0),
    (3, 12): (56, 0, 8, 0, 56, 0),
    (3, 13): (72, -1, 8, 0, 56, 0),
    (3, 14): (72, -1, 8, 0, 56, 0),
}
# code_flags, frame_generator, frame_owner, generator_frame
_HANDLERS = {
    (3, 7): (32, 96, -1, 16),
    (3, 8): (36, 96, -1, 16),
    (3, 9): (36, 96, -1, 16),
    (3, 10): (36, 88, -1, 16),
    (3, 11): (48, -1, 69, 80),
    (3, 12): (48, -1, 70, 72),
    (3, 13): (48, -1, 70, 72),
    (3, 14): (48, -1, 74, 72),
}


def int64_fields(names: str) -> tuple[tuple[str, Any], ...]:
    """Return the ctypes fields for a run of `int64_t` members, given their names with spaces."""
    return tuple((name, ctypes.c_int64) for name in names.split())


class Layout(ctypes.Structure):
    """Mirrors `struct python_layout` in python_frames.h, which explains the fields."""

    _fields_ = int64_fields(
        "thread_frame cframe_frame frame_back frame_code frame_position position_unit"
        " code_instructions code_filename ascii_text unicode_text"
    )


class HandlerLayout(ctypes.Structure):
    """Mirrors `struct handler_layout` in handlers.h."""

    _fields_ = int64_fields(
        "code_flags frame_generator frame_owner generator_frame collector_header"
    )


def frame_layout() -> Layout | None:
    """Return this Python's layout, or None for an unknown, debug or free-threaded build."""
    offsets = _FRAMES.get(sys.version_info[:2])
    if offsets is None or sys.implementation.name != "cpython" or sys.abiflags not in ("", "m"):
        return None
    code = frame_layout.__code__
    words = (ctypes.c_size_t * (CodeType.__basicsize__ // 8)).from_address(id(code))
    filename = 8 * list(words).index(id(code.co_filename))
    return Layout(*offsets, CodeType.__basicsize__, filename, _text_offset("a"), _text_offset("é"))


def _text_offset(letter: str) -> int:
    """Return where the characters begin in a string that is made of this letter."""
    # The string is built now. A constant may have a cached encoding, which its size would include.
    length = 6
    return (letter * length).__sizeof__() - length - 1


def handler_layout() -> HandlerLayout:
    """Return this Python's layout of generators. Call it only if `frame_layout` has found one."""
    collector_header = sys.getsizeof(()) - ().__sizeof__()
    return HandlerLayout(*_HANDLERS[sys.version_info[:2]], collector_header)
