"""Adds and removes statements. Each edit returns replacements for `Document.edited`."""

from collections.abc import Sequence

import libcst as cst

from tfleak.source.document import CannotEdit, Document, Replacement

Replacements = dict[cst.CSTNode, Replacement]

_STATEMENTS = (cst.BaseSmallStatement, cst.BaseCompoundStatement)


def statement_of(document: Document, node: cst.CSTNode) -> cst.CSTNode:
    """Return the innermost statement that has a node, which may be the node itself."""
    statement = node if isinstance(node, _STATEMENTS) else document.enclosing(node, _STATEMENTS)
    assert statement
    return statement


def siblings(document: Document, statement: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the statements of the block that a statement is in, in their order."""
    block = document.parent(statement)
    if isinstance(block, cst.SimpleStatementLine):
        block = document.parent(block)
    if not isinstance(block, (cst.BaseSuite, cst.Module)):
        return [statement]  # It is an `elif`.
    statements: list[cst.CSTNode] = []
    for member in block.body:
        statements += member.body if isinstance(member, cst.SimpleStatementLine) else [member]
    return statements


def insert_after(document: Document, statement: cst.CSTNode, *texts: str) -> Replacements:
    line = _own_line(document, statement)
    if line is None:
        return {statement: cst.FlattenSentinel([statement, *_parse_simple(texts)])}
    return {line: cst.FlattenSentinel([line, *map(cst.parse_statement, texts)])}


def insert_before(document: Document, statement: cst.CSTNode, *texts: str) -> Replacements:
    """Add statements above another, below the blank lines and above the comments that lead it."""
    line = _own_line(document, statement)
    if line is None:
        return {statement: cst.FlattenSentinel([*_parse_simple(texts), statement])}
    first, *others = map(cst.parse_statement, texts)
    leading = list(line.leading_lines)
    blank = [position + 1 for position, empty in enumerate(leading) if not empty.comment]
    split = max(blank, default=0)
    first = first.with_changes(leading_lines=leading[:split])
    moved = line.with_changes(leading_lines=leading[split:])
    return {line: cst.FlattenSentinel([first, *others, moved])}


def without_statement(document: Document, statement: cst.CSTNode) -> str:
    """Return the text without a simple statement. Its comments and the lines around it stay."""
    line = _own_line(document, statement)
    if len(siblings(document, statement)) == 1:
        return document.edited({statement: cst.Pass()})
    if line is None:
        outer = document.parent(statement)
        assert isinstance(outer, (cst.SimpleStatementLine, cst.SimpleStatementSuite))
        *others, last = [other for other in outer.body if other is not statement]
        last = last.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
        return document.edited({outer: outer.with_changes(body=[*others, last])})

    assert isinstance(line, cst.SimpleStatementLine)
    position = document.position(statement)
    lines = [f"{text}\n" for text in document.text.split("\n")]
    first, last_line = lines[position.start.line - 1], lines[position.end.line - 1]
    indent, ending = first[: position.start.column], last_line[len(last_line.rstrip("\r\n")) :]
    comments = comments_in(line.with_changes(leading_lines=[]))
    kept = [f"{indent}{comment}{ending}" for comment in comments]
    lines[position.start.line - 1 : position.end.line] = kept
    return "".join(lines).removesuffix("\n")


def comments_in(node: cst.CSTNode) -> list[str]:
    visitor = _Comments()
    node.visit(visitor)
    return visitor.found


class _Comments(cst.CSTVisitor):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Comment):
            self.found.append(node.value)
        return True


def _own_line(
    document: Document, statement: cst.CSTNode
) -> cst.SimpleStatementLine | cst.BaseCompoundStatement | None:
    """Return the line or lines that a statement has to itself, or None if it shares a line."""
    if isinstance(statement, cst.BaseCompoundStatement):
        return statement
    line = document.parent(statement)
    return line if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1 else None


def _parse_simple(texts: Sequence[str]) -> list[cst.BaseSmallStatement]:
    statements: list[cst.BaseSmallStatement] = []
    for line in map(cst.parse_statement, texts):
        if not isinstance(line, cst.SimpleStatementLine):
            raise CannotEdit("the statement to change shares its line with another")
        statements += line.body
    return statements
