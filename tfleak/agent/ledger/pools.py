"""Reads the ledger's view of TensorFlow's memory pools."""

from __future__ import annotations

import ctypes

from tfleak.agent.ledger.peaks import Label, Moment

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


class Shortage(ctypes.Structure):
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
        native.tfleak_shortage.restype = ctypes.POINTER(Shortage)

    def read(self, ask_pools: bool) -> list[PoolReading]:
        """To ask a pool for its own statistics takes its lock, which a forked child must not."""
        return self._readings[: self._native.tfleak_read_pools(self._readings, ask_pools)]

    def resident(self) -> int:
        return int(self._native.tfleak_pools_resident())

    def shortage(self) -> Shortage | None:
        """Valid until the next call."""
        found = self._native.tfleak_shortage()
        return found.contents if found else None
