"""A gradient function that is registered for each new graph, and so keeps that graph for good."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow import _gradients
from tfleak.analysis.rules.tensorflow._repeats import link_strength
from tfleak.analysis.rules.tensorflow._traces import describe_rebuilding, make_once_fix
from tfleak.report import Kind

_SILU = ("swish", "swish_impl", "silu")


@rule(
    Kind.GRADIENT_REGISTRY,
    "Each graph that the loop traces has a `tf.custom_gradient`, whose registration keeps it.",
    "Trace once, or do without it.",
)
def gradient_registry(case: Case) -> Explanation | None:
    registration = _gradients.find_registration(case)
    if not (registration and (case.is_tensorflows or case.stands_for_lines)):
        return None
    # If something else keeps the graphs too, the registry is not the cause.
    traces = case.repeated("trace")
    if case.process.holder_of({trace.activity.id for trace in traces}):
        return None
    trace = next((trace for trace in traces if trace.place == registration.place), None)
    if not (trace and trace.is_made_anew and link_strength(case, [registration])):
        return None
    return Explanation(Strength.SEEN, partial(_describe, registration, trace), cause=[()])


def _describe(registration: Repeat, trace: Repeat, fault: Fault) -> Words:
    case = fault.cases[0]
    name = registration.activity.name
    fix = make_once_fix(trace)
    if name in _SILU:
        fix += " Or write that activation as `x * tf.sigmoid(x)`, which registers nothing."
    return Words(
        summary=f"the gradient of `{name}` is registered for each new graph, and keeps it",
        evidence=[
            describe_rebuilding(fault, trace, trace.count),
            *_gradients.evidence(case),
            *remedies.in_vain(case.process),
        ],
        fix=fix,
        call=registration.written_call,
    )
