"""A spanning tree of the heap: each object stands under one that keeps it alive, with its size."""

from __future__ import annotations

from typing import Any, Mapping

from tfleak.agent.heap import classes
from tfleak.agent.heap.classes import Class, Classes
from tfleak.agent.heap.origins import UNKNOWN, Origins, read_pointer
from tfleak.agent.tensorflow import datasets

SAMPLED_BELOW = 2048  # the ledger records only a sample of the blocks up to this size
_SHARED_BY_MANY = 8  # an object that is met this often is one object, and stands for no others
_TENSOR_OBJECT = 600  # with its handle: all that can be seen of a tensor whose data is elsewhere
_ALIGNMENT = _GC_HEADER = 16
# The pointer to the data comes straight after the object's header, in NumPy's PyArrayObject and in
# https://github.com/python/cpython/blob/v3.11.0/Modules/mmapmodule.c
_DATA_POINTER = 16


class Node:
    """An object in the tree. If it is a sampled member of a collection, it stands for others."""

    __slots__ = (
        "access", "account_id", "children", "cls", "count", "is_notable", "key", "native_bytes",
        "obj", "parent", "recorded", "sampled", "shown", "size", "stands_for", "subject",
        "times_met", "total",
    )  # fmt: skip

    def __init__(self, parent: Node | None, access: int, key: Any, obj: Any, cls: Class) -> None:
        self.parent = parent
        self.access = access  # with `key`, this is the edge from the parent
        self.key = key
        self.obj = obj
        self.cls = cls
        self.children: list[Node] = []
        self.stands_for = 1.0  # how many of its parent's members
        self.times_met = 1
        self.size = 0
        self.native_bytes = 0  # the part of `size` that is in native blocks which it points to
        self.account_id = 0  # the ledger's account that allocated it
        self.recorded = 0  # the bytes that the ledger has for that allocation
        # The bytes that a search found, by account. Several lines can allocate for one object.
        self.sampled: dict[int, int] | None = None
        self.shown: int | None = None  # the bytes that views cover, if only views keep it
        self.subject: int | None = None  # the Census that counts it
        self.is_notable = False  # it is worth reporting, however small it seems
        # `Tree.add_up` sets these two.
        self.count = 0.0  # how many objects in the whole heap it stands for
        self.total = 0.0  # the bytes of those, with all that is below them

    def path(self) -> list[Node]:
        """Return the nodes from the root down to this one."""
        nodes: list[Node] = []
        node: Node | None = self
        while node:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def subtree(self) -> list[Node]:
        """Return this node and all that are below it, breadth first."""
        nodes = [self]
        for node in nodes:  # the list grows meanwhile
            nodes += node.children
        return nodes

    def add_sampled_bytes(self, account_id: int, size: int, is_native: bool) -> None:
        """Add bytes that a search found in the object, or in native memory behind it."""
        self.sampled = self.sampled or {}
        self.sampled[account_id] = self.sampled.get(account_id, 0) + size
        self.size += size
        if is_native:
            self.native_bytes += size

    def scale(self, factors: Mapping[int, float]) -> None:
        """Multiply the bytes that a search found by each account's factor."""
        before = self.size
        if self.sampled:
            for account_id, size in self.sampled.items():
                self.sampled[account_id] = round(size * factors.get(account_id, 1))
            self.size = sum(self.sampled.values())
        else:
            self.size = round(before * factors.get(self.account_id, 1))
        if before:
            self.native_bytes = self.native_bytes * self.size // before

    def heaviest_child(self) -> Node | None:
        return max(self.children, key=lambda child: child.total, default=None)

    @property
    def is_exact(self) -> bool:
        """Return whether the ledger records every block of this size, and not just a sample."""
        return self.recorded > SAMPLED_BELOW


