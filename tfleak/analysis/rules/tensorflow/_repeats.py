"""What the rules about a repeated call have in common."""

from collections.abc import Sequence

from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Strength
from tfleak.recording.events import Keeper

KERAS_RUNS = ("fit", "evaluate", "predict")


def tie(case: Case, calls: Sequence[Repeat], keeper: Keeper | None = None) -> Strength | None:
    """How closely the account is tied to calls that pile something up in TensorFlow. Tensors from
    an unrelated line are not theirs."""
    if not calls:
        return None
    if case.under(calls) or keepers.holds_part_of_account(case, keeper):
        return Strength.OWN_CALL
    is_possible = case.stands_for_lines or (case.is_tensorflows and not case.has_tensors)
    return Strength.ALONGSIDE if is_possible else None


def builds_models(case: Case) -> bool:
    """Each brings traces, graph ops and Keras calls of its own, which are then no further fault."""
    return bool(case.repeated("model", "saved-model"))


def made_by(case: Case, repeat: Repeat, *kinds: str) -> bool:
    """Whether it is only a part of what the same line does."""
    return any(other.place == repeat.place for other in case.repeated(*kinds))
