"""The two ways to fill a Tree: a walk from the job's variables, and a search of the whole heap."""

from __future__ import annotations

import sys
from collections import Counter, deque
from typing import Any, Callable, Deque, Iterable, Mapping, NamedTuple, Tuple

from tfleak.agent.heap import classes, edges
from tfleak.agent.heap.classes import module_globals
from tfleak.agent.heap.edges import Scope
from tfleak.agent.heap.tree import Node, Tree
from tfleak.agent.ledger.blocks import FROM_CYCLE, FROM_GONE, FROM_NATIVE, FROM_ROOT, ReferenceChain
from tfleak.agent.python import frames
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.recording.events.kinds import ReferenceScope
from tfleak.recording.writer import cpu_time

_MAX_OBJECTS = 40_000
_MAX_IN_LIBRARIES = 12_000
_FEWEST_GLOBALS = 5  # every module has `__name__`, `__doc__` and three more
_FEW_MEMBERS = 12  # these are like a record's fields, and need not share their budget
_ROLES_WITH_WEIGHTS = ("Keras model", "Keras layer", "Keras callback", "optimizer", "variable")
_COLLECTIONS = (classes.SEQUENCE, classes.MAPPING, classes.CACHE, classes.ARRAY)


class Budget(NamedTuple):
    seconds: float  # of CPU time, so that a busy machine gets the same answer
    members: int  # that are sampled of one collection


FULL_BUDGET = Budget(0.25, 512)
# A request waits for the whole of a server's walk. What that misses is left to the search.
SERVERS_BUDGET = Budget(0.015, 128)

# Nodes that wait to be expanded, each with how many like it must share the budget of members.
_Queue = Deque[Tuple[Node, int]]


