"""Finds every place in a program that reads or sets a variable or an attribute.

The search errs on the side of finding too much. Types are not known, so an attribute is found by
its name on any object.
"""

import os
from dataclasses import dataclass
from typing import Protocol

import libcst as cst
from libcst import metadata

from tfleak.source import definitions, index
from tfleak.source.document import CannotEdit, Document

# Built-in functions that can reach any variable without naming it.
_REACH_GLOBALS = ("eval", "exec", "globals")
_REACH_LOCALS = ("eval", "exec", "locals")
_REACH_ATTRIBUTES = ("getattr", "setattr", "hasattr", "delattr", "attrgetter", "methodcaller")


class Sources(definitions.Files, Protocol):
    """All the files of a program."""

    def location(self, document: Document, line: int) -> str: ...


class Untraceable(CannotEdit):
    """The program may use something in a way that its source does not show."""


@dataclass(frozen=True)
class Use:
    """A node, with the file that it is in."""

    document: Document
    node: cst.CSTNode

    @property
    def parent(self) -> cst.CSTNode | None:
        return self.document.parent(self.node)

    @property
    def line(self) -> int:
        return self.document.line_of(self.node)

    @property
    def code(self) -> str:
        return self.document.code(self.node)

    def at(self, node: cst.CSTNode) -> "Use":
        """Return another node of the same file."""
        return Use(self.document, node)


def where(sources: Sources, use: Use) -> str:
    """Return a node's place as the user knows it, such as "train.py:7"."""
    return sources.location(use.document, use.line)


def uses_of(sources: Sources, use: Use) -> list[Use]:
    """Return each mention of the same variable or attribute as a Name or Attribute node.

    They include those that set it: see `is_binding`. Raise Untraceable if there may be others.
    """
    use = _in_own_module(sources, use) or use
    node = use.node
    if isinstance(node, cst.Attribute):
        return uses_of_attribute(sources, node.attr.value)
    assert isinstance(node, cst.Name)
    scope = scope_that_owns(use)
    if isinstance(scope, metadata.ClassScope):
        return uses_of_attribute(sources, node.value)
    found = _uses_in_scope(sources, use.document, node.value, scope)
    if isinstance(scope, metadata.GlobalScope):
        found += _uses_from_other_files(sources, use.document, node.value)
    return found


def uses_of_attribute(sources: Sources, name: str) -> list[Use]:
    """Return each mention of an attribute on any object, and of that name in a class's body."""
    found = []
    for document in sources.documents_mentioning(name):
        for call in document.find_all(cst.Call):
            is_named = any(string_value(argument.value) == name for argument in call.args)
            if is_named and index.called_name(call) in _REACH_ATTRIBUTES:
                place = where(sources, Use(document, call))
                raise Untraceable(f"{place} looks `{name}` up by its name")
        for attribute in document.find_all(cst.Attribute):
            if attribute.attr.value == name:
                found.append(Use(document, attribute))
        for use in _variables_named(document, name):
            if isinstance(scope_that_owns(use), metadata.ClassScope):
                found.append(use)
    return found


def is_binding(use: Use) -> bool:
    """Return whether a mention sets or deletes its variable, attribute or item. `x += 1` does."""
    node, parent = use.node, use.parent
    match parent:
        case cst.Element() | cst.StarredElement() | cst.Tuple() | cst.List():
            return is_binding(use.at(parent))
        case cst.AssignTarget() | cst.Del() | cst.AsName() | cst.ImportAlias() | cst.NameItem():
            return True
        case cst.AnnAssign() | cst.AugAssign() | cst.For() | cst.CompFor() | cst.NamedExpr():
            return parent.target is node
        case cst.Param() | cst.FunctionDef() | cst.ClassDef() | cst.MatchAs() | cst.MatchStar():
            return parent.name is node
    return False


def bindings_of(sources: Sources, use: Use) -> list[Use]:
    """Return the mentions that give a variable or attribute a value."""
    no_value = (cst.Del, cst.NameItem)
    return [
        other
        for other in uses_of(sources, use)
        if is_binding(other) and other.document.enclosing(other.node, no_value) is None
    ]


def assigned_value(use: Use) -> cst.BaseExpression | None:
    """Return `value` for the mention of `x` in `x = value`, or in `x, y = value, other`."""
    return definitions.assigned_value(use.document, use.node)


