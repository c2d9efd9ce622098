"""Drops the traceback of an exception that is taken from a future and stored."""

import libcst as cst
from libcst.helpers import parse_template_expression

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.python import exceptions, keepers
from tfleak.report.fixes import WrapExpression
from tfleak.source import index, statements
from tfleak.source.flow import Flow, function_name, is_only_tested
from tfleak.source.origins import Held
from tfleak.source.uses import Use, is_binding, where


def drop_traceback(program: Program, fix: WrapExpression) -> Candidate | None:
    """Return the edit, or None unless the fix's line stores the result of `future.exception()`."""
    sources = [
        call
        for call in _calls_without_arguments(program, "exception")
        if function_name(call) is None
    ]
    if not sources or fix.site is None:
        return None
    document, line = program.locate(fix.site)
    flow = Flow(program, map(Held, sources))
    for held in flow.reached:
        use = held.use
        if held.layers or use.document is not document or use.line != line:
            continue
        guard = _guard_of(use)
        if guard and not is_binding(use) and not is_only_tested(use):
            assert isinstance(use.node, cst.BaseExpression)
            cleared = parse_template_expression("{error}.with_traceback(None)", error=use.node)
            return exceptions.dropped_traceback(
                f"Drop the traceback of the exception that is stored at {where(program, use)}.",
                {document.path: document.edited({use.node: cleared})},
                _why_traceback_matters(program, flow, use.at(guard)),
            )
    return None


def _calls_without_arguments(program: Program, name: str) -> list[Use]:
    return [
        call
        for call in keepers.find_all(program, cst.Call, name)
        if isinstance(call.node, cst.Call)
        and index.called_name(call.node) == name
        and not index.positional_arguments(call.node)
    ]


def _guard_of(error: Use) -> cst.If | None:
    """Return the `if error:` or `if error is not None:` that an expression is directly in."""
    guard = error.document.enclosing(error.node, cst.BaseCompoundStatement)
    if not isinstance(guard, cst.If) or guard.body not in error.document.ancestors(error.node):
        return None
    tested = guard.test
    match tested:
        case cst.Comparison(left, [cst.ComparisonTarget(cst.IsNot(), cst.Name("None"))]):
            tested = left
    is_set_again = any(
        index.is_same(node, error.node) and is_binding(error.at(node))
        for node in index.walk(guard.body)
    )
    return guard if index.is_same(tested, error.node) and not is_set_again else None


def _why_traceback_matters(program: Program, flow: Flow, guard: Use) -> str | None:
    for call in keepers.find_all(program, cst.Call, "result"):
        if index.called_name(call.node) == "result" and not _is_only_for_success(call, guard):
            return f"{where(program, call)} may raise it"
    return exceptions.why_frames_are_needed(program, flow)


def _is_only_for_success(call: Use, guard: Use) -> bool:
    """Return whether a call is on the tested future, and is skipped if the test finds an error."""
    assert isinstance(guard.node, cst.If) and isinstance(call.node, cst.Call)
    if call.document is not guard.document or not isinstance(call.node.func, cst.Attribute):
        return False
    block = statements.siblings(guard.document, guard.node)
    position = block.index(guard.node)
    future = call.node.func.value
    is_tested = any(
        attribute.attr.value == "exception" and index.is_same(attribute.value, future)
        for code in (*block[:position], guard.node.test)
        for attribute in index.find_all(code, cst.Attribute)
    )
    skipped: list[cst.CSTNode | None] = [guard.node.orelse]
    if isinstance(index.flatten(guard.node.body)[-1], (cst.Continue, cst.Return)):
        skipped += block[position + 1 :]
    return is_tested and any(outer in skipped for outer in call.document.ancestors(call.node))
