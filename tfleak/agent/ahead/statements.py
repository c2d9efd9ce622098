"""Lists the statements that a block of code can run, including those of the helpers that it calls.

Every expression is rewritten so that it can be evaluated in one frame, that of the block. In a
helper, a parameter becomes the caller's argument. None of the job's code runs.
"""

from __future__ import annotations

import ast
import builtins
import collections
import re
from types import FrameType, FunctionType, MethodType
from typing import Any, Iterator, NamedTuple, Sequence

from tfleak.agent.python import frames, source, values
from tfleak.agent.python.values import called_name, last_name

# It stands for a helper's local variable, which cannot be read from outside.
UNREADABLE = ast.Name("<unreadable>", ast.Load())
CLOCKS = ("time", "monotonic", "perf_counter", "default_timer", "now", "utcnow")
CONVERSIONS = ("int", "float", "bool", "len", "abs", "round", "min", "max", "numpy", "item")
_ENDS_OF_DATA = ("StopIteration", "OutOfRangeError")
_EARLY_END = re.compile("Stop|Prune|Converge|Done|Finish|SystemExit")
_MOST_HELPERS, _DEEPEST_HELPER, _MOST_HOOKS = 100, 4, 8


class Lines(NamedTuple):
    file: str
    first: int
    last: int


class Test(NamedTuple):
    """The test of an `if`, and the outcome that leads to the lines in `guarded`."""

    expression: ast.expr
    outcome: bool
    guarded: Lines
    is_in_helpers_loop: bool


class Scope(NamedTuple):
    """What is known at one point of the code."""

    file: str
    assignments: dict[str, int]  # how many statements of this function assign each name
    aliases: dict[str, ast.expr]  # what a name stands for in the block's frame
    helper: ast.expr | None = None  # gives the helper's function; None in the block itself
    helper_depth: int = 0
    tests: tuple[Test, ...] = ()
    own_loops: tuple[Any, ...] = ()  # the enclosing loops of the block's own function
    helper_loops: int = 0  # how many more enclose it in helpers
    site: Lines | None = None  # the outermost statement within the innermost `if`


class Statement(NamedTuple):
    """A simple statement, or the header of a compound one."""

    node: Any  # as it is written
    expressions: list[ast.expr]  # what it evaluates, rewritten
    opaque_calls: list[ast.Call]  # those whose code was not followed
    scope: Scope


