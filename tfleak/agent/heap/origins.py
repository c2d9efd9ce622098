"""Which line allocated an object: the ledger knows, or else tracemalloc does for a short while."""

from __future__ import annotations

import _tracemalloc
import ctypes
from bisect import bisect_right
from collections import deque
from typing import Any, Callable

from tfleak.agent.ledger.blocks import Blocks, split
from tfleak.agent.python import frames
from tfleak.agent.sampling.accounts import Accounts
from tfleak.recording.events import Line

_FRAMES_TRACED, _PATH_DEPTH = 12, 4
_FIRST_FIELD, _LAST_FIELD = 16, 64


class Origins:
    """Each answer is a holder, or 0, and the bytes that are recorded for it."""

    def __init__(self) -> None:
        self.lines: dict[int, int] = {}  # the id of each holder's Line
        self.files: dict[int, list[str]] = {}  # by that id
        self.new_lines: list[Line] = []

    def of_object(self, thing: Any) -> tuple[int, int]:
        return 0, 0

    def of_buffer(self, thing: Any, fixed_size: int) -> tuple[int, int]:
        """Of the storage that a list, a bytearray or the like points to."""
        return self.of_object(thing)

    def of_data(self, thing: Any, address: int | None) -> tuple[int, int]:
        """Of an array's or tensor's data."""
        return self.of_object(thing)

    def around(self, address: int) -> tuple[int, int] | None:
        """The address and block of the large tensor that this points into."""
        return None

    def take_tensor_of(self, size: int) -> tuple[int, int]:
        """Of a large tensor of this size, a different one each time."""
        return 0, 0


class LedgerOrigins(Origins):
    def __init__(self, blocks: Blocks, accounts: Accounts) -> None:
        super().__init__()
        self.lines = accounts.line_accounts()
        self.files = {line: accounts.files_of(account) for account, line in self.lines.items()}
        self._blocks = blocks
        self._large: list[tuple[int, int]] | None = None
        self._by_size: dict[int, deque[int]] = {}

    def of_object(self, thing: Any) -> tuple[int, int]:
        return split(self._blocks.of_object(id(thing)))

    def of_buffer(self, thing: Any, fixed_size: int) -> tuple[int, int]:
        fields = range(_FIRST_FIELD, min(fixed_size, _LAST_FIELD) - 7, 8)
        return split(max((self._blocks.at(pointer_in(thing, at)) for at in fields), default=0))

    def of_data(self, thing: Any, address: int | None) -> tuple[int, int]:
        return split(self._blocks.at(address))

    def around(self, address: int) -> tuple[int, int] | None:
        large = self._large_tensors()
        after = bisect_right(large, (address + 1, 0))
        start, block = large[after - 1] if after else (0, 0)
        return (start, block) if address < start + split(block)[1] else None

    def take_tensor_of(self, size: int) -> tuple[int, int]:
        self._large_tensors()
        alike = self._by_size.get(size)
        if not alike:
            return 0, 0
        alike.rotate()  # round again for the next tree
        return alike[0], size

    def _large_tensors(self) -> list[tuple[int, int]]:
        if self._large is None:
            self._large = self._blocks.large_tensors()
            # Shuffled, since neighbours in memory tend to come from one line.
            shuffled = sorted(self._large, key=lambda found: found[0] * 0x9E3779B1 % 65521)
            for holder, size in (split(block) for _, block in shuffled):
                if holder in self.lines:
                    self._by_size.setdefault(size, deque()).append(holder)
        return self._large


class TracedOrigins(Origins):
    """Left on, tracemalloc slows Python many times over. Close this as soon as possible."""

    def __init__(self, new_id: Callable[[], int]) -> None:
        super().__init__()
        self._new_id = new_id
        self._holders: dict[Any, int] = {}
        self._ours = not _tracemalloc.is_tracing()
        if self._ours:
            _tracemalloc.start(_FRAMES_TRACED)
        self._traced_before = _tracemalloc.get_traced_memory()[0]

    def gained(self) -> int:
        """Return the bytes that Python and NumPy have allocated meanwhile, and not freed."""
        return _tracemalloc.get_traced_memory()[0] - self._traced_before

    def close(self) -> None:
        if self._ours:
            _tracemalloc.stop()

    def of_object(self, thing: Any) -> tuple[int, int]:
        stack = _tracemalloc._get_object_traceback(thing)
        own = tuple(place for place in stack or () if frames.is_users(place[0]))[:_PATH_DEPTH]
        if own and own not in self._holders:
            line = Line(self._new_id(), [frames.describe(*place, "") for place in own])
            self._holders[own] = self.lines[line.id] = line.id
            self.files[line.id] = [frame.file for frame in line.frames]
            self.new_lines.append(line)
        return (self._holders[own], 1) if own else (0, 0)


def pointer_in(thing: Any, offset: int) -> int | None:
    return ctypes.c_void_p.from_address(id(thing) + offset).value
