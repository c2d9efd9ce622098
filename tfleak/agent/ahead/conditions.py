"""Reduces the tests around a statement to comparisons of counters and clocks.

A test becomes a list of alternatives, each a list of comparisons that must all hold. So `[]` is
never true and `[[]]` always is. A test of a setting, such as `args.debug`, is decided at once. None
stands in an alternative for a test of a computed value, such as `loss < best`.
"""

from __future__ import annotations

import ast
import inspect
import operator
import re
from types import FrameType
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Sequence

from tfleak.agent.ahead.statements import (
    CLOCKS,
    CONVERSIONS,
    UNREADABLE,
    Reader,
    Scope,
    Statement,
    Test,
    rewrite,
)
from tfleak.agent.python import source, values
from tfleak.agent.python.values import called_name, last_name

_SIGNS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_NEGATED = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_COMPARE: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt,
    "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_PLAIN_TYPES = (bool, int, float, str)
_NUMERIC_CHECKS = re.compile(r"is_?(nan|inf|finite)")
_STEP_NAMES = re.compile(r"(\w*_)?(step|epoch|iter|iteration|episode)s?(_\w+)?")
_INDEX_NAMES = re.compile(r"(\w*_)?(i|j|k|n|t|it|idx|index|batch|count)")
_GROWS = ("append", "add", "extend", "push", "put", "store", "remember", "assign_add")
_ZERO = ast.Constant(0)
_MOST_ALTERNATIVES = 16


class Comparison(NamedTuple):
    """`counter SIGN limit`, or `counter % period SIGN limit`."""

    sign: str  # or "unknown", for a test of a counter that cannot be taken apart
    counter: ast.expr = UNREADABLE
    limit: ast.expr = UNREADABLE
    period: ast.expr | None = None
    is_certain: bool = True  # otherwise it may turn out not to be a counter
    # These two are known if only the variables of `for` loops change the counter.
    first: float | None = None  # its value in the first round
    loop_depth: int | None = None  # of the outermost of those loops


Alternatives = List[List[Optional[Comparison]]]
_NEVER: Alternatives = []
_ALWAYS: Alternatives = [[]]
_COMPUTED: Alternatives = [[None]]


class Variables:
    """What a block's statements do to its variables. An attribute is known by its last name."""

    def __init__(self, statements: Sequence[Statement], frame: FrameType) -> None:
        self.assigned: set[str | None] = set()
        self.called: set[str | None] = set()  # objects that a call may change in any way
        self.counters: set[str | None] = set()  # they advance in every round
        self.possible_counters: set[str | None] = set()
        self.assignments: dict[str | None, list[Statement]] = {}  # each `name = value`
        self.times: set[str | None] = set()  # they are set from a clock
        for statement in statements:
            self._add(statement, frame)
        for names in (self.assigned, self.called, self.counters, self.possible_counters):
            names.discard(None)

    def _add(self, statement: Statement, frame: FrameType) -> None:
        node, scope = statement.node, statement.scope
        targets = [*getattr(node, "targets", ()), getattr(node, "target", None)]
        names = {key_of(part) for t in targets if t for part in getattr(t, "elts", [t])}
        if scope.helper is not None:
            names -= set(scope.assignments)  # its locals are not the block's
        self.assigned |= names
        if isinstance(node, ast.Assign) and names == {key_of(node.targets[0])}:
            self.assignments.setdefault(key_of(node.targets[0]), []).append(statement)
        if any(_has_clock(expression) for expression in statement.expressions):
            self.times |= names - {None}

        counters = self.possible_counters if scope.tests else self.counters
        increment = _increment(node)
        if increment is not None:
            is_whole = type(values.number(rewrite(increment, scope), frame)) is int
            (counters if is_whole else self.possible_counters).update(names)
        for expression in statement.expressions:
            for call in ast.walk(expression):
                if isinstance(call, ast.Call) and called_name(call) in _GROWS:
                    counters.add(key_of(getattr(call.func, "value", call)))
        for call in statement.opaque_calls:
            if called_name(call) != "get":
                is_method = type(call.func) is ast.Attribute
                self.called.add(key_of(vars(call.func)["value"] if is_method else call.func))

    def changes(self, leaf: ast.expr) -> bool:
        key = key_of(leaf)
        if leaf is UNREADABLE or key in self.assigned or key in self.called:
            return True
        if type(leaf) in (ast.Attribute, ast.Subscript):
            owner = vars(leaf)["value"]
            if isinstance(leaf, ast.Subscript) and values.constant(values.index_of(leaf)) is None:
                return True
            # Nearly every loop in a method calls another, which says little of `self.debug`.
            return key_of(owner) != "self" and self.changes(owner)
        return key in self.counters or key in self.possible_counters


