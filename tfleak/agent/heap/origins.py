"""Finds the line that allocated an object, from the ledger or else from tracemalloc."""

from __future__ import annotations

import _tracemalloc
import ctypes
from bisect import bisect_right
from collections import deque
from typing import Any, Callable, Tuple

from tfleak.agent.ledger.blocks import Blocks, split
from tfleak.agent.python import frames
from tfleak.agent.sampling.accounts import Accounts
from tfleak.recording.events import Line

_FRAMES_TRACED, _USER_FRAMES_KEPT = 12, 4
# A built-in container's pointer to its buffer is among the words between these offsets.
_FIRST_FIELD, _END_OF_FIELDS, _WORD = 16, 64, 8

# An account, and the bytes that are recorded for the allocation.
Origin = Tuple[int, int]
UNKNOWN: Origin = (0, 0)


class Origins:
    """Says where objects were allocated. This base class is for when nothing is known."""

    def __init__(self) -> None:
        self.lines: dict[int, int] = {}  # the id of each account's Line
        self.files: dict[int, list[str]] = {}  # the files on each Line's call path, by its id
        self.new_lines: list[Line] = []  # those that are not in the recording yet

    def object_origin(self, obj: Any) -> Origin:
        return UNKNOWN

    def buffer_origin(self, obj: Any, fixed_size: int) -> Origin:
        """Return the origin of the storage that a list, a bytearray or the like points to."""
        return self.object_origin(obj)

    def data_origin(self, obj: Any, address: int | None) -> Origin:
        """Return the origin of an array's or a tensor's data, which starts at `address`."""
        return self.object_origin(obj)

    def enclosing_tensor(self, address: int) -> tuple[int, Origin] | None:
        """Return the start and the origin of the large tensor that an address points into."""
        return None

    def origin_by_size(self, size: int) -> Origin:
        """Return the origin of a large tensor of this size, a different tensor at each call."""
        return UNKNOWN


class LedgerOrigins(Origins):
    """Looks addresses up in the ledger."""

    def __init__(self, blocks: Blocks, accounts: Accounts) -> None:
        super().__init__()
        self.lines = accounts.line_accounts()
        self.files = {
            line: accounts.files_of(account_id) for account_id, line in self.lines.items()
        }
        self._blocks = blocks
        self._large_tensors: list[tuple[int, int]] | None = None
        self._accounts_by_size: dict[int, deque[int]] = {}

    def object_origin(self, obj: Any) -> Origin:
        return split(self._blocks.of_object(id(obj)))

    def buffer_origin(self, obj: Any, fixed_size: int) -> Origin:
        # The buffer is the largest block that any of the object's fields points to.
        largest = 0
        for offset in range(_FIRST_FIELD, min(fixed_size, _END_OF_FIELDS) - _WORD + 1, _WORD):
            largest = max(largest, self._blocks.at(read_pointer(obj, offset)))
        return split(largest)

    def data_origin(self, obj: Any, address: int | None) -> Origin:
        return split(self._blocks.at(address))

    def enclosing_tensor(self, address: int) -> tuple[int, Origin] | None:
        tensors = self._read_large_tensors()
        after = bisect_right(tensors, (address + 1, 0))
        if after == 0:
            return None
        start, block = tensors[after - 1]
        account_id, size = split(block)
        return (start, (account_id, size)) if address < start + size else None

    def origin_by_size(self, size: int) -> Origin:
        self._read_large_tensors()
        accounts = self._accounts_by_size.get(size)
        if not accounts:
            return UNKNOWN
        accounts.rotate()  # none is used up, since a search asks again after the walk
        return accounts[0], size

    def _read_large_tensors(self) -> list[tuple[int, int]]:
        """Return the address and the block of each large tensor. The first call reads them."""
        if self._large_tensors is None:
            self._large_tensors = self._blocks.large_tensors()
            # They are shuffled, since neighbours in memory tend to come from one line.
            for _, block in sorted(self._large_tensors, key=_scrambled_address):
                account_id, size = split(block)
                if account_id in self.lines:
                    self._accounts_by_size.setdefault(size, deque()).append(account_id)
        return self._large_tensors


def _scrambled_address(tensor: tuple[int, int]) -> int:
    return tensor[0] * 0x9E3779B1 % 65521


class TracedOrigins(Origins):
    """Runs tracemalloc until it is closed. Close it soon, as it slows Python many times over."""

    def __init__(self, new_id: Callable[[], int]) -> None:
        super().__init__()
        self._new_id = new_id
        self._line_ids: dict[Any, int] = {}  # by call path. A Line's id also serves as its account
        self._started_tracing = not _tracemalloc.is_tracing()
        if self._started_tracing:
            _tracemalloc.start(_FRAMES_TRACED)
        self._traced_before = _tracemalloc.get_traced_memory()[0]

    def gained(self) -> int:
        """Return the bytes that Python and NumPy have allocated meanwhile, and not freed."""
        return _tracemalloc.get_traced_memory()[0] - self._traced_before

    def close(self) -> None:
        if self._started_tracing:
            _tracemalloc.stop()

    def object_origin(self, obj: Any) -> Origin:
        stack = _tracemalloc._get_object_traceback(obj) or ()
        path = tuple(place for place in stack if frames.is_users(place[0]))[:_USER_FRAMES_KEPT]
        if not path:
            return UNKNOWN
        if path not in self._line_ids:
            line = Line(self._new_id(), [frames.describe(*place, "") for place in path])
            self._line_ids[path] = self.lines[line.id] = line.id
            self.files[line.id] = [frame.file for frame in line.frames]
            self.new_lines.append(line)
        return self._line_ids[path], 1  # the size is not known, so each object has one vote


def read_pointer(obj: Any, offset: int) -> int | None:
    """Return the pointer at this offset in an object's C struct."""
    return ctypes.c_void_p.from_address(id(obj) + offset).value
