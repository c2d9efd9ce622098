"""Loads the native ledger and reads its accounts."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from typing import Any, Callable

from tfleak.agent.ledger import layouts
from tfleak.agent.ledger.blocks import Blocks, StackSampler
from tfleak.agent.ledger.deferred_calls import DeferredCalls
from tfleak.agent.ledger.handlers import Handlers
from tfleak.agent.ledger.layouts import int64_fields
from tfleak.agent.ledger.library_samples import LibrarySamples
from tfleak.agent.ledger.peaks import MAX_DEVICES, Peaks, Pools

_FOLDER = os.path.dirname(os.path.abspath(__spec__.origin or ""))
LIBRARY = os.path.join(_FOLDER, "libtfleak_ledger.so")

# Code under these paths is never the user's. The ledger and agent/python/frames.py both go by them.
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))
# All that a job can load of tfleak. `tfleak.watch()` makes its report inside the job.
_PARTS = (
    "agent", "recording", "integrations", "resolve", "source", "analysis", "report", "render",
    "supervisor", "__init__.py",
)  # fmt: skip
AGENT_PATHS = ("<tfleak>", *(os.path.join(_PACKAGE, part) for part in _PARTS))
IPYTHON_CELL = "<ipython-input-"  # the user's, though it is no file

# These mirror holders.h.
IMPORTS, POOL_BOOKKEEPING, OTHER_STAGES, FIRST_LINE = 1, 2, 3, 2048
OTHER_LINES = FIRST_LINE
PATH_DEPTH = 4
_KIND_SIZE = 40
_MAX_HOLDERS = 8192

_READINGS_AT_ONCE = 1024
_Holders = ctypes.c_int * _READINGS_AT_ONCE


class Reading(ctypes.Structure):
    """One holder's account. It mirrors `struct reading` in holders.h, which explains the fields."""

    _fields_ = (
        *int64_fields("holder neighbour"),
        *int64_fields("bytes peak_bytes peak_together overhead queued peak_queued"),
        *int64_fields("received received_bytes received_foreign_bytes"),
        *int64_fields("pinned pinned_bytes parents parent_bytes view_bytes parent_bytes_by_view"),
        *int64_fields("used_bytes view_maker"),
        *int64_fields("iterators peak_iterators iterators_made"),
        *int64_fields("tensor_bytes framework_bytes coarse_bytes"),
        *int64_fields("kernels room detached reserver on_devices"),
        ("device_bytes", ctypes.c_int64 * MAX_DEVICES),
        ("kind", ctypes.c_char * _KIND_SIZE),
        ("path", ctypes.c_int32 * 2 * PATH_DEPTH),
    )


class Shared(ctypes.Structure):
    """Mirrors `struct shared_totals` in mappings.h."""

    _fields_ = int64_fields("mapped detached")


_RESULT_TYPES = {
    "tfleak_hook_tensorflow": ctypes.c_char_p,
    "tfleak_file_name": ctypes.c_char_p,
    "tfleak_real_allocator": ctypes.c_void_p,
    "tfleak_watch_heap": ctypes.c_bool,
    "tfleak_keep_gil": ctypes.c_bool,
    "tfleak_hide_from_tracers": ctypes.py_object,
    "tfleak_elements_drawn": ctypes.c_int64,
    "tfleak_line_bytes": ctypes.c_int64,
    "tfleak_heap_bytes": ctypes.c_int64,
    "tfleak_dropped_blocks": ctypes.c_int64,
    "tfleak_path_of": ctypes.POINTER(ctypes.c_int32 * 2 * PATH_DEPTH),
}


_REINSTALL = "repeat your `pip install` with `-v --no-deps --force-reinstall --no-cache-dir`"
NOT_BUILT = f"tfleak was installed without a working C compiler. Install gcc, and {_REINSTALL}"
NOT_LOADED = f"the ledger does not load here. On this machine, {_REINSTALL}"


class LedgerUnavailable(Exception):
    """The ledger cannot be used. The message says why, worded as the end of a sentence."""


@functools.lru_cache(maxsize=None)
def _load() -> ctypes.PyDLL:
    # PyDLL keeps the GIL: every call is short, and giving it up could cost the job 5 ms.
    native = ctypes.PyDLL(LIBRARY)
    for name, result in _RESULT_TYPES.items():
        getattr(native, name).restype = result
    return native


