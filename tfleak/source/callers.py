"""Lists all that a call may run, and all the calls that may run a function.

`definitions.py` answers only where there is one possibility. An argument about every run needs
every possibility, so a method is matched here by its name alone if its object is not known.
"""

import re
from dataclasses import dataclass

import libcst as cst

from tfleak.source import definitions, index
from tfleak.source.uses import Sources, Use, is_binding, string_value, uses_of, uses_of_attribute

# These decorators hand a function its arguments, and its caller the result.
_TRANSPARENT_DECORATOR = re.compile(
    r"staticmethod|classmethod|functools\.(lru_)?cache|tensorflow\.(compat\.v\d\.)?function"
)
_PROPERTIES = ("property", "cached_property")
_CACHE_METHODS = ("cache_info", "cache_clear")


@dataclass(frozen=True)
class Callers:
    """The expressions that run a function: its calls, or the reads of a property."""

    calls: list[Use]
    is_complete: bool  # No code that is out of sight, such as a library's, can call it.


def callers_of(sources: Sources, function: Use) -> Callers:
    """Return the callers of a `def`, or the calls that make an instance of a `class`."""
    node = function.node
    if isinstance(node, cst.ClassDef):
        return _makers_of(sources, function)
    if not isinstance(node, cst.FunctionDef):
        return Callers([], is_complete=False)
    owner = class_of_method(function)
    name = node.name.value
    if owner and name == "__init__":
        makers = _makers_of(sources, owner)
        by_subclasses = [
            call
            for call in _calls_among(uses_of_attribute(sources, name)).calls
            if _is_in_subclass(sources, call, owner)
        ]
        return Callers(makers.calls + by_subclasses, makers.is_complete)

    mentions = uses_of_attribute(sources, name) if owner else _mentions(sources, function)
    if any(decorator in _PROPERTIES for decorator in decorator_names(node)):
        return Callers([use for use in mentions if not is_binding(use)], is_complete=True)
    found = _calls_among(mentions)
    # Python calls special methods, and a library's class calls those that override its own.
    may_be_hook = owner and (name.startswith("__") or name == "call" or not found.calls)
    return Callers(found.calls, found.is_complete and is_transparent(function) and not may_be_hook)


def callees_of(sources: Sources, call: Use) -> list[Use]:
    """Return each `def` or `class` of the user's that a call may run. It may be none of them."""
    assert isinstance(call.node, cst.Call)
    function = call.node.func
    found = definitions.resolve(sources, call.document, function)
    if found and isinstance(found.node, (cst.FunctionDef, cst.ClassDef)):
        return [Use(found.document, found.node)]
    if not isinstance(function, cst.Attribute) or call.document.imported_names(function):
        return []
    methods = []
    for document in sources.documents_mentioning(function.attr.value):
        for node in document.find_all(cst.FunctionDef):
            if node.name.value == function.attr.value and class_of_method(Use(document, node)):
                methods.append(Use(document, node))
    return methods


def parameter_for(function: Use, call: cst.Call, argument: cst.Arg) -> cst.Param | None:
    """Return the named parameter of a `def` that an argument is passed as, if that is known."""
    assert isinstance(function.node, cst.FunctionDef)
    declared = function.node.params
    positional = [*declared.posonly_params, *declared.params]
    if argument.keyword:
        named = {param.name.value: param for param in (*positional, *declared.kwonly_params)}
        return named.get(argument.keyword.value)
    position = call.args.index(argument)
    if position >= len(index.positional_arguments(call)):
        return None
    passes_self = index.last_name(call.args[0].value) == "self" and is_called_on_class(
        function, call
    )
    if takes_instance(function) and not passes_self:
        position += 1
    return positional[position] if position < len(positional) else None


def is_called_on_class(method: Use, call: cst.Call) -> bool:
    """Return whether a call has the form `Class.method(...)`."""
    owner = class_of_method(method)
    if owner is None or not isinstance(call.func, cst.Attribute):
        return False
    assert isinstance(owner.node, cst.ClassDef)
    return index.last_name(call.func.value) == owner.node.name.value


def takes_instance(function: Use) -> bool:
    """Return whether a `def`'s first parameter is its instance or its class."""
    assert isinstance(function.node, cst.FunctionDef)
    is_static = "staticmethod" in decorator_names(function.node)
    return class_of_method(function) is not None and not is_static


