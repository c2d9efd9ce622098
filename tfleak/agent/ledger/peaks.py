"""Reads what the ledger knows of each device's fullest moment."""

from __future__ import annotations

import ctypes
from types import CodeType

# These mirror labels.h and peaks.h.
NO_PURPOSE, LAYER, GRADIENT, OPTIMIZER, INITIAL_VALUE, OPTIMIZER_STATE = range(6)
ELEMENT, NOT_A_TENSOR = 6, 7
OP_SIZE = 200
_MAX_RANK, _MAX_PARTS = 8, 8192


class Label(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_int64),
        ("holder", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("layer", ctypes.c_size_t),
        *((name, ctypes.c_int16) for name in ("layer_is_inner", "shaped_later")),
        *((name, ctypes.c_int32) for name in ("purpose", "dtype", "rank")),
        ("dimensions", ctypes.c_int64 * _MAX_RANK),
        ("op", ctypes.c_char * OP_SIZE),
    )


class _Part(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_int64), ("label", Label))


class Moment(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_int64), ("count", ctypes.c_int64), ("parts", _Part * _MAX_PARTS))


class Peaks:
    """Devices are counted from 1, and 0 is the host."""

    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        self.highest, self.recent = native.tfleak_peak_bytes, native.tfleak_recent_peak_bytes
        self.highest.restype = self.recent.restype = ctypes.c_int64
        native.tfleak_peak.restype = ctypes.POINTER(Moment)
        native.tfleak_xla_plan.restype = ctypes.c_int64

    def moment(self, device: int) -> Moment:
        """Valid until the next call."""
        found: Moment = self._native.tfleak_peak(device).contents
        return found

    def lower(self, device: int, level: int, to: int) -> None:
        self._native.tfleak_lower_peak(device, ctypes.c_int64(level), ctypes.c_int64(to))

    def mark(self, code: CodeType, purpose: int, self_at: int, self_is_cell: bool) -> None:
        self._native.tfleak_mark_code(ctypes.c_void_p(id(code)), purpose, self_at, self_is_cell)

    def xla_plan(self, age: int) -> str:
        """Empty if there is none that old."""
        ask = self._native.tfleak_xla_plan
        text = ctypes.create_string_buffer(ask(age, None, ctypes.c_int64(0)))
        ask(age, text, ctypes.c_int64(len(text)))
        return text.value.decode("utf-8", "replace")


# These mirror allocators.h, shortage.h and holders.h.
MAX_DEVICES = 16
_MAX_POOLS, _NAME_SIZE = 32, 40


class PoolReading(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in (
                "live_bytes",
                "peak_bytes",
                "peak_workspace_bytes",
                "heap_bytes",
                "device",
                "in_use",
                "reserved",
                "limit",
            )
        ),
        ("name", ctypes.c_char * _NAME_SIZE),
    )


class ShortageReading(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("live_bytes", "reserved", "limit")),
        ("request", Label),
        ("moment", Moment),
    )


class Pools:
    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        self._readings = (PoolReading * _MAX_POOLS)()
        native.tfleak_pools_resident.restype = ctypes.c_int64
        native.tfleak_shortage.restype = ctypes.POINTER(ShortageReading)

    def read(self, ask_pools: bool) -> list[PoolReading]:
        """To ask a pool for its own statistics takes its lock, which a forked child must not."""
        return self._readings[: self._native.tfleak_read_pools(self._readings, ask_pools)]

    def resident(self) -> int:
        return int(self._native.tfleak_pools_resident())

    def shortage(self) -> ShortageReading | None:
        """Valid until the next call."""
        found = self._native.tfleak_shortage()
        return found.contents if found else None
