"""Drops what a rule claims or recommends if the measurements contradict it.

A rule looks for its own cause, and may find it where something else is at work. These checks apply
to every rule alike. Once a claim is dropped, the account gets its next strongest explanation.
"""

from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis.arbiter.group import Claim
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.rules.rule import Case, Footprint
from tfleak.recording.events.pipelines import INTERLEAVES
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Fix, LowerArgument, SetArgument

# A ceiling is an estimate, so an account must pass it by this factor to disprove it.
_CEILING_MARGIN = 1.25
# A full collection that leaves this share of an account has shown that most of it is no garbage.
_SURVIVING_SHARE = 0.75

# The arguments that only some of a family of tf.data ops take. `flat_map`, for example, works like
# an `interleave`, but has neither.
_OPS_WITH_ARGUMENT = {
    "cycle_length": INTERLEAVES,
    "num_parallel_calls": (
        *INTERLEAVES, "Map", "ParallelMap", "Batch", "ParallelBatch", "MapAndBatch",
    ),
}  # fmt: skip

_NO_KNOWN_FIX = Advice("Find out what this line needs to keep: tfleak knows no change that fits.")


def is_contradicted(claim: Claim) -> bool:
    """Return whether the account's own measurements rule out an explanation of it."""
    if claim.kind is Kind.GARBAGE_CYCLES and _survived_a_collection(claim.case):
        return True
    ceiling = claim.explanation.ceiling
    return ceiling is not None and _grows_past(claim.case, ceiling)


def _grows_past(case: Case, ceiling: float) -> bool:
    """Return whether an account has steadily gained much more than `ceiling`, and goes on."""
    if not case.shape.grows or case.account.stage:  # A stage's gain includes its bookkeeping.
        return False
    return case.shape.gained > _CEILING_MARGIN * ceiling + case.policy.least_leak


def _survived_a_collection(case: Case) -> bool:
    """Return whether the account stayed as it was through a full collection of its garbage."""
    garbage, line = case.process.heap.garbage, case.account.line
    if garbage is None or line is None:
        return False
    seen_at, _ = max(garbage.sightings, key=lambda sighting: bytes_from(sighting[1], line))
    # The survey came after that sample, so only a collection after the next is certain to be later.
    later = case.process.timeline.samples[seen_at + 1 :]
    counts = [sample.full_collections for sample in later if sample.full_collections is not None]
    if not counts or counts[-1] == counts[0]:
        return False
    return min(line.bytes[seen_at:]) >= _SURVIVING_SHARE * line.bytes[seen_at]


def possible_fixes(fixes: Sequence[Fix], footprint: Footprint) -> list[Fix]:
    """Return the fixes that can be made and would save memory, or else advice that says so."""
    kept = []
    is_first_choice_dropped = False
    for fix in fixes:
        if _sets_missing_argument(fix) or _saves_nothing(fix, footprint):
            is_first_choice_dropped = is_first_choice_dropped or not fix.is_alternative
            continue
        if is_first_choice_dropped and fix.is_alternative:
            fix = replace(fix, is_alternative=False)
        is_first_choice_dropped = False
        kept.append(fix)
    if fixes and not kept:
        return [_NO_KNOWN_FIX]
    return kept


def _sets_missing_argument(fix: Fix) -> bool:
    """Return whether a fix passes an argument that its tf.data call does not take."""
    if not isinstance(fix, (SetArgument, LowerArgument)) or fix.argument not in _OPS_WITH_ARGUMENT:
        return False
    if fix.site is None or fix.site.library or not fix.site.op:
        return False
    return fix.site.op not in _OPS_WITH_ARGUMENT[fix.argument]


def _saves_nothing(fix: Fix, footprint: Footprint) -> bool:
    """Return whether the holder would be no smaller after a fix than it can get without it."""
    if fix.bytes_after is None or footprint.ceiling is None:
        return False
    return fix.bytes_after >= footprint.ceiling
