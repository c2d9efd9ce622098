"""Records each trace of a function, and how its arguments differ from those of the trace before.

https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/polymorphic_function/tracing_compilation.py
https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/polymorphic_function/polymorphic_function.py
"""

from __future__ import annotations

import functools
import weakref
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Dict, Hashable, Iterator, NamedTuple, Tuple

from tfleak.agent.heap.classes import ARRAY, MAPPING, SEQUENCE, TENSOR, Classes
from tfleak.agent.journal import Journal
from tfleak.agent.python import calls, frames, library_paths, variables
from tfleak.agent.sampling.activities import Activities
from tfleak.agent.tensorflow import traced_graphs
from tfleak.recording.events import (
    Argument,
    Call,
    Event,
    FunctionCreation,
    Sample,
    Traces,
    UserText,
)
from tfleak.recording.events.kinds import ArgumentKind

# The functions that build a ConcreteFunction from a trace, in newer and in older versions.
_TRACERS = ("_create_concrete_function", "_create_graph_function")
# The methods through which the job causes a trace.
_ENTRY_POINTS = ("__call__", "get_concrete_function", "__init__")
_RELAXING_OPTIONS = ("_reduce_retracing", "_experimental_relax_shapes")
# A tracer is at most this near the top of the stack, when the ConcreteFunction is its own.
_FRAMES_DOWN_TO_TRACER = 3
_LONGEST_NUMBER, _LONGEST_KEY = 20, 40  # characters that a report shows
_MAX_WRAPPERS = 10
_MAX_PARTS = 64  # of one argument
_DEEPEST_PART = 3
_MAX_EXAMPLES = 3
_MAX_ARGUMENTS = 8
_MAX_CREATIONS = 500
# This trace's graph is compared with the one before. Few healthy functions are traced so often.
_INSPECTED_TRACE = 4


class _Trait(NamedTuple):
    """One property of an argument, or of a part of one, that a trace depends on."""

    label: str  # an expression such as `batch["image"]`. All the items of a list are `x[i]`
    kind: ArgumentKind | None  # None if the value is None
    value: Any
    example: str  # the value as a report may show it


_Path = Tuple[Any, ...]  # an argument's name, and then what identifies each part on the way down
Signature = Dict[_Path, _Trait]


class _TracedCall(NamedTuple):
    function: Any = None  # a `tf.function`, or the Python function that a dataset was given
    arguments: tuple[Any, ...] | None = None  # None for a dataset's function
    keywords: dict[str, Any] | None = None


