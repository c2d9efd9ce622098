"""Finds calls and assignments in the user's source."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from tfleak.source import index
from tfleak.source.index import SourceFile

_STATEMENTS = (cst.BaseSmallStatement, cst.BaseCompoundStatement)
_NESTED_CODE = (*_STATEMENTS, cst.BaseSuite, cst.Lambda)
_DEFINITIONS = (cst.FunctionDef, cst.ClassDef)


@dataclass(frozen=True)
class NamedCall:
    """A call of a function or method, known by the last part of its name."""

    name: str
    line: int  # on which the name stands


@dataclass(frozen=True)
class CallChain:
    """The calls that one statement or lambda makes itself, in the order in which they finish."""

    first_line: int
    last_line: int
    is_lambda: bool
    calls: tuple[NamedCall, ...]

    def lines_of(self, name: str) -> list[int]:
        return [call.line for call in self.calls if call.name == name]


def chains_calling(file: SourceFile, name: str) -> list[CallChain]:
    """Return each statement and lambda in a file that makes a call with this name."""
    chains = []
    for statement in file.statements_matching(rf"\b{re.escape(name)}\b"):
        for node in index.find_all(statement, (*_STATEMENTS, cst.Lambda)):
            chain = _chain_of(file, node)
            if chain.lines_of(name):
                chains.append(chain)
    return chains


def chains_around(file: SourceFile, line: int, name: str) -> list[CallChain]:
    """Return the statements and lambdas on this line that call `name`, shortest first."""
    chains = [_chain_of(file, node) for node in file.nodes_at(line, (*_STATEMENTS, cst.Lambda))]
    chains = [chain for chain in chains if chain.lines_of(name) and line <= chain.last_line]
    return sorted(chains, key=lambda chain: chain.last_line - chain.first_line)


def line_of_call(
    file: SourceFile, line: int, name: str, is_in_lambda: bool, lookup_lines: list[int]
) -> int:
    """Return the line on which `name` stands in a call that Python says is on `line`.

    Python gives the first or the last line of a chained expression, depending on its version, and
    AutoGraph joins the whole chain into one line. Where a chain has the name more than once, the
    lines at which the frame has looked it up so far tell which call is running.
    """
    chains = chains_around(file, line, name)
    if not chains:
        return line
    chain = next((chain for chain in chains if chain.is_lambda == is_in_lambda), chains[0])
    lines = chain.lines_of(name)
    lookups = sum(chain.first_line <= lookup <= chain.last_line for lookup in lookup_lines)
    # The nth call is running after n lookups. With none seen, it is the first call.
    call_number = max(lookups, 1)
    return lines[call_number - 1] if call_number <= len(lines) else lines[-1]


def _chain_of(file: SourceFile, node: cst.CSTNode) -> CallChain:
    calls = []
    last_line = file.first_line(node)
    for part in _own_parts(node):
        if isinstance(part, cst.BaseExpression):
            last_line = max(last_line, file.last_line(part))
        if isinstance(part, cst.Call) and isinstance(part.func, cst.Name | cst.Attribute):
            calls.append(NamedCall(index.last_name(part.func) or "", file.last_line(part.func)))
    return CallChain(file.first_line(node), last_line, isinstance(node, cst.Lambda), tuple(calls))


def _own_parts(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield what a statement or lambda evaluates itself, each part after its operands."""
    for child in index.children(node):
        if not isinstance(child, _NESTED_CODE):
            yield from _own_parts(child)
            yield child


def reachable_lines_calling(file: SourceFile, name: str, running: set[int]) -> list[int]:
    """Return the lines that call `name`, except in functions that nothing seems to call.

    `running` has the first lines of the functions that have been seen to run.
    """
    lines = []
    for statement in file.statements_matching(rf"\b{re.escape(name)}\b"):
        if file.first_line(statement) in running or not _is_unused_function(file, statement):
            for call in index.find_all(statement, cst.Call):
                if index.called_name(call) == name:
                    lines.append(file.last_line(call.func))
    return lines


def _is_unused_function(file: SourceFile, statement: cst.CSTNode) -> bool:
    """Return whether this is a function without decorators whose name the file never uses."""
    if not isinstance(statement, cst.FunctionDef) or statement.decorators:
        return False
    name = statement.name
    for other in file.statements_matching(rf"\b{re.escape(name.value)}\b"):
        for node in index.find_all(other, cst.Name):
            parent = file.parent(node)
            is_attribute = isinstance(parent, cst.Attribute) and parent.attr is node
            if node.value == name.value and node is not name and not is_attribute:
                return False
    return True


def lines_assigning(file: SourceFile, name: str, before: int) -> list[int]:
    """Return the lines that give a variable a value before this line, in the same scope."""
    function = file.function_at(before)
    blocks: list[cst.CSTNode] = []
    if function:
        blocks.append(function.body)
    else:
        for statement in file.statements_matching(rf"\b{re.escape(name)}\b"):
            if not isinstance(statement, _DEFINITIONS):
                blocks.append(statement)
    lines: list[int] = []
    for block in blocks:
        assignments: list[cst.Assign | cst.AnnAssign]
        assignments = list(index.find_all(block, (cst.Assign, cst.AnnAssign), skip=_DEFINITIONS))
        for assignment in assignments:
            if file.last_line(assignment) < before and _assigns(assignment, name):
                lines += range(file.first_line(assignment), file.last_line(assignment) + 1)
    return lines


def _assigns(assignment: cst.Assign | cst.AnnAssign, name: str) -> bool:
    """Return whether a statement gives the variable a value other than None."""
    if assignment.value is None or index.last_name(assignment.value) == "None":
        return False
    if isinstance(assignment, cst.AnnAssign):
        targets = [assignment.target]
    else:
        targets = [target.target for target in assignment.targets]
    for target in targets:
        parts: list[cst.CSTNode] = [target]
        if isinstance(target, cst.Tuple | cst.List):
            parts = [element.value for element in target.elements]
        if any(isinstance(part, cst.Name) and part.value == name for part in parts):
            return True
    return False


def is_in_loop(file: SourceFile, line: int) -> bool:
    """Return whether a line is in the header or the body of a `for` or `while` loop."""
    loops: list[cst.For | cst.While] = file.nodes_at(line, (cst.For, cst.While))
    return any(line <= file.last_line(loop.body) for loop in loops)


def has_name_near(file: SourceFile, line: int, name: str) -> bool:
    """Return whether a name is written in the innermost statement that includes this line."""
    statements = file.nodes_at(line, _STATEMENTS)
    if not statements:
        return False
    statement = statements[-1]
    text = "\n".join(file.lines[file.first_line(statement) - 1 : file.last_line(statement)])
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) is not None
