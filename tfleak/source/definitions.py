"""Finds the `def` or `class` that an expression refers to, in any of the user's files.

An answer is given only where the source leaves one possibility. A name that is assigned twice, or
a method that a subclass overrides, has no definition.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node

from tfleak.source import index
from tfleak.source.document import Document

# Aliases and imports are followed this far, so that circular ones end.
_MAX_STEPS = 12


class Files(Protocol):
    """The user's source files, by path."""

    @property
    def texts(self) -> Mapping[str, str]: ...

    def document(self, path: str) -> Document: ...

    def documents_mentioning(self, word: str) -> Iterator[Document]: ...


@dataclass(frozen=True)
class Definition:
    """What a name stands for: a `def`, a `class`, a module, or the value that it is assigned."""

    document: Document
    node: cst.CSTNode
    is_bound: bool = False  # It is a method, reached through an instance.


def called_function(files: Files, document: Document, call: cst.Call) -> Definition | None:
    """Return the user's `def` that a call runs. The caller must look at its decorators."""
    found = resolve(files, document, call.func)
    return found if found and isinstance(found.node, cst.FunctionDef) else None


def resolve(
    files: Files, document: Document, node: cst.CSTNode, steps: int = _MAX_STEPS
) -> Definition | None:
    """Follow a name or attribute to what it stands for. Any other expression stands for itself.

    The result can be a `cst.Param`. Return None for anything in a library.
    """
    if steps == 0:
        return None
    if isinstance(node, cst.Name):
        scope = document.scope_of(node)
        return _resolve_name(files, document, scope, node.value, steps - 1) if scope else None
    if not isinstance(node, cst.Attribute):
        return Definition(document, node)
    owner = resolve(files, document, node.value, steps - 1)
    name = node.attr.value
    if owner is None:
        paths = {find_module(files, document, full) for full in document.imported_names(node)}
        return _module(files, paths.pop()) if len(paths) == 1 else None
    if isinstance(owner.node, cst.Module):
        return _member_of_module(files, owner.document, name, steps - 1)
    if isinstance(owner.node, cst.ClassDef):
        return _member_of_class(files, owner, name, steps - 1, is_instance=False)
    if cls := _class_of(files, owner, steps - 1):
        return _member_of_class(files, cls, name, steps - 1, is_instance=True)
    return None


def bind_arguments(call: cst.Call, function: Definition) -> dict[str, cst.Arg] | None:
    """Map each parameter to the argument that a call passes, or return None if `*` hides that."""
    assert isinstance(function.node, cst.FunctionDef | cst.Lambda)
    parameters = function.node.params
    names = [param.name.value for param in (*parameters.posonly_params, *parameters.params)]
    if function.is_bound:
        names = names[1:]
    bound = {}
    for position, argument in enumerate(call.args):
        if argument.star or (not argument.keyword and position >= len(names)):
            return None
        bound[argument.keyword.value if argument.keyword else names[position]] = argument
    return bound


def _resolve_name(
    files: Files, document: Document, scope: metadata.Scope, name: str, steps: int
) -> Definition | None:
    assignments = list(scope[name])
    if len(assignments) != 1 or not isinstance(assignments[0], metadata.Assignment):
        return None
    node = assignments[0].node
    if isinstance(node, cst.Import | cst.ImportFrom):
        return _resolve_import(files, document, node, name, steps)
    if isinstance(node, cst.FunctionDef | cst.ClassDef | cst.Param):
        return Definition(document, node)
    value = assigned_value(document, node)
    return resolve(files, document, value, steps) if value else None


def assigned_value(document: Document, target: cst.CSTNode) -> cst.BaseExpression | None:
    """Return the expression that a statement assigns to a target: `2` for `b` in `a, b = 1, 2`."""
    parent = document.parent(target)
    outer = document.parent(parent) if parent else None
    if isinstance(parent, cst.AnnAssign) and parent.target is target:
        return parent.value
    if isinstance(parent, cst.AssignTarget) and isinstance(outer, cst.Assign):
        return outer.value
    if isinstance(parent, cst.Element) and isinstance(outer, cst.Tuple | cst.List):
        values = assigned_value(document, outer)
        if isinstance(values, cst.Tuple | cst.List):
            elements = [*outer.elements, *values.elements]
            if all(isinstance(element, cst.Element) for element in elements):
                pairs = dict(zip(outer.elements, values.elements, strict=False))
                return pairs[parent].value if parent in pairs else None
    return None


# Modules


def _resolve_import(
    files: Files, document: Document, statement: cst.Import | cst.ImportFrom, name: str, steps: int
) -> Definition | None:
    if isinstance(statement.names, cst.ImportStar):
        return None
    for alias in statement.names:
        if (alias.evaluated_alias or alias.evaluated_name) != name:
            continue
        if isinstance(statement, cst.Import):
            return _module(files, find_module(files, document, alias.evaluated_name))
        package = "." * len(statement.relative)
        if statement.module:
            package += f"{get_full_name_for_node(statement.module)}."
        if path := find_module(files, document, package + alias.evaluated_name):
            return _module(files, path)
        if path := find_module(files, document, package + "__init__") or find_module(
            files, document, package.removesuffix(".")
        ):
            return _member_of_module(files, files.document(path), alias.evaluated_name, steps)
    return None


