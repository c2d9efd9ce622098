"""Picks out of a tree the objects in which its memory collects, and describes them."""

from __future__ import annotations

from collections import Counter
from itertools import takewhile
from typing import Any, Iterator, NamedTuple

from tfleak.agent.heap import classes as c
from tfleak.agent.heap import names, parts
from tfleak.agent.heap.tree import SAMPLED_BELOW, Node, Tree
from tfleak.recording.events import Keeper, Reference, UserText

_SMALLEST = 256 << 10
_FEWEST_MEMBERS, _MOST_FIELDS = 3, 12
_DOMINANT = 0.7
_MOST_LAYERS = 100
# How much of what is below a node its keeper stands for. ALONE is for one that a Census counts.
_WHOLE, _CHAIN, _ALONE = "whole", "chain", "alone"
_LINKS_IN_A_CHAIN, _DEEPEST = 4, 40
_MOST_BY_SIZE, _MOST_NOTABLE = 16, 24


class Found(NamedTuple):
    keeper: Keeper
    node: Node
    named: names.Named


def find(tree: Tree) -> list[Found]:
    in_library: set[int] = set()
    for node in tree.nodes:
        if (node.cls.is_librarys and node.parent) or id(node.parent) in in_library:
            in_library.add(id(node))
        # What these hold may be out of sight, so a pile of them is of note, however small it seems.
        opaque = node.cls.is_librarys or node.cls.shape == c.TENSOR
        node.notable = opaque and node.parent is not None and id(node.parent) not in in_library
    tree.add_up()
    roots = [node for node in tree.nodes if node.parent is None and node.key != "garbage"]
    merged: dict[int, Found] = {}
    for node, extent in (found for root in roots for found in _descend(root)):
        named = names.name(node.path())
        if named.reference.expression.startswith("tfleak."):
            continue
        keeper = _describe(tree, node, named, extent)
        earlier = merged.setdefault(id(named.node), Found(keeper, node, named)).keeper
        if earlier is not keeper:
            merge(earlier, keeper)
    found = sorted(merged.values(), key=lambda each: -each.keeper.bytes)
    large = [each for each in found[:_MOST_BY_SIZE] if each.keeper.bytes >= _SMALLEST]
    rest = (each for each in found[len(large) :] if each.keeper.subjects or each.keeper.items)
    own = [each for each in rest if each.keeper.reference.scope != "library"]
    return large + own[:_MOST_NOTABLE]


def garbage(tree: Tree, leaves: list[tuple[Node, list[Any]]]) -> Keeper:
    """All of it as one, described by its largest part."""
    leaf, cycle = max(leaves, key=lambda found: found[0].size)
    members = [tree.classes.of(thing) for thing in cycle] or [node.cls for node in leaf.path()]
    telling = max(
        members, key=lambda cls: (cls.is_users, cls.is_exception, bool(cls.role), cls.is_librarys)
    )
    nodes = list({id(node): node for node, _ in leaves}.values())
    payload = names.name(leaf.path()).reference
    return Keeper(
        id=0,
        reference=Reference(UserText(_cycle(tree, cycle, telling)), "garbage"),
        type=UserText(telling.noun),
        bytes=sum(node.size for node in nodes),
        lines=_lines(tree, nodes),
        link="exception" if telling.is_exception else "own" if telling.is_users else None,
        payload=payload if payload.scope != "garbage" else None,
    )


def _cycle(tree: Tree, cycle: list[Any], start: c.Class) -> str:
    """The attributes that lead from one of the user's objects back to itself."""
    inside = set(map(id, cycle))
    own = (thing for thing in cycle if tree.classes.of(thing).is_users and start.is_users)
    links = (
        f"{tree.classes.of(thing).name}.{key}"
        for thing in own
        for _, key, part in parts.named(thing, tree.classes.of(thing))
        if key and id(part) in inside
    )
    return " -> ".join(dict.fromkeys(links))[:160]


def _descend(root: Node) -> Iterator[tuple[Node, str]]:
    """Goes down through fields until it meets a collection, a leaf, or a chain of like objects."""
    stack = [root]
    while stack:
        node = stack.pop()
        onward = [child for child in node.children if child.total >= _SMALLEST or child.notable]
        if node is root and type(node.thing) is parts.Scope:
            stack += onward
        elif _starts_chain(node):
            yield node, _CHAIN
        elif not onward or _collects(node):
            if node is not root or node.total:
                yield node, _WHOLE
        else:
            stack += onward
            if node.subject is not None:
                yield node, _ALONE


def _is_collection(node: Node) -> bool:
    count = parts.length(node.thing, node.cls)
    if count is None or node.cls.shape == c.CACHE:
        return count is not None
    has_fields = node.cls.base is tuple or (
        node.cls.shape == c.MAPPING
        and all(type(child.key) is str for child in node.children if child.way == parts.ITEM)
    )
    return count > _MOST_FIELDS if has_fields else count >= _FEWEST_MEMBERS


def _collects(node: Node) -> bool:
    if node.cls.shape == c.ARRAY:
        return True
    if not _is_collection(node) or _is_part_of_a_model(node):
        return False
    # Unless nearly all of it is in one member, and there in a longer collection.
    heaviest = node.heaviest_child()
    if not heaviest or heaviest.total < _DOMINANT * node.total or node.cls.shape == c.CACHE:
        return True
    own = takewhile(lambda each: not each.cls.role or each.cls.is_users, _heavy_path(heaviest))
    lengths = (parts.length(each.thing, each.cls) or 0 for each in own if _is_collection(each))
    return heaviest.stands_for > 1 or max(lengths, default=0) <= (
        parts.length(node.thing, node.cls) or 0
    )


