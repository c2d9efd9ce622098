"""Decides when to take a sample: at the job's steps, and on a timer when no step comes."""

from __future__ import annotations

from typing import Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.python import collector, gil, threads
from tfleak.agent.sampling.pausing import Pauser
from tfleak.agent.sampling.probes import Probes
from tfleak.agent.settings import Settings
from tfleak.agent.trials.apply import Trials
from tfleak.recording.events import Sample, StepLabel, UserText
from tfleak.recording.writer import cpu_time, now, pace

# Intervals and waits are in seconds.
_MIN_STEP_INTERVAL = 0.01
_MIN_TIMER_INTERVAL = 0.05
# The status file is written at intervals of this share of the run so far, within these limits.
_STATUS_SHARE_OF_RUN = 0.02
_MIN_STATUS_INTERVAL, _MAX_STATUS_INTERVAL = 0.05, 0.25
# The whole loop of a `watch()` block may end within one tick of the usual timer.
_MIN_TIMER_INTERVAL_IN_BLOCK = 0.001
_TICKS_IN_A_SHORT_BLOCK = 40
_FIRST_TICK_IN_CHILD = 0.1
_WAIT_FOR_OTHER_SAMPLE = 0.05

# The interval grows towards this multiple of a sample's cost, up to a limit. That aims at 1% of the
# job's time, but the samples that `RepetitionCounter` asks for are taken whatever they cost.
_INTERVAL_PER_COST = 100
_MAX_INTERVAL_FOR_COST = 0.6

# While memory is flat, most samples at steps are skipped.
_STEPS_NEVER_SKIPPED = 16
_MAX_SKIPPED_IN_A_ROW = 3
_MAX_GAP_FROM_SKIPPING = 0.4
# While memory is still, the gap between samples grows to a share of the time that it has been so.
# Steps, or else the timer's ticks, check it in between.
_GAP_SHARE_OF_STILL_TIME, _MAX_GAP_WHILE_STILL = 0.5, 1.0
_TIMER_SHARE_OF_STILL_TIME, _MAX_TIMER_INTERVAL_WHILE_STILL = 0.1, 0.3

_MAX_SITES = 1000
# The gap between the repetitions that are always sampled is their count divided by this.
_GAP_DIVISOR = 32
# The timer leaves the sampling to the steps until one is this many intervals late.
_INTERVALS_UNTIL_A_STEP_IS_LATE = 1.5


