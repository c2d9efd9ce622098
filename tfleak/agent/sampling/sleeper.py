"""Waits, in a process that has no TensorFlow, until there is something worth watching."""

from __future__ import annotations

import itertools
import sys
from typing import Callable

from tfleak.agent.ledger.library import Ledger
from tfleak.agent.python.dispatchers import has_requests
from tfleak.agent.python.threads import TimerThread

_SECONDS_BETWEEN_LOOKS = 0.05
_GROWTH = 6 << 20
_LOOKS_AT_THE_JOB_ITSELF = 3


def wake_when_due(ledger: Ledger | None, is_the_job: bool, wake: Callable[[], object]) -> None:
    """A child is watched once it has grown or served a request, and the job's own process once it
    has run a while."""
    held = ledger.line_bytes if ledger else int

    start, looks = held(), itertools.count(1)

    def look() -> float | None:
        if "tensorflow" in sys.modules:
            return None
        has_grown, has_run = held() - start >= _GROWTH, next(looks) >= _LOOKS_AT_THE_JOB_ITSELF
        is_due = has_grown or (is_the_job and has_run) or (ledger and has_requests(ledger.handlers))
        if is_due and ((has_grown and is_the_job) or _is_settled()):
            wake()
            return None
        return _SECONDS_BETWEEN_LOOKS

    TimerThread(look, _SECONDS_BETWEEN_LOOKS)


def _is_settled() -> bool:
    """No import is under way. It may lead to TensorFlow, which then starts the watch."""
    return not getattr(sys.modules.get("_frozen_importlib"), "_module_locks", None)
