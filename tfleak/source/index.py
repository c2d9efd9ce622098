"""Parses a source file on demand, and knows the lines and the parent of each node.

LibCST takes almost a millisecond for each line. So a file is first cut into its top-level
statements by a quick scan, and a statement is parsed only when a question concerns it.
"""

import bisect
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

N = TypeVar("N", bound=cst.CSTNode)

# The marks that decide whether the next line continues a statement.
_MARK = re.compile(r"""\\.|"{3}|'{3}|["'#\n()\[\]{}]""", re.DOTALL)
_NOT_A_START = re.compile(r"[\s#]|$|(?:else|elif|except|finally)\b")
_DEFINITION = re.compile(r"@|(?:def|class|async\s+def)\b")
# LibCST's parser is native code, and far deeper nesting than this would overflow its stack.
_DEEPEST_BRACKETS = 100
_LAYOUT_NODES = (
    cst.BaseParenthesizableWhitespace, cst.TrailingWhitespace, cst.EmptyLine, cst.Comma, cst.Dot,
    cst.LeftParen, cst.RightParen, cst.LeftSquareBracket, cst.RightSquareBracket,
    cst.LeftCurlyBrace, cst.RightCurlyBrace, cst.AssignEqual, cst.Colon, cst.Semicolon,
)  # fmt: skip


@dataclasses.dataclass
class _Chunk:
    """The lines of one top-level statement, with the comments that follow it."""

    first_line: int
    last_line: int
    bracket_depth: int = 0  # the deepest that it reaches


class SourceFile:
    """One file or notebook cell. A statement that cannot be parsed is treated as absent."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.lines = [line + "\n" for line in text.removesuffix("\n").split("\n")]
        self._chunks, self._lines_in_strings, self._continuation_lines = _scan(self.lines)
        self._chunk_starts = [chunk.first_line for chunk in self._chunks]
        self._parsed: dict[int, list[cst.BaseStatement]] = {}  # by the chunk's first line
        self._spans: dict[cst.CSTNode, tuple[int, int]] = {}
        self._parents: dict[cst.CSTNode, cst.CSTNode] = {}

    def text_of_line(self, line: int) -> str:
        """Return a line without its indentation, or "" if the file has no such line."""
        if not 1 <= line <= len(self.lines):
            return ""
        return self.lines[line - 1].strip()

    def begins_in_string(self, line: int) -> bool:
        return line in self._lines_in_strings

    def continues_statement(self, line: int) -> bool:
        """Return whether a line begins inside brackets or a string, or after a backslash."""
        return line in self._continuation_lines

    def statements(self, from_line: int = 1) -> Iterator[cst.BaseStatement]:
        """Yield the top-level statements, starting with the one that contains this line."""
        for chunk in self._chunks[self._chunk_index(from_line) :]:
            yield from self._parse(chunk)

    def statements_run_after(self, line: int) -> Iterator[cst.BaseStatement]:
        """Yield the top-level statements that begin after a line, other than definitions.

        Definitions are most of a long file, so they are not even parsed.
        """
        for chunk in self._chunks[self._chunk_index(line) + 1 :]:
            if not _DEFINITION.match(self.lines[chunk.first_line - 1]):
                yield from self._parse(chunk)

    def statements_matching(self, pattern: str) -> Iterator[cst.BaseStatement]:
        """Yield the top-level statements whose text matches a regular expression."""
        search = re.compile(pattern).search
        for chunk in self._chunks:
            if search(self._text_of(chunk)):
                yield from self._parse(chunk)

    def nodes_at(self, line: int, kind: type[N] | tuple[type[N], ...]) -> list[N]:
        """Return the nodes of this kind whose lines include this one, outermost first."""
        found = []
        pending: list[cst.CSTNode] = [*self._parse(self._chunks[self._chunk_index(line)])]
        while pending:
            node = pending.pop()
            if self.first_line(node) <= line <= self.last_line(node):
                if isinstance(node, kind):
                    found.append(node)
                pending += reversed(children(node))
        return found

    def function_at(self, line: int) -> cst.FunctionDef | None:
        """Return the innermost function that contains this line, or whose decorator does."""
        functions = self.nodes_at(line, cst.FunctionDef)
        return functions[-1] if functions else None

    def first_line(self, node: cst.CSTNode) -> int:
        """Return the line on which a node starts. A definition starts with its decorators."""
        if isinstance(node, cst.FunctionDef | cst.ClassDef) and node.decorators:
            return self._spans[node.decorators[0]][0]
        if isinstance(node, cst.IndentedBlock):  # it may start with such a definition
            return self.first_line(node.body[0])
        return self._spans[node][0]

    def last_line(self, node: cst.CSTNode) -> int:
        return self._spans[node][1]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        """Return the node that contains this one, or None for a top-level statement."""
        return self._parents.get(node)

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yield the nodes that contain this one, innermost first."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def _chunk_index(self, line: int) -> int:
        return max(bisect.bisect_right(self._chunk_starts, line) - 1, 0)

    def _text_of(self, chunk: _Chunk) -> str:
        return "".join(self.lines[chunk.first_line - 1 : chunk.last_line])

    def _parse(self, chunk: _Chunk) -> list[cst.BaseStatement]:
        if chunk.first_line not in self._parsed:
            self._parsed[chunk.first_line] = self._parse_anew(chunk)
        return self._parsed[chunk.first_line]

    def _parse_anew(self, chunk: _Chunk) -> list[cst.BaseStatement]:
        """Parse a chunk, and note each node's lines and parent. Return [] if that fails."""
        if chunk.bracket_depth > _DEEPEST_BRACKETS:
            return []
        try:
            module = cst.parse_module(self._text_of(chunk))
            positions = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
        except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError, KeyError):
            # LibCST raises the last two for chains of hundreds of operators or `elif` clauses.
            return []
        offset = chunk.first_line - 1
        for statement in module.body:
            for node in walk(statement):
                position = positions[node]
                last_line = position.end.line
                if position.end.column == 0 and last_line > position.start.line:
                    last_line -= 1  # the position includes the newline
                self._spans[node] = (position.start.line + offset, last_line + offset)
                for child in children(node):
                    self._parents[child] = node
        return list(module.body)