class Reducer:
    def __init__(self, reader: Reader, variables: Variables) -> None:
        self._reader, self._frame, self._variables = reader, reader.frame, variables
        self._reduced: dict[int, tuple[Test, Alternatives]] = {}
        self._flags_being_read: set[str] = set()

    def of_test(self, test: Test, scope: Scope) -> Alternatives:
        if id(test) not in self._reduced:
            found = self._reduce(test.expression, test.outcome, test, scope)
            self._reduced[id(test)] = (test, found)
        return self._reduced[id(test)][1]

    def of_statement(self, statement: Statement) -> Alternatives:
        """Return when a statement runs."""
        return _all([self.of_test(test, statement.scope) for test in statement.scope.tests])

    def _reduce(self, node: ast.expr, outcome: bool, test: Test, scope: Scope) -> Alternatives:
        """Return when the expression has this truth value."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self._reduce(node.operand, not outcome, test, scope)
        if isinstance(node, ast.Compare) and len(node.ops) > 1:
            sides = zip([node.left, *node.comparators], node.ops, node.comparators)
            node = ast.BoolOp(ast.And(), [ast.Compare(a, [sign], [b]) for a, sign, b in sides])
        if isinstance(node, ast.BoolOp):
            parts = [self._reduce(part, outcome, test, scope) for part in node.values]
            return _all(parts) if isinstance(node.op, ast.And) == outcome else _any(parts)
        if isinstance(node, ast.Call):
            helper = self._reader.read_helper(node)
            if helper is not None:
                return self._of_helper(helper, outcome, test, scope)
        truth = _truth_with_finite_numbers(node)
        if truth is None:
            if not (test.is_in_helpers_loop and UNREADABLE in _leaves(node)):
                comparisons = self._comparisons(node, outcome, scope)
                if comparisons is not None:
                    return comparisons
            truth = self._truth_of_setting(node)
        if truth is None:
            return self._of_flag(node, test) if outcome else _COMPUTED
        return _ALWAYS if truth == outcome else _NEVER

    def _of_flag(self, node: ast.expr, test: Test) -> Alternatives:
        """Return when the loop makes a test such as `is_due` or `stage == "tuning"` true."""
        wanted = None
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
            wanted, node = node.comparators[0], node.left
        key = key_of(node)
        if key is None or key in self._flags_being_read:
            return _COMPUTED
        self._flags_being_read.add(key)
        ways = []
        for statement in self._variables.assignments.get(key, ()):
            value = statement.expressions[-1]
            if wanted is not None:
                if values.is_same(value, wanted):
                    ways.append(self.of_statement(statement))
            elif not isinstance(value, ast.Call):  # such as `done = env.step(step)`
                is_true = self._reduce(value, True, test, statement.scope)
                ways.append(_all([self.of_statement(statement), is_true]))
        self._flags_being_read.remove(key)
        return _any([*ways, _COMPUTED])  # other code may set it too

    def _of_helper(
        self, helper: list[Statement], outcome: bool, test: Test, scope: Scope
    ) -> Alternatives:
        """Return when a function such as `should_save(step)` gives this truth value."""
        ways = []
        for statement in helper:
            if isinstance(statement.node, ast.Return) and statement.scope.helper_depth == 1:
                result = statement.expressions[0] if statement.expressions else _ZERO
                parts = [self.of_test(each, scope) for each in statement.scope.tests]
                ways.append(_all([*parts, self._reduce(result, outcome, test, scope)]))
        return _any(ways) if ways else _COMPUTED

    def _comparisons(self, node: ast.expr, outcome: bool, scope: Scope) -> Alternatives | None:
        """Return the comparisons that a test of a counter makes, and None for another test."""
        if isinstance(node, ast.Call):  # such as a library's `manager.should_save(step)`
            takes_counter = any(self._is_certain(argument, scope) for argument in node.args)
            return [[Comparison("unknown")]] if takes_counter and outcome else None
        if not isinstance(node, ast.Compare):
            node = ast.Compare(node, [ast.NotEq()], [_ZERO])
        left, kind, right = node.left, type(node.ops[0]), node.comparators[0]
        if kind in (ast.In, ast.NotIn):
            if (kind is ast.In) != outcome or not self._is_counter(left, scope):
                return None
            return self._one_of(left, right, scope)
        # Two readings of a clock in one round measure a duration, which does not rise.
        if kind not in _SIGNS or _clock_readings(node) > 1:
            return None
        sign = _SIGNS[kind] if outcome else _NEGATED[_SIGNS[kind]]
        if _remainder(right) or (self._rank(right, scope) > self._rank(left, scope)):
            left, sign, right = right, _MIRRORED[sign], left

        remainder = _remainder(left)
        if remainder is not None:
            dividend, period = remainder
            if self._is_counter(dividend, scope):
                return [[self._comparison(sign, dividend, right, period, scope)]]
            if self._is_setting(dividend):
                return None
            return [[Comparison(sign, UNREADABLE, right, period)]]  # taken to count the rounds
        if self._is_counter(left, scope) and self._has_only_counts(node):
            return [[self._comparison(sign, left, right, None, scope)]]
        return None

    def _one_of(self, counter: ast.expr, listed: ast.expr, scope: Scope) -> Alternatives:
        if isinstance(listed, ast.Set):
            listed = ast.Tuple(listed.elts, ast.Load())
        members = values.value(listed, self._frame)
        if type(members) is range:
            members = list(members[:_MOST_ALTERNATIVES])
        if type(members) not in (list, tuple, set, frozenset, dict):
            return [[Comparison("unknown")]] if self._is_certain(counter, scope) else _COMPUTED
        earliest = sorted(member for member in members if type(member) is int)[:_MOST_ALTERNATIVES]
        return [[self._comparison("==", counter, ast.Constant(n), None, scope)] for n in earliest]

    def _comparison(
        self, sign: str, counter: ast.expr, limit: ast.expr, period: ast.expr | None, scope: Scope
    ) -> Comparison:
        found = Comparison(sign, counter, limit, period, self._is_certain(counter, scope))
        starts = _loop_starts(scope)
        leaves = [leaf for leaf in _leaves(counter) if self._variables.changes(leaf)]
        names = [leaf.id for leaf in leaves if isinstance(leaf, ast.Name) and leaf.id in starts]
        if not names or len(names) < len(leaves) or not self._is_setting(limit):
            return found
        at_start = Scope("", {}, {name: starts[name][1] for name in names})
        first = values.number(rewrite(counter, at_start), self._frame)
        return found._replace(first=first, loop_depth=min(starts[name][0] for name in names))

    def _rank(self, node: ast.expr, scope: Scope) -> int:
        """Of the two sides of a comparison, the one with the higher rank is the counter."""
        return self._is_certain(node, scope) + self._is_counter(node, scope)

    def _is_certain(self, node: ast.expr, scope: Scope) -> bool:
        """Return whether an expression is sure to change as the loop goes on."""
        if _has_clock(node):
            return True
        for leaf in _leaves(node):
            key = key_of(leaf)
            if key in self._variables.counters or key in _loop_starts(scope):
                return True
            # Such as `optimizer.iterations`, which is a TensorFlow variable.
            value = values.value(leaf, self._frame)
            is_variable = type(value) is property or "Variable" in type(value).__name__
            if is_variable and key in ("step", "global_step", "iterations", "epoch"):
                return True
        return False

    def _is_counter(self, node: ast.expr, scope: Scope) -> bool:
        """Return whether an expression may be a counter. Only those have their values recorded."""
        for leaf in _leaves(node):
            key = key_of(leaf) or ""
            if key in self._variables.possible_counters or key in self._variables.times:
                return True
            if _STEP_NAMES.fullmatch(key) and self._variables.changes(leaf):
                return True
            is_whole = type(values.number(leaf, self._frame)) is int
            if _INDEX_NAMES.fullmatch(key) and self._variables.changes(leaf) and is_whole:
                return True
        return self._is_certain(node, scope)

    def _has_only_counts(self, node: ast.expr) -> bool:
        """Return False for a test such as `total_loss / step < best`, whose outcome is computed."""
        leaves = [leaf for leaf in _leaves(node) if self._variables.changes(leaf)]
        if _has_clock(node) or any(key_of(leaf) in self._variables.times for leaf in leaves):
            return True
        for leaf in leaves:
            key = key_of(leaf) or ""
            is_count = key in self._variables.counters or _STEP_NAMES.fullmatch(key)
            is_container = (
                key in self._variables.possible_counters and key in self._variables.called
            )
            if not (is_count or is_container or type(values.number(leaf, self._frame)) is int):
                return False
        return True

    def _is_setting(self, node: ast.expr) -> bool:
        if _has_clock(node) or any(self._variables.changes(leaf) for leaf in _leaves(node)):
            return False
        return values.value(node, self._frame) is not None or _is_none(node, self._frame)

    def _truth_of_setting(self, node: ast.expr) -> bool | None:
        """Return the truth of a test that the loop cannot change, and None for any other."""
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else [node]
        if not all(self._is_setting(side) for side in sides):
            return None
        left, right = values.value(sides[0], self._frame), values.value(sides[-1], self._frame)
        if not isinstance(node, ast.Compare):
            is_plain = left is None or type(left) in (*_PLAIN_TYPES, list, tuple, dict)
            return bool(left) if is_plain else None
        kind = type(node.ops[0])
        if kind in (ast.Is, ast.IsNot) and type(left) is not property:
            return (left is right) == (kind is ast.Is)
        types = {type(left), type(right)}
        if kind in _SIGNS and (types == {str} or types <= {bool, int, float}):
            return _COMPARE[_SIGNS[kind]](left, right)
        return None


def key_of(node: ast.AST) -> str | None:
    """Return `step` for each of `step`, `self.step` and `state["step"]`."""
    if isinstance(node, ast.Subscript):
        key = values.constant(values.index_of(node))
        return key if type(key) is str else None
    return last_name(node)


def _all(parts: list[Alternatives]) -> Alternatives:
    found = _ALWAYS
    for part in parts:
        found = [[*one, *other] for one in found for other in part][:_MOST_ALTERNATIVES]
    return found


def _any(parts: list[Alternatives]) -> Alternatives:
    return [alternative for part in parts for alternative in part][:_MOST_ALTERNATIVES]


def _leaves(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the variables in an expression. What some other call returns is unreadable."""
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
        yield node
    elif isinstance(node, ast.Call):
        name = called_name(node)
        if name in (*CONVERSIONS, "total_seconds", "get"):
            receiver = [node.func.value] if type(node.func) is ast.Attribute else []
            for part in (*receiver, *node.args):
                yield from _leaves(part)
        elif name not in (*CLOCKS, "timedelta", "range"):
            yield UNREADABLE
    else:
        for child in ast.iter_child_nodes(node):
            yield from _leaves(child)


