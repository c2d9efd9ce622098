"""The job's variables: whose weights they are, or which weight an optimizer keeps them for."""

from __future__ import annotations

import functools
import operator
import re
import sys
from types import FrameType
from typing import Any, NamedTuple

from tfleak.agent.peaks.layers import Layer, Layers, Place, self_of, users_place
from tfleak.agent.peaks.marks import Marks
from tfleak.agent.peaks.register import Register
from tfleak.agent.python import frames, variables

_MOST_VARIABLES = 50_000
_SMALLEST = 2048  # the ledger labels nothing smaller
# What optimizers call the weight that they are making a variable for.
_WEIGHT_ARGUMENTS = ("reference_variable", "model_variable", "primary", "var")
# Where Keras's, mixed precision's and a strategy's variables have TensorFlow's own.
_WRAPPED = ("_value", "_variable", "_values")


class Variable(NamedTuple):
    role: str
    layer: str | None
    place: Place | None
    made_at: Place | None
    shape: tuple[int, ...]
    dtype: int
    size: int
    device: str | None


class Weights(Register[Variable]):
    def __init__(self, layers: Layers, marks: Marks) -> None:
        super().__init__(_MOST_VARIABLES)
        self._layers = layers
        self._marks = marks

    def made(self, variable: Any) -> None:
        if type(variable).__name__ == "_UnreadVariable":  # what every assignment returns
            return
        stack = list(frames.outward(sys._getframe(1)))  # with this frame, it would be a cycle
        in_optimizer = self._optimizers_frames(stack)
        # Not by its properties, as a subclass's constructor may be half done.
        own = vars(variable)
        ref = None if "_shape" in own else own["_variable"]  # TensorFlow 1's kind
        sizes, dtype = (own["_shape"], own["_dtype"]) if ref is None else (ref.shape, ref.dtype)
        shape, dtype = tuple(sizes.as_list()) if sizes.is_fully_defined() else (), dtype.base_dtype
        if not shape or not (dtype.is_floating or dtype.is_integer or dtype.is_complex):
            return
        size = functools.reduce(operator.mul, shape, dtype.size)
        if size <= _SMALLEST:
            return
        made_at = next(filter(None, map(users_place, stack)), None)
        name, place = None, made_at
        if in_optimizer:
            weight = next(filter(None, map(self._weight_in, in_optimizer)), None)
            name, place = (weight.layer, weight.place) if weight else (name, place)
        else:
            layer = self._layer_in(stack)
            name, place = (layer.name, layer.place) if layer else (name, place)
        role, number = "optimizer" if in_optimizer else "weights", dtype.as_datatype_enum
        facts = Variable(role, name, place, made_at, shape, number, size, _device(variable))
        self.add(variable, facts)

    def _optimizers_frames(self, stack: list[FrameType]) -> list[FrameType]:
        """None if a layer comes first: `minimize` may build the model."""
        found: list[FrameType] = []
        for frame in stack:
            owner = self_of(frame)
            if self._layers.of(owner) or (not found and users_place(frame)):
                break
            if any(re.fullmatch(r"\w*Optimizer(V2)?", c.__name__) for c in type(owner).__mro__):
                self._marks.mark_optimizer(type(owner))
                found.append(frame)
        return found

    def _weight_in(self, frame: FrameType) -> Variable | None:
        for name in _WEIGHT_ARGUMENTS:
            value = variables.read(frame, name)
            for _ in range(len(_WRAPPED) + 1):
                if self.of(value):
                    return self.of(value)
                own = getattr(value, "__dict__", {})
                value = next((own[key] for key in _WRAPPED if own.get(key) is not None), None)
                value = value[0] if type(value) is tuple and value else value
        return None

    def _layer_in(self, stack: list[FrameType]) -> Layer | None:
        """Keras 3 may put off making a weight until its layer has left the stack."""
        path = None
        for frame in stack:
            owner = self_of(frame)
            if frame.f_code.co_name == "_initialize" and frames.owner(frame) == frames.KERAS:
                path = getattr(owner, "__dict__", {}).get("_path")
            layer = self._layers.of(owner)
            if layer and (frame.f_code.co_name == "add_weight" or not path):
                return layer
        names = reversed(path.split("/")[:-1]) if type(path) is str else ()
        return next(filter(None, map(self._layers.named, names)), None)


def _device(variable: Any) -> str | None:
    """In a graph, it has not been placed yet."""
    handle = vars(variable).get("_handle")
    if type(handle).__name__ != "EagerTensor":
        return None
    gpu = re.search(r"GPU:\d+$", handle.device)
    return gpu[0] if gpu else "host"
