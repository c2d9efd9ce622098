"""Finds the statements that keep a container from growing without limit, which we call trims.

A trim either states a size, as `x = x[-n:]` does, or takes effect once a condition is met, as
`if len(x) > n: x.pop(0)` does. `capacity.py` works out how many items it allows.
"""

import enum
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import libcst as cst

from tfleak.source import containers, index
from tfleak.source.containers import calls_method, mentions, refers_to, walk_all
from tfleak.source.index import SourceFile, called_name, find_all, last_name

_METHODS_REMOVING_ONE = ("pop", "popleft", "popitem", "remove", "discard")
_HEAPQ_REMOVING_ONE = ("heappop", "heappushpop", "heapreplace")
_LEAVES_BLOCK = (cst.Return, cst.Continue, cst.Break, cst.Raise)
_DEEPEST_CALL = 2  # a removal is followed through this many calls of helpers


@dataclass(frozen=True)
class TrimGuard:
    """A condition on which a statement runs."""

    test: cst.BaseExpression
    outcome: bool  # the value of the test for which the statement runs
    is_loop: bool = False  # it is the test of a `while`


@dataclass(frozen=True)
class Trim:
    """A limit on a container. It has either a `guard` or a `size`."""

    line: int
    function: cst.FunctionDef | None
    guard: TrimGuard | None = None  # the container stops growing once this is met
    size: cst.BaseExpression | None = None  # the container never has more items than this
    empties: bool = False


class _Removed(enum.IntEnum):
    """How many items a statement takes out of a container."""

    NONE = 0
    ONE = 1
    MANY = 2
    ALL = 3


@dataclass(frozen=True)
class _Context:
    """The function, conditions and loops around a statement, outermost first."""

    function: cst.FunctionDef | None = None
    guards: tuple[TrimGuard, ...] = ()
    loops: tuple[cst.For | cst.While, ...] = ()

    def with_guard(self, guard: TrimGuard) -> "_Context":
        return replace(self, guards=(*self.guards, guard))

    def with_loop(self, loop: cst.For | cst.While) -> "_Context":
        return replace(self, loops=(*self.loops, loop))


_Statement = tuple[cst.CSTNode, _Context]


@functools.lru_cache(maxsize=256)
def find_trims(file: SourceFile, name: str) -> list[Trim]:
    """Return the trims of the container with this name."""
    statements = list(_simple_statements(_relevant_statements(file, name), _Context()))
    additions = []
    for statement, context in statements:
        if any(containers.adds_to(node, name) for node in index.walk(statement)):
            additions.append((statement, context))

    trims = []
    for statement, context in statements:
        for alias in _aliases(name, context):
            for size in _stated_sizes(statement, context, alias):
                trims.append(Trim(file.first_line(statement), context.function, size=size))
        if context.guards:
            trims += _guarded_removals(file, statement, context, name, additions)
    for _, context in additions:
        for guard in _guards_that_stop_additions(context, additions, name):
            stops = TrimGuard(guard.test, not guard.outcome)
            trims.append(Trim(file.first_line(guard.test), context.function, stops))
    return trims


@functools.lru_cache(maxsize=1024)
def function_named(file: SourceFile, name: str | None) -> cst.FunctionDef | None:
    """Return the file's last function or method of this name."""
    found = None
    if name:
        for node in walk_all(file.statements_matching(rf"\bdef\s+{re.escape(name)}\b")):
            if isinstance(node, cst.FunctionDef) and node.name.value == name:
                found = node
    return found


def _relevant_statements(file: SourceFile, name: str) -> list[cst.BaseStatement]:
    """Return the top-level statements that mention the container, or a helper that trims it."""
    names = {name}
    for _ in range(_DEEPEST_CALL):
        statements = containers.statements_mentioning(file, *names)
        for statement, context in _simple_statements(statements, _Context()):
            if context.function and _removed(file, statement, context, name):
                names.add(context.function.name.value)
    return containers.statements_mentioning(file, *names)


def _simple_statements(block: Iterable[cst.CSTNode], context: _Context) -> Iterator[_Statement]:
    """Yield each simple statement in a block, however deeply nested, with its context."""
    for statement in block:
        if isinstance(statement, cst.BaseSmallStatement):
            yield statement, context
            continue
        for inner_block, inner_context in _inner_blocks(statement, context):
            yield from _simple_statements(inner_block, inner_context)
        if isinstance(statement, cst.If):
            last_in_branch = index.flatten(statement.body)[-1]
            if isinstance(last_in_branch, _LEAVES_BLOCK):  # the rest is like an `else`
                context = context.with_guard(TrimGuard(statement.test, False))


