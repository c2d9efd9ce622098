"""Records each trace of a function, and how its arguments differ from those of the trace before.

https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/polymorphic_function/tracing_compilation.py
https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/polymorphic_function/polymorphic_function.py
"""

from __future__ import annotations

import functools
import weakref
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Dict, Iterator, NamedTuple

from tfleak.agent.heap.classes import ARRAY, MAPPING, SEQUENCE, TENSOR, Classes
from tfleak.agent.python import frames, variables
from tfleak.agent.sampling.activities import Activities
from tfleak.recording.events import Argument, Event, Sample, Traces, UserText
from tfleak.recording.events.kinds import ArgumentKind

# The functions that build a ConcreteFunction from a trace, in newer and in older versions.
_TRACERS = ("_create_concrete_function", "_create_graph_function")
# The methods through which the job causes a trace.
_ENTRY_POINTS = ("__call__", "get_concrete_function", "__init__")
_RELAXING_OPTIONS = ("_reduce_retracing", "_experimental_relax_shapes")
_MOST_WRAPPERS = 10
_MOST_PARTS = 64  # of one argument
_DEEPEST_PART = 3
_MOST_EXAMPLES = 3
_MOST_ARGUMENTS = 8


class _Trait(NamedTuple):
    """One property of an argument, or of a part of one, that a trace depends on."""

    kind: ArgumentKind
    value: Any
    example: str  # the value as a report may show it


Signature = Dict[str, _Trait]  # by an expression such as `batch["image"]`


class _TracedCall(NamedTuple):
    function: Any = None  # a `tf.function`, or the Python function that a dataset was given
    arguments: tuple[Any, ...] | None = None  # None for a dataset's function
    keywords: dict[str, Any] | None = None


class TraceWatcher:
    def __init__(self, activities: Activities) -> None:
        self._activities = activities
        self._signatures: weakref.WeakKeyDictionary[Any, Signature] = weakref.WeakKeyDictionary()
        self._traces: dict[int, Traces] = {}  # by the id of their Activity
        self._changed: set[int] = set()

    def traced(self, concrete: Any, start: FrameType) -> None:
        """Record a new ConcreteFunction, unless a gradient or a loader built it and not a trace."""
        stack = [frame for frame in frames.outward(start) if frames.owner(frame) != frames.PYTHON]
        if not _is_outermost_trace(stack):
            return
        call = _find_traced_call(stack)
        code = _innermost_code(call.function)
        definition = (code.co_filename, code.co_firstlineno) if code else None
        activity = self._activities.count("trace", start, concrete, definition)
        if activity is None:
            return
        if activity not in self._traces:
            self._traces[activity] = _new_event(activity, code)
        traces = self._traces[activity]
        self._changed.add(activity)
        if call.arguments is None:
            traces.functions += 1
            traces.for_dataset = call.function is not None
            return
        traces.relaxed = any(vars(call.function).get(option) for option in _RELAXING_OPTIONS)
        signature = _signature(code, call.arguments, call.keywords or {})
        previous = self._signatures.get(call.function)
        self._signatures[call.function] = signature
        if previous is None:
            traces.functions += 1
        else:
            _count_changes(traces, previous, signature)

    def events(self, _: Sample) -> list[Event]:
        changed: list[Event] = []
        while self._changed:
            changed.append(self._traces[self._changed.pop()])
        return changed


def _is_outermost_trace(stack: list[FrameType]) -> bool:
    names = [frame.f_code.co_name for frame in stack]
    is_trace = any(name in _TRACERS for name in names[:3])
    # This trace's own `func_graph_from_py_func` has returned, so one on the stack is another's.
    return is_trace and "func_graph_from_py_func" not in names


def _new_event(activity: int, code: CodeType | None) -> Traces:
    if code is None:
        return Traces(activity, UserText("?"))
    traces = Traces(activity, UserText(code.co_name))
    if frames.is_users(code.co_filename):
        traces.defined = frames.describe(code.co_filename, code.co_firstlineno, code.co_name)
    return traces


def _find_traced_call(stack: list[FrameType]) -> _TracedCall:
    for frame in stack:
        if frames.owner(frame) != frames.TENSORFLOW:
            break
        if frame.f_code.co_name not in _ENTRY_POINTS:
            continue
        local = variables.read_all(frame)
        receiver = local.get("self")
        if type(receiver).__name__ == "StructuredFunctionWrapper":
            return _TracedCall(local.get("func"))
        is_tf_function = "_python_function" in getattr(receiver, "__dict__", ())
        if is_tf_function and not _is_called_by_a_dataset(frame):
            keywords = local.get("kwds", local.get("kwargs"))
            return _TracedCall(receiver, local.get("args", ()), keywords)
    return _TracedCall()


