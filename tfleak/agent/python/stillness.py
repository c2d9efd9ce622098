"""Keeps the job from running while the agent refers to its frames and objects.

The job could otherwise find an array shared that it wants to resize, or the collector off, or have
a finalizer run on the wrong thread. Nothing that waits may be called meanwhile.
"""

from __future__ import annotations

import contextlib
import os
from gc import disable, enable, isenabled
from sys import getswitchinterval, setswitchinterval
from time import sleep
from typing import Iterator

from tfleak.agent.ledger.library import keep_gil, reserve_gil
from tfleak.agent.python.threads import get_ident

_LONGEST_HOLD = 0.5
_holds: list[tuple[int, contextlib.ExitStack]] = []  # each with its thread


def is_held() -> bool:
    return bool(_holds) and _holds[-1][0] == get_ident()


@contextlib.contextmanager
def held(collecting: bool = False, for_long: bool = False) -> Iterator[None]:
    """A collection is harmless on the job's own thread, unless objects are being counted."""
    is_outermost, hold = not is_held(), (get_ident(), contextlib.ExitStack())
    with hold[1] as undo:
        if is_outermost:
            undo.callback(keep_gil, False)
            is_kept = keep_gil(True)
            if is_kept and not collecting:  # a finalizer may want to wait for another thread
                reserve_gil()
            elif not is_kept and for_long:
                _make_others_patient(undo)
        _holds.append(hold)
        undo.callback(_holds.remove, hold)
        if not collecting and isenabled():
            undo.callback(enable)
            disable()
        yield


def _make_others_patient(undo: contextlib.ExitStack) -> None:
    """Without the ledger, this is all that can be done. A thread that runs can see it."""
    usual = getswitchinterval()
    undo.callback(setswitchinterval, usual + 1e-7)  # it is cut to whole microseconds
    setswitchinterval(max(_LONGEST_HOLD, usual))
    sleep(0.001)  # a thread that is already waiting would still interrupt


def _release_in_child() -> None:
    for _, undo in _holds[::-1]:
        undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
