"""Reads the ledger's counts of handlers' calls.

A handler is a function of the user's that a library calls, as a web server does for each request.
"""

from __future__ import annotations

import ctypes

from tfleak.agent.ledger.layouts import int64_fields

_MAX_HANDLERS = 256  # as in handlers.h


class HandlerReading(ctypes.Structure):
    """Mirrors `struct handler_reading` in handlers.h."""

    _fields_ = int64_fields("file line within begun ended allocated kept last_line too_quick")


class Handlers:
    """Reads each handler's counts, and lets the timer thread sleep until a handler is called."""

    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        self._readings = (HandlerReading * _MAX_HANDLERS)()
        native.tfleak_callers_of.restype = ctypes.c_char_p
        # Unlike the ledger's other functions, this gives up the GIL. It takes `seconds(...)`, which
        # is converted beforehand, so that the call itself allocates nothing.
        self.wait_for_wakeup = ctypes.CFUNCTYPE(None)(("tfleak_wait_for_wakeup", native))
        self.seconds = ctypes.c_double.from_param
        self.postpone_timer = native.tfleak_postpone_timer  # it takes `seconds(...)` too
        self.wake_timer = native.tfleak_wake_timer

    def read(self) -> dict[int, HandlerReading]:
        """Return each handler's reading by its number. The next call overwrites the readings."""
        last = self._native.tfleak_read_handlers(self._readings)
        return {number: self._readings[number] for number in range(1, last + 1)}

    def file_of(self, reading: HandlerReading) -> str:
        return str(self._native.tfleak_file_name(reading.file).decode("utf-8", "surrogatepass"))

    def callers_of(self, number: int) -> str:
        """Return the ends of the paths of the library files that call a handler, one on a line."""
        return str(self._native.tfleak_callers_of(number).decode("latin-1"))
