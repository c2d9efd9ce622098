"""Describes the classes of the job's objects, without running their hooks or a metaclass's."""

from __future__ import annotations

import ctypes
import functools
import sys
import types
from collections import deque
from typing import Any, Callable

from tfleak.agent.python import frames

LRU_CACHE = type(functools.lru_cache()(id))

# The kinds of object, by how they refer to others. An atom refers to none.
ATOM, ARRAY, TENSOR, SEQUENCE, MAPPING, CACHE, INSTANCE = range(7)
FUNCTION, METHOD, FRAME, GENERATOR, TRACEBACK, CLASS, MODULE = range(7, 14)

_ATOMS = (str, bytes, bytearray, int, float, complex, range, types.CodeType, type(None))
_KINDS: tuple[tuple[type, int], ...] = (
    *((atom, ATOM) for atom in _ATOMS),
    *((base, SEQUENCE) for base in (list, tuple, deque, set, frozenset)),
    (dict, MAPPING),
    (LRU_CACHE, CACHE),
    (types.FunctionType, FUNCTION),
    (types.MethodType, METHOD),
    (types.FrameType, FRAME),
    (types.GeneratorType, GENERATOR),
    (types.TracebackType, TRACEBACK),
    (type, CLASS),
    (types.ModuleType, MODULE),
)
# Keras and TensorFlow put these in place of a list or dict that is assigned to a layer. See
# https://github.com/keras-team/keras/blob/v3.16.0/keras/src/utils/tracking.py and
# https://github.com/tensorflow/tensorflow/blob/v2.15.0/tensorflow/python/trackable/data_structures.py
_TRACKING_WRAPPERS = {
    "TrackedList": "list", "ListWrapper": "list", "TrackedDict": "dict", "_DictWrapper": "dict",
}  # fmt: skip
_NOUNS = {ARRAY: "array", TENSOR: "tensor", CACHE: "lru_cache"}
# The objects of these packages are plain data, which a user can be told to look inside.
_PLAIN_PACKAGES = ("builtins", "collections", "functools", "types", "argparse", "numpy")
# What an object is for, by the name of a base class from TensorFlow or Keras. The first match wins.
_ROLES = {
    "Callback": "Keras callback", "Metric": "Keras metric", "Model": "Keras model",
    "Layer": "Keras layer", "PyDataset": "data loader", "Sequence": "data loader",
    "BaseOptimizer": "optimizer", "_BaseOptimizer": "optimizer", "OptimizerV2": "optimizer",
    "DatasetV2": "dataset", "OwnedIterator": "iterator", "IteratorV2": "iterator",
    "Iterator": "iterator", "_NumpyIterator": "iterator", "NumpyIterator": "iterator",
    "GradientTape": "gradient tape", "BaseSession": "session", "Graph": "graph",
    "KerasVariable": "variable",
    "Function": "tf.function", "ConcreteFunction": "tf.function", "Variable": "variable",
}  # fmt: skip

# These read a class past its metaclass, and an instance's dict past its `__getattribute__`.
_name = vars(type)["__name__"].__get__
_module = vars(type)["__module__"].__get__
_bases = vars(type)["__mro__"].__get__
_namespace = vars(type)["__dict__"].__get__
_dict_offset = vars(type)["__dictoffset__"].__get__
_basic_size = vars(type)["__basicsize__"].__get__
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


