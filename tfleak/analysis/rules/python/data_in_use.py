"""Memory that the job needs: what it made once, what it loaded, and what only replaces other."""

import re

from tfleak.analysis.accounts import segmenter
from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule


@rule(None, "It was allocated at once, or comes and goes within a step or an epoch.")
def made_once(case: Case) -> Explanation | None:
    shape, holder = case.shape, case.account.holder
    if holder is Holder.STAGE or holder.is_slack:
        return None
    comes_and_goes = shape.form is Form.SAWTOOTH
    # Imports, and the start of a child, come by degrees too.
    has_started = holder in (Holder.IMPORTS, Holder.CHILDREN) and not shape.growth
    is_at_once = not shape.has_risen and (
        shape.jumps < 2 or case.is_tensorflows or not case.account.line
    )
    return Explanation(Strength.PRESUMED) if is_at_once or comes_and_goes or has_started else None


@rule(None, "One pass that trains nothing loads it, and the work that follows reads it.")
def loaded(case: Case) -> Explanation | None:
    account, shape = case.account, case.shape
    if not (shape.phase and (shape.has_risen or shape.jumps)) or account.holder.is_slack:
        return None
    if not (shape.phase.is_preparation or _precedes_training(case) or _is_read_by_a_loop(case)):
        return None
    if account.stage and not _is_piled_up(case, account.stage):
        return None
    found = keepers.shares(case)
    unread = sum(share for kept, share in found.items() if kept.is_unread)
    # Of native memory that nothing refers to, there is nothing that the work could read.
    is_lost = account.line and account.line.id in case.process.heap.searched and not found
    is_lost = (
        is_lost
        and not case.is_tensorflows
        and not keepers.opaque_collections(case)
        and case.outlasts_the_job
    )
    has_limit = any(kept.limits and kept.limits[-1][1].kind != "slots" for kept in found)
    if unread >= case.policy.most or is_lost or has_limit:
        return None
    return Explanation(Strength.PURPOSE, is_loaded=True)


def _is_read_by_a_loop(case: Case) -> bool:
    """Return whether a later loop goes through the container that this pass filled.

    That loop needs the data even if it is quicker than the loading was.
    """
    phase = case.shape.phase
    if phase is None or not phase.may_be_loading:
        return False
    headers = [
        later.code.frame.source
        for later in case.books.space.process.phases
        if later.code and later.long_enough and later.indices[0] > phase.indices[-1]
    ]
    read = 0.0
    for kept, share in keepers.shares(case).items():
        name = re.escape(kept.keeper.reference.expression.rpartition(".")[2])
        if any(re.search(rf"\bin\b.*\b{name}(?!\w)", header) for header in headers):
            read += share
    return read >= case.policy.most


def _precedes_training(case: Case) -> bool:
    """Within one loop, such as that over a single seed or fold."""
    shape, samples = case.shape, case.books.space.process.timeline.samples
    if shape.form is not Form.FILLED or case.account.stage:
        return False
    before, filled = samples[shape.onset], samples[shape.end]
    return (
        (before.updates, before.steps)
        == (filled.updates, filled.steps)
        != (
            samples[-1].updates,
            samples[-1].steps,
        )
    )


def _is_piled_up(case: Case, usage: Usage) -> bool:
    """One small dataset for each class or task, say."""
    return any(usage.stage.id in pile.stages for pile in case.books.piles(case.process))


@rule(None, "It only takes the place of other memory, as when a replay buffer is overwritten.")
def turnover(case: Case) -> Explanation | None:
    shape, policy, books = case.shape, case.policy, case.books
    if (
        not (case.account.line and shape.has_risen)
        or case.account.clock
        or shape.form is Form.SAWTOOTH
    ):
        return None
    falls = [fall.gained for _, fall in books.shrunk if fall.phase is shape.phase]
    is_mirrored = any(
        abs(fall - shape.gained) <= policy.tolerance * shape.gained for fall in (*falls, sum(falls))
    )
    # What it replaces may be older than the ledger.
    is_flat = all(
        segmenter.lasting(whole[shape.onset : shape.end + 1], policy)
        - min(whole[max(shape.onset - 1, 0) : shape.end + 1])
        < policy.minor * shape.gained
        for whole in books.in_use
    )
    return Explanation(Strength.PURPOSE) if is_mirrored or is_flat else None