def _is_called_by_a_dataset(frame: FrameType) -> bool:
    return frame.f_back is not None and "structured_function" in frame.f_back.f_code.co_filename


def _innermost_code(function: Any) -> CodeType | None:
    """Return the code of the function under TensorFlow's wrappers and the user's decorators."""
    classes = Classes()
    code = None
    for _ in range(_MOST_WRAPPERS):
        if type(function) is FunctionType:
            code = function.__code__
        if type(function) is MethodType:
            function = function.__func__
        elif type(function) is functools.partial:
            function = function.func
        else:
            attributes = classes.of(function).attributes(function)
            function = attributes.get("_python_function", attributes.get("__wrapped__"))
    return code


def _signature(
    code: CodeType | None, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Signature:
    names = list(code.co_varnames[: code.co_argcount]) if code else []
    if names[:1] == ["self"] and len(arguments) + len(keywords) < len(names):
        del names[0]
    names += [f"args[{position}]" for position in range(len(arguments) - len(names))]
    classes = Classes()
    signature: Signature = {}
    for name, value in (*zip(names, arguments), *keywords.items()):
        signature.update(islice(_traits(name, value, classes), _MOST_PARTS))
    return signature


def _traits(
    name: str, value: Any, classes: Classes, depth: int = 0
) -> Iterator[tuple[str, _Trait]]:
    """Yield an expression and a trait for an argument, and for each of its parts."""
    cls = classes.of(value)
    if cls.kind in (TENSOR, ARRAY):
        # The class's own descriptors are used, so that no code of a subclass of ndarray runs.
        plain_class: Any = cls.base if cls.kind == ARRAY else cls.cls
        shape = tuple(plain_class.shape.__get__(value))
        dtype = plain_class.dtype.__get__(value).name
        yield name, _Trait("shape", shape, str(shape))
        yield name + ".dtype", _Trait("dtype", dtype, dtype)
    elif cls.cls is float:
        yield name, _Trait("number", value, f"{value:.4g}")
    elif cls.cls in (bool, int):
        yield name, _Trait("number", value, str(value)[:20])
    elif cls.cls in (str, bytes):
        yield name, _Trait("string", hash(value), "")
    elif cls.kind in (SEQUENCE, MAPPING) and depth < _DEEPEST_PART:
        length = cls.base.__len__(value)
        yield name, _Trait("length", length, str(length))
        items = dict.items(value) if cls.kind == MAPPING else enumerate(cls.base.__iter__(value))
        for key, item in islice(items, _MOST_PARTS):
            yield from _traits(_item_name(name, key, cls.base), item, classes, depth + 1)
    elif cls.module.startswith("numpy"):
        return  # TensorFlow takes a NumPy scalar as a tensor
    elif value is not None:
        # A new object may have a dead one's id, so its identity cannot be relied on to differ.
        yield name, _Trait("object", id(value), cls.noun)


def _item_name(name: str, key: Any, container: type) -> str:
    if type(key) is str:
        return f'{name}["{key[:40]}"]'
    if type(key) is int and container is tuple:
        return f"{name}[{key}]"
    return f"{name}[i]"


def _count_changes(traces: Traces, before: Signature, after: Signature) -> None:
    """Count the arguments that caused a new trace in `traces.arguments`."""
    for name in _likely_causes(before, after):
        trait = after[name]
        argument = _find_argument(traces, name, trait.kind)
        if argument is None:
            if len(traces.arguments) >= _MOST_ARGUMENTS:
                continue
            first_example = UserText(before.get(name, trait).example)
            argument = Argument(UserText(name), trait.kind, 0, [first_example])
            traces.arguments.append(argument)
        argument.changes += 1
        if len(argument.examples) < _MOST_EXAMPLES and trait.example not in argument.examples:
            argument.examples.append(UserText(trait.example))


def _likely_causes(before: Signature, after: Signature) -> list[str]:
    """Return the names of the traits that best explain why a function was traced again.

    Iterators and datasets are traced by their type, so an object is blamed only as a last resort.
    """
    changed = []
    for name, trait in after.items():
        old = before.get(name)
        if old and (old.kind, old.value) != (trait.kind, trait.value):
            changed.append(name)
    changed_values = [name for name in changed if after[name].kind != "object"]
    objects = [name for name in after if after[name].kind == "object"]
    return changed_values or changed or objects[:1]


def _find_argument(traces: Traces, name: str, kind: str) -> Argument | None:
    for argument in traces.arguments:
        if argument.name == name and argument.kind == kind:
            return argument
    return None
