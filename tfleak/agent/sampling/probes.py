"""Everything that one sample reads."""

from __future__ import annotations

import gc

from tfleak.agent.heap.stacks import StackWatcher
from tfleak.agent.heap.survey import Surveyor
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import Ledger
from tfleak.agent.peaks.watcher import PeakWatcher
from tfleak.agent.python import frames
from tfleak.agent.python.cleanups import Cleanups
from tfleak.agent.python.itinerary import Itinerary
from tfleak.agent.python.loops import LoopWatcher
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import Activities, ObjectCounter
from tfleak.agent.sampling.handlers import HandlerWatcher
from tfleak.agent.sampling.process_memory import MemoryCounters, anonymous_bytes
from tfleak.agent.sampling.stalls import Stalls
from tfleak.agent.tensorflow.configuration import Configuration
from tfleak.agent.tensorflow.devices import Devices
from tfleak.agent.tensorflow.tapes import Tapes
from tfleak.agent.tensorflow.traces import TraceWatcher
from tfleak.agent.tensorflow.updates import Updates
from tfleak.recording.events import Deleted, Sample
from tfleak.recording.status_file import SURGE_OFFSET

_RISE = 256 << 10
_GROWTH = (32 << 20, 16 << 20)  # of the process, which swings with its buffers, and of its lines


class Probes:
    def __init__(self, journal: Journal, ledger: Ledger | None, min_retained: int) -> None:
        self._journal = journal
        self.counters = MemoryCounters(ledger.real_allocator() if ledger else None)
        self.object_counter = ObjectCounter()
        self.accounts = Accounts(journal, ledger)
        self._devices = Devices(ledger, self.accounts)
        self._read_pools = journal.guard(self._devices.read)
        self.peaks = PeakWatcher(journal, ledger, self.accounts) if ledger else None
        self._peaks = journal.guard(self.peaks.events) if self.peaks else None
        self.bell = ledger.handlers if ledger else None
        self.handlers = HandlerWatcher(journal, ledger)
        self._stalls = Stalls(self.accounts, self.handlers)
        self._ledger = ledger
        self._holders_changed = False
        self._highest = self._settled = [0, 0]
        self._anonymous = 0  # at the last sample
        self.activities = Activities(journal, self.object_counter)
        self.traces = TraceWatcher(self.activities)
        self.tapes = Tapes()
        self.updates = Updates()
        self.graph_nodes: int | None = None
        self.itinerary = Itinerary(journal, self.object_counter.subject_of)
        self.loops = LoopWatcher(journal, self.itinerary, self.handlers.around)
        self._configuration = Configuration(self.counters.malloc)
        self._cleanups = Cleanups()
        blocks = ledger.blocks if ledger and ledger.sees_lines else None
        self.surveyor = Surveyor(journal, self.accounts, self.object_counter, blocks, min_retained)
        self._survey = journal.guard(self.surveyor.events)
        self._last_survey = journal.guard(self.surveyor.last_events)
        self._stacks = StackWatcher(ledger.stacks, self.accounts) if ledger else None
        self._follow = journal.guard(self._follow_unkept)

    def measure(self, sample: Sample, thread: int | None, is_last: bool) -> None:
        """The job must be held still."""
        frame = frames.innermost_of(thread) if thread else None
        sample.graph_nodes, sample.updates = self.graph_nodes, self.updates.count or None
        sample.full_collections = gc.get_stats()[-1]["collections"]
        self.counters.fill(sample, self._ledger.heap_bytes() if self._ledger else None)
        self._anonymous = sample.anonymous or 0
        pools = self._read_pools(sample) or ()
        self.surveyor.on_devices = self._devices.live_bytes
        holdings = self.accounts.read(sample)
        self.loops.fill(sample, frame, self.accounts.working_paths)
        handled = self.handlers.read(sample, frame)
        peaks = (self._peaks and self._peaks(sample, is_last)) or ()
        cleanups = self._cleanups.new(frame)
        watchers = (
            self.accounts.element_counts,
            self.object_counter,
            self.activities,
            self.traces,
            self.tapes,
            self._configuration,
        )
        changes = [event for watcher in watchers for event in watcher.events(sample)]
        changes += self._stalls.events(sample, frame)
        self._journal.write(sample, *pools, *holdings, *handled, *peaks, *changes, *cleanups)
        self._holders_changed |= bool(holdings)
        if any(isinstance(event, Deleted) for event in cleanups):
            self.surveyor.look_again(sample)

    def survey(self, sample: Sample, is_last: bool) -> None:
        self._journal.write(*(self._last_survey if is_last else self._survey)(sample) or ())
        self._follow(sample, is_last)

    def _follow_unkept(self, sample: Sample, is_last: bool) -> None:
        if self._stacks:
            self._stacks.follow(self.surveyor.unkept)
            self.surveyor.unkept = []
            self._journal.write(*self._stacks.events(sample, is_last))

    def is_flat(self, settling: bool) -> bool:
        """Costs a small part of a sample. Once memory has grown much it never is again, since
        analysis weighs what follows by its samples. Nor with workers, which are judged by these."""
        levels = self._levels()
        has_risen = any(level >= top + _RISE for level, top in zip(levels, self._highest))
        if has_risen:
            self._highest = [max(pair) for pair in zip(levels, self._highest)]
        if settling:
            self._settled = self._highest
        has_grown = any(
            top >= then + much for top, then, much in zip(self._highest, self._settled, _GROWTH)
        )
        has_workers = "process" in self.activities.kinds
        return levels[0] > 0 and not (settling or has_risen or has_grown or has_workers)

    def _levels(self) -> tuple[int, int]:
        """What the ledger does not see is left to the samples that are taken anyway."""
        ledger = self._ledger
        if ledger and ledger.sees_lines:
            return self._anonymous, ledger.line_bytes()
        return anonymous_bytes(), 0

    def post(self) -> None:
        self._journal.write()
        status = self._journal.status
        status.write_error = self._journal.write_error
        if self._holders_changed:
            self._holders_changed = False
            status.set_holders(self.accounts.largest())
        descriptor = status.write()
        if self._ledger:
            self._ledger.post_to(descriptor, SURGE_OFFSET)

    def forget_parent(self) -> None:
        self._stalls, self._configuration = (
            Stalls(self.accounts, self.handlers),
            Configuration(self.counters.malloc),
        )
        self.accounts.forget_parent()
        self.handlers.forget_parent()
        self.object_counter.report_all_again()
        self.surveyor.forget_parent()
        if self._stacks:
            self._stacks.forget_parent()
