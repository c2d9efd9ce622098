"""Lists the edges of the heap's graph: the objects that an object refers to, and by what name."""

from __future__ import annotations

import contextlib
import gc
import operator
import sys
from dataclasses import dataclass
from itertools import chain, compress, islice, repeat
from types import CodeType, FrameType
from typing import Any, Iterator, Tuple

from tfleak.agent.heap import classes
from tfleak.agent.heap.classes import Class, module_globals
from tfleak.agent.notebook.namespace import user_variables
from tfleak.agent.python import dispatchers, frames, library_paths, variables

# How code gets from one object to the next. KEY is a dict's key, DEFAULT is an argument's default
# value, and BASE is the owner of a NumPy view's data.
ATTRIBUTE, ITEM, KEY, GLOBAL, LOCAL, CLOSURE, DEFAULT, BASE, UNNAMED = range(9)

# One of those accesses, the name or key that it uses, and the object that it leads to.
Edge = Tuple[int, Any, Any]

_RUN_LENGTH = 8  # neighbours are sampled together, since they often share what they hold
_MAX_SCANNED = 2_000_000  # members of one collection
_MAX_NAMES, _MAX_UNNAMED = 4000, 1000  # edges of one object
_MIN_SLOTS = 16  # a shorter list is not taken to be preallocated
_SLOTS_PROBED = 16
_CODE_ATTRIBUTES = {
    classes.FUNCTION: "__code__", classes.FRAME: "f_code", classes.GENERATOR: "gi_code",
}  # fmt: skip


@dataclass(eq=False)
class Scope:
    """The variables of a module or of a running function. Scopes are the roots of a heap walk."""

    access: int  # GLOBAL or LOCAL
    owner: str  # the name of the module or function
    file: str
    is_users: bool
    variables: dict[str, Any]
    code: CodeType | None = None  # if it is a function


def find_scopes(module_names: list[str], with_requests: bool = True) -> list[Scope]:
    """Return the scopes of these modules, and of the functions in `running_frames`.

    Outer scopes come first, so that an object is known by its most lasting name. Unless
    `with_requests`, the functions that a server has called are left out.
    """
    namespaces = [module_globals(sys.modules.get(name)) for name in module_names]
    functions = []
    for frame in running_frames():
        is_users = frames.owner(frame) == frames.USER
        if is_users:
            namespaces.append(frame.f_globals)
        if variables.is_function(frame) and (with_requests or not _is_in_request(frame)):
            code, own = frame.f_code, variables.read_all(frame)
            functions.append(Scope(LOCAL, code.co_name, code.co_filename, is_users, own, code))
    modules = []
    for namespace in {id(namespace): namespace for namespace in namespaces}.values():
        own = user_variables(namespace)
        name, file = _as_text(own.get("__name__")), _as_text(own.get("__file__"))
        modules.append(Scope(GLOBAL, name, file, True, own))
    return modules + functions


def running_frames() -> list[FrameType]:
    """Return the frames that may have the job's data, in all threads, outermost first in each.

    They are the user's, Keras's, and those of the libraries that the user's code has called. A
    framework's objects are often in no other variable.
    """
    # No variable may be left with one of the agent's own frames: that would be a cycle.
    return list(chain.from_iterable(map(_outermost_first, sys._current_frames().values())))


def _outermost_first(innermost: FrameType) -> list[FrameType]:
    chosen = []
    is_below_user = False
    for frame in reversed(list(frames.outward(innermost))):
        owner = frames.owner(frame)
        is_below_user |= owner == frames.USER
        is_called_library = is_below_user and library_paths.is_shown(frame.f_code.co_filename)
        if owner in (frames.USER, frames.KERAS) or is_called_library:
            chosen.append(frame)
    return chosen


def _is_in_request(frame: FrameType) -> bool:
    return any(map(dispatchers.is_server_frame, frames.outward(frame.f_back)))


def _as_text(name: Any) -> str:
    return name if type(name) is str else ""


def is_object_array(obj: Any, cls: Class) -> bool:
    """Return whether an object is a plain NumPy array of Python objects."""
    return cls.kind == classes.ARRAY and cls.cls is cls.base and obj.dtype.kind == "O"


def length(obj: Any, cls: Class) -> int | None:
    """Return the number of members of a collection or `lru_cache`, and None for other objects."""
    if is_object_array(obj, cls):
        return int(obj.size)
    if cls.kind == classes.CACHE:
        return int(classes.LRU_CACHE.cache_info(obj).currsize)
    if cls.kind in (classes.SEQUENCE, classes.MAPPING):
        return int(cls.base.__len__(obj))
    return None


