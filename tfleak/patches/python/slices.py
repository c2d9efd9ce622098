"""Copies a slice before it is stored, so that the array it was cut from can be freed."""

import libcst as cst
from libcst.helpers import parse_template_expression

from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.patches.python import keepers
from tfleak.report.fixes import WrapExpression, Wrapper
from tfleak.source import imports, index, statements, writes
from tfleak.source.document import CannotEdit, Document
from tfleak.source.flow import Flow, function_name, method_called_on
from tfleak.source.origins import Held, origins_of
from tfleak.source.uses import Use, is_binding, string_value, where


def copy_slices(problem: Problem, fix: WrapExpression) -> Candidate:
    program = problem.program
    found = _stored_slices(problem, fix)
    texts = {}
    for document in dict.fromkeys(use.document for use in found):
        nodes = [use.node for use in found if use.document is document]
        texts[document.path] = _with_copies(document, nodes, fix.wrapper)

    places = " and ".join(dict.fromkeys(where(program, use) for use in found))
    summary = f"Copy the slice at {places}."
    if fix.wrapper is Wrapper.COPY_TENSOR:
        argument = "A tensor cannot be changed, so a copy always has the same values."
        doubt = _why_gradient_matters(program, found)
    else:
        argument = "Nothing writes to the slice, or to its array once the slice is taken."
        doubt = keepers.doubt_from(lambda: _why_sharing_matters(program, found))
    if doubt:
        risk = f"The copy is no longer tied to the whole, and {doubt}."
        return Candidate(summary=summary, texts=texts, risk=risk, saving=fix.saving)
    return Candidate(summary=summary, texts=texts, argument=argument, saving=fix.saving)


def _stored_slices(problem: Problem, fix: WrapExpression) -> list[Use]:
    """Return the expressions that cut the views which the keeper has."""
    program = problem.program
    assert fix.destination
    document, line = keepers.finding_line(problem)
    made = [
        Held(Use(document, node))
        for node in document.nodes_at(line, (cst.Call, cst.BinaryOperation))
    ]
    made += [
        Held(Use(document, loop.iter))
        for loop in document.find_all(cst.For)
        if document.line_of(loop) == line
    ]
    parts = [held.use for held in Flow(program, made, writes.view_of).reached if not held.layers]
    stored = _those_stored(program, fix, parts)
    if not stored and fix.site:
        # The array came through a library. Only the form of an index shows that it is a slice.
        document, _ = program.locate(fix.site)
        ranges = [node for node in document.find_all(cst.Subscript) if _has_range(node)]
        stored = _those_stored(program, fix, [Use(document, node) for node in ranges])
    if not stored:
        raise CannotEdit(f"tfleak cannot find the slice that is stored in `{fix.destination}`")
    return stored


def _those_stored(program: Program, fix: WrapExpression, parts: list[Use]) -> list[Use]:
    """Return the subscripts that are the last to cut the array on its way into the keeper."""
    assert fix.destination
    subscripts = [use for use in parts if _may_cut_array(use)]
    stored = []
    for use in subscripts:
        flow = Flow(program, [Held(use)], _same_view)
        if keepers.reaches(flow, program, fix.site, fix.destination):
            stored.append((use, flow))
    # What is read back out of the keeper does not reach it again, unless it is stored once more.
    cuts = {use for use, _ in stored}
    return [
        use
        for use, flow in stored
        if not any(held.use in cuts - {use} and not held.layers for held in flow.reached)
    ]


def _same_view(use: Use) -> cst.CSTNode | None:
    """Return the expression around a use that is a view of it. A tensor's `numpy()` is a copy."""
    view = writes.view_of(use)
    return None if index.called_name(view) == "numpy" else view


def _may_cut_array(use: Use) -> bool:
    if not isinstance(use.node, cst.Subscript) or is_binding(use):
        return False
    is_copied = index.called_name(method_called_on(use)) == "copy"
    return string_value(index.subscript_index(use.node)) is None and not is_copied


def _has_range(subscript: cst.Subscript) -> bool:
    return len(subscript.slice) > 1 or isinstance(subscript.slice[0].slice, cst.Slice)


