"""Works out how many items a trim allows, from the job's values at one survey.

The lengths and counters in a trim's condition are taken to grow in proportion to the container. So
the question is by what factor they must all grow before the condition is met.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import libcst as cst

from tfleak.source import containers, evaluate
from tfleak.source.containers import without_subscripts
from tfleak.source.evaluate import UNKNOWN, JobObject, Scope, ValueTable
from tfleak.source.index import SourceFile, called_name, find_all, last_name
from tfleak.source.trims import Trim, TrimGuard, function_named

_DEEPEST_DEFINITION = 6  # how many definitions of names are followed, one inside the other
_LARGEST_FACTOR = 2.0**40
_BISECTIONS = 60
# A job may trim only now and then, so a container can be this many times its limit.
_OVERSHOOT = 1.25
_NAMES_A_VALUE = (cst.Name, cst.Attribute, cst.Subscript, cst.Call)


class UnknownCapacity(Exception):
    """A trim limits the container's length, but the limit cannot be worked out."""


class _Unreadable(Exception):
    """An expression is not a known number."""


def capacity(file: SourceFile, name: str, trim: Trim, values: ValueTable, items: int) -> int | None:
    """Return how many items a trim allows a container that has `items`, or None if it is no limit.

    Raise UnknownCapacity if it is a limit whose size cannot be worked out.
    """
    scope = _ProjectedScope(file, name, trim.function, values)
    try:
        if trim.guard:
            limit = _items_when_met(scope, trim.guard, trim.empties, items)
        else:
            scope.concerns_length = isinstance(trim.size, cst.Call | cst.Attribute | cst.Subscript)
            limit = scope.known_number(trim.size)
    except (_Unreadable, ArithmeticError):
        if scope.concerns_length:
            raise UnknownCapacity from None
        return None
    if limit is None or items > _OVERSHOOT * limit + 1:
        return None
    return max(round(limit), items)


def _items_when_met(
    scope: "_ProjectedScope", guard: TrimGuard, empties: bool, items: int
) -> float | None:
    """Return the container's length when the last of a guard's comparisons comes true."""
    lengths = []
    for rising, threshold in _comparisons(scope, guard.test, guard.outcome, _DEEPEST_DEFINITION):
        if isinstance(rising, cst.BinaryOperation) and isinstance(rising.operator, cst.Modulo):
            # A periodic removal is a limit only if it removes everything.
            period = scope.known_number(rising.right)
            elapsed = scope.known_number(rising.left) % period or period
            if empties:
                lengths.append(items * period / elapsed)
        else:
            factor = _factor_to_reach(scope, rising, threshold)
            if factor is not None:
                lengths.append(items * factor)
    return max(lengths, default=None)


def _factor_to_reach(
    scope: "_ProjectedScope", rising: cst.BaseExpression, threshold: cst.BaseExpression
) -> float | None:
    """Return by what factor the container has grown when `rising` passes `threshold`."""

    def has_passed(factor: float) -> bool:
        scope.factor = factor
        return scope.known_number(rising) > scope.known_number(threshold)

    scope.concerns_length = _calls_len(rising)
    low, high = 1 / _LARGEST_FACTOR, _LARGEST_FACTOR
    if has_passed(low) or not has_passed(high):
        return None
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        if has_passed(middle):
            high = middle
        else:
            low = middle
    if scope.concerns_length:
        return high
    return max(high, 1.0)  # a counter runs on past its limit, while the container stays full


def _comparisons(
    scope: "_ProjectedScope", test: cst.BaseExpression, outcome: bool, depth: int
) -> Iterator[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """Yield (a, b) for each comparison in a test that has this outcome once `a` reaches `b`."""
    if isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not):
        yield from _comparisons(scope, test.expression, not outcome, depth)
    elif isinstance(test, cst.BooleanOperation):
        yield from _comparisons(scope, test.left, outcome, depth)
        yield from _comparisons(scope, test.right, outcome, depth)
    elif isinstance(test, cst.Comparison) and len(test.comparisons) == 1:
        sign, right = test.comparisons[0].operator, test.comparisons[0].comparator
        if isinstance(sign, cst.Equal | cst.NotEqual):
            if isinstance(sign, cst.Equal) == outcome:
                yield test.left, right
        elif isinstance(sign, cst.GreaterThan | cst.GreaterThanEqual):
            yield (test.left, right) if outcome else (right, test.left)
        elif isinstance(sign, cst.LessThan | cst.LessThanEqual):
            yield (right, test.left) if outcome else (test.left, right)
    elif depth > 0:
        definition = scope.definition(test)
        if definition:
            yield from _comparisons(scope, definition, outcome, depth - 1)


