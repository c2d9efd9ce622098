"""Works out what an expression stands for in a running frame. None of the job's code runs."""

from __future__ import annotations

import ast
import builtins
import collections
import inspect
import math
import operator
from types import BuiltinFunctionType, FrameType, FunctionType, MemberDescriptorType
from typing import Any, Callable

from tfleak.agent.python import variables


def _power(base: Any, exponent: Any) -> Any:
    return math.pow(base, exponent) and base**exponent  # which refuses what would take long


_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Pow: _power,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min, "max": max, "int": int, "round": round, "ceil": math.ceil, "floor": math.floor,
}  # fmt: skip
_SIZED = (list, tuple, dict, set, frozenset, range, collections.deque)
_CLOCKS = ("time", "monotonic", "perf_counter")
_FIELD_OF_A_TUPLE = "_tuplegetter"
_CONSTANTS = ("Constant", "Num", "Str", "NameConstant")  # the last three in Python 3.7


class Nonlocal(ast.Attribute):
    """The name `attr` as the function `value` sees it: in its closure, or else a global."""


def number(node: ast.AST | None, frame: FrameType) -> Any:
    """An int or a float, or None."""
    found = value(node, frame)
    if package_of(found) == "numpy" and attribute(type(found), "is_integer"):
        return found.item()
    return found if type(found) in (int, float) else None


def whole(node: ast.AST | None, frame: FrameType) -> int | None:
    found = number(node, frame)
    return int(found) if found is not None and math.isfinite(found) else None


def value(node: ast.AST | None, frame: FrameType) -> Any:
    """None where it cannot be told."""
    try:
        return _value(node, frame)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _value(node: ast.AST | None, frame: FrameType) -> Any:
    if isinstance(node, ast.Name):
        own = variables.read(frame, node.id)
        is_local = node.id in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars)
        return own if own is not None or is_local else frame.f_globals.get(node.id)
    if isinstance(node, Nonlocal):
        return _nonlocal(value(node.value, frame), node.attr, frame)
    if isinstance(node, ast.Attribute):
        return attribute(value(node.value, frame), node.attr)
    if isinstance(node, ast.Subscript):
        return _item(value(node.value, frame), value(index_of(node), frame))
    if isinstance(node, ast.BinOp):
        return _ARITHMETIC[type(node.op)](number(node.left, frame), number(node.right, frame))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -number(node.operand, frame)
    if isinstance(node, ast.Call):
        return _result(node, frame)
    if isinstance(node, (ast.Tuple, ast.List)):
        return tuple(value(each, frame) for each in node.elts)
    return constant(node)


def constant(node: ast.AST | None) -> Any:
    """Return the value of a literal, and None for any other expression."""
    # Not `literal_eval`, whose closures would be garbage for the job's collector.
    return getattr(node, node._fields[0]) if node and type(node).__name__ in _CONSTANTS else None


def _nonlocal(function: Any, name: str, frame: FrameType) -> Any:
    if type(function) is not FunctionType:  # it is not defined yet
        return frame.f_globals.get(name)
    free = function.__code__.co_freevars
    if function.__closure__ and name in free:
        return function.__closure__[free.index(name)].cell_contents
    return function.__globals__.get(name)


def _result(call: ast.Call, frame: FrameType) -> Any:
    name = called_name(call) or ""
    is_bare_name = isinstance(call.func, (ast.Name, Nonlocal))
    if is_bare_name and name in vars(builtins) and value(call.func, frame) is not None:
        return None  # the job has its own function of that name
    if not call.args:
        function = value(call.func, frame)
        is_clock = type(function) is BuiltinFunctionType and function.__module__ == "time"
        return function() if is_clock and function.__name__ in _CLOCKS else None
    if name == "len":
        return length(value(call.args[0], frame))
    if name == "get" and isinstance(call.func, ast.Attribute):
        owner, key = value(call.func.value, frame), value(call.args[0], frame)
        found = _item(owner, key)
        return value(call.args[1], frame) if found is None and _is_a(owner, dict) else found
    numbers = [number(argument, frame) for argument in call.args]
    return range(*numbers) if name in ("range", "trange") else _FUNCTIONS[name](*numbers)


def attribute(owner: Any, name: str) -> Any:
    package = package_of(owner)
    if name == "shape" and package in ("numpy", "pandas"):
        return getattr(owner, name, None)
    if name == "shape" and type(owner).__name__ == "EagerTensor":
        return owner._shape_tuple()
    if package == "absl" and type(owner).__name__ == "FlagValues":
        return attribute(vars(owner)["__flags"].get(name), "_value")
    found = inspect.getattr_static(owner, name, None)
    if type(found) is MemberDescriptorType or type(found).__name__ == _FIELD_OF_A_TUPLE:
        try:
            return found.__get__(owner)
        except AttributeError:
            return None
    return _item(owner, name) if found is None else found


def length(thing: Any) -> int | None:
    base = next((kind for kind in _SIZED if _is_a(thing, kind)), None)
    if base:
        return int(base.__len__(thing))
    shape = attribute(thing, "shape")
    return shape[0] if type(shape) is tuple and shape and type(shape[0]) is int else None


def package_of(thing: Any) -> str:
    module = type.__dict__["__module__"].__get__(type(thing))
    return module.partition(".")[0] if type(module) is str else ""


def _item(owner: Any, key: Any) -> Any:
    if _is_a(owner, dict) and type(key) in (str, int):
        return dict.get(owner, key)
    return owner[key] if type(owner) in (list, tuple) and type(key) is int else None


def _is_a(thing: Any, kind: type) -> bool:
    """isinstance would ask for its `__class__`, which a proxy answers with code."""
    return issubclass(type(thing), kind)


def last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def is_same(one: Any, other: Any) -> bool:
    """Return whether two expressions are written alike. `ast.dump` would leave garbage."""
    if type(one) is not type(other):
        return False
    if isinstance(one, ast.AST):
        return all(is_same(getattr(one, f, None), getattr(other, f, None)) for f in one._fields)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return bool(one == other)


def called_name(node: ast.AST) -> str | None:
    return last_name(node.func) if isinstance(node, ast.Call) else None


def index_of(subscript: ast.Subscript) -> Any:
    """Before Python 3.9, an index is wrapped."""
    index: Any = subscript.slice
    return index.value if type(index).__name__ == "Index" else index