class Walk:
    """Walks breadth first from the job's variables, within a budget of objects and of time.

    The job's own data comes first. Models, and then other libraries' objects, get what is left.
    """

    def __init__(self, tree: Tree, subject_of: Callable[[Any], int | None], budget: Budget) -> None:
        self._tree = tree
        self._subject_of = subject_of
        self._own: _Queue = deque()
        self._models: _Queue = deque()
        self._libraries: _Queue = deque()
        self._arrays: list[Node] = []
        self._most_members = budget.members
        self._deadline = cpu_time() + budget.seconds

    def add_own_data(self, scopes: list[Scope]) -> bool:
        """Begin the walk with the job's own data, and return whether all of that was seen."""
        tree = self._tree
        for scope in scopes:
            root = tree.add(None, edges.UNNAMED, None, scope)
            queue = self._own if scope.is_users else self._libraries
            queue.append((root, 1))
            self._expand_own(len(tree.nodes) + _MAX_OBJECTS // 2)  # so later scopes get a turn
        self._expand_own(_MAX_OBJECTS)
        return not self._own

    def add_libraries(self) -> None:
        """Go on into the models and other libraries' objects, which takes most of a walk's time."""
        most_nodes = len(self._tree.nodes) + _MAX_IN_LIBRARIES
        while (self._models or self._libraries) and self._has_budget(most_nodes):
            self._expand_next(self._models or self._libraries)
            self._expand_own(most_nodes)

    def add_array_bases(self) -> None:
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

    def _has_budget(self, most_nodes: int) -> bool:
        return len(self._tree.nodes) < min(most_nodes, _MAX_OBJECTS) and cpu_time() < self._deadline

    def _expand_own(self, most_nodes: int) -> None:
        while self._own and self._has_budget(most_nodes):
            self._expand_next(self._own)

    def _expand_next(self, queue: _Queue) -> None:
        node, peers = queue.popleft()
        if node.cls.kind in _COLLECTIONS:
            most = self._most_members // peers
            members, stands_for = edges.sample_members(node.obj, node.cls, most)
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
        if kind == classes.MODULE or _is_a_modules_globals(obj):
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


def _is_a_modules_globals(obj: Any) -> bool:
    if type(obj) is not dict or len(obj) < _FEWEST_GLOBALS:
        return False
    # A module's first key is "__name__". To look it up could run the `__eq__` of another key.
    key, name = next(iter(obj.items()))
    if not (type(key) is str and type(name) is str and key == "__name__"):
        return False
    return module_globals(sys.modules.get(name)) is obj


# A search's root has one of these as its key, if the job's variables and modules do not lead to it.
GARBAGE: ReferenceScope = "garbage"
NATIVE: ReferenceScope = "native"
_LONGEST_KEYED = 2000  # the members of a longer collection are not looked up for their keys
_MAX_SKIPPED = 2  # a function's variable is in a cell, in a tuple, and neither has a name
_SURELY_RECORDED = 1 << 40  # makes `Node.is_exact` true
# These own native memory that no search can tie to them, so they are looked for one by one.
_SOUGHT_ROLES = ("graph", "Keras model")
_MAX_SOUGHT = 100
_DOUBTFUL_SHARE = 0.25  # of an account. Less than this does not change which keeper is blamed


def objects_to_seek(counter: ObjectCounter) -> dict[int, int | None]:
    """Map the addresses of a few graphs and models that are piling up to their subjects.

    A reference to the objects themselves would make garbage seem alive.
    """
    known = classes.Classes()
    subjects: dict[int, int | None] = {}
    for thing in counter.piling_up():
        if known.of(thing).role in _SOUGHT_ROLES and len(subjects) < _MAX_SOUGHT:
            subjects[id(thing)] = counter.subject_of(thing)
    return subjects


def search_roots(scopes: list[Scope]) -> list[Any]:
    """Return the objects at which a search starts: the job's variables, and then all modules."""
    modules = [module for module in list(sys.modules.values()) if module_globals(module)]
    return [*(scope.variables for scope in scopes), *modules]


class Search:
    """Fills a tree with what the ledger found in the whole heap, of the memory of some accounts.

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
        # The bytes that no variable was seen to lead to, and that are not garbage, by account.
        self._bytes_adrift: Counter[int] = Counter()
        self._leaves_adrift: list[Node] = []
        self.has_set_aside_native_memory = False

    def add(self, chains: list[ReferenceChain], accounts: set[int]) -> None:
        for found in chains:
            if found.anchor == FROM_GONE:
                found = self._from_running_function(found)
            if found.anchor == FROM_GONE:
                self._bytes_adrift[found.holder] += found.bytes
            elif found.is_native and self._ends_in_tensorflow(found.objects):
                self.has_set_aside_native_memory = True  # the real owner may have come second
            else:
                self._add_chain(found, accounts)
        self._edges = {}

    def settle_doubts(self, began: Mapping[int, int]) -> set[int]:
        """Return the accounts that a search in slices is unsure of, given their bytes as it began.

        An object that the job moves or makes between two slices can seem to be adrift. So what is
        adrift is dropped from each account whose memory was found elsewhere.
        """
        anchored = _bytes_by_account(self._tree.nodes)
        anchored.subtract(_bytes_by_account(set(self._leaves_adrift)))
        found = {key for key, size in began.items() if anchored[key] > (1 - _DOUBTFUL_SHARE) * size}
        for leaf in self._leaves_adrift:
            leaf.scale(dict.fromkeys(found, 0))
        unfound = began.keys() - found
        return {key for key in unfound if self._bytes_adrift[key] > _DOUBTFUL_SHARE * began[key]}

    def bring_up_to_date(self, began: Mapping[int, int], now: Mapping[int, int]) -> None:
        """Scale what a search in slices found, given the accounts' bytes as it began and now.

        It saw each keeper at some moment in between, and each keeps its share of the account.
        """
        seen = _bytes_by_account(self._tree.nodes)
        factors = {key: now[key] / max(began[key], seen[key], 1) for key in began}
        for node in self._tree.nodes:
            node.scale(factors)
        for key in self.bytes_found.keys() & factors.keys():
            self.bytes_found[key] = round(self.bytes_found[key] * factors[key])

    def _add_chain(self, found: ReferenceChain, accounts: set[int]) -> None:
        chain, cycle = _split_off_cycle(found)
        leaf = self._insert(chain, found.anchor)
        if not (found.tensors or found.bytes):
            leaf.subject = self._object_counter.subject_of(leaf.obj)
            return
        if found.tensors:
            self._tree.measure(leaf)
            leaf.size = leaf.size * found.tensors if leaf.account_id in accounts else 0
            account_id, size = leaf.account_id, leaf.size
        else:
            leaf.add_sampled_bytes(found.holder, found.bytes, found.is_native)
            self.bytes_found[found.holder] += found.bytes
            account_id, size = found.holder, found.bytes
        leaf.recorded, leaf.shown = _SURELY_RECORDED, None
        if found.anchor == FROM_NATIVE:
            self._bytes_adrift[account_id] += size
            self._leaves_adrift.append(leaf)
        elif found.anchor == FROM_CYCLE and leaf.size:
            self.garbage.append((leaf, cycle))

    def _from_running_function(self, found: ReferenceChain) -> ReferenceChain:
        """Give a chain that has lost its start a new one, if a variable has its first object.

        A function's variables are a copy, which a search in slices could not keep.
        """
        for scope in self._scopes.values() if found.objects else ():
            if any(value is found.objects[0] for value in scope.variables.values()):
                return found._replace(objects=[scope.variables, *found.objects], anchor=FROM_ROOT)
        return found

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


def _bytes_by_account(nodes: Iterable[Node]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for node in nodes:
        if node.size:
            sizes.update(node.sampled or {node.account_id: node.size})
    return sizes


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