def class_of_method(function: Use) -> Use | None:
    """Return the class in whose own body a node is."""
    outer = function.document.enclosing(function.node, (cst.ClassDef, cst.FunctionDef))
    return function.at(outer) if isinstance(outer, cst.ClassDef) else None


def method_named(cls: Use, name: str) -> Use | None:
    assert isinstance(cls.node, cst.ClassDef)
    for statement in index.flatten(cls.node.body):
        if isinstance(statement, cst.FunctionDef) and statement.name.value == name:
            return cls.at(statement)
    return None


def decorator_names(node: cst.FunctionDef | cst.ClassDef) -> list[str | None]:
    expressions = [decorator.decorator for decorator in node.decorators]
    return [index.called_name(found) or index.last_name(found) for found in expressions]


def is_transparent(function: Use) -> bool:
    """Return whether a call reaches a function's body as it is written, despite its decorators."""
    assert isinstance(function.node, cst.FunctionDef)
    for decorator in function.node.decorators:
        names = function.document.imported_names(decorator.decorator)
        if not names:
            names = [index.last_name(decorator.decorator) or ""]
        if not all(map(_TRANSPARENT_DECORATOR.fullmatch, names)):
            return False
    return True


def record_fields(sources: Sources, call: Use) -> list[str] | None:
    """Return the fields, in order, if a call makes a dataclass, named tuple or namespace."""
    assert isinstance(call.node, cst.Call)
    if "types.SimpleNamespace" in call.document.imported_names(call.node):
        return []
    found = definitions.resolve(sources, call.document, call.node.func)
    node = found.node if found else None
    if found and isinstance(node, cst.ClassDef):
        bases = [index.last_name(base.value) for base in node.bases]
        is_dataclass = "dataclass" in decorator_names(node) and not bases
        has_own_constructor = method_named(Use(found.document, node), "__init__")
        if (is_dataclass or bases == ["NamedTuple"]) and not has_own_constructor:
            annotated = [
                part for part in index.flatten(node.body) if isinstance(part, cst.AnnAssign)
            ]
            return [index.last_name(part.target) or "" for part in annotated]
    if isinstance(node, cst.Call) and index.called_name(node) == "namedtuple" and node.args[1:]:
        names = [string_value(text) for text in index.find_all(node.args[1], cst.SimpleString)]
        return " ".join(filter(None, names)).replace(",", " ").split() or None
    return None


def subclasses_of(sources: Sources, cls: Use) -> list[Use]:
    """Return a class, and then each class of the user's that inherits from it."""
    family = [cls]
    for member in family:  # It grows while it is read.
        for use in _mentions(sources, member):
            child = use.document.parent(use.parent) if isinstance(use.parent, cst.Arg) else None
            if isinstance(child, cst.ClassDef) and use.at(child) not in family:
                family.append(use.at(child))
    return family


def _mentions(sources: Sources, definition: Use) -> list[Use]:
    assert isinstance(definition.node, (cst.FunctionDef, cst.ClassDef))
    return uses_of(sources, definition.at(definition.node.name))


def _makers_of(sources: Sources, cls: Use) -> Callers:
    mentions = []
    for member in subclasses_of(sources, cls):
        for use in _mentions(sources, member):
            is_base = isinstance(use.parent, cst.Arg) and isinstance(
                use.document.parent(use.parent), cst.ClassDef
            )
            is_annotation = use.document.enclosing(use.node, cst.Annotation)
            if not (is_base or is_annotation or isinstance(use.parent, cst.Attribute)):
                mentions.append(use)
    return _calls_among(mentions)


def _is_in_subclass(sources: Sources, call: Use, cls: Use) -> bool:
    outer = call.document.enclosing(call.node, cst.ClassDef)
    return outer is not None and call.at(outer) in subclasses_of(sources, cls)[1:]


def _calls_among(mentions: list[Use]) -> Callers:
    calls, is_complete = [], True
    for use in mentions:
        parent = use.parent
        if isinstance(parent, cst.Call) and parent.func is use.node:
            calls.append(use.at(parent))
        elif not is_binding(use) and index.last_name(parent) not in _CACHE_METHODS:
            is_complete = False
    return Callers(calls, is_complete)
