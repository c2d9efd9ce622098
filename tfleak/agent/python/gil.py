"""Keeps the job from running while the agent refers to its frames and objects.

The job could otherwise find an array shared that it wants to resize, or have a finalizer run on the
wrong thread. Nothing that waits may be called meanwhile.
"""

from __future__ import annotations

import contextlib
import os
from sys import getswitchinterval, setswitchinterval
from typing import Iterator

from tfleak.agent.ledger.library import keep_gil
from tfleak.agent.python import collector
from tfleak.agent.python.originals import get_ident, sleep

_LONGEST_HOLD = 0.5
_holds: list[tuple[int, contextlib.ExitStack]] = []  # each with its thread


def is_held() -> bool:
    return bool(_holds) and _holds[-1][0] == get_ident()


@contextlib.contextmanager
def pause_other_threads(for_long: bool = False) -> Iterator[None]:
    """Keep the GIL and pause the garbage collector. Holds may nest."""
    with collector.paused(), contextlib.ExitStack() as undo:
        if not is_held():
            if not collector.is_paused_here():  # or else the end of the pause lets go of the GIL
                undo.callback(keep_gil, False)
            if not collector.hold_gil() and for_long:
                _make_others_patient(undo)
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


def _make_others_patient(undo: contextlib.ExitStack) -> None:
    """Without the ledger, this is all that can be done. A thread that runs can see it."""
    usual = getswitchinterval()
    undo.callback(setswitchinterval, usual + 1e-7)  # it is cut to whole microseconds
    setswitchinterval(max(_LONGEST_HOLD, usual))
    collector.wait(sleep, 0.001)  # a thread that is already waiting would still interrupt


def _release_in_child() -> None:
    for _, undo in _holds[::-1]:
        undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
