"""The objects that an object refers to, each with the way that code would reach it."""

from __future__ import annotations

import contextlib
import gc
import operator
import sys
from dataclasses import dataclass
from itertools import chain, compress, islice, repeat
from types import CodeType, FrameType
from typing import Any, Iterator, Tuple

from tfleak.agent.heap import classes as c
from tfleak.agent.notebook.namespace import user_variables
from tfleak.agent.python import frames, variables

ATTRIBUTE, ITEM, KEY, GLOBAL, LOCAL, CLOSURE, DEFAULT, BASE, UNNAMED = range(9)

# How it is reached, its name or key, and the object.
Part = Tuple[int, Any, Any]

_RUN = 8  # neighbours are taken together, since they often share what they hold
_FURTHEST = 2_000_000
_MOST_PARTS = 1000
_FEWEST_SLOTS = 16


@dataclass(eq=False)
class Scope:
    """The variables of a module or of a running function."""

    way: int
    owner: str
    file: str
    is_users: bool
    variables: dict[str, Any]
    code: CodeType | None = None  # a function's


def scopes(module_names: list[str]) -> list[Scope]:
    """Outer ones first, so that an object is known by its most lasting name."""
    spaces = [c.module_globals(sys.modules.get(name)) for name in module_names]
    running = []
    for frame, owner in _running_frames():
        if owner == frames.USER:
            spaces.append(frame.f_globals)
        if variables.is_function(frame):
            code, is_users = frame.f_code, owner == frames.USER
            own = variables.read_all(frame)
            running.append(Scope(LOCAL, code.co_name, code.co_filename, is_users, own, code))
    unique = map(user_variables, {id(space): space for space in spaces}.values())
    return [
        *(
            Scope(GLOBAL, _text(s.get("__name__")), _text(s.get("__file__")), True, s)
            for s in unique
        ),
        *running,
    ]


def _running_frames() -> list[tuple[FrameType, str]]:
    # No variable may be left with one of the agent's own frames: that would be a cycle.
    return [
        (frame, frames.owner(frame))
        for frame in chain.from_iterable(map(_outermost_first, sys._current_frames().values()))
    ]


def _outermost_first(innermost: FrameType) -> list[FrameType]:
    stack = frames.outward(innermost)
    return [f for f in stack if frames.owner(f) in (frames.USER, frames.KERAS)][::-1]


def holds_objects(thing: Any, cls: c.Class) -> bool:
    """Whether it is a NumPy array of Python objects."""
    return cls.shape == c.ARRAY and cls.cls is cls.base and thing.dtype.kind == "O"


