"""Surveys the heap when that is due, and writes what keeps the memory."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from typing import Hashable, Mapping

from tfleak.agent.heap import keepers, parts
from tfleak.agent.heap.bounds import Bounds
from tfleak.agent.heap.classes import Classes, is_users_module, module_globals
from tfleak.agent.heap.origins import LedgerOrigins, Origins, TracedOrigins
from tfleak.agent.heap.schedule import Schedule
from tfleak.agent.heap.search import MOST_BLOCKS, Search
from tfleak.agent.heap.tree import Tree
from tfleak.agent.heap.walk import Walk
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.blocks import Blocks
from tfleak.agent.python import gil
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.agent.sampling.process_memory import peak_resident_bytes
from tfleak.recording.events import Event, Keeper, Sample, Survey
from tfleak.recording.writer import now

_WORTH_A_SEARCH = 10 << 20
_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.05, 0.5
_WARM_UP = 3
_MOST_IDS = 2000


class Surveyor:
    """With `blocks`, the ledger knows each object's line."""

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
        self._ids: dict[Hashable, int] = {}
        self._phases_began: dict[int | None, int] = {}
        self._in_use: deque[int] = deque(maxlen=_WARM_UP)
        self._searched: dict[int, int] = {}
        self.on_devices = 0  # the live bytes of all GPUs
        self.wanted_at_end = False  # however little has grown
        self.unkept: list[int] = []  # the growing accounts for which the last found no keeper
        self._window: tuple[TracedOrigins, float, int] | None = None

    def events(self, sample: Sample) -> list[Event]:
        self._update_schedule(sample)
        if not self._schedule.is_due():
            return []
        origins = self._origins(sample)
        if origins is None:
            return []
        began = now()
        try:
            with gil.pause_other_threads(for_long=True):
                return self._survey(origins)
        finally:
            self.close()
            self._schedule.surveyed(now() - began)

    def look_again(self, sample: Sample) -> None:
        """After a `del`, if there is enough for it to matter."""
        if (sample.line_bytes or 0) + (sample.stage_bytes or 0) >= self._min_retained:
            self._schedule.request()

    def last_events(self, sample: Sample) -> list[Event]:
        """At exit, for the final sizes. What the job's functions had is garbage by now."""
        self.close()
        self._update_schedule(sample)
        if not (self.wanted_at_end or (self._blocks and self._schedule.growing())):
            return []
        with gil.pause_other_threads(for_long=True):
            origins = LedgerOrigins(self._blocks, self._accounts) if self._blocks else Origins()
            return self._survey(origins, search_all=False)

    def forget_parent(self) -> None:
        self.close()

    def close(self) -> None:
        if self._window:
            self._window[0].close()
            self._window = None

    def _update_schedule(self, sample: Sample) -> None:
        progress = sample.steps + sample.rounds + sample.inner_rounds
        traced = self._accounts.places_mostly_in_tensorflow()
        self._schedule.update(self._sizes(sample), self._blocks is not None, progress, traced)

    def _sizes(self, sample: Sample) -> dict[Hashable, int]:
        if self._blocks:
            return dict(self._accounts.lines_by_place())
        progress = sample.steps + sample.rounds
        if progress < self._phases_began.setdefault(sample.phase, progress) + _WARM_UP:
            self._in_use.clear()
            return {}
        # Its floor, since an epoch's buffers fill before the last one's are freed.
        resident = sample.anonymous or peak_resident_bytes()
        self._in_use.append(resident - (sample.heap_free or 0) + self.on_devices)
        return {sample.phase: min(self._in_use)}

    def _origins(self, sample: Sample) -> Origins | None:
        """None while tracemalloc has yet to see a few repetitions."""
        if self._blocks:
            return LedgerOrigins(self._blocks, self._accounts)
        progress = sample.steps + sample.rounds
        if self._window is None:
            # A job that starts it meanwhile would have it stopped again.
            if any("tracemalloc" in module_globals(sys.modules.get(n)) for n in _users_modules()):
                return Origins()
            self._window = TracedOrigins(self._journal.new_id), now(), progress
        origins, opened, then = self._window
        enough = progress >= then + _WARM_UP and now() - opened >= _SHORTEST_WINDOW
        return origins if enough or now() - opened >= _LONGEST_WINDOW else None

    def _survey(self, origins: Origins, search_all: bool = True) -> list[Event]:
        survey = Survey(complete=False)
        if self._window:  # before the survey allocates anything itself
            traced, opened, _ = self._window
            survey.traced_bytes, survey.traced_since = traced.gained(), round(opened, 4)
        classes, scopes = Classes(), parts.scopes(_users_modules())
        bounds = Bounds(classes, scopes)
        with contextlib.closing(Tree(classes, origins)) as tree:
            survey.complete = Walk(tree, self._object_counter.subject_of).run(scopes)
            events = self._describe(tree, bounds, {})
        missing = self._not_found(events) if search_all else []
        if self._blocks and missing:
            survey.searched = sorted(filter(None, map(origins.lines.get, missing)))
            with contextlib.closing(Tree(classes, origins)) as tree:
                search = Search(tree, scopes)
                search.run(self._blocks, missing, sum(self._accounts.level(a) for a in missing))
                walked = {event.id: event for event in events if isinstance(event, Keeper)}
                events += self._describe(tree, bounds, walked)
                if search.garbage:
                    garbage = keepers.garbage(tree, search.garbage)
                    garbage.id = self._id("garbage")
                    events.append(garbage)
        growing = self._accounts.accounts_at(self._schedule.growing())
        self.unkept = sorted(self._unseen(events).keys() & growing, key=self._accounts.level)[::-1]
        return [*origins.new_lines, survey, *events]

    def _describe(self, tree: Tree, bounds: Bounds, known: Mapping[int, Keeper]) -> list[Event]:
        events: list[Event] = []
        described: dict[int, Keeper] = {}
        for found in keepers.find(tree):
            keeper, name = found.keeper, found.keeper.reference
            keeper.id = self._id((name.scope, name.owner, name.instance, name.expression))
            if keeper.id in described:  # the same attribute of two objects, say
                keepers.merge(described[keeper.id], keeper)
            elif keeper.id in known:  # the walk's sample of it missed these lines
                known[keeper.id].lines.update(keeper.lines)
            else:
                described[keeper.id] = keeper
                nearby = [file for line in keeper.lines for file in tree.origins.files[int(line)]]
                keeper.stores = [] if keeper.inside else bounds.stores(found, nearby)
                keeper.use = bounds.use(found, nearby)
                events += filter(None, (keeper, bounds.container(found, nearby)))
        return events

    def _unseen(self, events: list[Event]) -> dict[int, int]:
        """What no keeper has, of each account that they have less than half of."""
        seen: dict[int, int] = {}
        for keeper in (event for event in events if isinstance(event, Keeper)):
            for line, size in keeper.lines.items():
                seen[int(line)] = seen.get(int(line), 0) + size
        return {
            account: self._accounts.level(account) - seen.get(line, 0)
            for account, line in self._accounts.line_accounts().items()
            if seen.get(line, 0) < self._accounts.level(account) // 2
        }

    def _not_found(self, events: list[Event]) -> list[int]:
        """The ledger's accounts for which the whole heap is worth searching."""
        if not self._blocks or sys.getallocatedblocks() > MOST_BLOCKS:
            return []
        unseen = self._unseen(events)
        # The same memory is not searched for twice.
        news = sum(max(size - 2 * self._searched.get(a, 0), 0) for a, size in unseen.items())
        if news < _WORTH_A_SEARCH:
            return []
        self._searched.update(unseen)
        return list(unseen)

    def _id(self, key: Hashable) -> int:
        if len(self._ids) >= _MOST_IDS:
            self._ids.clear()
        return self._ids.get(key) or self._ids.setdefault(key, self._journal.new_id())


def _users_modules() -> list[str]:
    return [name for name in list(sys.modules) if type(name) is str and is_users_module(name)]
