"""Holds the GIL, so that the job does not run while the agent refers to its frames and objects.

Otherwise the job could fail to resize an array because the agent shares it, or have a finalizer run
on the wrong thread. Nothing that blocks may be called while the GIL is held in this way.
"""

from __future__ import annotations

import contextlib
import os
from sys import getswitchinterval, setswitchinterval
from typing import Iterator

from tfleak.agent.ledger.library import keep_gil
from tfleak.agent.python import collector
from tfleak.agent.python.originals import get_ident, sleep

_LONG_SWITCH_INTERVAL = 0.5  # seconds
_holds: list[tuple[int, contextlib.ExitStack]] = []  # the thread, and how to end the hold


def is_held() -> bool:
    """Return whether the calling thread has paused the others."""
    return bool(_holds) and _holds[-1][0] == get_ident()


@contextlib.contextmanager
def pause_other_threads(for_long: bool = False) -> Iterator[None]:
    """Hold the GIL and pause the garbage collector. Calls may nest.

    Pass `for_long` for work that may outlast Python's switch interval or make thousands of objects.
    """
    with collector.paused(), contextlib.ExitStack() as undo:
        if not is_held():
            if not collector.is_paused_here():  # or else the end of the pause lets go of the GIL
                undo.callback(keep_gil, False)
            if not collector.hold_gil() and for_long:
                _raise_switch_interval(undo)
        _add_hold(undo)
        if for_long:
            undo.enter_context(collector.paused(is_long=True))
        yield


@contextlib.contextmanager
def already_held() -> Iterator[None]:
    """Like `pause_other_threads`, for a caller that has told the ledger to keep the GIL already."""
    with collector.paused(is_long=True), contextlib.ExitStack() as undo:
        _add_hold(undo)
        yield


def _add_hold(undo: contextlib.ExitStack) -> None:
    hold = (get_ident(), undo)
    _holds.append(hold)
    undo.callback(_holds.remove, hold)


def _raise_switch_interval(undo: contextlib.ExitStack) -> None:
    """Make other threads wait longer before they demand the GIL.

    This is all that can be done without the ledger. A thread that does run can see the change.
    """
    usual = getswitchinterval()
    undo.callback(setswitchinterval, usual + 1e-7)  # Python truncates it to whole microseconds
    setswitchinterval(max(_LONG_SWITCH_INTERVAL, usual))
    collector.wait(sleep, 0.001)  # a thread that is already waiting would still interrupt


def _release_in_child() -> None:
    for _, undo in _holds[::-1]:
        undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
