"""Notes the layer and the line that each op of a graph is traced from."""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any, Dict, Hashable, NamedTuple, Optional

from tfleak.agent.ledger import peaks
from tfleak.agent.peaks.layers import Layers
from tfleak.agent.peaks.tracking import (
    MarkedFunctions,
    Place,
    Registry,
    first_users_place,
    method_self,
    users_place,
)
from tfleak.agent.python import frames

_MAX_GRAPHS, _MAX_OPS, _MAX_CALLERS = 2000, 30_000, 32
_MAX_RECENT_GRAPHS = _MAX_INNER_GRAPHS = 200
_OPS_THAT_ALLOCATE_NOTHING = frozenset((
    "Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp", "Reshape", "Shape", "VarHandleOp",
))  # fmt: skip
# A tf.function that XLA compiles has one of these set, by version. See
# https://github.com/tensorflow/tensorflow/blob/v2.15.0/tensorflow/python/eager/polymorphic_function/polymorphic_function.py
_XLA_FLAGS = ("_jit_compile", "_experimental_compile")

# The user's lines that have called a function, each under any key that tells it from the others.
_Callers = Dict[Hashable, Optional[Place]]


class Origin(NamedTuple):
    purpose: int
    layer: str | None
    place: Place | None


class Graph:
    def __init__(self, callers: _Callers | None) -> None:
        self.origins: dict[str, Origin] = {}  # by the name of an op, or of a layer's scope
        self.inner: list[Graph] = []  # a branch or a called function lasts as long as this does
        self.callers = callers  # None for a session's graph, which any line may run

    def may_be_run_from(self, caller: Place | None) -> bool:
        if self.callers is None:
            return True
        return caller is not None and caller in list(self.callers.values())


class Ops(Registry[Graph]):
    """The job's graphs, with the origins of their ops."""

    def __init__(self, layers: Layers, marked: MarkedFunctions) -> None:
        super().__init__(_MAX_GRAPHS)
        self._layers = layers
        self._purposes = marked.purposes
        self._callers: weakref.WeakKeyDictionary[Any, _Callers] = weakref.WeakKeyDictionary()
        self._latest_origin = Origin(peaks.NO_PURPOSE, None, None)
        self.uses_xla = False

    def function_called(self, function: Any, site: Hashable) -> None:
        """Note the user's line that is calling a tf.function. This runs in every step."""
        callers = self._callers.get(function)
        if callers is None:
            callers = self._callers[function] = {}
        if site not in callers and len(callers) < _MAX_CALLERS:
            frame = frames.nearest_users(sys._getframe())
            callers[site] = users_place(frame) if frame else None

    def on_op_added(self, graph: Any, op: Any) -> None:
        origins = self._get_or_add_record(graph).origins
        if len(origins) >= _MAX_OPS or op.type in _OPS_THAT_ALLOCATE_NOTHING:
            return
        origin = self._current_origin()
        if origin == self._latest_origin:  # as is usual. Sharing the tuple saves memory
            origin = self._latest_origin
        name = op.name[: peaks.OP_SIZE - 1]  # the ledger cuts names to this length
        origins[name] = self._latest_origin = origin
        if origin.layer and not origin.purpose:
            scope = name.rpartition("/")[0]
            origins.setdefault(scope, origin)

    def recent_graphs(self) -> list[Graph]:
        return _recent_with_inner(self.living() + self.dead())

    def graphs_run_from(self, caller: Place | None) -> list[Graph]:
        graphs = self.living() + self.dead()
        return _recent_with_inner([graph for graph in graphs if graph.may_be_run_from(caller)])

    def _get_or_add_record(self, graph: Any) -> Graph:
        record = self.get(graph)
        if record is not None:
            return record
        if graph.building_function:
            record = Graph(self._current_callers())
            outer = getattr(graph, "outer_graph", None)
            around = self.get(outer) if outer is not None and outer.building_function else None
            if around and len(around.inner) < _MAX_INNER_GRAPHS:
                around.inner.append(record)
        else:
            record = Graph(None)
        self.add(graph, record)
        return record

    def _current_callers(self) -> _Callers:
        """Return the callers of the outermost function that is being traced."""
        callers: _Callers = {}
        place = None
        for frame in frames.outward(sys._getframe()):
            if frame.f_code.co_name == "func_graph_from_py_func":  # a trace further out
                callers, place = {}, None
            elif place is None and _is_tensorflows_call(frame):
                function = method_self(frame)
                attributes = getattr(function, "__dict__", {})
                if "_python_function" in attributes:
                    callers = self._callers.setdefault(function, {})
                    self.uses_xla |= any(attributes.get(flag) is True for flag in _XLA_FLAGS)
            place = place or users_place(frame)
        callers[None] = place
        return callers

    def _current_origin(self) -> Origin:
        """Return the innermost layer or other purpose on the stack, and the innermost line."""
        layer = place = None
        for frame in frames.outward(sys._getframe()):
            purpose = self._purposes.get(id(frame.f_code))
            if purpose == peaks.LAYER:
                layer = layer or self._layers.get(method_self(frame))
                if layer:
                    place = place or layer.place
                    if place:
                        break
            elif purpose and not layer:
                return Origin(purpose, None, place or first_users_place(frames.outward(frame)))
            elif place is None:
                place = users_place(frame)
        return Origin(peaks.NO_PURPOSE, layer.name if layer else None, place)


def _is_tensorflows_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__call__" and frames.owner(frame) == frames.TENSORFLOW


def _recent_with_inner(graphs: list[Graph]) -> list[Graph]:
    found = graphs[-_MAX_RECENT_GRAPHS:]
    for graph in found:  # the list grows meanwhile
        found += graph.inner
    return list(dict.fromkeys(found))