def _inner_blocks(
    statement: cst.CSTNode, context: _Context
) -> Iterator[tuple[Sequence[cst.CSTNode], _Context]]:
    """Yield the blocks of a compound statement with their contexts, without `except` clauses."""
    if isinstance(statement, cst.SimpleStatementLine):
        yield statement.body, context
        return
    if isinstance(statement, cst.Match):
        for case in statement.cases:
            yield case.body.body, context
        return
    inside = otherwise = context
    if isinstance(statement, cst.FunctionDef):
        inside = _Context(statement)
    if isinstance(statement, cst.For | cst.While):
        inside = context.with_loop(statement)
    if isinstance(statement, cst.If | cst.While):
        inside = inside.with_guard(
            TrimGuard(statement.test, True, isinstance(statement, cst.While))
        )
        otherwise = context.with_guard(TrimGuard(statement.test, False))
    for child in index.children(statement):
        if isinstance(child, cst.BaseSuite):
            yield child.body, inside
        elif isinstance(child, cst.Else | cst.Finally | cst.If):  # an `If` here is an `elif`
            yield [child], otherwise


def _aliases(name: str, context: _Context) -> list[str]:
    """Return the container's names, which include `x` in `for x in (states, rewards): del x[0]`."""
    names = [name]
    for loop in context.loops:
        if isinstance(loop, cst.For) and isinstance(loop.target, cst.Name):
            is_listed = isinstance(loop.iter, cst.Tuple | cst.List)
            if (is_listed or called_name(loop.iter) == "values") and mentions(loop.iter, name):
                names.append(loop.target.value)
    return names


def _guarded_removals(
    file: SourceFile,
    statement: cst.CSTNode,
    context: _Context,
    name: str,
    additions: list[_Statement],
) -> Iterator[Trim]:
    """Yield a trim for each guard of a statement that removes items as fast as they are added."""
    removed = _removed(file, statement, context, name)
    if not removed:
        return
    keeps_up = removed > _Removed.ONE or _adds_one_at_a_time(context, additions)
    for guard in context.guards:
        if keeps_up or guard.is_loop:
            line = file.first_line(guard.test)
            yield Trim(line, context.function, guard, empties=removed is _Removed.ALL)


def _removed(
    file: SourceFile,
    statement: cst.CSTNode,
    context: _Context,
    name: str,
    depth: int = _DEEPEST_CALL,
) -> _Removed:
    """Return how much a statement removes, by itself or through the helpers that it calls."""
    removed = _Removed.NONE
    for alias in _aliases(name, context):
        removed = max(removed, _removed_directly(statement, alias))
        if depth > 0:
            for call in find_all(statement, cst.Call):
                removed = max(removed, _removed_by_call(file, call, alias, depth - 1))
    if removed is _Removed.ONE and _is_in_guarded_range_loop(file, context):
        return _Removed.MANY
    return removed


@functools.lru_cache(maxsize=4096)
def _removed_by_call(file: SourceFile, call: cst.Call, name: str, depth: int) -> _Removed:
    """Return how much a call of one of the file's own functions removes from the container."""
    helper = function_named(file, called_name(call))
    if helper is None:
        return _Removed.NONE
    parameters = [found for found in containers.parameter_names(helper) if found != "self"]
    for parameter, argument in zip(parameters, index.positional_arguments(call), strict=False):
        if refers_to(argument, name):
            name = parameter
            break
    removed = _Removed.NONE
    for statement, context in _simple_statements([helper], _Context()):
        removed = max(removed, _removed(file, statement, context, name, depth))
    return removed


def _is_in_guarded_range_loop(file: SourceFile, context: _Context) -> bool:
    """Return whether the context is like that in `if full: for _ in range(excess): x.pop(0)`."""
    if not context.guards:
        return False
    guard_line = file.first_line(context.guards[-1].test)
    for loop in context.loops:
        is_range_loop = isinstance(loop, cst.For) and called_name(loop.iter) == "range"
        if is_range_loop and file.first_line(loop) > guard_line:
            return True
    return False


def _removed_directly(statement: cst.CSTNode, name: str) -> _Removed:
    """Return how much a statement removes by `del`, by assignment, or by a call such as `pop`."""
    for target in _targets(statement, name):
        span = _slice_of(target)
        is_one_item = isinstance(target, cst.Subscript) and span is None
        if isinstance(statement, cst.Del):
            if is_one_item:
                return _Removed.ONE
            return _Removed.MANY if span and (span.lower or span.upper) else _Removed.ALL
        if isinstance(statement, cst.Assign) and not is_one_item:
            if isinstance(statement.value, cst.BinaryOperation):  # as in `x = x + [new]`
                return _Removed.NONE
            return _Removed.MANY if mentions(statement.value, name) else _Removed.ALL
    for call in find_all(statement, cst.Call):
        if calls_method(call, name, _METHODS_REMOVING_ONE):
            return _Removed.ONE
        is_heapq = called_name(call) in _HEAPQ_REMOVING_ONE
        if is_heapq and call.args and refers_to(call.args[0].value, name):
            return _Removed.ONE
        if calls_method(call, name, ("clear",)):
            return _Removed.ALL
    return _Removed.NONE