def _scan(lines: list[str]) -> tuple[list[_Chunk], set[int], set[int]]:
    """Return the top-level statements, the lines that begin in a string, and all continuations."""
    chunks = [_Chunk(1, 0)]
    in_strings = set()
    continuations = set()
    quote = ""
    depth = open_fields = 0
    is_continued = is_decorated = False
    for number, line in enumerate(lines, start=1):
        if quote:
            in_strings.add(number)
        if quote or depth or is_continued:
            continuations.add(number)
        elif not _NOT_A_START.match(line):
            if number > 1 and not is_decorated:
                chunks.append(_Chunk(number, number))
            is_decorated = line.startswith("@")
        chunk = chunks[-1]
        chunk.last_line = number
        is_continued = False
        if not quote:
            open_fields = 0
        for mark in _MARK.findall(line):
            if quote:
                open_fields += (mark == "{") - (mark == "}")
                # Since Python 3.12, the field of any f-string may go on over several lines.
                is_unterminated = mark == "\n" and len(quote) == 1 and open_fields <= 0
                if mark.startswith(quote) or is_unterminated:
                    quote = ""
            elif mark == "#":
                break
            elif mark[0] in "\"'":
                quote = mark
            elif mark in "([{":
                depth += 1
                chunk.bracket_depth = max(chunk.bracket_depth, depth)
            elif mark in ")]}":
                depth = max(depth - 1, 0)
            elif mark == "\\\n":
                is_continued = True
    return chunks, in_strings, continuations


