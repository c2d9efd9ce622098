"""Data that the job has deleted, and that something else still refers to."""

from functools import partial

from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.deletions import assigns
from tfleak.analysis.rules.python._advice import copy_fix, is_mostly_pinned, pinned_evidence
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.recording.events import Deleted, Keeper
from tfleak.report import Kind
from tfleak.report.words import size

# Views that show more than this share of an array are using it, as a train/test split does.
_IN_USE_SHARE = 0.5


@rule(
    Kind.OUTLIVES_DEL,
    "You deleted an array, and something else still refers to it. For a dataset, the stage's"
    " finding says who.",
    "Delete that too.",
)
def outlives_del(case: Case) -> Explanation | None:
    line = case.account.line
    if not line or line.peak < case.policy.least_leak:
        return None
    for deleted_at, deleted in case.process.timeline.of(Deleted):
        if not assigns(deleted, line.frames):
            continue
        seen_at, seen = case.process.heap.seen_since(deleted_at)
        if not seen:
            continue
        keeper = max(seen, key=lambda keeper: bytes_from(keeper, line))
        if keeper.reference.scope == "garbage" or keepers.is_notebook_output(keeper):
            continue
        remaining = min(*line.bytes[deleted_at : seen_at + 1], bytes_from(keeper, line))
        # The name may have been given a new value since, or its parts may be in use under others.
        is_reassigned = keeper.reference.expression == deleted.name
        is_in_use = keeper.shown_bytes > _IN_USE_SHARE * keeper.pinned_bytes
        is_still_held = remaining >= case.policy.cause_share * line.peak
        if is_still_held and not is_reassigned and not is_in_use:
            describe = partial(_describe, line, deleted, keeper)
            return Explanation(
                Strength.FLAW, describe, cause=[keeper.id], ends=True, ceiling=remaining
            )
    return None


def _describe(line: LineUsage, deleted: Deleted, keeper: Keeper, fault: Fault) -> Words:
    process, name = fault.cases[0].process, f"`{keeper.reference.expression}`"
    evidence = [
        f"{process.places.quoted(deleted.frame)} removes only that name. The memory is still kept"
        f" by {keepers.describe_reference(keeper.reference)}: {keepers.describe_contents(keeper)}."
    ]
    fix = (
        f"Delete {name} too, or set it to `None`, once you have finished with it. If you need only"
        " a part of the data, keep a copy of that part."
    )
    if is_mostly_pinned(keeper):
        evidence.append(pinned_evidence(keeper))
        fix = copy_fix(keeper, f" in {name}")
    return Words(
        summary=f"`{deleted.name}` was deleted, but {name} still keeps its {size(fault.held)}",
        evidence=evidence,
        fix=fix,
        call=line.call,
        kept_by=keeper.reference.expression,
    )
