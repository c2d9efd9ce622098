"""Lays out connected pipelines as one graph, in the manner of `git log --graph`.

Each stage has a row. In a gutter beside the rows, vertical lanes join each stage to its consumers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

from tfleak.render import wording
from tfleak.report import InFlight, Report, StageRow

# All in pixels.
NODE_Y = 20
_MAX_LANES_WIDTH = 88
_LANE_GAP = 24
_GUTTER_MARGIN = 18
_MIN_RADIUS = 4.5
_MAX_RADIUS = 15

StageKey = tuple[int, int]  # the pid and the stage's id
Graph = dict[StageKey, list[StageKey]]  # the producers that each stage reads from


@dataclass
class DiagramNode:
    """A stage's row in a diagram. Positions are in pixels from the left of the gutter."""

    stage: StageRow
    x: int
    share: float  # the stage's peak, as a fraction of the largest peak in any diagram
    ceiling_share: float  # its ceiling on the same scale, up to 1
    verdict: str | None  # that of a finding about the stage
    passing: list[int]  # the x of each lane that goes past the row
    # The x of each input's lane, and whether that input was built in this stage's own function.
    arriving: list[tuple[int, bool]]
    continues: bool  # whether a later row reads from this one

    @property
    def radius(self) -> float:
        return max(_MAX_RADIUS * sqrt(max(self.share, 0)), _MIN_RADIUS)


@dataclass
class Diagram:
    """One set of connected pipelines, laid out with a row for each stage."""

    title: str
    gutter_width: int
    nodes: list[DiagramNode]
    in_flight: list[InFlight]

    @property
    def largest_bytes(self) -> int:
        return max(node.stage.peak_bytes or 0 for node in self.nodes)


@dataclass
class _RowLanes:
    """The lanes that touch one row, numbered from the left."""

    own: int
    passing: list[int]
    arriving: list[tuple[int, int]]  # the lane and stage id of each producer
    continues: bool


def diagrams(report: Report) -> list[Diagram]:
    """Return a diagram for each set of connected pipelines, the most important first."""
    stages = {_key(stage): stage for stage in report.stages}
    graph = _build_graph(stages)
    component_of = _connected_components(graph)

    members: dict[StageKey, list[StageRow]] = defaultdict(list)
    for key in _topological_order(graph):
        members[component_of[key]].append(stages[key])

    titles: dict[StageKey, str] = {}
    for label, pipeline in wording.pipelines_by_priority(report).items():
        for stage in pipeline:
            titles.setdefault(component_of[_key(stage)], label)

    layout = _Layout(report, graph)
    return [layout.diagram(title, members[component]) for component, title in titles.items()]


class _Layout:
    """Lays out the diagrams of one report, all on the same scale."""

    def __init__(self, report: Report, graph: Graph) -> None:
        self._graph = graph
        self._in_flight = wording.in_flight_by_pipeline(report)
        self._scale_bytes = max((stage.peak_bytes or 0 for stage in report.stages), default=0) or 1
        self._verdicts: dict[tuple[str | None, int | None, str], str] = {}
        for finding in report.findings:  # worst first
            if finding.stage:
                key = (finding.file, finding.line, finding.stage)
                self._verdicts.setdefault(key, finding.verdict)

    def diagram(self, title: str, stages: list[StageRow]) -> Diagram:
        rows = _assign_lanes(stages, self._graph)
        last_lane = max(max([lanes.own, *lanes.passing]) for lanes in rows)
        gap = min(_LANE_GAP, _MAX_LANES_WIDTH / (last_lane + 1))
        nodes = [self._node(stage, lanes, gap) for stage, lanes in zip(stages, rows, strict=True)]
        pipelines = dict.fromkeys(wording.pipeline_key(stage) for stage in stages)
        in_flight = [self._in_flight[key] for key in pipelines if key in self._in_flight]
        return Diagram(title, _lane_x(last_lane, gap) + _GUTTER_MARGIN, nodes, in_flight)

    def _node(self, stage: StageRow, lanes: _RowLanes, gap: float) -> DiagramNode:
        """Return a stage's row, with its lanes converted to pixels that are `gap` apart."""
        arriving = []
        for lane, producer_id in lanes.arriving:
            is_inner = producer_id not in stage.inputs
            arriving.append((_lane_x(lane, gap), is_inner))
        verdict = self._verdicts.get((stage.file, stage.line, stage.name))
        return DiagramNode(
            stage=stage,
            x=_lane_x(lanes.own, gap),
            share=(stage.peak_bytes or 0) / self._scale_bytes,
            ceiling_share=min((stage.ceiling_bytes or 0) / self._scale_bytes, 1),
            verdict="leak" if stage.grows else verdict,
            passing=sorted({_lane_x(lane, gap) for lane in lanes.passing}),
            arriving=arriving,
            continues=lanes.continues,
        )


