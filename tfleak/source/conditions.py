"""Works out when a statement of a loop runs, as comparisons of counters and clocks.

The result is a list of alternatives, each a list of comparisons that must all hold. So `[]` means
never, and `[[]]` means always. A test of a setting, such as `args.debug`, is decided at once. A
test of a computed value, such as `loss < best`, cannot be foreseen, and is given as None.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import libcst as cst

from tfleak.source import evaluate, index, loops
from tfleak.source.bindings import UNREADABLE, Bindings, Expression, variable_key
from tfleak.source.evaluate import UNKNOWN, JobObject, ValueTable
from tfleak.source.reachable import (
    CLOCKS,
    CONVERSIONS,
    Context,
    Guard,
    Statement,
    StatementReader,
    targets_of,
)

_SIGNS: dict[type, str] = {
    cst.Equal: "==", cst.NotEqual: "!=", cst.LessThan: "<", cst.LessThanEqual: "<=",
    cst.GreaterThan: ">", cst.GreaterThanEqual: ">=",
}  # fmt: skip
_NEGATED = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_FINITENESS_CHECK = re.compile(r"is_?(nan|inf|finite)")
# A variable that the loop changes may be a counter if it has one of these names.
_STEP_NAME = re.compile(r"(\w*_)?(step|epoch|iter|iteration|episode)s?(_\w+)?")
_INDEX_NAME = re.compile(r"(\w*_)?(i|j|k|n|t|it|idx|index|batch|count)")
_TENSORFLOW_COUNTERS = ("step", "global_step", "iterations", "epoch")
# Each call of one of these methods advances its object's length or value.
_GROWING_METHODS = ("append", "add", "extend", "push", "put", "store", "remember", "assign_add")
# The calls that count, and which of their arguments is the first number.
_START_POSITIONS = {"range": 0, "trange": 0, "count": 0, "enumerate": 1}
_MAX_ALTERNATIVES = 16
_ZERO = Expression.of_integer(0)


@dataclass(frozen=True, eq=False)
class Comparison:
    """The test `counter SIGN limit`, or `counter % period SIGN limit`."""

    sign: str  # or "unknown", for a test of a counter that cannot be taken apart
    counter: Expression = UNREADABLE
    limit: Expression = UNREADABLE
    period: Expression | None = None
    is_certain: bool = True  # otherwise it may turn out not to be a counter
    # These two are known if only the variables of `for` loops change the counter.
    first: float | None = None  # its value in the first iteration
    loop_depth: int | None = None  # of the outermost of those loops, within their function


Alternatives = list[list[Comparison | None]]
_NEVER: Alternatives = []
_ALWAYS: Alternatives = [[]]
_COMPUTED: Alternatives = [[None]]


class _Relation(NamedTuple):
    """A test that has no `and`, `or` or `not`. For `if x:`, there is no operator."""

    left: Expression
    operator: cst.BaseCompOp | None = None
    right: Expression = _ZERO

    def variables(self) -> list[Expression]:
        return [*_variables_in(self.left), *_variables_in(self.right)]

    def clock_readings(self) -> int:
        return _clock_readings(self.left) + _clock_readings(self.right)


class _LoopCounter(NamedTuple):
    depth: int
    first: Expression


class _Effects:
    """What a block's statements do to its variables, each of which is known by its key."""

    def __init__(self, statements: Sequence[Statement], table: ValueTable) -> None:
        self.assigned: set[str] = set()
        self.called: set[str] = set()  # objects that a call may change in any way
        self.counters: set[str] = set()  # they advance in every iteration
        self.possible_counters: set[str] = set()  # they advance in some, or by some amount
        self.times: set[str] = set()  # they are set from a clock
        self.assignments: dict[str, list[Statement]] = {}  # each `name = value`
        for statement in statements:
            self._add_assignments(statement, table)
            self._add_calls(statement)

    def changes(self, variable: Expression) -> bool:
        """Return whether the block may change a variable, attribute or item."""
        key = variable.key
        if variable is UNREADABLE or key in self.assigned or key in self.called:
            return True
        base = variable.base
        if base is None:
            return key in self.counters or key in self.possible_counters
        if isinstance(variable.node, cst.Subscript) and not _has_constant_index(variable):
            return True
        # Nearly every loop in a method calls another method, which says little of `self.debug`.
        return base.key != "self" and self.changes(base)

    def _add_assignments(self, statement: Statement, table: ValueTable) -> None:
        """Note the variables that a statement assigns, and which are counters or times."""
        context = statement.context
        targets = targets_of(statement.node)
        keys = set()
        for target in targets:
            is_helpers_local = (
                context.bindings.is_helper
                and isinstance(target, cst.Name)
                and target.value in context.bindings.assignment_counts
            )
            key = variable_key(target)
            if key and not is_helpers_local:
                keys.add(key)
        if not keys:
            return
        self.assigned |= keys
        if isinstance(statement.node, cst.Assign) and len(targets) == 1:
            [key] = keys
            self.assignments.setdefault(key, []).append(statement)
        if any(map(_clock_readings, statement.expressions)):
            self.times |= keys
        increment = _increment(statement)
        if increment and increment.is_integer(table) and not context.guards:
            self.counters |= keys
        elif increment:
            self.possible_counters |= keys

    def _add_calls(self, statement: Statement) -> None:
        """Note the objects that a statement's calls make longer, or may change."""
        counters = self.possible_counters if statement.context.guards else self.counters
        for expression in statement.expressions:
            for part in expression.walk():
                if part.called_name in _GROWING_METHODS and part.receiver and part.receiver.key:
                    counters.add(part.receiver.key)
        for call in statement.opaque_calls:
            changed = call.receiver or call.callee
            if changed and changed.key and call.called_name != "get":
                self.called.add(changed.key)