class Sources:
    """The source files of one process, by their paths."""

    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts

    def __contains__(self, path: str) -> bool:
        return path in self._texts

    def drop(self, path: str) -> None:
        """Treat a file as empty from now on."""
        self._texts[path] = ""

    def file(self, path: str) -> SourceFile:
        """Return a file. It is empty if the agent could not read it."""
        return _cached_file(path, self._texts.get(path, ""))


# A job's processes and ranks share their files, and `forecast` reads a recording many times.
_cached_file = functools.lru_cache(maxsize=128)(SourceFile)


def children(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return a node's children without whitespace and punctuation, in the order of its fields.

    `CSTNode.children` would run a whole visitor, which is many times slower.
    """
    found = []
    for name in _field_names(node.__class__):
        field = getattr(node, name)
        for child in field if isinstance(field, list | tuple) else (field,):
            if _is_meaningful(child.__class__):
                found.append(child)
    return found


@functools.cache
def _field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if "whitespace" not in field.name]


@functools.cache
def _is_meaningful(kind: type) -> bool:
    return issubclass(kind, cst.CSTNode) and not issubclass(kind, _LAYOUT_NODES)


def walk(node: cst.CSTNode, skip: tuple[type, ...] = ()) -> Iterator[cst.CSTNode]:
    """Yield a node and then all that it contains, except nodes of the `skip` kinds and theirs."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        for child in reversed(children(current)):
            if not isinstance(child, skip):
                pending.append(child)


def find_all(
    node: cst.CSTNode, kind: type[N] | tuple[type[N], ...], skip: tuple[type, ...] = ()
) -> list[N]:
    """Return the nodes of this kind that `walk` yields."""
    return [found for found in walk(node, skip) if isinstance(found, kind)]


def flatten(suite: cst.BaseSuite) -> list[cst.CSTNode]:
    """Return a block's statements. LibCST groups simple ones by line, and this ungroups them."""
    statements: list[cst.CSTNode] = []
    for statement in suite.body:
        if isinstance(statement, cst.SimpleStatementLine):
            statements += statement.body
        else:
            statements.append(statement)
    return statements


def last_name(node: cst.CSTNode | None) -> str | None:
    """Return "c" for the expressions `c` and `a.b.c`, and None for any other kind."""
    if isinstance(node, cst.Name):
        return node.value
    if isinstance(node, cst.Attribute):
        return node.attr.value
    return None


def called_name(node: cst.CSTNode | None) -> str | None:
    """Return "c" for the calls `c()` and `a.b.c()`, and None for anything else."""
    return last_name(node.func) if isinstance(node, cst.Call) else None


def positional_arguments(call: cst.Call) -> list[cst.BaseExpression]:
    """Return a call's arguments up to the first that is starred or has a keyword."""
    arguments = []
    for argument in call.args:
        if argument.keyword or argument.star:
            break
        arguments.append(argument.value)
    return arguments


def keyword_argument(call: cst.Call, keyword: str) -> cst.BaseExpression | None:
    for argument in call.args:
        if argument.keyword and argument.keyword.value == keyword:
            return argument.value
    return None


def subscript_index(subscript: cst.Subscript) -> cst.BaseExpression | None:
    """Return `i` for `a[i]`, and None for a slice or several indexes."""
    element, *others = subscript.slice
    if others or not isinstance(element.slice, cst.Index):
        return None
    return element.slice.value


def is_same(one: cst.CSTNode | None, other: cst.CSTNode | None) -> bool:
    """Return whether two nodes are written alike, apart from whitespace and parentheses."""
    if one is None or other is None:
        return one is other
    return signature(one) == signature(other)


def signature(node: cst.CSTNode) -> tuple[tuple[type, str, int], ...]:
    """Return a hashable value that is equal for nodes that are written alike."""
    parts = []
    for part in walk(node):
        text = getattr(part, "value", "")
        parts.append((type(part), text if isinstance(text, str) else "", len(children(part))))
    return tuple(parts)
