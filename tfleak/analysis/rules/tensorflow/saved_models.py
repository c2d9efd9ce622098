"""A SavedModel that is loaded on every repetition."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Words, rule
from tfleak.analysis.rules.tensorflow._repeats import SIDE_EFFECTS_OF_MODELS, link_strength
from tfleak.recording.events import Keeper
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.SAVED_MODELS,
    "A SavedModel is loaded in the loop.",
    "Load it once.",
    supersedes=SIDE_EFFECTS_OF_MODELS,
)
def saved_models(case: Case) -> Explanation | None:
    loads = case.repeated("saved-model")
    if not loads or case.repeated("model"):
        return None
    here = {repeat.activity.id for repeat in case.process.repeats if repeat.place == loads[0].place}
    keeper = case.process.holder_of(here) or _find_collection(case)
    strength = link_strength(case, loads + case.repeated("trace"), keeper)
    if strength is None:
        return None
    return Explanation(strength, partial(_describe, loads[0], keeper), cause=[()])


def _find_collection(case: Case) -> Keeper | None:
    """Return a growing collection of the user's that holds part of the account."""
    for kept in keepers.opaque_collections(case):
        if keepers.holds_part_of_account(case, kept.keeper):
            return kept.keeper
    return None


def _describe(first: Repeat, keeper: Keeper | None, fault: Fault) -> Words:
    kept = (
        "Your code is not seen to refer to them. TensorFlow keeps their functions, and resources"
        " such as lookup tables."
    )
    fix = (
        "Load it once, before the loop. If only the weights change, restore them into that one with"
        " `tf.train.Checkpoint`. Otherwise load each in a process of its own."
    )
    if keeper:
        kept = f"They are kept by {keepers.describe_keeper(keeper)}."
        fix = (
            f"Drop each model from `{keeper.reference.expression}` when you have finished with it."
            f" {fix}"
        )
    return Words(
        summary="a SavedModel is loaded again and again",
        evidence=[
            f"This line has loaded {first.count:,} models, and each has left about"
            f" {size(fault.held / first.count)} behind.",
            kept,
            *remedies.in_vain(fault.cases[0].process),
        ],
        fix=fix,
        call=first.call,
        kept_by=keeper.reference.expression if keeper else None,
    )