class ConditionFinder:
    """Reduces the guards of statements. `statements` are all those that can change a variable."""

    def __init__(self, reader: StatementReader, statements: Sequence[Statement]) -> None:
        self._reader = reader
        self._table = reader.table
        self._effects = _Effects(statements, reader.table)
        self._by_guard: dict[Guard, Alternatives] = {}
        self._flags_being_read: set[str] = set()

    def when_runs(self, statement: Statement) -> Alternatives:
        """Return the alternatives under which all of a statement's guards are passed."""
        context = statement.context
        return _all_of([self.when_passed(guard, context) for guard in context.guards])

    def when_passed(self, guard: Guard, context: Context) -> Alternatives:
        if guard not in self._by_guard:
            self._by_guard[guard] = self._reduce(guard.test, guard.outcome, guard, context)
        return self._by_guard[guard]

    def _reduce(
        self, test: Expression, outcome: bool, guard: Guard, context: Context
    ) -> Alternatives:
        """Return when an expression has this truth value."""
        node = test.node
        if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not):
            return self._reduce(test.part(node.expression), not outcome, guard, context)
        if isinstance(node, cst.BooleanOperation):
            sides = (test.part(node.left), test.part(node.right))
            parts = [self._reduce(side, outcome, guard, context) for side in sides]
            needs_both = isinstance(node.operator, cst.And) == outcome
            return _all_of(parts) if needs_both else _any_of(parts)
        if isinstance(node, cst.Comparison):
            relations = _relations_in(test)
            parts = [self._reduce_relation(part, outcome, guard, context) for part in relations]
            return _all_of(parts) if outcome else _any_of(parts)
        if isinstance(node, cst.Call):
            helper = self._reader.read_helper(context.file, test)
            if helper is not None:
                return self._when_returned(helper, outcome, guard, context)
        return self._reduce_relation(_Relation(test), outcome, guard, context)

    def _reduce_relation(
        self, relation: _Relation, outcome: bool, guard: Guard, context: Context
    ) -> Alternatives:
        """Return when one relation has this truth value.

        It is tried as a check for NaN, as a test of a counter, as a setting, and last as a flag.
        """
        truth = _truth_unless_diverged(relation)
        if truth is None:
            # A helper's own loop variable says nothing of the job's progress.
            if not (guard.is_in_helpers_loop and UNREADABLE in relation.variables()):
                comparisons = self._counter_comparisons(relation, outcome, context)
                if comparisons is not None:
                    return comparisons
            truth = self._truth_of_setting(relation)
        if truth is not None:
            return _ALWAYS if truth == outcome else _NEVER
        return self._when_flag_is_set(relation, guard) if outcome else _COMPUTED

    def _when_flag_is_set(self, relation: _Relation, guard: Guard) -> Alternatives:
        """Return when the loop makes a test such as `is_due` or `stage == "tuning"` true."""
        key = relation.left.key
        is_flag_test = relation.operator is None or isinstance(relation.operator, cst.Equal)
        if not is_flag_test or key is None or key in self._flags_being_read:
            return _COMPUTED
        self._flags_being_read.add(key)
        ways = []
        for statement in self._effects.assignments.get(key, ()):
            value = statement.value
            assert value
            if relation.operator:
                if value.is_same(relation.right):
                    ways.append(self.when_runs(statement))
            elif not isinstance(value.node, cst.Call):  # `done = env.step(step)` is computed
                is_true = self._reduce(value, True, guard, statement.context)
                ways.append(_all_of([self.when_runs(statement), is_true]))
        self._flags_being_read.remove(key)
        return _any_of([*ways, _COMPUTED])  # other code may set it too

    def _when_returned(
        self, helper: list[Statement], outcome: bool, guard: Guard, context: Context
    ) -> Alternatives:
        """Return when a function such as `should_save(step)` returns this truth value."""
        ways = []
        for statement in helper:
            if isinstance(statement.node, cst.Return) and statement.context.helper_depth == 1:
                parts = [self.when_passed(own, context) for own in statement.context.guards]
                parts.append(self._reduce(statement.value or _ZERO, outcome, guard, context))
                ways.append(_all_of(parts))
        return _any_of(ways) if ways else _COMPUTED

    def _counter_comparisons(
        self, relation: _Relation, outcome: bool, context: Context
    ) -> Alternatives | None:
        """Return the comparisons that a test of a counter makes, and None for any other test."""
        left, operator, right = relation
        if operator is None and isinstance(left.node, cst.Call):
            # This is a library's function, such as `manager.should_save(step)`.
            if outcome and any(self._is_certain(given, context) for given in left.arguments):
                return [[Comparison("unknown")]]
            return None
        if isinstance(operator, cst.In | cst.NotIn):
            if isinstance(operator, cst.In) == outcome and self._is_counter(left, context):
                return self._when_member(left, right, context)
            return None
        sign = "!=" if operator is None else _SIGNS.get(type(operator))
        # Two readings of a clock in one iteration measure a duration, which does not rise.
        if sign is None or relation.clock_readings() > 1:
            return None
        if not outcome:
            sign = _NEGATED[sign]
        if _remainder(right) or self._rank(right, context) > self._rank(left, context):
            left, sign, right = right, _MIRRORED[sign], left

        remainder = _remainder(left)
        if remainder is not None:
            dividend, period = remainder
            if self._is_counter(dividend, context):
                return [[self._comparison(sign, dividend, right, period, context)]]
            if self._is_setting(dividend):
                return None
            return [[Comparison(sign, UNREADABLE, right, period)]]  # taken to count iterations
        if self._is_counter(left, context) and self._has_only_counts(relation):
            return [[self._comparison(sign, left, right, None, context)]]
        return None

    def _when_member(
        self, counter: Expression, container: Expression, context: Context
    ) -> Alternatives:
        """Return when `counter in container` is true, for the container's first few members."""
        members = _integers_in(container.value(self._table))
        if members is None:
            return [[Comparison("unknown")]] if self._is_certain(counter, context) else _COMPUTED
        alternatives: Alternatives = []
        for member in sorted(members)[:_MAX_ALTERNATIVES]:
            limit = Expression.of_integer(member)
            alternatives.append([self._comparison("==", counter, limit, None, context)])
        return alternatives

    def _comparison(
        self,
        sign: str,
        counter: Expression,
        limit: Expression,
        period: Expression | None,
        context: Context,
    ) -> Comparison:
        """Return a Comparison, with the counter's first value if only `for` loops change it."""
        comparison = Comparison(sign, counter, limit, period, self._is_certain(counter, context))
        loop_counters = _loop_counters(context)
        used = {}
        for variable in filter(self._effects.changes, _variables_in(counter)):
            node = variable.node
            if variable.bindings.is_helper or not isinstance(node, cst.Name):
                return comparison
            if node.value not in loop_counters:
                return comparison
            used[node.value] = loop_counters[node.value]
        if not used or not self._is_setting(limit):
            return comparison
        at_start = {name: loop.first.value(self._table) for name, loop in used.items()}
        first = counter.number(self._table, assumed=at_start)
        depth = min(loop.depth for loop in used.values())
        return replace(comparison, first=first, loop_depth=depth)

    def _rank(self, side: Expression, context: Context) -> int:
        """Rank a side of a comparison. The side with the higher rank is taken for the counter."""
        if self._is_certain(side, context):
            return 2
        return 1 if self._is_counter(side, context) else 0

    def _is_certain(self, expression: Expression, context: Context) -> bool:
        """Return whether an expression is sure to change as the loop goes on."""
        if _clock_readings(expression):
            return True
        for variable in _variables_in(expression):
            key = variable.key
            if key in self._effects.counters or key in _loop_counters(context):
                return True
            # `optimizer.iterations`, for example, is a property that gives a TensorFlow variable.
            if key in _TENSORFLOW_COUNTERS:
                type_name = _type_name(variable.value(self._table))
                if type_name == "property" or "Variable" in type_name:
                    return True
        return False

    def _is_counter(self, expression: Expression, context: Context) -> bool:
        """Return whether an expression may be a counter."""
        effects = self._effects
        for variable in _variables_in(expression):
            key = variable.key or ""
            if key in effects.possible_counters or key in effects.times:
                return True
            if effects.changes(variable):
                if _STEP_NAME.fullmatch(key):
                    return True
                if _INDEX_NAME.fullmatch(key) and variable.is_integer(self._table):
                    return True
        return self._is_certain(expression, context)

    def _has_only_counts(self, relation: _Relation) -> bool:
        """Return whether all that changes in a test is a count or a time.

        It is not so in `total_loss / step < best`, whose outcome is computed.
        """
        effects = self._effects
        changing = list(filter(effects.changes, relation.variables()))
        if relation.clock_readings() or any(variable.key in effects.times for variable in changing):
            return True
        for variable in changing:
            key = variable.key or ""
            is_count = key in effects.counters or _STEP_NAME.fullmatch(key)
            is_container = key in effects.possible_counters and key in effects.called
            if not (is_count or is_container or variable.is_integer(self._table)):
                return False
        return True

    def _is_setting(self, expression: Expression) -> bool:
        """Return whether an expression has a known value that the loop cannot change."""
        if _clock_readings(expression):
            return False
        if any(map(self._effects.changes, _variables_in(expression))):
            return False
        return expression.value(self._table) is not UNKNOWN

    def _truth_of_setting(self, relation: _Relation) -> bool | None:
        """Return the truth of a test that the loop cannot change, and None for any other."""
        if not (self._is_setting(relation.left) and self._is_setting(relation.right)):
            return None
        left = relation.left.value(self._table)
        if relation.operator is None:
            if _type_name(left):
                return None  # its class may define its truth
            return evaluate.truth(left)
        if _type_name(left) == "property":
            return None
        result = evaluate.compare(left, relation.operator, relation.right.value(self._table))
        return None if result is UNKNOWN else bool(result)


