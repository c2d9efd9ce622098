"""Keras's fit, evaluate or predict, called inside a loop."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._repeats import KERAS_RUNS, link_strength
from tfleak.report import Kind
from tfleak.report.words import size

_FIXES = {
    "predict": (
        "For one batch, call `model(batch, training=False)` or `predict_on_batch`. For many,"
        " collect them and call `predict` once, if the weights do not change in between."
    ),
    "evaluate": (
        "For one batch, call `test_on_batch`. Otherwise pass the data to `fit` as"
        " `validation_data`, which evaluates after each epoch."
    ),
    "fit": (
        "Call `fit` once with `epochs=...` and do the rest in a callback, or call `train_on_batch`"
        " in your loop. That can change results: in one `fit`, schedules and callbacks do not start"
        " again, and `train_on_batch` neither shuffles nor splits its data."
    ),
}


@rule(
    Kind.KERAS_CALL_IN_LOOP,
    "Each `fit`, `evaluate` or `predict` leaves something behind.",
    "One call, or the `_on_batch` methods. For `fit`, that can change results.",
)
def keras_call_in_loop(case: Case) -> Explanation | None:
    runs, line = case.repeated(*KERAS_RUNS), case.account.line
    if not runs:
        return None
    if line and case.is_tensorflows:
        for run in runs:
            if run.place == line.place:
                return Explanation(Strength.OWN_CALL, partial(_describe, run), cause=[()])
    # A callback or a loader that runs within one of the calls is left to other rules.
    if case.calls_at_line(runs):
        return None
    strength = link_strength(case, runs)
    if strength is None:
        return None
    return Explanation(strength, partial(_describe, runs[0]), cause=[()])


@rule(None, "A Keras `predict` outside any loop collects its results.")
def predictions(case: Case) -> Explanation | None:
    phase, line = case.shape.phase, case.account.line
    if not (phase and phase.code and phase.kind == "predict"):
        return None
    is_its_own = case.stands_for_lines or (line and line.place == place_of(phase.code.frame))
    return Explanation(Strength.PURPOSE, is_loaded=True) if is_its_own else None


def _describe(first: Repeat, fault: Fault) -> Words:
    case, name = fault.cases[0], first.kind
    evidence = [
        f"`{name}` has been called {first.count:,} times. Each call sets up a new input pipeline, "
        f"and about {size(fault.held / first.count)} of what it builds is never freed."
    ]
    fix = _FIXES[name]
    if any(repeat.activity.name == name for repeat in case.repeated("py_function")):
        evidence.append("For a generator or a `Sequence`, each call registers Python functions.")
        shuffling = ", which must do its own shuffling" if name == "fit" else ""
        fix = f"Pass one `tf.data.Dataset.from_generator` made before the loop{shuffling}. {fix}"
    return Words(
        summary=f"`{name}` is called in a loop",
        evidence=evidence + remedies.in_vain(case.process),
        fix=fix,
        call=first.call,
    )
