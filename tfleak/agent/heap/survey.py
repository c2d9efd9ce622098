"""Surveys the heap when that is due, and returns the events that say what keeps the memory."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, deque
from typing import Hashable, Mapping, NamedTuple

from tfleak.agent.heap import edges, keepers
from tfleak.agent.heap.classes import Classes, is_users_module, module_globals
from tfleak.agent.heap.containers import FactRecorder
from tfleak.agent.heap.origins import LedgerOrigins, Origins, TracedOrigins
from tfleak.agent.heap.schedule import Schedule
from tfleak.agent.heap.tree import Tree
from tfleak.agent.heap.walk import GARBAGE, Search, Walk, objects_to_seek
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.blocks import Blocks
from tfleak.agent.python import gil
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.agent.sampling.process_memory import peak_resident_bytes
from tfleak.recording.events import Event, Keeper, Sample, Survey
from tfleak.recording.writer import cpu_time, now

_WORTH_A_SEARCH = 10 << 20  # bytes for which the walk found no keeper
_MAX_PYTHON_BLOCKS = 6_000_000  # a search takes time for each, so a larger heap is not searched
# Without the ledger, tracemalloc runs for this many iterations before a survey, within these times.
_TRACED_ITERATIONS, _SHORTEST_TRACING, _LONGEST_TRACING = 3, 0.05, 0.5
# Without the ledger, the process's growth counts after this many iterations of a phase, and its
# size is the lowest of this many samples.
_WARM_UP_ITERATIONS, _FLOOR_SAMPLES = 3, 3
_MAX_IDS = 2000


class _Tracing(NamedTuple):
    """A period in which tracemalloc runs."""

    origins: TracedOrigins
    start_time: float
    start_progress: int


class Surveyor:
    """Makes the surveys of one process. `blocks` is None if the ledger does not see lines."""

    def __init__(
        self,
        journal: Journal,
        accounts: Accounts,
        object_counter: ObjectCounter,
        blocks: Blocks | None,
        min_retained: int,
    ) -> None:
        self._journal = journal
        self._accounts = accounts
        self._object_counter = object_counter
        self._blocks = blocks
        self._min_retained = min_retained
        self._schedule = Schedule(min_retained // 3)
        self._keeper_ids: dict[Hashable, int] = {}
        self._mentions_by_name: dict[str, list[str]] = {}
        self._phase_starts: dict[int | None, int] = {}
        self._recent_sizes: deque[int] = deque(maxlen=_FLOOR_SAMPLES)
        self._searched_bytes: dict[int, int] = {}  # what the last search looked for, by account
        self._sought_subjects: set[int | None] = set()
        self._tracing: _Tracing | None = None
        self.on_devices = 0  # the live bytes of all GPUs
        self.wanted_at_end = False  # if true, there is a last survey however little has grown
        self.growing_without_keeper: list[int] = []  # the ids of such accounts, largest first

    def events(self, sample: Sample) -> list[Event]:
        """Survey the heap if that is due. Call this at every sample."""
        self._update_schedule(sample)
        if not self._schedule.is_due():
            return []
        origins = self._origins(sample)
        if origins is None:
            return []
        began = cpu_time()
        try:
            with gil.pause_other_threads(for_long=True):
                return self._survey(origins, may_search=True)
        finally:
            self.close()
            self._schedule.surveyed(cpu_time() - began)

    def look_again(self, sample: Sample) -> None:
        """Ask for a survey after a `del`, if the job has enough memory for that to matter."""
        if (sample.line_bytes or 0) + (sample.stage_bytes or 0) >= self._min_retained:
            self._schedule.request()

    def last_events(self, sample: Sample) -> list[Event]:
        """Survey the heap at exit, for the final sizes of what was still growing.

        There is no search, since whatever the job's functions had is garbage by now.
        """
        self.close()
        self._update_schedule(sample)
        if not (self.wanted_at_end or (self._blocks and self._schedule.growing())):
            return []
        with gil.pause_other_threads(for_long=True):
            origins = LedgerOrigins(self._blocks, self._accounts) if self._blocks else Origins()
            return self._survey(origins, may_search=False)

    def forget_parent(self) -> None:
        self.close()

    def close(self) -> None:
        """Stop tracemalloc, if it is running for a survey."""
        if self._tracing:
            self._tracing.origins.close()
            self._tracing = None

    def _update_schedule(self, sample: Sample) -> None:
        progress = sample.steps + sample.rounds + sample.inner_rounds
        in_tensorflow = self._accounts.places_mostly_in_tensorflow()
        sizes = self._accounts.lines_by_place() if self._blocks else self._process_size(sample)
        self._schedule.update(sizes, self._blocks is not None, progress, in_tensorflow)

    def _process_size(self, sample: Sample) -> dict[Hashable, int]:
        """Return {phase: bytes in use} for the whole process, or {} while the phase warms up."""
        progress = sample.steps + sample.rounds
        phase_start = self._phase_starts.setdefault(sample.phase, progress)
        if progress < phase_start + _WARM_UP_ITERATIONS:
            self._recent_sizes.clear()
            return {}
        resident = sample.anonymous or peak_resident_bytes()
        self._recent_sizes.append(resident - (sample.heap_free or 0) + self.on_devices)
        # The lowest counts, since an epoch's buffers fill before the last one's are freed.
        return {sample.phase: min(self._recent_sizes)}

    def _origins(self, sample: Sample) -> Origins | None:
        """Return the source of objects' lines, or None while tracemalloc has yet to see enough."""
        if self._blocks:
            return LedgerOrigins(self._blocks, self._accounts)
        progress = sample.steps + sample.rounds
        if self._tracing is None:
            if _job_imports_tracemalloc():  # if it started tracing meanwhile, we would stop that
                return Origins()
            self._tracing = _Tracing(TracedOrigins(self._journal.new_id), now(), progress)
        seconds = now() - self._tracing.start_time
        has_iterated = progress >= self._tracing.start_progress + _TRACED_ITERATIONS
        if (has_iterated and seconds >= _SHORTEST_TRACING) or seconds >= _LONGEST_TRACING:
            return self._tracing.origins
        return None

    def _survey(self, origins: Origins, may_search: bool) -> list[Event]:
        survey = Survey(complete=False)
        if self._tracing:  # before the survey allocates anything itself
            survey.traced_bytes = self._tracing.origins.gained()
            survey.traced_since = round(self._tracing.start_time, 4)
        classes, scopes = Classes(), edges.find_scopes(_users_modules())
        recorder = FactRecorder(classes, scopes, self._mentions_by_name)
        with contextlib.closing(Tree(classes, origins)) as tree:
            survey.complete = Walk(tree, self._object_counter.subject_of).run(scopes)
            events = self._describe_keepers(tree, recorder, {})

        missing = self._accounts_to_search(events, classes) if may_search else []
        if self._blocks and missing:
            with contextlib.closing(Tree(classes, origins)) as tree:
                search = Search(tree, scopes, self._object_counter)
                search.run(self._blocks, missing, sum(map(self._accounts.level, missing)))
                if search.has_run:
                    self._note_search(survey, search, missing, origins)
                walked = {event.id: event for event in events if isinstance(event, Keeper)}
                events += self._describe_keepers(tree, recorder, walked)
                if search.garbage:
                    garbage = keepers.describe_garbage(tree, search.garbage)
                    garbage.id = self._keeper_id(GARBAGE)
                    events.append(garbage)

        growing = self._accounts.accounts_at(self._schedule.growing())
        unexplained = self._bytes_without_keeper(events).keys() & growing
        self.growing_without_keeper = sorted(unexplained, key=self._accounts.level, reverse=True)
        return [*origins.new_lines, survey, *events]

    def _note_search(
        self, survey: Survey, search: Search, accounts: list[int], origins: Origins
    ) -> None:
        """Record in the survey which lines a search looked for, and which of them it found."""
        survey.scanned_native = search.has_scanned_native_memory
        for account_id in sorted(accounts):
            line = origins.lines.get(account_id)
            if line:
                survey.searched.append(line)
                if search.bytes_found[account_id] > self._accounts.level(account_id) // 2:
                    survey.reached.append(line)

    def _describe_keepers(
        self, tree: Tree, recorder: FactRecorder, walked: Mapping[int, Keeper]
    ) -> list[Event]:
        """Return the events for a tree's keepers. Those that the walk found only gain lines."""
        events: list[Event] = []
        described: dict[int, Keeper] = {}
        for found in keepers.find(tree):
            keeper, name = found.keeper, found.keeper.reference
            keeper.id = self._keeper_id((name.scope, name.owner, name.instance, name.expression))
            if keeper.id in described:  # the same attribute of two objects, say
                keepers.merge(described[keeper.id], keeper)
            elif keeper.id in walked:  # the walk's sample of it missed these lines
                keepers.add_search_result(walked[keeper.id], keeper)
            else:
                described[keeper.id] = keeper
                files = [file for line in keeper.lines for file in tree.origins.files[int(line)]]
                events.append(keeper)
                events += recorder.events(found, files)
        return events

    def _bytes_without_keeper(self, events: list[Event]) -> dict[int, int]:
        """Return the bytes that no keeper has, for each account where that is more than half."""
        kept: Counter[str] = Counter()
        for event in events:
            if isinstance(event, Keeper):
                kept.update(event.lines)
        missing = {}
        for account_id, line in self._accounts.line_accounts().items():
            level = self._accounts.level(account_id)
            if kept[str(line)] < level // 2:
                missing[account_id] = level - kept[str(line)]
        return missing

    def _accounts_to_search(self, events: list[Event], classes: Classes) -> list[int]:
        """Return the accounts for which the whole heap is worth searching after this walk."""
        if not self._blocks or sys.getallocatedblocks() > _MAX_PYTHON_BLOCKS:
            return []
        missing = self._bytes_without_keeper(events)
        # The same memory is not searched for twice: it counts again only once it has doubled.
        new_bytes = 0
        for account_id, size in missing.items():
            new_bytes += max(size - 2 * self._searched_bytes.get(account_id, 0), 0)
        # An earlier search may have come before graphs or models began to pile up.
        piles = set(objects_to_seek(self._object_counter, classes).values())
        if piles - self._sought_subjects:
            new_bytes = sum(missing.values())
        if new_bytes < _WORTH_A_SEARCH:
            return []
        self._sought_subjects |= piles
        self._searched_bytes.update(missing)
        return list(missing)

    def _keeper_id(self, key: Hashable) -> int:
        if len(self._keeper_ids) >= _MAX_IDS:
            self._keeper_ids.clear()
            self._mentions_by_name.clear()
        if key not in self._keeper_ids:
            self._keeper_ids[key] = self._journal.new_id()
        return self._keeper_ids[key]


def _users_modules() -> list[str]:
    return [name for name in list(sys.modules) if type(name) is str and is_users_module(name)]


def _job_imports_tracemalloc() -> bool:
    return any("tracemalloc" in module_globals(sys.modules.get(name)) for name in _users_modules())