def _all_of(parts: list[Alternatives]) -> Alternatives:
    combined = _ALWAYS
    for part in parts:
        pairs = itertools.islice(itertools.product(combined, part), _MAX_ALTERNATIVES)
        combined = [one + other for one, other in pairs]
    return combined


def _any_of(parts: list[Alternatives]) -> Alternatives:
    return list(itertools.chain.from_iterable(parts))[:_MAX_ALTERNATIVES]


def _relations_in(comparison: Expression) -> list[_Relation]:
    """Split a chain such as `a < b < c` into `a < b` and `b < c`."""
    assert isinstance(comparison.node, cst.Comparison)
    relations = []
    left = comparison.part(comparison.node.left)
    for link in comparison.node.comparisons:
        right = comparison.part(link.comparator)
        relations.append(_Relation(left, link.operator, right))
        left = right
    return relations


def _variables_in(expression: Expression) -> Iterator[Expression]:
    """Yield the variables, attributes and items that an expression's value depends on.

    The result of a call is UNREADABLE, unless the call is a conversion or reads a clock.
    """
    node = expression.node
    if isinstance(node, cst.Call):
        name = expression.called_name
        if name in (*CONVERSIONS, "total_seconds", "get"):
            for operand in filter(None, (expression.receiver, *expression.arguments)):
                yield from _variables_in(operand)
        elif name not in (*CLOCKS, "timedelta", "range"):
            yield UNREADABLE
    elif expression is UNREADABLE or isinstance(node, cst.Name | cst.Attribute | cst.Subscript):
        if evaluate.constant(node) is UNKNOWN:  # `True` and `None` are names too
            yield expression
    else:
        for child in expression.children():
            yield from _variables_in(child)


