"""Memory that appeared when a buffer was first read, where its elements' size is unknown."""

from tfleak.analysis.accounts import segmenter
from tfleak.analysis.model.arithmetic import SHUFFLES
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule
from tfleak.report.words import size


@rule(
    None, "Without the ledger, a buffer of strings or ragged elements may hold what came with it."
)
def unsized_buffer(case: Case) -> Explanation | None:
    if not case.stands_for_lines or case.shape.growth:
        return None
    rises, names = [], []
    for usage in case.account.space.stages.values():
        has_fixed_buffer = usage.node.op in (*SHUFFLES, "Prefetch") and usage.bound == "fixed"
        if not has_fixed_buffer or usage.known:
            continue
        rise = _rise_after_first_read(case, usage)
        if rise is not None and rise >= case.policy.least_retained:
            rises.append(rise)
            names.append(case.process.mention(usage.node))
    if not rises:
        return None
    suspects = " or ".join(dict.fromkeys(names))
    return Explanation(
        Strength.BY_ELIMINATION,
        doubt=(
            f"Memory rose by {size(max(rises))} once the pipeline was read, and may be in"
            f" {suspects}. The size of those elements can only be measured."
        ),
    )


def _rise_after_first_read(case: Case, usage: Usage) -> float | None:
    """Return the account's lasting rise from the sample at which the stage was first read.

    Return None if the stage was never read, or was already being read at the first sample.
    """
    first_read = next((sample for sample, count in enumerate(usage.iterators) if count), None)
    if not first_read:
        return None
    resident = case.account.resident
    baseline = min(resident[first_read - 1 : first_read + 1])
    return segmenter.lasting(resident[first_read:], case.policy) - baseline
