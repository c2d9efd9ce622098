"""Finds the code that a stage's arguments depend on, and so whether the stage can be moved."""

import re
from collections.abc import Iterable, Sequence

import libcst as cst
from libcst import metadata

from tfleak.patches.pipelines.flow import Link
from tfleak.patches.program import Program
from tfleak.source import definitions, index, purity, uses, writes
from tfleak.source.edits import find_argument
from tfleak.source.uses import Use

# The calls that give a size or a seed, and do nothing else.
_PURE_CALLS = ("len", "min", "max", "int", "round", "bool", "cardinality", "numpy")
_ARITHMETIC = (
    cst.BaseNumber, cst.BinaryOperation, cst.BaseBinaryOp, cst.UnaryOperation, cst.BaseUnaryOp,
    cst.Name,
)  # fmt: skip
_HAS_STATE = re.compile(
    r"random|dropout|py_func|numpy_function|\.print$|\.Variable$", re.IGNORECASE
)
_USES_SEEDS = re.compile(
    r"(tensorflow|keras|tf_keras)\.(?!.*stateless).*(random|shuffle|list_files)"
)


def reachable(program: Program, starts: Iterable[Use]) -> list[Use]:
    """Return every node of some code, and of the functions and values that it refers to."""
    found: dict[Use, None] = {}
    pending = list(starts)
    while pending:
        code = pending.pop()
        if code in found:
            continue
        for node in index.walk(code.node):
            found[code.at(node)] = None
            pending += _meanings(program, code.at(node))
    return list(found)


def _meanings(program: Program, use: Use) -> list[Use]:
    """Return each definition or value that a name or attribute can stand for."""
    if not (isinstance(use.node, cst.Attribute) or uses.is_variable(use)) or uses.is_binding(use):
        return []
    definition = definitions.resolve(program, use.document, use.node)
    if definition and not isinstance(definition.node, cst.Module):
        return [Use(definition.document, definition.node)]
    meanings = []
    for binding in _bindings(use):
        is_definition = isinstance(binding.node, cst.FunctionDef)
        value = binding.node if is_definition else uses.assigned_value(binding)
        if value:
            meanings.append(use.at(value))
    return meanings


def _bindings(use: Use) -> list[Use]:
    """Return the nodes that give a variable its values."""
    scope = use.document.scope_of(use.node)
    if scope is None or not isinstance(use.node, cst.Name):
        return []
    assignments = scope[use.node.value]
    return [use.at(one.node) for one in assignments if isinstance(one, metadata.Assignment)]


def state_in_other_runs(program: Program, link: Link) -> Use | None:
    """Return a random or stateful call that a stage's function makes only in some runs.

    A traced graph shows only the branches that were taken, and the function that was passed.
    """
    arguments = [Use(link.document, argument.value) for argument in link.call.args]
    outer = set(link.document.ancestors(link.call))
    alternatives = []
    for use in reachable(program, arguments):
        node = use.node
        if isinstance(node, cst.If | cst.IfExp):
            alternatives += [use.at(branch) for branch in (node.body, node.orelse) if branch]
        elif isinstance(node, cst.For | cst.Match | cst.Dict | cst.BooleanOperation):
            alternatives.append(use)
        elif isinstance(node, cst.Param) and use.document.enclosing(node, cst.FunctionDef) in outer:
            alternatives += _arguments_for(program, use)
        elif uses.is_variable(use) and len(_bindings(use)) > 1:
            alternatives.append(use)
    for use in reachable(program, alternatives):
        is_whole_name = not isinstance(use.parent, cst.Attribute)
        if isinstance(use.node, cst.Name | cst.Attribute) and is_whole_name:
            for name in use.document.imported_names(use.node):
                is_tensorflow = name.startswith(("tensorflow", "keras", "tf_keras"))
                if is_tensorflow and _HAS_STATE.search(name) and "stateless" not in name:
                    return use
    return None


def _arguments_for(program: Program, parameter: Use) -> list[Use]:
    """Return what the calls that have a function's name pass for one of its parameters."""
    function = parameter.document.enclosing(parameter.node, (cst.FunctionDef, cst.Lambda))
    if not isinstance(function, cst.FunctionDef):
        return []
    name = cst.ensure_type(parameter.node, cst.Param).name.value
    passed = []
    for document in program.documents_mentioning(function.name.value):
        for call in document.find_all(cst.Call):
            if index.called_name(call) != function.name.value:
                continue
            called = definitions.called_function(program, document, call)
            bound = definitions.bind_arguments(call, called) if called else None
            if bound is None:
                passed += [Use(document, argument.value) for argument in call.args]
            elif name in bound:
                passed.append(Use(document, bound[name].value))
    return passed


