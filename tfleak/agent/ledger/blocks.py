"""Asks the ledger about single objects: whose memory they are, and why they are alive."""

from __future__ import annotations

import ctypes
import gc
from collections import Counter
from itertools import takewhile
from typing import Any, Iterable, Iterator, NamedTuple

# These mirror reach.h and holders.h.
FROM_ROOT, FROM_NATIVE, FROM_CYCLE = range(3)
_MAX_HOLDERS = 8192
_MOST_CHAINS, _CHAINS_BY_BYTES, _MOST_LARGE_TENSORS = 1500, 400, 20_000


class Found(NamedTuple):
    objects: list[Any]  # each refers to the next
    anchor: int
    holder: int
    bytes: int
    tensors: int  # how many the last object stands for, if it was chosen as a tensor


class Chain(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("length", "anchor", "holder", "bytes", "tensors")
    )


class Search(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("get_objects", "roots", "array_type", "tensor_type", "found", "wanted")
        ),
        ("bytes_per_chain", ctypes.c_int64),
        ("room", ctypes.c_int64),
    )


class Blocks:
    """A block is its bytes above its holder, in one number, or 0: see `split`."""

    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        self.at, self.of_object = native.tfleak_block_at, native.tfleak_block_of
        for function in (self.at, self.of_object):  # each takes an address
            function.restype, function.argtypes = ctypes.c_uint64, [ctypes.c_void_p]

    def large_tensors(self) -> list[tuple[int, int]]:
        """Addresses and blocks, in order."""
        out = (ctypes.c_uint64 * (2 * _MOST_LARGE_TENSORS))()
        end = 2 * self._native.tfleak_large_tensors(out, _MOST_LARGE_TENSORS)
        return sorted(zip(out[0:end:2], out[1:end:2]))

    def search(
        self, roots: list[Any], array: Any, tensor: Any, holders: Iterable[int], size: int
    ) -> Iterator[Found]:
        """Samples of the `size` bytes that these holders have. The collector must be off."""
        wanted = (ctypes.c_uint8 * _MAX_HOLDERS)()
        for holder in holders:
            wanted[holder] = 1
        objects: list[Any] = []
        request = Search(
            *map(id, (gc.get_objects, roots, array, tensor, objects)),
            ctypes.addressof(wanted),
            size // _CHAINS_BY_BYTES + 1,
            _MOST_CHAINS,
        )
        chains = (Chain * _MOST_CHAINS)()
        start = 0
        for chain in chains[
            : max(self._native.tfleak_search_heap(ctypes.byref(request), chains), 0)
        ]:
            own = objects[start : start + chain.length]
            start += chain.length
            yield Found(own[::-1], chain.anchor, chain.holder, chain.bytes, chain.tensors)


def split(block: int) -> tuple[int, int]:
    """Its holder and its bytes."""
    return block & 0xFFFF, block >> 16


_DEPTH, _SLOTS = 62, 4096  # these mirror stacks.h


class Stack(ctypes.Structure):
    _fields_ = (
        ("holder", ctypes.c_int32),
        ("generation", ctypes.c_int32),
        ("votes", ctypes.c_int64),
        ("functions", ctypes.c_size_t * _DEPTH),
    )


_Stacks = Stack * _SLOTS


class Stacks:
    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        native.tfleak_want_stacks.restype = ctypes.c_bool

    def want(self, account: int, wanted: bool) -> bool:
        return bool(self._native.tfleak_want_stacks(account, wanted))

    def begin(self, generation: int) -> None:
        self._native.tfleak_stacks_generation(generation)

    def read(self, account: int, generation: int) -> tuple[Counter[tuple[int, ...]], int]:
        """The votes for each stack among the blocks up to that generation, and their number."""
        out = _Stacks()
        votes: Counter[tuple[int, ...]] = Counter()
        count = self._native.tfleak_read_stacks(account, generation, out)
        for stack in out[:count]:
            votes[tuple(takewhile(bool, stack.functions[:]))] += stack.votes
        return votes, count
