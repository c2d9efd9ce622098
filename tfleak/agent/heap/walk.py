"""The two ways to fill a Tree: a walk from the job's variables, and a search of the whole heap."""

from __future__ import annotations

import sys
from collections import Counter, deque
from typing import Any, Callable, Deque, Iterable, Tuple

from tfleak.agent.heap import classes, edges
from tfleak.agent.heap.classes import module_globals
from tfleak.agent.heap.edges import Scope
from tfleak.agent.heap.tree import Node, Tree
from tfleak.agent.ledger.blocks import FROM_CYCLE, FROM_NATIVE, Blocks, ReferenceChain
from tfleak.agent.python import frames
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.recording.events.kinds import ReferenceScope
from tfleak.recording.writer import cpu_time

_MAX_OBJECTS = 40_000
_MAX_SECONDS = 0.25  # of CPU time, so that a busy machine gets the same answer
_MAX_IN_LIBRARIES = 12_000
_MAX_MEMBERS = 512  # that are sampled of one collection
_FEW_MEMBERS = 12  # these are like a record's fields, and need not share their budget
_ROLES_WITH_WEIGHTS = ("Keras model", "Keras layer", "Keras callback", "optimizer", "variable")
_COLLECTIONS = (classes.SEQUENCE, classes.MAPPING, classes.CACHE, classes.ARRAY)

# Nodes that wait to be expanded, each with how many like it must share the budget of members.
_Queue = Deque[Tuple[Node, int]]


