"""Finds the conditions under which a line of a library runs, and the names that it uses.

This uses Python's own parser. A path runs through many of a framework's long classes, and LibCST
would take about a second for each of them.
"""

import ast
import functools
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from tfleak.source.index import SourceFile

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (
    ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp,
)  # fmt: skip


@dataclass(frozen=True)
class Lookup:
    """An expression that only reads a variable, or an attribute or key below one."""

    text: str
    key: str  # its names, joined by dots, as in `LibraryFrame.recorded_values`


@dataclass(frozen=True)
class Test:
    """A condition that decides whether a line runs."""

    line: int
    text: str
    outcome: bool  # the one for which the line runs
    lookups: list[Lookup]


@dataclass(frozen=True)
class LineReading:
    """What a function's source says about one of its lines."""

    function: str  # its name, or "" at the level of the module
    tests: list[Test]  # the nearest first
    arguments: list[Lookup]  # those of the calls that the line makes
    parameters: list[Lookup]  # those of the function
    loop_line: int | None  # of the nearest loop around it


def line_of_method(file: SourceFile, line: int, name: str) -> int:
    """Return the line on which a statement calls a method, if it calls it just once.

    Python gives the first or the last line of a chained expression, depending on its version.
    """
    statements = [node for node in _nodes_around(file, line) if isinstance(node, ast.stmt)]
    if not statements or hasattr(statements[-1], "body"):
        return line
    lines = []
    for node in ast.walk(statements[-1]):
        if isinstance(node, ast.Attribute) and node.attr == name:
            lines.append(node.end_lineno or line)
    return lines[0] if len(lines) == 1 else line


def read_line(file: SourceFile, line: int) -> LineReading:
    """Return the tests, arguments and parameters of a line, within its own function."""
    nodes = _nodes_around(file, line)
    function, parameters = "", []
    for node in reversed(nodes):
        if isinstance(node, _FUNCTIONS) and line >= node.body[0].lineno:  # not its decorator
            names = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
            parameters = [Lookup(name.arg, name.arg) for name in names]
            function = node.name
            nodes = nodes[nodes.index(node) :]
            break
    tests = []
    for outer, inner in reversed(list(itertools.pairwise(nodes))):
        for condition, outcome in _conditions(outer, inner):
            text = _text(file, condition)
            tests.append(Test(condition.lineno, text, outcome, list(_lookups(file, condition))))
    arguments: list[Lookup] = []
    for node in reversed(nodes):
        if isinstance(node, ast.Call):
            for argument in (*node.args, *node.keywords):
                arguments += _lookups(file, argument)
    loop_lines = (node.lineno for node in reversed(nodes) if isinstance(node, _LOOPS))
    return LineReading(function, tests, arguments, parameters, next(loop_lines, None))


@functools.lru_cache(maxsize=32)
def _parse(file: SourceFile) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those for invalid escape sequences
            return ast.parse("".join(file.lines))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _nodes_around(file: SourceFile, line: int) -> list[ast.AST]:
    """Return the nodes that lead to a line's call, outermost first.

    It stops where the call could be in either of two nodes.
    """
    module = _parse(file)
    nodes: list[ast.AST] = []
    candidates: list[ast.AST] = [module] if module else []
    while len(candidates) == 1:
        nodes += candidates
        candidates = [child for child in ast.iter_child_nodes(nodes[-1]) if _calls_on(child, line)]
        # The line's frame is the function that has the lambda, and not the lambda.
        candidates = [child for child in candidates if not isinstance(child, ast.Lambda)]
    return nodes


def _calls_on(node: ast.AST, line: int) -> bool:
    """Return whether a node includes this line, and is a statement or has a call in it."""
    if isinstance(node, ast.match_case):  # it has no position of its own
        return any(_calls_on(statement, line) for statement in node.body)
    first, *_ = getattr(node, "decorator_list", None) or [node]
    if not getattr(first, "lineno", 0) <= line <= getattr(node, "end_lineno", 0):
        return False
    return isinstance(node, ast.stmt) or any(isinstance(part, ast.Call) for part in ast.walk(node))


def _conditions(outer: ast.AST, inner: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each test of `outer` that leads to its child `inner`, with the outcome that does."""
    if isinstance(outer, ast.IfExp) and inner is not outer.test:
        yield outer.test, inner is outer.body
    for field in ("body", "orelse"):
        block = getattr(outer, field, None)
        if not isinstance(block, list) or inner not in block:
            continue
        for earlier in reversed(block[: block.index(inner)]):
            if isinstance(earlier, ast.If) and _leaves_block(earlier.body):
                yield earlier.test, False
        if isinstance(outer, ast.If):
            yield outer.test, field == "body"


def _leaves_block(statements: list[ast.stmt]) -> bool:
    """Return whether a branch skips what follows. One that raises only validates the settings."""
    return isinstance(statements[-1], ast.Return | ast.Continue | ast.Break)


def _lookups(file: SourceFile, node: ast.AST) -> Iterator[Lookup]:
    """Yield the longest lookups in an expression."""
    key = _key(node)
    if key and isinstance(node, ast.expr):
        yield Lookup(_text(file, node), key)
    elif not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _lookups(file, child)


def _key(node: ast.AST) -> str | None:
    """Return "a.b" for `a.b`, `a["b"]`, `a.get("b")` and `getattr(a, "b")`."""
    match node:
        case ast.Name(id=variable):
            return variable
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Subscript(value=owner, slice=ast.Constant(value=str(name)))
            | ast.Call(
                func=ast.Attribute(value=owner, attr="get"),
                args=[ast.Constant(value=str(name)), *_],
            )
            | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), *_])
        ):
            start = _key(owner)
            return start and f"{start}.{name}"
    return None


def _text(file: SourceFile, node: ast.expr) -> str:
    """Return an expression as it is written, or on one line if it is written on several."""
    if node.lineno != node.end_lineno:
        return ast.unparse(node).replace("\n", " ")
    return file.lines[node.lineno - 1].encode()[node.col_offset : node.end_col_offset].decode()
