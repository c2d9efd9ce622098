"""Takes samples at steps, on a time budget, and on a timer when no step comes."""

from __future__ import annotations

import _thread
import gc
import sys
import time
from types import FrameType
from typing import Hashable

from tfleak.agent.census import CensusTaker
from tfleak.agent.containers import Containers
from tfleak.agent.counters import Counters
from tfleak.agent.holdings import Holdings
from tfleak.agent.journal import Journal
from tfleak.agent.loops import LoopWatcher
from tfleak.agent.steps import Rhythm
from tfleak.recording.events import Sample, StepLabel, UserText
from tfleak.recording.writer import now, pace

_FASTEST_STEP_SAMPLES = 0.01
_FASTEST_TIMER = 0.05
_TIME_PER_COST = 100  # sampling takes at most one part in this many of the job's time
_LONGEST_WAIT_FOR_COST = 1.0
_WAIT_TO_BE_STOPPED = 2.0

# Taken now, as the job may patch them. Waiting for the GIL is no cost to the job, hence CPU time.
_sleep, _cpu_time = time.sleep, getattr(time, "thread_time", time.perf_counter)


class Sampler:
    def __init__(
        self,
        journal: Journal,
        counters: Counters,
        holdings: Holdings,
        census: CensusTaker,
        max_steps: int | None,
    ) -> None:
        self._journal = journal
        self._counters = counters
        self._holdings = holdings
        self._census = census
        self._max_steps = max_steps
        self._loops = LoopWatcher(journal)
        self._container_changes = journal.guard(Containers(journal).changes)
        self._label: str | None = None
        self.graph_nodes: int | None = None
        self.forget_parent()

    def forget_parent(self) -> None:
        """Start afresh. A forked child has no timer until it makes a step of its own."""
        self._steps, self._epochs = Rhythm(), Rhythm()
        self._lock = _thread.allocate_lock()
        self._began = now()
        self._last = self._interval = 0.0
        self._stepping_thread = _thread.get_ident()
        self._timer_running = self._finished = self._last_was_step = False

    @property
    def active(self) -> bool:
        return self._timer_running

    def start(self) -> None:
        self._journal.board.set_steps(self._steps.count)  # makes it, before there are two threads
        self.sample(None)
        if not self._timer_running:
            self._timer_running = True
            # Not a threading.Thread, which the job could list and would have to join.
            _thread.start_new_thread(self._journal.guard(self._run_timer), ())

    def step(self, site: Hashable, frame: FrameType) -> None:
        """`site` is None for a call that is a whole step by itself."""
        if self._label is None and (self._steps.begins_repetition(site) or site is None):
            self._count_step(frame)

    def marked_step(self, label: str, frame: FrameType) -> None:
        if self._label is None:
            self._label = label
            self._steps = Rhythm()
            self._journal.define(StepLabel(UserText(label)))
        self._count_step(frame)

    def epoch(self, site: Hashable) -> None:
        self._steps.close()
        self._epochs.count += self._epochs.begins_repetition(site) or site is None
        if site is None:
            self._epochs.close()

    def _count_step(self, frame: FrameType) -> None:
        if self._steps.count == self._max_steps:
            self._max_steps = None
            self.sample(frame)
            self._journal.board.set_at_step_limit()
            _sleep(_WAIT_TO_BE_STOPPED)
        self._steps.count += 1
        self._journal.board.set_steps(self._steps.count)
        if not self._timer_running:
            self.start()
        if self._steps.is_due() | self._epochs.is_due() or now() - self._last >= self._interval:
            self._stepping_thread = _thread.get_ident()
            self.sample(frame, at_step=True)

    def finish(self) -> None:
        self._finished = True
        if self._lock.acquire(timeout=1):  # a sample in progress ends before Python does
            self._lock.release()
        self.sample(None)

    def sample(self, frame: FrameType | None, at_step: bool = False) -> None:
        if not self._lock.acquire(False):
            return
        began = _cpu_time()
        try:
            sample = Sample(round(now(), 4), self._steps.count, self._epochs.count, at_step=at_step)
            self._record(sample, frame)
        finally:
            self._last, self._last_was_step = now(), at_step
            earned = min((_cpu_time() - began) * _TIME_PER_COST, _LONGEST_WAIT_FOR_COST)
            # It backs off by degrees, so that one slow sample leaves no gap.
            earned = min(earned, self._interval * 2)
            self._interval = max(pace(self._last - self._began, _FASTEST_STEP_SAMPLES), earned)
            self._lock.release()

    def _record(self, sample: Sample, frame: FrameType | None) -> None:
        self._loops.fill(sample, frame)
        sample.graph_nodes = self.graph_nodes
        self._counters.fill(sample)
        holdings = self._holdings.read(sample)
        containers = self._container_changes(sample) or ()
        self._journal.write(sample, *holdings, *self._census.changes(), *containers)
        if holdings:
            self._journal.board.set_largest(*self._holdings.largest())

    def _run_timer(self) -> None:
        tick = self._journal.guard(self._sample_if_stuck)
        while not self._finished:
            _sleep(max(self._interval / 2, _FASTEST_TIMER))
            tick()

    def _sample_if_stuck(self) -> None:
        stepping = (
            self._last_was_step and now() - self._last < self._interval * 1.5 + _FASTEST_TIMER
        )
        if self._finished or stepping:
            return
        collecting = gc.isenabled()
        gc.disable()  # a collection inside _current_frames can deadlock some Pythons
        try:
            frame = sys._current_frames().get(self._stepping_thread)
        finally:
            if collecting:
                gc.enable()
        self.sample(frame)
