"""Loads the native ledger and reads its accounts."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from typing import Any, Callable

from tfleak.agent.ledger import layouts
from tfleak.agent.ledger.blocks import Blocks, Stacks
from tfleak.agent.ledger.handlers import Handlers
from tfleak.agent.ledger.peaks import MAX_DEVICES, Peaks, Pools

_FOLDER = os.path.dirname(os.path.abspath(__spec__.origin or ""))
LIBRARY = os.path.join(_FOLDER, "libtfleak_ledger.so")

# Never the user's code, for the ledger's frames and for the agent's alike.
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))
_PARTS = ("agent", "recording", "integrations", "analysis", "render", "supervisor", "__init__.py")
AGENT_PATHS = ("<tfleak>", *(os.path.join(_PACKAGE, part) for part in _PARTS))
IPYTHON_CELL = "<ipython-input-"  # the user's, though it is no file

# These mirror holders.h.
IMPORTS, POOL_BOOKKEEPING, OTHER_STAGES, FIRST_LINE = 1, 2, 3, 2048
OTHER_LINES = FIRST_LINE
_KIND_SIZE, PATH_DEPTH = 40, 4
_READINGS_AT_ONCE = 1024
_Holders = ctypes.c_int * _READINGS_AT_ONCE


class Reading(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in (
                "holder", "neighbour", "bytes", "peak_bytes", "peak_together", "overhead",
                "queued", "peak_queued", "received", "received_bytes", "received_foreign_bytes",
                "iterators", "peak_iterators", "iterators_made",
                "tensor_bytes", "framework_bytes", "kernels", "room", "detached", "reserver",
                "on_devices",
            )
        ),
        ("device_bytes", ctypes.c_int64 * MAX_DEVICES),
        ("kind", ctypes.c_char * _KIND_SIZE),
        ("path", ctypes.c_int32 * 2 * PATH_DEPTH),
    )  # fmt: skip


class Shared(ctypes.Structure):
    _fields_ = (("mapped", ctypes.c_int64), ("detached", ctypes.c_int64))


_RESULTS = {
    "tfleak_start": ctypes.c_char_p,
    "tfleak_file_name": ctypes.c_char_p,
    "tfleak_real_allocator": ctypes.c_void_p,
    "tfleak_watch_heap": ctypes.c_bool,
    "tfleak_keep_gil": ctypes.c_bool,
    "tfleak_unseen": ctypes.py_object,
    "tfleak_elements_drawn": ctypes.c_int64,
    "tfleak_line_bytes": ctypes.c_int64,
    "tfleak_heap_bytes": ctypes.c_int64,
    "tfleak_dropped_buffers": ctypes.c_int64,
    "tfleak_path_of": ctypes.POINTER(ctypes.c_int32 * 2 * PATH_DEPTH),
}


_REINSTALL = "repeat your `pip install` with `-v --no-deps --force-reinstall --no-cache-dir`"
NOT_BUILT = f"tfleak was installed without a working C compiler. Install gcc, and {_REINSTALL}"
NOT_LOADED = f"the ledger does not load here. On this machine, {_REINSTALL}"


class LedgerUnavailable(Exception):
    """Its text says why, as the end of a sentence."""


@functools.lru_cache(maxsize=None)
def _load() -> ctypes.PyDLL:
    # PyDLL keeps the GIL: every call is short, and giving it up could cost the job 5 ms.
    native = ctypes.PyDLL(LIBRARY)
    for name, result in _RESULTS.items():
        getattr(native, name).restype = result
    return native


@functools.lru_cache(maxsize=None)
def _hook_once(version: int) -> bytes | None:
    refusal: bytes | None = _load().tfleak_start(version)
    return refusal


# A process has one native ledger. Its job and each block of `tfleak.watch()` have a reader of it.
readers: list[Ledger] = []


def keep_gil(on: bool) -> bool:
    """Returns False without the ledger."""
    return bool(readers) and bool(_load().tfleak_keep_gil(on))


def reserve_gil() -> None:
    """Only after `keep_gil` has succeeded."""
    _load().tfleak_reserve_gil()


def hide_from_tracers(function: Callable[..., Any]) -> Callable[..., Any]:
    """With the ledger, no debugger, tracer or profiler sees it run."""
    is_known = readers and readers[0].sees_lines  # so this Python is laid out as expected
    return _load().tfleak_unseen(ctypes.py_object(function)) if is_known else function


class Ledger:
    """Charges memory to lines from the moment that it is made, and to stages once hooked."""

    def __init__(self) -> None:
        if sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64"):
            raise LedgerUnavailable("the ledger runs only on Linux, on x86-64 or Arm")
        if not os.path.exists(LIBRARY):
            raise LedgerUnavailable(NOT_BUILT)
        self._native = _load()
        self.blocks = Blocks(self._native)
        self._readings = (Reading * _READINGS_AT_ONCE)()
        self.pools = Pools(self._native)
        self.peaks = Peaks(self._native)
        self.stacks = Stacks(self._native)
        self.handlers = Handlers(self._native)
        self.hooked = False
        self._missed: dict[int, Reading] = {}  # what other readers were given
        self.why_no_lines: str | None = readers[0].why_no_lines if readers else self._watch_lines()
        readers.append(self)

    @property
    def sees_lines(self) -> bool:
        return self.why_no_lines is None

    def hook_tensorflow(self, version: str) -> None:
        numbers = re.match(r"(\d+)\.(\d+)", version)
        refusal = _hook_once(100 * int(numbers[1]) + int(numbers[2]) if numbers else 0)
        if refusal:
            raise LedgerUnavailable(
                f"the ledger cannot watch TensorFlow {version}, as {refusal.decode()}"
            )
        self.hooked = True

    def hook_new_libraries(self) -> None:
        self._native.tfleak_hook_new_libraries()

    def classify_files(self, start: str, is_users: bool) -> None:
        self._native.tfleak_classify_files(start.encode("utf-8", "surrogatepass"), is_users)

    def stop_reading_frames(self) -> None:
        self._native.tfleak_stop_reading_frames()
        self.set_status_file(-1, 0)

    def open_holder(self, name: bytes, leader: int | None) -> int | None:
        """Open an account for the datasets of this name. `leader` is their stage's first."""
        return int(self._native.tfleak_open_holder(name, leader or 0)) or None

    def claim(self, address: int, holder: int) -> None:
        """Charge a live tensor buffer to a stage, unless another stage has it."""
        self._native.tfleak_claim(ctypes.c_void_p(address), holder)

    def changed_holders(self) -> list[Reading]:
        """Valid until the next call."""
        count = self._native.tfleak_read_holders(self._readings, _READINGS_AT_ONCE)
        readings: list[Reading] = self._readings[:count]
        for other in readers:
            if other is not self:
                other._missed.update((r.holder, Reading.from_buffer_copy(r)) for r in readings)
        if self._missed:
            missed, self._missed = self._missed, {}
            return list({**missed, **{reading.holder: reading for reading in readings}}.values())
        return readings

    def path_of(self, holder: int) -> list[tuple[str, int]]:
        """A line's files and lines, innermost first."""
        path = self._native.tfleak_path_of(holder).contents
        names = ((self._native.tfleak_file_name(file), at) for file, at in path if file)
        return [(name.decode("utf-8", "surrogatepass"), at) for name, at in names]

    def stages_at_work(self) -> list[int]:
        found = _Holders()
        return found[: self._native.tfleak_stages_at_work(found, len(found))]

    def set_status_file(self, descriptor: int, offset: int) -> None:
        self._native.tfleak_post_to(descriptor, offset)

    def weigh_mappings(self) -> Shared:
        totals = Shared()
        self._native.tfleak_weigh_mappings(ctypes.byref(totals))
        return totals

    def line_bytes(self) -> int:
        self.weigh_mappings()
        return int(self._native.tfleak_line_bytes())

    def heap_bytes(self) -> int | None:
        """What it has seen taken from malloc. Only its changes mean anything."""
        return int(self._native.tfleak_heap_bytes()) if self.sees_lines else None

    def elements_drawn(self) -> int:
        return int(self._native.tfleak_elements_drawn())

    def overflowed(self) -> bool:
        return bool(self._native.tfleak_dropped_buffers())

    def real_allocator(self) -> int | None:
        address: int | None = self._native.tfleak_real_allocator()
        return address

    def _watch_lines(self) -> str | None:
        if not self.real_allocator():
            return "the job's LD_PRELOAD no longer starts with the ledger"
        layout = layouts.this_python()
        caller = sys._getframe(1)
        if not layout or self._native.tfleak_read_frames(ctypes.byref(layout)) != caller.f_lineno:
            self.stop_reading_frames()
            return "the ledger cannot read the frames of this build of Python"
        for start in (STANDARD_LIBRARY, *AGENT_PATHS):
            self.classify_files(start, False)
        self.classify_files(IPYTHON_CELL, True)
        self._native.tfleak_lay_out_handlers(ctypes.byref(layouts.of_handlers()))
        self._native.tfleak_watch_heap()
        return None


