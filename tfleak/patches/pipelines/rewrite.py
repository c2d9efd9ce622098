"""Cuts stages out of chains of calls and pastes them elsewhere, together with their comments.

A stage is `.name(...)`, which is not a node of the syntax tree, and the comment on its line belongs
to whatever comes next in that tree. So these edits are made on the text.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import libcst as cst

from tfleak.patches.pipelines.flow import Link, as_assignment, split_chain
from tfleak.patches.program import Program
from tfleak.source import index, uses
from tfleak.source.document import CannotEdit, Document
from tfleak.source.uses import Use

_NEWLINE = re.compile(r"\r\n|\r|\n")
_ONLY_A_COMMENT = re.compile(r"[ \t]*(#.*)?")


@dataclass(frozen=True)
class Piece:
    """The text of a stage, apart from its place."""

    text: str  # such as ".shuffle(100)"
    indent: str = ""  # of the line on which it began, which its further lines are relative to
    comments_above: tuple[str, ...] = ()
    comment_after: str = ""  # with the spaces before it
    condition: str = ""  # under which it is to be added, if it is pasted as a statement


class _Text:
    """One file's text, and the edits to make in it. Offsets always refer to the original."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.text = document.text
        self.newline = document.module.default_newline
        self._starts = [0, *(match.end() for match in _NEWLINE.finditer(self.text))]
        self._deleted: set[int] = set()
        self._inserted: dict[int, str] = defaultdict(str)

    def span(self, node: cst.CSTNode) -> tuple[int, int]:
        start, end = self.document.position(node).start, self.document.position(node).end
        return self._starts[start.line - 1] + start.column, self._starts[end.line - 1] + end.column

    def stage_span(self, call: cst.Call) -> tuple[int, int]:
        """Return the offsets of a method call's dot, and of the end of the call."""
        name_start, _ = self.span(cst.ensure_type(call.func, cst.Attribute).attr)
        before = self.text[:name_start].rstrip(" \t\r\n\\")
        if not before.endswith(".") or "#" in self.text[len(before) - 1 : name_start]:
            raise CannotEdit("a comment stands between a dot and the name of a stage")
        return len(before) - 1, self.span(call)[1]

    def line_start(self, offset: int) -> int:
        return max(start for start in self._starts if start <= offset)

    def next_line_start(self, offset: int) -> int:
        return next((start for start in self._starts if start > offset), len(self.text))

    def before(self, offset: int) -> str:
        return self.text[self.line_start(offset) : offset]

    def after(self, offset: int) -> str:
        return self.text[offset : self.next_line_start(offset)].rstrip("\r\n")

    def indent(self, offset: int) -> str:
        before = self.before(offset)
        return before[: len(before) - len(before.lstrip())]

    def has_own_lines(self, start: int, end: int) -> bool:
        """Return whether a span shares its lines with nothing but a comment."""
        if self.before(start).strip() or self.follows_backslash(start):
            return False
        return bool(_ONLY_A_COMMENT.fullmatch(self.after(end)))

    def follows_backslash(self, offset: int) -> bool:
        return self.text[: self.line_start(offset)].rstrip("\r\n").endswith("\\")

    def start_of_comments(self, offset: int) -> int:
        """Return where the comment lines begin that are directly above a line, and as indented."""
        start = self.line_start(offset)
        while start and self.after(self.line_start(start - 1)).startswith(
            self.indent(offset) + "#"
        ):
            start = self.line_start(start - 1)
        return start

    def delete(self, start: int, end: int) -> None:
        self._deleted.update(range(start, end))

    def insert(self, offset: int, text: str) -> None:
        self._inserted[offset] += text

    def insert_lines(self, offset: int, lines: Sequence[str]) -> None:
        if offset == len(self.text) and not self.text.endswith(("\r", "\n")):
            self.insert(offset, "".join(self.newline + line for line in lines))
        else:
            self.insert(offset, "".join(line + self.newline for line in lines))

    def result(self) -> str:
        parts = []
        for offset in range(len(self.text) + 1):
            parts.append(self._inserted.get(offset, ""))
            if offset not in self._deleted:
                parts.append(self.text[offset : offset + 1])
        return "".join(parts)


