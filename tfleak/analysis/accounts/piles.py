"""The datasets and iterators of which more and more exist."""

from dataclasses import dataclass

from tfleak.analysis.accounts import segmenter
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.topology import reach
from tfleak.recording.events import Call, Node


@dataclass(frozen=True, eq=False)
class Pile:
    subject: int
    call: Call  # where they are made
    of_iterators: bool
    graph_mode: bool
    alive: int
    stages: set[int]  # those that each one keeps, and that no earlier pile has


def find_piles(process: Process) -> list[Pile]:
    """Iterators first, then datasets from the end of each pipeline, so that the first pile over
    a fault takes in all of it."""
    topology, taken, piles = process.topology, set[int](), []
    subjects = [(c.id, c.call, c.node, c.graph_mode, True) for c in topology.consumers]
    for node in reversed(topology.nodes.values()):
        subjects.append((node.id, process.call_of(node), node.id, node.graph_mode, False))

    def feeders(node: Node) -> list[Node]:
        return [n for n in topology.inputs(node) + topology.inner(node) if n.id not in taken]

    for subject, call, tail, graph_mode, of_iterators in subjects:
        if tail in topology.nodes and tail not in taken and (alive := piling_up(process, subject)):
            nodes = list(reach([topology.nodes[tail]], feeders))
            after = [output for node in nodes for output in topology.outputs[node.id]]
            nodes += [node for node in after if topology.stages[node.stage].added_by_tensorflow]
            taken.update(node.id for node in nodes)
            stages = {node.stage for node in nodes}
            piles.append(Pile(subject, call, of_iterators, graph_mode, alive, stages))
    return piles


def piling_up(process: Process, subject: int) -> int:
    """How many exist, if their number grows steadily; otherwise 0."""
    most = max(
        (census.alive for _, census in process.timeline.censuses.get(subject, [])), default=0
    )
    if most < process.policy.fewest_rises:
        return 0
    alive = process.timeline.alive(subject)
    return most if segmenter.over_the_run(alive, process.phases, 0, len(alive) - 1).grows else 0
