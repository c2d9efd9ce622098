"""Analyses the recording of a running job in a forked copy of tfleak.

A thread would share the GIL with the supervisor's polls, could not be stopped, and would keep its
memory. A new interpreter would spend a second on imports. A fork has none of these costs.
"""

import contextlib
import gc
import importlib
import os
import pickle
import select
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

# Each fork would otherwise import these again.
_ANALYSIS_MODULES = (
    "session.interim",
    "resolve.call_sites",
    "resolve.keepers",
    "resolve.library_paths",
    "resolve.loops",
    "resolve.pending_work",
    "resolve.peaks.naming",
    "resolve.peaks.unrolled_loops",
    "render.terminal",
    "render.markdown",
    "render.text",
    "render.brief",
)
_CHECK_SECONDS = 0.02  # an analysis allocates only a few MiB in this time
_MAX_SECONDS = 600  # a child that has deadlocked, or hangs on a network mount, is ended then
_READ_BYTES = 1 << 16
_FIRST_OOM_VICTIM = "1000"  # see oom_score_adj in proc(5)

Result = TypeVar("Result")


def import_analysis_modules() -> None:
    """Import what is needed to make a report. An error is shown when the report is made."""
    for name in _ANALYSIS_MODULES:
        with contextlib.suppress(Exception):
            importlib.import_module(f"tfleak.{name}")
    with contextlib.suppress(Exception):
        from tfleak.render.pages import compile_templates

        compile_templates()


@dataclass(frozen=True)
class Cost:
    """What one analysis cost, whether or not it succeeded."""

    cpu_seconds: float
    peak_bytes: int  # resident, including the pages that the child shares with tfleak
    ended_at: float  # by time.monotonic()


class BackgroundAnalysis(Generic[Result]):
    """Runs one analysis at a time, and passes each result to `receive` on a thread of its own.

    An analysis that fails has no result. Its error will happen again when the final report is
    made, and is shown then. One that is running is killed as soon as `must_stop` returns True.
    """

    def __init__(
        self, receive: Callable[[Result], None], must_stop: Callable[[], bool] = lambda: False
    ) -> None:
        self.last_cost: Cost | None = None
        self._receive = receive
        self._must_stop = must_stop
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._receiving = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, analyse: Callable[[], Result]) -> None:
        """Begin to call `analyse`, and return at once. Its result must be picklable."""
        thread = threading.Thread(target=self._run, args=(analyse,), daemon=True)
        with contextlib.suppress(RuntimeError):  # the limit on threads has been reached
            thread.start()
            self._thread = thread

    def close(self) -> None:
        """Abandon the analysis that is running, if any. `receive` is not called after this."""
        with self._receiving:
            self._is_closed = True

    def _run(self, analyse: Callable[[], Result]) -> None:
        began = time.thread_time()
        child_seconds, peak_bytes = 0.0, 0
        with contextlib.suppress(Exception):
            import_analysis_modules()
            began = time.thread_time()  # the final report needs those imports anyway
            if hasattr(os, "fork"):
                data, child_seconds, peak_bytes = _call_in_fork(analyse, self._should_give_up)
                result = pickle.loads(data)  # raises if the child failed, or was killed
            else:
                result = analyse()
            with self._receiving:
                if not self._is_closed:
                    self._receive(result)
        cpu_seconds = child_seconds + time.thread_time() - began
        self.last_cost = Cost(cpu_seconds, peak_bytes, time.monotonic())

    def _should_give_up(self) -> bool:
        return self._is_closed or self._must_stop()


def _call_in_fork(
    function: Callable[[], object], should_give_up: Callable[[], bool]
) -> tuple[bytes, float, int]:
    """Return the pickled result of a call in a child process, its CPU time and its peak bytes."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        try:
            with warnings.catch_warnings():
                # Python warns about other threads, but the child uses nothing that they lock.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                _be_the_child(function, writer)
        finally:
            os.close(writer)
        chunks = []
        try:
            waiting = select.poll()
            waiting.register(pipe, select.POLLIN)
            while not should_give_up():
                if waiting.poll(_CHECK_SECONDS * 1000):
                    chunks.append(pipe.read(_READ_BYTES))
                    if not chunks[-1]:
                        break
        finally:
            os.kill(pid, signal.SIGKILL)
            _, _, usage = os.wait4(pid, 0)
    peak_bytes = usage.ru_maxrss if sys.platform == "darwin" else usage.ru_maxrss * 1024
    return b"".join(chunks), usage.ru_utime + usage.ru_stime, peak_bytes


def _be_the_child(function: Callable[[], object], writer: int) -> NoReturn:
    """Write the function's pickled result to a pipe, and exit without tfleak's clean-up."""
    try:
        gc.freeze()  # a collection would copy every page that is shared with the parent
        # The signals of tfleak's process group are meant for the job.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGALRM})
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MAX_SECONDS)
        _release_descriptors(except_for=writer)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text(_FIRST_OOM_VICTIM)
        with open(writer, "wb") as pipe:
            pipe.write(pickle.dumps(function()))
    finally:
        os._exit(0)


def _release_descriptors(except_for: int) -> None:
    """Point inherited descriptors at /dev/null, so that nobody waits for this process to end.

    Closing them would let new files take numbers that inherited objects still use.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor not in (except_for, null):
            os.dup2(null, descriptor)
