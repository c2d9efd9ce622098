"""Finds the datasets and iterators whose number of live instances keeps growing."""

from dataclasses import dataclass

from tfleak.analysis.accounts import shapes
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.topology import Topology, reach
from tfleak.recording.events import Call, Consumer, Node


@dataclass(frozen=True, eq=False)
class LiveInstances:
    """The live instances of a dataset or iterator that the job creates again and again."""

    subject: int  # the id of the dataset's node or of the iterator's consumer
    call: Call  # where they are created
    are_iterators: bool
    graph_mode: bool
    alive: int
    stages: set[int]  # the stages that each instance keeps, except those that an earlier entry has


def find_live_instances(process: Process) -> list[LiveInstances]:
    """Return the datasets and iterators that accumulate, with each stage in one entry at most.

    Iterators are tried first, and then datasets from the end of each pipeline, so that the first
    entry that covers a fault takes in all of its stages.
    """
    topology = process.topology
    candidates: list[Consumer | Node] = [*topology.consumers, *reversed(topology.nodes.values())]
    accumulating = []
    taken: set[int] = set()
    for candidate in candidates:
        last_node = candidate.node if isinstance(candidate, Consumer) else candidate.id
        if last_node not in topology.nodes or last_node in taken:
            continue
        alive = count_if_accumulating(process, candidate.id)
        if not alive:
            continue
        nodes = _nodes_kept_by(topology.nodes[last_node], topology, taken)
        taken.update(node.id for node in nodes)
        call = candidate.call if isinstance(candidate, Consumer) else process.call_of(candidate)
        instances = LiveInstances(
            subject=candidate.id,
            call=call,
            are_iterators=isinstance(candidate, Consumer),
            graph_mode=candidate.graph_mode,
            alive=alive,
            stages={node.stage for node in nodes},
        )
        accumulating.append(instances)
    return accumulating


def _nodes_kept_by(last: Node, topology: Topology, taken: set[int]) -> list[Node]:
    """Return a node, its inputs that are not `taken`, and the nodes TensorFlow added after them."""

    def free_inputs(node: Node) -> list[Node]:
        inputs = topology.inputs(node) + topology.inner(node)
        return [source for source in inputs if source.id not in taken]

    nodes = list(reach([last], free_inputs))
    outputs = [output for node in nodes for output in topology.outputs[node.id]]
    return nodes + [node for node in outputs if topology.stages[node.stage].added_by_tensorflow]


def count_if_accumulating(process: Process, subject: int) -> int:
    """Return the peak number of live instances if that number grows steadily, or else 0."""
    censuses = process.timeline.censuses.get(subject, [])
    peak = max((census.alive for _, census in censuses), default=0)
    if peak < process.policy.fewest_rises:
        return 0
    alive = process.timeline.alive(subject)
    shape = shapes.classify(alive, process.phases, 0, len(alive) - 1)
    return peak if shape.grows else 0
