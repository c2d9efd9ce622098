"""Reads from the user's source which lines add to each keeper, how it is used, and its limit."""

import math
import re
from collections.abc import Iterator

from tfleak.recording.events import Container, Event, Frame, Keeper
from tfleak.recording.events.kinds import KeeperUse
from tfleak.recording.events.raw import KeeperFacts
from tfleak.recording.streams import Stream
from tfleak.resolve.call_sites import frame_at
from tfleak.source import containers
from tfleak.source.capacity import UnknownCapacity, capacity
from tfleak.source.evaluate import ValueTable
from tfleak.source.index import SourceFile, Sources
from tfleak.source.trims import find_trims

_MAX_STORES = 4


def describe_keepers(stream: Stream, sources: Sources) -> None:
    """Fill in each Keeper's `stores` and `use`, and add a Container if the source trims it."""
    events: list[Event] = []
    latest: dict[int, Keeper] = {}
    for event in stream.events:
        events.append(event)
        if isinstance(event, Keeper):
            latest[event.id] = event
        elif isinstance(event, KeeperFacts) and event.keeper in latest:
            keeper = latest.pop(event.keeper)
            reader = _KeeperReader(keeper, event, sources)
            if not event.is_inside:
                keeper.stores = reader.stores()
            keeper.use = reader.use(has_stores=bool(keeper.stores))
            container = reader.trimmed_container()
            if container:
                events.append(container)
    stream.events = events


class _KeeperReader:
    """Answers questions about one keeper, as one survey saw it."""

    def __init__(self, keeper: Keeper, facts: KeeperFacts, sources: Sources) -> None:
        self._keeper = keeper
        self._facts = facts
        self._name = facts.name
        self._sources = sources
        self._files = [sources.file(path) for path in facts.files]

    def stores(self) -> list[Frame]:
        """Return the lines that add to the keeper. For a dict's entry they must name its key."""
        entry = re.search(r'\["(\w+)"\]$', self._keeper.reference.expression)
        stores = []
        for file in self._files:
            if entry:
                lines = containers.lines_storing_under(file, self._name, key=entry[1])
            else:
                lines = containers.find_uses(file, self._name).stores
            stores += [frame_at(file, line) for line in lines if self._is_in_scope(file, line)]
        return stores[:_MAX_STORES]

    def use(self, has_stores: bool) -> KeeperUse | None:
        """Return what the source does with the keeper, as a value of `Keeper.use`."""
        if self._is_reassigned_independently():
            return "afresh"
        if self._is_concatenated():
            return "joined"
        facts = self._facts
        if facts.has_reusable_keys and (facts.is_lru_cache or self._is_tested_for_a_key()):
            return "cache"
        if has_stores and not self._may_be_read():
            return "unread"
        return None

    def trimmed_container(self) -> Container | None:
        """Return the tightest limit that the source puts on the keeper, if there is any."""
        limits = list(self._limits())
        if not limits:
            return None
        most, frame = min(limits, key=lambda limit: limit[0] or math.inf)
        facts = self._facts
        return Container(self._keeper.id, "trimmed", facts.items, most, facts.item_bytes, frame)

    def _limits(self) -> Iterator[tuple[int | None, Frame]]:
        """Yield the capacity and the line of each trim. The capacity is None if it is unknown."""
        if self._facts.values is None:
            return
        values = ValueTable(self._facts.values)
        for file in self._files:
            for trim in find_trims(file, self._name):
                if not self._is_in_scope(file, trim.line):
                    continue
                try:
                    most = capacity(file, self._name, trim, values, self._facts.items)
                except UnknownCapacity:
                    yield None, frame_at(file, trim.line)
                else:
                    if most:
                        yield most, frame_at(file, trim.line)

    def _is_reassigned_independently(self) -> bool:
        reference = self._keeper.reference
        is_variable = reference.expression == self._name
        if not (self._facts.is_array and is_variable and len(self._files) == 1):
            return False
        return containers.is_reassigned_independently(self._files[0], self._name, reference.owner)

    def _is_concatenated(self) -> bool:
        return any(
            self._any_in_scope(file, containers.find_uses(file, self._name).concatenations)
            for file in self._files
        )

    def _is_tested_for_a_key(self) -> bool:
        return any(
            self._any_in_scope(file, containers.find_uses(file, self._name).lookups)
            for file in self._files
        )

    def _may_be_read(self) -> bool:
        if self._facts.all_files is None:
            return True
        for path in self._facts.all_files:
            file = self._sources.file(path)
            if self._any_in_scope(file, containers.find_uses(file, self._name).reads):
                return True
        return False

    def _any_in_scope(self, file: SourceFile, lines: list[int]) -> bool:
        return any(self._is_in_scope(file, line) for line in lines)

    def _is_in_scope(self, file: SourceFile, line: int) -> bool:
        """Return False if the name on this line is another function's variable of that name."""
        reference = self._keeper.reference
        starts_with_name = re.match(rf"{re.escape(self._name)}\b", reference.expression)
        if reference.scope != "local" or not starts_with_name:
            return True
        return containers.can_see_local(file, line, self._name, reference.owner or "")