class Class:
    """What a heap walk needs to know about a class."""

    def __init__(self, cls: type) -> None:
        bases: tuple[type, ...] = _bases(cls) or (object,)  # a C type may never have been readied
        self.cls = cls
        self.name: str = _name(cls)
        self.module = _module_name(cls)
        # `base` is the built-in type through whose methods an instance can safely be read.
        self.base, self.kind = _base_and_kind(cls)
        self.role = _role(bases)

        self.is_users = is_users_module(self.module)
        self.is_exception = issubclass(cls, BaseException)
        self.is_tracking_wrapper = not self.is_users and self.name in _TRACKING_WRAPPERS
        is_plain = self.is_tracking_wrapper or self.module.partition(".")[0] in _PLAIN_PACKAGES
        is_understood = self.is_users or self.is_exception or is_plain
        self.is_librarys = self.kind == INSTANCE and not is_understood

        self.has_dict = bool(_dict_offset(cls)) and self.kind != CLASS
        self.slots = _slots(bases)
        self.fixed_size: int = _basic_size(cls)
        self.is_one_block = issubclass(cls, (str, bytes, tuple, int))  # it has no separate buffer
        self.size_of = _native_sizeof(bases)

    @property
    def noun(self) -> str:
        """Return what a report calls an instance, such as "list" or "Keras model"."""
        if self.kind in _NOUNS:
            return _NOUNS[self.kind]
        if self.is_tracking_wrapper:
            return _TRACKING_WRAPPERS[self.name]
        if self.is_users or self.role == "Keras callback":  # such as a History
            return self.name
        return self.role or self.name

    def attributes(self, obj: Any) -> dict[Any, Any]:
        """Return an instance's `__dict__`, or an empty dict if it has none."""
        found = _generic_dict(id(obj), None) if self.has_dict else None
        return found if type(found) is dict else {}

    def attribute(self, obj: Any, name: str) -> Any:
        """Return an attribute as an instance or its class stores it. A property is not run."""
        for namespace in (self.attributes(obj), *map(_namespace, _bases(self.cls))):
            if name in namespace:
                found = namespace[name]
                is_slot = type(found) is types.MemberDescriptorType
                return slot_value(found, obj) if is_slot else found
        return None


class Classes:
    """A cache of Class objects. It keeps the job's classes alive, so drop it after each use."""

    def __init__(self) -> None:
        self._known: dict[int, Class] = {}

    def of(self, obj: Any) -> Class:
        """Return the description of an object's class."""
        return self._known.get(id(type(obj))) or self.describe(type(obj))

    def describe(self, cls: type) -> Class:
        if id(cls) not in self._known:
            self._known[id(cls)] = Class(cls)
        return self._known[id(cls)]


def _base_and_kind(cls: type) -> tuple[Any, int]:
    array = array_type()
    if array and issubclass(cls, array):
        return array, ARRAY
    if cls is tensor_type():
        return object, TENSOR
    for base, kind in _KINDS:
        if issubclass(cls, base):
            return base, kind
    return object, INSTANCE


def _role(bases: tuple[type, ...]) -> str | None:
    frameworks = ("tensorflow", "keras", "tf_")
    names = {_name(base) for base in bases if _module_name(base).startswith(frameworks)}
    return next((role for name, role in _ROLES.items() if name in names), None)


def _slots(bases: tuple[type, ...]) -> list[tuple[str, Any]]:
    """Return the name and the descriptor of each attribute that `__slots__` declares."""
    slots = []
    for base in bases:
        namespace = _namespace(base)
        if "__slots__" in namespace:
            for name, member in namespace.items():
                if type(member) is types.MemberDescriptorType:
                    slots.append((name, member))
    return slots


def _native_sizeof(bases: tuple[type, ...]) -> Callable[[Any], int]:
    """Return the first `__sizeof__` of these classes that is written in C."""
    for base in bases:
        method = _namespace(base).get("__sizeof__")
        if type(method) is types.MethodDescriptorType:
            return method
    return object.__sizeof__


def _module_name(cls: type) -> str:
    try:
        name = _module(cls)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def class_attributes(cls: type) -> Any:
    return _namespace(cls) or {}


def slot_value(member: Any, obj: Any) -> Any:
    """Return what an object has in a slot, or None if the slot is empty."""
    try:
        return member.__get__(obj)
    except AttributeError:
        return None


def module_globals(module: Any) -> dict[str, Any]:
    """Return a module's globals without making a lazy module load. Other objects give {}."""
    return _generic_dict(id(module), None) if issubclass(type(module), types.ModuleType) else {}


@functools.lru_cache(maxsize=None)
def is_users_module(name: str) -> bool:
    file = module_globals(sys.modules.get(name)).get("__file__")
    return frames.is_users(file) if type(file) is str else name == "__main__"


def users_modules() -> list[str]:
    return [name for name in list(sys.modules) if type(name) is str and is_users_module(name)]


def array_type() -> Any:
    """Return `numpy.ndarray`, or None if the job has not imported NumPy."""
    return module_globals(sys.modules.get("numpy")).get("ndarray")


def tensor_type() -> Any:
    """Return TensorFlow's EagerTensor, or None if the job has not imported TensorFlow."""
    return module_globals(sys.modules.get("tensorflow.python.framework.ops")).get("EagerTensor")
