"""The agent's own thread, and its locks.

They are made of `_thread`'s parts, taken before gevent or eventlet can replace them. `threading` is
never imported: the job could list such a thread, and would have to join it.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
from typing import Any, Callable

from tfleak.agent.ledger.handlers import Handlers
from tfleak.agent.python import collector, files
from tfleak.agent.python.originals import allocate_lock, get_ident, sleep, start_new_thread

__all__ = [
    "MAIN_THREAD",
    "ReentrantLock",
    "TimerThread",
    "allocate_lock",
    "get_ident",
    "names",
    "sleep",
]

MAIN_THREAD = get_ident()  # which imports this, as the interpreter starts
_set_mask: Any = getattr(sys.modules.get("_signal"), "pthread_sigmask", lambda how, numbers: ())
_BLOCK, _UNBLOCK, _SET = (getattr(signal, f"SIG_{n}", 0) for n in ("BLOCK", "UNBLOCK", "SETMASK"))
_EVERY_SIGNAL = [n for n in range(1, signal.NSIG) if not 32 <= n < getattr(signal, "SIGRTMIN", 32)]
_LONGEST_WAIT = 2.0
_native_id = getattr(sys.modules["_thread"], "get_native_id", int)  # since Python 3.8

_running: list[TimerThread] = []
_paused: list[TimerThread] = []


def names() -> dict[int, str]:
    known = getattr(sys.modules.get("threading"), "_active", {})
    return {MAIN_THREAD: "MainThread", **{id: each.name for id, each in list(known.items())}}


def accept_signal(number: int) -> int:
    """On this thread. Returns the kernel's number for the thread, or 0."""
    _set_mask(_UNBLOCK, [number])
    return int(_native_id() or files.read("/proc/thread-self/stat").partition(b" ")[0] or 0)


class ReentrantLock:
    """Not an RLock, since eventlet replaces every one of those that it can find."""

    def __init__(self) -> None:
        self._lock = allocate_lock()
        self._owner = self._depth = 0

    def __enter__(self) -> None:
        if self._owner != get_ident():
            if not self._lock.acquire(False):
                collector.wait(self._lock.acquire)
            self._owner = get_ident()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = 0
            self._lock.release()

    def wait_until_free(self) -> None:
        if self._owner != get_ident() and self._lock.acquire(timeout=_LONGEST_WAIT):
            self._lock.release()


class TimerThread:
    """A thread that calls `tick` after each wait, which a `bell` can cut short.

    `tick` returns the next wait, or None to end. It runs with the garbage collector paused.
    """

    def __init__(
        self, tick: Callable[[], float | None], wait: float, bell: Handlers | None = None
    ) -> None:
        self._tick, self._wait, self._bell = tick, wait, bell
        self._start()

    def stop(self) -> None:
        if self in _running and self._alarm.locked():
            self._alarm.release()
            if self._bell:
                self._bell.ring_bell()
            collector.wait(self._at_work.acquire, True, _LONGEST_WAIT)

    @collector.paused()
    def _start(self) -> None:
        self._alarm, self._at_work = allocate_lock(), allocate_lock()
        self._alarm.acquire()
        self._at_work.acquire()
        # A thread inherits its mask, so it never gets a signal that the job has blocked.
        usual = _set_mask(_BLOCK, ())
        try:
            _set_mask(_BLOCK, _EVERY_SIGNAL)
            _running.append(self)
            run = functools.partial(self._run, self._alarm, self._at_work)
            start_new_thread(*collector.paused_from_start(run))
        finally:
            _set_mask(_SET, usual)

    def _run(self, alarm: Any, at_work: Any) -> None:
        try:
            while not self._is_stopped_meanwhile(alarm):
                wait = self._tick()
                if wait is None:
                    self._wait = -1
                    break
                self._wait = wait
        finally:
            _running.remove(self)
            at_work.release()

    def _is_stopped_meanwhile(self, alarm: Any) -> bool:
        if self._bell:
            collector.wait(self._bell.wait_for_bell, self._bell.seconds(self._wait))
            return bool(alarm.acquire(False))
        return bool(collector.wait(alarm.acquire, True, self._wait))


def _thread_count() -> int:
    fields = files.read("/proc/self/stat").rpartition(b")")[2].split()
    return int(fields[17]) if fields else 0


def _pause_for_fork() -> None:
    """Python warns a process that forks while it has threads. If all are ours, they step aside."""
    if _running and _thread_count() == 1 + len(_running):
        while _running and _running[0] not in _paused:
            _paused.append(_running[0])
            _paused[-1].stop()
        for _ in range(1000):  # the kernel counts a thread for a moment longer
            if _thread_count() > 1 + len(_running):
                sleep(0.0001)


def _resume() -> None:
    while _paused:
        background = _paused.pop()
        if background._wait >= 0 and background not in _running:
            background._wait /= 2  # or a job that forks often would never be looked at
            background._start()


def _forget_parent() -> None:
    _running.clear()
    _paused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
    if sys.version_info >= (3, 12):
        os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume)
