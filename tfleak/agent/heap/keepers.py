"""Picks out of a tree the objects in which its memory collects, and describes them as Keepers."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterator, NamedTuple

from tfleak.agent.heap import classes, edges
from tfleak.agent.heap.classes import Class
from tfleak.agent.heap.names import PathName
from tfleak.agent.heap.tree import SAMPLED_BELOW, Node, Tree
from tfleak.agent.heap.walk import GARBAGE
from tfleak.recording.events import Keeper, Reference, UserText

_SMALLEST = 256 << 10  # a smaller keeper is reported only if it is notable
_MAX_LARGE, _MAX_NOTABLE = 16, 24  # keepers in one survey
_MAX_LINES, _MAX_SUBJECTS, _MAX_LIBRARIES = 12, 32, 12  # that one Keeper lists
_LONGEST_EXPRESSION = 160
_MIN_MEMBERS = 3  # of a collection
_MAX_FIELDS = 12  # a tuple, or a dict with string keys, up to this length is a record
_DOMINANT_SHARE = 0.7  # of a collection's bytes, in one member
_HEAVY_SHARE = 1 / 3  # of its parent's bytes, for a child to be on the heavy path
_LONGEST_HEAVY_PATH = 40
_MIN_LINKS = 4  # objects of one class, each under the last, that make a chain
_MAX_LAYERS = 100  # a longer list of layers is a pile of them, and not a model's structure

# What a keeper stands for: all that is below its node, the same for a chain of like objects, or the
# node alone, which is reported because a Census counts it or it has native memory of its own.
_WHOLE, _CHAIN, _ALONE = "whole", "chain", "alone"


class Found(NamedTuple):
    keeper: Keeper
    node: Node  # where the memory collects
    name: PathName


def find(tree: Tree) -> list[Found]:
    """Return the tree's large keepers, largest first, and then the notable small ones."""
    _mark_opaque_objects(tree)
    tree.add_up()
    by_named_node: dict[int, Found] = {}
    for root in tree.nodes:
        if root.parent is not None or root.key == GARBAGE:
            continue
        if root.cls.module.startswith("tfleak.") and type(root.obj) is not edges.Scope:
            continue  # the survey's own objects
        for node, extent in _collecting_nodes(root):
            name = PathName(node.path())
            if name.reference.expression.startswith("tfleak."):
                continue
            keeper = _describe(tree, node, name, extent)
            if id(name.node) in by_named_node:  # two private parts of one library's object
                merge(by_named_node[id(name.node)].keeper, keeper)
            else:
                by_named_node[id(name.node)] = Found(keeper, node, name)

    ranked = sorted(by_named_node.values(), key=lambda found: -found.keeper.bytes)
    large = [found for found in ranked[:_MAX_LARGE] if found.keeper.bytes >= _SMALLEST]
    notable = []
    for found in ranked[len(large) :]:
        keeper = found.keeper
        if keeper.reference.scope == "library":
            is_notable = keeper.subjects and keeper.items
        else:
            is_notable = keeper.subjects or keeper.items
        if is_notable:
            notable.append(found)
    return large + notable[:_MAX_NOTABLE]


def bytes_by_line(tree: Tree) -> dict[str, int]:
    """Return the bytes that a tree has so far, by the id of the Line, for the largest lines."""
    tree.add_up()
    return _bytes_by_line(tree, tree.nodes)


def merge(keeper: Keeper, other: Keeper) -> None:
    """Add another keeper's memory to this one."""
    keeper.bytes += other.bytes
    keeper.inside |= other.inside
    keeper.pinned_bytes += other.pinned_bytes
    keeper.shown_bytes += other.shown_bytes
    keeper.lines = dict(Counter(keeper.lines) + Counter(other.lines))
    keeper.subjects = sorted({*keeper.subjects, *other.subjects})
    if other.native_bytes > keeper.native_bytes:
        keeper.native_type = other.native_type
    keeper.native_bytes += other.native_bytes


def add_search_result(walked: Keeper, searched: Keeper) -> None:
    """Complete a keeper that the walk found with what the search found in the same object."""
    walked.lines.update(searched.lines)
    walked.subjects = sorted({*walked.subjects, *searched.subjects})
    # A walk that ran out of budget has seen only a part of the object.
    walked.bytes = max(walked.bytes + searched.native_bytes, searched.bytes)
    walked.native_bytes, walked.native_type = searched.native_bytes, searched.native_type


def _mark_opaque_objects(tree: Tree) -> None:
    """Mark as notable the tensors and libraries' objects that are outside any library's object.

    What they hold may be out of sight, so a pile of them matters, however small it seems.
    """
    in_library: set[int] = set()
    for node in tree.nodes:
        if node.parent is None:
            continue
        if id(node.parent) in in_library:
            in_library.add(id(node))
        elif node.cls.is_librarys:
            in_library.add(id(node))
            node.is_notable = True
        elif node.cls.kind == classes.TENSOR:
            node.is_notable = True


