"""One array that is replaced again and again, by a larger one that owes nothing to the last."""

from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule
from tfleak.report.words import size


@rule(None, "One array is made afresh, larger each time. That is `inconclusive`.")
def replaced(case: Case) -> Explanation | None:
    shares = keepers.shares(case) if case.shape.growth and case.account.line else {}
    own = [kept for kept in shares if kept.is_users]
    if not own or any(kept.keeper.use != "afresh" for kept in own):
        return None
    # A queue, say, may keep the earlier ones. Then the variable itself does not grow.
    grown = own[0].keeper.bytes - own[0].sightings[0][1].bytes
    if grown < case.policy.tolerance * case.shape.gained:
        return None
    assert case.shape.growth
    name = keepers.describe_as_subject(own[0].keeper.reference)
    return Explanation(
        Strength.PURPOSE,
        doubt=f"{name} is made afresh at {case.account.name} and is larger each"
        f" {case.shape.growth.per}, so far {size(case.account.peak)}. Nothing is left behind, so"
        " it is a fault only if that size has no end.",
    )