def find_module(files: Files, importer: Document, name: str) -> str | None:
    """Return the path of the one file of the user's that a dotted name can refer to."""
    absolute = name.lstrip(".")
    stem = os.sep + absolute.replace(".", os.sep)
    if absolute != name:
        folder = importer.path
        for _ in range(len(name) - len(absolute)):
            folder = os.path.dirname(folder)
        stem = folder + stem
    endings = (f"{stem}.py", os.path.join(stem, "__init__.py"))
    paths = [path for path in files.texts if path.endswith(endings)]
    return paths[0] if len(paths) == 1 else None


def _module(files: Files, path: str | None) -> Definition | None:
    if path is None:
        return None
    document = files.document(path)
    return Definition(document, document.module)


def _member_of_module(files: Files, module: Document, name: str, steps: int) -> Definition | None:
    scope = module.scope_of(module.module)
    if scope is None or steps <= 0:
        return None
    for document, attribute in attribute_stores(files, name):
        if document.imported_names(attribute.value):
            return None  # Another file may replace it.
    if name not in scope and os.path.basename(module.path) == "__init__.py":
        return _module(files, find_module(files, module, "." + name))
    return _resolve_name(files, module, scope, name, steps - 1)


# Classes


def attribute_stores(files: Files, name: str) -> list[tuple[Document, cst.Attribute]]:
    """Return each place where an attribute with this name, of any object, is set or deleted."""
    stores = []
    for document in files.documents_mentioning(name):
        for attribute in document.find_all(cst.Attribute):
            if attribute.attr.value == name and is_target(document, attribute):
                stores.append((document, attribute))
    return stores


def is_target(document: Document, node: cst.CSTNode) -> bool:
    """Return whether an expression is assigned to or deleted, and not only read."""
    parent = document.parent(node)
    if isinstance(parent, cst.Element | cst.StarredElement | cst.Tuple | cst.List):
        return is_target(document, parent)
    if isinstance(parent, cst.AsName):
        return True
    return getattr(parent, "target", None) is node


def _class_of(files: Files, value: Definition, steps: int) -> Definition | None:
    """Return the class of `self`, or of the result of a call such as `Trainer()`."""
    document, node = value.document, value.node
    if isinstance(node, cst.Call):
        found = resolve(files, document, node.func, steps)
        return found if found and isinstance(found.node, cst.ClassDef) else None
    cls = document.enclosing(node, cst.ClassDef)
    if cls and isinstance(node, cst.Param) and node.name.value == "self":
        return Definition(document, cls)
    return None


def _member_of_class(
    files: Files, cls: Definition, name: str, steps: int, is_instance: bool
) -> Definition | None:
    """Return a method, or the value of an attribute that the class sets in only one place."""
    family = _family(files, cls)
    members = []
    for document, node in family:
        for statement in index.flatten(node.body):
            if isinstance(statement, cst.FunctionDef) and statement.name.value == name:
                members.append(Definition(document, statement, _binds(statement, is_instance)))
            elif isinstance(statement, cst.Assign | cst.AnnAssign):
                targets = index.find_all(statement, cst.Name)
                if any(found.value == name and is_target(document, found) for found in targets):
                    return None  # A dataclass's constructor can give it another value.
    stores = []
    for document, attribute in attribute_stores(files, name):
        owner = (document, document.enclosing(attribute, cst.ClassDef))
        if index.last_name(attribute.value) != "self":
            return None
        if owner in family:
            stores.append((document, attribute))
    if len(members) + len(stores) != 1:
        return None
    if members:
        return members[0]
    document, attribute = stores[0]
    value = assigned_value(document, attribute)
    return resolve(files, document, value, steps) if value and steps > 0 else None


def _binds(method: cst.FunctionDef, is_instance: bool) -> bool:
    """Return whether a call of the method passes its first parameter implicitly."""
    decorators = {index.last_name(decorator.decorator) for decorator in method.decorators}
    return "classmethod" in decorators or (is_instance and "staticmethod" not in decorators)


def _family(files: Files, cls: Definition) -> list[tuple[Document, cst.ClassDef]]:
    """Return a class with all of the user's classes that are related to it by inheritance."""
    assert isinstance(cls.node, cst.ClassDef)
    family = [(cls.document, cls.node)]
    for document, node in family:  # It grows while it is read.
        relatives = _bases(files, document, node)
        for other in files.documents_mentioning(node.name.value):
            for child in other.find_all(cst.ClassDef):
                if (document, node) in _bases(files, other, child):
                    relatives.append((other, child))
        family += [relative for relative in dict.fromkeys(relatives) if relative not in family]
    return family


def _bases(
    files: Files, document: Document, cls: cst.ClassDef
) -> list[tuple[Document, cst.ClassDef]]:
    bases = []
    for base in cls.bases:
        found = resolve(files, document, base.value)
        if found and isinstance(found.node, cst.ClassDef):
            bases.append((found.document, found.node))
    return bases
