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

# A stall is reported after the longer of a fixed time and a multiple of the longest earlier gap.
_MIN_STALL_SECONDS = 3.0
_STALL_PER_LONGEST_GAP = 2
_MAX_GAP_SECONDS = 60  # a longer gap counts as this
_SECONDS_AFTER_TRACING = 1.0
_WARM_UP_STEPS = 2  # the wait for these says nothing of the job's pace
_MAX_THREADS = 12
_MAX_FRAMES = 10
_INNERMOST_FRAMES = 3  # beyond these, only the user's frames are recorded
_cpu_time = time.process_time  # looked up now, because the job may patch it


class Stalls:
    """Detects stalls. A false one is harmless, as a report mentions only a long or a final one."""

    def __init__(self, accounts: Accounts, handlers: HandlerWatcher) -> None:
        self._handlers = handlers
        self._accounts = accounts
        self._progress: Hashable = None
        self._progress_at = 0.0
        self._longest_gap = 0.0
        self._due_after = _MIN_STALL_SECONDS  # counted from the last progress
        self._was_tracing = False  # at the last event
        # These count from the last progress or the last event, whichever came later.
        self._began = 0.0
        self._cpu_began = 0.0
        self._moves = 0  # how often the stepping thread was found at a new instruction
        self._position: Hashable = None

    def events(self, sample: Sample, innermost: FrameType | None, loops: Hashable) -> list[Event]:
        """Return a Stalled event if the job has made no progress for long enough.

        `innermost` is the frame of the thread that makes the job's steps. `loops` changes whenever
        one of that thread's loops advances.
        """
        # A loop that hangs is not helped by the calls that go on beside it.
        calls_are_progress = sample.phase is None or (self._handlers.requests and not sample.epochs)
        calls = sample.calls if calls_are_progress else None
        progress = (sample.steps, sample.rounds, sample.inner_rounds, sample.drawn, calls, loops)
        waited = sample.time - self._progress_at
        if progress != self._progress:
            self._progress = progress
            self._note_progress(sample, waited)
            return []
        position = (id(innermost.f_code), innermost.f_lasti) if innermost else None
        if position != self._position:
            self._position = position
            self._moves += 1
        if self._was_tracing and not _is_tracing(innermost):
            # The last event no longer says what the job is doing.
            self._was_tracing = False
            self._due_after = waited + _SECONDS_AFTER_TRACING
        is_held_by_tfleak = innermost is not None and frames.is_agents(innermost)
        if waited < self._due_after or is_held_by_tfleak:
            return []
        self._due_after = 2 * waited
        self._was_tracing = _is_tracing(innermost)
        stalled = Stalled(
            since=round(self._progress_at, 4),
            threads=_describe_threads(),
            stages=self._accounts.stages_at_work(),
            is_idle=self._is_idle(),
            is_tracing=self._was_tracing,
            cpu_share=round((_cpu_time() - self._cpu_began) / (sample.time - self._began), 3),
            moves=self._moves,
        )
        self._begin_measuring(sample)
        return [stalled]

    def _note_progress(self, sample: Sample, gap: float) -> None:
        self._longest_gap = max(self._longest_gap, gap) if sample.steps > _WARM_UP_STEPS else 0
        usual_gap = min(self._longest_gap, _MAX_GAP_SECONDS)
        self._due_after = max(_MIN_STALL_SECONDS, _STALL_PER_LONGEST_GAP * usual_gap)
        self._progress_at = sample.time
        self._was_tracing = False
        self._begin_measuring(sample)

    def _begin_measuring(self, sample: Sample) -> None:
        self._began = sample.time
        self._cpu_began = _cpu_time()
        self._moves = 0

    def _is_idle(self) -> bool:
        """Return whether the job is waiting for a request or a task, and is handling none."""
        with gil.pause_other_threads():
            waits = any(map(dispatchers.awaits_work, sys._current_frames().values()))
        return waits and not self._handlers.is_busy


def _is_tracing(innermost: FrameType | None) -> bool:
    """Return whether TensorFlow is turning a function into a graph in this stack."""
    return any(map(frames.is_tracer, frames.outward(innermost)))


def _describe_threads() -> list[Thread]:
    """Return the stacks of the job's threads, with the main thread's first."""
    names = threads.names()
    with gil.pause_other_threads():
        # The comprehension leaves no reference to a frame behind when the other threads go on.
        found = [_describe(names.get(id), frame) for id, frame in sys._current_frames().items()]
    return sorted(filter(None, found), key=lambda t: t.name != "MainThread")[:_MAX_THREADS]


def _describe(name: str | None, innermost: FrameType) -> Thread | None:
    """Return one thread's stack, or None if it has only the agent's frames."""
    stack = [frame for frame in frames.outward(innermost) if not frames.is_agents(frame)]
    if not stack:
        return None
    chosen = stack[:_INNERMOST_FRAMES]
    chosen += [frame for frame in stack[_INNERMOST_FRAMES:] if frames.owner(frame) == frames.USER]
    places = [frames.describe(*frames.origin(frame)) for frame in chosen[:_MAX_FRAMES]]
    if not name or name.startswith("Dummy"):
        name = "a thread of TensorFlow's"
    return Thread(UserText(name), places)
