"""Lets one trace of a function serve arguments of many shapes.

The patch sets `reduce_retracing`, and not an `input_signature`. A signature makes a call fail, or
converts its argument, if it has another rank or dtype than those that the recorded run saw.
"""

from dataclasses import replace

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.tracing import changes, reuse
from tfleak.patches.tracing.api import tensorflow_name
from tfleak.patches.tracing.editor import Editor, call
from tfleak.patches.tracing.traced import Traced, decorator_of, functions_behind, wrapped_by
from tfleak.source import index
from tfleak.source.document import CannotEdit
from tfleak.source.edits import with_argument
from tfleak.source.flow import call_that_takes, function_name
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use, where

_READ_STATIC_SHAPE = ("get_shape", "unstack", "int_shape", "ensure_shape", "set_shape", "squeeze")
_TAKE_SIZES = ("reshape", "range", "zeros", "ones", "fill", "tile", "broadcast_to", "eye")


def relax_shapes(traced: Traced, option: str | None) -> Candidate:
    """Return the patch that sets `option`, which is this version's name for `reduce_retracing`."""
    if option is None:
        raise CannotEdit("the function already relaxes its shapes")
    wrapper = _find_wrapper(traced)
    editor = Editor(wrapper.document)

    def add_option(node: cst.BaseExpression) -> cst.Call:
        old = node if isinstance(node, cst.Call) else cst.Call(node)
        return with_argument(old, option, None, "True")

    editor.change(wrapper.node, add_option)
    risk = None
    for use in static_shape_reads(traced.program, traced.function):
        if use.document is wrapper.document and _make_dynamic(editor, use):
            continue
        risk = risk or (
            f"`{use.code}` at {where(traced.program, use)} reads a shape while tracing, when a size"
            " that varies will be unknown."
        )
    risk = risk or traced.find_risk_of_reuse()
    return Candidate(
        summary=f"Set `{option}=True` for {traced.name} at {where(traced.program, wrapper)}.",
        texts=editor.texts(),
        argument=None
        if risk
        else f"The function needs no shape while tracing. It {reuse.ARGUMENT}.",
        risk=risk,
    )


def relax_shapes_too(patch: Candidate, traced: Traced, option: str) -> Candidate:
    """Return a patch that also sets `option`. The given one must add or remove no function."""
    program = traced.program.with_texts(patch.texts)
    old, new = traced.function.document, program.document(traced.function.document.path)
    functions: list[cst.CSTNode] = old.find_all(changes.FUNCTIONS)
    function = Use(new, new.find_all(changes.FUNCTIONS)[functions.index(traced.function.node)])
    second = relax_shapes(replace(traced, program=program, function=function, calls=()), option)
    risk = patch.risk or second.risk
    return Candidate(
        summary=f"{patch.summary.removesuffix('.')}, and set `{option}=True`.",
        texts={**patch.texts, **second.texts},
        argument=None if risk else f"{patch.argument} It needs no shape while tracing.",
        risk=risk,
    )


def _find_wrapper(traced: Traced) -> Use:
    """Return the decorator's expression, or the call, that makes the `tf.function`."""
    function = traced.function
    if decorator := decorator_of(function):
        return function.at(decorator.decorator)
    wrappers = []
    for document in traced.program.documents_mentioning("function"):
        for node in document.find_all(cst.Call):
            wrapped = wrapped_by(Use(document, node))
            if wrapped and function in functions_behind(traced.program, wrapped):
                wrappers.append(Use(document, node))
    if len(wrappers) != 1:
        raise CannotEdit(f"{traced.name} is not wrapped in exactly one `tf.function`")
    return wrappers[0]


def static_shape_reads(program: Program, function: Use) -> list[Use]:
    """Return the expressions that may depend on a static shape, in all the code that is traced."""
    reads = []
    for code in reuse.code_run_by(program, function):
        for node in index.find_all(code.node, (cst.Attribute, cst.Call)):
            use = code.at(node)
            if isinstance(node, cst.Attribute):
                # After calls with several ranks, even the rank is unknown.
                is_read = node.attr.value in ("shape", "ndim") and not changes.is_called(use)
            else:
                assert isinstance(node, cst.Call)
                is_read = function_name(use) == "len" or _needs_static_shape(node)
            if is_read and not _is_fixed_size(program, use):
                reads.append(use)
    return reads


def _is_fixed_size(program: Program, read: Use) -> bool:
    """Return whether a size belongs to a variable or a list, or is a tensor's number of features.

    The last counts only where an unknown size would raise an error, which the rerun would show.
    """
    node, size = read.node, read.parent
    owners = [node.value] if isinstance(node, cst.Attribute) else []
    if isinstance(node, cst.Call) and function_name(read) == "len":
        owners = [argument.value for argument in node.args]
    made = [origin.use.node for owner in owners for origin in origins_of(program, read.at(owner))]
    if made and all(
        isinstance(one, cst.List | cst.ListComp) or index.called_name(one) == "Variable"
        for one in made
    ):
        return True
    if not isinstance(size, cst.Subscript) or not read.at(size).code.endswith("[-1]"):
        return False
    taker = call_that_takes(read.at(size))
    is_converted = taker and index.called_name(taker.node) in ("sqrt", "float", "int", "cast")
    return bool(is_converted) or isinstance(read.at(size).parent, cst.BinaryOperation)


def _needs_static_shape(node: cst.Call) -> bool:
    name = index.called_name(node)
    has_axis = len(node.args) > 1
    return name in _READ_STATIC_SHAPE and not (name == "squeeze" and has_axis)


def _make_dynamic(editor: Editor, use: Use) -> bool:
    """Turn `x.shape[0]` into `tf.shape(x)[0]`, if an op takes it as a size. Return if it did."""
    node, size = use.node, use.parent
    if not (isinstance(node, cst.Attribute) and isinstance(size, cst.Subscript)):
        return False
    value = use.at(size)
    if isinstance(value.parent, cst.Element):
        shape = use.document.parent(value.parent)
        assert shape
        value = use.at(shape)
    taker = call_that_takes(value)
    takes_size = taker and tensorflow_name(taker) in _TAKE_SIZES
    if not takes_size:
        return False
    function = editor.tensorflow("shape", node)
    editor.change(node, lambda new: call(function, new.value))
    return True