class Rewrite:
    """A set of edits to the pipelines of a program."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._texts: dict[str, _Text] = {}

    def texts(self) -> dict[str, str]:
        """Return the new text of each edited file. Raise CannotEdit if one is not valid Python."""
        texts = {path: text.result() for path, text in self._texts.items()}
        for path in texts:
            self._program.with_texts(texts).document(path)
        return texts

    def copy(self, link: Link) -> Piece:
        """Return a stage's text, without the comments around it."""
        text = self._text(link.document)
        start, end = text.stage_span(link.call)
        name_start = text.text.index(link.name, start)
        return Piece("." + text.text[name_start:end], text.indent(name_start))

    def cut(self, links: Sequence[Link], keep_statements: bool = False) -> list[Piece]:
        """Remove stages, and return them with their comments.

        A statement that is left with nothing to do goes too, unless `keep_statements` is set.
        """
        pieces = []
        emptied: dict[Use, list[Use]] = {}  # each with the readers of its variable
        for link in links:
            text = self._text(link.document)
            start, end = text.stage_span(link.call)
            piece = self.copy(link)
            statement = Use(link.document, link.statement)
            above: tuple[str, ...] = ()
            after = ""
            if text.has_own_lines(start, end):
                above, after = self._cut_lines(text, start, end)
            else:
                self._cut_within_line(text, start, end)
            calls = _calls_of_plain_chain(link.statement)
            is_empty = calls and all(Link(link.document, call) in links for call in calls)
            is_last_to_go = is_empty and link.call is calls[-1] and not keep_statements
            readers = self._readers_if_needless(statement) if is_last_to_go else None
            if readers is not None:
                emptied[statement] = readers
                outer_above, outer_after = self._comments_of(statement)
                above = (*outer_above, *above)
                if after and outer_after and after != outer_after:
                    above += (outer_after.strip(),)
                after = after or outer_after
            pieces.append(Piece(piece.text, piece.indent, above, after))
        self._delete_statements(list(emptied))
        self._bypass(emptied)
        return pieces

    def paste_before(self, link: Link, pieces: Sequence[Piece]) -> None:
        """Add stages to a chain, just before one of its stages."""
        text = self._text(link.document)
        start, _ = text.stage_span(link.call)
        indent = text.indent(start)
        if text.before(start).strip():
            self._paste_within_line(link, start, pieces, "")
        elif text.follows_backslash(start):
            self._paste_within_line(link, start, pieces, f" \\{text.newline}{indent}")
        else:
            lines = [line for piece in pieces for line in _lines(text, piece, indent, "")]
            text.insert_lines(text.start_of_comments(start), lines)

    def paste_after(self, link: Link, pieces: Sequence[Piece]) -> None:
        """Add stages to a chain, just after one of its stages."""
        text = self._text(link.document)
        _, end = text.span(link.call)
        start = text.stage_span(link.call)[0] if link.is_method else None
        if start is not None and text.has_own_lines(start, end):
            indent = text.indent(start)
            lines = [line for piece in pieces for line in _lines(text, piece, indent, "")]
            text.insert_lines(text.next_line_start(end), lines)
        else:
            self._paste_within_line(link, end, pieces, "")

    def paste_statements(
        self, beside: Use, variable: str, pieces: Sequence[Piece], goes_after: bool
    ) -> None:
        """Add `variable = variable.stage()` for each piece, before or after a statement."""
        text = self._text(beside.document)
        start, end = text.span(beside.node)
        if not text.has_own_lines(start, end):
            raise CannotEdit(f"{uses.where(self._program, beside)} has more than one statement")
        indent = text.indent(start)
        lines = []
        condition = ""
        for piece in pieces:
            if piece.condition and piece.condition != condition:
                lines.append(f"{indent}if {piece.condition}:")
            condition = piece.condition
            deeper = beside.document.module.default_indent if condition else ""
            lines += _lines(text, piece, indent + deeper, f"{variable} = {variable}")
        offset = text.next_line_start(end) if goes_after else text.start_of_comments(start)
        text.insert_lines(offset, lines)

    def assign_receiver(self, link: Link, variable: str) -> None:
        """Give the dataset before a stage a variable, in a new statement before the stage's own."""
        text = self._text(link.document)
        statement_start, _ = text.span(link.statement)
        assignment = as_assignment(link.statement)
        is_in_chain = assignment and link.call in split_chain(assignment[1])[1]
        if not is_in_chain or text.before(statement_start).strip():
            raise CannotEdit(f"the statement at line {link.line} cannot be split")
        start, end = text.span(link.receiver)
        code, indent = text.text[start:end], text.indent(statement_start)
        if text.line_start(start) != text.line_start(statement_start) and _NEWLINE.search(code):
            code = f"({text.newline}{text.indent(start)}{code}{text.newline}{indent})"
        text.insert_lines(text.line_start(statement_start), [f"{indent}{variable} = {code}"])
        self.replace(Use(link.document, link.receiver), variable)

    def replace(self, old: Use, new: str) -> None:
        text = self._text(old.document)
        start, end = text.span(old.node)
        text.delete(start, end)
        text.insert(start, new)

    def replace_with_lines(self, old: Use, lines: Sequence[str]) -> None:
        """Replace an expression with one that has line breaks inside its brackets."""
        text = self._text(old.document)
        start, _ = text.span(old.node)
        self.replace(old, (text.newline + text.indent(start)).join(lines))

    def _text(self, document: Document) -> _Text:
        if document.path not in self._texts:
            self._texts[document.path] = _Text(document)
        return self._texts[document.path]

    def _cut_lines(self, text: _Text, start: int, end: int) -> tuple[tuple[str, ...], str]:
        """Delete the lines of a span, and return the comments above and after it."""
        first = text.start_of_comments(start)
        text.delete(first, text.next_line_start(end))
        above = text.text[first : text.line_start(start)].splitlines()
        return tuple(line.strip() for line in above), text.after(end).rstrip()

    def _cut_within_line(self, text: _Text, start: int, end: int) -> None:
        if not text.after(end).startswith("."):
            # Nothing of the chain is left on this line, so the line break before it goes too.
            code_end = len(text.text[:start].rstrip(" \t\r\n\\"))
            if "#" not in text.before(code_end):
                start = code_end
        text.delete(start, end)

    def _paste_within_line(
        self, link: Link, offset: int, pieces: Sequence[Piece], separator: str
    ) -> None:
        """Insert stages at an offset. Their comments go above the statement."""
        text = self._text(link.document)
        statement_start, _ = text.span(link.statement)
        for piece in pieces:
            comments = [*piece.comments_above, piece.comment_after.strip()]
            lines = [text.indent(statement_start) + comment for comment in comments if comment]
            text.insert_lines(text.line_start(statement_start), lines)
            text.insert(offset, _indented(text, piece, text.indent(offset)) + separator)

    def _readers_if_needless(self, statement: Use) -> list[Use] | None:
        """Return what must read `old` once `new = old` is deleted, or None if that has to stay."""
        target, source = _ends_of(statement)
        text = self._text(statement.document)
        _, end = text.span(statement.node)
        is_only_statement = len(getattr(statement.parent, "body", ())) == 1
        if not is_only_statement or not _ONLY_A_COMMENT.fullmatch(text.after(end)):
            return None
        if index.is_same(target.node, source.node):
            return []
        if not (isinstance(target.node, cst.Name) and isinstance(source.node, cst.Name)):
            return None
        for binding in uses.bindings_of(self._program, source):
            if binding.document is not source.document or binding.line >= source.line:
                return None
        readers = [use for use in uses.uses_of(self._program, target) if use != target]
        scope = source.document.scope_of(source.node)
        for reader in readers:
            if uses.is_binding(reader) or reader.document.scope_of(reader.node) is not scope:
                return None
        return readers

    def _bypass(self, deleted: dict[Use, list[Use]]) -> None:
        """Make the readers of deleted statements' variables read what those statements read."""
        names: dict[Use, str] = {}
        for statement, readers in deleted.items():  # They are in the order in which they run.
            _, source = _ends_of(statement)
            names.update(dict.fromkeys(readers, names.pop(source, source.code)))
        for reader, name in names.items():
            self.replace(reader, name)

    def _comments_of(self, statement: Use) -> tuple[tuple[str, ...], str]:
        """Return the comments that deleting a statement removes, other than its stages' own."""
        text = self._text(statement.document)
        start, end = text.span(statement.node)
        above = []
        if not text.before(start).strip():
            above = text.text[text.start_of_comments(start) : text.line_start(start)].splitlines()
        return tuple(line.strip() for line in above), text.after(end).rstrip()

    def _delete_statements(self, statements: list[Use]) -> None:
        """Delete statements, and each `if` that had nothing else in it."""
        deleted = {statement.node for statement in statements}
        filled = set()
        for statement in statements:
            document, text = statement.document, self._text(statement.document)
            block = document.enclosing(statement.node, cst.BaseSuite)
            owner = document.parent(block) if block else None
            start, end = text.span(statement.node)
            if block and deleted.issuperset(index.flatten(block)) and block not in filled:
                if isinstance(owner, cst.If) and _can_drop(document, owner):
                    text.delete(text.line_start(text.span(owner)[0]), text.next_line_start(end))
                    continue
                filled.add(block)
                text.delete(start, end + len(text.after(end)))
                text.delete(text.start_of_comments(start), text.line_start(start))
                text.insert(start, "pass")
            else:
                text.delete(text.start_of_comments(start), text.next_line_start(end))