def _key(stage: StageRow) -> StageKey:
    return stage.pid, stage.id


def _lane_x(lane: int, gap: float) -> int:
    """Return a lane's position, rounded to 4 pixels. If there are very many, some coincide."""
    return _GUTTER_MARGIN + 4 * round(lane * gap / 4)


def _build_graph(stages: dict[StageKey, StageRow]) -> Graph:
    """Map each stage to its inputs, and to the last stage of any pipeline its function builds."""
    graph: Graph = {}
    for key, stage in stages.items():
        inputs = dict.fromkeys((stage.pid, input_id) for input_id in stage.inputs)
        graph[key] = [input_key for input_key in inputs if input_key in stages]
    consumed = _consumed_stages(graph)
    for key, stage in stages.items():
        if stage.inside is None or key in consumed:
            continue
        outer = (stage.pid, stage.inside)
        if outer in stages:
            graph[outer].append(key)
    return graph


def _consumed_stages(graph: Graph) -> set[StageKey]:
    """Return the stages that another stage reads from."""
    return set().union(*graph.values())


def _connected_components(graph: Graph) -> dict[StageKey, StageKey]:
    """Map each stage to the one stage that represents its connected component."""
    neighbours = {key: list(producers) for key, producers in graph.items()}
    for key, producers in graph.items():
        for producer in producers:
            neighbours[producer].append(key)
    component_of: dict[StageKey, StageKey] = {}
    for start in graph:
        pending = [start]
        while pending:
            key = pending.pop()
            if key not in component_of:
                component_of[key] = start
                pending += neighbours[key]
    return component_of


def _topological_order(graph: Graph) -> Iterator[StageKey]:
    """Yield each stage after its producers.

    The search is depth first from the end of each pipeline, so that a branch stays together. A loop
    that rebuilds a dataset from itself makes a cycle, which is cut at an arbitrary point.
    """
    consumed = _consumed_stages(graph)
    ends_first = sorted(graph, key=lambda key: key in consumed)
    seen: set[StageKey] = set()
    for start in ends_first:
        if start in seen:
            continue
        seen.add(start)
        path = [start]
        while path:
            unseen = next((producer for producer in graph[path[-1]] if producer not in seen), None)
            if unseen is None:
                yield path.pop()
            else:
                seen.add(unseen)
                path.append(unseen)


def _assign_lanes(stages: list[StageRow], graph: Graph) -> list[_RowLanes]:
    """Give each stage a lane, which it occupies until the row of its last consumer."""
    position = {_key(stage): index for index, stage in enumerate(stages)}
    producers_above: Graph = {}  # without the edges that close a cycle
    consumers_left: Counter[StageKey] = Counter()
    for key, index in position.items():
        producers_above[key] = [producer for producer in graph[key] if position[producer] < index]
        consumers_left.update(producers_above[key])

    rows = []
    occupied: dict[StageKey, int] = {}
    for key, producers in producers_above.items():
        arriving = []
        freed = []
        for producer in producers:
            _, producer_id = producer
            arriving.append((occupied[producer], producer_id))
            consumers_left[producer] -= 1
            if consumers_left[producer] == 0:
                freed.append(occupied.pop(producer))
        passing = sorted(occupied.values())
        # Continue in a producer's lane if one ends here, or else take the first empty lane.
        available = freed or set(range(len(passing) + 1)) - set(passing)
        own = min(available)
        if consumers_left[key]:
            occupied[key] = own
        rows.append(_RowLanes(own, passing, arriving, continues=key in occupied))
    return rows
