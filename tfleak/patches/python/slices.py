"""Copies a slice before it is stored, so that the array it was cut from can be freed."""

import libcst as cst
from libcst.helpers import parse_template_expression

from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.patches.python import keepers, libraries
from tfleak.report.fixes import WrapExpression, Wrapper
from tfleak.source import callers, imports, index, statements, writes
from tfleak.source.document import CannotEdit, Document
from tfleak.source.flow import Flow, call_that_takes, function_name, method_called_on
from tfleak.source.origins import Held, origins_of, returned_values
from tfleak.source.uses import Use, is_binding, string_value, uses_of, where

# These take an `order`, which can be that of the elements in memory.
_TAKE_ORDER = ("ravel", "flatten", "reshape", "tobytes")
# Calls are followed this far, so that recursion ends.
_MAX_CALL_DEPTH = 4


def copy_slices(problem: Problem, fix: WrapExpression) -> Candidate:
    program = problem.program
    found = _stored_slices(problem, fix)
    texts = {}
    for document in dict.fromkeys(use.document for use in found):
        nodes = [_with_conversion(use) for use in found if use.document is document]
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


def _with_conversion(use: Use) -> cst.CSTNode:
    """Return `np.asarray(x[0])` for its `x[0]`, which may be a tensor, or else the slice itself."""
    call = call_that_takes(use)
    return call.node if call and function_name(call) == "numpy.asarray" else use.node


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
        wholes = _whole_arrays(program, use)
        for write in writes.possible_writes(program, wholes):
            if not _comes_before_the_cut(program, write, use):
                return f"{where(program, write)} may write to one of them"
        for whole in wholes:
            if isinstance(whole.use.node, (cst.Name, cst.Attribute)):
                return f"tfleak cannot see where `{whole.use.code}` comes from"
        if owner := libraries.find_borrowed_memory(program, use):
            return f"the array from {where(program, owner)} may be filled again by other code"
    for name in _TAKE_ORDER:
        for call in keepers.find_all(program, cst.Call, name):
            if index.called_name(call.node) == name and _reads_in_memory_order(call):
                return f"{where(program, call)} may depend on how it is laid out in memory"
    return None


def _reads_in_memory_order(call: Use) -> bool:
    assert isinstance(call.node, cst.Call)
    if order := index.keyword_argument(call.node, "order"):
        return string_value(order) not in ("C", "F")
    return any(string_value(argument.value) in ("K", "A", "k", "a") for argument in call.node.args)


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


def _comes_before_the_cut(program: Program, write: Use, cut: Use) -> bool:
    """Return whether a write is to a new array that cannot have reached the cut yet."""
    variable = write
    while isinstance(variable.node, cst.Subscript):
        variable = variable.at(variable.node.value)
    if not isinstance(variable.node, cst.Name) or not _keeps_no_reference(write):
        return False
    since = _statements_since_assignment(variable)
    if since is None or not _is_new_array(program, variable.at(since[0].value)):
        return False
    for mention in uses_of(program, variable):
        ancestors = list(mention.document.ancestors(mention.node))
        function = mention.document.enclosing(mention.node, (cst.FunctionDef, cst.Lambda))
        if function is not write.document.enclosing(write.node, (cst.FunctionDef, cst.Lambda)):
            return False
        if any(statement in ancestors for statement in since[1]):
            if is_binding(mention) and not isinstance(mention.parent, cst.AugAssign):
                return False
            if not is_binding(mention):
                reached = Flow(program, [Held(mention)], writes.view_of).reached
                if any(held.use == cut for held in reached):
                    return False
    return True


def _keeps_no_reference(write: Use) -> bool:
    """Return whether a write is over when its statement is, unlike one by an unknown function."""
    call = call_that_takes(write)
    if call:
        return (function_name(call) or "").startswith("numpy.")
    is_method = index.called_name(method_called_on(write)) in ("fill", "sort", "clip")
    return is_method or is_binding(write) or isinstance(write.parent, cst.Subscript)


def _statements_since_assignment(variable: Use) -> tuple[cst.Assign, list[cst.CSTNode]] | None:
    """Return the assignment that always precedes a mention, and all that can run in between."""
    document = variable.document
    for outer in document.ancestors(variable.node):
        if isinstance(outer, (cst.FunctionDef, cst.Lambda)):
            break
        if isinstance(outer, (cst.BaseSmallStatement, cst.BaseCompoundStatement)):
            block = statements.siblings(document, outer)
            end = block.index(outer)
            for start in reversed(range(end)):
                earlier = block[start]
                targets = earlier.targets if isinstance(earlier, cst.Assign) else ()
                if len(targets) == 1 and index.is_same(targets[0].target, variable.node):
                    assert isinstance(earlier, cst.Assign)
                    return earlier, block[start + 1 : end + 1]
    return None


def _is_new_array(program: Program, value: Use, depth: int = _MAX_CALL_DEPTH) -> bool:
    """Return whether an expression gives an array that nothing else refers to."""
    node = value.node
    if not isinstance(node, cst.Call):
        return isinstance(node, cst.BinaryOperation)
    if callees := callers.callees_of(program, value):
        functions = [callee.node for callee in callees]
        if not depth or any(not isinstance(f, cst.FunctionDef) or f.decorators for f in functions):
            return False
        results = [result for callee in callees for result in returned_values(callee)]
        return bool(results) and all(_is_new_array(program, r, depth - 1) for r in results)
    if writes.has_output(node):
        return False
    if (function_name(value) or "").startswith("numpy."):
        return not any(writes.view_of(value.at(argument.value)) is node for argument in node.args)
    return index.called_name(node) in libraries.GIVE_NEW_ARRAYS