def filled_slots(thing: Any, cls: c.Class) -> list[Any] | None:
    """Of a list or array that was made full of None or 0, to be filled in later."""
    if holds_objects(thing, cls):
        thing = thing.flat[:_FURTHEST].tolist()
    elif cls.base is not list:
        return None
    count = list.__len__(thing)
    probes = list.__getitem__(thing, slice(None, None, -max(count // 16, 1)))
    for blank in (None, 0) if count >= _FEWEST_SLOTS else ():
        if any(each is blank for each in probes):
            slots = list.__getitem__(thing, slice(_FURTHEST))
            return list(compress(slots, map(operator.is_not, slots, repeat(blank))))
    return None


def length(thing: Any, cls: c.Class) -> int | None:
    if holds_objects(thing, cls):
        return int(thing.size)
    if cls.shape == c.CACHE:
        return int(c.LRU_CACHE.cache_info(thing).currsize)
    return cls.base.__len__(thing) if cls.shape in (c.SEQUENCE, c.MAPPING) else None


def members(thing: Any, cls: c.Class, most: int) -> tuple[list[Part], float]:
    """About `most` of a collection's members, and how many each stands for."""
    if cls.shape == c.CACHE:
        held = gc.get_referents(thing)
        count = length(thing, cls)
        table = next((p for p in held if type(p) is dict and len(p) == count), None)
        if c.LRU_CACHE.cache_info(thing).maxsize is None and table is not None:
            thing = table
        else:  # a bounded one refers to each key and result directly
            thing = [part for part in held if part is not table]
    elif (length(thing, cls) or 0) > most or cls.shape == c.ARRAY:
        filled = filled_slots(thing, cls)
        if filled is not None or cls.shape == c.ARRAY:
            thing = thing.flat[:_FURTHEST].tolist() if filled is None else filled
    base = cls.base if cls.shape not in (c.CACHE, c.ARRAY) else type(thing)
    count = base.__len__(thing)
    pairs = dict.items(thing) if base is dict else enumerate(base.__iter__(thing))
    chosen = _spread(iter(pairs), min(count, _FURTHEST), most)
    stands_for = count / max(len(chosen), 1)
    parts: list[Part] = [(ITEM, key, value) for key, value in chosen]
    if base is dict:
        parts += ((KEY, None, key) for key, _ in chosen)
    return parts, stands_for


def _spread(pairs: Iterator[Any], count: int, most: int) -> list[Any]:
    """Runs from all over, the last of them at the end, where the newest members are."""
    chosen: list[Any] = []
    runs = max(most // _RUN, 1)
    with contextlib.suppress(RuntimeError):  # another thread has changed it
        if count <= runs * _RUN:
            return list(islice(pairs, count))
        at = 0
        for run in range(1, runs + 1):
            start = count * run // runs - _RUN
            chosen += islice(pairs, start - at, start - at + _RUN)
            at = start + _RUN
    return chosen


def named(thing: Any, cls: c.Class) -> list[Part]:
    """All but a collection's members."""
    shape = cls.shape
    if type(thing) is Scope:
        return _entries(thing.way, thing.variables)
    if shape == c.MODULE:
        return _entries(GLOBAL, c.module_globals(thing))
    if shape == c.CLASS:
        return _entries(ATTRIBUTE, c.class_attributes(thing))
    if shape == c.METHOD:
        return [(ATTRIBUTE, "__self__", thing.__self__), (UNNAMED, None, thing.__func__)]
    if shape == c.TRACEBACK:
        return [(UNNAMED, None, thing.tb_frame), (UNNAMED, None, thing.tb_next)]
    if shape in (c.FRAME, c.GENERATOR):
        return _locals(thing if shape == c.FRAME else thing.gi_frame)
    found = _entries(ATTRIBUTE, cls.attributes(thing)) if cls.has_dict else []
    found += ((ATTRIBUTE, name, c.slot_value(member, thing)) for name, member in cls.slots)
    if shape == c.FUNCTION:
        found += _of_function(thing)
    elif (
        shape == c.INSTANCE and not (cls.is_users and cls.has_dict and cls.base is object)
    ) or cls.is_exception:
        found += _unnamed(thing, cls)
    return found


def code_of(thing: Any, cls: c.Class) -> Any:
    if cls.shape not in (c.FUNCTION, c.FRAME, c.GENERATOR):
        return None
    return getattr(
        thing, {c.FUNCTION: "__code__", c.FRAME: "f_code", c.GENERATOR: "gi_code"}[cls.shape]
    )


def _entries(way: int, space: Any) -> list[Part]:
    entries = list(islice(space.items(), _MOST_PARTS * 4))
    return [(way, name, value) for name, value in entries if _is_data(name)]


def _is_data(name: Any) -> bool:
    # TensorFlow's stand-in for a list keeps a second list of the same items.
    return type(name) is str and not name.endswith(("__", "_snapshot"))


def _locals(frame: FrameType | None) -> list[Part]:
    return (
        _entries(LOCAL, variables.read_all(frame)) if frame and variables.is_function(frame) else []
    )


def _of_function(function: Any) -> Iterator[Part]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield CLOSURE, name, cell.cell_contents
    positional = reversed(code.co_varnames[: code.co_argcount])
    for name, value in zip(positional, reversed(function.__defaults__ or ())):
        yield DEFAULT, name, value
    yield from _entries(DEFAULT, function.__kwdefaults__ or {})
    yield UNNAMED, None, vars(function).get("__wrapped__")


def _unnamed(thing: Any, cls: c.Class) -> list[Part]:
    own = cls.attributes(thing)
    return [(UNNAMED, None, p) for p in gc.get_referents(thing)[:_MOST_PARTS] if p is not own]


def _text(name: Any) -> str:
    return name if type(name) is str else ""
