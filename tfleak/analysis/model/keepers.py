"""Collects what the surveys of Python's heap found, for each keeper over time."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.model.timeline import Timeline
from tfleak.recording.events import Container, Keeper, Survey

Sighting = tuple[int, Keeper]  # with the sample at which it was seen

# Items that weigh less than this share of what they did in a finished scan were only partly seen.
_PARTLY_SCANNED = 0.5


@dataclass(frozen=True, eq=False)
class KeeperHistory:
    """The history of one keeper: an object that keeps memory from being freed."""

    sightings: list[Sighting]
    limits: list[tuple[int, Container]]  # how full it was, if it is bounded
    finished_scans: Collection[int] = ()  # the samples at which all native memory was scanned

    @cached_property
    def _fullest(self) -> Sighting:
        def fullness(sighting: Sighting) -> tuple[int, int, int]:
            sample, keeper = sighting
            return keeper.items or 0, keeper.bytes, sample

        return max(self.sightings, key=fullness)

    @property
    def fullest_sample(self) -> int:
        """Return the index of the sample at which the keeper was fullest."""
        return self._fullest[0]

    @property
    def keeper(self) -> Keeper:
        """Return the keeper as it was at its fullest."""
        return self._fullest[1]

    @cached_property
    def weighed(self) -> Sighting:
        """Return the sighting that best tells how many bytes the keeper holds.

        That is the fullest, unless it has native memory, which only some surveys look for. As
        such a keeper grows, a scan can run out of time, and then finds only a part of each item.
        """
        with_native = [sighting for sighting in self.sightings if sighting[1].native_bytes]
        finished = [keeper for at, keeper in with_native if at in self.finished_scans]
        if finished and finished[-1].items:
            least = _PARTLY_SCANNED * finished[-1].bytes / finished[-1].items
            with_native = [
                (at, keeper)
                for at, keeper in with_native
                if keeper.bytes >= least * (keeper.items or 0)
            ]
        return max(with_native, key=lambda sighting: sighting[1].bytes, default=self._fullest)

    @property
    def earlier(self) -> Sighting | None:
        """Return the first sighting, unless that was also the fullest."""
        return self.sightings[0] if self.sightings[0][0] < self.fullest_sample else None

    @property
    def is_unread(self) -> bool:
        """Return whether the user's source never reads the keeper.

        The last survey cannot always tell, because Python deletes `__main__.__file__` at exit.
        """
        return any(keeper.use == "unread" for _, keeper in self.sightings[-2:])

    @property
    def is_user_owned(self) -> bool:
        return self.keeper.reference.scope not in ("library", "native", "garbage")


def bytes_from(keeper: Keeper, line: LineUsage) -> int:
    """Return how many of a keeper's bytes were allocated by a line."""
    return keeper.lines.get(str(line.id), 0)


def _without_early_members(found: list[KeeperHistory]) -> list[KeeperHistory]:
    """Drop the keepers that are items of a container which a later survey named as a whole.

    While a list has only an item or two, a survey names those items, or their parts, instead.
    """
    by_name: dict[tuple[object, str], KeeperHistory] = {}
    for history in found:
        reference = history.keeper.reference
        by_name[reference.owner, reference.expression] = history

    def is_early_member(history: KeeperHistory) -> bool:
        reference = history.keeper.reference
        last_seen, _ = history.sightings[-1]
        name = str(reference.expression)
        while "[" in name:
            name = name.rpartition("[")[0]
            container = by_name.get((reference.owner, name))
            if container is not None and container.fullest_sample > last_seen:
                return True
        return False

    return [history for history in found if not is_early_member(history)]


class Heap:
    """The results of all of one process's surveys."""

    def __init__(self, timeline: Timeline) -> None:
        self.surveys = timeline.indexed(Survey)
        self.searched = {line for _, survey in self.surveys for line in survey.searched}
        self.reached = {line for _, survey in self.surveys for line in survey.reached}
        # The lines whose memory was also looked for behind the pointers of extension objects.
        self.scanned = {
            line for _, survey in self.surveys if survey.scanned_native for line in survey.searched
        }
        self.containers: dict[int, list[tuple[int, Container]]] = defaultdict(list)
        for at, container in timeline.indexed(Container):
            self.containers[container.id].append((at, container))
        sightings: dict[int, list[Sighting]] = defaultdict(list)
        self._by_survey: dict[int, list[Keeper]] = defaultdict(list)
        for at, keeper in timeline.indexed(Keeper):
            sightings[keeper.id].append((at, keeper))
            self._by_survey[at].append(keeper)
        finished_scans = {at for at, survey in self.surveys if survey.scanned_native}
        found = [
            KeeperHistory(seen, self.containers.pop(keeper_id, []), finished_scans)
            for keeper_id, seen in sightings.items()
        ]
        found.sort(key=lambda history: -history.keeper.bytes)
        self.garbage = next(
            (history for history in found if history.keeper.reference.scope == "garbage"), None
        )
        self.histories = _without_early_members(
            [history for history in found if history is not self.garbage]
        )
        self.by_line: dict[int, list[KeeperHistory]] = {}
        for history in self.histories:
            _, weighed = history.weighed
            for line_id in weighed.lines:
                self.by_line.setdefault(int(line_id), []).append(history)

    def seen_since(self, index: int) -> tuple[int, list[Keeper]]:
        """Return the sample and the keepers of the first survey at or after sample `index`."""
        first = next((at for at, _ in self.surveys if at >= index), None)
        return (index, []) if first is None else (first, self._by_survey.get(first, []))

    def keeper_of(self, subjects: set[int]) -> Keeper | None:
        """Return the user's object that keeps the most instances of these census subjects."""
        found = (
            keeper
            for history in self.histories
            for _, keeper in history.sightings
            if history.is_user_owned and subjects.intersection(keeper.subjects)
        )
        return max(found, key=lambda keeper: (keeper.items or 0, keeper.bytes), default=None)
