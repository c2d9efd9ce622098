"""Objects, each under the one that keeps it alive, with what they weigh."""

from __future__ import annotations

from typing import Any, Iterator

from tfleak.agent.heap import classes as c
from tfleak.agent.heap.origins import Origins, pointer_in
from tfleak.agent.ledger.blocks import split
from tfleak.agent.tensorflow import datasets

SAMPLED_BELOW = 2048  # mirrors buffers.h
_SHARED_BY_MANY = 8
_TENSOR_OBJECT = 600  # with its handle: all that can be seen of one whose data is out of sight
_ARRAY_DATA, _MAPPED_DATA, _HEADER = 16, 16, 16


class Node:
    __slots__ = (
        "children", "cls", "count", "holder", "key", "met", "notable", "parent", "recorded", "size",
        "stands_for", "subject", "thing", "total", "used", "way",
    )  # fmt: skip

    def __init__(self, parent: Node | None, way: int, key: Any, thing: Any, cls: c.Class) -> None:
        self.parent, self.way, self.key, self.thing, self.cls = parent, way, key, thing, cls
        self.children: list[Node] = []
        self.stands_for = 1.0  # of its parent's members
        self.met = 1
        self.size = 0
        self.holder = self.recorded = 0
        self.used: int | None = None  # the part of it that views show, if only they keep it
        self.subject: int | None = None
        self.count = self.total = 0.0  # how many like it there are; their bytes with all below
        self.notable = False

    def path(self) -> list[Node]:
        nodes: list[Node] = []
        node: Node | None = self
        while node:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def below(self) -> Iterator[Node]:
        queue = [self]
        for node in queue:
            yield node
            queue += node.children

    def heaviest_child(self) -> Node | None:
        return max(self.children, key=lambda child: child.total, default=None)

    @property
    def is_exact(self) -> bool:
        """A small block is recorded only by chance, so its holder is a vote for its like."""
        return self.recorded > SAMPLED_BELOW


class Tree:
    """Close it: it refers to the job's objects, and its nodes to each other."""

    def __init__(self, classes: c.Classes, origins: Origins) -> None:
        self.classes = classes
        self.origins = origins
        self.nodes: list[Node] = []
        self.known: dict[int, Node] = {}
        self._data_seen: dict[int, Node] = {}

    def add(self, parent: Node | None, way: int, key: Any, thing: Any) -> Node:
        node = self.known[id(thing)] = Node(parent, way, key, thing, self.classes.of(thing))
        self.nodes.append(node)
        if parent:
            parent.children.append(node)
        return node

    def weigh(self, node: Node) -> None:
        thing, cls = node.thing, node.cls
        if cls.shape == c.TENSOR:
            self._weigh_tensor(node)
            return
        node.size = (cls.size_of(thing) + _HEADER - 1) // _HEADER * _HEADER
        if cls.shape == c.ARRAY:
            self._weigh_array(node)
        elif cls.module == "mmap":
            node.holder, node.recorded = self.origins.of_data(
                thing, pointer_in(thing, _MAPPED_DATA)
            )
            node.size += node.recorded
        elif node.size > SAMPLED_BELOW and not cls.is_one_block:
            node.holder, node.recorded = self.origins.of_buffer(thing, cls.fixed_size)
        else:
            node.size += 0 if cls.shape == c.ATOM else _HEADER
            node.holder, node.recorded = self.origins.of_object(thing)

    def add_up(self) -> None:
        for node in self.nodes:
            above = node.parent.count if node.parent and node.met < _SHARED_BY_MANY else 1
            node.count = above * (node.stands_for if node.met < _SHARED_BY_MANY else 1)
            node.total = node.count * node.size
        for node in reversed(self.nodes):
            node.notable = node.notable or node.subject is not None
            if node.parent:
                node.parent.total += node.total
                node.parent.notable |= node.notable

    def close(self) -> None:
        for node in self.nodes:
            node.parent = node.thing = node.key = None
            node.children = []
        self.nodes, self.known, self._data_seen = [], {}, {}

    def _weigh_array(self, node: Node) -> None:
        array, plain = node.thing, node.cls.base
        base = plain.base.__get__(array)
        # A base of any other kind, such as a capsule, is all that there is to see of the owner.
        owners = (c.ARRAY, c.TENSOR, c.ATOM)
        lent = base is not None and (
            self.classes.of(base).shape in owners
            or self.classes.of(base).name in ("mmap", "memoryview")
        )
        if lent:
            node.holder, node.recorded = self.origins.of_object(array)
        else:
            node.size += 0 if base is None else plain.nbytes.__get__(array)
            node.holder, node.recorded = self.origins.of_data(array, pointer_in(array, _ARRAY_DATA))

    def _weigh_variable(self, handle: Node, variable: dict[str, Any]) -> None:
        """Its address cannot be had without running an op, so any tensor of its size stands in."""
        shape, dtype = variable.get("_shape"), variable.get("_dtype")
        if shape is not None and dtype is not None:
            handle.size = (shape.num_elements() or 0) * dtype.size
            handle.holder, handle.recorded = self.origins.take_tensor_of(handle.size)

    def _weigh_tensor(self, node: Node) -> None:
        tensor = node.thing
        if node.parent and node.parent.cls.role == "variable" and tensor.dtype.name == "resource":
            self._weigh_variable(node, node.parent.cls.attributes(node.parent.thing))
            return
        try:
            shown = tensor._num_elements() * tensor.dtype.size
            address = datasets.host_address(tensor)
        except Exception:  # its op failed, or its device has no plain memory
            return
        node.size = shown + _TENSOR_OBJECT * (tensor.dtype.name in ("string", "variant"))
        node.holder, node.recorded = self.origins.of_data(tensor, address)
        if address is None and tensor.dtype.name != "string":  # on a GPU, so known only by its size
            node.holder, node.recorded = self.origins.take_tensor_of(shown)
        if not node.recorded and address is None:
            node.holder, node.recorded = self.origins.of_object(tensor)
        whole = self.origins.around(address) if address else None
        if whole:
            address, (node.holder, node.recorded) = whole[0], split(whole[1])
            node.size = node.recorded
            node.used = shown if shown < node.size else None
        first = self._data_seen.setdefault(address, node) if address else node
        if first is not node:  # tensors can share one buffer
            first.met += 1
            first.used = None if first.used is None or node.used is None else first.used + shown
            node.size = node.holder = node.recorded = 0
            node.used = None