def _collecting_nodes(root: Node) -> Iterator[tuple[Node, str]]:
    """Go down through fields, and yield each collection, leaf or chain with what it stands for."""
    pending = [root]
    while pending:
        node = pending.pop()
        onward = [child for child in node.children if child.total >= _SMALLEST or child.is_notable]
        if node is root and type(node.obj) is edges.Scope:
            pending += onward
        elif _starts_chain(node):
            yield node, _CHAIN
        elif not onward or _memory_collects_in(node):
            if node is not root or node.total:
                yield node, _WHOLE
        else:
            pending += onward
            if node.subject is not None or node.native_bytes >= _SMALLEST:
                yield node, _ALONE


def _is_collection(node: Node) -> bool:
    """Return whether a node has many like members, and not a few fields."""
    count = edges.length(node.obj, node.cls)
    if count is None:
        return False
    if node.cls.kind == classes.CACHE:
        return True
    may_be_record = node.cls.base is tuple
    if node.cls.kind == classes.MAPPING:
        keys = [child.key for child in node.children if child.access == edges.ITEM]
        may_be_record = all(type(key) is str for key in keys)
    return count > _MAX_FIELDS if may_be_record else count >= _MIN_MEMBERS


def _memory_collects_in(node: Node) -> bool:
    """Return whether a node is the keeper of what is below it, so the descent should stop."""
    if node.cls.kind == classes.ARRAY:
        return True
    if not _is_collection(node) or _is_part_of_a_model(node):
        return False
    heaviest = node.heaviest_child()
    if heaviest is None or node.cls.kind == classes.CACHE:
        return True
    if heaviest.total < _DOMINANT_SHARE * node.total or heaviest.stands_for > 1:
        return True
    # Nearly all of it is in one member. A longer collection in there is the better answer.
    own_length = edges.length(node.obj, node.cls) or 0
    for inner in _heavy_path(heaviest):
        if inner.cls.role and not inner.cls.is_users:
            break
        if _is_collection(inner) and (edges.length(inner.obj, inner.cls) or 0) > own_length:
            return False
    return True


def _is_part_of_a_model(node: Node) -> bool:
    """Return whether a node is a model's list of layers, callbacks or metrics.

    The descent goes on through such a list, since a member may be the user's and be hoarding.
    """
    roles = {child.cls.role for child in node.children if child.access == edges.ITEM}
    if roles.isdisjoint(("Keras layer", "Keras callback", "Keras metric")):
        return False
    return len(node.children) <= _MAX_LAYERS and any(above.cls.role for above in node.path())


def _heavy_path(node: Node) -> list[Node]:
    """Return a node, its heaviest child and so on, while each has a good share of the bytes."""
    path = [node]
    while len(path) < _LONGEST_HEAVY_PATH:
        child = node.heaviest_child()
        if child is None or child.total < _HEAVY_SHARE * node.total:
            break
        path.append(child)
        node = child
    return path


def _starts_chain(node: Node) -> bool:
    """Return whether a node is the head of a linked list, of objects or of plain containers."""
    path, cls = _heavy_path(node), node.cls
    if cls.kind in (classes.INSTANCE, classes.FUNCTION) and (cls.is_users or cls.is_exception):
        return sum(link.cls is cls for link in path) >= _MIN_LINKS
    if len(path) < _LONGEST_HEAVY_PATH:
        return False
    return not any(link.cls.is_users or link.cls.is_librarys for link in path)


def _describe(tree: Tree, node: Node, name: PathName, extent: str) -> Keeper:
    """Return the Keeper for a node. The survey gives it its id."""
    if extent == _ALONE:
        kept, size = [node], node.size
    else:
        kept, size = node.subtree(), round(node.total)
    subjects = {below.subject for below in kept if below.subject is not None}
    packages = {below.cls.module.partition(".")[0] for below in kept if below.cls.is_librarys}
    pinned = [below for below in kept if below.shown is not None and not below.children]
    keeper = Keeper(
        id=0,
        reference=name.reference,
        type=UserText(name.node.cls.noun),
        bytes=size,
        inside=name.node is not node or (node.cls.is_librarys and bool(node.children)),
        lines=_bytes_by_line(tree, kept),
        pinned_bytes=round(sum(base.count * base.size for base in pinned)),
        shown_bytes=round(sum(base.count * (base.shown or 0) for base in pinned)),
        subjects=sorted(subjects)[:_MAX_SUBJECTS],
        libraries=[UserText(package) for package in sorted(packages)[:_MAX_LIBRARIES]],
    )
    _describe_native_memory(keeper, kept)
    if extent == _CHAIN:
        keeper.link = "chain"
        keeper.items = sum(below.cls is node.cls for below in kept)
        keeper.item_type = UserText(node.cls.noun)
    elif not keeper.inside:
        keeper.items = edges.length(node.obj, node.cls)
        member = _typical_member(node)
        if member:
            _describe_member(keeper, node, member)
    return keeper