_OF_A_LINE = ("bytes", "tensor_bytes", "framework_bytes", "kernels", "room")
_READS_FOR_ALL_HOLDERS = 8


class TemporaryLedger(Ledger):
    """The first reader wakes the ledger, and the last leaves it empty and at rest. One that joins
    others counts each line from where it stands."""

    def __init__(self) -> None:
        super().__init__()
        self._before: dict[int, Reading] = {}
        self._native.tfleak_touch_lines()
        for _ in range(_READS_FOR_ALL_HOLDERS):
            lines = (each for each in super().changed_holders() if each.holder >= FIRST_LINE)
            self._before.update((each.holder, Reading.from_buffer_copy(each)) for each in lines)

    def changed_holders(self) -> list[Reading]:
        readings = super().changed_holders()
        for reading in readings:
            before = self._before.get(reading.holder)
            if before:
                for name in _OF_A_LINE:
                    setattr(reading, name, max(getattr(reading, name) - getattr(before, name), 0))
                for device, size in enumerate(before.device_bytes):
                    reading.device_bytes[device] = max(reading.device_bytes[device] - size, 0)
        return readings

    def set_status_file(self, descriptor: int, offset: int) -> None:
        """Only a supervisor reads the bulletin."""

    def close(self) -> None:
        readers.remove(self)
        if not readers:
            self.stop_reading_frames()
            self._native.tfleak_rest(True)

    def _watch_lines(self) -> str | None:
        self._native.tfleak_rest(False)
        self._native.tfleak_interpose()
        return super()._watch_lines() if self.real_allocator() else "malloc cannot be hooked here"
