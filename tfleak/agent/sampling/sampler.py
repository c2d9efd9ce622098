"""Takes samples at steps, on a time budget, and on a timer when no step comes."""

from __future__ import annotations

import time
from typing import Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.python import collector, gil, threads
from tfleak.agent.sampling.pausing import Pauser
from tfleak.agent.sampling.probes import Probes
from tfleak.agent.settings import Settings
from tfleak.agent.trials.apply import Trials
from tfleak.recording.events import Sample, StepLabel, UserText
from tfleak.recording.writer import now, pace

_FASTEST_STEP_SAMPLES = 0.01
_FASTEST_TIMER = _FASTEST_POSTS = 0.05
_FASTEST_TIMER_IN_BLOCK, _TICKS_IN_A_SHORT_BLOCK = 0.001, 40
_TIME_PER_COST = 100  # sampling takes at most one part in this many of the job's time
# While memory is flat, most samples at steps are left out.
_STEPS_ALWAYS_SAMPLED, _MOST_SKIPPED, _LONGEST_GAP = 16, 3, 0.4
_LONGEST_WAIT_FOR_COST = 0.6
_WAIT_IN_CHILD = 0.1
_WAIT_FOR_OTHER_SAMPLE = 0.05

# Taken now, as the job may patch it. Waiting for the GIL is no cost to the job, hence CPU time.
_cpu_time = getattr(time, "thread_time", time.perf_counter)


