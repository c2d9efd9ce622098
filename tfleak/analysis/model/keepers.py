"""What the surveys of Python's heap found, for each keeper over time."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.model.timeline import Timeline
from tfleak.recording.events import Container, Keeper, Survey

Sighting = tuple[int, Keeper]  # with the sample at which it was seen


@dataclass(frozen=True, eq=False)
class Kept:
    sightings: list[Sighting]
    limits: list[tuple[int, Container]]  # how full it was, if it is bounded

    @cached_property
    def _fullest(self) -> Sighting:
        return max(self.sightings, key=lambda seen: (seen[1].items or 0, seen[1].bytes, seen[0]))

    @property
    def at(self) -> int:
        return self._fullest[0]

    @property
    def keeper(self) -> Keeper:
        return self._fullest[1]

    @property
    def earlier(self) -> Sighting | None:
        return self.sightings[0] if self.sightings[0][0] < self.at else None

    @property
    def is_unread(self) -> bool:
        """Whether the user's source never reads it.

        The last survey cannot always tell, because Python deletes `__main__.__file__` at exit.
        """
        return any(keeper.use == "unread" for _, keeper in self.sightings[-2:])

    @property
    def is_users(self) -> bool:
        return self.keeper.reference.scope not in ("library", "native", "garbage")


def bytes_from(keeper: Keeper, line: LineUsage) -> int:
    return keeper.lines.get(str(line.id), 0)


def _without_early_members(found: list[Kept]) -> list[Kept]:
    """While a list has only an item or two, a survey names each of them in its place."""
    names = ((kept.keeper.reference, kept) for kept in found)
    by_name: dict[tuple[object, str], Kept] = {(n.owner, n.expression): k for n, k in names}

    def is_member(kept: Kept) -> bool:
        name = kept.keeper.reference
        whole = by_name.get((name.owner, name.expression.rpartition("[")[0]))
        return whole is not None and whole.at > kept.sightings[-1][0]

    return [kept for kept in found if not is_member(kept)]


class Heap:
    def __init__(self, timeline: Timeline) -> None:
        self.surveys = timeline.of(Survey)
        self.searched = {line for _, survey in self.surveys for line in survey.searched}
        self.containers: dict[int, list[tuple[int, Container]]] = defaultdict(list)
        for at, container in timeline.of(Container):
            self.containers[container.id].append((at, container))
        sightings: dict[int, list[Sighting]] = defaultdict(list)
        self._by_survey: dict[int, list[Keeper]] = defaultdict(list)
        for at, keeper in timeline.of(Keeper):
            sightings[keeper.id].append((at, keeper))
            self._by_survey[at].append(keeper)
        found = [Kept(seen, self.containers.pop(id, [])) for id, seen in sightings.items()]
        found.sort(key=lambda kept: -kept.keeper.bytes)
        self.garbage = next((k for k in found if k.keeper.reference.scope == "garbage"), None)
        self.kept = _without_early_members([k for k in found if k is not self.garbage])
        self.by_line: dict[int, list[Kept]] = {}
        for kept in self.kept:
            for id in kept.keeper.lines:
                self.by_line.setdefault(int(id), []).append(kept)

    def seen_since(self, index: int) -> tuple[int, list[Keeper]]:
        """The first survey at or after this sample: its sample, and its keepers."""
        first = next((at for at, _ in self.surveys if at >= index), None)
        return (index, []) if first is None else (first, self._by_survey.get(first, []))

    def holder_of(self, subjects: set[int]) -> Keeper | None:
        """The user's object that has the most of the things that these Census subjects made."""
        found = (
            keeper
            for kept in self.kept
            for _, keeper in kept.sightings
            if kept.is_users and subjects.intersection(keeper.subjects)
        )
        return max(found, key=lambda keeper: (keeper.items or 0, keeper.bytes), default=None)
