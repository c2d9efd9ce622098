"""Reads this process's own memory: its size, its allocator's figures and its libraries."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import sys
from bisect import bisect_right
from typing import Callable, NamedTuple

from tfleak.agent.python import files
from tfleak.recording.events import Sample
from tfleak.recording.writer import cpu_time

# /proc/self/status is read again once the pages that are not anonymous have changed by this much.
_MIN_SHARED_CHANGE = 256 << 10
# The allocator's last figures are reused within these limits. See `MemoryCounters._heap_usage`.
_MAX_RSS_CHANGE_FOR_REUSE = 1 << 20
_MAX_ALLOCATED_FOR_REUSE = 16 << 20
_REUSE_TIME_PER_COST = 1000

_TCMALLOC_PROPERTIES = (
    b"generic.current_allocated_bytes", b"generic.heap_size", b"tcmalloc.pageheap_unmapped_bytes",
)  # fmt: skip
_JEMALLOC_STATISTICS = (b"stats.allocated", b"stats.resident")
_MALLINFO_FIELDS = (
    "arena", "ordblks", "smblks", "hblks", "hblkhd",
    "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost",
)  # fmt: skip
_WRAP = 1 << 32  # the range of the fields of the old `mallinfo`

_waitid = ctypes.PyDLL(None).waitid if sys.platform == "linux" else None
_siginfo = ctypes.create_string_buffer(128)


class _HeapReading(NamedTuple):
    """The allocator's figures, with the state of the process when they were read."""

    used: int
    free: int
    anonymous: int
    allocated: int  # by the ledger's count
    good_until: float


class _DlInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO_FIELDS)


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint) for name in _MALLINFO_FIELDS)


def _read_statm() -> tuple[int, int, int] | None:
    """Return the bytes that are resident, resident and not anonymous, and mapped as data."""
    fields = files.read("/proc/self/statm").split()
    if not fields:
        return None
    page = mmap.PAGESIZE
    return int(fields[1]) * page, int(fields[2]) * page, int(fields[5]) * page


def _read_shared_memory() -> int | None:
    found = re.search(rb"RssShmem:\s*(\d+)", files.read("/proc/self/status"))
    return int(found[1]) << 10 if found else None


def anonymous_bytes() -> int:
    """Return this process's resident anonymous memory, or 0 without /proc."""
    resident, not_anonymous, _ = _read_statm() or (0, 0, 0)
    return resident - not_anonymous


def has_children() -> bool:
    """Return whether this process has a child, living or not yet waited for, or True if unknown.

    `os.waitid` is not used, because it gives up the GIL.
    """
    if _waitid is None:
        return True
    return bool(_waitid(os.P_ALL, 0, _siginfo, os.WEXITED | os.WNOHANG | os.WNOWAIT) == 0)


def peak_resident_bytes() -> int:
    """Return the most that this process has had resident, without /proc. It is 0 on Windows."""
    if os.name != "posix":
        return 0
    usage = (ctypes.c_long * 18)()  # struct rusage: two timevals, ru_maxrss, and 13 more counts
    ctypes.PyDLL(None).getrusage(0, usage)  # RUSAGE_SELF
    peak: int = usage[4]
    return peak if sys.platform == "darwin" else peak << 10


class MemoryCounters:
    """Reads the process's size from the kernel, and the heap's from whichever malloc serves it."""

    def __init__(self, real_allocator: int | None) -> None:
        """`real_allocator` is an address in the library behind the ledger's own malloc."""
        self.malloc = "unknown"  # the name of that library's file
        self._shared: int | None = None
        self._not_anonymous = 0  # as it was when `_shared` was read
        self._last_heap: _HeapReading | None = None
        self._read_heap: Callable[[Sample], tuple[int, int] | None] = lambda _: None
        if os.name != "posix":
            return
        self._process = process = ctypes.PyDLL(None)
        # Do not look up malloc itself, because a non-PIE Python gives that an address of its own.
        address = ctypes.c_void_p(real_allocator) if real_allocator else process.posix_memalign
        found = _DlInfo()
        if process.dladdr(address, ctypes.byref(found)) and found.file:
            self.malloc = os.path.basename(os.fsdecode(found.file))
        if "tcmalloc" in self.malloc and hasattr(process, "MallocExtension_GetNumericProperty"):
            self._read_heap = self._read_tcmalloc
        elif "jemalloc" in self.malloc and hasattr(process, "mallctl"):
            self._read_heap = self._read_jemalloc
        elif self.malloc.startswith(("libc.so", "libc-")):
            self._read_heap = Glibc(process).read

    def fill(self, sample: Sample, allocated: int | None = None) -> None:
        """Fill in the sample's sizes. `allocated` is the ledger's count of the heap's bytes."""
        statm = _read_statm()
        if statm is None:
            return
        resident, not_anonymous, data = statm
        sample.rss = resident
        sample.anonymous = resident - not_anonymous
        sample.mapped = data
        if abs(not_anonymous - self._not_anonymous) >= _MIN_SHARED_CHANGE:
            self._shared = _read_shared_memory()
            self._not_anonymous = not_anonymous
        sample.shared = self._shared
        sample.heap_used, sample.heap_free = self._heap_usage(sample, allocated) or (None, None)

    def _heap_usage(self, sample: Sample, allocated: int | None) -> tuple[int, int] | None:
        """Return the heap's used and free bytes.

        `mallinfo` walks glibc's free lists, which is slow, so its last result is reused while RSS
        is steady. Whatever has been allocated meanwhile has then come out of those lists.
        """
        last = self._last_heap
        anonymous = sample.anonymous or 0
        if last and allocated is not None and sample.time < last.good_until:
            is_steady = abs(anonymous - last.anonymous) < _MAX_RSS_CHANGE_FOR_REUSE
            taken = allocated - last.allocated
            if is_steady and abs(taken) < _MAX_ALLOCATED_FOR_REUSE and taken <= last.free:
                return last.used + taken, last.free - taken
        began = cpu_time()
        heap = self._read_heap(sample)
        good_until = sample.time + (cpu_time() - began) * _REUSE_TIME_PER_COST
        self._last_heap = None
        if heap:
            self._last_heap = _HeapReading(*heap, anonymous, allocated or 0, good_until)
        return heap

    def _read_tcmalloc(self, _: Sample) -> tuple[int, int] | None:
        values = []
        for name in _TCMALLOC_PROPERTIES:
            value = ctypes.c_size_t()
            if not self._process.MallocExtension_GetNumericProperty(name, ctypes.byref(value)):
                return None
            values.append(value.value)
        used, size, returned = values
        return used, size - returned - used

    def _read_jemalloc(self, _: Sample) -> tuple[int, int] | None:
        value = ctypes.c_size_t(1)
        size = ctypes.c_size_t(8)
        # Writing the epoch refreshes the statistics.
        self._process.mallctl(b"epoch", None, None, ctypes.byref(value), size)
        values = []
        for name in _JEMALLOC_STATISTICS:
            if self._process.mallctl(name, ctypes.byref(value), ctypes.byref(size), None, None):
                return None
            values.append(value.value)
        used, resident = values
        return used, max(resident - used, 0)