class Sampler:
    def __init__(
        self, journal: Journal, probes: Probes, settings: Settings, trials: Trials | None
    ) -> None:
        self._journal = journal
        self._probes = probes
        self._max_steps, self._max_rounds = settings.max_steps, settings.max_rounds
        self._trials = trials
        self._label: str | None = None
        self._timer: threads.TimerThread | None = None
        self._in_block = settings.in_block
        self._bell = None if self._in_block else probes.bell  # a process has only the one
        self._guarded_sample = journal.guard(self._sample_if_stuck)
        self._reset()
        self._offers_stacks = not (self._in_block or settings.injected)
        if self._in_block:
            self._stepping_thread = threads.get_ident()
            probes.handlers.count_from_now()

    def forget_parent(self) -> None:
        """In a forked child. One that ends or execs at once leaves no stream."""
        self._reset()
        self._offers_stacks = False  # its descriptors may be about to change
        self._stepping_thread = threads.get_ident()
        self._timer = threads.TimerThread(self._tick, _WAIT_IN_CHILD, self._bell)

    def _reset(self) -> None:
        self._steps, self._epochs = RepetitionCounter(), RepetitionCounter()
        self._lock = threads.allocate_lock()
        self._pauser = Pauser(self._journal, self.sample_here, self._post)
        self._timer = None
        self._began = now()
        self._last = self._last_taken = self._last_posted = self._interval = 0.0
        self._skipped = 0
        self._phases_seen: set[int | None] = {None}
        self._stepping_thread = threads.MAIN_THREAD
        self._finished = self._last_was_step = False

    @property
    def active(self) -> bool:
        return self._last > 0

    @collector.paused()
    def start(self) -> None:
        self.sample(None)
        self._timer = self._timer or threads.TimerThread(self._tick, self._wait(), self._bell)

    def step(self, site: Hashable) -> None:
        """`site` is None for a call that is a whole step by itself."""
        if self._label is None and (self._steps.begins_repetition(site) or site is None):
            self._count_step()

    def marked_step(self, label: str) -> None:
        if self._label is None:
            self._label = label
            self._steps = RepetitionCounter()
            with collector.paused():
                self._journal.define(StepLabel(UserText(label)))
        self._count_step()

    def epoch(self, site: Hashable) -> None:
        self._steps.close()
        self._epochs.count += self._epochs.begins_repetition(site) or site is None
        if site is None:
            self._epochs.close()

    def _count_step(self) -> None:
        if self._steps.count == self._max_steps:
            self._max_steps = None
            self._pauser.pause(at_step_limit=True)
        elif self._pauser.is_requested:
            self._pauser.pause()
        self._steps.count += 1
        if not self._last:
            self.start()
        begins_epoch = self._epochs.is_due()
        is_due = self._steps.is_due() or begins_epoch
        if self._trials:
            self._trials.repetition(is_due, on_jobs_thread=True)
        time = now()
        if is_due or time - self._last >= self._interval:
            self._stepping_thread = threads.get_ident()
            if not self._skips(begins_epoch):
                self.sample(self._stepping_thread, at_step=True, is_due=is_due)
        if time - self._last_posted >= _FASTEST_POSTS:
            self._post()

    def _skips(self, begins_epoch: bool) -> bool:
        time, settling = now(), self._steps.count <= _STEPS_ALWAYS_SAMPLED or self._in_block
        is_overdue = self._skipped >= _MOST_SKIPPED or time - self._last_taken > _LONGEST_GAP
        if not self._probes.is_flat(settling) or is_overdue or begins_epoch:
            return False
        self._last, self._last_was_step, self._skipped = time, True, self._skipped + 1
        return True

    def finish(self) -> None:
        self._finished = True
        if self._timer:  # a sample in progress ends before Python does
            self._timer.stop()
        self._journal.status.watchdog = (0, 0)  # Python is about to free its frames
        self.sample(None)

    def sample_here(self) -> None:
        self.sample(threads.get_ident())

    def sample(self, thread: int | None, at_step: bool = False, is_due: bool = False) -> None:
        """With the loops that this thread is in."""
        # The timer may have lost the GIL in mid-sample, for as long as a quick loop lasts.
        waits = is_due and not gil.is_held()
        has_lock = self._lock.acquire(False)
        if not has_lock and waits:
            has_lock = collector.wait(self._lock.acquire, True, _WAIT_FOR_OTHER_SAMPLE)
        if not has_lock:
            return
        began, was_paused = _cpu_time(), collector.is_paused()
        try:
            collector.pause()
            self._take_sample(thread, at_step)
        finally:
            if not was_paused:
                collector.resume()
            self._last = self._last_taken = now()
            self._last_was_step, self._skipped = at_step, 0
            earned = min((_cpu_time() - began) * _TIME_PER_COST, _LONGEST_WAIT_FOR_COST)
            # It backs off by degrees, so that one slow sample leaves no gap.
            earned = min(earned, self._interval * 2)
            self._interval = max(pace(self._last - self._began, _FASTEST_STEP_SAMPLES), earned)
            self._lock.release()

    def _take_sample(self, thread: int | None, at_step: bool) -> None:
        sample = Sample(0, at_step=at_step)
        with gil.pause_other_threads():
            sample.time, sample.steps = round(now(), 4), self._steps.count
            sample.epochs = self._epochs.count
            self._probes.measure(sample, thread, self._finished)
        if sample.phase not in self._phases_seen:  # a short loop needs its share of samples
            self._phases_seen.add(sample.phase)
            self._interval = 0.0
        self._pauser.saw_phase(sample.phase, sample.steps)
        status = self._journal.status
        status.sampled_at = sample.time
        status.at_step_limit |= bool(self._max_rounds and sample.rounds > self._max_rounds)
        status.at_step_limit |= bool(self._max_steps and self._requests() >= self._max_steps)
        self._post()
        self._probes.survey(sample, is_last=self._finished)

    def _post(self) -> None:
        self._journal.status.steps = max(self._steps.count, self._requests())
        self._last_posted = now()
        self._probes.post()

    def _requests(self) -> int:
        """They are no steps of a job that has epochs, or marks its own."""
        return 0 if self._epochs.count or self._label else self._probes.handlers.requests

    def _wait(self) -> float:
        wait = max(self._interval / 2, _FASTEST_TIMER)
        if self._in_block:  # its whole loop may take less than that
            share = (now() - self._began) / _TICKS_IN_A_SHORT_BLOCK
            return min(wait, max(share, _FASTEST_TIMER_IN_BLOCK))
        return wait

    def _tick(self) -> float | None:
        self._guarded_sample()
        return None if self._finished else self._wait()

    def _sample_if_stuck(self) -> None:
        if self._offers_stacks and not self._finished:
            self._journal.dump_stacks_on_signal()
        if self._journal.status.is_paused:  # which is no stall, and must not look like one
            self._journal.status.sampled_at = now()
            self._post()
            return
        if not self._finished:
            self._pauser.check(self._steps.count, self._requests())
        stepping = (
            self._last_was_step and now() - self._last < self._interval * 1.5 + _FASTEST_TIMER
        )
        if self._finished or stepping:
            return
        if self._trials and not self._steps.count:
            self._trials.repetition(False, on_jobs_thread=False)
        self.sample(self._stepping_thread)


_MAX_SITES = 1000


class RepetitionCounter:
    """Counts a repetition each time that a call site comes round again.

    A loop that draws a batch and then calls a tf.function has two sites and makes one step.
    """

    def __init__(self) -> None:
        self.count = 0
        self._due = 1
        self._seen: set[Hashable] = set()

    def begins_repetition(self, site: Hashable) -> bool:
        begins = not self._seen or site in self._seen or len(self._seen) > _MAX_SITES
        if begins:
            self._seen.clear()
        self._seen.add(site)
        return begins

    def is_due(self) -> bool:
        """True for each of the first 64 repetitions, then ever more rarely: however fast they
        come, a trend has enough of them to go on."""
        if self.count < self._due:
            return False
        self._due = self.count + max(self.count // 32, 1)
        return True

    def close(self) -> None:
        """Whatever comes next begins a repetition."""
        self._seen.clear()
