"""A function that is traced for each of a limited set of shapes or values: growth that ends."""

from collections.abc import Sequence
from functools import partial

from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._traces import (
    argument_fix,
    describe_function,
    function_of,
    traces_of_own_function,
)
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.TRACED_SHAPES,
    "One trace for each of a limited set of shapes or values.",
    "Set an `input_signature`, or pass a tensor.",
)
def traced_shapes(case: Case) -> Explanation | None:
    if case.shape.growth or not case.is_tensorflows or case.has_tensors:
        return None
    retraced = [
        repeat for repeat in case.process.repeats if repeat.traces and repeat.traces.arguments
    ]
    repeats = traces_of_own_function(case, retraced)
    traces = repeats[0].traces if repeats else None
    # A library traces its own functions a few times in any job.
    min_traces = case.policy.fewest_rises * (1 if traces and traces.defined else 3)
    if sum(repeat.count for repeat in repeats) < min_traces:
        return None
    return Explanation(
        Strength.OWN_CALL, partial(_describe, repeats), cause=[function_of(repeats[0])]
    )


def _describe(repeats: Sequence[Repeat], fault: Fault) -> Words:
    first, count = repeats[0], sum(repeat.count for repeat in repeats)
    assert first.traces
    argument = max(first.traces.arguments, key=lambda argument: argument.changes)
    what = "shape" if argument.kind == "shape" else "value"
    outlook = "No new one has come lately"
    if fault.is_filling and fault.ceiling:
        outlook = f"New ones are getting rare, so it will stop near {size(fault.ceiling)}"
    function = describe_function(fault.cases[0].process, first)
    evidence = (
        f"{function} keeps {count:,} traces, one for each {what} of "
        f"`{argument.name}`: {size(fault.held)}. {outlook}."
    )
    return Words(
        summary=f"{count:,} traces of `{first.traces.function}` hold {size(fault.held)}",
        evidence=[evidence],
        fix=argument_fix(fault.cases[0], first, argument),
        call=first.call,
        remark=evidence,
    )
