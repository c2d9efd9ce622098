"""The agent's own threads and locks.

They are built on `_thread`'s functions, as they were before gevent or eventlet replaced them.
`threading` is not used, because the job could list such a thread, and would have to join it.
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

# The main thread imports this module as the interpreter starts. Under `attach --inject` another
# thread does, and `injected.start` corrects this, so always read it as `threads.MAIN_THREAD`.
MAIN_THREAD = get_ident()
_set_mask: Any = getattr(sys.modules.get("_signal"), "pthread_sigmask", lambda how, numbers: ())
_BLOCK = getattr(signal, "SIG_BLOCK", 0)  # Windows has no signal masks
_UNBLOCK = getattr(signal, "SIG_UNBLOCK", 0)
_SET = getattr(signal, "SIG_SETMASK", 0)
_GLIBC_SIGNALS = range(32, getattr(signal, "SIGRTMIN", 32))  # glibc keeps these for itself
_EVERY_SIGNAL = [number for number in range(1, signal.NSIG) if number not in _GLIBC_SIGNALS]
_MAX_WAIT_SECONDS = 2.0
_native_id = getattr(sys.modules["_thread"], "get_native_id", int)  # since Python 3.8

_running: list[TimerThread] = []
_stopped_for_fork: list[TimerThread] = []


def names() -> dict[int, str]:
    """Return the names of the job's threads, by their identifiers."""
    found = {MAIN_THREAD: "MainThread"}
    active = getattr(sys.modules.get("threading"), "_active", {})
    for ident, thread in list(active.items()):
        found[ident] = thread.name
    return found


def accept_signal(number: int) -> int:
    """Unblock a signal on this thread, and return the thread's kernel id, or 0 if unknown."""
    _set_mask(_UNBLOCK, [number])
    return int(_native_id() or files.read("/proc/thread-self/stat").partition(b" ")[0] or 0)


class ReentrantLock:
    """A lock like `threading.RLock`. eventlet replaces every real RLock that it can find."""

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
        if self._owner != get_ident() and self._lock.acquire(timeout=_MAX_WAIT_SECONDS):
            self._lock.release()


class TimerThread:
    """A thread that waits and calls `tick`, over and over.

    `tick` returns the seconds to wait next, or None to end the thread. It runs with the garbage
    collector paused. With `wakeup`, the ledger can end a wait early, when a handler is called.
    """

    def __init__(
        self, tick: Callable[[], float | None], wait: float, wakeup: Handlers | None = None
    ) -> None:
        self._tick = tick
        self._wait = wait  # negative once `tick` has ended the thread
        self._wakeup = wakeup
        self._start()

    def stop(self) -> None:
        """Ask the thread to end, and wait until it has."""
        if self in _running and self._stop_requested.locked():
            self._stop_requested.release()
            if self._wakeup:
                self._wakeup.wake_timer()
            collector.wait(self._has_ended.acquire, True, _MAX_WAIT_SECONDS)

    @collector.paused()
    def _start(self) -> None:
        """Start the thread with every signal blocked. It is started again after a fork."""
        # These locks serve as events, which are set by releasing them.
        self._stop_requested = allocate_lock()
        self._has_ended = allocate_lock()
        self._stop_requested.acquire()
        self._has_ended.acquire()
        # A thread inherits its mask, so it never gets a signal that the job has blocked.
        previous_mask = _set_mask(_BLOCK, ())
        try:
            _set_mask(_BLOCK, _EVERY_SIGNAL)
            _running.append(self)
            run = functools.partial(self._run, self._stop_requested, self._has_ended)
            start_new_thread(*collector.paused_from_start(run))
        finally:
            _set_mask(_SET, previous_mask)

    def _run(self, stop_requested: Any, has_ended: Any) -> None:
        try:
            while not self._wait_for_stop(stop_requested):
                wait = self._tick()
                if wait is None:
                    self._wait = -1
                    break
                self._wait = wait
        finally:
            _running.remove(self)
            has_ended.release()

    def _wait_for_stop(self, stop_requested: Any) -> bool:
        """Wait for one interval, and return whether the thread has been asked to end."""
        if self._wakeup:
            collector.wait(self._wakeup.wait_for_wakeup, self._wakeup.seconds(self._wait))
            return bool(stop_requested.acquire(False))
        return bool(collector.wait(stop_requested.acquire, True, self._wait))


def _thread_count() -> int:
    """Return the kernel's count of this process's threads, or 0 without /proc."""
    fields = files.read("/proc/self/stat").rpartition(b")")[2].split()
    return int(fields[17]) if fields else 0  # `num_threads` in proc_pid_stat(5)


def _stop_for_fork() -> None:
    """Stop the agent's threads before a fork, if they are the only ones besides the caller.

    From 3.12, Python warns a process that forks while it has threads.
    """
    if _running and _thread_count() == 1 + len(_running):
        while _running and _running[0] not in _stopped_for_fork:
            _stopped_for_fork.append(_running[0])
            _stopped_for_fork[-1].stop()
        for _ in range(1000):  # the kernel counts a thread for a moment longer
            if _thread_count() > 1 + len(_running):
                sleep(0.0001)


def _restart_after_fork() -> None:
    while _stopped_for_fork:
        timer = _stopped_for_fork.pop()
        if timer._wait >= 0 and timer not in _running:
            timer._wait /= 2  # or a job that forks often would never be sampled
            timer._start()


def _forget_parent() -> None:
    _running.clear()
    _stopped_for_fork.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
    if sys.version_info >= (3, 12):
        os.register_at_fork(before=_stop_for_fork, after_in_parent=_restart_after_fork)
