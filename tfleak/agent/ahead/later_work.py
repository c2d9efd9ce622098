"""Finds the costly statements that come after a running loop."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any, Sequence

from tfleak.agent.ahead import costs
from tfleak.agent.ahead.conditions import Reducer, Variables
from tfleak.agent.ahead.statements import Lines, Reader
from tfleak.agent.python import source
from tfleak.agent.python.plans import KERAS_RUNS

_BLOCKS = ("body", "orelse", "handlers", "finalbody")


def after_line(frame: FrameType, line: int, last_line: int | None) -> dict[str, Lines]:
    """Map each kind of work to its first statement in the rest of the frame's function.

    The statement on `line` is still running. The search ends at `last_line`, if one is given.
    """
    file = frame.f_code.co_filename
    running, after = _statements_from(source.parse(file), line)
    if last_line is not None:
        after = [statement for statement in after if statement.lineno <= last_line]
    return in_block(frame, file, after, running)


def in_block(
    frame: FrameType, file: str, block: Sequence[ast.stmt], running: Sequence[ast.stmt]
) -> dict[str, Lines]:
    """The same for a block that begins once the `running` statements have ended."""
    reader = Reader(frame)
    statements = reader.read(block, file)
    reducer = None
    found: dict[str, Lines] = {}
    for statement in statements:
        scope = statement.scope
        kind = costs.kind_of_work(statement, frame, is_after_loop=True)
        if kind is not None and kind not in KERAS_RUNS and (scope.own_loops or scope.helper_loops):
            kind = "loop"
        if kind is None or kind in found or scope.site is None:
            continue
        if scope.tests:
            if reducer is None:
                earlier = Reader(frame).read(running, file)
                reducer = Reducer(reader, Variables([*earlier, *statements], frame))
            if not reducer.of_statement(statement):
                continue
        found[kind] = scope.site
    return found


def _statements_from(node: Any, line: int) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Return the statement on a line, if any, and those that follow it in its function.

    Another branch of an `if` does not follow it, nor does the body of a loop that begins there.
    """
    running: list[ast.stmt] = []
    after: list[ast.stmt] = []
    while not (running and node.lineno == line):
        place = _child_at(node, line)
        if place is None:
            break
        name, index = place
        block = getattr(node, name)
        rest = block[index + 1 :] if name != "handlers" else []
        if isinstance(node, ast.Try) and name == "body":
            rest += [*node.orelse, *node.finalbody]
        node = block[index]
        running = [node]
        is_function = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        after = [] if is_function else [*rest, *after]
    return running, after


def _child_at(node: ast.AST, line: int) -> tuple[str, int] | None:
    for name in _BLOCKS:
        for index, child in enumerate(getattr(node, name, ())):
            if child.lineno <= line <= source.last_line(child):
                return name, index
    return None
