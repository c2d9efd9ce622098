"""Matches the ledger's stages to the user's where datasets have no names, as in TensorFlow 1.15.

There the ledger knows a stage by the types of the stages that follow it. TensorFlow's rewrites
merge and drop stages, so only the types that survive them are compared.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from tfleak.recording.events import Node, RuntimeNode

# In the order in which they run when two are merged, as in ShuffleAndRepeat.
_LANDMARKS = ("Shuffle", "Repeat", "Prefetch", "Cache", "Batch", "Interleave", "Zip", "Concatenate")
_MOST_PATHS = 50

Path = tuple[str, ...]


def same_op(python: str, runtime: str) -> bool:
    python, runtime = python.lower(), runtime.lower().removesuffix("v2")
    return python in runtime or runtime in python


def match_by_type(
    runtime_nodes: Sequence[RuntimeNode],
    nodes: Mapping[int, Node],
    outputs: Mapping[int, list[Node]],
    read: Collection[int | None],
) -> dict[int, list[int]]:
    """For each holder, the nodes that it may be. `read` has the nodes that are iterated."""

    def paths_from(node: Node, seen: frozenset[int]) -> Iterator[Path]:
        outer = nodes.get(node.outer or 0)
        following = outputs.get(node.id) or ([outer] if outer else [])
        if node.id in read or not following:
            yield _landmarks(node.op)
        for later in following:
            if later.id not in seen:
                yield from (
                    _landmarks(node.op) + rest for rest in paths_from(later, seen | {node.id})
                )

    paths = {
        id: set(islice(paths_from(node, frozenset()), _MOST_PATHS)) for id, node in nodes.items()
    }
    runtime_paths: dict[int | None, Path] = {}
    matches = {}
    for runtime in runtime_nodes:  # outputs come first
        path = runtime_paths[runtime.id] = _landmarks(runtime.op) + runtime_paths.get(
            runtime.output, ()
        )
        ids = [
            id for id, node in nodes.items() if same_op(node.op, runtime.op) and path in paths[id]
        ]
        exact = [id for id in ids if nodes[id].op == runtime.op.removesuffix("V2")]
        if ids:
            matches[runtime.id] = exact or ids
    return matches


def _landmarks(op: str) -> Path:
    return tuple(landmark for landmark in _LANDMARKS if landmark in op)
