"""A line whose memory is filled and emptied, and that keeps more each time."""

from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule
from tfleak.report.words import size


@rule(None, "It fills and is emptied, but not as far as before. That is `inconclusive`.")
def rising_floor(case: Case) -> Explanation | None:
    account, left_behind = case.account, case.shape.left_behind
    # Workers that are replaced make a sawtooth too, and overlap by chance.
    if not (account.line or account.library) or account.is_worker:
        return None
    if left_behind < case.policy.least_leak:
        return None
    doubt = (
        f"Memory at {account.name} fills to {size(account.peak)} and is emptied, but its lowest"
        f" point has risen by {size(left_behind)}. A longer run would show whether that is a leak."
    )
    return Explanation(Strength.CONTRADICTION, doubt=doubt)