class RepetitionCounter:
    """Counts steps or epochs, by noticing when a call site is reached again.

    A loop that draws a batch and then calls a tf.function has two sites, and makes one step.
    """

    def __init__(self) -> None:
        self.count = 0
        self.next_due = 1  # the count at which `claim_sample` next returns True
        self._sites: set[Hashable] = set()  # those reached in the current repetition

    def begins_repetition(self, site: Hashable) -> bool:
        """Note a call at `site`, and return whether it is the first of a new repetition."""
        begins = not self._sites or site in self._sites or len(self._sites) > _MAX_SITES
        if begins:
            self._sites.clear()
        self._sites.add(site)
        return begins

    def end_repetition(self) -> None:
        self._sites.clear()

    def claim_sample(self) -> bool:
        """Return True once for each of the first 64 repetitions, and then ever more rarely.

        Sampling these gives a trend enough points, however fast the repetitions come.
        """
        if self.count < self.next_due:
            return False
        self.next_due = self.count + max(self.count // _GAP_DIVISOR, 1)
        return True


class Sampler:
    """Counts the job's steps and epochs, and has the probes take each sample."""

    def __init__(
        self, journal: Journal, probes: Probes, settings: Settings, trials: Trials | None
    ) -> None:
        self._journal = journal
        self._probes = probes
        self._max_steps = settings.max_steps
        self._max_iterations = settings.max_rounds
        self._may_be_stopped = settings.may_be_stopped
        self._trials = trials
        self._step_label: str | None = None  # set once the job calls `tfleak.step()`
        self._timer: threads.TimerThread | None = None
        self._in_block = settings.in_block
        # A process has only one wake-up signal, so a block leaves it to the job's own sampler.
        self._wakeup = None if self._in_block else probes.wakeup
        self._guarded_on_timer = journal.catch_errors(self._on_timer)
        self._reset()
        self._dumps_stacks = not (self._in_block or settings.injected)
        if self._in_block:
            self._stepping_thread = threads.get_ident()
            probes.handlers.count_from_now()

    def forget_parent(self) -> None:
        """Start again in a forked child. A child that exits or execs at once writes no stream."""
        self._pauser.close()
        self._reset()
        self._dumps_stacks = False  # the child may be about to change its descriptors
        self._stepping_thread = threads.get_ident()
        self._timer = threads.TimerThread(self._tick, _FIRST_TICK_IN_CHILD, self._wakeup)

    def _reset(self) -> None:
        """Set the state that belongs to one process, and so begins again after a fork."""
        self._steps = RepetitionCounter()
        self._epochs = RepetitionCounter()
        self._search_trials = RepetitionCounter()
        self._lock = threads.allocate_lock()  # held during a sample
        self._pauser = Pauser(self._journal, self.sample_here, self._write_status)
        self._timer = None
        self._began = now()
        self._interval = 0.0
        self._last_due_at = 0.0  # when a sample was last taken or skipped
        self._last_taken_at = 0.0
        self._status_due_at = 0.0
        self._idle_until = 0.0  # until then, a step that is not due by its number is only counted
        self._has_stepped = False  # since the last sample that was not taken at a step
        self._timer_can_rest = False  # it has nothing to do for as long as steps keep coming
        self._tick_due_at = 0.0  # a tick before then is for a handler's call
        self._skipped_in_a_row = 0
        self._due_skipped_in_a_row = 0  # of those, the ones that were due by their numbers
        self._phases_seen: set[int | None] = {None}
        self._stepping_thread = threads.MAIN_THREAD
        self._finished = False

    @property
    def has_started(self) -> bool:
        return self._last_due_at > 0

    @collector.paused()
    def start(self) -> None:
        """Take the first sample, and start the timer."""
        self.sample(None)
        if self._timer is None:
            self._timer = threads.TimerThread(self._tick, self._timer_interval(), self._wakeup)

    def finish(self) -> None:
        """Stop the timer, and take the last sample."""
        self._finished = True
        if self._timer:  # this waits for a sample in progress, which must end before Python does
            self._timer.stop()
        self._journal.status.watchdog = (0, 0)  # Python is about to free its frames
        self.sample(None)

    def step(self, site: Hashable) -> None:
        """Note a call that is part of a step. `site` is None if it is a whole step by itself."""
        if self._step_label is None and (self._steps.begins_repetition(site) or site is None):
            self._count_step()

    def deferred_step(self, site: Hashable) -> None:
        """Like `step`, for a call that was deferred. Nothing was due when the job made it."""
        if self._step_label is None and (self._steps.begins_repetition(site) or site is None):
            self._steps.count += 1
            self._has_stepped = True

    def marked_step(self, label: str) -> None:
        """Count a call of `tfleak.step()`. From the first of these, nothing else is a step."""
        if self._step_label is None:
            self._step_label = label
            self._steps = RepetitionCounter()
            with collector.paused():
                self._journal.define(StepLabel(UserText(label)))
        self._count_step()

    def epoch(self, site: Hashable) -> None:
        """Note a call that starts a pass over data. `site` is None if it is surely a new epoch."""
        self._probes.deferred_calls.limit_steps(0, 0)  # the epoch's first step may be due
        self._steps.end_repetition()
        if self._epochs.begins_repetition(site) or site is None:
            self._epochs.count += 1
        if site is None:
            self._epochs.end_repetition()

    def search_trial_began(self) -> None:
        """Sample what the trials of a search have left so far, before the next adds its own."""
        self._search_trials.count += 1
        if not self._last_due_at:
            self.start()
        if self._search_trials.claim_sample():
            self._stepping_thread = threads.get_ident()
            self.sample(self._stepping_thread, is_due=True)

    def _count_step(self) -> None:
        """Count a step, after pausing if the supervisor wants that, and sample if one is due."""
        if self._steps.count == self._max_steps:
            self._max_steps = None
            self._pauser.pause(at_step_limit=True)
        elif self._pauser.is_requested:
            self._pauser.pause()
        steps, epochs = self._steps, self._epochs
        steps.count += 1
        self._has_stepped = True
        is_due = steps.count >= steps.next_due or epochs.count >= epochs.next_due
        if is_due or self._trials or now() >= self._idle_until:
            self._attend_to_step()
        if not (self._trials or self._may_be_stopped or self._max_steps):  # these see every step
            until_due = steps.next_due - steps.count - 1
            self._probes.deferred_calls.limit_steps(until_due, self._idle_until - now())

    def _attend_to_step(self) -> None:
        """Do whatever is due at this step, and work out when something next will be."""
        if not self._last_due_at:
            self.start()
        begins_epoch = self._epochs.claim_sample()
        is_due = self._steps.claim_sample() or begins_epoch
        if self._trials:
            self._trials.repetition(is_due, on_jobs_thread=True)
        time = now()
        if is_due or time - self._last_due_at >= self._interval:
            self._stepping_thread = threads.get_ident()
            if not self._skip_if_flat(is_due, begins_epoch):
                self.sample(self._stepping_thread, at_step=True, is_due=is_due)
            if self._wakeup and self._timer_can_rest:
                self._wakeup.postpone_timer(self._wakeup.seconds(self._patience()))
        if time >= self._status_due_at:
            self._write_status()
        self._idle_until = min(self._last_due_at + self._interval, self._status_due_at)

    def _skip_if_flat(self, is_due: bool, begins_epoch: bool) -> bool:
        """Skip this step's sample if it would show nothing new. Return whether it was skipped."""
        time = now()
        is_warming_up = self._steps.count <= _STEPS_NEVER_SKIPPED or self._in_block
        # `check_flatness` comes first, as it must see every level to keep its high-water marks.
        if not self._probes.check_flatness(is_warming_up) or begins_epoch:
            return False
        gap = time - self._last_taken_at
        is_overdue = self._skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW or gap > _MAX_GAP_FROM_SKIPPING
        if is_overdue and not self._can_wait_longer(gap, is_due):
            return False
        self._last_due_at = time
        self._skipped_in_a_row += 1
        if is_due:
            self._due_skipped_in_a_row += 1
        return True

    def _can_wait_longer(self, gap: float, is_due: bool) -> bool:
        """Return whether memory has been still for so long that an overdue sample can wait."""
        if is_due and self._due_skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            return False  # a trend needs these points, however fast the steps come
        while_still = self._probes.seconds_still * _GAP_SHARE_OF_STILL_TIME
        return gap < min(while_still, _MAX_GAP_WHILE_STILL) and self._probes.check_stillness()

    def sample_here(self) -> None:
        """Take a sample that records the loops of the calling thread."""
        self.sample(threads.get_ident())

    def sample(self, thread: int | None, at_step: bool = False, is_due: bool = False) -> None:
        """Take a sample that records the loops of `thread`, unless another is in progress."""
        has_lock = self._lock.acquire(False)
        if not has_lock and is_due and not gil.is_held():
            # The timer may have lost the GIL in mid-sample, for as long as a quick loop lasts.
            has_lock = collector.wait(self._lock.acquire, True, _WAIT_FOR_OTHER_SAMPLE)
        if not has_lock:
            return
        began = cpu_time()
        was_paused = collector.is_paused()
        try:
            collector.pause()
            self._take_sample(thread, at_step)
        finally:
            if not was_paused:
                collector.resume()
            self._last_due_at = self._last_taken_at = now()
            self._has_stepped = at_step
            self._skipped_in_a_row = self._due_skipped_in_a_row = 0
            self._idle_until = 0.0  # the interval may have changed
            self._interval = self._next_interval(cpu_time() - began)
            self._lock.release()

    def _next_interval(self, cost: float) -> float:
        """Return the seconds until the next sample, given the CPU time that the last one took."""
        for_cost = min(cost * _INTERVAL_PER_COST, _MAX_INTERVAL_FOR_COST)
        # Back off by degrees, so that one slow sample leaves no gap.
        for_cost = min(for_cost, self._interval * 2)
        return max(pace(self._last_taken_at - self._began, _MIN_STEP_INTERVAL), for_cost)

    def _take_sample(self, thread: int | None, at_step: bool) -> None:
        """Measure with the other threads paused, update the status file, and survey if due."""
        sample = Sample(0, at_step=at_step)
        with gil.pause_other_threads():
            self._probes.deferred_calls.limit_steps(0, 0)  # the interval may change
            self._probes.deferred_calls.replay()
            sample.time = round(now(), 4)
            sample.steps = self._steps.count
            sample.epochs = self._epochs.count
            self._probes.measure(sample, thread, self._finished)
        if sample.phase not in self._phases_seen:  # a short loop needs its share of samples
            self._phases_seen.add(sample.phase)
            self._interval = 0.0
        self._pauser.saw_phase(sample.phase, sample.steps)
        status = self._journal.status
        status.sampled_at = sample.time
        if self._max_iterations and sample.rounds > self._max_iterations:
            status.at_step_limit = True
        if self._max_steps and self._requests_as_steps() >= self._max_steps:
            status.at_step_limit = True
        self._write_status()
        self._probes.survey(sample, is_last=self._finished)

    def _write_status(self) -> None:
        self._journal.status.steps = max(self._steps.count, self._requests_as_steps())
        time = now()
        interval = min((time - self._began) * _STATUS_SHARE_OF_RUN, _MAX_STATUS_INTERVAL)
        self._status_due_at = time + max(interval, _MIN_STATUS_INTERVAL)
        self._probes.write_status()

    def _requests_as_steps(self) -> int:
        """Return the requests served, or 0 for a job that has epochs or marks its own steps."""
        if self._epochs.count or self._step_label:
            return 0
        return self._probes.handlers.requests

    def _timer_interval(self) -> float:
        interval = max(self._interval / 2, _MIN_TIMER_INTERVAL)
        if self._in_block:
            share_of_age = (now() - self._began) / _TICKS_IN_A_SHORT_BLOCK
            interval_in_block = max(share_of_age, _MIN_TIMER_INTERVAL_IN_BLOCK)
            return min(interval, interval_in_block)
        if self._may_be_stopped:  # it must answer the supervisor promptly
            return interval
        while_still = self._probes.seconds_still * _TIMER_SHARE_OF_STILL_TIME
        return max(interval, min(while_still, _MAX_TIMER_INTERVAL_WHILE_STILL))

    def _patience(self) -> float:
        """Return for how long after a step's sample the timer waits for the next one."""
        return self._interval * _INTERVALS_UNTIL_A_STEP_IS_LATE + _MIN_TIMER_INTERVAL

    def _tick(self) -> float | None:
        self._guarded_on_timer()
        interval = self._timer_interval()
        self._tick_due_at = now() + interval
        return None if self._finished else interval

    def _on_timer(self) -> None:
        """Answer the supervisor, and take a sample unless the job's steps are taking them."""
        if self._dumps_stacks and not self._finished:
            self._journal.dump_stacks_on_signal()
        if self._journal.status.is_paused:  # a pause must not look like a stall
            self._journal.status.sampled_at = now()
            self._write_status()
            return
        if self._may_be_stopped and not self._finished:
            self._pauser.poll(self._steps.count, self._requests_as_steps())
        is_stepping = self._has_stepped and now() < self._last_due_at + self._patience()
        self._timer_can_rest = is_stepping and not self._may_be_stopped
        if self._finished or is_stepping:
            return
        if self._trials and not self._steps.count:
            self._trials.repetition(False, on_jobs_thread=False)
        time = now()
        is_due = time < self._tick_due_at or self._may_be_stopped or self._in_block
        if is_due or not self._can_wait_longer(time - self._last_taken_at, is_due=False):
            self.sample(self._stepping_thread)
