"""How one process's datasets connect, and the stages that they belong to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from tfleak.analysis.model.type_paths import match_by_type, same_op
from tfleak.recording.events import Call, Consumer, Node, RuntimeNode, Stage, TensorFlow, UserText
from tfleak.recording.streams import Stream


class Topology:
    def __init__(self, stream: Stream) -> None:
        self.stages = {stage.id: stage for stage in stream.all(Stage)}
        self.variants: dict[int, list[Node]] = defaultdict(list)
        for node in stream.all(Node):
            if node.stage in self.stages:
                self.variants[node.id].append(node)
        self.nodes = {id: variants[-1] for id, variants in self.variants.items()}
        self.consumers = stream.all(Consumer)
        self.holder_nodes = {id: id for id in self.nodes}
        # Holders that stand for several nodes at once, where the ledger cannot tell them apart.
        self.mixed_holders: dict[int, list[int]] = {}
        tensorflow = stream.last(TensorFlow)
        runtime_nodes = sorted(stream.all(RuntimeNode), key=lambda runtime: -runtime.id)
        self.named = tensorflow is None or tensorflow.stages_named
        self.outputs: dict[int, list[Node]] = defaultdict(list)
        self.members: dict[int, list[Node]] = defaultdict(list)
        self._inner: dict[int | None, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            self._index(node)
        for runtime in runtime_nodes if self.named else ():
            self._place(runtime)
        if not self.named:
            read = {consumer.node for consumer in self.consumers}
            for holder, ids in match_by_type(runtime_nodes, self.nodes, self.outputs, read).items():
                if len(ids) == 1:
                    self.holder_nodes[holder] = ids[0]
                else:
                    self.mixed_holders[holder] = ids

    def inputs(self, node: Node) -> list[Node]:
        ids = dict.fromkeys(id for variant in self.variants[node.id] for id in variant.inputs)
        return [self.nodes[id] for id in ids if id in self.nodes and id != node.id]

    def inner(self, node: Node) -> list[Node]:
        """The nodes built in this one's function, in order: the last is what it returns."""
        return self._inner.get(node.id, [])

    def upstream(self, node: Node) -> Iterator[Node]:
        """The node and all that feeds it, nearest first."""
        return reach([node], lambda each: self.inputs(each) + self.inner(each))

    def downstream(self, node: Node) -> Iterator[Node]:
        """The node and all that it feeds, nearest first."""

        def fed_by(each: Node) -> list[Node]:
            outer = self.nodes.get(each.outer or 0)
            return self.outputs[each.id] + ([outer] if outer else [])

        return reach([node], fed_by)

    def straight_upstream(self, node: Node) -> Iterator[Node]:
        """What feeds the node, for as long as there is just one line of it."""
        seen = {node.id}
        while len(inputs := self.inputs(node)) == 1 and inputs[0].id not in seen:
            node = inputs[0]
            seen.add(node.id)
            yield node

    def _index(self, node: Node) -> None:
        self.members[node.stage].append(node)
        self._inner[node.outer].append(node)
        for source in self.inputs(node):
            self.outputs[source.id].append(node)

    def _place(self, runtime: RuntimeNode) -> None:
        """A holder that the agent did not name is one of the user's datasets whose op takes no
        name, or a helper of the stage that it feeds, or a stage that TensorFlow added."""
        before = self.holder_nodes.get(runtime.input or 0)
        after = self.nodes.get(self.holder_nodes.get(runtime.output or 0, 0))
        if after is not None:
            feeders = [n for n in self.inputs(after) + self.inner(after) if _may_be(n, runtime)]
            self.holder_nodes[runtime.id] = min(n.id for n in feeders or [after])
        elif before is not None:
            follows = (n for n in self.downstream(self.nodes[before]) if _may_be(n, runtime))
            own = min(follows, key=lambda node: node.id, default=None)
            self.holder_nodes[runtime.id] = own.id if own else self._add(runtime, before)

    def _add(self, runtime: RuntimeNode, before: int) -> int:
        op = UserText(runtime.op.removesuffix("V2"))
        frames = self.stages[self.nodes[before].stage].call.frames
        self.stages[runtime.id] = Stage(runtime.id, Call(frames, op), added_by_tensorflow=True)
        node = Node(runtime.id, runtime.id, op, [before], [], outer=self.nodes[before].outer)
        node.arguments = {"buffer_size": -1} if op == "Prefetch" else {}
        self.variants[node.id], self.nodes[node.id] = [node], node
        self._index(node)
        return node.id


def reach(starts: Iterable[Node], onward: Callable[[Node], list[Node]]) -> Iterator[Node]:
    """Each once, nearest first."""
    queue = list(starts)
    seen = {node.id for node in queue}
    for node in queue:
        yield node
        new = {each.id: each for each in onward(node) if each.id not in seen}
        seen.update(new)
        queue += new.values()


def _may_be(node: Node, runtime: RuntimeNode) -> bool:
    return not node.named and bool(node.element) and same_op(node.op, runtime.op)