class Tree:
    """The nodes of one walk or search. Close it: it has cycles, and refers to the job's objects."""

    def __init__(self, known_classes: Classes, origins: Origins) -> None:
        self.classes = known_classes
        self.origins = origins
        self.nodes: list[Node] = []  # a parent comes before its children
        self.known: dict[int, Node] = {}  # by the id of the object
        self._tensors_by_address: dict[int, Node] = {}

    def add(self, parent: Node | None, access: int, key: Any, obj: Any) -> Node:
        node = self.known[id(obj)] = Node(parent, access, key, obj, self.classes.of(obj))
        self.nodes.append(node)
        if parent:
            parent.children.append(node)
        return node

    def measure(self, node: Node) -> None:
        """Fill in a node's size, and the account that allocated it."""
        obj, cls = node.obj, node.cls
        if cls.kind == classes.TENSOR:
            self._measure_tensor(node)
            return
        node.size = (cls.size_of(obj) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        if cls.kind == classes.ARRAY:
            self._measure_array(node)
        elif cls.module == "mmap":
            address = read_pointer(obj, _DATA_POINTER)
            node.account_id, node.recorded = self.origins.data_origin(obj, address)
            node.size += node.recorded
        elif node.size > SAMPLED_BELOW and not cls.is_one_block:
            node.account_id, node.recorded = self.origins.buffer_origin(obj, cls.fixed_size)
        else:
            if cls.kind != classes.ATOM:
                node.size += _GC_HEADER
            node.account_id, node.recorded = self.origins.object_origin(obj)

    def add_up(self) -> None:
        """Set each node's `count` and `total`, and mark the ancestors of notable nodes."""
        for node in self.nodes:
            if node.times_met >= _SHARED_BY_MANY:
                node.count = 1
            elif node.parent:
                node.count = node.parent.count * node.stands_for
            else:
                node.count = node.stands_for
            node.total = node.count * node.size
        for node in reversed(self.nodes):
            if node.subject is not None:
                node.is_notable = True
            if node.parent:
                node.parent.total += node.total
                node.parent.is_notable |= node.is_notable

    def close(self) -> None:
        for node in self.nodes:
            node.parent = node.obj = node.key = None
            node.children = []
        self.nodes, self.known, self._tensors_by_address = [], {}, {}

    def _measure_array(self, node: Node) -> None:
        array, ndarray = node.obj, node.cls.base
        base = ndarray.base.__get__(array)
        if base is not None and self._can_be_measured(base):  # the base will get the data's bytes
            node.account_id, node.recorded = self.origins.object_origin(array)
            return
        if base is not None:  # such as a capsule. `__sizeof__` has left the data out
            node.size += ndarray.nbytes.__get__(array)
        address = read_pointer(array, _DATA_POINTER)
        node.account_id, node.recorded = self.origins.data_origin(array, address)

    def _can_be_measured(self, base: Any) -> bool:
        cls = self.classes.of(base)
        is_buffer = cls.name in ("mmap", "memoryview")
        return is_buffer or cls.kind in (classes.ARRAY, classes.TENSOR, classes.ATOM)

    def _measure_tensor(self, node: Node) -> None:
        tensor, parent = node.obj, node.parent
        if parent and parent.cls.role == "variable" and tensor.dtype.name == "resource":
            self._measure_variable(node, parent.cls.attributes(parent.obj))
            return
        try:
            data_bytes = tensor._num_elements() * tensor.dtype.size
            address = datasets.host_address(tensor)
        except Exception:  # its op failed, or its device has no plain memory
            return
        node.size = data_bytes
        if tensor.dtype.name in ("string", "variant"):
            node.size += _TENSOR_OBJECT
        node.account_id, node.recorded = self.origins.data_origin(tensor, address)
        if address is None:
            if tensor.dtype.name != "string":  # it is on a GPU, so it is known only by its size
                node.account_id, node.recorded = self.origins.origin_by_size(data_bytes)
            if not node.recorded:
                node.account_id, node.recorded = self.origins.object_origin(tensor)
        elif address:
            self._charge_whole_buffer(node, address, data_bytes)

    def _measure_variable(self, handle: Node, variable: dict[str, Any]) -> None:
        """Give a variable's handle the size of its value, and the origin of a tensor of that size.

        The address of the value cannot be had without running an op.
        """
        shape, dtype = variable.get("_shape"), variable.get("_dtype")
        if shape is not None and dtype is not None:
            handle.size = (shape.num_elements() or 0) * dtype.size
            handle.account_id, handle.recorded = self.origins.origin_by_size(handle.size)

    def _charge_whole_buffer(self, node: Node, address: int, data_bytes: int) -> None:
        """Give a buffer's bytes to the first tensor that points into it, and none to the others."""
        enclosing = self.origins.enclosing_tensor(address)
        if enclosing:
            address, (node.account_id, node.recorded) = enclosing
            node.size = node.recorded
            node.shown = data_bytes if data_bytes < node.size else None
        first = self._tensors_by_address.setdefault(address, node)
        if first is node:
            return
        first.times_met += 1
        if first.shown is None or node.shown is None:
            first.shown = None
        else:
            first.shown += data_bytes
        node.account_id, node.recorded = UNKNOWN
        node.size, node.shown = 0, None
