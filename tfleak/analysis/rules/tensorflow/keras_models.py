"""Keras models that are built or loaded on every repetition."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Words, rule
from tfleak.analysis.rules.tensorflow import _gradients
from tfleak.analysis.rules.tensorflow._repeats import (
    KERAS_RUNS,
    SIDE_EFFECTS_OF_MODELS,
    link_strength,
)
from tfleak.recording.events import Keeper
from tfleak.report import Kind
from tfleak.report.words import size

_OWN_PROCESS = (
    'Build and use each model in a process of its own, with `multiprocessing.get_context("spawn")`.'
)
_SWAP_WEIGHTS = (
    "Or build one model before the loop, and give it each set of weights with `load_weights`. If"
    " you train it, that changes results unless you also reset the optimizer's variables."
)
# `set_weights` leaves the optimizer's step count and moments as the previous round left them.
_RESET = (
    "Or reuse one model: call `optimizer.build(model.trainable_variables)`, save the values of"
    " `model.variables` and `optimizer.variables`, and `assign` both back in each round. That"
    " changes results: all rounds start from the same weights."
)


@rule(
    Kind.KERAS_MODELS,
    "A Keras model is built or loaded in the loop.",
    "Keep scores, not models, or give each a process. Reusing one changes results unless its"
    " optimizer is reset too.",
    supersedes=SIDE_EFFECTS_OF_MODELS,
)
def keras_models(case: Case) -> Explanation | None:
    built = case.repeated("model")
    if not built:
        return None
    keeper = case.process.holder_of({repeat.activity.id for repeat in built})
    strength = link_strength(case, built + case.repeated(*KERAS_RUNS, "trace", "graph-op"), keeper)
    if strength is None:
        return None
    stored = keeper if keeper and case.keeps_pace(built[0].alive) else None
    return Explanation(strength, partial(_describe, built[0], stored), cause=[()])


def _describe(first: Repeat, stored: Keeper | None, fault: Fault) -> Words:
    process = fault.cases[0].process
    verb = "loaded" if "load" in first.activity.name else "built"
    evidence = [
        f"This line has {verb} {first.count:,} models, and each has left about"
        f" {size(fault.held / first.count)} behind."
    ]
    if stored:
        evidence.append(
            f"They are kept by {keepers.describe_keeper(stored)}. "
            "Neither `clear_session()` nor `gc.collect()` frees a model that is still referred to."
        )
        fix = (
            "Store each model's score, or the path of its saved file, in"
            f" `{stored.reference.expression}`, and not the model or anything that refers to it,"
            " such as its `History`."
        )
    else:
        evidence.append(_why_dropped_models_stay(process))
        pinned = _gradients.evidence(fault.cases[0])
        evidence += pinned + remedies.in_vain(process)
        can_be_cleared = remedies.clear_session_would_work(process) and not pinned
        fix = _fix_for_dropped_models(process, can_be_cleared)
    return Words(
        summary=f"a new Keras model is {verb} again and again",
        evidence=evidence,
        fix=fix,
        call=first.call,
        kept_by=stored.reference.expression if stored else None,
    )


def _why_dropped_models_stay(process: Process) -> str:
    nodes = process.timeline.graph_nodes
    if process.graph_grows and nodes[-1] > 2 * nodes[0]:
        return f"Each adds its ops to the one graph: {nodes[0]:,} -> {max(nodes):,} nodes."
    return (
        "Your code is not seen to refer to them. TensorFlow keeps what it traced and compiled for"
        " each."
    )


def _fix_for_dropped_models(process: Process, can_be_cleared: bool) -> str:
    """Return the advice for models that TensorFlow keeps after the job has let go of them."""
    first = remedies.advise_clear_session(process) if can_be_cleared else _OWN_PROCESS
    if not any(repeat.kind == "fit" for repeat in process.repeats):
        return f"{first} {_SWAP_WEIGHTS}"
    if process.api.name("optimizer.build") and not process.graph_grows:
        return f"{first} {_RESET}"
    return first
