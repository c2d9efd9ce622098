"""Reads this process's own memory counters."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import sys
import time
from bisect import bisect_right
from typing import Callable, NamedTuple

from tfleak.agent.python import files
from tfleak.recording.events import Sample

_SMALLEST_CHANGE_OF_SHARED = 256 << 10
_SMALLEST_CHANGE_OF_HEAP, _LARGEST_CARRIED = 1 << 20, 16 << 20
_TIME_PER_COST = 1000
_cpu_time = getattr(time, "thread_time", time.perf_counter)
_TCMALLOC = (
    b"generic.current_allocated_bytes", b"generic.heap_size", b"tcmalloc.pageheap_unmapped_bytes",
)  # fmt: skip
_JEMALLOC = (b"stats.allocated", b"stats.resident")


class _Answer(NamedTuple):
    used: int
    free: int
    anonymous: int  # these two as they were then
    allocated: int
    good_until: float


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _statm() -> list[int]:
    return [int(field) * mmap.PAGESIZE for field in files.read("/proc/self/statm").split()]


def _shared_memory() -> int | None:
    found = re.search(rb"RssShmem:\s*(\d+)", files.read("/proc/self/status"))
    return int(found[1]) << 10 if found else None


def anonymous_bytes() -> int:
    pages = _statm()
    return pages[1] - pages[2] if pages else 0


def peak_resident_bytes() -> int:
    """Return the most that this process has had resident, without /proc. It is 0 on Windows."""
    if os.name != "posix":
        return 0
    usage = (ctypes.c_long * 18)()  # struct rusage: two timevals, ru_maxrss, and 13 more counts
    ctypes.PyDLL(None).getrusage(0, usage)  # RUSAGE_SELF
    peak: int = usage[4]
    return peak if sys.platform == "darwin" else peak << 10


class MemoryCounters:
    def __init__(self, real_allocator: int | None) -> None:
        """`real_allocator` is an address in the library behind the ledger's own malloc."""
        self.malloc = "unknown"
        self._shared: int | None = None
        self._last: _Answer | None = None
        self._not_anonymous = 0  # when that was read
        self._heap: Callable[[Sample], tuple[int, int] | None] = lambda _: None
        if os.name != "posix":
            return
        self._process = process = ctypes.PyDLL(None)
        # Not malloc itself: a non-PIE Python gives that an address of its own.
        address = ctypes.c_void_p(real_allocator) if real_allocator else process.posix_memalign
        found = _SymbolInfo()
        if process.dladdr(address, ctypes.byref(found)) and found.file:
            self.malloc = os.path.basename(os.fsdecode(found.file))
        if "tcmalloc" in self.malloc and hasattr(process, "MallocExtension_GetNumericProperty"):
            self._heap = self._tcmalloc
        elif "jemalloc" in self.malloc and hasattr(process, "mallctl"):
            self._heap = self._jemalloc
        elif self.malloc.startswith(("libc.so", "libc-")):
            self._heap = Glibc(process).read

    def fill(self, sample: Sample, allocated: int | None = None) -> None:
        """`allocated` is the ledger's count of what is taken from the heap."""
        pages = _statm()
        if not pages:
            return
        sample.rss, sample.anonymous, sample.mapped = pages[1], pages[1] - pages[2], pages[5]
        if abs(pages[2] - self._not_anonymous) >= _SMALLEST_CHANGE_OF_SHARED:
            self._shared, self._not_anonymous = _shared_memory(), pages[2]
        sample.shared = self._shared
        sample.heap_used, sample.heap_free = self._carried(sample, allocated) or (None, None)

    def _carried(self, sample: Sample, allocated: int | None) -> tuple[int, int] | None:
        """To ask glibc walks its free lists. While the process keeps its size, whatever is
        allocated comes out of those, and the last answer can be carried forward."""
        last, anonymous = self._last, sample.anonymous or 0
        is_same_size = last and abs(anonymous - last.anonymous) < _SMALLEST_CHANGE_OF_HEAP
        if last and is_same_size and allocated is not None and sample.time < last.good_until:
            taken = allocated - last.allocated
            if abs(taken) < _LARGEST_CARRIED and taken <= last.free:
                return last.used + taken, last.free - taken
        began = _cpu_time()
        heap = self._heap(sample)
        good_until = sample.time + (_cpu_time() - began) * _TIME_PER_COST
        self._last = heap and _Answer(*heap, anonymous, allocated or 0, good_until)
        return heap

    def _tcmalloc(self, _: Sample) -> tuple[int, int] | None:
        values = []
        for name in _TCMALLOC:
            value = ctypes.c_size_t()
            if not self._process.MallocExtension_GetNumericProperty(name, ctypes.byref(value)):
                return None
            values.append(value.value)
        used, size, returned = values
        return used, size - returned - used

    def _jemalloc(self, _: Sample) -> tuple[int, int] | None:
        value, size = ctypes.c_size_t(1), ctypes.c_size_t(8)
        self._process.mallctl(b"epoch", None, None, ctypes.byref(value), size)  # refreshes them
        values = []
        for name in _JEMALLOC:
            if self._process.mallctl(name, ctypes.byref(value), ctypes.byref(size), None, None):
                return None
            values.append(value.value)
        used, resident = values
        return used, max(resident - used, 0)