def filled_slots(obj: Any, cls: Class) -> list[Any] | None:
    """Return the members so far of a list or array that was made full of None or 0.

    Return None if the object does not look preallocated.
    """
    if is_object_array(obj, cls):
        obj = obj.flat[:_MAX_SCANNED].tolist()
    elif cls.base is not list:
        return None
    count = list.__len__(obj)
    if count < _MIN_SLOTS:
        return None
    probes = list.__getitem__(obj, slice(None, None, -(count // _SLOTS_PROBED)))
    for blank in (None, 0):
        if any(probe is blank for probe in probes):
            slots = list.__getitem__(obj, slice(_MAX_SCANNED))
            return list(compress(slots, map(operator.is_not, slots, repeat(blank))))
    return None


def sample_members(obj: Any, cls: Class, most: int) -> tuple[list[Edge], float]:
    """Return edges to about `most` of a collection's members, and how many each stands for."""
    base, members = _plain_collection(obj, cls, most)
    count = base.__len__(members)
    pairs = dict.items(members) if base is dict else enumerate(base.__iter__(members))
    chosen = _sample_evenly(iter(pairs), min(count, _MAX_SCANNED), most)
    edges: list[Edge] = [(ITEM, key, value) for key, value in chosen]
    if base is dict:
        edges += [(KEY, None, key) for key, _ in chosen]
    return edges, count / max(len(chosen), 1)


def _plain_collection(obj: Any, cls: Class, most: int) -> tuple[Any, Any]:
    """Return a built-in type, and an instance of it that has the object's members."""
    if cls.kind == classes.CACHE:
        contents = _cache_contents(obj, cls)
        return type(contents), contents
    if cls.kind == classes.ARRAY or (length(obj, cls) or 0) > most:
        filled = filled_slots(obj, cls)
        if filled is not None:
            return list, filled
    if cls.kind == classes.ARRAY:
        return list, obj.flat[:_MAX_SCANNED].tolist()
    return cls.base, obj


def _cache_contents(cache: Any, cls: Class) -> Any:
    """Return an unbounded `lru_cache`'s dict, or a list of a bounded one's keys and results.

    A bounded one shows these to the collector directly. See `lru_cache_tp_traverse` in
    https://github.com/python/cpython/blob/v3.11.0/Modules/_functoolsmodule.c
    """
    referents = gc.get_referents(cache)
    count = length(cache, cls)
    table = next(
        (found for found in referents if type(found) is dict and len(found) == count), None
    )
    if table is not None and classes.LRU_CACHE.cache_info(cache).maxsize is None:
        return table
    return [found for found in referents if found is not table]


def _sample_evenly(pairs: Iterator[Any], count: int, most: int) -> list[Any]:
    """Return evenly spaced runs of pairs. The last run is at the end, where the newest are."""
    chosen: list[Any] = []
    runs = max(most // _RUN_LENGTH, 1)
    with contextlib.suppress(RuntimeError):  # another thread has changed the collection
        if count <= runs * _RUN_LENGTH:
            return list(islice(pairs, count))
        consumed = 0
        for run in range(1, runs + 1):
            end = count * run // runs
            chosen += islice(pairs, end - _RUN_LENGTH - consumed, end - consumed)
            consumed = end
    return chosen


def fields(obj: Any, cls: Class) -> list[Edge]:
    """Return all of an object's edges except those to a collection's members."""
    kind = cls.kind
    if type(obj) is Scope:
        return _named_edges(obj.access, obj.variables)
    if kind == classes.MODULE:
        return _named_edges(GLOBAL, module_globals(obj))
    if kind == classes.CLASS:
        return _named_edges(ATTRIBUTE, classes.class_attributes(obj))
    if kind == classes.METHOD:
        return [(ATTRIBUTE, "__self__", obj.__self__), (UNNAMED, None, obj.__func__)]
    if kind == classes.TRACEBACK:
        return [(UNNAMED, None, obj.tb_frame), (UNNAMED, None, obj.tb_next)]
    if kind == classes.FRAME:
        return _local_edges(obj)
    if kind == classes.GENERATOR:
        return _local_edges(obj.gi_frame)

    edges = _named_edges(ATTRIBUTE, cls.attributes(obj)) if cls.has_dict else []
    for name, member in cls.slots:
        edges.append((ATTRIBUTE, name, classes.slot_value(member, obj)))
    is_fully_named = cls.is_users and cls.has_dict and cls.base is object
    if kind == classes.FUNCTION:
        edges += _function_edges(obj)
    elif cls.is_exception or (kind == classes.INSTANCE and not is_fully_named):
        edges += _unnamed_edges(obj, cls)
    return edges


def code_of(obj: Any, cls: Class) -> Any:
    """Return the code object of a function, frame or generator, and None for other objects."""
    attribute = _CODE_ATTRIBUTES.get(cls.kind)
    return getattr(obj, attribute) if attribute else None


def _named_edges(access: int, namespace: Any) -> list[Edge]:
    entries = list(islice(namespace.items(), _MAX_NAMES))
    return [(access, name, value) for name, value in entries if _names_data(name)]


def _names_data(name: Any) -> bool:
    # TensorFlow's ListWrapper keeps a second list of the same items, in
    # `_last_wrapped_list_snapshot`. See
    # https://github.com/tensorflow/tensorflow/blob/v2.15.0/tensorflow/python/trackable/data_structures.py
    return type(name) is str and not name.endswith(("__", "_snapshot"))


def _local_edges(frame: FrameType | None) -> list[Edge]:
    if frame is None or not variables.is_function(frame):
        return []
    return _named_edges(LOCAL, variables.read_all(frame))


def _function_edges(function: Any) -> Iterator[Edge]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the variable has not been assigned yet
            yield CLOSURE, name, cell.cell_contents
    parameters = code.co_varnames[: code.co_argcount]
    for name, value in zip(reversed(parameters), reversed(function.__defaults__ or ())):
        yield DEFAULT, name, value
    yield from _named_edges(DEFAULT, function.__kwdefaults__ or {})
    yield UNNAMED, None, vars(function).get("__wrapped__")


def _unnamed_edges(obj: Any, cls: Class) -> list[Edge]:
    """Return edges to what the garbage collector sees of an object, apart from its `__dict__`."""
    attributes = cls.attributes(obj)
    referents = gc.get_referents(obj)[:_MAX_UNNAMED]
    return [(UNNAMED, None, referent) for referent in referents if referent is not attributes]