class _ProjectedScope(Scope):
    """Evaluates expressions as they will be once all that grows has grown by `factor`.

    A name without a recorded value, such as a property or a variable of a function that is not
    running, is replaced with its definition in the source.
    """

    def __init__(
        self, file: SourceFile, container: str, function: cst.FunctionDef | None, values: ValueTable
    ) -> None:
        super().__init__(values.variable)
        self._file = file
        self._container = container
        self._function = function
        self._depth = 0
        self.factor = 1.0
        self.concerns_length = False  # becomes true when a `len` is evaluated

    def known_number(self, node: cst.CSTNode | None) -> float:
        number = self.number(node)
        if number is None:
            raise _Unreadable
        return number

    def value(self, node: cst.CSTNode | None) -> Any:
        """Return an expression's value, scaled by `factor` if it is a length or a counter."""
        if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Modulo):
            return UNKNOWN  # it does not rise steadily, so it cannot be bisected
        if not isinstance(node, _NAMES_A_VALUE):
            return super().value(node)
        if isinstance(node, cst.Call) and called_name(node) == "len" and node.args:
            return self._length(node.args[0].value)
        definition = self.definition(node)
        if definition and _calls_len(definition):
            return self._expand(definition)  # the recorded value would not follow the length
        found = super().value(node)
        if definition and _is_absent(found):
            return self._expand(definition)
        if type(found) in (int, float) and self._grows(node):
            return found * self.factor
        return found

    def definition(self, node: cst.CSTNode) -> cst.BaseExpression | None:
        """Return what a method or property returns, or the one value that a variable is given."""
        if isinstance(node, cst.Call | cst.Attribute):
            return _only_result(function_named(self._file, called_name(node) or last_name(node)))
        if isinstance(node, cst.Name) and not self._grows(node):
            return _only_value(self._file, self._function, node.value)
        return None

    def _length(self, node: cst.BaseExpression) -> Any:
        self.concerns_length = True
        length = evaluate.length(self.value(node))
        if length is None:
            return self._expand(_only_result(function_named(self._file, "__len__")))
        return length * self.factor if self._grows(node) else length

    def _expand(self, definition: cst.BaseExpression | None) -> Any:
        if definition is None or self._depth >= _DEEPEST_DEFINITION:
            return UNKNOWN
        self._depth += 1
        try:
            return self.value(definition)
        finally:
            self._depth -= 1

    def _grows(self, node: cst.CSTNode) -> bool:
        name = last_name(without_subscripts(node))
        if name is None or name == "self":
            return False
        return name == self._container or _is_counter_or_added_to(self._file, name)


def _is_absent(value: Any) -> bool:
    is_property = isinstance(value, JobObject) and value.value.name == "property"
    return is_property or value is UNKNOWN or value is None


def _calls_len(expression: cst.CSTNode) -> bool:
    return any(called_name(call) == "len" for call in find_all(expression, cst.Call))


@functools.lru_cache(maxsize=1024)
def _is_counter_or_added_to(file: SourceFile, name: str) -> bool:
    for node in containers.walk_all(containers.statements_mentioning(file, name)):
        if isinstance(node, cst.For):
            variable: cst.CSTNode = node.target
            if isinstance(variable, cst.Tuple | cst.List) and variable.elements:
                variable = variable.elements[0].value  # as in `for step, batch in enumerate(...)`
            if containers.refers_to(variable, name):
                return True
        elif containers.adds_to(node, name):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _only_result(function: cst.FunctionDef | None) -> cst.BaseExpression | None:
    returns = find_all(function, cst.Return) if function else []
    return returns[0].value if len(returns) == 1 else None


@functools.lru_cache(maxsize=1024)
def _only_value(
    file: SourceFile, function: cst.FunctionDef | None, name: str
) -> cst.BaseExpression | None:
    """Return the value of a variable that a function, or else the file, assigns exactly once."""
    values = []
    scopes: list[cst.BaseStatement] = []
    if function:
        scopes.append(function)
        for parameter in function.params.params:
            if parameter.name.value == name and parameter.default:
                values.append(parameter.default)
    else:
        scopes += containers.statements_mentioning(file, name)
    for scope in scopes:
        for assignment in find_all(scope, cst.Assign):
            target = assignment.targets[0].target
            if isinstance(target, cst.Name) and target.value == name:
                values.append(assignment.value)
    return values[0] if len(values) == 1 else None
