"""Has the ledger search the whole heap, at once or in slices, and describes what it found."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, NamedTuple

from tfleak.agent.heap import classes, edges, keepers, slices
from tfleak.agent.heap.descriptions import Describer
from tfleak.agent.heap.edges import Scope
from tfleak.agent.heap.origins import LedgerOrigins
from tfleak.agent.heap.tree import Tree
from tfleak.agent.heap.walk import GARBAGE, Search, objects_to_seek, search_roots
from tfleak.agent.ledger.blocks import FROM_GONE, FROM_ROOT, Blocks, SearchResult, Slicing
from tfleak.agent.python import gil
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.recording.events import Event


class SearchOutcome(NamedTuple):
    """What a search found. It refers to none of the job's objects."""

    events: list[Event]
    # These three are as in a Survey.
    searched: list[int]
    reached: list[int]
    has_scanned_native_memory: bool
    in_doubt: set[int]  # accounts


class Searcher:
    """Makes the searches of one process."""

    def __init__(
        self, blocks: Blocks, accounts: Accounts, counter: ObjectCounter, describer: Describer
    ) -> None:
        self._blocks = blocks
        self._accounts = accounts
        self._counter = counter
        self._describer = describer
        self.is_job_ending = False
        self._roots_came_late = False

    def search(self, accounts: list[int]) -> SearchOutcome | None:
        """Search for these accounts' memory. The job must be paused."""
        levels, scopes = self._levels(accounts), _scopes()
        result = self._find_chains(search_roots(scopes), levels)
        return self._describe(result, scopes, levels, was_sliced=False) if result else None

    def search_in_slices(
        self, accounts: list[int], give_way: Callable[[], None]
    ) -> SearchOutcome | None:
        """Search as the work of a SlicedWork. Return None if that cannot be done."""
        levels = self._levels(accounts)
        result = self._find_chains(Slicing(self._roots, give_way, slices.SLICE_SECONDS), levels)
        if result is None:
            return None
        if self._roots_came_late:  # so what the job's functions had would be taken for garbage
            for position, chain in enumerate(result.chains):
                if chain.anchor != FROM_ROOT:
                    result.chains[position] = chain._replace(objects=[], anchor=FROM_GONE)
        with gil.pause_other_threads(for_long=True):
            return self._describe(result, _scopes(), levels, was_sliced=True)

    def _levels(self, accounts: list[int]) -> dict[int, int]:
        return {account_id: self._accounts.level(account_id) for account_id in sorted(accounts)}

    def _roots(self) -> list[Any]:
        self._roots_came_late = self.is_job_ending
        with gil.pause_other_threads(for_long=True):
            # A request will have ended by the last slice, and every chain from it with it.
            return search_roots(edges.find_scopes(classes.users_modules(), with_requests=False))

    def _find_chains(
        self, roots: list[Any] | Slicing, levels: dict[int, int]
    ) -> SearchResult | None:
        array, tensor = classes.array_type(), classes.tensor_type()
        sought = list(objects_to_seek(self._counter))
        return self._blocks.search(roots, array, tensor, levels, sum(levels.values()), sought)

    def _describe(
        self, result: SearchResult, scopes: list[Scope], began: dict[int, int], was_sliced: bool
    ) -> SearchOutcome:
        """Describe a search, given the bytes that its accounts had as it began."""
        origins, levels = LedgerOrigins(self._blocks, self._accounts), self._levels(list(began))
        in_doubt: set[int] = set()
        with contextlib.closing(Tree(classes.Classes(), origins)) as tree:
            search = Search(tree, scopes, self._counter)
            search.add(result.chains, set(began))
            if was_sliced:
                in_doubt = search.settle_doubts(began)
                search.bring_up_to_date(began, levels)
            events = self._describer.events(tree, scopes)
            if search.garbage:
                garbage = keepers.describe_garbage(tree, search.garbage)
                garbage.id = self._describer.keeper_id(GARBAGE)
                events.append(garbage)

        searched, reached = [], []
        for account_id, level in levels.items():
            line = origins.lines.get(account_id)
            if line and account_id not in in_doubt:
                searched.append(line)
                if search.bytes_found[account_id] > level // 2:
                    reached.append(line)
        has_scanned = result.is_complete and not search.has_set_aside_native_memory
        return SearchOutcome(events, searched, reached, has_scanned, in_doubt)


def _scopes() -> list[Scope]:
    return edges.find_scopes(classes.users_modules())
