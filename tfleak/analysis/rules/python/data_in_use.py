"""Memory that the job needs: data made once, data loaded, and data that replaces other data."""

import re

from tfleak.analysis import trend
from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.accounts.shapes import Form
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule

# Small blocks are sampled, so bytes that move between accounts match only to within this share.
_MOVE_TOLERANCE = 0.25
# The process counts as flat if it rose by less than this share of what the account gained.
_FLAT_TOTAL_SHARE = 0.1


@rule(None, cause="It was allocated at once, or comes and goes within a step or an epoch.")
def made_once(case: Case) -> Explanation | None:
    shape, holder = case.shape, case.account.holder
    if holder is Holder.STAGE or holder.is_slack:
        return None
    comes_and_goes = shape.form is Form.SAWTOOTH
    # Imports and the start of a child process are gradual, but happen only once.
    is_startup = holder in (Holder.IMPORTS, Holder.CHILDREN) and not shape.growth
    user_line_jumps_repeatedly = (
        shape.jumps >= 2 and case.account.line and not case.allocated_by_tensorflow
    )
    came_at_once = not shape.has_risen and not user_line_jumps_repeatedly
    if came_at_once or comes_and_goes or is_startup:
        return Explanation(Strength.PRESUMED)
    return None


@rule(None, cause="One pass that trains nothing loads it, and the work that follows reads it.")
def loaded(case: Case) -> Explanation | None:
    account, shape = case.account, case.shape
    if not (shape.phase and (shape.has_risen or shape.jumps)) or account.holder.is_slack:
        return None
    if not (shape.phase.is_preparation or _precedes_training(case) or _is_read_by_a_loop(case)):
        return None
    # A stage holds loaded data only if it is built many times, as with one dataset for each class.
    if account.stage and not case.breakdown.live_instances_with(case.process, account.stage):
        return None
    shares = keepers.shares(case)
    unread_share = sum(share for history, share in shares.items() if history.is_unread)
    is_unreachable = not shares and _looks_like_lost_native_memory(case)
    has_limit = any(history.limits and history.limits[-1][1].kind != "slots" for history in shares)
    if unread_share >= case.policy.cause_share or is_unreachable or has_limit:
        return None
    return Explanation(Strength.PURPOSE, is_loaded=True)


def _looks_like_lost_native_memory(case: Case) -> bool:
    """Return whether an account with no keeper is native memory that later work cannot read."""
    line = case.account.line
    if not line or line.id not in case.process.heap.searched or case.allocated_by_tensorflow:
        return False
    return not keepers.opaque_collections(case) and case.outlasts_the_job


def _is_read_by_a_loop(case: Case) -> bool:
    """Return whether a later loop goes through the container that this pass filled.

    That loop needs the data even if it is quicker than the loading was.
    """
    phase = case.shape.phase
    if phase is None or not phase.may_be_loading:
        return False
    headers = [
        later.code.frame.source
        for later in case.breakdown.space.process.phases
        if later.code and later.long_enough and later.indices[0] > phase.indices[-1]
    ]
    read = 0.0
    for history, share in keepers.shares(case).items():
        name = re.escape(history.keeper.reference.expression.rpartition(".")[2])
        if any(re.search(rf"\bin\b.*\b{name}(?!\w)", header) for header in headers):
            read += share
    return read >= case.policy.cause_share


def _precedes_training(case: Case) -> bool:
    """Return whether no training ran while the account filled, and some ran afterwards.

    This finds loading within one loop, such as the loop over a single seed or fold.
    """
    shape, samples = case.shape, case.breakdown.space.process.timeline.samples
    if shape.form is not Form.FILLED or case.account.stage:
        return False

    def training_done(index: int) -> tuple[int | None, int]:
        return samples[index].updates, samples[index].steps

    when_filled = training_done(shape.end)
    return training_done(shape.onset) == when_filled and training_done(-1) != when_filled


@rule(
    None, cause="It only takes the place of other memory, as when a replay buffer is overwritten."
)
def turnover(case: Case) -> Explanation | None:
    account, shape = case.account, case.shape
    if not account.line or account.is_worker:
        return None
    if not shape.has_risen or shape.form is Form.SAWTOOTH:
        return None
    # The memory that it replaces may be older than the ledger, and then no account shows the fall.
    if _others_fell_as_much(case) or _total_stayed_flat(case):
        return Explanation(Strength.PURPOSE)
    return None


def _others_fell_as_much(case: Case) -> bool:
    """Return whether one other account, or all together, lost about as much as this one gained."""
    shape = case.shape
    falls = [fall.gained for _, fall in case.breakdown.shrinking_lines if fall.phase is shape.phase]
    allowed_error = _MOVE_TOLERANCE * shape.gained
    return any(abs(fall - shape.gained) <= allowed_error for fall in (*falls, sum(falls)))


def _total_stayed_flat(case: Case) -> bool:
    """Return whether every measure of total memory in use hardly rose while this account did."""
    shape, policy = case.shape, case.policy
    for total in case.breakdown.in_use:
        level = trend.sustained_level(total[shape.onset : shape.end + 1], policy)
        baseline = min(total[max(shape.onset - 1, 0) : shape.end + 1])
        if level - baseline >= _FLAT_TOTAL_SHARE * shape.gained:
            return False
    return True
