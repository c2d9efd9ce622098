"""Reads what the ledger knows of tensors' memory: each device's peak, and TensorFlow's pools."""

from __future__ import annotations

import ctypes
from types import CodeType

from tfleak.agent.ledger.layouts import int64_fields

# These mirror tensor_labels.h, peaks.h, allocation_origins.h, tf_allocators.h and holders.h.
NO_PURPOSE, LAYER, GRADIENT, OPTIMIZER, INITIAL_VALUE, OPTIMIZER_STATE = range(6)
ELEMENT, NOT_A_TENSOR = 6, 7
OP_SIZE = 200
MAX_DEVICES = 16
_MAX_RANK = 8
_MAX_PARTS = 8192
LEAST_WITH_ORIGIN = 1 << 20
_ORIGIN_DEPTH, _ORIGIN_FILE_SIZE, _ORIGIN_FUNCTION_SIZE = 48, 240, 60
_MAX_POOLS = 32
_POOL_NAME_SIZE = 40


class Label(ctypes.Structure):
    """Says what a tensor is. It mirrors `struct label` in tensor_labels.h."""

    _fields_ = (
        ("size", ctypes.c_int64),
        ("holder", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("layer", ctypes.c_size_t),
        ("layer_is_inner", ctypes.c_int16),
        ("shaped_later", ctypes.c_int16),
        ("purpose", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("dimensions", ctypes.c_int64 * _MAX_RANK),
        ("op", ctypes.c_char * OP_SIZE),
    )


class _Part(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_int64), ("label", Label))


class Moment(ctypes.Structure):
    """Lists what was live at one moment. It mirrors `struct moment` in peaks.h."""

    _fields_ = (*int64_fields("bytes count"), ("parts", _Part * _MAX_PARTS))


class _OriginFrame(ctypes.Structure):
    _fields_ = (
        ("line", ctypes.c_int32),
        ("file", ctypes.c_wchar * _ORIGIN_FILE_SIZE),
        ("function", ctypes.c_wchar * _ORIGIN_FUNCTION_SIZE),
    )


class AllocationOrigin(ctypes.Structure):
    """Has the libraries' frames of one allocation. It mirrors `struct origin`."""

    _fields_ = (
        ("label", Label),
        ("depth", ctypes.c_int64),
        ("frames", _OriginFrame * _ORIGIN_DEPTH),
    )


class Peaks:
    """Reads the peak of each device. Devices are counted from 1, and 0 is the host.

    `highest(device)` returns the bytes at the peak, and `recent(device)` the highest level since
    it was last called.
    """

    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        self.highest = native.tfleak_peak_bytes
        self.recent = native.tfleak_recent_peak_bytes
        self.highest.restype = self.recent.restype = ctypes.c_int64
        native.tfleak_peak.restype = ctypes.POINTER(Moment)
        native.tfleak_origin_of.restype = ctypes.POINTER(AllocationOrigin)
        native.tfleak_xla_plan.restype = ctypes.c_int64

    def moment(self, device: int) -> Moment:
        """Return what was live at the device's peak. The next call overwrites it."""
        found: Moment = self._native.tfleak_peak(device).contents
        return found

    def origin(self, label: Label) -> AllocationOrigin | None:
        """Return where a peak's part was allocated, if known. The next call overwrites it."""
        found = self._native.tfleak_origin_of(ctypes.byref(label))
        return found.contents if found else None

    def lower(self, device: int, level: int, to: int) -> None:
        """Let the next moment above `to` replace the peak, unless that has risen above `level`."""
        self._native.tfleak_lower_peak(device, ctypes.c_int64(level), ctypes.c_int64(to))

    def mark(self, code: CodeType, purpose: int, self_at: int, self_is_cell: bool) -> None:
        """Give a purpose to the tensors allocated while `code` runs. Keep `code` alive."""
        self._native.tfleak_mark_code(ctypes.c_void_p(id(code)), purpose, self_at, self_is_cell)

    def xla_plan(self, age: int) -> str:
        """Return XLA's buffer assignment from `age` compilations ago, or "" if it is not kept."""
        length = self._native.tfleak_xla_plan(age, None, ctypes.c_int64(0))
        text = ctypes.create_string_buffer(length)
        self._native.tfleak_xla_plan(age, text, ctypes.c_int64(length))
        return text.value.decode("utf-8", "replace")


class PoolReading(ctypes.Structure):
    """Mirrors `struct pool_reading` in tf_allocators.h."""

    _fields_ = (
        *int64_fields("live_bytes peak_bytes peak_workspace_bytes heap_bytes device"),
        *int64_fields("in_use reserved limit"),
        ("name", ctypes.c_char * _POOL_NAME_SIZE),
    )


class ShortageReading(ctypes.Structure):
    """Mirrors `struct shortage` in tf_allocators.h."""

    _fields_ = (*int64_fields("live_bytes reserved limit"), ("request", Label), ("moment", Moment))


class Pools:
    """Reads the size and use of TensorFlow's memory pools, and the requests that they refused."""

    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        self._readings = (PoolReading * _MAX_POOLS)()
        native.tfleak_pools_resident.restype = ctypes.c_int64
        native.tfleak_shortage.restype = ctypes.POINTER(ShortageReading)

    def read(self, ask_pools: bool) -> list[PoolReading]:
        """Return a reading of each pool. The next call overwrites them.

        `ask_pools` adds each pool's own statistics. That takes the pool's lock, so a forked child
        must not pass it.
        """
        return self._readings[: self._native.tfleak_read_pools(self._readings, ask_pools)]

    def resident(self) -> int:
        """Return how much of the host pools' regions is resident."""
        return int(self._native.tfleak_pools_resident())

    def shortage(self) -> ShortageReading | None:
        """Return the first request that a pool refused since the last call, which it overwrites."""
        found = self._native.tfleak_shortage()
        return found.contents if found else None
