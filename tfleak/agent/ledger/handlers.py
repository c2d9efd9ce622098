"""Reads the ledger's counts of the calls that libraries make of the user's functions."""

from __future__ import annotations

import ctypes

_MAX_HANDLERS = 256  # as in handlers.h


class HandlerReading(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "file", "line", "within", "begun", "ended", "allocated", "kept", "last_line",
            "too_quick",
        )
    )  # fmt: skip


class Handlers:
    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        self._readings = (HandlerReading * _MAX_HANDLERS)()
        native.tfleak_callers_of.restype = ctypes.c_char_p
        # Unlike the ledger's other functions, this gives up the GIL. It takes `seconds(...)`, which
        # is converted beforehand, so that the call itself allocates nothing.
        self.wait_for_wakeup = ctypes.CFUNCTYPE(None)(("tfleak_wait_for_bell", native))
        self.seconds = ctypes.c_double.from_param
        self.wake_timer = native.tfleak_ring_bell

    def read(self) -> dict[int, HandlerReading]:
        """By their numbers. Valid until the next call."""
        last = self._native.tfleak_read_handlers(self._readings)
        return {number: self._readings[number] for number in range(1, last + 1)}

    def file_of(self, reading: HandlerReading) -> str:
        return str(self._native.tfleak_file_name(reading.file).decode("utf-8", "surrogatepass"))

    def callers_of(self, number: int) -> str:
        """The ends of their files' paths, one on each line."""
        return str(self._native.tfleak_callers_of(number).decode("latin-1"))
