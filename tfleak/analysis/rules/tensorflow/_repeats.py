"""Helpers for the rules that blame a repeated call."""

from collections.abc import Sequence

from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Strength
from tfleak.recording.events import Keeper
from tfleak.report import Kind

KERAS_RUNS = ("fit", "evaluate", "predict")
# Each new model brings traces, graph ops and Keras calls of its own, which are no separate fault.
SIDE_EFFECTS_OF_MODELS = (
    Kind.COMPILE_IN_LOOP,
    Kind.FUNCTION_REBUILT,
    Kind.GRADIENT_REGISTRY,
    Kind.GRAPH_GROWTH,
    Kind.KERAS_CALL_IN_LOOP,
    Kind.ONEDNN_CACHE,
    Kind.PY_FUNCTION_REBUILT,
    Kind.RETRACING,
    Kind.XLA_SHAPES,
)


def link_strength(
    case: Case, calls: Sequence[Repeat], keeper: Keeper | None = None
) -> Strength | None:
    """Return how strongly the account is linked to calls that accumulate state in TensorFlow.

    Return None if there is no link. Tensors from an unrelated line are not blamed on the calls.
    """
    if not calls:
        return None
    if case.calls_at_line(calls) or keepers.holds_part_of_account(case, keeper):
        return Strength.OWN_CALL
    if case.stands_for_lines or (case.is_tensorflows and not case.has_tensors):
        return Strength.ALONGSIDE
    return None


def is_side_effect_of(case: Case, repeat: Repeat, *kinds: str) -> bool:
    """Return whether the call is a side effect of a call of these kinds on the same line."""
    return any(other.place == repeat.place for other in case.repeated(*kinds))
