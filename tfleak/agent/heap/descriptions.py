"""Turns a tree into events, which refer to none of the job's objects."""

from __future__ import annotations

from typing import Callable, Hashable

from tfleak.agent.heap import keepers
from tfleak.agent.heap.containers import FactRecorder
from tfleak.agent.heap.edges import Scope
from tfleak.agent.heap.tree import Tree
from tfleak.recording.events import Container, Event, Keeper
from tfleak.recording.events.raw import KeeperFacts

_MAX_IDS = 2000


class Describer:
    """Describes keepers, and gives each the same id in every survey."""

    def __init__(self, new_id: Callable[[], int]) -> None:
        self._new_id = new_id
        self._keeper_ids: dict[Hashable, int] = {}
        self._mentions_by_name: dict[str, list[str]] = {}

    def events(self, tree: Tree, scopes: list[Scope]) -> list[Event]:
        """Return each Keeper of a tree, followed by the events about it."""
        recorder = FactRecorder(tree.classes, scopes, self._mentions_by_name)
        events: list[Event] = []
        described: dict[int, Keeper] = {}
        for found in keepers.find(tree):
            keeper, name = found.keeper, found.keeper.reference
            keeper.id = self.keeper_id((name.scope, name.owner, name.instance, name.expression))
            if keeper.id in described:  # the same attribute of two objects, say
                keepers.merge(described[keeper.id], keeper)
            else:
                described[keeper.id] = keeper
                files = [file for line in keeper.lines for file in tree.origins.files[int(line)]]
                events.append(keeper)
                events += recorder.events(found, files)
        return events

    def keeper_id(self, key: Hashable) -> int:
        if len(self._keeper_ids) >= _MAX_IDS:
            self._keeper_ids.clear()
            self._mentions_by_name.clear()
        if key not in self._keeper_ids:
            self._keeper_ids[key] = self._new_id()
        return self._keeper_ids[key]


def merge_search(walked: list[Event], searched: list[Event]) -> list[Event]:
    """Return the events of a walk and a search. A keeper that both found only gains lines."""
    known = {event.id: event for event in walked if isinstance(event, Keeper)}
    events = list(walked)
    for event in searched:
        if isinstance(event, Keeper) and event.id in known:
            keepers.add_search_result(known[event.id], event)
        elif _keeper_of(event) not in known:
            events.append(event)
    return events


def _keeper_of(event: Event) -> int | None:
    if isinstance(event, KeeperFacts):
        return event.keeper
    return event.id if isinstance(event, (Keeper, Container)) else None