@functools.lru_cache(maxsize=None)
def _hook_once(version: int) -> bytes | None:
    refusal: bytes | None = _load().tfleak_hook_tensorflow(version)
    return refusal


# A process has one native ledger. Its job and each block of `tfleak.watch()` have a reader of it.
readers: list[Ledger] = []


def keep_gil(on: bool) -> bool:
    """Stop other threads from taking the GIL, or let them again. Return False without a ledger."""
    return bool(readers) and bool(_load().tfleak_keep_gil(on))


def reserve_gil() -> None:
    """Also keep other threads waiting when this one gives up the GIL for a moment.

    Call it only after `keep_gil` has succeeded.
    """
    _load().tfleak_reserve_gil()


def hide_from_tracers(function: Callable[..., Any], may_defer: bool = False) -> Callable[..., Any]:
    """Wrap a function so that no debugger, tracer or profiler sees it run, given a ledger.

    Pass `may_defer` for a hook's only listener, which can then use `DeferredCalls.defer_repeats`.
    """
    if not (readers and readers[0].sees_lines):  # this Python may not be laid out as expected
        return function
    hide = _load().tfleak_hide_from_tracers
    hidden: Callable[..., Any] = hide(ctypes.py_object(function), may_defer)
    return hidden


class Ledger:
    """A reader of the native ledger.

    The ledger charges memory to lines from when the first reader is made, and to pipeline stages
    from when TensorFlow is hooked.
    """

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
        self.stacks = StackSampler(self._native)
        self.library_samples = LibrarySamples(self._native)
        self.handlers = Handlers(self._native)
        self.deferred_calls = DeferredCalls()
        self.hooked = False
        self._missed: dict[int, Reading] = {}  # changes that another reader has taken
        self.why_no_lines: str | None = readers[0].why_no_lines if readers else self._watch_lines()
        readers.append(self)

    @property
    def sees_lines(self) -> bool:
        return self.why_no_lines is None

    def hook_tensorflow(self, version: str) -> None:
        """Install the hooks in TensorFlow, or raise LedgerUnavailable."""
        numbers = re.match(r"(\d+)\.(\d+)", version)
        refusal = _hook_once(100 * int(numbers[1]) + int(numbers[2]) if numbers else 0)
        if refusal:
            raise LedgerUnavailable(
                f"the ledger cannot watch TensorFlow {version}, as {refusal.decode()}"
            )
        self.hooked = True

    def start_deferring(self, catch_errors: Callable[[Any], Any]) -> None:
        """Let `deferred_calls` use the ledger's log, if this Python's frames can be read."""
        if self.sees_lines:
            self.deferred_calls.start(self._native, catch_errors)

    def hook_new_libraries(self) -> None:
        self._native.tfleak_hook_new_libraries()

    def classify_files(self, prefix: str, is_users: bool) -> None:
        """Declare that the paths with this prefix are the user's code, or are not."""
        self._native.tfleak_classify_files(prefix.encode("utf-8", "surrogatepass"), is_users)

    def add_installed(self, paths: list[str]) -> None:
        """Declare that these files and folders are installed. A folder ends with a separator."""
        for path in paths:
            self._native.tfleak_add_installed(path.encode("utf-8", "surrogatepass"))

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
        """Return the accounts that changed since the last call. The next call overwrites them."""
        count = self._native.tfleak_read_holders(self._readings, _READINGS_AT_ONCE)
        readings: list[Reading] = self._readings[:count]
        for other in readers:
            if other is not self:
                other._missed.update((r.holder, Reading.from_buffer_copy(r)) for r in readings)
        if not self._missed:
            return readings
        latest, self._missed = self._missed, {}
        for reading in readings:
            latest[reading.holder] = reading
        return list(latest.values())

    def path_of(self, holder: int) -> list[tuple[str, int]]:
        """Return (file, line) for a line and each of its callers, innermost first."""
        path = []
        for file, line in self._native.tfleak_path_of(holder).contents:
            if file:
                name = self._native.tfleak_file_name(file).decode("utf-8", "surrogatepass")
                path.append((name, line))
        return path

    def stages_at_work(self) -> list[int]:
        """Return the innermost stage that each thread is inside."""
        found = _Holders()
        return found[: self._native.tfleak_stages_at_work(found, len(found))]

    def set_status_file(self, descriptor: int, offset: int) -> None:
        """Tell the ledger where to write a line's rapid growth. A descriptor of -1 stops that."""
        self._native.tfleak_set_status_file(descriptor, offset)

    def update_mappings(self) -> Shared:
        """Bring the holders of mapped memory up to date, and return the shared totals."""
        totals = Shared()
        self._native.tfleak_update_mappings(ctypes.byref(totals))
        return totals

    def line_bytes(self) -> int:
        self.update_mappings()
        return int(self._native.tfleak_line_bytes())

    def heap_bytes(self) -> int | None:
        """Return the bytes seen taken from malloc. Only a difference of two is meaningful."""
        return int(self._native.tfleak_heap_bytes()) if self.sees_lines else None

    def elements_drawn(self) -> int:
        return int(self._native.tfleak_elements_drawn())

    def overflowed(self) -> bool:
        return bool(self._native.tfleak_dropped_blocks())

    def real_allocator(self) -> int | None:
        """Return an address in the library that serves malloc, or None if malloc is not hooked."""
        address: int | None = self._native.tfleak_real_allocator()
        return address

    def _watch_lines(self) -> str | None:
        """Start charging memory to lines. Return None, or else the reason why that failed."""
        if not self.real_allocator():
            return "the job's LD_PRELOAD no longer starts with the ledger"
        layout = layouts.frame_layout()
        caller = sys._getframe(1)  # unlike this frame, it stays on one line during the check
        # The ledger answers with the caller's line, which shows whether it reads frames correctly.
        line = self._native.tfleak_start_reading_frames(ctypes.byref(layout)) if layout else None
        if line != caller.f_lineno:
            self.stop_reading_frames()
            return "the ledger cannot read the frames of this build of Python"
        for prefix in (STANDARD_LIBRARY, *AGENT_PATHS):
            self.classify_files(prefix, False)
        self.classify_files(IPYTHON_CELL, True)
        self._native.tfleak_set_handler_layout(ctypes.byref(layouts.handler_layout()))
        self._native.tfleak_watch_heap()
        return None