def is_variable(use: Use) -> bool:
    """Return whether a node is a Name that is neither a keyword nor the part after a dot."""
    parent = use.parent
    if isinstance(parent, cst.Attribute) and parent.attr is use.node:
        return False
    if isinstance(parent, cst.Arg) and parent.keyword is use.node:
        return False
    if isinstance(parent, cst.ImportFrom):
        return False
    return isinstance(use.node, cst.Name)


def scope_that_owns(use: Use) -> metadata.Scope:
    """Return the scope of the variable that a Name means. A built-in name counts as global."""
    assert isinstance(use.node, cst.Name)
    nodes = (use.node, *use.document.ancestors(use.node))
    scope = next(found for found in map(use.document.scope_of, nodes) if found is not None)
    for assignment in scope[use.node.value]:
        if not isinstance(assignment.scope, metadata.BuiltinScope):
            return assignment.scope
    return scope.globals


def string_value(node: cst.CSTNode | None) -> str | None:
    """Return the text of a plain string literal, or None for any other node."""
    value = node.evaluated_value if isinstance(node, cst.SimpleString) else None
    return value if isinstance(value, str) else None


def _in_own_module(sources: Sources, use: Use) -> Use | None:
    """Return the variable that an imported name stands for, if one of the user's files sets it."""
    imported = use.document.imported_names(use.node)
    if len(imported) != 1:
        return None
    module, _, name = next(iter(imported)).rpartition(".")
    path = definitions.find_module(sources, use.document, module) if module.strip(".") else None
    if path is None:
        return None
    for variable in _variables_named(sources.document(path), name):
        is_global = isinstance(scope_that_owns(variable), metadata.GlobalScope)
        if is_global and assigned_value(variable):
            return variable
    return None


def _variables_named(document: Document, name: str) -> list[Use]:
    named = (Use(document, node) for node in document.find_all(cst.Name) if node.value == name)
    return [use for use in named if is_variable(use)]


def _uses_in_scope(
    sources: Sources, document: Document, name: str, scope: metadata.Scope
) -> list[Use]:
    for call in document.find_all(cst.Call):
        function = call.func.value if isinstance(call.func, cst.Name) else None
        reaches_locals = function in _REACH_LOCALS or (function == "vars" and not call.args)
        reaches_globals = function in _REACH_GLOBALS and isinstance(scope, metadata.GlobalScope)
        if reaches_globals or (reaches_locals and _sees_as_local(Use(document, call), name, scope)):
            place = where(sources, Use(document, call))
            raise Untraceable(f"`{function}` at {place} can reach any variable")
    named = _variables_named(document, name)
    for use in named:
        # LibCST gives such a variable to the comprehension, and Python to the scope around it.
        is_walrus = isinstance(use.parent, cst.NamedExpr) and is_binding(use)
        if is_walrus and document.enclosing(use.node, cst.BaseComp):
            raise Untraceable(f"a comprehension at {where(sources, use)} sets `{name}`")
    return [use for use in named if scope_that_owns(use) is scope]


def _sees_as_local(call: Use, name: str, scope: metadata.Scope) -> bool:
    """Return whether `locals()` at a call may have a variable, even as part of a closure."""
    inner = call.document.scope_of(call.node)
    if inner is None or inner is scope:
        return True
    is_visible = any(assignment.scope is scope for assignment in inner[name])
    return is_visible and not isinstance(scope, metadata.GlobalScope)


def _uses_from_other_files(sources: Sources, home: Document, name: str) -> list[Use]:
    """Return the mentions of a module's global in the files that may import it."""
    folder, file = os.path.split(home.path)
    module = os.path.basename(folder) if file == "__init__.py" else file.removesuffix(".py")
    found = []
    for document in sources.documents_mentioning(name):
        if document.path == home.path:
            continue
        if module in document.text or "__main__" in document.text or "from ." in document.text:
            for attribute in document.find_all(cst.Attribute):
                if attribute.attr.value == name and document.imported_names(attribute.value):
                    found.append(Use(document, attribute))
        local_names = set()
        if document.find_all(cst.ImportStar):
            local_names.add(name)
        for use in _variables_named(document, name):
            alias = use.parent
            if isinstance(alias, cst.ImportAlias):
                local_names.add(alias.evaluated_alias or name)
        for local_name in sorted(local_names):
            named = _variables_named(document, local_name)
            for scope in dict.fromkeys(map(scope_that_owns, named)):
                uses = _uses_in_scope(sources, document, local_name, scope)
                imports = [use for use in uses if document.enclosing(use.node, cst.ImportAlias)]
                if imports or isinstance(scope, metadata.GlobalScope):
                    found += [use for use in uses if use not in imports]
    return found
