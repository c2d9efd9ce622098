"""Reads this process's own memory counters."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from typing import Callable

from tfleak.recording.events import Sample

_MALLINFO = (
    "arena", "ordblks", "smblks", "hblks", "hblkhd",
    "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost",
)  # fmt: skip
_INT_WRAPS_AT = 1 << 32
_SMALLEST_CHANGE_OF_SHARED = 256 << 10
_TCMALLOC = (
    b"generic.current_allocated_bytes", b"generic.heap_size", b"tcmalloc.pageheap_unmapped_bytes",
)  # fmt: skip
_JEMALLOC = (b"stats.allocated", b"stats.resident")


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO)


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint) for name in _MALLINFO)


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _statm() -> list[int]:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return [int(field) * mmap.PAGESIZE for field in file.read(200).split()]
    except OSError:
        return []


def _shared_memory() -> int | None:
    with open("/proc/self/status", "rb", buffering=0) as file:
        found = re.search(rb"RssShmem:\s*(\d+)", file.read())
    return int(found[1]) << 10 if found else None


def anonymous_bytes() -> int:
    pages = _statm()
    return pages[1] - pages[2] if pages else 0


class Counters:
    def __init__(self, real_allocator: int | None) -> None:
        """`real_allocator` is an address in the library behind the ledger's own malloc."""
        self.malloc = "unknown"
        self._shared: int | None = None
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
            self._wraps = not hasattr(process, "mallinfo2")
            self._mallinfo = process.mallinfo if self._wraps else process.mallinfo2
            self._mallinfo.restype = _Mallinfo if self._wraps else _Mallinfo2
            self._heap = self._glibc

    def fill(self, sample: Sample) -> None:
        pages = _statm()
        if not pages:
            return
        sample.rss, sample.anonymous, sample.mapped = pages[1], pages[1] - pages[2], pages[5]
        if abs(pages[2] - self._not_anonymous) >= _SMALLEST_CHANGE_OF_SHARED:
            self._shared, self._not_anonymous = _shared_memory(), pages[2]
        sample.shared = self._shared
        sample.heap_used, sample.heap_free = self._heap(sample) or (None, None)

    def _glibc(self, sample: Sample) -> tuple[int, int] | None:
        # Before glibc 2.33 the fields have 32 bits, and are right only while the process is small.
        if self._wraps and (sample.mapped or 0) >= _INT_WRAPS_AT:
            return None
        heap = self._mallinfo()
        return heap.uordblks + heap.hblkhd, heap.fordblks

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