class TemporaryLedger(Ledger):
    """A reader for one block of a process that is already running.

    The first reader activates the native ledger, and the last leaves it empty and idle. A reader
    that joins others counts each line from the level that it has then.
    """

    def __init__(self) -> None:
        super().__init__()
        self._baselines: dict[int, Reading] = {}
        self._native.tfleak_mark_lines_changed()
        for _ in range(_MAX_HOLDERS // _READINGS_AT_ONCE):
            for reading in super().changed_holders():
                if reading.holder >= FIRST_LINE:
                    self._baselines[reading.holder] = Reading.from_buffer_copy(reading)

    def changed_holders(self) -> list[Reading]:
        readings = super().changed_holders()
        for reading in readings:
            if reading.holder in self._baselines:
                _subtract(reading, self._baselines[reading.holder])
        return readings

    def set_status_file(self, descriptor: int, offset: int) -> None:
        """Do nothing, because only a supervisor reads a surge from the status file."""

    def close(self) -> None:
        readers.remove(self)
        if not readers:
            self.stop_reading_frames()
            self._native.tfleak_reset(True)

    def _watch_lines(self) -> str | None:
        self._native.tfleak_reset(False)
        self._native.tfleak_interpose()
        return super()._watch_lines() if self.real_allocator() else "malloc cannot be hooked here"


def _subtract(reading: Reading, baseline: Reading) -> None:
    """Take a line's earlier levels from its reading, down to 0 at the least."""
    for name in ("bytes", "tensor_bytes", "framework_bytes", "kernels", "room"):
        setattr(reading, name, max(getattr(reading, name) - getattr(baseline, name), 0))
    reading.peak_bytes = max(reading.peak_bytes - baseline.bytes, 0)
    for device, size in enumerate(baseline.device_bytes):
        reading.device_bytes[device] = max(reading.device_bytes[device] - size, 0)
