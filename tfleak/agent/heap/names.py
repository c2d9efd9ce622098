"""Turns a path of objects into an expression that the user can find in their own code."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from tfleak.agent.heap import classes as c
from tfleak.agent.heap import parts
from tfleak.agent.heap.tree import Node
from tfleak.agent.python import frames
from tfleak.recording.events import Reference, UserText

_SCOPES = {
    parts.GLOBAL: "global", parts.LOCAL: "local", parts.CLOSURE: "closure",
    parts.DEFAULT: "default",
}  # fmt: skip
_LONGEST_KEY, _LONGEST_EXPRESSION = 40, 160


class Named(NamedTuple):
    reference: Reference
    node: Node  # what it names: the end of the path, or a library's object that has that inside
    word: str  # the last name in it
    instance: Node | None  # the last of the user's objects on the way


def name(path: list[Node], any_member: Node | None = None) -> Named:
    """`any_member` is one of a collection's, and stands for them all."""
    reference = _start(path[0])
    named, word, instance, closed = path[0], "", None, False
    in_library = reference.scope == "library"
    for parent, node in zip([None, *path], path):
        restart = _variable(parent, node) if parent and node.way in _SCOPES else None
        if restart:
            reference, word, closed = restart, node.key, False
            in_library = restart.scope == "library"
        elif parent and not closed:
            step = _step(parent, node, node is any_member)
            private = step is None or (parent.cls.is_librarys and step.startswith("._"))
            # The user has no use for a library's private names, unless there is nothing else.
            closed = private and reference.scope not in ("library", "native", "garbage")
            if not closed:
                reference.expression = UserText(reference.expression + (step or ""))
                word = node.key if node.way == parts.ATTRIBUTE and step else word
        if node.cls.is_users and node.cls.shape == c.INSTANCE and not node.cls.is_exception:
            instance = node
            unnamed = closed or in_library or reference.scope in ("native", "garbage")
            if unnamed or reference.expression == "self":
                reference, closed, in_library = Reference(UserText("self"), "self"), False, False
        in_library = in_library or (node.cls.is_librarys and parent is not None)
        named = named if closed else node
    if instance:
        reference.instance, reference.role = UserText(instance.cls.name), instance.cls.role
    reference.expression = UserText(reference.expression[:_LONGEST_EXPRESSION])
    return Named(reference, named, word, instance)


def _start(root: Node) -> Reference:
    return Reference(UserText(root.cls.name), root.key or "library")


def _variable(parent: Node, node: Node) -> Reference | None:
    """A variable starts a new expression, unless it is in a library's function."""
    holder = parent.thing
    code = parts.code_of(holder, parent.cls)
    if type(holder) is parts.Scope:
        owner, is_users, code = holder.owner, holder.is_users, holder.code
    elif code:
        owner, is_users = code.co_name, frames.is_users(code.co_filename)
        if not is_users:
            return None
    else:
        owner = c.module_globals(holder).get("__name__", "?")
        is_users = c.is_users_module(owner)
    if not is_users:
        return Reference(UserText(f"{owner}.{node.key}"), "library", UserText(owner))
    role = "generator" if code and code.co_flags & 0x20 else None
    return Reference(UserText(node.key), _SCOPES[node.way], UserText(owner), role=role)


def _step(parent: Node, node: Node, is_any: bool) -> str | None:
    if node.way == parts.ATTRIBUTE:
        return "" if parent.cls.stands_in else f".{node.key}"
    if node.way == parts.ITEM:
        return "[i]" if is_any else _subscript(parent, node.key)
    if node.way == parts.BASE:
        return ".base"
    return "" if parent.cls.stands_in else None


def _subscript(parent: Node, key: Any) -> str:
    if type(key) is str and len(key) <= _LONGEST_KEY:
        return f"[{json.dumps(key, ensure_ascii=False)}]"
    indexed = type(key) is int and abs(key) < 1 << 63 and parent.cls.base not in (set, frozenset)
    return f"[{key}]" if indexed else "[...]"