def _describe_native_memory(keeper: Keeper, nodes: list[Node]) -> None:
    """Fill in how much native memory these nodes point to, and the class that has the most."""
    by_class: Counter[str] = Counter()
    for node in nodes:
        if node.native_bytes:
            by_class[node.cls.name] += node.native_bytes
    if by_class:
        keeper.native_bytes = sum(by_class.values())
        keeper.native_type = UserText(by_class.most_common(1)[0][0])


def _typical_member(node: Node) -> Node | None:
    """Return the heaviest member, among those of the class that has the most bytes."""
    members = [child for child in node.children if child.access in (edges.ITEM, edges.KEY)]
    by_class: Counter[int] = Counter()
    for member in members:
        by_class[id(member.cls)] += round(member.total) + 1
    return max(members, key=lambda member: (by_class[id(member.cls)], member.total), default=None)


def _leads_through_exception(path: list[Node]) -> bool:
    """Return whether a heavy path has an exception, or ends in a container of them."""
    member = _typical_member(path[-1])
    steps = path + _heavy_path(member) if member else path
    return any(step.cls.is_exception or step.cls.kind == classes.TRACEBACK for step in steps)


def _describe_member(keeper: Keeper, node: Node, member: Node) -> None:
    """Fill in what a keeper's members are, and where and how they hold their bytes."""
    keeper.item_type = UserText(member.cls.noun)
    path = _heavy_path(member)
    library = next((step for step in path if step.cls.is_librarys or step.cls.role), None)
    if _leads_through_exception(path):
        keeper.link = "exception"
    elif library:
        keeper.link = "library"
        keeper.payload_type = UserText(library.cls.role or library.cls.noun)
        if library.cls.role:
            path = path[: path.index(library) + 1]
    elif any(step.access in (edges.CLOSURE, edges.DEFAULT, edges.LOCAL) for step in path[1:]):
        keeper.link = "closure"
    elif member.access == edges.KEY:
        keeper.link = "key"
    if len(path) > 1 and path[-1].access == edges.BASE:
        path.pop()
    if len(path) > 1:
        keeper.payload = PathName(node.path() + path, member).reference
        keeper.payload_type = keeper.payload_type or UserText(path[-1].cls.noun)


def _bytes_by_line(tree: Tree, nodes: list[Node]) -> dict[str, int]:
    """Return the bytes of these nodes, by the id of the Line that allocated them.

    The ledger records a small block only by chance, so each recorded one is a vote for its line,
    and the small objects' bytes are shared out by the votes. With tracemalloc, every object votes.
    """
    by_account: Counter[int] = Counter()
    votes: Counter[int] = Counter()
    to_share = 0.0
    is_traced = bool(tree.origins.new_lines)
    for node in nodes:
        count = node.count or 1
        if node.sampled:
            by_account.update(node.sampled)
            continue
        if node.is_exact:
            by_account[node.account_id] += round(count * node.size)
            continue
        votes[node.account_id] += round(count * node.recorded)
        if is_traced or node.size <= SAMPLED_BELOW or node.cls.kind == classes.TENSOR:
            to_share += count * node.size
    all_votes = sum(votes.values())
    for account_id, vote in votes.items():
        if vote:
            by_account[account_id] += round(to_share * vote / all_votes)

    by_line = {}
    for account_id, size in by_account.most_common(_MAX_LINES):
        line = tree.origins.lines.get(account_id)
        if line and size:
            by_line[str(line)] = size
    return by_line


def describe_garbage(tree: Tree, leaves: list[tuple[Node, list[Any]]]) -> Keeper:
    """Return one Keeper for all the garbage that a search found, named after its largest piece."""
    leaf, cycle = max(leaves, key=lambda found: found[0].size)
    in_cycle = [tree.classes.of(obj) for obj in cycle] or [node.cls for node in leaf.path()]
    main_class = max(in_cycle, key=_interest)
    nodes = list({id(node): node for node, _ in leaves}.values())
    expression = _cycle_attributes(tree, cycle) if main_class.is_users else ""
    keeper = Keeper(
        id=0,
        reference=Reference(UserText(expression), GARBAGE),
        type=UserText(main_class.noun),
        bytes=sum(node.size for node in nodes),
        lines=_bytes_by_line(tree, nodes),
    )
    if main_class.is_exception:
        keeper.link = "exception"
    elif main_class.is_users:
        keeper.link = "own"
    payload = PathName(leaf.path()).reference
    if payload.scope != GARBAGE:
        keeper.payload = payload
    return keeper


def _interest(cls: Class) -> tuple[bool, ...]:
    """Rank a class by how much its name would tell the user about a cycle."""
    return cls.is_users, cls.is_exception, bool(cls.role), cls.is_librarys


def _cycle_attributes(tree: Tree, cycle: list[Any]) -> str:
    """Return the attributes of the user's objects that form a cycle, as "A.child -> B.parent"."""
    in_cycle = set(map(id, cycle))
    links = []
    for obj in cycle:
        cls = tree.classes.of(obj)
        if cls.is_users:
            for _, name, target in edges.fields(obj, cls):
                if name and id(target) in in_cycle:
                    links.append(f"{cls.name}.{name}")
    return " -> ".join(dict.fromkeys(links))[:_LONGEST_EXPRESSION]
