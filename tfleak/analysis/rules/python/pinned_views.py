"""Small slices that keep large arrays alive, and are no longer added to."""

from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.python._advice import advise, is_mostly_pinned
from tfleak.analysis.rules.rule import Case, Explanation, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size


@rule(Kind.PINNED_VIEWS, "Small slices keep whole arrays or tensors.", "`.copy()` each slice.")
def pinned_views(case: Case) -> Explanation | None:
    shares = {} if case.shape.growth else keepers.shares(case)
    pinning = (
        kept
        for kept, share in shares.items()
        if share >= case.policy.most and kept.is_users and not kept.limits
        if is_mostly_pinned(kept.keeper, case.policy)
    )
    keeper = next((kept.keeper for kept in pinning), None)
    if keeper is None:
        return None
    name, call = keeper.reference.expression, keepers.call_to_report(case, keeper)
    evidence, fix = advise(case.process, keeper, keepers.nearest_store(keeper, call))
    reference = keepers.describe_reference(keeper.reference)
    kept_by = f"They are kept by {reference}: {keepers.describe_contents(keeper)}."
    return Explanation(
        Strength.FLAW,
        lambda fault: Words(
            summary=f"slices in `{name}` keep {size(fault.held)} of whole arrays alive",
            evidence=[kept_by, *evidence],
            fix=fix,
            call=call,
            kept_by=name,
        ),
        cause=[keeper.id],
    )
