"""Apparent growth that comes from injecting the agent into a job that was already running."""

from itertools import pairwise
from statistics import median_low

from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule
from tfleak.report.words import size

_INTERVALS = 5  # A rise is measured over this many intervals.


@rule(None, "It takes the place of memory from before `attach --inject`, which no line has.")
def replaces_older(case: Case) -> Explanation | None:
    """Recognise new memory that only replaces memory from before the injection.

    The ledger sees a full buffer's new items being allocated, but not its old ones being freed.
    """
    account, policy = case.account, case.policy
    has_grown = case.shape.has_risen and case.shape.form is not Form.SAWTOOTH
    if not (case.process.is_injected and has_grown and (account.line or account.stage)):
        return None
    own_rise = _steady_rise(case, account.bytes)
    total_rise = max(_steady_rise(case, series) for series in case.books.in_use)
    # Where the accounts rose by more than the process did, older memory must have been freed.
    freed = _attributed_rise(case) - total_rise
    if own_rise <= 0 or freed < policy.most * own_rise:
        return None
    keeper_grew = any(
        kept.earlier and keepers.may_be_growing(case, kept) for kept in keepers.shares(case)
    )
    if keeper_grew and total_rise >= policy.most * own_rise:
        return None
    if _has_constant_size(case) or (total_rise < policy.least_noticeable and not keeper_grew):
        return Explanation(Strength.FLAW, ends=True, ceiling=account.peak)
    if case.shape.gained < policy.least_leak:
        return None
    doubt = (
        f"{size(case.shape.gained)} more is held at {account.name}, but as much older memory was"
        " freed, so it may only have taken that memory's place. Watch for longer."
    )
    return Explanation(Strength.FLAW, doubt=doubt)


def _attributed_rise(case: Case) -> float:
    """Return the total rise of the lines and stages while this account rose.

    Those of constant size count only if this account is one of them.
    """
    accounts = [account for account in case.books.accounts if account.line or account.stage]
    if not _has_constant_size(case):
        accounts = [other for other in accounts if not _has_constant_size(Case(other, case.books))]
    return sum(_steady_rise(case, account.bytes) for account in accounts)


def _steady_rise(case: Case, series: Series) -> float:
    """Return how much a series rose, at its typical pace, while the account rose.

    A single large drop is ignored, because memory that is freed all at once was not replaced.
    """
    values = series[case.shape.onset : case.shape.end + 1]
    parts = min(_INTERVALS + 1, len(values))
    edges = [len(values) * part // parts for part in range(parts + 1)]
    floors = [min(values[start:stop]) for start, stop in pairwise(edges)]
    rises = [after - before for before, after in pairwise(floors)] or [0]
    mean_rise = sum(rises) / len(rises)
    return max(median_low(rises), mean_rise) * parts


def _has_constant_size(case: Case) -> bool:
    """Return whether the account is a bounded stage, or is mostly in keepers that did not grow."""
    if case.account.stage:
        return case.account.stage.bound in ("fixed", "autotuned")
    shares = keepers.shares(case)
    constant_share = sum(
        share for kept, share in shares.items() if not keepers.may_be_growing(case, kept)
    )
    return constant_share >= case.policy.most
