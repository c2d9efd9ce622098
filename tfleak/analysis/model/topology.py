"""Builds the graph of one process's datasets, and matches the ledger's holders to its nodes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from tfleak.recording.events import Call, Consumer, Node, RuntimeNode, Stage, TensorFlow, UserText
from tfleak.recording.streams import Stream

# The types of stage that survive TensorFlow's rewrites, in the order in which they run when they
# are merged, as in ShuffleAndRepeat.
_LANDMARKS = ("Shuffle", "Repeat", "Prefetch", "Cache", "Batch", "Interleave", "Zip", "Concatenate")
_MAX_PATHS = 50

Path = tuple[str, ...]


class Topology:
    """The datasets (nodes) of one process, how they connect, and the stages they belong to."""

    def __init__(self, stream: Stream) -> None:
        self.stages = {stage.id: stage for stage in stream.all(Stage)}
        self.variants: dict[int, list[Node]] = defaultdict(list)
        for node in stream.all(Node):
            if node.stage in self.stages:
                self.variants[node.id].append(node)
        self.nodes = {node_id: variants[-1] for node_id, variants in self.variants.items()}
        self.consumers = stream.all(Consumer)
        self.holder_nodes = {node_id: node_id for node_id in self.nodes}
        # Holders that stand for several nodes at once, where the ledger cannot tell them apart.
        self.mixed_holders: dict[int, list[int]] = {}
        tensorflow = stream.last(TensorFlow)
        runtime_nodes = sorted(stream.all(RuntimeNode), key=lambda runtime: -runtime.id)
        self.named = tensorflow is None or tensorflow.stages_named
        self.outputs: dict[int, list[Node]] = defaultdict(list)
        self.members: dict[int, list[Node]] = defaultdict(list)
        self._inner: dict[int | None, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            self._link(node)
        if self.named:
            for runtime in runtime_nodes:
                self._match_by_neighbours(runtime)
        else:
            self._match_by_type(runtime_nodes)

    def find_node(self, node_id: int | None) -> Node | None:
        """Return the node with this id, or None if the id is missing or was not recorded."""
        return None if node_id is None else self.nodes.get(node_id)

    def outer(self, node: Node) -> Node | None:
        """Return the node in whose function this one was built, such as an interleave."""
        return self.find_node(node.outer)

    def is_added_by_tensorflow(self, node: Node) -> bool:
        """Return whether TensorFlow inserted the node when it optimised the pipeline."""
        return self.stages[node.stage].added_by_tensorflow

    def inputs(self, node: Node) -> list[Node]:
        """Return the direct inputs of all of a node's variants."""
        ids = dict.fromkeys(
            input_id for variant in self.variants[node.id] for input_id in variant.inputs
        )
        return [
            self.nodes[input_id]
            for input_id in ids
            if input_id in self.nodes and input_id != node.id
        ]

    def inner(self, node: Node) -> list[Node]:
        """Return the nodes built in a node's function, in order. The function returns the last."""
        return self._inner.get(node.id, [])

    def upstream(self, node: Node) -> Iterator[Node]:
        """Yield the node and all that feeds it, nearest first."""
        return reach([node], lambda current: self.inputs(current) + self.inner(current))

    def downstream(self, node: Node) -> Iterator[Node]:
        """Yield the node and all that it feeds, nearest first."""

        def fed_by(current: Node) -> list[Node]:
            outer = self.outer(current)
            outputs = self.outputs[current.id]
            return [*outputs, outer] if outer else outputs

        return reach([node], fed_by)

    def straight_upstream(self, node: Node) -> Iterator[Node]:
        """Yield the node's input, and then that one's, for as long as there is exactly one."""
        seen = {node.id}
        while True:
            inputs = self.inputs(node)
            if len(inputs) != 1 or inputs[0].id in seen:
                return
            node = inputs[0]
            seen.add(node.id)
            yield node

    def _link(self, node: Node) -> None:
        """Register a node with its stage, its outer node and its inputs."""
        self.members[node.stage].append(node)
        self._inner[node.outer].append(node)
        for source in self.inputs(node):
            self.outputs[source.id].append(node)

    def _match_by_type(self, runtime_nodes: list[RuntimeNode]) -> None:
        iterated = {consumer.node for consumer in self.consumers}
        matches = match_by_type(runtime_nodes, self.nodes, self.outputs, iterated)
        for holder, node_ids in matches.items():
            if len(node_ids) == 1:
                self.holder_nodes[holder] = node_ids[0]
            else:
                self.mixed_holders[holder] = node_ids

    def _match_by_neighbours(self, runtime: RuntimeNode) -> None:
        """Find the node of a holder that the agent did not name, from the holders next to it.

        It is one of the user's datasets whose op takes no name, or a helper of the stage that it
        feeds, or a stage that TensorFlow added.
        """
        input_id = self._node_id_of_holder(runtime.input)
        output = self.find_node(self._node_id_of_holder(runtime.output))
        if output is not None:
            feeders = self.inputs(output) + self.inner(output)
            matches = [node.id for node in feeders if _may_be(node, runtime)]
            self.holder_nodes[runtime.id] = min(matches, default=output.id)
        elif input_id is not None:
            followers = self.downstream(self.nodes[input_id])
            matches = [node.id for node in followers if _may_be(node, runtime)]
            if matches:
                self.holder_nodes[runtime.id] = min(matches)
            else:
                self.holder_nodes[runtime.id] = self._add_stage(runtime, input_id)

    def _node_id_of_holder(self, holder: int | None) -> int | None:
        return None if holder is None else self.holder_nodes.get(holder)

    def _add_stage(self, runtime: RuntimeNode, input_id: int) -> int:
        """Add a stage and a node for a dataset that TensorFlow inserted, and return their id."""
        op = UserText(runtime.op.removesuffix("V2"))
        source = self.nodes[input_id]
        frames = self.stages[source.stage].call.frames
        self.stages[runtime.id] = Stage(runtime.id, Call(frames, op), added_by_tensorflow=True)
        node = Node(runtime.id, runtime.id, op, [input_id], [], outer=source.outer)
        node.arguments = {"buffer_size": -1} if op == "Prefetch" else {}
        self.variants[node.id] = [node]
        self.nodes[node.id] = node
        self._link(node)
        return node.id