def _can_drop(document: Document, branch: cst.If) -> bool:
    has_comment = isinstance(branch.body, cst.IndentedBlock) and branch.body.header.comment
    siblings = getattr(document.parent(branch), "body", None)
    is_alone = isinstance(siblings, Sequence) and len(siblings) == 1
    calls = index.find_all(branch.test, (cst.Call, cst.NamedExpr))
    return not (branch.orelse or has_comment or is_alone or calls)


def _ends_of(statement: Use) -> tuple[Use, Use]:
    """Return `new` and `old` for the statement `new = old.a().b()`."""
    assignment = as_assignment(statement.node)
    assert assignment
    target, value = assignment
    return statement.at(target), statement.at(split_chain(value)[0])


def _calls_of_plain_chain(statement: cst.CSTNode) -> list[cst.Call]:
    """Return the calls in `new = old.a().b()`, or none for any other kind of statement."""
    assignment = as_assignment(statement)
    if assignment is None:
        return []
    source, calls = split_chain(assignment[1])
    return calls if isinstance(source, cst.Name | cst.Attribute) else []


def _indented(text: _Text, piece: Piece, indent: str) -> str:
    """Return a stage's text for a line with another indentation."""
    if '"""' in piece.text or "'''" in piece.text or "\\" in piece.text:
        return piece.text  # A line may begin inside a string.
    first, *others = _NEWLINE.split(piece.text)
    others = [indent + line.removeprefix(piece.indent) if line else "" for line in others]
    return text.newline.join([first, *others])


def _lines(text: _Text, piece: Piece, indent: str, prefix: str) -> list[str]:
    code = indent + prefix + _indented(text, piece, indent) + piece.comment_after
    return [*(indent + comment for comment in piece.comments_above), code]
