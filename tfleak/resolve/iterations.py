"""Works out how many iterations a running loop has done, and how many it will do in all."""

from typing import Any, NamedTuple

import libcst as cst

from tfleak.recording.events import raw
from tfleak.source import evaluate, index
from tfleak.source.evaluate import JobObject, Scope, Text, ValueTable
from tfleak.source.loops import Bound, LoopPlan

# Each of these yields as many items as its first argument has.
_KEEP_THE_ORDER = ("tqdm", "list", "tuple", "iter")
_CHANGE_THE_ORDER = ("reversed", "sorted", "permutation")


class Iterations(NamedTuple):
    """Either number is None if it is not known."""

    done: int | None = None  # finished ones
    planned: int | None = None

    def or_else(self, other: "Iterations") -> "Iterations":
        """Return these numbers, with the other's in place of those that are not known."""
        return Iterations(
            other.done if self.done is None else self.done,
            other.planned if self.planned is None else self.planned,
        )


class _Item(NamedTuple):
    """The current item of a `for`."""

    value: Any
    positions: dict[int, int]  # its index, by the table's entry of each container that has it


_UNKNOWN_ITEM = _Item(evaluate.UNKNOWN, {})


def count_loop(plan: LoopPlan, state: raw.LoopState, table: ValueTable) -> Iterations:
    """Count the iterations of one of the user's loops."""
    scope = Scope(table.variable)
    found = Iterations()
    if plan.iterable is not None:
        found = _count_iterable(plan.iterable, _current_item(state, table), scope)
    for bound in plan.bounds:
        found = _apply_bound(found, bound, scope)
    if found.planned is None:
        for bar in plan.progress_bars:
            found = _count_progress_bar(scope.value(bar), _UNKNOWN_ITEM).or_else(found)
    return found.or_else(Iterations(state.drawn))


def count_epochs(fit: ValueTable) -> Iterations:
    """Count the epochs of Keras's `fit`, from the table of its frame."""
    first = _integer(fit.variable("initial_epoch")) or 0
    current, end = _integer(fit.variable("epoch")), _integer(fit.variable("epochs"))
    return Iterations(None if current is None else current - first, end - first if end else end)


def count_batches(run: ValueTable) -> Iterations:
    """Count the batches of Keras's `predict` or `evaluate`, or of an epoch of its `fit`."""
    done = _integer(run.variable("begin_step"))
    if done is None:
        done = _integer(run.variable("step"))
    parameters = evaluate.attribute(run.variable("callbacks"), "params")
    planned = _integer(evaluate.attribute(parameters, "steps"))
    return Iterations(done, None if planned == -1 else planned)


def _current_item(state: raw.LoopState, table: ValueTable) -> _Item:
    if state.item is None:
        return _UNKNOWN_ITEM
    positions = {table.first_entry(entry): position for entry, position in state.positions or ()}
    return _Item(evaluate.plain_value(state.item), positions)


def _apply_bound(found: Iterations, bound: Bound, scope: Scope) -> Iterations:
    """Return the iterations by a bound if it ends the loop sooner, and otherwise `found`."""
    count, limit = scope.integer(bound.counter), scope.integer(bound.limit)
    if count is None or limit is None or count > limit + bound.beyond:
        return found
    done = count if found.done is None else found.done
    planned = done + max(limit + bound.beyond - count, 1)
    if found.planned and found.planned <= planned:
        return found
    return Iterations(done, planned)


def _count_iterable(node: cst.BaseExpression, item: _Item, scope: Scope) -> Iterations:
    """Count the iterations of a `for` over an expression."""
    if not isinstance(node, cst.Call):
        return _count_value(scope.value(node), item)
    name, arguments = index.called_name(node), index.positional_arguments(node)
    if name in (*_KEEP_THE_ORDER, *_CHANGE_THE_ORDER) and arguments:
        inner_item = item if name in _KEEP_THE_ORDER else _UNKNOWN_ITEM
        total = scope.integer(index.keyword_argument(node, "total"))
        return Iterations(None, total).or_else(_count_iterable(arguments[0], inner_item, scope))
    if name == "enumerate" and arguments:
        planned = _count_iterable(arguments[0], _UNKNOWN_ITEM, scope).planned
        return Iterations(_counted_from_start(node, arguments[1:], item, scope), planned)
    if name == "count":
        return Iterations(_counted_from_start(node, arguments, item, scope))
    if name == "zip" and arguments:
        parts = [_count_iterable(arguments[0], item, scope)]
        parts += [_count_iterable(other, _UNKNOWN_ITEM, scope) for other in arguments[1:]]
        lengths = [part.planned for part in parts if part.planned]
        return Iterations(parts[0].done, min(lengths, default=None))
    if name in ("items", "keys", "values") and isinstance(node.func, cst.Attribute):
        key = _UNKNOWN_ITEM if name == "values" else item
        return Iterations() if node.args else _count_value(scope.value(node.func.value), key)
    return _count_value(scope.value(node), item)


def _counted_from_start(
    call: cst.Call, arguments: list[cst.BaseExpression], item: _Item, scope: Scope
) -> int | None:
    """Return how far `enumerate` or `count` has counted. `arguments` begin with its start."""
    if type(item.value) is not int:
        return None
    start = arguments[0] if arguments else index.keyword_argument(call, "start")
    return item.value - (scope.integer(start) or 0)


def _count_value(iterable: Any, item: _Item) -> Iterations:
    """Count the iterations of a `for` over a value that has been evaluated."""
    if _is_progress_bar(iterable):
        return _count_progress_bar(iterable, item)
    if isinstance(iterable, Text):
        return Iterations()
    return Iterations(_position_in(iterable, item), evaluate.length(iterable))


def _position_in(iterable: Any, item: _Item) -> int | None:
    if isinstance(iterable, JobObject):
        return item.positions.get(iterable.entry)
    if isinstance(iterable, range) and type(item.value) is int and item.value in iterable:
        return iterable.index(item.value)
    if isinstance(iterable, tuple) and type(item.value) in (int, float, Text):
        return iterable.index(item.value) if iterable.count(item.value) == 1 else None
    return None


def _is_progress_bar(value: Any) -> bool:
    return isinstance(value, JobObject) and value.value.package == "tqdm"


def _count_progress_bar(bar: Any, item: _Item) -> Iterations:
    if not _is_progress_bar(bar):
        return Iterations()
    done = None if bar.attribute("disable") is True else _integer(bar.attribute("n"))
    shown = Iterations(done, _integer(bar.attribute("total")))
    return _count_value(bar.attribute("iterable"), item).or_else(shown)


def _integer(value: Any) -> int | None:
    return value if type(value) is int else None