def _with_copies(document: Document, nodes: list[cst.CSTNode], wrapper: Wrapper) -> str:
    if wrapper is Wrapper.COPY_ARRAY:
        return document.edited({node: _wrapped(node, wrapper.value) for node in nodes})
    name = imports.name_or_import(document, "tensorflow", "raw_ops.DeepCopy", nodes[0])
    text = document.edited({node: _wrapped(node, name.text + "(x={})") for node in nodes})
    return name.imported_into(document.path, text)


def _wrapped(node: cst.CSTNode, template: str) -> cst.BaseExpression:
    assert isinstance(node, cst.BaseExpression)
    return parse_template_expression(template.format("{part}"), part=node)


def _why_gradient_matters(program: Program, slices: list[Use]) -> str | None:
    """TensorFlow has no gradient for `DeepCopy`, so look for a tape that may record one."""
    for call in keepers.find_all(program, cst.Call, "GradientTape"):
        if not (function_name(call) or "").endswith("GradientTape"):
            continue
        block = statements.statement_of(call.document, call.node)
        for use in slices:
            function = use.document.enclosing(use.node, cst.FunctionDef)
            is_beside = function is None or function in call.document.ancestors(call.node)
            if block in use.document.ancestors(use.node) or not is_beside:
                return f"the tape at {where(program, call)} may need a gradient through it"
    return None


def _why_sharing_matters(program: Program, slices: list[Use]) -> str | None:
    for use in slices:
        for write in writes.possible_writes(program, _whole_arrays(program, use)):
            if not _comes_before_the_cut(write, use):
                return f"{where(program, write)} may write to one of them"
        for origin in _whole_arrays(program, use):
            if isinstance(origin.use.node, (cst.Name, cst.Attribute)):
                return f"tfleak cannot see where `{origin.use.code}` comes from"
    return None


def _whole_arrays(program: Program, use: Use) -> list[Held]:
    """Return the expressions that make the memory which a view shows."""
    wholes = []
    origins = origins_of(program, use)
    for origin in origins:  # It grows while it is read.
        node = origin.use.node
        if isinstance(origin.use.parent, cst.AugAssign) and is_binding(origin.use):
            continue  # It is the same array as before.
        viewed = [
            origin.use.at(part)
            for part in index.walk(node)
            if writes.view_of(origin.use.at(part)) is node
        ]
        if not viewed:
            # Anything that an opaque value has in it counts as a part of it.
            is_container = isinstance(node, (cst.List, cst.Tuple, cst.Dict, cst.BaseComp))
            wholes.append(Held(origin.use) if not is_container else origin)
        for earlier in viewed:
            origins += [other for other in origins_of(program, earlier) if other not in origins]
    return wholes


def _comes_before_the_cut(write: Use, cut: Use) -> bool:
    """Return whether a write is to an array that its block has just made, and not yet sliced."""
    if write.document is not cut.document or not isinstance(write.node, cst.Name):
        return False
    document = write.document
    statement = statements.statement_of(document, write.node)
    block = statements.siblings(document, statement)
    position = block.index(statement)
    is_cut_later = any(outer in block[position + 1 :] for outer in document.ancestors(cut.node))
    is_in_place = isinstance(statement, cst.AugAssign) or (
        isinstance(write.parent, cst.Subscript) and is_binding(write.at(write.parent))
    )
    assignments = [
        earlier
        for earlier in block[:position]
        if isinstance(earlier, cst.Assign) and index.is_same(earlier.targets[0].target, write.node)
    ]
    if not (is_cut_later and is_in_place and assignments):
        return False
    return _is_new_array(write.at(assignments[-1].value))


def _is_new_array(value: Use) -> bool:
    node = value.node
    if not isinstance(node, cst.Call):
        return isinstance(node, cst.BinaryOperation)
    if index.called_name(node) in ("numpy", "copy", "astype", "predict", "predict_on_batch"):
        return not node.args or not writes.has_output(node)
    is_view = any(writes.view_of(value.at(argument.value)) is node for argument in node.args)
    is_numpy = (function_name(value) or "").startswith("numpy.")
    return is_numpy and not is_view and not writes.has_output(node)
