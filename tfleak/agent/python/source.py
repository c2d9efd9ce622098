"""What the user's source says about a running line: its loops, and where a call stands."""

from __future__ import annotations

import ast
import functools
import re
from types import FrameType
from typing import Iterator, NamedTuple

from tfleak.agent.python import files, frames

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Loop(NamedTuple):
    first_line: int
    last_line: int
    variable: str | None  # one that changes on every round
    counts: bool  # and goes up by exactly one
    is_while: bool


class Deletion(NamedTuple):
    name: str
    line: int
    assigned: list[int]  # the lines of the earlier statements that assign the name


class _Outline(NamedTuple):
    """The few facts that are kept of a file. Its syntax tree would be far larger."""

    loops: list[Loop]
    repeated: list[tuple[int, int]]  # the lines of each loop, `async for` too
    # For each statement or lambda: its lines, whether it is a lambda, and the (name, line) of
    # its calls in the order in which they run.
    calls: list[tuple[int, int, bool, list[tuple[str, int]]]]
    deletions: dict[str, list[Deletion]]  # by the name of their function
    unused: list[tuple[int, int]]  # the lines of functions that nothing in the file names


def loops_at(frame: FrameType) -> list[Loop]:
    """The loops of this frame's own function that it is inside, outermost first."""
    code = frame.f_code
    return _loops_at(code.co_filename, code.co_firstlineno, code.co_name, frame.f_lineno or 0)


@functools.lru_cache(maxsize=1024)
def _loops_at(filename: str, start: int, function: str, line: int) -> list[Loop]:
    earliest = 0 if function == "<module>" else start + 1
    loops = _outline(filename).loops
    return [loop for loop in loops if earliest <= loop.first_line <= line <= loop.last_line]


def statements_calling(name: str, filename: str) -> list[list[tuple[str, int]]]:
    """Each as the names and lines of all its calls."""
    return [e[3] for e in _outline(filename).calls if any(called == name for called, _ in e[3])]


def forget() -> None:
    """A notebook's user edits files while the process lives."""
    files.forget()
    _outline.cache_clear()
    _loops_at.cache_clear()


def parse(filename: str) -> ast.Module:
    """Empty if it cannot be read."""
    text = "".join(files.source_lines(frames.absolute(filename)))
    try:
        # Without its escapes, so that Python does not warn of an invalid one a second time.
        return ast.parse(re.sub(r"\\(N\{.*?\}|.)", "_", text))
    except (SyntaxError, ValueError, RecursionError):
        return ast.parse("")


@functools.lru_cache(maxsize=64)
def _outline(filename: str) -> _Outline:
    lines = files.source_lines(frames.absolute(filename))
    tree = parse(filename)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    unused = (
        n
        for n in tree.body
        if isinstance(n, ast.FunctionDef) and n.name not in names and not n.decorator_list
    )
    outline = _Outline([], [], [], {}, [(node.lineno, last_line(node)) for node in unused])
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.FunctionDef)):
            for deletion in _deletions(node):
                outline.deletions.setdefault(getattr(node, "name", "<module>"), []).append(deletion)
        if isinstance(node, (ast.For, ast.AsyncFor, ast.While)):
            outline.repeated.append((node.lineno, last_line(node.body[-1])))
        if isinstance(node, (ast.For, ast.While)):
            end = last_line(node.body[-1])
            outline.loops.append(
                Loop(node.lineno, end, *_counter(node), isinstance(node, ast.While))
            )
        if isinstance(node, (ast.stmt, ast.Lambda)):
            own = list(_own_nodes(node))
            named = (_name_and_line(call, lines) for call in own if isinstance(call, ast.Call))
            calls = [call for call in named if call]
            if calls:
                spanned = [node.lineno, *(line for _, line in calls), *map(last_line, own[-1:])]
                is_lambda = isinstance(node, ast.Lambda)
                outline.calls.append((min(spanned), max(spanned), is_lambda, calls))
    outline.loops.sort(key=lambda loop: loop.first_line)
    return outline


def _deletions(scope: ast.AST) -> Iterator[Deletion]:
    assigned: dict[str, list[int]] = {}
    for statement in own_statements(scope):
        if not isinstance(statement, (ast.Assign, ast.Delete)):
            continue
        targets = [p for t in statement.targets for p in getattr(t, "elts", [t])]
        clears = isinstance(statement, ast.Delete) or vars(statement.value).get("value", 0) is None
        for name in (target.id for target in targets if isinstance(target, ast.Name)):
            if not clears:
                assigned.setdefault(name, []).extend(
                    range(statement.lineno, last_line(statement) + 1)
                )
            elif name in assigned:
                yield Deletion(name, statement.lineno, assigned[name][-40:])


def own_statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.expr, ast.ClassDef, *_FUNCTIONS)):
            yield child
            yield from own_statements(child)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The expressions of a statement or lambda, in the order in which they finish."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.stmt, *_FUNCTIONS)):
            yield from _own_nodes(child)
            yield child


def last_line(node: ast.AST) -> int:
    end: int | None = getattr(node, "end_lineno", None)  # absent in 3.7
    return end or max(getattr(part, "lineno", 0) for part in ast.walk(node))


def _name_and_line(call: ast.Call, lines: list[str]) -> tuple[str, int] | None:
    called = call.func
    if isinstance(called, ast.Name):
        return called.id, called.lineno
    if not isinstance(called, ast.Attribute):
        return None
    if getattr(called, "end_lineno", None):
        return called.attr, last_line(called)
    # Python 3.7 knows only where an expression starts. The name is on the last line that has it,
    # between what it is called on and its own arguments.
    start = last_line(called.value)
    arguments = [part.lineno for part in (*call.args, *(word.value for word in call.keywords))]
    stop = min(arguments) if arguments else min(start + 3, len(lines))
    having = [line for line in range(start, stop + 1) if "." + called.attr in lines[line - 1]]
    return called.attr, (having[-1] if arguments else having[0]) if having else start


def _counter(loop: ast.For | ast.While) -> tuple[str | None, bool]:
    if isinstance(loop, ast.For):
        return first_name(loop.target), counts_by_one(loop.iter)
    counters = (first_name(target) for target in map(counted_by, loop.body) if target)
    for name in filter(None, counters):
        return name, True
    assigned = (first_name(part.targets[0]) for part in loop.body if isinstance(part, ast.Assign))
    return next(filter(None, assigned), None), False


def counted_by(statement: ast.AST) -> ast.expr | None:
    """What it adds one to."""
    if not (isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.Add)):
        return None
    step = vars(statement.value)
    return statement.target if 1 in (step.get("value"), step.get("n")) else None


def first_name(target: ast.expr) -> str | None:
    if isinstance(target, (ast.Tuple, ast.List)) and target.elts:
        return first_name(target.elts[0])
    return target.id if isinstance(target, ast.Name) else None


def counts_by_one(iterable: ast.expr) -> bool:
    if not isinstance(iterable, ast.Call):
        return False
    name = getattr(iterable.func, "id", None) or getattr(iterable.func, "attr", None)
    if name == "tqdm" and iterable.args:
        return counts_by_one(iterable.args[0])
    most_arguments = {"enumerate": 2, "range": 2, "trange": 2, "count": 1}.get(name or "", -1)
    return len(iterable.args) <= most_arguments