class Reader:
    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self._definitions: dict[str, dict[tuple[str, int], Any]] = {}
        self._helpers_read = 0

    def read(self, block: Sequence[ast.stmt], file: str) -> list[Statement]:
        return list(self._block(block, Scope(file, _assignments(block), {})))

    def read_helper(self, call: ast.Call) -> list[Statement] | None:
        """Return the statements of the user's function that is called, or None if it is not one."""
        entered = self._enter(call, Scope("<test>", {}, {}))
        if entered is None:
            return None
        return list(self._block(*entered))

    def _block(self, block: Sequence[Any], scope: Scope) -> Iterator[Statement]:
        for node in map(_as_if, block):
            if isinstance(node, ast.If):
                yield from self._if(node, scope)
                scope = _after_if(node, block[-1], scope)
            elif isinstance(node, (ast.For, ast.While)):
                yield from self._loop(node, _with_site(node, scope))
            elif isinstance(node, ast.With):
                yield from self._evaluate(node, [item.context_expr for item in node.items], scope)
                yield from self._block(node.body, scope)
            elif isinstance(node, ast.Try):
                yield from self._try(node, scope)
            elif not hasattr(node, "body"):
                parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
                yield from self._evaluate(node, parts, scope)
                for name, value in _assigned_values(node):
                    scope = _with_alias(name, value, scope)

    def _if(self, node: ast.If, scope: Scope) -> Iterator[Statement]:
        yield from self._evaluate(node, [node.test], scope)
        for outcome, arm in ((True, node.body), (False, node.orelse)):
            if arm and not _is_failure(arm[-1]):
                guarded = Lines(scope.file, arm[0].lineno, source.last_line(arm[-1]))
                yield from self._block(arm, _with_test(node.test, outcome, guarded, scope))

    def _try(self, node: ast.Try, scope: Scope) -> Iterator[Statement]:
        """Handlers are left out, except those for the end of the data, which is no error."""
        yield from self._block([*node.body, *node.orelse, *node.finalbody], scope)
        for handler in node.handlers:
            caught = ast.walk(handler.type) if handler.type else ()
            if any(last_name(part) in _ENDS_OF_DATA for part in caught):
                guarded = Lines(scope.file, handler.lineno, source.last_line(handler))
                yield from self._block(handler.body, _with_test(UNREADABLE, True, guarded, scope))

    def _loop(self, node: ast.For | ast.While, scope: Scope) -> Iterator[Statement]:
        header = node.iter if isinstance(node, ast.For) else node.test
        yield from self._evaluate(node, [header], scope)
        hooks = self._hooks(node, scope)
        for aliases in hooks:
            yield from self._block(node.body, scope._replace(aliases=aliases))
        if not hooks:
            if scope.helper is None:
                # An alias such as `began = time.time()` is out of date after the first round.
                inside = scope._replace(own_loops=(*scope.own_loops, node), aliases={})
            else:
                inside = scope._replace(helper_loops=scope.helper_loops + 1)
            yield from self._block(node.body, inside)
        yield from self._block(node.orelse, scope)

    def _hooks(self, node: ast.For | ast.While, scope: Scope) -> list[dict[str, ast.expr]]:
        """For a loop that calls each object of a short list, return the aliases of each round."""
        if not (isinstance(node, ast.For) and isinstance(node.target, ast.Name)):
            return []
        name, listed = node.target.id, rewrite(node.iter, scope)
        items = values.value(listed, self.frame)
        is_nested = bool(scope.own_loops) or scope.helper is not None
        if not is_nested or type(items) not in (list, tuple) or len(items) > _MOST_HOOKS:
            return []
        callees = [part.func for part in ast.walk(node) if isinstance(part, ast.Call)]
        if not any(last_name(getattr(callee, "value", callee)) == name for callee in callees):
            return []
        subscripts = [ast.Subscript(listed, ast.Constant(n), ast.Load()) for n in range(len(items))]
        return [{**scope.aliases, name: subscript} for subscript in subscripts]

    def _evaluate(self, node: Any, parts: list[ast.expr], scope: Scope) -> Iterator[Statement]:
        scope = _with_site(node, scope)
        expressions = [rewrite(part, scope) for part in parts]
        opaque_calls = []
        for part in parts:
            for call in ast.walk(part):
                if not isinstance(call, ast.Call):
                    continue
                rewritten = rewrite(call, scope)
                entered = self._enter(rewritten, scope)
                if entered is None:
                    opaque_calls.append(rewritten)
                else:
                    yield from self._block(*entered)
        yield Statement(node, expressions, opaque_calls, scope)

    def _enter(self, call: ast.Call, scope: Scope) -> tuple[list[ast.stmt], Scope] | None:
        """Return the body of the user's function that is called, and the scope at its start."""
        if scope.helper_depth >= _DEEPEST_HELPER or self._helpers_read >= _MOST_HELPERS:
            return None
        helper, receiver = self._callee(call.func)
        function = values.value(helper, self.frame)
        file, definition = scope.file, None
        if type(function) is FunctionType and frames.is_users(function.__code__.co_filename):
            code = function.__code__
            file = code.co_filename
            definition = self._definitions_in(file).get((code.co_name, code.co_firstlineno))
        elif isinstance(call.func, ast.Name) and values.value(call.func, self.frame) is None:
            helper, receiver = call.func, []
            definition = self._defined_later(call.func.id, file)
        if definition is None:
            return None
        self._helpers_read += 1
        body = definition.body
        if isinstance(definition, ast.Lambda):
            body = [ast.copy_location(ast.Return(body), body)]
        inside = scope._replace(
            file=file,
            assignments=_assignments(body),
            aliases={},
            helper=helper,
            helper_depth=scope.helper_depth + 1,
        )
        aliases = _bind(definition.args, [*receiver, *call.args], call.keywords, inside)
        return body, inside._replace(aliases=aliases)

    def _callee(self, called: ast.expr) -> tuple[ast.expr, list[ast.expr]]:
        """Return an expression for the function behind a callable, and one for `self` if any."""
        target = values.value(called, self.frame)
        if type(target) is MethodType:
            return _attribute(called, "__func__"), [_attribute(called, "__self__")]
        if type(target) is not FunctionType:
            return _attribute(called, "__call__"), [called]
        if type(called) is ast.Attribute:
            owner = values.value(called.value, self.frame)
            if values.attribute(type(owner), called.attr) is target:
                return called, [called.value]
        return called, []

    def _defined_later(self, name: str, file: str) -> Any:
        """Return the definition of a function that the script has not come to yet, if any."""
        if name in vars(builtins) or not frames.is_users(file):
            return None
        definitions = self._definitions_in(file).items()
        return next((node for (defined, _), node in definitions if defined == name), None)

    def _definitions_in(self, file: str) -> dict[tuple[str, int], Any]:
        """Map each function's name and first line, as its code object has them, to its node."""
        if file not in self._definitions:
            found: dict[tuple[str, int], Any] = {}
            for node in ast.walk(source.parse(file)):
                if isinstance(node, ast.Lambda):
                    found["<lambda>", node.lineno] = node
                elif isinstance(node, ast.FunctionDef):
                    first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                    found[node.name, first] = node
            self._definitions[file] = found
        return self._definitions[file]