class TraceWatcher:
    """Counts the traces of each function, and works out which arguments have caused them."""

    def __init__(self, journal: Journal, activities: Activities) -> None:
        self._journal = journal
        self._activities = activities
        self._signatures: weakref.WeakKeyDictionary[Any, Signature] = weakref.WeakKeyDictionary()
        self._traces: dict[int, Traces] = {}  # by the id of their Activity
        self._changed: set[int] = set()
        self._counts: dict[int, int] = {}
        self._constants: dict[int, traced_graphs.Constants] = {}  # of the trace before that one
        # The calls that create functions, by a key for their path, and each function's key.
        self._creations: dict[Hashable, Call] = {}
        self._key_by_stack: dict[Hashable, Hashable] = {}
        self._created_by: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()
        self._commonest_creations = library_paths.CommonestPaths()

    def created(self, function: Any, caller: FrameType) -> None:
        """Remember the call that has created a `tf.function`. Another may trace it."""
        # Keras creates one in each eager convolution, so a stack is examined only the first time.
        stack = _positions(caller)
        if stack not in self._key_by_stack:
            if len(self._key_by_stack) >= _MAX_CREATIONS:
                self._key_by_stack.clear()
            self._key_by_stack[stack] = self._describe_creation(caller)
        key = self._key_by_stack.get(stack)
        if key:
            self._created_by[function] = key

    def _describe_creation(self, caller: FrameType) -> Hashable:
        """Add this call to `_creations` and return its key, or return None if it is left out."""
        if _is_made_implicitly(caller):
            return None
        path = calls.CallPath(caller, "function")
        key = path.stage_key()
        if key not in self._creations:
            if len(self._creations) >= _MAX_CREATIONS:
                return None
            self._creations[key] = path.describe()
        return key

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
            self._count_creation(activity, call.function)
        else:
            _count_changes(traces, previous, signature)
        if traces.defined:
            self._inspect_graph(traces, concrete.graph)

    def _inspect_graph(self, traces: Traces, graph: Any) -> None:
        """Record, once for each function, the facts about its graph that a patch relies on."""
        activity = traces.activity
        count = self._counts[activity] = self._counts.get(activity, 0) + 1
        if count == _INSPECTED_TRACE - 1:
            self._constants[activity] = traced_graphs.scalar_constants(graph)
        elif count == _INSPECTED_TRACE:
            before = self._constants.pop(activity, {})
            traces.varying_dtypes = traced_graphs.varying_dtypes(before, graph)
            traces.has_random_ops = traced_graphs.has_random_ops(graph)

    def _count_creation(self, activity: int, function: Any) -> None:
        """Write the call that created a traced function, if it has become the commonest."""
        key = self._created_by.get(function)
        if key and self._commonest_creations.takes_lead(activity, key):
            self._journal.define(FunctionCreation(activity, self._creations[key]))

    def events(self, _: Sample) -> list[Event]:
        changed: list[Event] = []
        while self._changed:
            changed.append(self._traces[self._changed.pop()])
        return changed


def _positions(frame: FrameType | None) -> Hashable:
    """Return a value that is equal for two stacks whose frames are at the same instructions."""
    positions: list[object] = []
    while frame is not None:
        code = frame.f_code
        positions += (code.co_filename, code.co_firstlineno, frame.f_lasti)
        frame = frame.f_back
    return tuple(positions)


def _is_made_implicitly(caller: FrameType) -> bool:
    """Return whether a `tf.function` is made by no call that the user could move.

    One is made for each dataset's function and each instance's method, and by libraries' imports.
    """
    for frame in frames.outward(caller):
        code = frame.f_code
        if frames.owner(frame) == frames.USER:
            return False
        is_for_a_method = code.co_name == "class_method_to_instance_method"
        if (
            is_for_a_method
            or code.co_name == "<module>"
            or "structured_function" in code.co_filename
        ):
            return True
    return True


def _is_outermost_trace(stack: list[FrameType]) -> bool:
    """Return whether a trace is just ending, and it is not part of another function's trace."""
    names = [frame.f_code.co_name for frame in stack]
    is_trace = any(name in _TRACERS for name in names[:_FRAMES_DOWN_TO_TRACER])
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
    """Return the function that is being traced and its arguments, from TensorFlow's frames."""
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
    for _ in range(_MAX_WRAPPERS):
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
    """Return the traits of a call's arguments. `code` gives the names of the positional ones."""
    names = list(code.co_varnames[: code.co_argcount]) if code else []
    if names[:1] == ["self"] and len(arguments) + len(keywords) < len(names):
        del names[0]
    names += [f"args[{position}]" for position in range(len(arguments) - len(names))]
    classes = Classes()
    signature: Signature = {}
    for name, value in (*zip(names, arguments), *keywords.items()):
        signature.update(islice(_traits((name,), name, value, classes), _MAX_PARTS))
    return signature


