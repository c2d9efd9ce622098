"""A whole source file, parsed so that it can be edited without disturbing its formatting.

`index.SourceFile` answers questions about single lines quickly. An edit needs more: every use of a
name in the file, and the file's exact text afterwards.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

import libcst as cst
from libcst import metadata

from tfleak.source import index

N = TypeVar("N", bound=cst.CSTNode)
# What can take a node's place: another node, several statements, or nothing.
Replacement = cst.CSTNode | cst.FlattenSentinel[cst.CSTNode] | cst.RemovalSentinel


class CannotEdit(Exception):
    """An edit cannot be made. The message is a clause that says why, with no full stop."""


class Document:
    """One file or notebook cell. It is immutable, and `edited` returns new text."""

    def __init__(self, path: str, text: str) -> None:
        """Parse `text`, which has the file's own line endings. Raise CannotEdit if that fails."""
        self.path = path
        self.text = text
        try:
            self.module = cst.parse_module(text)
            is_faithful = self.module.code == text
        except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError) as error:
            raise CannotEdit("tfleak cannot parse the source") from error
        if not is_faithful:
            raise CannotEdit("an edit would disturb the formatting of the source")
        self._wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)

    def position(self, node: cst.CSTNode) -> metadata.CodeRange:
        return self._wrapper.resolve(metadata.PositionProvider)[node]

    def line_of(self, node: cst.CSTNode) -> int:
        """Return the line on which a node starts."""
        return self.position(node).start.line

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        return self._parents.get(node)

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yield the nodes that contain this one, innermost first."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def enclosing(self, node: cst.CSTNode, kind: type[N] | tuple[type[N], ...]) -> N | None:
        """Return the innermost node of this kind that contains `node`."""
        return next((outer for outer in self.ancestors(node) if isinstance(outer, kind)), None)

    def find_all(self, kind: type[N] | tuple[type[N], ...]) -> list[N]:
        return [node for node in self._nodes if isinstance(node, kind)]

    def nodes_at(self, line: int, kind: type[N] | tuple[type[N], ...]) -> list[N]:
        """Return the nodes of this kind whose lines include this one, outermost first."""
        found = []
        for node in self.find_all(kind):
            position = self.position(node)
            if position.start.line <= line <= position.end.line:
                found.append(node)
        return found

    def calls_at(self, line: int, name: str) -> list[cst.Call]:
        """Return the calls of `name` or `x.name` that a frame on this line may be running.

        Each call in a chain spans the lines of those before it. So the calls that have their name
        on this line are preferred to those that merely include the line.
        """
        calls = [call for call in self.nodes_at(line, cst.Call) if index.called_name(call) == name]
        named_here = [call for call in calls if self.position(call.func).end.line == line]
        return named_here or calls

    def scope_of(self, node: cst.CSTNode) -> metadata.Scope | None:
        """Return the scope that a node is in, which knows each name's assignments and uses."""
        return self._wrapper.resolve(metadata.ScopeProvider).get(node)

    def imported_names(self, node: cst.CSTNode) -> Collection[str]:
        """Return the full names that an expression has through imports.

        After `import numpy as np`, both `np.zeros` and `np.zeros(3)` give "numpy.zeros".
        """
        scope = self.scope_of(node)
        names = scope.get_qualified_names_for(node) if scope else ()
        return {name.name for name in names if name.source is metadata.QualifiedNameSource.IMPORT}

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def edited(self, replacements: Mapping[cst.CSTNode, Replacement]) -> str:
        """Return the text with some nodes replaced. None of them may contain another."""
        return self.module.visit(_Replacer(replacements)).code

    @cached_property
    def _nodes(self) -> list[cst.CSTNode]:
        return list(index.walk(self.module))

    @cached_property
    def _parents(self) -> dict[cst.CSTNode, cst.CSTNode]:
        return {child: node for node in self._nodes for child in index.children(node)}


class _Replacer(cst.CSTTransformer):
    def __init__(self, replacements: Mapping[cst.CSTNode, Replacement]) -> None:
        super().__init__()
        self._replacements = replacements

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Replacement:  # type: ignore[override]
        return self._replacements.get(original_node, updated_node)
