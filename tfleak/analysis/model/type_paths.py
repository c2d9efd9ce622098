"""Matches the ledger's stages to the user's where datasets have no names, as in TensorFlow 1.15.

There the ledger knows a stage by the types of the stages that follow it. TensorFlow's rewrites
merge and drop stages, so only the types that survive them are compared.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from tfleak.recording.events import Node, RuntimeNode

# The types that survive, in the order in which they run when merged, as in ShuffleAndRepeat.
_LANDMARKS = ("Shuffle", "Repeat", "Prefetch", "Cache", "Batch", "Interleave", "Zip", "Concatenate")
_MOST_PATHS = 50

Path = tuple[str, ...]


def same_op(python: str, runtime: str) -> bool:
    """Return whether the name of an op in Python and one at run time may mean the same op."""
    python, runtime = python.lower(), runtime.lower().removesuffix("v2")
    return python in runtime or runtime in python


def match_by_type(
    runtime_nodes: Sequence[RuntimeNode],
    nodes: Mapping[int, Node],
    outputs: Mapping[int, list[Node]],
    iterated: Collection[int | None],
) -> dict[int, list[int]]:
    """Map the id of each runtime node to the ids of the user's nodes that it may be.

    `runtime_nodes` must have outputs before their inputs. `iterated` has the ids of the nodes that
    the job iterates over.
    """

    def paths_from(node: Node, seen: frozenset[int]) -> Iterator[Path]:
        following = outputs.get(node.id, [])
        outer = nodes.get(node.outer or 0)
        if outer and not following:
            following = [outer]
        if node.id in iterated or not following:
            yield _landmarks(node.op)
        for later in following:
            if later.id not in seen:
                for rest in paths_from(later, seen | {node.id}):
                    yield _landmarks(node.op) + rest

    paths = {
        node_id: set(islice(paths_from(node, frozenset()), _MOST_PATHS))
        for node_id, node in nodes.items()
    }
    runtime_paths: dict[int | None, Path] = {}
    matches = {}
    for runtime in runtime_nodes:
        path = _landmarks(runtime.op) + runtime_paths.get(runtime.output, ())
        runtime_paths[runtime.id] = path
        similar = [
            node_id
            for node_id, node in nodes.items()
            if same_op(node.op, runtime.op) and path in paths[node_id]
        ]
        op = runtime.op.removesuffix("V2")
        exact = [node_id for node_id in similar if nodes[node_id].op == op]
        if similar:
            matches[runtime.id] = exact or similar
    return matches


def _landmarks(op: str) -> Path:
    return tuple(landmark for landmark in _LANDMARKS if landmark in op)
