"""Lays connected pipelines out as one graph: a row for each stage, and lanes that join them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

from tfleak.render import cells
from tfleak.report import InFlight, Report, StageRow
from tfleak.report.words import MIB

NODE_Y = 20
_WIDEST_GUTTER, _LANE, _EDGE = 88, 24, 18
_SMALLEST_RADIUS, _LARGEST_RADIUS = 4.5, 15

Key = tuple[int, int]


@dataclass
class Step:
    """A stage's row. Its places are pixels across the gutter."""

    stage: StageRow
    x: int
    share: float  # of the largest figure in any diagram
    ceiling_share: float
    verdict: str | None  # if a finding names it
    passing: list[int]
    arriving: list[tuple[int, bool]]  # each with whether it is from this stage's own function
    continues: bool

    @property
    def radius(self) -> float:
        return max(_LARGEST_RADIUS * sqrt(max(self.share, 0)), _SMALLEST_RADIUS)


@dataclass
class Diagram:
    title: str
    width: int  # of the gutter
    steps: list[Step]
    flights: list[InFlight]

    @property
    def largest(self) -> int:
        return max(step.stage.peak_bytes or 0 for step in self.steps)

    @property
    def stands_out(self) -> bool:
        return self.largest >= MIB or any(step.verdict for step in self.steps)


def diagrams(report: Report) -> list[Diagram]:
    """The one that matters most comes first."""
    rows = {_key(row): row for row in report.stages}
    feeders = _feeders(rows)
    group_of = _groups(feeders)
    members: dict[Key, list[StageRow]] = defaultdict(list)
    for key in _feeders_first(feeders):
        members[group_of[key]].append(rows[key])
    titles: dict[Key, str] = {}
    for label, stages in cells.pipelines_by_weight(report).items():
        for row in stages:
            titles.setdefault(group_of[_key(row)], label)
    verdicts = {(f.file, f.line, f.stage): f.verdict for f in reversed(report.findings) if f.stage}
    largest = max((row.peak_bytes or 0 for row in report.stages), default=0) or 1
    flights = cells.flights(report)

    def diagram(title: str, stages: list[StageRow]) -> Diagram:
        lanes = list(_lanes(stages, feeders))
        count = max(lane for own, passing, _, _ in lanes for lane in (own, *passing)) + 1
        gap = min(_LANE, _WIDEST_GUTTER / count)
        steps = [
            Step(
                stage=row,
                x=_across(own, gap),
                share=(row.peak_bytes or 0) / largest,
                ceiling_share=min((row.ceiling_bytes or 0) / largest, 1),
                verdict="leak" if row.grows else verdicts.get((row.file, row.line, row.name)),
                passing=sorted({_across(lane, gap) for lane in passing}),
                arriving=[(_across(n, gap), key[1] not in row.inputs) for n, key in arriving],
                continues=continues,
            )
            for row, (own, passing, arriving, continues) in zip(stages, lanes, strict=True)
        ]
        pipelines = dict.fromkeys(map(cells.pipeline_of, stages))
        in_flight = [flights[each] for each in pipelines if each in flights]
        return Diagram(title, _across(count - 1, gap) + _EDGE, steps, in_flight)

    return [diagram(title, members[group]) for group, title in titles.items()]


def _feeders(rows: dict[Key, StageRow]) -> dict[Key, list[Key]]:
    """A stage's inputs, and the last stage of what its function builds."""
    feeders = {
        key: [(row.pid, id) for id in dict.fromkeys(row.inputs) if (row.pid, id) in rows]
        for key, row in rows.items()
    }
    read = {feeder for inputs in feeders.values() for feeder in inputs}
    for key, row in rows.items():
        if row.inside is not None and (row.pid, row.inside) in rows and key not in read:
            feeders[row.pid, row.inside].append(key)
    return feeders


def _across(lane: int, gap: float) -> int:
    """Where there are very many lanes, several share a line."""
    return _EDGE + 4 * round(lane * gap / 4)


def _key(row: StageRow) -> Key:
    return row.pid, row.id


def _groups(feeders: dict[Key, list[Key]]) -> dict[Key, Key]:
    """For each stage, one that stands for all that it is connected to."""
    neighbours = {key: list(inputs) for key, inputs in feeders.items()}
    for key, inputs in feeders.items():
        for feeder in inputs:
            neighbours[feeder].append(key)
    group_of: dict[Key, Key] = {}
    for first in feeders:
        queue = [first]
        for key in queue:
            if key not in group_of:
                group_of[key] = first
                queue += neighbours[key]
    return group_of


def _feeders_first(feeders: dict[Key, list[Key]]) -> Iterator[Key]:
    """Depth first from each end, so that a branch stays together. A loop that rebuilds a dataset
    from itself makes a cycle, which is cut anywhere."""
    read = {feeder for inputs in feeders.values() for feeder in inputs}
    seen: set[Key] = set()
    for end in sorted(feeders, key=read.__contains__):
        path = [] if end in seen else [end]
        seen.add(end)
        while path:
            unseen = next((each for each in feeders[path[-1]] if each not in seen), None)
            if unseen is None:
                yield path.pop()
            else:
                seen.add(unseen)
                path.append(unseen)


def _lanes(
    rows: list[StageRow], feeders: dict[Key, list[Key]]
) -> Iterator[tuple[int, list[int], list[tuple[int, Key]], bool]]:
    """For each row: its lane, those that pass it, those that arrive, and whether its own goes on.
    A stage keeps its lane until its last reader."""
    place = {_key(row): n for n, row in enumerate(rows)}
    earlier = {key: [each for each in feeders[key] if place[each] < n] for key, n in place.items()}
    readers = Counter(feeder for inputs in earlier.values() for feeder in inputs)
    taken: dict[Key, int] = {}
    for key, inputs in earlier.items():
        arriving = [(taken[feeder], feeder) for feeder in inputs]
        readers.subtract(inputs)
        freed = [taken.pop(feeder) for feeder in inputs if not readers[feeder]]
        passing = sorted(taken.values())
        own = min(freed or set(range(len(passing) + 1)) - set(passing))
        if readers[key]:
            taken[key] = own
        yield own, passing, arriving, key in taken
