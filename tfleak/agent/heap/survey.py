"""Surveys the heap when that is due, and returns the events that say what keeps the memory."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, deque
from typing import Callable, Hashable, NamedTuple

from tfleak.agent.heap import edges, keepers
from tfleak.agent.heap.classes import Classes, is_users_module, module_globals, users_modules
from tfleak.agent.heap.descriptions import Describer, merge_search
from tfleak.agent.heap.origins import LedgerOrigins, Origins, TracedOrigins
from tfleak.agent.heap.schedule import Schedule
from tfleak.agent.heap.searcher import Searcher, SearchOutcome
from tfleak.agent.heap.slices import SlicedWork
from tfleak.agent.heap.tree import Tree
from tfleak.agent.heap.walk import FULL_BUDGET, SERVERS_BUDGET, Budget, Walk, objects_to_seek
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.blocks import Blocks
from tfleak.agent.python import gil
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.agent.sampling.process_memory import peak_resident_bytes
from tfleak.recording.events import Event, Keeper, Sample, Survey
from tfleak.recording.writer import cpu_time, now

_WORTH_A_SEARCH = 10 << 20  # bytes for which the walk found no keeper
# A line is in the job's own data if a walk finds this share of it there, or all but these bytes.
_OWN_DATA_SHARE, _NEGLIGIBLE_BYTES = 0.9, 256 << 10
_MAX_PYTHON_BLOCKS = 6_000_000  # a search takes time for each, so a larger heap is not searched
# Without the ledger, tracemalloc runs for this many iterations before a survey, within these times.
_TRACED_ITERATIONS, _SHORTEST_TRACING, _LONGEST_TRACING = 3, 0.05, 0.5
# Without the ledger, the process's growth counts after this many iterations of a phase, and its
# size is the lowest of this many samples.
_WARM_UP_ITERATIONS, _FLOOR_SAMPLES = 3, 3
_MODULES_PER_SAMPLE = 1000  # about 7 ms of work


class _Tracing(NamedTuple):
    """A period in which tracemalloc runs."""

    origins: TracedOrigins
    start_time: float
    start_progress: int


class Surveyor:
    """Makes the surveys of one process. `blocks` is None if the ledger does not see lines.

    A server is never paused for long. Its walk is short, and its search runs in slices on another
    thread. A later sample then walks again, and records both.
    """

    def __init__(
        self,
        journal: Journal,
        accounts: Accounts,
        object_counter: ObjectCounter,
        blocks: Blocks | None,
        min_retained: int,
        is_serving: Callable[[], bool],
    ) -> None:
        self._journal = journal
        self._accounts = accounts
        self._object_counter = object_counter
        self._blocks = blocks
        self._min_retained = min_retained
        self._schedule = Schedule(min_retained // 3)
        self._is_serving = is_serving
        self._describer = Describer(journal.new_id)
        self._searcher = None
        if blocks:
            self._searcher = Searcher(blocks, accounts, object_counter, self._describer)
        self._sliced_search: SlicedWork[SearchOutcome | None] | None = None
        self._modules_classified = 0
        self._last_counts = (0, 0)  # the steps, and all other repetitions, at the last sample
        self._unsuspected: set[int] = set()  # accounts without a keeper, and not searched for
        self._suspects_all = False  # a `del` has asked for the next survey
        self._phase_starts: dict[int | None, int] = {}
        self._recent_sizes: deque[int] = deque(maxlen=_FLOOR_SAMPLES)
        self._kept_at_full_walk: Counter[str] = Counter()  # a later walk may leave libraries out
        self._searched_bytes: dict[int, int] = {}  # what the last search looked for, by account
        self._sought_subjects: set[int | None] = set()
        self._tracing: _Tracing | None = None
        self.on_devices = 0  # the live bytes of all GPUs
        self.wanted_at_end = False  # if true, there is a last survey however little has grown
        self._growing_without_keeper: list[int] = []  # the ids of such accounts, largest first

    def events(self, sample: Sample) -> list[Event]:
        """Survey the heap if that is due. Call this at every sample."""
        self._update_schedule(sample)
        if self._sliced_search and not self._sliced_search.is_done:
            return []
        if not (self._sliced_search or self._schedule.is_due()):
            self._classify_some_modules()
            return []
        origins = self._origins(sample)
        if origins is None:
            return []
        began = cpu_time()
        try:
            with gil.pause_other_threads(for_long=True):
                return self._survey(origins)
        finally:
            self._stop_tracing()
            self._schedule.surveyed(cpu_time() - began)

    def look_again(self, sample: Sample) -> None:
        """Ask for a survey after a `del`, if the job has enough memory for that to matter."""
        if (sample.line_bytes or 0) + (sample.stage_bytes or 0) >= self._min_retained:
            self._schedule.request()
            self._suspects_all = True

    def last_events(self, sample: Sample) -> list[Event]:
        """Survey the heap at exit, for the final sizes of what was still growing.

        No search begins, since whatever the job's functions had is garbage by now.
        """
        self.close()
        self._update_schedule(sample)
        outcome = self._take_outcome()
        if not (outcome or self.wanted_at_end or (self._blocks and self._schedule.growing())):
            return []
        with gil.pause_other_threads(for_long=True):
            origins = LedgerOrigins(self._blocks, self._accounts) if self._blocks else Origins()
            return self._conclude(self._walk(origins, FULL_BUDGET), outcome)

    def take_native_suspects(self) -> list[int]:
        """Return, once each, the accounts that may be leaking and have no Python keeper."""
        waiting = self._growing_without_keeper
        suspects = self._suspects() if waiting else []
        self._growing_without_keeper = [account for account in waiting if account not in suspects]
        return [account for account in waiting if account in suspects]

    def forget_parent(self) -> None:
        self._sliced_search = None  # its thread does not exist here
        self.close()

    def close(self) -> None:
        """End what goes on between samples: tracemalloc, and a search in slices."""
        self._stop_tracing()
        if self._sliced_search and self._searcher:
            self._searcher.is_job_ending = True
            self._sliced_search.finish()

    def _classify_some_modules(self) -> None:
        """Find out ahead which of a server's modules are the user's, to shorten its first walk."""
        first = self._modules_classified
        if first < len(sys.modules) and self._is_serving():
            names = list(sys.modules)[first : first + _MODULES_PER_SAMPLE]
            self._modules_classified += len(names)
            with gil.pause_other_threads():
                for name in names:
                    if type(name) is str:
                        is_users_module(name)

    def _stop_tracing(self) -> None:
        if self._tracing:
            self._tracing.origins.close()
            self._tracing = None

    def _update_schedule(self, sample: Sample) -> None:
        progress = sample.steps + sample.rounds + sample.inner_rounds
        in_tensorflow = self._accounts.places_mostly_in_tensorflow()
        sizes = self._accounts.lines_by_place() if self._blocks else self._process_size(sample)
        self._schedule.update(sizes, self._blocks is not None, progress, in_tensorflow)

        # While the job makes steps, a sample that the timer takes is in the middle of one.
        steps, others = self._last_counts
        self._last_counts = (
            sample.steps,
            sample.rounds + sample.inner_rounds + (sample.calls or 0),
        )
        if sample.at_step or (sample.steps == steps and self._last_counts[1] != others):
            self._schedule.end_repetition()
        if self._unsuspected and not self._unsuspected.isdisjoint(self._suspects()):
            self._unsuspected = set()
            self._schedule.request()

    def _suspects(self) -> list[int]:
        suspects = self._schedule.suspects()
        return self._accounts.accounts_at(suspects) if suspects else []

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

    def _survey(self, origins: Origins) -> list[Event]:
        is_serving = self._searcher is not None and self._is_serving()
        events = self._walk(origins, SERVERS_BUDGET if is_serving else FULL_BUDGET)
        outcome = None
        if self._searcher and self._sliced_search is None:
            accounts = self._accounts_to_search(events)
            if accounts and is_serving:
                self._start_sliced_search(self._searcher, accounts)
            elif accounts:
                outcome = self._searcher.search(accounts)
        elif self._searcher:
            outcome = self._take_outcome()
            missing = self._bytes_without_keeper(events).keys()
            unanswered = missing & outcome.in_doubt if outcome else missing
            if not unanswered.isdisjoint(self._suspects()):  # a long pause beats a wrong answer
                outcome = self._searcher.search(list(missing))
        return self._conclude(events, outcome)

    def _walk(self, origins: Origins, budget: Budget) -> list[Event]:
        """Return the new Lines, a Survey, and what a walk from the job's variables has found."""
        survey = Survey(complete=False)
        if self._tracing:  # before the survey allocates anything itself
            survey.traced_bytes = self._tracing.origins.gained()
            survey.traced_since = round(self._tracing.start_time, 4)
        scopes = edges.find_scopes(users_modules())
        with contextlib.closing(Tree(Classes(), origins)) as tree:
            walk = Walk(tree, self._object_counter.subject_of, budget)
            survey.complete = walk.add_own_data(scopes)
            is_full = self._needs_libraries(tree)
            if is_full:
                walk.add_libraries()
            walk.add_array_bases()
            events = self._describer.events(tree, scopes)
        if is_full:
            self._schedule.mark_fully_walked()
            self._kept_at_full_walk = _kept_bytes(events)
        return [*origins.new_lines, survey, *events]

    def _needs_libraries(self, own_data: Tree) -> bool:
        """Return False if the job's own data has each line that has risen since a full walk."""
        if self._blocks is None or self._suspects_all or self.wanted_at_end:
            return True
        found = keepers.bytes_by_line(own_data)
        lines = self._accounts.line_accounts()
        for account_id in self._accounts.accounts_at(self._schedule.risen_since_full_walk()):
            level = self._accounts.level(account_id)
            enough = min(_OWN_DATA_SHARE * level, level - _NEGLIGIBLE_BYTES)
            if found.get(str(lines[account_id]), 0) < enough:
                return True
        return False

    def _start_sliced_search(self, searcher: Searcher, accounts: list[int]) -> None:
        def search_heap(give_way: Callable[[], None]) -> SearchOutcome | None:
            began = cpu_time()
            outcome = searcher.search_in_slices(accounts, give_way)
            self._schedule.charge(cpu_time() - began)
            return outcome

        self._sliced_search = SlicedWork(self._journal.catch_errors(search_heap))

    def _take_outcome(self) -> SearchOutcome | None:
        """Return what the search in slices has found, if anything, and forget that search."""
        search, self._sliced_search = self._sliced_search, None
        return search.result if search else None

    def _conclude(self, events: list[Event], outcome: SearchOutcome | None) -> list[Event]:
        """Return a walk's events, with what a search has added to them."""
        if outcome:
            survey = next(event for event in events if isinstance(event, Survey))
            survey.searched, survey.reached = outcome.searched, outcome.reached
            survey.scanned_native = outcome.has_scanned_native_memory
            events = merge_search(events, outcome.events)
        growing = self._accounts.accounts_at(self._schedule.growing())
        # A survey for another line's sake must not end the wait of one that had grown before it.
        waiting = {*growing, *self._growing_without_keeper}
        unexplained = self._bytes_without_keeper(events).keys() & waiting
        self._growing_without_keeper = sorted(unexplained, key=self._accounts.level, reverse=True)
        return events

    def _bytes_without_keeper(self, events: list[Event]) -> dict[int, int]:
        """Return the bytes that no keeper has, for each account where that is more than half."""
        kept = _kept_bytes(events) | self._kept_at_full_walk  # the larger of each
        missing = {}
        for account_id, line in self._accounts.line_accounts().items():
            level = self._accounts.level(account_id)
            if kept[str(line)] < level // 2:
                missing[account_id] = level - kept[str(line)]
        return missing

    def _accounts_to_search(self, events: list[Event]) -> list[int]:
        """Return the accounts for which the whole heap is worth searching after this walk."""
        missing = self._bytes_without_keeper(events)
        suspects_all, self._suspects_all = self._suspects_all, False
        if not suspects_all and missing.keys().isdisjoint(self._suspects()):
            self._unsuspected = set(missing)
            return []
        self._unsuspected = set()
        # The same memory is not searched for twice: it counts again only once it has doubled.
        new_bytes = 0
        for account_id, size in missing.items():
            new_bytes += max(size - 2 * self._searched_bytes.get(account_id, 0), 0)
        # An earlier search may have come before graphs or models began to pile up.
        piles = set(objects_to_seek(self._object_counter).values())
        if piles - self._sought_subjects:
            new_bytes = sum(missing.values())
        if new_bytes < _WORTH_A_SEARCH or sys.getallocatedblocks() > _MAX_PYTHON_BLOCKS:
            return []
        self._sought_subjects |= piles
        self._searched_bytes.update(missing)
        return list(missing)


def _kept_bytes(events: list[Event]) -> Counter[str]:
    """Return the bytes that the Keepers among these events have, by the id of the Line."""
    kept: Counter[str] = Counter()
    for event in events:
        if isinstance(event, Keeper):
            kept.update(event.lines)
    return kept


def _job_imports_tracemalloc() -> bool:
    return any("tracemalloc" in module_globals(sys.modules.get(name)) for name in users_modules())