def _has_clock(node: ast.AST) -> bool:
    return _clock_readings(node) > 0


def _clock_readings(node: ast.AST) -> int:
    return sum(called_name(part) in CLOCKS for part in ast.walk(node))


def _remainder(node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """Return the two sides of `a % b`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
        return node.left, node.right
    return None


def _increment(node: ast.AST) -> ast.expr | None:
    """Return the `n` of `x += n`, `x -= n` or `x = x + n`."""
    if isinstance(node, ast.AugAssign) and isinstance(node.op, (ast.Add, ast.Sub)):
        return node.value
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp):
        is_sum = isinstance(node.value.op, (ast.Add, ast.Sub))
        if is_sum and key_of(node.value.left) == key_of(node.targets[0]):
            return node.value.right
    return None


def _loop_starts(scope: Scope) -> dict[str | None, tuple[int, ast.expr]]:
    """Map the counter of each enclosing `for` to the loop's depth and the counter's first value."""
    starts: dict[str | None, tuple[int, ast.expr]] = {}
    for depth, loop in enumerate(scope.own_loops):
        iterable = getattr(loop, "iter", None)
        while isinstance(iterable, ast.Call) and called_name(iterable) == "tqdm" and iterable.args:
            iterable = iterable.args[0]
        if not isinstance(iterable, ast.Call):
            continue
        name, given = called_name(iterable), iterable.args
        keyword = [each.value for each in iterable.keywords if each.arg == "start"]
        if name in ("range", "trange"):
            first = given[:1] if len(given) > 1 else []
        elif name in ("enumerate", "count"):
            first = keyword or (given[1:] if name == "enumerate" else given[:1])
        else:
            continue
        starts[source.first_name(loop.target) or ""] = (depth, first[0] if first else _ZERO)
    return starts


def _truth_with_finite_numbers(node: ast.expr) -> bool | None:
    """Return the truth of a check such as `np.isnan(loss).any()` in a job that has not diverged."""
    if isinstance(node, ast.Compare):
        is_nan_check = isinstance(node.ops[0], ast.NotEq) and key_of(node.left) is not None
        if is_nan_check and values.is_same(node.left, node.comparators[0]):
            return False
        return None
    for part in ast.walk(node):
        check = _NUMERIC_CHECKS.fullmatch(called_name(part) or "")
        if check:
            return check[1] == "finite"
    return None


def _is_none(node: ast.expr, frame: FrameType) -> bool:
    """Return whether an expression that gave no value really is None, and not just unreadable."""
    if isinstance(node, (ast.Name, values.Nonlocal)):
        return node is not UNREADABLE
    if isinstance(node, ast.Attribute):
        owner = values.value(node.value, frame)
        return owner is not None and inspect.getattr_static(owner, node.attr, False) is None
    if isinstance(node, ast.Call) and called_name(node) == "get":
        return type(values.value(getattr(node.func, "value", None), frame)) is dict
    if isinstance(node, ast.Subscript):
        return type(values.value(node.value, frame)) is dict
    return type(node).__name__ in ("Constant", "NameConstant")