def _has_constant_index(item: Expression) -> bool:
    assert isinstance(item.node, cst.Subscript)
    key = index.subscript_index(item.node)
    return key is not None and evaluate.constant(item.part(key).node) is not UNKNOWN


def _clock_readings(expression: Expression) -> int:
    return len([part for part in expression.walk() if part.called_name in CLOCKS])


def _type_name(value: Any) -> str:
    """Return the name of an object's class, or "" for a number, string or container."""
    if isinstance(value, JobObject) and value.kind == "object":
        return value.value.name or ""
    return ""


def _integers_in(container: Any) -> Sequence[int] | None:
    """Return at least the smallest integers in a container, or None if they are unknown."""
    if isinstance(container, range):
        return container[:_MAX_ALTERNATIVES]
    if isinstance(container, JobObject):
        return container.smallest_integers()
    if isinstance(container, tuple):
        return [member for member in container if type(member) is int]
    return None


def _remainder(expression: Expression) -> tuple[Expression, Expression] | None:
    """Return the two sides of `a % b`, or None for any other expression."""
    node = expression.node
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Modulo):
        return expression.part(node.left), expression.part(node.right)
    return None


def _increment(statement: Statement) -> Expression | None:
    """Return the `n` of `x += n`, `x -= n` or `x = x + n`, or None for any other statement."""
    node, value = statement.node, statement.value
    if isinstance(node, cst.AugAssign):
        return value if isinstance(node.operator, cst.AddAssign | cst.SubtractAssign) else None
    if isinstance(node, cst.Assign) and isinstance(node.value, cst.BinaryOperation):
        is_sum = isinstance(node.value.operator, cst.Add | cst.Subtract)
        if is_sum and variable_key(node.value.left) == variable_key(node.targets[0].target):
            return statement.context.bindings.bind(node.value.right)
    return None


