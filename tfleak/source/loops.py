"""Finds a loop's counter, the tests that end it, and the variables that it resets."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from tfleak.recording.events.progress import COUNTING_CALLS
from tfleak.source import evaluate, index
from tfleak.source.index import SourceFile

LoopNode = cst.For | cst.While
_OTHER_SCOPES = (cst.FunctionDef, cst.ClassDef, cst.Lambda)
# For each sign of a comparison: how far beyond its limit the counter is when the loop ends.
_SIGNS_OF_EXIT: dict[type, int] = {cst.GreaterThanEqual: 0, cst.Equal: 0, cst.GreaterThan: 1}
_SIGNS_OF_WHILE: dict[type, int] = {cst.LessThan: 0, cst.NotEqual: 0, cst.LessThanEqual: 1}


@dataclass(frozen=True)
class Bound:
    """The loop ends once the counter equals the limit plus `beyond`."""

    counter: cst.BaseExpression
    limit: cst.BaseExpression
    beyond: int


@dataclass(frozen=True)
class LoopPlan:
    """What a loop's source says about where it will end."""

    iterable: cst.BaseExpression | None  # None for a `while`
    bounds: list[Bound]
    progress_bars: list[cst.BaseExpression]  # whatever the body calls `update` on
    # For the line of each `break` or `return` that only bounds decide, those bounds.
    planned_exits: dict[int, list[Bound]]
    has_other_test: bool  # it is a `while` that also tests something other than a bound
    resets: list[str]  # the variables that each iteration clears or gives a new value


def find_loop(file: SourceFile, first_line: int, last_line: int, is_while: bool) -> LoopNode | None:
    """Return the statement of a loop that the agent found in the bytecode of these lines.

    The agent's first line can be a later line of the header. In Python 3.8 and 3.9, that of a
    `while True:` is in its first statement, and if that is a `while` too the agent sees only one.
    """
    if not is_while:
        for_loops = file.nodes_at(first_line, cst.For)
        return for_loops[-1] if for_loops else None
    while_loops = file.nodes_at(first_line, cst.While)
    if not while_loops:
        return None
    loop = while_loops.pop()
    while while_loops and last_line > file.last_line(loop):
        outer = while_loops.pop()
        if not _is_endless(outer) or index.flatten(outer.body)[0] is not loop:
            break
        loop = outer
    return loop


def counter_of(loop: LoopNode) -> tuple[str | None, bool]:
    """Return a variable that changes in every iteration, and whether it goes up by exactly one."""
    if isinstance(loop, cst.For):
        return first_name(loop.target), counts_by_one(loop.iter)
    statements = index.flatten(loop.body)
    for statement in statements:
        name = first_name(incremented_by_one(statement))
        if name:
            return name, True
    for statement in statements:
        if isinstance(statement, cst.Assign):
            name = first_name(statement.targets[0].target)
            if name:
                return name, False
    return None, False


def first_name(target: cst.CSTNode | None) -> str | None:
    """Return "a" for the assignment targets `a` and `(a, b), c`, and None for `a.b` or `a[0]`."""
    while isinstance(target, cst.Tuple | cst.List) and target.elements:
        target = target.elements[0].value
    return target.value if isinstance(target, cst.Name) else None


def counts_by_one(iterable: cst.BaseExpression) -> bool:
    """Return whether the first variable of a `for` over this expression goes up by one."""
    if not isinstance(iterable, cst.Call) or any(arg.star == "*" for arg in iterable.args):
        return False
    name = index.called_name(iterable)
    arguments = [argument.value for argument in iterable.args if not argument.keyword]
    if name == "tqdm" and arguments:
        return counts_by_one(arguments[0])
    return name in COUNTING_CALLS and len(arguments) <= COUNTING_CALLS[name]


def incremented_by_one(statement: cst.CSTNode) -> cst.BaseExpression | None:
    """Return `x` for the statement `x += 1`, and None for any other."""
    if isinstance(statement, cst.AugAssign) and isinstance(statement.operator, cst.AddAssign):
        return statement.target if evaluate.constant(statement.value) == 1 else None
    return None


