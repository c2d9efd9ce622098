"""Sets a TF1 variable without building an op, where the op cannot be built before the loop.

`variable.load(value, session)` feeds the value to the variable's initializer.
https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/ops/variables.py
"""

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.tracing import feeds, graph_code
from tfleak.patches.tracing.editor import Editor, call
from tfleak.source import callers, index
from tfleak.source.uses import Use, where


def load_value(program: Program, statement: Use) -> Candidate | None:
    """Return the patch for `session.run(variable.assign(value))`, or None for other statements."""
    run = statement.node.value if isinstance(statement.node, cst.Expr) else None
    if not isinstance(run, cst.Call) or len(run.args) > 1:
        return None
    assign = feeds.fetches_of(statement.at(run))
    if not assign or index.called_name(assign.node) != "assign":
        return None
    variable, value = feeds.parts_of_assignment(assign)
    is_named = isinstance(variable.node, cst.Name | cst.Attribute | cst.Subscript)
    if (
        not is_named
        or callers.callees_of(program, assign)
        or graph_code.may_be_tensor(program, value)
    ):
        return None

    assert isinstance(run.func, cst.Attribute) and isinstance(value.node, cst.BaseExpression)
    load = call(f"{variable.code}.load", value.node, run.func.value)
    editor = Editor(statement.document)
    editor.change(run, lambda _: load)
    risk = graph_code.find_later_ops(program, statement)
    argument = "`load` gives the variable the same value, and no random op gets another seed."
    return Candidate(
        summary=f"Set the variable at {where(program, statement)} with `load`, which builds no op.",
        texts=editor.texts(),
        argument=None if risk else argument,
        risk=risk,
    )