def has_pure_function(program: Program, link: Link) -> bool:
    """Return whether the source shows that the Python which a `map` or generator runs is pure."""
    parameter = {"map": "map_func", "from_generator": "generator"}.get(link.name)
    passed = find_argument(link.call, parameter, 0) if parameter else None
    found = definitions.resolve(program, link.document, passed.value) if passed else None
    if not found or not isinstance(found.node, cst.FunctionDef | cst.Lambda):
        return False
    function = Use(found.document, found.node)
    # The functions that these wrap are checked like any others that the code mentions.
    ignored = []
    for use in reachable(program, [function]):
        is_wrapper = index.called_name(use.node) in ("py_function", "numpy_function", "py_func")
        if is_wrapper or (isinstance(use.node, cst.Yield) and link.name == "from_generator"):
            ignored.append(use.node)
    return purity.why_impure(program, function, ignored=ignored) is None


def has_constant_arguments(program: Program, link: Link) -> bool:
    """Return whether a stage's arguments are arithmetic on numbers that are written out."""
    arguments = [Use(link.document, argument.value) for argument in link.call.args]
    for use in reachable(program, arguments):
        if uses.is_variable(use) and use.code not in ("True", "False", "None"):
            definition = definitions.resolve(program, use.document, use.node)
            if definition is None or writes.find_rebinding(program, use):
                return False
        elif not isinstance(use.node, _ARITHMETIC):
            return False
    return True


def has_no_side_effects(expression: cst.CSTNode) -> bool:
    """Return whether evaluating a size, a seed or a condition once more would change nothing."""
    if index.find_all(expression, (cst.NamedExpr, cst.Await, cst.Yield)):
        return False
    calls = index.find_all(expression, cst.Call)
    return all(index.called_name(call) in _PURE_CALLS for call in calls)


def variables_in(code: Use) -> list[Use]:
    """Return the variables that an expression reads, without those of its own lambdas."""
    inside = set(index.walk(code.node))
    found = []
    for name in index.find_all(code.node, cst.Name):
        use = code.at(name)
        if uses.is_variable(use) and not any(one.node in inside for one in _bindings(use)):
            found.append(use)
    return found


def means_the_same_at(variable: Use, place: Use) -> bool:
    """Return whether a variable's name stands for the same thing at another place."""
    name = variable.code
    here, there = variable.document.scope_of(variable.node), place.document.scope_of(place.node)
    if here is None or there is None:
        return False
    if name in ("True", "False", "None") or set(here[name]) == set(there[name]):
        return True
    meanings = here.get_qualified_names_for(name)
    is_local = any(one.source is metadata.QualifiedNameSource.LOCAL for one in meanings)
    if meanings and not is_local:
        return set(meanings) == set(there.get_qualified_names_for(name))
    return False


def may_change(program: Program, passed: Sequence[Use], needed: Sequence[Use]) -> bool:
    """Return whether running the code in `passed` may change the value of any of `needed`."""
    variables, attributes = set(), set()
    for use in needed:
        if isinstance(use.node, cst.Attribute):
            attributes.add(use.node.attr.value)
        elif uses.is_variable(use) and not use.document.imported_names(use.node):
            variables.add((use.code, uses.scope_that_owns(use)))

    def is_needed(use: Use) -> bool:
        if isinstance(use.node, cst.Attribute):
            return use.node.attr.value in attributes
        return uses.is_variable(use) and (use.code, uses.scope_that_owns(use)) in variables

    def is_changed(use: Use) -> bool:
        parent = use.parent
        if isinstance(parent, cst.Subscript) and parent.value is use.node:
            return is_changed(use.at(parent))
        if isinstance(parent, cst.Attribute) and use.code != "self":
            call = use.document.parent(parent)
            if isinstance(call, cst.Call) and call.func is parent:
                return parent.attr.value not in _PURE_CALLS
        return uses.is_binding(use)

    run = []
    for code in passed:
        if isinstance(code.node, cst.FunctionDef | cst.ClassDef):
            run.append(code.at(code.node.name))
        else:
            run += _with_called_functions(program, code)
    return any(is_needed(use) and is_changed(use) for use in run)


def find_use_of_seeds(program: Program, passed: Sequence[Use]) -> Use | None:
    """Return a call that sets TensorFlow's global seed, or takes the next seed in its sequence."""
    for code in passed:
        if isinstance(code.node, cst.FunctionDef | cst.ClassDef):
            continue
        for use in _with_called_functions(program, code):
            if not isinstance(use.node, cst.Call):
                continue
            names = use.document.imported_names(use.node.func)
            is_shuffle = index.called_name(use.node) == "shuffle" and not names
            if is_shuffle or any(map(_USES_SEEDS.match, names)):
                return use
    return None


def _with_called_functions(program: Program, code: Use) -> list[Use]:
    """Return every node of some code, and of the bodies of the user's functions that it calls."""
    blocks, found = [code], []
    for block in blocks:  # The list grows as calls are found.
        for node in index.walk(block.node):
            found.append(block.at(node))
            if not isinstance(node, cst.Call):
                continue
            called = definitions.resolve(program, block.document, node.func)
            if called and isinstance(called.node, cst.FunctionDef | cst.ClassDef):
                body = Use(called.document, called.node.body)
                if body not in blocks:
                    blocks.append(body)
    return found
