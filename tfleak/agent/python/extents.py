"""How far a running loop has come, and how far it will go."""

from __future__ import annotations

import ast
import itertools
from types import FrameType
from typing import Any, NamedTuple

from tfleak.agent.python import values, variables
from tfleak.agent.python.plans import Plan
from tfleak.agent.python.values import attribute, called_name

_AS_LONG_AS_ITS_ARGUMENT = ("tqdm", "list", "tuple", "iter", "reversed", "sorted", "permutation")
_IN_ANOTHER_ORDER = _AS_LONG_AS_ITS_ARGUMENT[-3:]
_LONGEST_SEARCHED = 2000
_KERAS_BATCH = 32


class Extent(NamedTuple):
    done: int | None = None  # whole rounds
    rounds: int | None = None

    def or_else(self, other: Extent) -> Extent:
        return Extent(*(theirs if own is None else own for own, theirs in zip(self, other)))


def of_loop(plan: Plan, variable: str | None, frame: FrameType) -> Extent:
    item = variables.read(frame, variable) if variable else None
    found = _over(plan.over, item, frame) if plan.over else Extent()
    for bound in plan.bounds:
        count, limit = (values.whole(each, frame) for each in (bound.counter, bound.limit))
        if count is not None and limit is not None and count <= limit + bound.beyond:
            done = count if found.done is None else found.done
            rounds = done + max(limit + bound.beyond - count, 1)
            found = Extent(done, rounds) if rounds < (found.rounds or rounds + 1) else found
    for bar in plan.bars if found.rounds is None else ():
        found = _of_bar(values.value(bar, frame), None).or_else(found)
    return found


def _over(node: ast.AST, item: Any, frame: FrameType) -> Extent:
    """`item` is the value of the loop's first variable."""
    name, arguments = called_name(node), getattr(node, "args", [])
    keywords = {each.arg: each.value for each in getattr(node, "keywords", [])}
    if name in _AS_LONG_AS_ITS_ARGUMENT and arguments:
        inner = _over(arguments[0], None if name in _IN_ANOTHER_ORDER else item, frame)
        return Extent(None, values.whole(keywords.get("total"), frame)).or_else(inner)
    if name == "enumerate" and arguments:
        first = values.whole(next(iter(arguments[1:]), keywords.get("start")), frame) or 0
        done = item - first if type(item) is int else None
        return Extent(done, _over(arguments[0], None, frame).rounds)
    if name == "zip" and arguments:
        parts = [_over(each, None if n else item, frame) for n, each in enumerate(arguments)]
        return Extent(parts[0].done, min(filter(None, (p.rounds for p in parts)), default=None))
    if name in ("items", "keys", "values") and not arguments:
        owner = getattr(vars(node)["func"], "value", None)
        return _in(values.value(owner, frame), None if name == "values" else item)
    if name == "count":
        first = values.whole(next(iter(arguments), keywords.get("start")), frame) or 0
        return Extent(item - first if type(item) is int else None)
    if isinstance(node, (ast.List, ast.Tuple)) and not any(
        type(e) is ast.Starred for e in node.elts
    ):
        return _in([values.value(each, frame) for each in node.elts], item)
    return _in(values.value(node, frame), item)


def _in(whole: Any, item: Any) -> Extent:
    if values.package_of(whole) == "tqdm":
        return _of_bar(whole, item)
    done = None
    if type(whole) is range:
        done = whole.index(item) if type(item) is int and item in whole else None
    elif type(whole) in (list, tuple, dict) and item is not None:
        is_plain = type(item) in (int, float, str)
        places = [
            n
            for n, each in enumerate(itertools.islice(whole, _LONGEST_SEARCHED))
            if each is item or (is_plain and type(each) is type(item) and each == item)
        ]
        done = places[0] if len(places) == 1 else None
    return Extent(done, values.length(whole))


def _of_bar(bar: Any, item: Any) -> Extent:
    if values.package_of(bar) != "tqdm":
        return Extent()
    shown = (
        None if attribute(bar, "disable") is True else attribute(bar, "n"),
        attribute(bar, "total"),
    )
    return _in(attribute(bar, "iterable"), item).or_else(Extent(*map(_int, shown)))


def of_epochs(fit: FrameType) -> Extent:
    epoch, first, last = (
        _int(variables.read(fit, n)) for n in ("epoch", "initial_epoch", "epochs")
    )
    first = first or 0
    return Extent(None if epoch is None else epoch - first, last and last - first)


def of_batches(run: FrameType) -> Extent:
    """Of Keras's `predict` or `evaluate`, or of an epoch of its `fit`."""
    steps = (_int(variables.read(run, name)) for name in ("begin_step", "step"))
    planned = _int(attribute(attribute(variables.read(run, "callbacks"), "params"), "steps"))
    return Extent(
        next((n for n in steps if n is not None), None), planned if planned != -1 else None
    )


def batching(run: FrameType) -> tuple[int | None, int | None]:
    """The batch size and the number of examples, if Keras was given arrays."""
    data = variables.read(run, "x")
    while type(data) in (list, tuple, dict) and data:
        data = next(iter(data.values() if type(data) is dict else data))
    examples = values.length(data)
    return examples and (_int(variables.read(run, "batch_size")) or _KERAS_BATCH), examples


def _int(value: Any) -> int | None:
    if values.package_of(value) == "numpy" and "int" in type(value).__name__:
        return int(value)
    return value if type(value) is int else None