_FIELDS = (
    "arena", "ordblks", "smblks", "hblks", "hblkhd",
    "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost",
)  # fmt: skip
_WRAP = 1 << 32


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS)


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint) for name in _FIELDS)


class Glibc:
    def __init__(self, libc: ctypes.PyDLL) -> None:
        self._libc = libc
        self._wraps = not hasattr(libc, "mallinfo2")
        self._mallinfo = libc.mallinfo if self._wraps else libc.mallinfo2
        self._mallinfo.restype = _Mallinfo if self._wraps else _Mallinfo2
        self._outside = 0  # the process's data that is not malloc's

    def read(self, sample: Sample) -> tuple[int, int]:
        heap, mapped = self._mallinfo(), sample.mapped or 0
        arenas, free, apart = heap.arena, heap.fordblks, heap.hblkhd
        if self._wraps and mapped >= _WRAP:
            # Before 2.33 the fields have 32 bits. Rougher figures say how often each has wrapped.
            rough = self._totals()
            arenas = _nearest(arenas, rough.get(b"current", arenas))
            free = _nearest(free, rough.get(b"fast", 0) + rough.get(b"rest", free))
            apart = _nearest(apart, rough.get(b"mmap", mapped - self._outside - arenas))
        self._outside, sample.heap_apart = mapped - arenas - apart, apart
        return arenas - free + apart, free

    def _totals(self) -> dict[bytes, int]:
        libc, text, size = self._libc, ctypes.c_char_p(), ctypes.c_size_t()
        libc.open_memstream.restype = ctypes.c_void_p
        stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
        if not stream:
            return {}
        libc.malloc_info(0, stream)
        libc.fclose(stream)
        overall = (text.value or b"").rpartition(b"</heap>")[2]
        libc.free(text)
        return {kind: int(n) for kind, n in re.findall(rb'type="(\w+)"[^>]*size="(\d+)"', overall)}


def _nearest(wrapped: int, rough: int) -> int:
    return wrapped + max(round((rough - wrapped) / _WRAP), 0) * _WRAP


class LoadedLibraries:
    """As they are mapped now."""

    def __init__(self) -> None:
        self._mappings: list[tuple[int, int, str, int]] = []
        bases: dict[str, int] = {}
        for line in files.read("/proc/self/maps").decode("utf-8", "replace").splitlines():
            span, _, offset, _, _, *path = line.split(None, 5)
            start, end = (int(edge, 16) for edge in span.split("-"))
            if path and path[0].startswith("/"):
                base = bases[path[0]] = bases.get(path[0], start) if int(offset, 16) else start
                self._mappings.append((start, end, path[0], base))

    def at(self, address: int) -> tuple[str, int] | None:
        """Its path, and the distance from its start."""
        index = bisect_right(self._mappings, (address + 1,)) - 1
        _, end, path, base = self._mappings[index] if index >= 0 else (0, 0, "", 0)
        return (path, address - base) if address < end else None
