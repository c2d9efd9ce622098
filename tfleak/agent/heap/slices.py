"""Runs a server's search of the heap on a thread of its own, in slices between its requests."""

from __future__ import annotations

from typing import Callable, Generic, TypeVar

from tfleak.agent.python import collector, threads

# A slice takes this much CPU time, and then the job runs for as long. So a request that meets a
# search takes about twice its usual time.
SLICE_SECONDS = 0.01

_Result = TypeVar("_Result")


class SlicedWork(Generic[_Result]):
    """Calls `work` on a new thread, with the job paused except while `work` calls `give_way`.

    `work` must refer to none of the job's objects then.
    """

    def __init__(self, work: Callable[[Callable[[], None]], _Result]) -> None:
        self._work = work
        self._has_begun = self._is_hurried = False
        self.is_done = False
        self.result: _Result | None = None
        self._thread = threads.TimerThread(self._run, SLICE_SECONDS)

    def finish(self) -> None:
        """Have the rest of the work done without giving way, and wait for it."""
        self._is_hurried = True
        self._thread.stop()
        if not self._has_begun:
            self._run()

    def _run(self) -> None:
        self._has_begun = True
        try:
            self.result = self._work(self._give_way)
        finally:
            self.is_done = True

    def _give_way(self) -> None:
        if not self._is_hurried:
            collector.wait(threads.sleep, SLICE_SECONDS)
