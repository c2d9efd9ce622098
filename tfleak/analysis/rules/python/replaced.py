"""An array that is repeatedly replaced by a larger one, which is not built from the last."""

from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule
from tfleak.report.words import size

# Surveys see only a part of the rise, so the variable need grow by only this share of it.
_OWN_GROWTH_SHARE = 0.25


@rule(None, "One array is made afresh, larger each time. That is `inconclusive`.")
def replaced(case: Case) -> Explanation | None:
    if not case.shape.growth or not case.account.line:
        return None
    variables = [kept for kept in keepers.shares(case) if kept.is_users]
    if not variables or any(kept.keeper.use != "afresh" for kept in variables):
        return None
    # A queue, say, may keep the earlier ones. Then the variable itself does not grow.
    grown = variables[0].keeper.bytes - variables[0].sightings[0][1].bytes
    if grown < _OWN_GROWTH_SHARE * case.shape.gained:
        return None
    name = keepers.describe_as_subject(variables[0].keeper.reference)
    return Explanation(
        Strength.PURPOSE,
        doubt=f"{name} is made afresh at {case.account.name} and is larger each"
        f" {case.shape.growth.per}, so far {size(case.account.peak)}. Nothing is left behind, so"
        " it is a fault only if that size has no end.",
    )