def _traits(
    path: _Path, label: str, value: Any, classes: Classes
) -> Iterator[tuple[_Path, _Trait]]:
    """Yield the path and the trait of an argument, and those of each of its parts."""
    cls = classes.of(value)
    if value is None:
        yield path, _Trait(label, None, None, "")
    elif cls.kind in (TENSOR, ARRAY):
        # The class's own descriptors are used, so that no code of a subclass of ndarray runs.
        plain_class: Any = cls.base if cls.kind == ARRAY else cls.cls
        shape = tuple(plain_class.shape.__get__(value))
        dtype = plain_class.dtype.__get__(value).name
        yield path, _Trait(label, "shape", shape, str(shape))
        yield (*path, "dtype"), _Trait(label + ".dtype", "dtype", dtype, dtype)
    elif cls.cls is float:
        yield path, _Trait(label, "number", value, f"{value:.4g}")
    elif cls.cls in (bool, int):
        yield path, _Trait(label, "number", value, str(value)[:_LONGEST_NUMBER])
    elif cls.cls in (str, bytes):
        yield path, _Trait(label, "string", hash(value), "")
    elif cls.kind in (SEQUENCE, MAPPING) and len(path) <= _DEEPEST_PART:
        length = cls.base.__len__(value)
        yield path, _Trait(label, "length", length, str(length))
        items = dict.items(value) if cls.kind == MAPPING else enumerate(cls.base.__iter__(value))
        for position, (key, item) in enumerate(islice(items, _MAX_PARTS)):
            # Hashing any other type of key could run the job's code.
            part = hash(key) if type(key) is str or type(key) is int else position
            yield from _traits((*path, part), _item_label(label, key, cls.base), item, classes)
    elif not cls.module.startswith("numpy"):  # TensorFlow takes a NumPy scalar as a tensor
        yield path, _Trait(label, "object", id(value), cls.noun)


def _item_label(container_label: str, key: Any, container: type) -> str:
    """Return how a report writes an item. Items that are alike, as a list's are, share `x[i]`."""
    if type(key) is str:
        return f'{container_label}["{key[:_LONGEST_KEY]}"]'
    if type(key) is int and container is tuple:
        return f"{container_label}[{key}]"
    return f"{container_label}[i]"


class _Change(NamedTuple):
    """A trait at two successive traces. If one of them had no value, both sides are the other's."""

    kind: ArgumentKind
    old: _Trait
    new: _Trait


def _count_changes(traces: Traces, before: Signature, after: Signature) -> None:
    """Count the arguments that caused a new trace in `traces.arguments`."""
    counted = set()
    for kind, old, new in _likely_causes(before, after):
        if (new.label, kind) in counted:  # several items of one list have changed
            continue
        counted.add((new.label, kind))
        argument = _find_argument(traces, new.label, kind)
        if argument is None:
            if len(traces.arguments) >= _MAX_ARGUMENTS:
                continue
            argument = Argument(UserText(new.label), kind, 0, [UserText(old.example)])
            traces.arguments.append(argument)
        argument.changes += 1
        if len(argument.examples) < _MAX_EXAMPLES and new.example not in argument.examples:
            argument.examples.append(UserText(new.example))


def _likely_causes(before: Signature, after: Signature) -> list[_Change]:
    """Return the changes that best explain why a function was traced again.

    A changed value or function always causes a trace. Another object may not, since iterators and
    datasets are traced by their type. Nor may a new argument or key, since it may only spell out a
    default.
    """
    values: list[_Change] = []
    objects: list[_Change] = []
    additions: list[_Change] = []
    for path, new in after.items():
        old = before.get(path)
        if old is None:
            if new.kind:
                additions.append(_Change(new.kind, new, new))
        elif old.kind and new.kind:
            if (old.kind, old.value) != (new.kind, new.value):
                is_uncertain = new.kind == "object" and new.example != FunctionType.__name__
                changes = objects if is_uncertain else values
                changes.append(_Change(new.kind, old, new))
        elif new.kind:  # it was None
            values.append(_Change(new.kind, new, new))
        elif old.kind:  # it has become None
            values.append(_Change(old.kind, old, old))
    return values or objects or additions[:1] or _first_object(after)


def _first_object(signature: Signature) -> list[_Change]:
    """Blame an object when nothing seems to differ, since a new one may have a dead one's id."""
    for trait in signature.values():
        if trait.kind == "object":
            return [_Change("object", trait, trait)]
    return []


def _find_argument(traces: Traces, name: str, kind: str) -> Argument | None:
    for argument in traces.arguments:
        if argument.name == name and argument.kind == kind:
            return argument
    return None
