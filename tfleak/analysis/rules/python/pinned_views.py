"""Small slices that keep large arrays alive, and are no longer added to."""

from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.python._advice import advise, is_mostly_pinned
from tfleak.analysis.rules.rule import Case, Explanation, Strength, Words, rule
from tfleak.recording.events import Keeper
from tfleak.report import Kind
from tfleak.report.words import size


@rule(Kind.PINNED_VIEWS, "Small slices keep whole arrays or tensors.", "`.copy()` each slice.")
def pinned_views(case: Case) -> Explanation | None:
    if case.shape.growth:
        return None
    keeper = _find_keeper_of_views(case)
    if keeper is None:
        return None
    name = keeper.reference.expression
    call = keepers.call_to_report(case, keeper)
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


def _find_keeper_of_views(case: Case) -> Keeper | None:
    """Return the user's unbounded container that holds most of the account through views."""
    for kept, share in keepers.shares(case).items():
        is_candidate = share >= case.policy.cause_share and kept.is_users and not kept.limits
        if is_candidate and is_mostly_pinned(kept.keeper):
            return kept.keeper
    return None
