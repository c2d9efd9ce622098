"""Breaks the lines that an edit has made too long, at their brackets."""

import libcst as cst

from tfleak.source import index
from tfleak.source.document import Document, Replacement

# A line of this length is accepted in most projects. A file with longer ones sets its own limit.
_USUAL_WIDTH = 100


def wrap_long_lines(old: Document, text: str) -> str:
    """Return the edited text of a file, with each new statement that is too long broken up."""
    width = max(_USUAL_WIDTH, *map(len, old.text.splitlines()))
    lines = text.split("\n")
    if all(len(line.rstrip()) <= width for line in lines):
        return text
    document = Document(old.path, text)
    replacements: dict[cst.CSTNode, Replacement] = {}
    for statement in document.find_all(cst.SimpleStatementLine):
        position = document.position(statement)
        if position.start.line == position.end.line and position.end.column > width:
            calls = index.find_all(statement, cst.Call, skip=(cst.FormattedString,))
            widest = max(calls, key=lambda call: _width(document, *call.args), default=None)
            if widest and widest.args:
                replacements[widest] = _broken(document, widest, width - position.start.column)
    return document.edited(replacements)


def _broken(document: Document, call: cst.Call, room: int) -> cst.Call:
    """Return a call with its arguments on a line of their own, or else each on its own."""
    indent = document.module.default_indent
    room -= len(indent)
    arguments = list(call.args)
    if _width(document, *arguments) <= room:
        arguments[-1] = arguments[-1].with_changes(whitespace_after_arg=_line_break(""))
        return call.with_changes(whitespace_before_args=_line_break(indent), args=arguments)
    for position, argument in enumerate(arguments):
        value = argument.value
        if isinstance(value, cst.Dict) and _width(document, argument) > room:
            value = _broken_dict(value, indent)
        following = "" if argument is call.args[-1] else indent
        comma = cst.Comma(whitespace_after=_line_break(following))
        if isinstance(value, cst.GeneratorExp) and not value.lpar:
            return call
        arguments[position] = argument.with_changes(value=value, comma=comma)
    return call.with_changes(whitespace_before_args=_line_break(indent), args=arguments)


def _broken_dict(node: cst.Dict, indent: str) -> cst.Dict:
    comma = cst.Comma(whitespace_after=_line_break(2 * indent))
    elements = [element.with_changes(comma=comma) for element in node.elements]
    elements[-1] = elements[-1].with_changes(comma=cst.Comma())
    return node.with_changes(
        lbrace=cst.LeftCurlyBrace(_line_break(2 * indent)),
        elements=elements,
        rbrace=cst.RightCurlyBrace(_line_break(indent)),
    )


def _line_break(indent: str) -> cst.ParenthesizedWhitespace:
    """Return a line break, after which the text is indented this much more than its statement."""
    return cst.ParenthesizedWhitespace(indent=True, last_line=cst.SimpleWhitespace(indent))


def _width(document: Document, *nodes: cst.CSTNode) -> int:
    return sum(len(document.code(node)) for node in nodes)
