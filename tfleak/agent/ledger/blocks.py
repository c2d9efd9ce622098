"""Asks the ledger about single blocks: their holders, why they are alive, and their stacks."""

from __future__ import annotations

import ctypes
import gc
from collections import Counter
from itertools import takewhile
from typing import Any, Callable, Iterable, NamedTuple

from tfleak.agent.ledger.layouts import int64_fields

# These mirror heap_search.h, holders.h and native_stacks.h.
FROM_ROOT, FROM_NATIVE, FROM_CYCLE, FROM_GONE = range(4)
_MAX_HOLDERS = 8192
_STACK_DEPTH = 62
_STACK_SLOTS = 4096

_MAX_CHAINS = 1500
_CHAINS_FOR_BYTES = 400  # the rest of the room is for the chains that sample tensors by number
_MAX_LARGE_TENSORS = 20_000


class ReferenceChain(NamedTuple):
    """A chain of references that ends at a sampled object."""

    objects: list[Any]  # each refers to the next
    anchor: int  # what keeps the first alive: one of the FROM_ constants
    holder: int
    bytes: int
    tensors: int  # how many the last object stands for, if it was chosen as a tensor
    is_native: bool  # the bytes are in native blocks that the last object points to


class SearchResult(NamedTuple):
    chains: list[ReferenceChain]
    is_complete: bool  # it also followed every pointer from extension objects into native memory


class Slicing(NamedTuple):
    """How a search lets the job run now and then. It has none of the job's objects meanwhile."""

    get_roots: Callable[[], list[Any]]
    give_way: Callable[[], None]
    seconds: float  # of CPU time, between two calls of `give_way`


class Chain(ctypes.Structure):
    """Mirrors `struct chain` in heap_search.h."""

    _fields_ = int64_fields("length anchor holder bytes tensors is_native")


class SearchRequest(ctypes.Structure):
    """Mirrors `struct search_request` in heap_search.h."""

    _fields_ = (
        ("get_objects", ctypes.c_void_p),
        ("array_type", ctypes.c_void_p),
        ("tensor_type", ctypes.c_void_p),
        ("roots", ctypes.c_void_p),
        ("get_roots", ctypes.c_void_p),
        ("give_way", ctypes.c_void_p),
        ("python_class", ctypes.c_void_p),
        ("found", ctypes.c_void_p),
        ("wanted", ctypes.c_void_p),
        ("sought", ctypes.c_void_p),
        *int64_fields("sought_count bytes_per_chain room slice_nanoseconds is_complete"),
    )


class Blocks:
    """Looks up live blocks. A block is returned as one number, which `split` takes apart.

    `at(address)` returns the block that starts at an address, and `of_object(id(thing))` the one
    that a Python object is in. Both return 0 if the ledger has not recorded it.
    """

    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        self.at = native.tfleak_block_at
        self.of_object = native.tfleak_block_of
        for function in (self.at, self.of_object):
            function.restype = ctypes.c_uint64
            function.argtypes = [ctypes.c_void_p]

    def large_tensors(self) -> list[tuple[int, int]]:
        """Return (address, block) for each large tensor, in order of address."""
        pairs = (ctypes.c_uint64 * (2 * _MAX_LARGE_TENSORS))()
        end = 2 * self._native.tfleak_large_tensors(pairs, _MAX_LARGE_TENSORS)
        return sorted(zip(pairs[0:end:2], pairs[1:end:2]))

    def search(
        self,
        roots: list[Any] | Slicing,
        array: Any,
        tensor: Any,
        holders: Iterable[int],
        size: int,
        sought: list[int],
    ) -> SearchResult | None:
        """Search the whole heap, and return chains that sample the `size` bytes of these holders.

        `array` and `tensor` are the types of NumPy's arrays and of eager tensors. Each object whose
        address is in `sought` gets a chain too. The garbage collector must be off. Return None if
        there was no room for the search, or if it cannot be made in slices.
        """
        wanted = (ctypes.c_uint8 * _MAX_HOLDERS)()
        for holder in holders:
            wanted[holder] = 1
        addresses = (ctypes.c_void_p * len(sought))(*sought)
        objects: list[Any] = []
        request = SearchRequest(
            get_objects=id(gc.get_objects),
            array_type=id(array),
            tensor_type=id(tensor),
            python_class=id(Blocks),
            found=id(objects),
            wanted=ctypes.addressof(wanted),
            sought=ctypes.addressof(addresses),
            sought_count=len(sought),
            bytes_per_chain=size // _CHAINS_FOR_BYTES + 1,
            room=_MAX_CHAINS,
        )
        if isinstance(roots, Slicing):
            request.get_roots, request.give_way = id(roots.get_roots), id(roots.give_way)
            request.slice_nanoseconds = int(roots.seconds * 1e9)
        else:
            request.roots = id(roots)
        chains = (Chain * _MAX_CHAINS)()
        count = self._native.tfleak_search_heap(ctypes.byref(request), chains)
        if count < 0:
            return None
        found = []
        start = 0
        for chain in chains[:count]:
            path = objects[start : start + chain.length][::-1]
            start += chain.length
            is_native = bool(chain.is_native)
            found.append(
                ReferenceChain(
                    path, chain.anchor, chain.holder, chain.bytes, chain.tensors, is_native
                )
            )
        return SearchResult(found, bool(request.is_complete))


def split(block: int) -> tuple[int, int]:
    """Return a block's holder and its bytes."""
    return block & 0xFFFF, block >> 16


class Stack(ctypes.Structure):
    """Mirrors `struct stack` in native_stacks.h."""

    _fields_ = (
        ("holder", ctypes.c_int32),
        ("generation", ctypes.c_int32),
        ("size", ctypes.c_int64),
        ("weight", ctypes.c_int64),
        ("functions", ctypes.c_size_t * _STACK_DEPTH),
    )


_StackArray = Stack * _STACK_SLOTS


class SampledBlocks(NamedTuple):
    """Some of a line's blocks. The weights are in proportion to bytes."""

    blocks: int
    weight_by_stack: Counter[tuple[int, ...]]
    weight_by_size: Counter[int]


class StackSampler:
    """Has the ledger take the native stacks of a sample of a line's blocks."""

    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        native.tfleak_want_stacks.restype = ctypes.c_bool

    def want(self, account_id: int, wanted: bool) -> bool:
        """Start or stop taking stacks for a line. Return False if that is unsafe here."""
        return bool(self._native.tfleak_want_stacks(account_id, wanted))

    def begin(self, generation: int) -> None:
        """Mark the blocks that are allocated from now on with this generation."""
        self._native.tfleak_set_stack_generation(generation)

    def read(self, account_id: int, generation: int) -> SampledBlocks:
        """Return the sample of a line's live blocks, up to a generation."""
        stacks = _StackArray()
        weights: Counter[tuple[int, ...]] = Counter()
        sizes: Counter[int] = Counter()
        count = self._native.tfleak_read_stacks(account_id, generation, stacks)
        for stack in stacks[:count]:
            weights[tuple(takewhile(bool, stack.functions[:]))] += stack.weight
            sizes[stack.size] += stack.weight
        return SampledBlocks(count, weights, sizes)