def _loop_counters(context: Context) -> dict[str, _LoopCounter]:
    """Map the variable of each enclosing `for` loop that counts to its depth and first value."""
    counters = {}
    for depth, loop in enumerate(context.loops):
        if isinstance(loop, cst.For):
            name, first = loops.first_name(loop.target), _first_count(loop.iter)
            if name and first:
                counters[name] = _LoopCounter(depth, first)
    return counters


def _first_count(iterable: cst.CSTNode) -> Expression | None:
    """Return the number that a `range`, `enumerate` or `count` starts at, or None for another."""
    if not isinstance(iterable, cst.Call):
        return None
    name, arguments = index.called_name(iterable), index.positional_arguments(iterable)
    if name == "tqdm" and arguments:
        return _first_count(arguments[0])
    if name not in _START_POSITIONS:
        return None
    if name in ("range", "trange") and len(arguments) == 1:
        return _ZERO  # the only argument is the end
    position = _START_POSITIONS[name]
    start = index.keyword_argument(iterable, "start")
    if position < len(arguments):
        start = arguments[position]
    return Expression(start, Bindings()) if start else _ZERO


def _truth_unless_diverged(relation: _Relation) -> bool | None:
    """Return the truth of a check such as `np.isnan(loss).any()` while the numbers are finite."""
    left, operator, right = relation
    if operator is not None:
        is_nan_check = isinstance(operator, cst.NotEqual) and left.key and left.is_same(right)
        return False if is_nan_check else None
    for part in left.walk():
        check = _FINITENESS_CHECK.fullmatch(part.called_name or "")
        if check:
            return check[1] == "finite"
    return None
