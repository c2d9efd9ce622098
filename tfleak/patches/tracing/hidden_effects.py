"""Finds the Python side effects of traced code that are not written as a call or an assignment.

`table[0]` may run the user's `__getitem__`, a loop uses up an iterator, and `log += [1]` changes a
list that has other names.
"""

from collections.abc import Callable

import libcst as cst

from tfleak.patches.program import Program
from tfleak.patches.tracing import changes
from tfleak.source import callers, definitions, index, writes
from tfleak.source.origins import origins_of, trail_of
from tfleak.source.uses import Use, bindings_of

IsTraced = Callable[[Use], bool]

# These run when an object is made, called or dropped, and never because its value is used.
_NOT_OPERATORS = ("__init__", "__post_init__", "__new__", "__call__", "__del__")
_ATTRIBUTE_HOOKS = ("__getattr__", "__getattribute__")


def special_methods(program: Program, value: Use) -> list[Use]:
    """Return the user's methods, such as `__getitem__`, that Python may run for this use."""
    methods = []
    for cls in _classes_of(program, value):
        assert isinstance(cls.node, cst.ClassDef)
        for node in index.flatten(cls.node.body):
            if not isinstance(node, cst.FunctionDef):
                continue
            name = node.name.value
            if isinstance(value.parent, cst.Attribute):
                may_run = name in _ATTRIBUTE_HOOKS
            else:
                is_special = name.startswith("__") and name.endswith("__")
                may_run = is_special and name not in _NOT_OPERATORS
            if may_run:
                methods.append(cls.at(node))
    return methods


def _classes_of(program: Program, value: Use) -> list[Use]:
    """Return the user's classes that a value or its items may have, and their base classes."""
    classes = []
    for origin in origins_of(program, value):
        use = origin.use
        if cls := class_of_self(use):
            classes += [cls, *callers.subclasses_of(program, cls)]
        made = use.node.elt if isinstance(use.node, cst.ListComp) else use.node
        if isinstance(made, cst.Call):
            classes += _class_named(program, use.at(made.func))
    for cls in classes:  # It grows while it is read.
        assert isinstance(cls.node, cst.ClassDef)
        for base in cls.node.bases:
            found = _class_named(program, cls.at(base.value))
            classes += [one for one in found if one not in classes]
    return classes


def _class_named(program: Program, name: Use) -> list[Use]:
    found = definitions.resolve(program, name.document, name.node)
    if found and isinstance(found.node, cst.ClassDef):
        return [Use(found.document, found.node)]
    return []


def class_of_self(origin: Use) -> Use | None:
    """Return the class of a method, if an origin is that method's parameter `self`."""
    if not isinstance(origin.parent, cst.Param) or origin.code != "self":
        return None
    method = changes.function_around(origin)
    return callers.class_of_method(method) if method else None


def is_shared_iterator(program: Program, value: Use, is_traced: IsTraced) -> bool:
    """Return whether a value may be an iterator or a file that outlives the trace."""
    for origin in origins_of(program, value):
        use = origin.use
        if isinstance(use.parent, cst.AsName):
            item = use.document.parent(use.parent)
            if isinstance(item, cst.WithItem):
                use = use.at(item.item)
        if not origin.layers and not is_traced(use) and _makes_iterator(program, use):
            return True
    return False


def _makes_iterator(program: Program, use: Use) -> bool:
    if writes.is_iterator(use) or index.called_name(use.node) == "as_numpy_iterator":
        return True
    callees = callers.callees_of(program, use) if isinstance(use.node, cst.Call) else []
    functions = [callee.node for callee in callees if isinstance(callee.node, cst.FunctionDef)]
    return any(index.find_all(node.body, cst.Yield, skip=changes.FUNCTIONS) for node in functions)


def is_shared_container(program: Program, variable: Use, is_traced: IsTraced) -> bool:
    """Return whether a local variable may name a list or an array that outlives the trace.

    The arguments of the traced function do not count, since TensorFlow converts or copies them.
    """
    for step in trail_of(program, variable):
        if isinstance(step.parent, cst.Param):
            is_shared = step.parent.default is step.node
        elif isinstance(step.node, cst.Name | cst.Attribute) and is_traced(step):
            is_shared = not all(map(is_traced, _declarations(program, step)))
        else:
            is_shared = False
        origins = origins_of(program, step) if is_shared else []
        if any(changes.may_be_array_or_container(program, origin) for origin in origins):
            return True
    return False


def _declarations(program: Program, use: Use) -> list[Use]:
    """Return the bindings of a variable, with the body of its function in place of a parameter."""
    found = []
    for binding in bindings_of(program, use):
        function = changes.function_around(binding)
        if function and isinstance(binding.parent, cst.Param):
            assert isinstance(function.node, changes.FUNCTIONS)
            binding = function.at(function.node.body)
        found.append(binding)
    return found
