"""Turns a path of objects into an expression that the user can find in their own code."""

from __future__ import annotations

import json
from typing import Any

from tfleak.agent.heap import classes, edges
from tfleak.agent.heap.tree import Node
from tfleak.agent.heap.walk import GARBAGE, NATIVE
from tfleak.agent.python import frames
from tfleak.recording.events import Reference, UserText
from tfleak.recording.events.kinds import ReferenceScope

# The accesses that read a variable, with the value of `Reference.scope` for each.
_VARIABLE_SCOPES: dict[int, ReferenceScope] = {
    edges.GLOBAL: "global", edges.LOCAL: "local", edges.CLOSURE: "closure",
    edges.DEFAULT: "default",
}  # fmt: skip
_LONGEST_KEY, _LONGEST_EXPRESSION = 40, 160
_CO_GENERATOR = 0x20  # https://docs.python.org/3/library/inspect.html#inspect.CO_GENERATOR


class PathName:
    """The expression for a path from a root of the tree.

    `any_member` is a member of a collection that stands for them all, and is written as `[i]`.
    """

    def __init__(self, path: list[Node], any_member: Node | None = None) -> None:
        root = path[0]
        self.reference = Reference(UserText(root.cls.name), root.key or "library")
        # What the expression names: the path's end, or a library's object that has that inside.
        self.node = root
        self.last_name = ""  # the last variable or attribute in the expression
        self.instance: Node | None = None  # the last of the user's objects on the path
        self._is_in_library = self.reference.scope == "library"
        self._is_cut_off = False  # the path has gone on into private parts, which get no names

        self._arrive(root)
        for parent, node in zip(path, path[1:]):
            self._follow(parent, node, node is any_member)
            self._arrive(node)
            if node.cls.is_librarys:
                self._is_in_library = True
        if self.instance:
            self.reference.instance = UserText(self.instance.cls.name)
            self.reference.role = self.instance.cls.role
        self.reference.expression = UserText(self.reference.expression[:_LONGEST_EXPRESSION])

    def _follow(self, parent: Node, node: Node, is_any_member: bool) -> None:
        """Extend the expression by one edge, or start it again if the edge is a variable."""
        variable = _variable(parent, node) if node.access in _VARIABLE_SCOPES else None
        if variable:
            self._restart(variable)
            self.last_name = node.key
            return
        if self._is_cut_off:
            return
        suffix = _suffix(parent, node, is_any_member)
        is_private = suffix is None or (parent.cls.is_librarys and suffix.startswith("._"))
        # The user has no use for a library's private names, unless there is nothing else.
        if is_private and self.reference.scope not in ("library", NATIVE, GARBAGE):
            self._is_cut_off = True
        elif suffix:
            self.reference.expression = UserText(self.reference.expression + suffix)
            if node.access == edges.ATTRIBUTE:
                self.last_name = node.key

    def _arrive(self, node: Node) -> None:
        """Start again from `self` at one of the user's objects that has no better name."""
        cls = node.cls
        if cls.is_users and cls.kind == classes.INSTANCE and not cls.is_exception:
            self.instance = node
            is_unreachable = self.reference.scope in (NATIVE, GARBAGE)
            has_no_name = self._is_cut_off or self._is_in_library or is_unreachable
            if has_no_name or self.reference.expression == "self":
                self._restart(Reference(UserText("self"), "self"))
        if not self._is_cut_off:
            self.node = node

    def _restart(self, reference: Reference) -> None:
        self.reference = reference
        self._is_in_library = reference.scope == "library"
        self._is_cut_off = False


def _variable(parent: Node, node: Node) -> Reference | None:
    """Return the reference for a variable, or None if a library's function object has it."""
    code = edges.code_of(parent.obj, parent.cls)
    if type(parent.obj) is edges.Scope:
        owner, is_users, code = parent.obj.owner, parent.obj.is_users, parent.obj.code
    elif code:
        owner, is_users = code.co_name, frames.is_users(code.co_filename)
        if not is_users:
            return None
    else:
        owner = classes.module_globals(parent.obj).get("__name__", "?")
        is_users = classes.is_users_module(owner)
    if not is_users:
        if node.key == "self":
            return Reference(UserText(node.cls.name), "library", UserText(owner))
        return Reference(UserText(f"{owner}.{node.key}"), "library", UserText(owner))
    role = "generator" if code and code.co_flags & _CO_GENERATOR else None
    return Reference(UserText(node.key), _VARIABLE_SCOPES[node.access], UserText(owner), role=role)


def _suffix(parent: Node, node: Node, is_any_member: bool) -> str | None:
    """Return the code for an edge, such as `.name` or `[3]`, or None if code cannot follow it."""
    if node.access == edges.ITEM:
        return "[i]" if is_any_member else _subscript(parent, node.key)
    if node.access == edges.BASE:
        return ".base"
    if parent.cls.is_tracking_wrapper:  # to the user, the wrapper is the list or dict itself
        return ""
    return f".{node.key}" if node.access == edges.ATTRIBUTE else None


def _subscript(parent: Node, key: Any) -> str:
    if type(key) is str and len(key) <= _LONGEST_KEY:
        return f"[{json.dumps(key, ensure_ascii=False)}]"
    if type(key) is int and abs(key) < 1 << 63 and parent.cls.base not in (set, frozenset):
        return f"[{key}]"
    return "[...]"
