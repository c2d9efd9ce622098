"""What the user's source plans: where a loop will end."""

from __future__ import annotations

import ast
import functools
from typing import Iterator, NamedTuple

from tfleak.agent.python import source, values
from tfleak.agent.python.values import called_name, last_name
from tfleak.recording.events.progress import KERAS_RUNS as KERAS_RUNS

_LOOPS = (ast.For, ast.While)
# What a counter lacks of its limit when the loop ends.
_BREAKS_AT: dict[type, int] = {ast.GtE: 0, ast.Eq: 0, ast.Gt: 1}
_GOES_ON_UNTIL: dict[type, int] = {ast.Lt: 0, ast.NotEq: 0, ast.LtE: 1}


class Bound(NamedTuple):
    """The loop ends once the counter is the limit, plus `beyond`."""

    counter: ast.expr
    limit: ast.expr
    beyond: int


class Plan(NamedTuple):
    over: ast.expr | None  # of a `for`
    header: range  # its lines
    bounds: list[Bound]
    bars: list[ast.expr]  # what it calls `update` on, as on a progress bar
    planned_exits: dict[int, list[Bound]]  # by its line, each `break` that only bounds decide
    has_other_test: bool  # a `while` also tests something that is not a bound
    resets: list[str]  # the variables that each round gives a new value, or clears


@functools.lru_cache(maxsize=64)
def plans_in(filename: str) -> dict[int, Plan]:
    """By each loop's first line."""
    nodes = ast.walk(source.parse(filename))
    return {node.lineno: _plan(node) for node in nodes if isinstance(node, _LOOPS)}


def _plan(loop: ast.For | ast.While) -> Plan:
    own = list(source.own_statements(loop))
    calls = [each.value for each in own if isinstance(each, ast.Expr)]
    assigned = set(_assigned(own))
    # A `while` loop is measured by its counter, even one that an inner loop advances.
    blocks = (ast.With, ast.Try, *(_LOOPS if isinstance(loop, ast.While) else ()))
    counters = set(_counted_in_every_round(loop, blocks)) - assigned
    if isinstance(loop, ast.For) and source.counts_by_one(loop.iter):
        counters.add(source.first_name(loop.target))

    bounds: list[Bound] = []
    has_other_test = False
    if isinstance(loop, ast.While):
        parts = _operands(loop.test, ast.And)
        bounds = _bounds(parts, _GOES_ON_UNTIL, counters)
        has_other_test = len(bounds) < len(parts) and not values.constant(loop.test)
    planned_exits = {}
    for statement in loop.body:
        if isinstance(statement, ast.If) and _leaves(statement.body[-1]):
            parts = [_without_guard(part) for part in _operands(statement.test, ast.Or)]
            found = _bounds(parts, _BREAKS_AT, counters)
            bounds += found
            if len(found) == len(parts):
                planned_exits[statement.body[-1].lineno] = found
    cleared = filter(None, map(last_name, _receivers(calls, "clear")))
    return Plan(
        over=loop.iter if isinstance(loop, ast.For) else None,
        header=range(loop.lineno, max(loop.body[0].lineno, loop.lineno + 1)),
        bounds=bounds,
        bars=[*_receivers(calls, "update")],
        planned_exits=planned_exits,
        has_other_test=has_other_test,
        resets=sorted({*assigned, *cleared}),
    )


def _counted_in_every_round(node: object, blocks: tuple[type, ...]) -> Iterator[str | None]:
    """A count under an `if`, such as that of epochs with no improvement, sets no end."""
    for child in getattr(node, "body", ()):
        counted = source.counted_by(child)
        if counted is not None:
            yield last_name(counted)
        elif isinstance(child, blocks):
            yield from _counted_in_every_round(child, blocks)


def _leaves(statement: ast.AST) -> bool:
    return isinstance(statement, (ast.Break, ast.Return))


def _operands(test: ast.expr, operator: type) -> list[ast.expr]:
    is_joined = isinstance(test, ast.BoolOp) and isinstance(test.op, operator)
    return vars(test)["values"] if is_joined else [test]


def _without_guard(test: ast.expr) -> ast.expr:
    """Return the last part of `limit and step >= limit`, or of `limit is not None and ...`."""
    *guards, last = _operands(test, ast.And)
    if not isinstance(last, ast.Compare):
        return test
    limit = last.comparators[0]
    if all(values.is_same(getattr(guard, "left", guard), limit) for guard in guards):
        return last
    return test


def _bounds(
    tests: list[ast.expr], signs: dict[type, int], counters: set[str | None]
) -> list[Bound]:
    bounds = [_bound(test, signs) for test in tests]
    return [bound for bound in bounds if bound and last_name(bound.counter) in counters]


def _bound(test: ast.expr, signs: dict[type, int]) -> Bound | None:
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in signs:
        return Bound(test.left, test.comparators[0], signs[type(test.ops[0])])
    return None


def _receivers(calls: list[ast.expr], method: str) -> Iterator[ast.expr]:
    called = (vars(call)["func"] for call in calls if called_name(call) == method)
    return (each.value for each in called if isinstance(each, ast.Attribute))


def _assigned(statements: list[ast.AST]) -> Iterator[str]:
    for statement in (each for each in statements if isinstance(each, ast.Assign)):
        read = set(map(last_name, ast.walk(statement.value)))
        targets = (part for each in statement.targets for part in getattr(each, "elts", [each]))
        yield from (name for name in map(last_name, targets) if name and name not in read)


def forget() -> None:
    plans_in.cache_clear()