def plan_of(file: SourceFile, loop: LoopNode) -> LoopPlan:
    """Read from a loop's source where it will end, and which variables it resets."""
    assigned = _assigned_names(loop)
    counters = _counters(loop) - assigned
    if isinstance(loop, cst.For) and counts_by_one(loop.iter):
        counters.add(first_name(loop.target))
    counters.discard(None)

    bounds: list[Bound] = []
    has_other_test = False
    if isinstance(loop, cst.While):
        tests = _operands(loop.test, cst.And)
        bounds = _bounds(tests, _SIGNS_OF_WHILE, counters)
        has_other_test = len(bounds) < len(tests) and not _is_endless(loop)

    planned_exits = {}
    for test, exit_statement in _conditional_exits(loop):
        tests = [_without_guard(operand) for operand in _operands(test, cst.Or)]
        exit_bounds = _bounds(tests, _SIGNS_OF_EXIT, counters)
        bounds += exit_bounds
        if len(exit_bounds) == len(tests):
            planned_exits[file.first_line(exit_statement)] = exit_bounds

    cleared = {index.last_name(receiver) for receiver in _receivers(loop, "clear")}
    return LoopPlan(
        iterable=loop.iter if isinstance(loop, cst.For) else None,
        bounds=bounds,
        progress_bars=_receivers(loop, "update"),
        planned_exits=planned_exits,
        has_other_test=has_other_test,
        resets=sorted(name for name in assigned | cleared if name),
    )


def _is_endless(loop: cst.While) -> bool:
    return evaluate.truth(evaluate.constant(loop.test)) is True


def _counters(loop: LoopNode) -> set[str | None]:
    """Return the last names of what the loop adds one to unconditionally.

    A count under an `if`, such as that of epochs with no improvement, sets no end.
    """
    blocks: tuple[type, ...] = (cst.With, cst.Try)
    if isinstance(loop, cst.While):
        # It is measured by its counter, even one that an inner loop adds to.
        blocks += (cst.For, cst.While)
    counters = set()
    pending = index.flatten(loop.body)
    while pending:
        statement = pending.pop()
        counters.add(index.last_name(incremented_by_one(statement)))
        if isinstance(statement, blocks):
            pending += index.flatten(statement.body)  # type: ignore[attr-defined]
    return counters


def _conditional_exits(loop: LoopNode) -> Iterator[tuple[cst.BaseExpression, cst.CSTNode]]:
    """Yield the test and the last statement of each `if` in the body that ends by leaving it."""
    for statement in index.flatten(loop.body):
        if isinstance(statement, cst.If):
            last = index.flatten(statement.body)[-1]
            if isinstance(last, cst.Break | cst.Return):
                yield statement.test, last


def _operands(test: cst.BaseExpression, operator: type) -> list[cst.BaseExpression]:
    """Return the operands of a chain of `and`, or of `or`. Any other test is its only operand."""
    if isinstance(test, cst.BooleanOperation) and isinstance(test.operator, operator):
        return _operands(test.left, operator) + _operands(test.right, operator)
    return [test]


def _without_guard(test: cst.BaseExpression) -> cst.BaseExpression:
    """Return the last part of `limit and step >= limit`, or of `limit is not None and ...`."""
    *guards, last = _operands(test, cst.And)
    if not isinstance(last, cst.Comparison):
        return test
    limit = last.comparisons[0].comparator
    for guard in guards:
        guarded = guard.left if isinstance(guard, cst.Comparison) else guard
        if not index.is_same(guarded, limit):
            return test
    return last


def _bounds(
    tests: list[cst.BaseExpression], signs: dict[type, int], counters: set[str | None]
) -> list[Bound]:
    """Return a Bound for each test that compares one of the counters by one of these signs."""
    bounds = []
    for test in tests:
        if not isinstance(test, cst.Comparison) or len(test.comparisons) != 1:
            continue
        [comparison] = test.comparisons
        if type(comparison.operator) in signs and index.last_name(test.left) in counters:
            bounds.append(Bound(test.left, comparison.comparator, signs[type(comparison.operator)]))
    return bounds


def _receivers(loop: LoopNode, method: str) -> list[cst.BaseExpression]:
    """Return `x` for each statement `x.method(...)` in the loop."""
    receivers = []
    for statement in index.find_all(loop, cst.Expr, skip=_OTHER_SCOPES):
        call = statement.value
        if not isinstance(call, cst.Call) or not isinstance(call.func, cst.Attribute):
            continue
        if call.func.attr.value == method:
            receivers.append(call.func.value)
    return receivers


def _assigned_names(loop: LoopNode) -> set[str | None]:
    """Return the last names of what the loop assigns a value that does not use the old one."""
    assigned = set()
    for statement in index.find_all(loop, cst.Assign, skip=_OTHER_SCOPES):
        targets: list[cst.BaseExpression] = []
        for assignment in statement.targets:
            if isinstance(assignment.target, cst.Tuple | cst.List):
                targets += [element.value for element in assignment.target.elements]
            else:
                targets.append(assignment.target)
        assigned |= {index.last_name(target) for target in targets} - _names_read(statement.value)
    return assigned


def _names_read(expression: cst.BaseExpression) -> set[str | None]:
    """Return the variables and attributes in an expression, but not the keywords of its calls."""
    keywords = {argument.keyword for argument in index.find_all(expression, cst.Arg)}
    return {name.value for name in index.find_all(expression, cst.Name) if name not in keywords}
