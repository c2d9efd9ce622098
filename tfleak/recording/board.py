"""A few bytes of shared memory beside an agent's stream, with its latest progress.

The supervisor reads them while the job runs, and they outlive a SIGKILL.
"""

from __future__ import annotations

import mmap
import struct
from typing import NamedTuple

SUFFIX = ".board"

_LAYOUT = struct.Struct("<qqq104s")
_NUMBER = struct.Struct("<q")
_LARGEST = struct.Struct("<q104s")
_STEPS_AT, _LIMIT_AT, _LARGEST_AT = 0, 8, 16


class Progress(NamedTuple):
    steps: int
    at_step_limit: bool
    largest_bytes: int
    largest_holder: str  # the user's text


class Board:
    def __init__(self, path: str) -> None:
        with open(path, "x+b") as file:
            file.write(bytes(_LAYOUT.size))  # a sparse page would fault on a full disk
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _LAYOUT.size)

    def set_steps(self, steps: int) -> None:
        _NUMBER.pack_into(self._memory, _STEPS_AT, steps)

    def set_at_step_limit(self) -> None:
        _NUMBER.pack_into(self._memory, _LIMIT_AT, 1)

    def set_largest(self, size: int, holder: str) -> None:
        _LARGEST.pack_into(self._memory, _LARGEST_AT, size, holder.encode("utf-8", "replace"))


def read(path: str) -> Progress | None:
    try:
        with open(path, "rb") as file:
            steps, at_limit, size, holder = _LAYOUT.unpack(file.read(_LAYOUT.size))
    except (OSError, struct.error):
        return None
    return Progress(steps, bool(at_limit), size, holder.rstrip(b"\0").decode("utf-8", "ignore"))
