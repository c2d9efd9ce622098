"""Notes where the user makes each Keras layer, and which layer each variable belongs to."""

from __future__ import annotations

import functools
import operator
import re
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

from tfleak.agent.peaks.tracking import (
    MarkedFunctions,
    Place,
    Registry,
    first_users_place,
    method_self,
    users_place,
)
from tfleak.agent.python import frames, variables

_MAX_LAYERS, _MAX_VARIABLES = 20_000, 50_000
_LARGEST_UNLABELLED = 2048  # the ledger labels only larger tensors
# The traits of a LayerTraits event, each with the names of the classes that have it.
_TRAITS = {
    "functional": re.compile(r"Functional|Sequential|InputLayer"),
    "random": re.compile(r".*Drop(out|Path).*|Random.+|Gaussian.+|StochasticDepth|RNN"),
    "batch-normalization": re.compile(r".*BatchNorm.*"),
}
_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "tensorflow_core")
_OPTIMIZER_CLASS = re.compile(r"\w*Optimizer(V2)?")
# What optimizers' methods call the weight that they are making a variable for.
_WEIGHT_ARGUMENTS = ("reference_variable", "model_variable", "primary", "var")
# The attributes in which Keras's, mixed precision's and a strategy's variables have TensorFlow's.
_WRAPPED_IN = ("_value", "_variable", "_values")


class Layer(NamedTuple):
    name: str
    place: Place | None


class Layers(Registry[Layer]):
    """The job's Keras layers.

    The parts of a library's layer, such as an attention's projections, count as that layer.
    """

    def __init__(self) -> None:
        super().__init__(_MAX_LAYERS)
        # An RNN makes its cell before it calls its base class's constructor, so the cell waits
        # here, under the id of the RNN.
        self._early_parts: dict[int, list[weakref.ref[Any]]] = {}
        self.traits: frozenset[str] | None = None  # of all layers so far, once there is one

    def on_constructed(self, layer: Any) -> None:
        self.traits = _traits(type(layer)).union(self.traits or ())
        facts = self._describe(layer)
        self.add(layer, facts)
        for reference in self._early_parts.pop(id(layer), ()):
            part = reference()
            if part is not None:
                self.add(part, facts)

    def latest_named(self, name: str) -> Layer | None:
        return next((layer for layer in reversed(self.living()) if layer.name == name), None)

    def _describe(self, layer: Any) -> Layer:
        """Return the name and line of a new layer, or of the library's layer that contains it."""
        place, is_waiting = None, False
        for frame in frames.outward(sys._getframe(1)):
            owner = method_self(frame)
            if owner is layer:  # a subclass's constructor
                continue
            place = users_place(frame)
            if place:
                break
            if _has_base(owner, "Layer") and not _has_base(owner, "Model", "Network"):
                whole = self.get(owner)
                if whole:
                    return whole
                if not is_waiting:
                    self._early_parts.setdefault(id(owner), []).append(weakref.ref(layer))
                is_waiting = True
        attributes = vars(layer)
        return Layer(str(attributes.get("name") or attributes.get("_name")), place)


def _traits(layer_class: type) -> frozenset[str]:
    traits = set()
    for base in layer_class.__mro__:
        for trait, names in _TRAITS.items():
            if names.fullmatch(base.__name__):
                traits.add(trait)
        if "train_step" in vars(base) and base.__module__.partition(".")[0] not in _FRAMEWORKS:
            traits.add("own-train-step")
    return frozenset(traits)


def _has_base(obj: object, *names: str) -> bool:
    return any(base.__name__ in names for base in type(obj).__mro__)


class Variable(NamedTuple):
    is_optimizers: bool
    layer: str | None  # for an optimizer's variable, this and `place` are those of its weight
    place: Place | None
    made_at: Place | None  # the user's line that was running
    shape: tuple[int, ...]
    dtype: int
    size: int
    device: str | None  # None in a graph, where it has not been placed yet


