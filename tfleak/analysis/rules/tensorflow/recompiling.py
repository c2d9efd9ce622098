"""A Keras model that is compiled again on every repetition."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow import _gradients
from tfleak.analysis.rules.tensorflow._repeats import KERAS_RUNS, link_strength
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.COMPILE_IN_LOOP,
    "One Keras model is compiled again in the loop, by you or by a library.",
    "Compile once. That changes results if each round needs a fresh optimizer.",
    supersedes=[Kind.GRADIENT_REGISTRY],
)
def compile_in_loop(case: Case) -> Explanation | None:
    compiles = case.repeated("compile")
    if not compiles or not (case.is_tensorflows or case.stands_for_lines):
        return None
    steps = [
        repeat
        for repeat in case.repeated("trace", "graph-op")
        if not repeat.traces or (repeat.is_made_anew and not repeat.traces.for_dataset)
    ]
    if not (steps and link_strength(case, [*compiles, *steps, *case.repeated(*KERAS_RUNS)])):
        return None
    return Explanation(Strength.SEEN, partial(_describe, compiles[0]), cause=[()])


def _describe(first: Repeat, fault: Fault) -> Words:
    name = first.activity.name
    through = "" if name == "compile" else f", by `{name}`"
    return Words(
        summary=f"`{name}` is called in a loop",
        evidence=[
            f"The model has been compiled {first.count:,} times{through}. Keras then builds its"
            f" step anew, and about {size(fault.held / first.count)} of the old one is never"
            " freed.",
            *_gradients.evidence(fault.cases[0]),
            *remedies.in_vain(fault.cases[0].process),
        ],
        fix=(
            f"Call `{name}` once, before the loop. To change the learning rate, assign to"
            " `model.optimizer.learning_rate`. Keep what else changes in a `tf.Variable`. That"
            " changes results if each round needs a fresh optimizer or other trainable layers."
        ),
        call=first.call,
    )
