"""Walks outward from the job's own variables, within a budget of objects and time."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any, Callable

from tfleak.agent.heap import classes as c
from tfleak.agent.heap import parts
from tfleak.agent.heap.tree import Node, Tree
from tfleak.agent.python import frames
from tfleak.recording.writer import now

_MOST_OBJECTS, _MOST_SECONDS = 40_000, 0.25
_MOST_IN_LIBRARIES = 12_000
_HAVE_WEIGHTS = ("Keras model", "Keras layer", "Keras callback", "optimizer", "variable")
_MOST_MEMBERS, _FEW_MEMBERS = 512, 12


class Walk:
    """The job's own data comes first. What libraries' objects hold gets the rest of the budget."""

    def __init__(self, tree: Tree, subject_of: Callable[[Any], int | None]) -> None:
        self._tree = tree
        self._subject_of = subject_of
        # Each node, with how many like it the walk has to share its budget between.
        self._own: deque[tuple[Node, int]] = deque()
        self._models: deque[tuple[Node, int]] = deque()
        self._libraries: deque[tuple[Node, int]] = deque()
        self._views: list[Node] = []
        self._module_globals = {id(c.module_globals(m)) for m in list(sys.modules.values())}
        self._deadline = now() + _MOST_SECONDS

    def run(self, scopes: list[parts.Scope]) -> bool:
        """Returns whether it saw all of the job's own data."""
        tree = self._tree
        for scope in scopes:
            root = tree.add(None, parts.UNNAMED, None, scope)
            (self._own if scope.is_users else self._libraries).append((root, 1))
            self._drain_own(len(tree.nodes) + _MOST_OBJECTS // 2)
        self._drain_own(_MOST_OBJECTS)
        complete = not self._own
        most = min(len(tree.nodes) + _MOST_IN_LIBRARIES, _MOST_OBJECTS)
        while (self._models or self._libraries) and self._within(most):
            queue = self._models or self._libraries
            self._expand(*queue.popleft(), queue)
            self._drain_own(most)
        self._add_bases()
        return complete

    def _within(self, most: int) -> bool:
        return len(self._tree.nodes) < min(most, _MOST_OBJECTS) and now() < self._deadline

    def _drain_own(self, most: int) -> None:
        while self._own and self._within(most):
            self._expand(*self._own.popleft(), self._own)

    def _expand(self, node: Node, breadth: int, queue: deque[tuple[Node, int]]) -> None:
        if node.cls.shape in (c.SEQUENCE, c.MAPPING, c.CACHE, c.ARRAY):
            members, stands_for = parts.members(node.thing, node.cls, _MOST_MEMBERS // breadth)
            wider = breadth * len(members) if len(members) > _FEW_MEMBERS else breadth
            for part in members:
                self._meet(node, part, stands_for, wider, queue)
        for part in parts.named(node.thing, node.cls):
            self._meet(node, part, 1.0, breadth, queue)

    def _meet(
        self,
        parent: Node,
        part: parts.Part,
        stands_for: float,
        breadth: int,
        queue: deque[tuple[Node, int]],
    ) -> None:
        tree, thing = self._tree, part[2]
        known = tree.known.get(id(thing))
        if known:
            known.met += 1
            return
        cls = tree.classes.of(thing)
        if cls.shape == c.MODULE or id(thing) in self._module_globals:
            return
        if cls.shape == c.CLASS and not tree.classes.described(thing).is_users:
            return
        node = tree.add(parent, *part)
        node.stands_for = stands_for
        tree.weigh(node)
        if cls.shape == c.ARRAY:
            self._views.append(node)
            if parts.holds_objects(thing, cls):
                queue.append((node, breadth))
        elif cls.shape != c.ATOM:
            node.subject = self._subject_of(thing)
            code = parts.code_of(thing, cls)
            if cls.is_users or (code and frames.is_users(code.co_filename)):
                queue = self._own
            elif cls.role in _HAVE_WEIGHTS:
                queue = self._models
            elif cls.is_librarys or code:
                queue = self._libraries
            if cls.shape != c.TENSOR:
                queue.append((node, breadth))

    def _add_bases(self) -> None:
        """Last, so that an array is charged to its views only if nothing else refers to it."""
        tree = self._tree
        for view in self._views:
            base = view.cls.base.base.__get__(view.thing)
            if base is None:
                continue
            node = tree.known.get(id(base))
            if node is None:
                node = tree.add(view, parts.BASE, None, base)
                tree.weigh(node)
                node.used = 0
                if node.cls.shape == c.ARRAY:
                    self._views.append(node)  # its data may be a bytes object's in turn
            else:
                node.met += 1
            if node.way == parts.BASE:
                shown = view.used if view.way == parts.BASE else None
                node.used = (node.used or 0) + (shown or view.cls.base.nbytes.__get__(view.thing))