class Glibc:
    """Reads how much of glibc's heap is in use and how much is free. See mallinfo(3)."""

    def __init__(self, libc: ctypes.PyDLL) -> None:
        self._libc = libc
        self._wraps = not hasattr(libc, "mallinfo2")  # before 2.33, the fields have 32 bits
        self._mallinfo = libc.mallinfo if self._wraps else libc.mallinfo2
        self._mallinfo.restype = _Mallinfo if self._wraps else _Mallinfo2
        self._outside_malloc = 0  # the process's data that is not malloc's

    def read(self, sample: Sample) -> tuple[int, int]:
        """Return the used and free bytes, and set `sample.heap_apart` to those mapped singly."""
        heap = self._mallinfo()
        data = sample.mapped or 0
        arenas, free, mmapped = heap.arena, heap.fordblks, heap.hblkhd
        if self._wraps and data >= _WRAP:
            # Rougher figures say how often each field has wrapped.
            rough = self._read_malloc_info()
            arenas = _unwrap(arenas, rough.get(b"current", arenas))
            free = _unwrap(free, rough.get(b"fast", 0) + rough.get(b"rest", free))
            mmapped = _unwrap(mmapped, rough.get(b"mmap", data - self._outside_malloc - arenas))
        self._outside_malloc = data - arenas - mmapped
        sample.heap_apart = mmapped
        return arenas - free + mmapped, free

    def _read_malloc_info(self) -> dict[bytes, int]:
        """Return the totals at the end of the XML from malloc_info(3), by their types."""
        libc = self._libc
        text, size = ctypes.c_char_p(), ctypes.c_size_t()
        libc.open_memstream.restype = ctypes.c_void_p
        stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
        if not stream:
            return {}
        libc.malloc_info(0, stream)
        libc.fclose(stream)
        overall = (text.value or b"").rpartition(b"</heap>")[2]
        libc.free(text)
        return {kind: int(n) for kind, n in re.findall(rb'type="(\w+)"[^>]*size="(\d+)"', overall)}


def _unwrap(wrapped: int, rough: int) -> int:
    """Return the number nearest to `rough` whose low 32 bits are `wrapped`."""
    return wrapped + max(round((rough - wrapped) / _WRAP), 0) * _WRAP


class LoadedLibraries:
    """Finds the library that an address is in, among those that were mapped when this was made.

    `dladdr` is not used, because it waits for any library that is being loaded.
    """

    def __init__(self) -> None:
        self._mappings: list[tuple[int, int, str, int]] = []  # start, end, path, the file's start
        bases: dict[str, int] = {}
        for line in files.read("/proc/self/maps").decode("utf-8", "replace").splitlines():
            span, _, offset, _, _, *name = line.split(None, 5)
            if not name or not name[0].startswith("/"):
                continue
            path = name[0]
            start, end = (int(edge, 16) for edge in span.split("-"))
            if int(offset, 16) == 0 or path not in bases:
                bases[path] = start
            self._mappings.append((start, end, path, bases[path]))

    def at(self, address: int) -> tuple[str, int] | None:
        """Return the path of the library that has this address, and the offset from its start."""
        index = bisect_right(self._mappings, (address + 1,)) - 1
        if index < 0:
            return None
        _, end, path, base = self._mappings[index]
        return (path, address - base) if address < end else None
