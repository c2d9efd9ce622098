"""Where the user made each Keras layer."""

from __future__ import annotations

import re
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple, Tuple

from tfleak.agent.peaks.register import Register
from tfleak.agent.python import frames, variables

Place = Tuple[str, int, str]  # a file, a line and a function
_MOST_LAYERS = 20_000
# The traits of a LayerTraits event, each with the names of the classes that have it.
_TRAITS = {
    "functional": re.compile(r"Functional|Sequential|InputLayer"),
    "random": re.compile(r".*Drop(out|Path).*|Random.+|Gaussian.+|StochasticDepth|RNN"),
    "batch-normalization": re.compile(r".*BatchNorm.*"),
}
_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "tensorflow_core")


class Layer(NamedTuple):
    name: str
    place: Place | None


class Layers(Register[Layer]):
    def __init__(self) -> None:
        super().__init__(_MOST_LAYERS)
        # An RNN makes its cell before it calls its own base class. By the id of the whole.
        self._early_parts: dict[int, list[weakref.ref[Any]]] = {}
        self.traits: frozenset[str] | None = None  # of all layers so far, once there is one

    def made(self, layer: Any) -> None:
        """The parts of a library's layer, such as an attention's projections, are that layer."""
        self.traits = _traits_of(type(layer)).union(self.traits or ())
        facts = self._facts_of(layer)
        parts = (part() for part in self._early_parts.pop(id(layer), ()))
        for each in (layer, *(part for part in parts if part is not None)):
            self.add(each, facts)

    def _facts_of(self, layer: Any) -> Layer:
        place, is_waiting = None, False
        for frame in frames.outward(sys._getframe(1)):
            owner = self_of(frame)
            if owner is layer:  # a subclass's constructor
                continue
            place = users_place(frame)
            if place:
                break
            if _is_a(owner, "Layer") and not _is_a(owner, "Model", "Network"):
                whole = self.of(owner)
                if whole:
                    return whole
                if not is_waiting:
                    self._early_parts.setdefault(id(owner), []).append(weakref.ref(layer))
                is_waiting = True
        own = vars(layer)
        return Layer(str(own.get("name") or own.get("_name")), place)

    def named(self, name: str) -> Layer | None:
        return next((layer for layer in reversed(self.living()) if layer.name == name), None)


def _traits_of(layer_class: type) -> frozenset[str]:
    traits = set()
    for base in layer_class.__mro__:
        for trait, names in _TRAITS.items():
            if names.fullmatch(base.__name__):
                traits.add(trait)
        if "train_step" in vars(base) and base.__module__.partition(".")[0] not in _FRAMEWORKS:
            traits.add("own-train-step")
    return frozenset(traits)


def _is_a(thing: object, *names: str) -> bool:
    return any(base.__name__ in names for base in type(thing).__mro__)


def self_of(frame: FrameType) -> Any:
    return variables.read(frame, "self") if frame.f_code.co_varnames[:1] == ("self",) else None


def same_line(one: Place | None, other: Place | None) -> bool:
    if one is None or other is None or one[1] != other[1]:
        return False
    return frames.absolute(one[0]) == frames.absolute(other[0])


def users_place(frame: FrameType) -> Place | None:
    """Seen through AutoGraph."""
    if frames.owner(frame) not in (frames.USER, frames.GENERATED):
        return None
    place = frames.origin(frame)
    return place if frames.is_users(place[0]) else None
