"""Loads the native ledger and reads its accounts."""

from __future__ import annotations

import ctypes
import os
import platform
import sys

_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libtfleak_ledger.so")

# These mirror holders.h and allocators.h.
_MAX_HOLDERS, _MAX_POOLS, _KIND_SIZE = 2048, 32, 40


class Reading(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in (
                "holder", "neighbour", "bytes", "peak_bytes", "queued", "peak_queued",
                "received", "received_bytes", "received_foreign_bytes",
                "iterators", "peak_iterators", "iterators_made",
            )
        ),
        ("kind", ctypes.c_char * _KIND_SIZE),
    )  # fmt: skip


class PoolReading(ctypes.Structure):
    _fields_ = (
        ("live_bytes", ctypes.c_int64),
        ("peak_bytes", ctypes.c_int64),
        ("heap_bytes", ctypes.c_int64),
        ("name", ctypes.c_char * _KIND_SIZE),
    )


class LedgerUnavailable(Exception):
    """Its text says why, as a clause."""


class Ledger:
    """Make it once TensorFlow is loaded."""

    def __init__(self, tensorflow_version: str) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise LedgerUnavailable("the ledger runs only on Linux on x86-64")
        if not os.path.exists(_PATH):
            raise LedgerUnavailable("tfleak was installed without a C compiler")
        try:
            # PyDLL keeps the GIL: every call is short, and giving it up could cost the job 5 ms.
            self._native = native = ctypes.PyDLL(_PATH)
        except OSError as error:
            raise LedgerUnavailable("the ledger's library does not load here") from error
        native.tfleak_start.restype = ctypes.c_char_p
        native.tfleak_claim.argtypes = (ctypes.c_void_p, ctypes.c_int)
        for name in ("tfleak_claim", "tfleak_elements_drawn", "tfleak_dropped_buffers"):
            getattr(native, name).restype = ctypes.c_int64
        refusal = native.tfleak_start()
        if refusal:
            raise LedgerUnavailable(
                f"the ledger cannot watch TensorFlow {tensorflow_version}, as {refusal.decode()}"
            )
        self._readings = (Reading * _MAX_HOLDERS)()
        self._pools = (PoolReading * _MAX_POOLS)()

    def open_holder(self, name: bytes) -> int | None:
        """Open an account for the datasets that carry this name."""
        return int(self._native.tfleak_open_holder(name)) or None

    def claim(self, address: int, holder: int) -> bool:
        """Charge a live tensor buffer to a holder. False if the ledger does not know the buffer."""
        return bool(self._native.tfleak_claim(address, holder) >= 0)

    def changed_holders(self) -> list[Reading]:
        """Valid until the next call."""
        return self._readings[: self._native.tfleak_read_holders(self._readings)]

    def pools(self) -> list[PoolReading]:
        return self._pools[: self._native.tfleak_read_pools(self._pools)]

    def elements_drawn(self) -> int:
        return int(self._native.tfleak_elements_drawn())

    def overflowed(self) -> bool:
        return bool(self._native.tfleak_dropped_buffers())

    def hook_new_libraries(self) -> None:
        self._native.tfleak_hook_new_libraries()