class VariableGroup(Registry[Variable]):
    """The job's variables that are large enough to have a label in the ledger."""

    def __init__(self, layers: Layers, marked: MarkedFunctions) -> None:
        super().__init__(_MAX_VARIABLES)
        self._layers = layers
        self._marked = marked

    def on_constructed(self, variable: Any) -> None:
        stack = list(frames.outward(sys._getframe(1)))  # with this frame, it would be a cycle
        optimizer_frames = self._optimizer_frames(stack)
        shape, dtype = _shape_and_dtype(variable)
        if not shape or not (dtype.is_floating or dtype.is_integer or dtype.is_complex):
            return
        size = functools.reduce(operator.mul, shape, dtype.size)
        if size <= _LARGEST_UNLABELLED:
            return

        made_at = first_users_place(stack)
        layer_name, place = None, made_at
        if optimizer_frames:
            weight = next(filter(None, map(self._weight_argument, optimizer_frames)), None)
            if weight:
                layer_name, place = weight.layer, weight.place
        else:
            layer = self._owning_layer(stack)
            if layer:
                layer_name, place = layer
        facts = Variable(
            is_optimizers=bool(optimizer_frames),
            layer=layer_name,
            place=place,
            made_at=made_at,
            shape=shape,
            dtype=dtype.as_datatype_enum,
            size=size,
            device=_device(variable),
        )
        self.add(variable, facts)

    def _optimizer_frames(self, stack: list[FrameType]) -> list[FrameType]:
        """Return the frames of the optimizer that is making a variable, and mark its methods.

        There are none if a layer comes first, since `minimize` may be building the model.
        """
        found: list[FrameType] = []
        for frame in stack:
            owner = method_self(frame)
            if self._layers.get(owner) or (not found and users_place(frame)):
                break
            if any(_OPTIMIZER_CLASS.fullmatch(base.__name__) for base in type(owner).__mro__):
                self._marked.mark_optimizer(type(owner))
                found.append(frame)
        return found

    def _weight_argument(self, frame: FrameType) -> Variable | None:
        """Return the weight for which an optimizer's frame is making a variable."""
        for name in _WEIGHT_ARGUMENTS:
            candidate = variables.read(frame, name)
            for _ in range(len(_WRAPPED_IN) + 1):
                weight = self.get(candidate)
                if weight:
                    return weight
                candidate = _unwrap(candidate)
        return None

    def _owning_layer(self, stack: list[FrameType]) -> Layer | None:
        """Return the layer whose weight is being made.

        Keras 3 may put off making a weight until its layer has left the stack. The layer is then
        found by the weight's path, such as "model/dense/kernel". See `initialize_all_variables` in
        https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/common/variables.py
        """
        path = None
        for frame in stack:
            owner, function = method_self(frame), frame.f_code.co_name
            if function == "_initialize" and frames.owner(frame) == frames.KERAS:
                path = getattr(owner, "__dict__", {}).get("_path")
            layer = self._layers.get(owner)
            if layer and (function == "add_weight" or not path):
                return layer
        if type(path) is str:
            for name in reversed(path.split("/")[:-1]):
                layer = self._layers.latest_named(name)
                if layer:
                    return layer
        return None


def _shape_and_dtype(variable: Any) -> tuple[tuple[int, ...], Any]:
    """Return a new variable's shape, which is () if it is not fully known, and its dtype."""
    # Its properties are avoided, as a subclass's constructor may be half done.
    attributes = vars(variable)
    if "_shape" in attributes:
        shape, dtype = attributes["_shape"], attributes["_dtype"]
    else:  # TensorFlow 1's RefVariable
        shape, dtype = attributes["_variable"].shape, attributes["_variable"].dtype
    dimensions = tuple(shape.as_list()) if shape.is_fully_defined() else ()
    return dimensions, dtype.base_dtype


def _unwrap(variable: Any) -> Any:
    """Return the variable inside a wrapper, or the first replica's. Return None if none is."""
    attributes = getattr(variable, "__dict__", {})
    for name in _WRAPPED_IN:
        inner = attributes.get(name)
        if inner is not None:
            return inner[0] if type(inner) is tuple and inner else inner
    return None


def _device(variable: Any) -> str | None:
    handle = vars(variable).get("_handle")
    if type(handle).__name__ != "EagerTensor":
        return None
    gpu = re.search(r"GPU:\d+$", handle.device)
    return gpu[0] if gpu else "host"
