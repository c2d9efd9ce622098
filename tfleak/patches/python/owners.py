"""Checks that an attribute is reached only by its name, and not through the whole of its object."""

import libcst as cst

from tfleak.patches.program import Program
from tfleak.source import callers, definitions, index
from tfleak.source.flow import Flow, call_that_takes, is_only_tested
from tfleak.source.origins import Held
from tfleak.source.uses import Use, is_binding, is_variable, uses_of, where

# Library classes that read no attribute of a subclass's but their own. A layer or model does.
_PLAIN_BASES = ("object", "ABC", "Callback", "BaseHTTPRequestHandler", "Sequence", "PyDataset")


def why_exposed(program: Program, attribute: Use) -> str | None:
    """Return a clause if the object that has an attribute may be printed, saved or inspected."""
    node = attribute.document.enclosing(attribute.node, cst.ClassDef)
    owner = attribute.node.value if isinstance(attribute.node, cst.Attribute) else None
    if node is None or (owner and index.last_name(owner) != "self"):
        is_set_in_a_class = any(
            use.document.enclosing(use.node, cst.ClassDef) and is_binding(use)
            for use in uses_of(program, attribute)
        )
        return (
            None if is_set_in_a_class else f"tfleak cannot tell what `{attribute.code}` is part of"
        )

    instances = []
    for cls in _relatives(program, attribute.at(node)):
        assert isinstance(cls.node, cst.ClassDef)
        for base in cls.node.bases:
            is_own = _own_class(program, cls.at(base.value))
            if not is_own and index.last_name(base.value) not in _PLAIN_BASES:
                return f"`{cls.at(base.value).code}` may read or save `{attribute.code}`"
        instances += callers.callers_of(program, cls).calls
        selves = [
            cls.at(name) for name in index.find_all(cls.node, cst.Name) if name.value == "self"
        ]
        instances += [use for use in selves if is_variable(use) and not is_binding(use)]
    for end in Flow(program, map(Held, instances)).ends:
        if not _uses_only_names(end):
            return f"{where(program, end.use)} may read all of the object that has them"
    return None


def _own_class(program: Program, expression: Use) -> Use | None:
    found = definitions.resolve(program, expression.document, expression.node)
    return (
        Use(found.document, found.node) if found and isinstance(found.node, cst.ClassDef) else None
    )


def _relatives(program: Program, cls: Use) -> list[Use]:
    """Return a class, its subclasses, and the user's classes that any of those inherit from."""
    family = callers.subclasses_of(program, cls)
    for member in family:  # It grows while it is read.
        assert isinstance(member.node, cst.ClassDef)
        bases = [_own_class(program, member.at(base.value)) for base in member.node.bases]
        family += [base for base in bases if base and base not in family]
    return family


def _uses_only_names(end: Held) -> bool:
    """Return whether a use of an object reaches its attributes only by names in the source."""
    use, parent = end.use, end.use.parent
    if isinstance(parent, cst.Attribute):
        return not parent.attr.value.startswith("__") or parent.attr.value == "__init__"
    if isinstance(parent, cst.Arg):
        call = call_that_takes(use)
        called = index.called_name(call.node) if call else None
        is_for_keras = called in ("fit", "evaluate", "predict")
        return is_for_keras or called in ("super", "isinstance", "type", "len", "range")
    is_called = isinstance(parent, cst.Call) and parent.func is use.node
    return is_called or is_only_tested(use) or isinstance(parent, (cst.Subscript, cst.For))