def _targets(statement: cst.CSTNode, name: str) -> list[cst.BaseExpression]:
    """Return the targets of an assignment or a `del` that are the container or part of it."""
    written: list[cst.BaseExpression] = []
    if isinstance(statement, cst.Del):
        written.append(statement.target)
    elif isinstance(statement, cst.Assign):
        written += [target.target for target in statement.targets]
    targets = []
    for target in written:
        if isinstance(target, cst.Tuple | cst.List):
            targets += [element.value for element in target.elements]
        else:
            targets.append(target)
    return [target for target in targets if refers_to(target, name)]


def _slice_of(node: cst.CSTNode) -> cst.Slice | None:
    """Return `a:b` for `x[a:b]`, and None for any other kind of expression."""
    if isinstance(node, cst.Subscript) and len(node.slice) == 1:
        found = node.slice[0].slice
        if isinstance(found, cst.Slice):
            return found
    return None


def _adds_one_at_a_time(removal: _Context, additions: list[_Statement]) -> bool:
    """Return whether the function of a removal adds no more than one item for each removal."""
    for statement, context in additions:
        if context.function is not removal.function:
            continue
        is_in_inner_loop = not set(context.loops) <= set(removal.loops)
        extends = any(called_name(call) == "extend" for call in find_all(statement, cst.Call))
        if is_in_inner_loop or extends or isinstance(statement, cst.AugAssign):
            return False
    return True


def _guards_that_stop_additions(
    addition: _Context, additions: list[_Statement], name: str
) -> list[TrimGuard]:
    """Return the guards of one addition without which the container cannot grow."""
    guards = [guard for guard in addition.guards if not guard.is_loop]
    shared = [g for g in guards if all(g in context.guards for _, context in additions)]
    if shared:
        return shared
    # The others may only overwrite: `if len(x) < limit: x.append(new)`, `else: x[at] = new`.
    found = []
    for guard in guards:
        unguarded = [statement for statement, context in additions if guard not in context.guards]
        if not any(calls_method(node, name, ("append", "add")) for node in walk_all(unguarded)):
            found.append(guard)
    return found


def _stated_sizes(
    statement: cst.CSTNode, context: _Context, name: str
) -> Iterator[cst.BaseExpression]:
    """Yield the `n` of `x = x[-n:]`, `del x[:-n]`, `x[i % n] = new`, `x.pop(i - n)` and so on."""
    for call in find_all(statement, cst.Call):
        if calls_method(call, name, ("pop",)) and call.args:
            yield from _distance_behind(call.args[0].value, is_key=True)
    for target in _targets(statement, name):
        span = _slice_of(target)
        key = index.subscript_index(target) if isinstance(target, cst.Subscript) else None
        if not isinstance(statement, cst.Assign):  # then it is a `del`
            if span and span.lower is None:
                yield from _distance_behind(span.upper, is_key=False)
            else:
                yield from _distance_behind(key, is_key=True)
        elif key is not None:
            yield from _moduli(key, context)
        else:
            yield from _size_of_own_slice(statement.value, name)


def _size_of_own_slice(value: cst.BaseExpression, name: str) -> Iterator[cst.BaseExpression]:
    """Yield the `n` of `x[-n:]` or `sorted(x)[:n]`."""
    span = _slice_of(value)
    if span and isinstance(value, cst.Subscript) and mentions(value.value, name):
        if span.lower:
            yield from _distance_behind(span.lower, is_key=False)
        elif span.upper:
            yield span.upper


def _distance_behind(position: cst.CSTNode | None, is_key: bool) -> Iterator[cst.BaseExpression]:
    """Yield the `n` of `-n`, `i - n` or `max(0, i - n)`.

    For the key of a single item, `-n` and `len(x) - n` do not count, since they leave the items
    before it in place.
    """
    candidates = [position]
    if isinstance(position, cst.Call) and called_name(position) == "max":
        candidates = [*index.positional_arguments(position)]
    for node in candidates:
        if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
            if not is_key:
                yield node.expression
        elif isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Subtract):
            counts_from_end = called_name(node.left) == "len"
            if not (is_key and counts_from_end):
                yield node.right


def _moduli(key: cst.BaseExpression, context: _Context) -> Iterator[cst.BaseExpression]:
    """Yield the `n` of a key that is `i % n`, or that is a variable which is given that value."""
    values = [key]
    scope = context.function or next(iter(context.loops), None)
    if scope and last_name(key):
        for assignment in find_all(scope, cst.Assign):
            if last_name(assignment.targets[0].target) == last_name(key):
                values.append(assignment.value)
    for value in values:
        if isinstance(value, cst.BinaryOperation) and isinstance(value.operator, cst.Modulo):
            yield value.right