class Walk:
    """Walks breadth first from the job's variables, within a budget of objects and of time.

    The job's own data comes first. Models, and then other libraries' objects, get what is left.
    """

    def __init__(self, tree: Tree, subject_of: Callable[[Any], int | None]) -> None:
        self._tree = tree
        self._subject_of = subject_of
        self._own: _Queue = deque()
        self._models: _Queue = deque()
        self._libraries: _Queue = deque()
        self._arrays: list[Node] = []
        self._module_globals = {id(module_globals(module)) for module in list(sys.modules.values())}
        self._deadline = cpu_time() + _MAX_SECONDS

    def run(self, scopes: list[Scope]) -> bool:
        """Fill the tree, and return whether all of the job's own data was seen."""
        tree = self._tree
        for scope in scopes:
            root = tree.add(None, edges.UNNAMED, None, scope)
            queue = self._own if scope.is_users else self._libraries
            queue.append((root, 1))
            self._expand_own(len(tree.nodes) + _MAX_OBJECTS // 2)  # so later scopes get a turn
        self._expand_own(_MAX_OBJECTS)
        is_complete = not self._own

        most_nodes = len(tree.nodes) + _MAX_IN_LIBRARIES
        while (self._models or self._libraries) and self._has_budget(most_nodes):
            self._expand_next(self._models or self._libraries)
            self._expand_own(most_nodes)
        self._add_array_bases()
        return is_complete

    def _has_budget(self, most_nodes: int) -> bool:
        return len(self._tree.nodes) < min(most_nodes, _MAX_OBJECTS) and cpu_time() < self._deadline

    def _expand_own(self, most_nodes: int) -> None:
        while self._own and self._has_budget(most_nodes):
            self._expand_next(self._own)

    def _expand_next(self, queue: _Queue) -> None:
        node, peers = queue.popleft()
        if node.cls.kind in _COLLECTIONS:
            members, stands_for = edges.sample_members(node.obj, node.cls, _MAX_MEMBERS // peers)
            members_peers = peers * len(members) if len(members) > _FEW_MEMBERS else peers
            for edge in members:
                child = self._add(node, edge)
                if child:
                    child.stands_for = stands_for
                    self._enqueue(child, members_peers, queue)
        for edge in edges.fields(node.obj, node.cls):
            child = self._add(node, edge)
            if child:
                self._enqueue(child, peers, queue)

    def _add(self, parent: Node, edge: edges.Edge) -> Node | None:
        """Add the object that an edge leads to, unless it is known or is not the job's data."""
        tree, obj = self._tree, edge[2]
        known = tree.known.get(id(obj))
        if known:
            known.times_met += 1
            return None
        kind = tree.classes.of(obj).kind
        if kind == classes.MODULE or id(obj) in self._module_globals:
            return None
        if kind == classes.CLASS and not tree.classes.describe(obj).is_users:
            return None
        node = tree.add(parent, *edge)
        tree.measure(node)
        if kind == classes.ARRAY:
            self._arrays.append(node)
        elif kind != classes.ATOM:
            node.subject = self._subject_of(obj)
        return node

    def _enqueue(self, node: Node, peers: int, parents_queue: _Queue) -> None:
        """Put a node in the queue that it belongs to, if it can refer to anything."""
        cls, queue = node.cls, parents_queue
        if cls.kind in (classes.ATOM, classes.TENSOR):
            return
        if cls.kind == classes.ARRAY:
            if edges.is_object_array(node.obj, cls):
                queue.append((node, peers))
            return
        code = edges.code_of(node.obj, cls)
        if cls.is_users or (code and frames.is_users(code.co_filename)):
            queue = self._own
        elif cls.role in _ROLES_WITH_WEIGHTS:
            queue = self._models
        elif cls.is_librarys or code:
            queue = self._libraries
        queue.append((node, peers))

    def _add_array_bases(self) -> None:
        """Add the objects that own the data of views.

        This comes last, so that an array is charged to its views only if nothing else refers to it.
        """
        tree = self._tree
        for view in self._arrays:  # the list grows meanwhile
            ndarray = view.cls.base
            base = ndarray.base.__get__(view.obj)
            if base is None:
                continue
            node = tree.known.get(id(base))
            if node is None:
                node = tree.add(view, edges.BASE, None, base)
                tree.measure(node)
                node.shown = 0
                if node.cls.kind == classes.ARRAY:
                    self._arrays.append(node)  # its data may be a bytes object's in turn
            else:
                node.times_met += 1
            if node.access == edges.BASE:
                shown = view.shown if view.access == edges.BASE else None
                node.shown = (node.shown or 0) + (shown or ndarray.nbytes.__get__(view.obj))


# A search's root has one of these as its key, if the job's variables and modules do not lead to it.
GARBAGE: ReferenceScope = "garbage"
NATIVE: ReferenceScope = "native"
_LONGEST_KEYED = 2000  # the members of a longer collection are not looked up for their keys
_MAX_SKIPPED = 2  # a function's variable is in a cell, in a tuple, and neither has a name
_SURELY_RECORDED = 1 << 40  # makes `Node.is_exact` true
# These own native memory that no search can tie to them, so they are looked for one by one.
_SOUGHT_ROLES = ("graph", "Keras model")
_MAX_SOUGHT = 100


def objects_to_seek(counter: ObjectCounter, known: classes.Classes) -> dict[int, int | None]:
    """Map the addresses of a few graphs and models that are piling up to their subjects.

    A reference to the objects themselves would make garbage seem alive.
    """
    subjects: dict[int, int | None] = {}
    for thing in counter.piling_up():
        if known.of(thing).role in _SOUGHT_ROLES and len(subjects) < _MAX_SOUGHT:
            subjects[id(thing)] = counter.subject_of(thing)
    return subjects


class Search:
    """Has the ledger search the whole heap for the memory of some accounts.

    The ledger returns a sample of that memory, each piece with a chain of objects that keeps it.
    It also returns chains to a few of the graphs and models that are piling up.
    """

    def __init__(self, tree: Tree, scopes: list[Scope], object_counter: ObjectCounter) -> None:
        self._tree = tree
        self._object_counter = object_counter
        self._scopes = {id(scope.variables): scope for scope in scopes}
        self._edges: dict[int, dict[int, tuple[int, Any]]] = {}  # by the id of the node
        self.garbage: list[tuple[Node, list[Any]]] = []  # a leaf, and the cycle that it hangs on
        self.bytes_found: Counter[int] = Counter()  # by account
        self.has_run = False
        self.has_scanned_native_memory = False  # all that extension objects point to

    def run(self, blocks: Blocks, accounts: Iterable[int], size: int) -> None:
        """Fill the tree with a sample of the `size` bytes that these accounts have."""
        accounts = set(accounts)
        roots: list[Any] = [scope.variables for scope in self._scopes.values()]
        roots += [module for module in list(sys.modules.values()) if module_globals(module)]
        array, tensor = classes.array_type(), classes.tensor_type()
        sought = objects_to_seek(self._object_counter, self._tree.classes)
        result = blocks.search(roots, array, tensor, accounts, size, list(sought))
        if result is None:
            return
        self.has_run, self.has_scanned_native_memory = True, result.is_complete
        for found in result.chains:
            if found.is_native and self._ends_in_tensorflow(found.objects):
                self.has_scanned_native_memory = False  # the real owner may have come second
                continue
            chain, cycle = _split_off_cycle(found)
            leaf = self._insert(chain, found.anchor)
            if not (found.tensors or found.bytes):
                leaf.subject = self._object_counter.subject_of(leaf.obj)
                continue
            if found.tensors:
                self._tree.measure(leaf)
                leaf.size = leaf.size * found.tensors if leaf.account_id in accounts else 0
            else:
                leaf.add_sampled_bytes(found.holder, found.bytes, found.is_native)
                self.bytes_found[found.holder] += found.bytes
            leaf.recorded, leaf.shown = _SURELY_RECORDED, None
            if found.anchor == FROM_CYCLE and leaf.size:
                self.garbage.append((leaf, cycle))
        self._edges = {}

    def _ends_in_tensorflow(self, chain: list[Any]) -> bool:
        """Return whether the last object, not counting built-in ones, is of TensorFlow's runtime.

        Native memory is scanned only for what TensorFlow did not allocate. Such an object leads to
        so much memory that some stale word in there points to nearly any block, which proves
        nothing. TensorFlow's protobuf messages are in other modules, and do own their memory.
        """
        for obj in reversed(chain):
            module = self._tree.classes.of(obj).module
            if module != "builtins":
                return module.startswith("tensorflow.python.")
        return False

    def _insert(self, chain: list[Any], anchor: int) -> Node:
        """Add a chain of objects to the tree, and return the node of the last."""
        position, node = self._attachment(chain, anchor)
        last = len(chain) - 1
        while position < last:
            known_edges = self._edges_from(node)
            furthest = min(position + 1 + _MAX_SKIPPED, last)
            named = (at for at in range(furthest, position, -1) if id(chain[at]) in known_edges)
            position = next(named, position + 1)
            is_collection = node.cls.kind in (classes.SEQUENCE, classes.MAPPING)
            unnamed = (edges.ITEM if is_collection else edges.UNNAMED, None)
            access, key = known_edges.get(id(chain[position]), unnamed)
            node = self._tree.add(node, access, key, chain[position])
        return node

    def _attachment(self, chain: list[Any], anchor: int) -> tuple[int, Node]:
        """Return the position and node of a chain's last object in the tree, or of a new root."""
        tree = self._tree
        # A chain may have been cut short, or may meet one that is there already.
        for position in reversed(range(len(chain))):
            if id(chain[position]) in tree.known:
                return position, tree.known[id(chain[position])]
        first = self._scopes.get(id(chain[0]), chain[0])
        root = tree.known.get(id(first)) or tree.add(None, edges.UNNAMED, None, first)
        root.key = {FROM_CYCLE: GARBAGE, FROM_NATIVE: NATIVE}.get(anchor)
        return 0, root

    def _edges_from(self, node: Node) -> dict[int, tuple[int, Any]]:
        """Map the id of each object that a node refers to, to the first access and key for it."""
        if id(node) not in self._edges:
            found = edges.fields(node.obj, node.cls)
            if 0 < (edges.length(node.obj, node.cls) or 0) <= _LONGEST_KEYED:
                members, _ = edges.sample_members(node.obj, node.cls, _LONGEST_KEYED)
                found += members
            self._edges[id(node)] = {id(obj): (access, key) for access, key, obj in reversed(found)}
        return self._edges[id(node)]


def _split_off_cycle(found: ReferenceChain) -> tuple[list[Any], list[Any]]:
    """Return a chain without repetitions, and the cycle that it starts in, if there is one.

    The chain of a piece of garbage goes round its cycle again and again. Only the last lap is kept.
    """
    positions: dict[int, int] = {}
    chain = found.objects
    for position in reversed(range(len(chain))):
        repeated_at = positions.get(id(chain[position]))
        if repeated_at is not None:
            return chain[position + 1 :], chain[position + 1 : repeated_at + 1]
        positions[id(chain[position])] = position
    return chain, []