def rewrite(node: Any, scope: Scope) -> Any:
    """Return a copy of an expression that means the same in the block's frame."""
    if isinstance(node, list):
        return [rewrite(item, scope) for item in node]
    if isinstance(node, ast.Name):
        if node.id in scope.aliases:
            return scope.aliases[node.id]
        if scope.helper is None or node is UNREADABLE:
            return node
        if node.id in scope.assignments:
            return UNREADABLE
        return values.Nonlocal(scope.helper, node.id, ast.Load())
    if type(node).__name__ == "NamedExpr":
        return rewrite(node.value, scope)
    if not isinstance(node, ast.AST) or not node._fields:
        return node
    return type(node)(**{name: rewrite(field, scope) for name, field in ast.iter_fields(node)})


def ends_the_job(node: ast.AST) -> bool:
    """Return whether a statement ends the job without an error, as `sys.exit()` does."""
    if isinstance(node, ast.Raise) and node.exc:
        return bool(_EARLY_END.search(called_name(node.exc) or last_name(node.exc) or ""))
    if isinstance(node, ast.Expr) and called_name(node.value) in ("exit", "quit", "_exit"):
        status = vars(node.value)["args"]
        return not status or not values.constant(status[0])
    return False


def _is_failure(node: ast.AST) -> bool:
    is_exit = isinstance(node, ast.Expr) and called_name(node.value) in ("exit", "quit", "_exit")
    return (is_exit or isinstance(node, ast.Raise)) and not ends_the_job(node)


def _as_if(node: Any) -> Any:
    """Return `due and save()` or `x = a() if due else b` as an `if`, and another node as it is."""
    value = node.value if isinstance(node, (ast.Expr, ast.Assign)) else None
    if isinstance(value, ast.IfExp):
        arms = [[_with_value(node, part)] for part in (value.body, value.orelse)]
        return ast.copy_location(ast.If(value.test, *arms), node)
    if isinstance(node, ast.Expr) and isinstance(value, ast.BoolOp):
        test: ast.expr = ast.copy_location(ast.BoolOp(value.op, value.values[:-1]), value)
        if isinstance(value.op, ast.Or):
            test = ast.copy_location(ast.UnaryOp(ast.Not(), test), value)
        return ast.copy_location(ast.If(test, [_with_value(node, value.values[-1])], []), node)
    return node


def _with_value(statement: Any, value: ast.expr) -> Any:
    fields = {**dict(ast.iter_fields(statement)), "value": value}
    return ast.copy_location(type(statement)(**fields), statement)


def _attribute(owner: ast.expr, name: str) -> ast.expr:
    return ast.Attribute(owner, name, ast.Load())


