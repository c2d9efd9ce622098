"""Rules about a `tf.function` that is traced for many different arguments."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.rules.rule import Case, Description, Explanation, Footprint, Strength, rule
from tfleak.analysis.rules.tensorflow._links import KERAS_RUNS, is_side_effect_of
from tfleak.analysis.rules.tensorflow._traces import (
    describe_function,
    fixes_for_argument,
    function_of,
    name_function,
    traces_of_own_function,
)
from tfleak.recording.events import Argument
from tfleak.report import Kind
from tfleak.report.words import size, with_article

# A library traces its own functions a few times in any job, so it needs this many times as many.
_LIBRARY_TRACES_FACTOR = 3

# A function that is traced again and again

# An argument is named if it changed this often, relative to the one that changed most.
_FREQUENT_CHANGE_SHARE = 0.25

_CHANGES = {
    "number": "is a Python number, and each new value needs a new trace",
    "string": "is a Python string, and each new value needs a new trace",
    "shape": "changes shape, and each new shape needs a new trace",
    "dtype": "changes, and each new dtype needs a new trace",
    "length": "is a Python list, tuple or dict, and each new length needs a new trace",
    "object": "is a new Python object each time, and each object needs a new trace",
}
# The agent records up to three distinct values of an argument. With fewer, it had no others.
_ALTERNATING_VALUES = 2
_MAX_ARGUMENTS_NAMED = 3  # so that the finding fits on one screen


@rule(
    Kind.RETRACING,
    cause="A `tf.function` is traced again for each new number, shape or object.",
    fix="Pass tensors, or set an `input_signature`.",
)
def retracing(case: Case) -> Explanation | None:
    retraced = [
        repeated
        for repeated in case.repeated("trace")
        if repeated.traces and not _is_made_anew(case, repeated)
    ]
    repeated_calls = traces_of_own_function(case, retraced)
    if not repeated_calls or not case.shape.growth:
        return None
    # The arguments may be kept for another reason too, but the traces themselves are pure waste.
    strength = (
        Strength.FLAW
        if case.allocated_by_tensorflow and not case.has_tensors
        else Strength.OWN_CALL
    )
    return Explanation(
        strength,
        partial(_describe_retracing, repeated_calls),
        group_keys=[function_of(repeated_calls[0])],
    )


def _is_made_anew(case: Case, repeated: RepeatedCall) -> bool:
    """Return whether the traces come from new functions, and not from new arguments.

    Keras's own step function is traced either for a new shape or because it is a new function.
    """
    if repeated.is_made_anew:
        return True
    traces = repeated.traces
    if traces is None or traces.defined:
        return False
    if any(argument.kind == "shape" for argument in traces.arguments):
        return False
    return is_side_effect_of(case, repeated, *KERAS_RUNS)


def _describe_retracing(
    repeated_calls: Sequence[RepeatedCall], footprint: Footprint
) -> Description:
    process = footprint.main_case.process
    first = repeated_calls[0]
    count = sum(repeated.count for repeated in repeated_calls)
    assert first.traces
    arguments = [argument for argument in first.traces.arguments if _may_keep_changing(argument)]
    arguments.sort(key=lambda argument: -argument.changes)
    min_changes = _FREQUENT_CHANGE_SHARE * (arguments[0].changes if arguments else 0)
    arguments = [argument for argument in arguments if argument.changes > min_changes]
    arguments = arguments[:_MAX_ARGUMENTS_NAMED]
    # Two arguments of a library's function can have the same fixes.
    per_argument = [
        fixes_for_argument(footprint.main_case, first, argument) for argument in arguments
    ]
    fixes = list(chain.from_iterable(dict.fromkeys(map(tuple, per_argument))))
    return Description(
        summary=f"{name_function(process, first)} is traced again and again",
        evidence=[
            f"{describe_function(process, first)} has been traced {count:,} times. It keeps the"
            f" graph of every trace, about {size(footprint.held / count)} each.",
            *(_describe_change(first, argument) for argument in arguments),
            *remedies.describe_useless_calls(process),
        ],
        fixes=fixes or fixes_for_argument(footprint.main_case, first, None),
        call=first.call,
    )


def _may_keep_changing(argument: Argument) -> bool:
    """Return False for an argument that only alternated, which cannot explain ever more traces.

    Strings and objects are recorded without their values, and numbers are rounded, so those may
    always be new.
    """
    if argument.kind in ("string", "object", "number"):
        return True
    return len(argument.examples) > _ALTERNATING_VALUES


def _describe_change(repeated: RepeatedCall, argument: Argument) -> str:
    own = repeated.traces and repeated.traces.defined
    subject = f"The argument `{argument.name}`" if own else "Its input"
    change = _CHANGES.get(argument.kind, "changes")
    if argument.kind == "object":
        return f"{subject} {change}. It is {with_article(f'`{argument.examples[0]}`')}."
    examples = ", ".join(filter(None, argument.examples))
    if examples:
        return f"{subject} {change}: {examples}, ..."
    return f"{subject} {change}."


# A function that is traced for each of a limited set of shapes or values


@rule(
    Kind.TRACED_SHAPES,
    cause="A `tf.function` keeps a trace for each of a few shapes or values.",
    fix="Pass tensors, or set an `input_signature`.",
)
def traced_shapes(case: Case) -> Explanation | None:
    if case.shape.growth or not case.allocated_by_tensorflow or case.has_tensors:
        return None
    retraced = [
        repeated
        for repeated in case.process.repeated_calls
        if repeated.traces and repeated.traces.arguments
    ]
    repeated_calls = traces_of_own_function(case, retraced)
    traces = repeated_calls[0].traces if repeated_calls else None
    min_traces = case.policy.fewest_rises
    if not (traces and traces.defined):
        min_traces *= _LIBRARY_TRACES_FACTOR
    if sum(repeated.count for repeated in repeated_calls) < min_traces:
        return None
    return Explanation(
        Strength.OWN_CALL,
        partial(_describe_traced_shapes, repeated_calls),
        group_keys=[function_of(repeated_calls[0])],
    )


def _describe_traced_shapes(
    repeated_calls: Sequence[RepeatedCall], footprint: Footprint
) -> Description:
    first, count = repeated_calls[0], sum(repeated.count for repeated in repeated_calls)
    assert first.traces
    argument = max(first.traces.arguments, key=lambda argument: argument.changes)
    what = "shape" if argument.kind == "shape" else "value"
    outlook = "There has been no new trace lately"
    if footprint.is_filling and footprint.ceiling:
        outlook = f"New traces are getting rare, so it will stop near {size(footprint.ceiling)}"
    process = footprint.main_case.process
    function = describe_function(process, first)
    evidence = (
        f"{function} is traced once for each {what} of `{argument.name}`, and keeps every trace."
        f" {outlook}."
    )
    return Description(
        summary=f"{count:,} traces of {name_function(process, first)} hold {size(footprint.held)}",
        evidence=[evidence],
        states_size=True,
        fixes=fixes_for_argument(footprint.main_case, first, argument),
        call=first.call,
        remark=(
            f"{function} keeps {count:,} traces, one for each {what} of `{argument.name}`, which"
            f" take {size(footprint.held)}. {outlook}."
        ),
    )