def _is_part_of_a_model(node: Node) -> bool:
    """A list of layers or callbacks, one of which may be the user's and be hoarding."""
    roles = {child.cls.role for child in node.children if child.way == parts.ITEM}
    of_keras = roles & {"Keras layer", "Keras callback", "Keras metric"}
    return (
        bool(of_keras)
        and any(each.cls.role for each in node.path())
        and len(node.children) <= _MOST_LAYERS
    )


def _heavy_path(node: Node | None) -> list[Node]:
    path: list[Node] = []
    while node and len(path) < _DEEPEST:
        path.append(node)
        child = node.heaviest_child()
        node = child if child and (child.total >= node.total / 3 or not node.total) else None
    return path


def _starts_chain(node: Node) -> bool:
    path = _heavy_path(node)
    if node.cls.shape in (c.INSTANCE, c.FUNCTION) and (node.cls.is_users or node.cls.is_exception):
        return sum(link.cls is node.cls for link in path) >= _LINKS_IN_A_CHAIN
    return len(path) == _DEEPEST and not any(
        each.cls.is_users or each.cls.is_librarys for each in path
    )


def _describe(tree: Tree, node: Node, named: names.Named, extent: str) -> Keeper:
    below = [node] if extent == _ALONE else list(node.below())
    keeper = Keeper(
        id=0,
        reference=named.reference,
        type=UserText(named.node.cls.noun),
        bytes=round(node.size if extent == _ALONE else node.total),
        inside=named.node is not node or (node.cls.is_librarys and bool(node.children)),
        lines=_lines(tree, below),
        subjects=sorted({each.subject for each in below if each.subject is not None})[:32],
    )
    packages = {each.cls.module.partition(".")[0] for each in below if each.cls.is_librarys}
    keeper.libraries = [UserText(name) for name in sorted(packages)[:_MOST_FIELDS]]
    pinned = [each for each in below if each.used is not None and not each.children]
    keeper.pinned_bytes = round(sum(each.count * each.size for each in pinned))
    keeper.shown_bytes = round(sum(each.count * (each.used or 0) for each in pinned))
    members = [child for child in node.children if child.way in (parts.ITEM, parts.KEY)]
    if extent == _CHAIN:
        keeper.link, keeper.items = "chain", sum(each.cls is node.cls for each in below)
        keeper.item_type = UserText(node.cls.noun)
    elif not keeper.inside:
        keeper.items = parts.length(node.thing, node.cls)
        if members:
            _describe_members(keeper, node, members)
    return keeper


def _describe_members(keeper: Keeper, node: Node, members: list[Node]) -> None:
    weights: Counter[int] = Counter()
    for member in members:
        weights[id(member.cls)] += round(member.total) + 1
    typical = max(members, key=lambda member: (weights[id(member.cls)], member.total))
    keeper.item_type = UserText(typical.cls.noun)
    path = _heavy_path(typical)
    library = next((each for each in path if each.cls.is_librarys or each.cls.role), None)
    if any(each.cls.is_exception or each.cls.shape == c.TRACEBACK for each in path):
        keeper.link = "exception"
    elif (
        any(each.way in (parts.CLOSURE, parts.DEFAULT, parts.LOCAL) for each in path[1:])
        and not library
    ):
        keeper.link = "closure"
    elif library:
        keeper.link = "library"
        path = path[: path.index(library) + 1] if library.cls.role else path
        keeper.payload_type = UserText(library.cls.role or library.cls.noun)
    elif typical.way == parts.KEY:
        keeper.link = "key"
    if len(path) > 1 and path[-1].way == parts.BASE:
        path.pop()
    if len(path) > 1:
        keeper.payload = names.name(node.path() + path, typical).reference
        keeper.payload_type = keeper.payload_type or UserText(path[-1].cls.noun)


def _lines(tree: Tree, nodes: list[Node]) -> dict[str, int]:
    """The small objects' bytes are shared out by the votes of those that are recorded."""
    exact: Counter[int] = Counter()
    votes: Counter[int] = Counter()
    small = 0.0
    for node in nodes:
        count = node.count or 1
        if node.is_exact:
            exact[node.holder] += round(count * node.size)
        else:
            small += (
                count * node.size
                if node.size <= SAMPLED_BELOW
                or node.cls.shape == c.TENSOR
                or tree.origins.new_lines
                else 0
            )
            votes[node.holder] += round(count * node.recorded)
    voters = sum(votes.values())
    for holder, vote in votes.items():
        exact[holder] += round(small * vote / voters) if vote else 0
    lines = (
        (tree.origins.lines.get(holder), size) for holder, size in exact.most_common(12) if size
    )
    return {str(line): size for line, size in lines if line}


def merge(keeper: Keeper, other: Keeper) -> None:
    keeper.bytes += other.bytes
    keeper.inside |= other.inside
    keeper.pinned_bytes += other.pinned_bytes
    keeper.shown_bytes += other.shown_bytes
    keeper.lines = dict(Counter(keeper.lines) + Counter(other.lines))
    keeper.subjects = sorted({*keeper.subjects, *other.subjects})
