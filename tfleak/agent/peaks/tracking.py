"""What the trackers of layers, variables and ops share: a registry, and ways to read the stack."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque
from types import CodeType, FrameType
from typing import Any, Generic, Iterable, Tuple, TypeVar

from tfleak.agent.heap.classes import module_globals
from tfleak.agent.ledger import peaks
from tfleak.agent.python import frames, variables
from tfleak.agent.tensorflow.hooks import find, function_of

T = TypeVar("T")
Place = Tuple[str, int]  # an absolute path and a line

# The methods whose frames say what a new tensor is for. See
# https://github.com/keras-team/keras/blob/v3.16.0/keras/src/optimizers/base_optimizer.py and
# https://github.com/keras-team/keras/blob/v3.16.0/keras/src/layers/layer.py
_OPTIMIZER_METHODS = {
    "apply": peaks.OPTIMIZER,
    "apply_gradients": peaks.OPTIMIZER,
    "_distributed_apply": peaks.OPTIMIZER,
    "_distributed_apply_gradients_fn": peaks.OPTIMIZER,
    "_distributed_tf_update_step": peaks.OPTIMIZER,
    "add_variable_from_reference": peaks.OPTIMIZER_STATE,
    "add_slot": peaks.OPTIMIZER_STATE,
}
_LAYER_METHODS = {"__call__": peaks.LAYER, "add_weight": peaks.INITIAL_VALUE}
# The ledger knows these by their addresses for as long as the process runs, so they must not die.
_marked_code: dict[int, CodeType] = {}


class _Entry(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("address", "facts")
    address: int
    facts: Any


class Registry(Generic[T]):
    """Facts about the job's objects, which are kept until the sample after each object has died.

    A peak is read after the event, when the model that made it may be gone.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[int, _Entry] = {}
        self._dead: deque[_Entry] = deque()

    def add(self, obj: object, facts: T) -> None:
        if len(self._entries) < self._capacity:
            entry = _Entry(obj, self._dead.append)  # a built-in, so no Python runs when it dies
            entry.address, entry.facts = id(obj), facts
            self._entries[entry.address] = entry

    def get(self, obj: object) -> T | None:
        entry = self._entries.get(id(obj))
        return entry.facts if entry is not None and entry() is obj else None

    def get_by_address(self, address: int) -> T | None:
        """Return the facts about the object at this address, even if it has just died."""
        entry = self._entries.get(address)
        return None if entry is None else entry.facts

    def living(self) -> list[T]:
        return [entry.facts for entry in list(self._entries.values()) if entry() is not None]

    def dead(self) -> list[T]:
        """Return the facts about the objects that have died since `forget_dead`."""
        return [entry.facts for entry in list(self._dead)]

    def forget_dead(self) -> None:
        while self._dead:
            entry = self._dead.popleft()
            if self._entries.get(entry.address) is entry:
                del self._entries[entry.address]


class MarkedFunctions:
    """The functions whose frames give a tensor its purpose. The ledger looks for the same ones."""

    def __init__(self, native: peaks.Peaks) -> None:
        self._native = native
        self.purposes: dict[int, int] = {}  # by the id of the code object

    def mark_tensorflow(self) -> None:
        self._mark(find("eager.imperative_grad", "imperative_grad"), peaks.GRADIENT)
        self._mark(find("ops.gradients_util", "_GradientsHelper"), peaks.GRADIENT)
        variable = find("ops.resource_variable_ops", "ResourceVariable")
        self._mark(vars(variable).get("_init_from_args"), peaks.INITIAL_VALUE)
        self.mark_optimizer(find("training.optimizer", "Optimizer") or object)

    def mark_layer(self, layer_class: type) -> None:
        for name, purpose in _LAYER_METHODS.items():
            self._mark(vars(layer_class).get(name), purpose)
        keras = module_globals(sys.modules.get("keras.src.backend.common.variables"))
        self._mark(keras.get("initialize_all_variables"), peaks.INITIAL_VALUE)

    def mark_optimizer(self, optimizer_class: type) -> None:
        for base in optimizer_class.__mro__:
            for name, purpose in _OPTIMIZER_METHODS.items():
                self._mark(vars(base).get(name), purpose)

    def _mark(self, member: object, purpose: int) -> None:
        code = getattr(function_of(member), "__code__", None)
        if code is None or id(code) in self.purposes:
            return
        self_offset, self_is_cell = 0, False
        if purpose == peaks.LAYER:  # only in a layer's frame does the ledger read `self`
            slot = variables.offset_in_frame(code, "self")
            if slot is None:
                return
            self_offset, self_is_cell = slot
        self.purposes[id(code)] = purpose
        _marked_code[id(code)] = code
        self._native.mark(code, purpose, self_offset, self_is_cell)


def method_self(frame: FrameType) -> Any:
    """Return the `self` of a method's frame, and None for any other frame."""
    return variables.read(frame, "self") if frame.f_code.co_varnames[:1] == ("self",) else None


def users_place(frame: FrameType) -> Place | None:
    """Return the user's line that a frame runs, seen through AutoGraph, or None if it runs none."""
    if frames.owner(frame) not in (frames.USER, frames.GENERATED):
        return None
    file, line, _ = frames.origin(frame)
    return (_absolute(file), line) if frames.is_users(file) else None


def first_users_place(stack: Iterable[FrameType]) -> Place | None:
    return next(filter(None, map(users_place, stack)), None)


_absolute = functools.lru_cache(maxsize=1024)(frames.absolute)  # it is needed for each traced op