def reach(starts: Iterable[Node], onward: Callable[[Node], list[Node]]) -> Iterator[Node]:
    """Yield each node that can be reached from `starts` by `onward`, breadth first."""
    queue = list(starts)
    seen = {node.id for node in queue}
    for node in queue:
        yield node
        new = {other.id: other for other in onward(node) if other.id not in seen}
        seen.update(new)
        queue += new.values()


def _may_be(node: Node, runtime: RuntimeNode) -> bool:
    """Return whether an unnamed node of the user's could be this runtime node."""
    return not node.named and bool(node.element) and same_op(node.op, runtime.op)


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

    This is for datasets that have no names, as in TensorFlow 1.15. There the ledger knows a stage
    by the types of the stages that follow it. TensorFlow's rewrites merge and drop stages, so only
    the types that survive them are compared.

    `runtime_nodes` must have outputs before their inputs. `iterated` has the ids of the nodes that
    the job iterates over.
    """

    def paths_from(node: Node, seen: frozenset[int]) -> Iterator[Path]:
        following = outputs.get(node.id, [])
        outer = None if node.outer is None else nodes.get(node.outer)
        if outer and not following:
            following = [outer]
        if node.id in iterated or not following:
            yield _landmarks(node.op)
        for later in following:
            if later.id not in seen:
                for rest in paths_from(later, seen | {node.id}):
                    yield _landmarks(node.op) + rest

    paths = {
        node_id: set(islice(paths_from(node, frozenset()), _MAX_PATHS))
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
