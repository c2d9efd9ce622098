"""What an object's class says about it, read past any hook that the class or its metaclass has."""

from __future__ import annotations

import ctypes
import functools
import sys
import types
from collections import deque
from typing import Any, Callable

from tfleak.agent.python import frames

LRU_CACHE = type(functools.lru_cache()(id))

# How an object refers to others.
ATOM, ARRAY, TENSOR, SEQUENCE, MAPPING, CACHE, INSTANCE = range(7)
FUNCTION, METHOD, FRAME, GENERATOR, TRACEBACK, CLASS, MODULE = range(7, 14)

_ATOMS = (str, bytes, bytearray, int, float, complex, range, types.CodeType, type(None))
_SHAPES: tuple[tuple[type, int], ...] = (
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
# Keras and TensorFlow put these in place of a list or dict that is assigned to a layer.
_STAND_INS = {
    "TrackedList": "list", "ListWrapper": "list", "TrackedDict": "dict", "_DictWrapper": "dict",
}  # fmt: skip
_PLAIN_MODULES = ("builtins", "collections", "functools", "types", "argparse", "numpy")
# By the name of one of TensorFlow's or Keras's base classes. The first that fits.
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

_name, _bases, _namespace = (
    vars(type)[slot].__get__ for slot in ("__name__", "__mro__", "__dict__")
)
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


class Class:
    def __init__(self, cls: type) -> None:
        self.cls = cls
        bases: tuple[type, ...] = _bases(cls) or (object,)  # a C type may never have been readied
        self.name: str = _name(cls)
        self.module = _module_of(cls)
        self.is_users = is_users_module(self.module)
        self.base: Any
        self.base, self.shape = next(
            ((base, shape) for base, shape in _SHAPES if issubclass(cls, base)), (object, INSTANCE)
        )
        array, tensor = array_type(), tensor_type()
        if array and issubclass(cls, array):
            self.base, self.shape = array, ARRAY
        elif cls is tensor:
            self.shape = TENSOR
        self.stands_in = not self.is_users and self.name in _STAND_INS
        plain = self.stands_in or self.module.partition(".")[0] in _PLAIN_MODULES
        self.is_exception = issubclass(cls, BaseException)
        self.is_librarys = self.shape == INSTANCE and not (
            self.is_users or plain or self.is_exception
        )
        self.has_dict = bool(vars(type)["__dictoffset__"].__get__(cls)) and self.shape != CLASS
        self.fixed_size: int = vars(type)["__basicsize__"].__get__(cls)
        self.is_one_block = issubclass(cls, (str, bytes, tuple, int))
        self.slots = [
            (name, member)
            for base in bases
            for name, member in _namespace(base).items()
            if type(member) is types.MemberDescriptorType and "__slots__" in _namespace(base)
        ]
        # The first that is written in C.
        sizers = (_namespace(base).get("__sizeof__") for base in bases)
        self.size_of: Callable[[Any], int] = next(
            sizer for sizer in sizers if type(sizer) is types.MethodDescriptorType
        )
        theirs = {
            _name(b) for b in bases if _module_of(b).startswith(("tensorflow", "keras", "tf_"))
        }
        self.role = next((role for name, role in _ROLES.items() if name in theirs), None)

    @property
    def noun(self) -> str:
        if self.shape in (ARRAY, TENSOR, CACHE):
            return {ARRAY: "array", TENSOR: "tensor", CACHE: "lru_cache"}[self.shape]
        if self.stands_in:
            return _STAND_INS[self.name]
        by_name = self.is_users or self.role == "Keras callback"  # such as a History
        return self.name if by_name else self.role or self.name

    def attributes(self, thing: Any) -> dict[Any, Any]:
        found = _generic_dict(id(thing), None) if self.has_dict else None
        return found if type(found) is dict else {}

    def attribute(self, thing: Any, name: str) -> Any:
        """As stored on the object or its class. A property is returned, not run."""
        if self.shape == CLASS:
            spaces = [*map(_namespace, _bases(thing))]
        else:
            spaces = [self.attributes(thing), *map(_namespace, _bases(self.cls))]
        found = next((space[name] for space in spaces if name in space), None)
        is_slot = type(found) is types.MemberDescriptorType and self.shape != CLASS
        return slot_value(found, thing) if is_slot else found


class Classes:
    """For one survey: it refers to the classes."""

    def __init__(self) -> None:
        self._known: dict[int, Class] = {}

    def of(self, thing: Any) -> Class:
        return self._known.get(id(type(thing))) or self.described(type(thing))

    def described(self, cls: type) -> Class:
        if id(cls) not in self._known:
            self._known[id(cls)] = Class(cls)
        return self._known[id(cls)]


def class_attributes(cls: type) -> Any:
    return _namespace(cls) or {}


def slot_value(member: Any, thing: Any) -> Any:
    try:
        return member.__get__(thing)
    except AttributeError:
        return None


def module_globals(module: Any) -> dict[str, Any]:
    """Without waking a lazy module."""
    return _generic_dict(id(module), None) if issubclass(type(module), types.ModuleType) else {}


@functools.lru_cache(maxsize=None)
def is_users_module(name: str) -> bool:
    file = module_globals(sys.modules.get(name)).get("__file__")
    return frames.is_users(file) if type(file) is str else name == "__main__"


def array_type() -> Any:
    return module_globals(sys.modules.get("numpy")).get("ndarray")


def tensor_type() -> Any:
    return module_globals(sys.modules.get("tensorflow.python.framework.ops")).get("EagerTensor")


def _module_of(cls: type) -> str:
    try:
        name = vars(type)["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return name if type(name) is str else ""
