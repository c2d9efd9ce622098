"""Reads everything that goes into one sample, and writes it to the recording."""

from __future__ import annotations

import gc

from tfleak.agent.heap.stacks import StackWatcher
from tfleak.agent.heap.survey import Surveyor
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.deferred_calls import DeferredCalls
from tfleak.agent.ledger.library import Ledger
from tfleak.agent.peaks.watcher import PeakWatcher
from tfleak.agent.python import frames
from tfleak.agent.python.cleanups import CleanupWatcher
from tfleak.agent.python.loops import LoopWatcher
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import Activities, ObjectCounter
from tfleak.agent.sampling.allocation_paths import AllocationPaths
from tfleak.agent.sampling.handlers import HandlerWatcher
from tfleak.agent.sampling.movement import Flatness, Stillness
from tfleak.agent.sampling.process_memory import MemoryCounters, has_children
from tfleak.agent.sampling.stalls import Stalls
from tfleak.agent.tensorflow.configuration import Configuration
from tfleak.agent.tensorflow.devices import Devices
from tfleak.agent.tensorflow.traces import TraceWatcher
from tfleak.agent.tensorflow.training import TapeWatcher, UpdateCounter
from tfleak.recording.events import Event, Sample, Survey
from tfleak.recording.events.raw import ClearedVariable
from tfleak.recording.status_file import SURGE_OFFSET
from tfleak.recording.writer import now

# A job that started a child this recently may be starting one in each step, and waiting for it.
_MAX_SECONDS_BETWEEN_WORKERS = 5.0


