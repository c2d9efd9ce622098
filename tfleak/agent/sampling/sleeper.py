"""Waits, in a process that has no TensorFlow, until there is something worth watching."""

from __future__ import annotations

import _thread
import sys
from time import sleep
from typing import Callable

_SECONDS_BETWEEN_LOOKS = 0.05
_GROWTH = 6 << 20
_LOOKS_AT_THE_JOB_ITSELF = 3


def wake_when_due(held: Callable[[], int], is_the_job: bool, wake: Callable[[], object]) -> None:
    """A child is watched once it has grown, and the job's own process once it has run a while."""

    def wait(start: int) -> None:
        looks = 0
        while "tensorflow" not in sys.modules:
            has_grown, has_run = held() - start >= _GROWTH, looks >= _LOOKS_AT_THE_JOB_ITSELF
            if (has_grown and is_the_job) or (
                (has_grown or (is_the_job and has_run)) and _is_settled()
            ):
                wake()
                return
            sleep(_SECONDS_BETWEEN_LOOKS)
            looks += 1

    _thread.start_new_thread(wait, (held(),))


def _is_settled() -> bool:
    """No import is under way. It may lead to TensorFlow; and in a child, to wake is to import, and
    two threads that import can be handed a half-made module."""
    return not getattr(sys.modules.get("_frozen_importlib"), "_module_locks", None)
