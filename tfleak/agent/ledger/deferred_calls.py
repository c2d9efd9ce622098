"""Has the ledger log the hooked calls that repeat in every step, and replays them later.

A step then runs none of the agent's Python unless something is due. deferred_calls.h says when a
call counts as a repeat.
"""

from __future__ import annotations

import ctypes
from typing import Any, Callable

_CALL_NUMBER_BITS = 10  # as in deferred_calls.h
_CALL_NUMBER_MASK = (1 << _CALL_NUMBER_BITS) - 1
_NO_ROOM = -1

# Does what a listener would have done, given the id of the method's `self`, which may be dead now.
Replay = Callable[[int], object]


class DeferredCalls:
    """Keeps a `Replay` for each kind of call that the ledger logs. It is idle until `start`."""

    def __init__(self) -> None:
        self._native: ctypes.PyDLL | None = None
        self._replays: dict[int, Replay] = {}  # by the call's number

    def start(self, native: ctypes.PyDLL, catch_errors: Callable[[Any], Any]) -> None:
        """Begin to use the ledger's log. Only one agent in a process may do so."""
        self._guarded_replay = catch_errors(self.replay)  # the ledger does not keep it alive
        for name in ("tfleak_limit_deferred_steps", "tfleak_forget_deferred"):
            getattr(native, name).restype = None
        native.tfleak_start_deferring.restype = ctypes.c_bool
        native.tfleak_take_deferred.restype = ctypes.py_object
        if native.tfleak_start_deferring(ctypes.py_object(self._guarded_replay)):
            self._native = native

    def defer_repeats(self, replay: Replay, may_be_step: bool = False) -> None:
        """Let `replay` stand in for the running listener whenever this same call comes again.

        A call that `may_be_step` is deferred only within the limits from `limit_steps`.
        """
        if self._native is None:
            return
        number = self._native.tfleak_defer_repeats(may_be_step)
        if number == _NO_ROOM:
            self.forget()
        elif number:
            self._replays[number] = replay

    def limit_steps(self, count: int, seconds: float) -> None:
        """Defer at most `count` more calls that may be steps, and none after `seconds`."""
        if self._native:
            self._native.tfleak_limit_deferred_steps(count, ctypes.c_double(seconds))

    def replay(self) -> None:
        """Replay the logged calls in order. The ledger calls this before it calls any listener."""
        if self._native is None:
            return
        replays = self._replays
        for entry in memoryview(self._native.tfleak_take_deferred()).cast("Q"):
            replay = replays.get(entry & _CALL_NUMBER_MASK)
            if replay:
                replay(entry >> _CALL_NUMBER_BITS)

    def forget(self) -> None:
        """Drop the log, and have each call reach its listener again."""
        if self._native:
            self._native.tfleak_forget_deferred()
            self._replays = {}