class Probes:
    """Owns the readers that contribute to a sample. `measure` says where their order matters."""

    def __init__(self, journal: Journal, ledger: Ledger | None, min_retained: int) -> None:
        self._journal = journal
        self._ledger = ledger
        self.wakeup = ledger.handlers if ledger else None

        # Memory.
        self.counters = MemoryCounters(ledger.real_allocator() if ledger else None)
        self.object_counter = ObjectCounter()
        self.accounts = Accounts(journal, ledger)
        self._holders_changed = False
        self._devices = Devices(ledger, self.accounts)
        self._read_pools = journal.catch_errors(self._devices.read)
        self.peaks = PeakWatcher(journal, ledger, self.accounts) if ledger else None
        self._read_peaks = journal.catch_errors(self.peaks.events) if self.peaks else None
        self._flatness = Flatness(ledger)
        self._stillness = Stillness()

        # What the job is doing.
        self.deferred_calls = ledger.deferred_calls if ledger else DeferredCalls()
        self.handlers = HandlerWatcher(journal, ledger)
        self._stalls = Stalls(self.accounts, self.handlers)
        self.activities = Activities(journal, self.object_counter)
        self.traces = TraceWatcher(journal, self.activities)
        self.tapes = TapeWatcher()
        self.updates = UpdateCounter()
        self.graph_nodes: int | None = None
        self.loops = LoopWatcher(journal, self.object_counter.subject_of, self.handlers.around)
        self._configuration = Configuration(self.counters.malloc)
        self._cleanups = CleanupWatcher()

        # What keeps the memory alive.
        blocks = ledger.blocks if ledger and ledger.sees_lines else None
        self.surveyor = Surveyor(
            journal, self.accounts, self.object_counter, blocks, min_retained, self._is_serving
        )
        self._survey = journal.catch_errors(self.surveyor.events)
        self._last_survey = journal.catch_errors(self.surveyor.last_events)
        self._stacks = StackWatcher(ledger.stacks, self.accounts) if ledger else None
        self._paths = AllocationPaths(ledger.library_samples, self.accounts) if ledger else None
        self._guarded_record_stacks = journal.catch_errors(self._record_native_stacks)

    def measure(self, sample: Sample, thread: int | None, is_last: bool) -> None:
        """Fill in the sample, and write it with the events for all that has changed.

        The job's other threads must be paused.
        """
        frame = frames.innermost_of(thread) if thread else None
        sample.graph_nodes = self.graph_nodes
        sample.updates = self.updates.count or None
        sample.full_collections = gc.get_stats()[-1]["collections"]
        self.counters.fill(sample, self._ledger.heap_bytes() if self._ledger else None)
        self._flatness.update(sample)

        events: list[Event] = [sample]
        # Reading the pools names the GPUs, and `accounts.read` needs those names.
        events += self._read_pools(sample) or ()  # a guarded call returns None if it fails
        self.surveyor.on_devices = self._devices.live_bytes
        holdings = self.accounts.read(sample)
        events += holdings
        if holdings and self._paths:
            events += self._paths.events(sample)
        # The loops need `working_paths`, which `accounts.read` has just set.
        events += self.loops.read(sample, frame, self.accounts.working_paths)
        events += self.handlers.read(sample, frame)
        if self._read_peaks:
            events += self._read_peaks(sample, is_last) or ()
        cleanups = self._cleanups.events(frame)
        for watcher in (
            self.accounts.element_counts,
            self.object_counter,
            self.activities,
            self.traces,
            self.tapes,
            self._configuration,
        ):
            events += watcher.events(sample)
        # This comes last, since it looks for progress in the counts that were set above.
        events += self._stalls.events(sample, frame, self.loops.progress)
        self._journal.write(*events, *cleanups)

        self._stillness.update(sample, self._devices.live_bytes)
        if holdings:
            self._holders_changed = True
        if any(isinstance(event, ClearedVariable) for event in cleanups):
            self.surveyor.look_again(sample)

    def survey(self, sample: Sample, is_last: bool) -> None:
        """Survey the heap if that is due, and write what was found."""
        survey = self._last_survey if is_last else self._survey
        began = now()
        events = survey(sample) or ()
        for event in events:
            if isinstance(event, Survey):
                event.seconds = round(now() - began, 4)
        self._journal.write(*events)
        self._guarded_record_stacks(sample, is_last)

    def _is_serving(self) -> bool:
        return self.handlers.requests > 0

    def _record_native_stacks(self, sample: Sample, is_last: bool) -> None:
        """Record where native code allocates for the growing lines that have no Python keeper."""
        if self._stacks:
            self._stacks.follow(self.surveyor.take_native_suspects())
            self._journal.write(*self._stacks.events(sample, is_last))

    def check_flatness(self, is_warming_up: bool) -> bool:
        """Update the high-water marks, and return whether a sample can be skipped.

        The check costs a small part of a sample. A job with worker processes never skips, because
        the workers are judged by its samples.
        """
        return self._flatness.check(is_warming_up) and not self._has_workers()

    def _has_workers(self) -> bool:
        """Return whether the job has child processes, or has had one lately.

        Many jobs run a command such as `git` once as they start, and have no workers.
        """
        started_at = self.activities.process_started_at
        if started_at is None:
            return False
        return now() - started_at < _MAX_SECONDS_BETWEEN_WORKERS or has_children()

    @property
    def seconds_still(self) -> float:
        """For how long memory had been still at the last sample."""
        return self._stillness.seconds

    def check_stillness(self) -> bool:
        """Return whether memory is still now."""
        return self._ledger is not None and self._stillness.check(self._ledger.line_bytes())

    def write_status(self) -> None:
        """Write the events that are waiting, and bring the status file up to date."""
        self._journal.write()
        status = self._journal.status
        status.write_error = self._journal.write_error
        if self._holders_changed:
            self._holders_changed = False
            status.set_holders(self.accounts.largest())
        descriptor = status.write()
        if self._ledger:
            self._ledger.set_status_file(descriptor, SURGE_OFFSET)

    def forget_parent(self) -> None:
        """Start again in a forked child."""
        self.deferred_calls.forget()
        self._stillness = Stillness()
        self._stalls = Stalls(self.accounts, self.handlers)
        self._configuration = Configuration(self.counters.malloc)
        self.accounts.forget_parent()
        self.handlers.forget_parent()
        self.object_counter.report_all_again()
        self.surveyor.forget_parent()
        if self._stacks:
            self._stacks.forget_parent()
        if self._paths:
            self._paths.forget_parent()
