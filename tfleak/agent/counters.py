"""Reads this process's own memory counters."""

from __future__ import annotations

import ctypes
import mmap
import os

from tfleak.recording.events import Sample

_MALLINFO = (
    "arena", "ordblks", "smblks", "hblks", "hblkhd",
    "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost",
)  # fmt: skip
_INT_WRAPS_AT = 1 << 32


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO)


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint) for name in _MALLINFO)


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


class Counters:
    def __init__(self) -> None:
        self.malloc = "unknown"
        self._mallinfo = None
        self._wraps = False
        if os.name != "posix":
            return
        process = ctypes.PyDLL(None)
        # Not malloc itself: a non-PIE Python gives that an address of its own.
        found = _SymbolInfo()
        if process.dladdr(process.posix_memalign, ctypes.byref(found)) and found.file:
            self.malloc = os.path.basename(os.fsdecode(found.file))
        if self.malloc.startswith(("libc.so", "libc-")):  # under any other, mallinfo misleads
            self._wraps = not hasattr(process, "mallinfo2")
            self._mallinfo = getattr(process, "mallinfo" if self._wraps else "mallinfo2", None)
            if self._mallinfo is not None:
                self._mallinfo.restype = _Mallinfo if self._wraps else _Mallinfo2

    def fill(self, sample: Sample) -> None:
        try:
            with open("/proc/self/statm", "rb", buffering=0) as file:
                pages = [int(field) * mmap.PAGESIZE for field in file.read(200).split()]
        except OSError:
            return
        sample.rss, sample.anonymous, sample.mapped = pages[1], pages[1] - pages[2], pages[5]
        # Before glibc 2.33 the fields have 32 bits, and are right only while the process is small.
        if self._mallinfo is not None and not (self._wraps and sample.mapped >= _INT_WRAPS_AT):
            heap = self._mallinfo()
            sample.heap_used, sample.heap_free = heap.uordblks + heap.hblkhd, heap.fordblks
