"""Finds the name under which a file knows a module, and adds an import if it has none."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node

from tfleak.source.document import Document
from tfleak.source.edits import unused_name

_IMPORTS = (cst.Import, cst.ImportFrom)
_USUAL_ALIASES = {"tensorflow": "tf", "numpy": "np", "matplotlib.pyplot": "plt"}


@dataclass(frozen=True)
class ImportedName:
    """Source text for a module or one of its members, and the import that it still needs."""

    text: str
    missing_import: str | None = None

    def imported_into(self, path: str, text: str) -> str:
        """Return the edited text of a file with the import, if that was missing."""
        if self.missing_import is None:
            return text
        return with_import(Document(path, text), self.missing_import)


def existing_name(document: Document, full_name: str, at: cst.CSTNode) -> str | None:
    """Return how code at the node `at` can write `full_name` through the file's own imports.

    After `import numpy as np`, "numpy.random.rand" gives "np.random.rand".
    """
    scope = document.scope_of(at)
    if scope is None:
        return None
    spellings = []
    for name, imported in _imported_names(document):
        if full_name != imported and not full_name.startswith(imported + "."):
            continue
        meanings = {meaning.name for meaning in scope.get_qualified_names_for(name)}
        if meanings == {imported} and any(_has_run(document, bound, at) for bound in scope[name]):
            spellings.append(name + full_name.removeprefix(imported))
    return min(spellings, key=len, default=None)


def name_or_import(document: Document, module: str, member: str, at: cst.CSTNode) -> ImportedName:
    """Return how code at `at` can write a module's member, with a new import if it needs one.

    With an empty `member`, the name is that of the module itself.
    """
    suffix = f".{member}" if member else ""
    if text := existing_name(document, module + suffix, at):
        return ImportedName(text)
    alias = unused_name(document, [_USUAL_ALIASES.get(module, module.rpartition(".")[2])])
    text = f"import {module}" if alias == module else f"import {module} as {alias}"
    return ImportedName(alias + suffix, text)


def _imported_names(document: Document) -> Iterator[tuple[str, str]]:
    """Yield each name that an absolute import binds, with the full name of what it stands for."""
    statements: list[cst.Import | cst.ImportFrom] = document.find_all(_IMPORTS)
    for statement in statements:
        if isinstance(statement.names, cst.ImportStar):
            continue
        for alias in statement.names:
            imported = alias.evaluated_name
            if isinstance(statement, cst.Import):
                yield alias.evaluated_alias or imported, imported
            elif statement.module and not statement.relative:
                package = get_full_name_for_node(statement.module)
                yield alias.evaluated_alias or imported, f"{package}.{imported}"


def _has_run(document: Document, assignment: metadata.BaseAssignment, at: cst.CSTNode) -> bool:
    """Return whether an assignment is an import that always runs before the node `at`."""
    if not isinstance(assignment, metadata.ImportAssignment):
        return False
    line = document.parent(assignment.node)
    block = document.parent(line) if line else None
    is_earlier = document.line_of(assignment.node) <= document.line_of(at)
    return is_earlier and block is not None and block in document.ancestors(at)


def with_import(document: Document, statement: str) -> str:
    """Return the file's text with an import after those with which it begins."""
    module = document.module
    position = 0 if module.get_docstring() is None else 1
    while position < len(module.body) and _is_import(module.body[position]):
        position += 1
    before, after = module.body[:position], list(module.body[position:])
    new = cst.parse_statement(statement)
    if not before or not _is_import(before[-1]):
        if before:
            new = new.with_changes(leading_lines=[cst.EmptyLine()])
        if after and not after[0].leading_lines:
            after[0] = after[0].with_changes(leading_lines=[cst.EmptyLine()])
    return module.with_changes(body=[*before, new, *after]).code


def _is_import(statement: cst.BaseStatement) -> bool:
    if not isinstance(statement, cst.SimpleStatementLine):
        return False
    return all(isinstance(part, _IMPORTS) for part in statement.body)
