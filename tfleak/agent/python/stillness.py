"""Keeps the job from running during a survey, which refers to its objects for a moment.

The job could otherwise find an array shared that it wants to resize, or have a finalizer run on the
wrong thread.
"""

from __future__ import annotations

import contextlib
import sys
from time import sleep
from typing import Iterator

from tfleak.agent.python.frames import collector_off

_LONGEST_HOLD = 0.5


class Stillness:
    def __init__(self) -> None:
        self._usual_interval: float | None = None

    @contextlib.contextmanager
    def held(self, on_jobs_thread: bool) -> Iterator[None]:
        self._usual_interval = sys.getswitchinterval()
        sys.setswitchinterval(max(_LONGEST_HOLD, self._usual_interval))
        try:
            if not on_jobs_thread:
                sleep(0.001)  # a thread that is already waiting would still interrupt
            with collector_off():
                yield
        finally:
            self.release()

    def release(self) -> None:
        """Also in a child that was forked meanwhile."""
        if self._usual_interval is not None:
            sys.setswitchinterval(self._usual_interval + 1e-7)  # it is cut to whole microseconds
            self._usual_interval = None
