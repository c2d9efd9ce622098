"""Records where every thread is when the job stops making progress."""

from __future__ import annotations

import sys
import time
from types import FrameType
from typing import Hashable

from tfleak.agent.python import dispatchers, frames, gil, threads
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.handlers import HandlerWatcher
from tfleak.recording.events import Event, Sample, Stalled, Thread, UserText

_SHORTEST, _TIMES_THE_LONGEST_PAUSE = 3.0, 2
_AFTER_TRACING = 1.0  # seconds
_MOST_THREADS, _INNERMOST, _MOST_FRAMES = 12, 3, 10
_cpu_time = time.process_time  # taken now, as the job may patch it


class Stalls:
    """It is cheap to be wrong: a report mentions only a stall that was long, or the last thing."""

    def __init__(self, accounts: Accounts, handlers: HandlerWatcher) -> None:
        self._handlers = handlers
        self._accounts = accounts
        self._progress: Hashable = None
        self._since = 0.0
        self._longest = 0.0
        self._due = _SHORTEST
        self._was_tracing = False  # at the last event
        # Since the last progress or the last event, whichever came later.
        self._began = self._cpu_began = 0.0
        self._moves = 0
        self._position: Hashable = None

    def events(self, sample: Sample, innermost: FrameType | None, loops: Hashable) -> list[Event]:
        """Return a Stalled event if the job has made no progress for long enough.

        `innermost` is the frame of the thread that makes the job's steps. `loops` changes whenever
        one of that thread's loops advances.
        """
        # A loop that hangs is not helped by the calls that go on beside it.
        is_served = sample.phase is None or (self._handlers.requests and not sample.epochs)
        calls = sample.calls if is_served else None
        progress = (sample.steps, sample.rounds, sample.inner_rounds, sample.drawn, calls, loops)
        waited = sample.time - self._since
        if progress != self._progress:
            # The wait for the first steps says nothing of the job's pace.
            self._longest = max(self._longest, waited) if sample.steps > 2 else 0
            self._progress, self._since = progress, sample.time
            self._due = max(_SHORTEST, _TIMES_THE_LONGEST_PAUSE * min(self._longest, 60))
            self._was_tracing = False
            self._begin_measuring(sample)
            return []
        position = innermost and (id(innermost.f_code), innermost.f_lasti)
        if position != self._position:
            self._position, self._moves = position, self._moves + 1
        if self._was_tracing and not _is_tracing(innermost):
            # The last event no longer says what the job is doing.
            self._was_tracing, self._due = False, waited + _AFTER_TRACING
        is_held_by_tfleak = innermost is not None and frames.is_agents(innermost)
        if waited < self._due or is_held_by_tfleak:
            return []
        self._due, self._was_tracing = 2 * waited, _is_tracing(innermost)
        stalled = Stalled(
            since=round(self._since, 4),
            threads=_threads(),
            stages=self._accounts.stages_at_work(),
            is_idle=self._is_idle(),
            is_tracing=self._was_tracing,
            cpu_share=round((_cpu_time() - self._cpu_began) / (sample.time - self._began), 3),
            moves=self._moves,
        )
        self._begin_measuring(sample)
        return [stalled]

    def _begin_measuring(self, sample: Sample) -> None:
        self._began, self._cpu_began, self._moves = sample.time, _cpu_time(), 0

    def _is_idle(self) -> bool:
        with gil.pause_other_threads():
            waits = any(map(dispatchers.awaits_work, sys._current_frames().values()))
        return waits and not self._handlers.is_busy


def _is_tracing(innermost: FrameType | None) -> bool:
    return any(map(frames.is_tracer, frames.outward(innermost)))


def _threads() -> list[Thread]:
    names = threads.names()
    with gil.pause_other_threads():
        found = [_thread(names.get(id), frame) for id, frame in sys._current_frames().items()]
    return sorted(filter(None, found), key=lambda each: each.name != "MainThread")[:_MOST_THREADS]


def _thread(name: str | None, innermost: FrameType) -> Thread | None:
    stack = [frame for frame in frames.outward(innermost) if not frames.is_agents(frame)]
    chosen = [
        f for depth, f in enumerate(stack) if depth < _INNERMOST or frames.owner(f) == frames.USER
    ]
    places = [frames.describe(*frames.origin(frame)) for frame in chosen[:_MOST_FRAMES]]
    named = name if name and not name.startswith("Dummy") else "a thread of TensorFlow's"
    return Thread(UserText(named), places) if places else None
