"""A tf.function that is traced again and again, because of an argument."""

from collections.abc import Sequence
from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._repeats import KERAS_RUNS, is_side_effect_of
from tfleak.analysis.rules.tensorflow._traces import (
    argument_fix,
    describe_function,
    function_of,
    traces_of_own_function,
)
from tfleak.recording.events import Argument
from tfleak.report import Kind
from tfleak.report.words import size, with_article

# An argument is named if it changed this often, relative to the one that changed most.
_FREQUENT_CHANGE_SHARE = 0.25

_CHANGES = {
    "number": "is a Python number, and each new value needs a new trace",
    "string": "is a Python string, and each new value needs a new trace",
    "shape": "changes shape, and each new shape needs a new trace",
    "dtype": "changes, and each new dtype needs a new trace",
    "length": "is a Python list or dict, and each new length needs a new trace",
    "object": "is a new Python object each time, and each object needs a new trace",
}


@rule(
    Kind.RETRACING,
    "An argument of a `tf.function` is a new number, shape or object each time. The report"
    " names it.",
    "Pass a tensor; set an `input_signature`.",
)
def retracing(case: Case) -> Explanation | None:
    retraced = [
        repeat
        for repeat in case.repeated("trace")
        if repeat.traces and not _is_made_anew(case, repeat)
    ]
    repeats = traces_of_own_function(case, retraced)
    if not repeats or not case.shape.growth:
        return None
    # The arguments may be kept for another reason too, but the traces themselves are pure waste.
    strength = Strength.FLAW if case.is_tensorflows and not case.has_tensors else Strength.OWN_CALL
    return Explanation(strength, partial(_describe, repeats), cause=[function_of(repeats[0])])


def _is_made_anew(case: Case, repeat: Repeat) -> bool:
    """Return whether the traces come from new functions, and not from new arguments.

    Keras's own step function is traced either for a new shape or because it is a new function.
    """
    if repeat.is_made_anew:
        return True
    traces = repeat.traces
    if traces is None or traces.defined:
        return False
    if any(argument.kind == "shape" for argument in traces.arguments):
        return False
    return is_side_effect_of(case, repeat, *KERAS_RUNS)


def _describe(repeats: Sequence[Repeat], fault: Fault) -> Words:
    process = fault.cases[0].process
    first = repeats[0]
    count = sum(repeat.count for repeat in repeats)
    assert first.traces
    arguments = sorted(first.traces.arguments, key=lambda argument: -argument.changes)
    min_changes = _FREQUENT_CHANGE_SHARE * (arguments[0].changes if arguments else 0)
    arguments = [argument for argument in arguments if argument.changes > min_changes][:3]
    name = first.traces.function if first.traces.defined else first.activity.name
    fixes = dict.fromkeys(argument_fix(fault.cases[0], first, argument) for argument in arguments)
    return Words(
        summary=f"`{name}` is traced again and again",
        evidence=[
            f"{describe_function(process, first)} has been traced {count:,} times. It keeps the"
            f" graph of every trace, about {size(fault.held / count)} each.",
            *(_describe_change(first, argument) for argument in arguments),
            *remedies.in_vain(process),
        ],
        fix=" ".join(fixes) or argument_fix(fault.cases[0], first, None),
        call=first.call,
    )


def _describe_change(repeat: Repeat, argument: Argument) -> str:
    own = repeat.traces and repeat.traces.defined
    subject = f"The argument `{argument.name}`" if own else "Its input"
    change = _CHANGES.get(argument.kind, "changes")
    if argument.kind == "object":
        return f"{subject} {change}. It is {with_article(f'`{argument.examples[0]}`')}."
    examples = ", ".join(filter(None, argument.examples))
    if examples:
        return f"{subject} {change}: {examples}, ..."
    return f"{subject} {change}."
