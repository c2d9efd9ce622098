"""Notes each trace of a function, and how its arguments differ from the trace before."""

from __future__ import annotations

import functools
import weakref
from itertools import islice
from types import FrameType, FunctionType, MethodType
from typing import Any, Dict, Iterator, Tuple

from tfleak.agent.heap.classes import ARRAY, MAPPING, SEQUENCE, TENSOR, Classes
from tfleak.agent.python import frames, variables
from tfleak.agent.sampling.activities import Activities
from tfleak.recording.events import Argument, Event, Sample, Traces, UserText

_TRACERS = ("_create_concrete_function", "_create_graph_function")
_ENTRIES = ("__call__", "get_concrete_function")
_MOST_VALUES, _DEEPEST, _MOST_EXAMPLES, _MOST_ARGUMENTS = 64, 3, 3, 8

# For each argument or part of one: what about it a trace depends on, its value, and an example.
Signature = Dict[str, Tuple[str, Any, str]]


class TraceWatcher:
    def __init__(self, activities: Activities) -> None:
        self._activities = activities
        self._signatures: weakref.WeakKeyDictionary[Any, Signature] = weakref.WeakKeyDictionary()
        self._traces: dict[int, Traces] = {}
        self._changed: set[int] = set()

    def traced(self, concrete: Any, start: FrameType) -> None:
        """Call it when a ConcreteFunction has been built, which gradients and loaders do too."""
        stack = [frame for frame in frames.outward(start) if frames.owner(frame) != frames.PYTHON]
        names = [frame.f_code.co_name for frame in stack]
        if not set(_TRACERS).intersection(names[:3]) or "func_graph_from_py_func" in names:
            return  # the last is a trace within a trace
        function, arguments, keywords = _call_being_traced(stack)
        python = _unwrapped(function)
        code = python.__code__ if python else None
        activity = self._activities.count(
            "trace", start, concrete, code and (code.co_filename, code.co_firstlineno)
        )
        if activity is None:
            return
        if activity not in self._traces:
            self._traces[activity] = Traces(activity, UserText(code.co_name if code else "?"))
            if code and frames.is_users(code.co_filename):
                place = frames.describe(code.co_filename, code.co_firstlineno, code.co_name)
                self._traces[activity].defined = place
        traces = self._traces[activity]
        self._changed.add(activity)
        if arguments is None:
            traces.functions += 1
            traces.for_dataset = function is not None
            return
        traces.relaxed = any(
            vars(function).get(n) for n in ("_reduce_retracing", "_experimental_relax_shapes")
        )
        signature = _signature(code, arguments, keywords)
        before = self._signatures.get(function)
        self._signatures[function] = signature
        if before is None:
            traces.functions += 1
        else:
            _note_changes(traces, before, signature)

    def events(self, _: Sample) -> list[Event]:
        changed: list[Event] = []
        while self._changed:
            changed.append(self._traces[self._changed.pop()])
        return changed


def _call_being_traced(stack: list[FrameType]) -> tuple[Any, Any, Any]:
    """A tf.function with its arguments, or the function that a dataset was given with None."""
    for frame in stack:
        if frames.owner(frame) != frames.TENSORFLOW:
            break
        if frame.f_code.co_name in (*_ENTRIES, "__init__"):
            own = variables.read_all(frame)
            owner = own.get("self")
            if type(owner).__name__ == "StructuredFunctionWrapper":
                return own.get("func"), None, None
            if "_python_function" in getattr(owner, "__dict__", ()) and not _for_dataset(frame):
                keywords = own.get("kwds", own.get("kwargs"))
                return owner, own.get("args", ()), keywords or {}
    return None, None, None


def _for_dataset(frame: FrameType) -> bool:
    return frame.f_back is not None and "structured_function" in frame.f_back.f_code.co_filename


def _unwrapped(function: Any) -> FunctionType | None:
    """The innermost Python function under TensorFlow's wrappers and the user's decorators."""
    classes, found = Classes(), None
    for _ in range(10):
        found = function if type(function) is FunctionType else found
        if type(function) is MethodType:
            function = function.__func__
        elif type(function) is functools.partial:
            function = function.func
        else:
            own = classes.of(function).attributes(function)
            function = own.get("_python_function", own.get("__wrapped__"))
    return found


def _signature(code: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Signature:
    names = list(code.co_varnames[: code.co_argcount]) if code else []
    if names[:1] == ["self"] and len(arguments) + len(keywords) < len(names):
        del names[0]
    names += (f"args[{i}]" for i in range(len(arguments) - len(names)))
    classes = Classes()
    given = (*zip(names, arguments), *keywords.items())
    values = (
        found
        for name, value in given
        for found in islice(_parts(name, value, classes), _MOST_VALUES)
    )
    return dict(values)


def _parts(
    name: str, value: Any, classes: Classes, depth: int = 0
) -> Iterator[tuple[str, tuple[str, Any, str]]]:
    cls = classes.of(value)
    if cls.shape in (TENSOR, ARRAY):
        plain: Any = cls.base if cls.shape == ARRAY else cls.cls
        shape = tuple(plain.shape.__get__(value))
        yield name, ("shape", shape, str(shape))
        yield (
            name + ".dtype",
            ("dtype", plain.dtype.__get__(value).name, plain.dtype.__get__(value).name),
        )
    elif cls.cls in (bool, int, float):
        yield name, ("number", value, f"{value:.4g}" if cls.cls is float else str(value)[:20])
    elif cls.cls in (str, bytes):
        yield name, ("string", hash(value), "")
    elif cls.shape in (SEQUENCE, MAPPING) and depth < _DEEPEST:
        count = cls.base.__len__(value)
        yield name, ("length", count, str(count))
        items = dict.items(value) if cls.shape == MAPPING else enumerate(cls.base.__iter__(value))
        for key, item in islice(items, _MOST_VALUES):
            part = f'{name}["{key[:40]}"]' if type(key) is str else f"{name}[i]"
            if type(key) is int and cls.base is tuple:
                part = f"{name}[{key}]"
            yield from _parts(part, item, classes, depth + 1)
    elif cls.module.startswith("numpy"):
        return  # a NumPy scalar is taken as a tensor
    elif value is not None:
        # A new object may have a dead one's id, so its identity cannot be relied on to differ.
        yield name, ("object", id(value), cls.noun)


def _note_changes(traces: Traces, before: Signature, after: Signature) -> None:
    differing = [name for name in after if name in before and before[name][:2] != after[name][:2]]
    # Iterators and datasets are traced by their type, so an object is blamed only as a last resort.
    blamed = [name for name in differing if after[name][0] != "object"] or differing
    blamed = blamed or [name for name in after if after[name][0] == "object"][:1]
    for name in blamed:
        kind, _, example = after[name]
        argument = next((a for a in traces.arguments if (a.name, a.kind) == (name, kind)), None)
        if argument is None and len(traces.arguments) < _MOST_ARGUMENTS:
            argument = Argument(
                UserText(name), kind, 0, [UserText(before.get(name, after[name])[2])]
            )
            traces.arguments.append(argument)
        if argument:
            argument.changes += 1
            if len(argument.examples) < _MOST_EXAMPLES and example not in argument.examples:
                argument.examples.append(UserText(example))