def _assignments(block: Sequence[ast.stmt]) -> dict[str, int]:
    nodes = [node for statement in block for node in ast.walk(statement)]
    stored = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    counts = collections.Counter(stored)
    for node in nodes:
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            for name in node.names:
                counts.pop(name, None)
    return counts


def _bind(
    parameters: ast.arguments, given: list[ast.expr], keywords: list[ast.keyword], scope: Scope
) -> dict[str, ast.expr]:
    """Map a helper's parameters to the caller's arguments."""
    positional = [each.arg for each in (*getattr(parameters, "posonlyargs", ()), *parameters.args)]
    keyword_only = [each.arg for each in parameters.kwonlyargs]
    rest = [each.arg for each in (parameters.vararg, parameters.kwarg) if each]
    aliases: dict[str, ast.expr] = dict.fromkeys([*positional, *keyword_only, *rest], UNREADABLE)
    if any(isinstance(each, ast.Starred) for each in given):
        return aliases
    for name, default in zip(reversed(positional), reversed(parameters.defaults)):
        aliases[name] = rewrite(default, scope)
    for name, keyword_default in zip(keyword_only, parameters.kw_defaults):
        aliases[name] = rewrite(keyword_default or UNREADABLE, scope)
    aliases.update(zip(positional, given))
    aliases.update((each.arg, each.value) for each in keywords if each.arg and each.arg in aliases)
    return {name: value for name, value in aliases.items() if name not in scope.assignments}


def _with_site(node: ast.stmt, scope: Scope) -> Scope:
    if scope.site is not None:
        return scope
    return scope._replace(site=Lines(scope.file, node.lineno, source.last_line(node)))


def _with_test(test: ast.expr, outcome: bool, guarded: Lines, scope: Scope) -> Scope:
    added = Test(rewrite(test, scope), outcome, guarded, scope.helper_loops > 0)
    return scope._replace(tests=(*scope.tests, added), site=None)


def _after_if(node: ast.If, last_of_block: ast.stmt, scope: Scope) -> Scope:
    """After `if test: continue`, or a helper's `if test: return`, the test is known to be false."""
    last = node.body[-1]
    if isinstance(last, ast.Continue) or (isinstance(last, ast.Return) and scope.helper):
        guarded = Lines(scope.file, source.last_line(node) + 1, source.last_line(last_of_block))
        return _with_test(node.test, False, guarded, scope)
    return scope


def _assigned_values(node: ast.stmt) -> list[tuple[str, ast.expr]]:
    """Return each name that a statement assigns, with its expression if that can be told apart."""
    if not isinstance(node, ast.Assign):
        return []
    target, value = node.targets[0], node.value
    if isinstance(target, ast.Name):
        return [(target.id, value)]
    if not isinstance(target, ast.Tuple):
        return []
    parts: list[ast.expr] = []
    if isinstance(value, ast.Tuple):
        parts = value.elts
    elif isinstance(value, ast.Call) and called_name(value) == "divmod" and len(value.args) == 2:
        dividend, divisor = value.args
        parts = [ast.BinOp(dividend, sign, divisor) for sign in (ast.FloorDiv(), ast.Mod())]
    names = [name.id for name in target.elts if isinstance(name, ast.Name)]
    if not len(names) == len(target.elts) == len(parts):
        return []
    read = {part.id for part in ast.walk(value) if isinstance(part, ast.Name)}
    if read.intersection(names):  # as in `a, b = b, a`
        return []
    return list(zip(names, parts))


def _with_alias(name: str, value: ast.expr, scope: Scope) -> Scope:
    """After `due = step % 100 == 0`, the name stands for that expression."""
    if scope.assignments.get(name) != 1:
        return scope
    for part in ast.walk(value):
        is_own_value = isinstance(part, ast.Name) and part.id == name
        is_computed = isinstance(part, ast.Call) and called_name(part) not in CLOCKS + CONVERSIONS
        if is_own_value or is_computed or isinstance(part, (ast.List, ast.Dict, ast.Set)):
            return scope
    return scope._replace(aliases={**scope.aliases, name: rewrite(value, scope)})
