"""A stage that holds more in every repetition, although its arguments do not call for that."""

from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._libraries import library_evidence
from tfleak.analysis.rules.rule import Case, Explanation, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size

# Refills in this share of the repetitions count as one in each. The first and last may be missed.
_REFILLED_SHARE = 0.75

_BY_KEY = ("GroupByWindow", "GroupByReducer", "Unique")


@rule(
    Kind.GROWING_STAGE,
    "A stage's own peak rises in every epoch, or it waits for windows that never close.",
    "Cap the data behind it, or use fewer keys. Either changes results.",
)
def growing_stage(case: Case) -> Explanation | None:
    usage = case.account.stage
    if not (usage and case.shape.grows):
        return None
    if case.keeps_pace(usage.iterators):
        evidence = f"{int(max(usage.iterators)):,} iterators over it exist, and ever more."
        fix = "Drop each iterator when you have finished with it."
    elif _is_refilled_each_repetition(case, usage):
        evidence = "It is filled afresh again and again, each time with more."
        fix = (
            "The data or the buffer size behind it grows with each repetition. Cap it, for "
            "example by keeping only the most recent examples. That changes results, since the "
            "older ones are no longer used."
        )
    elif usage.node.op in _BY_KEY and not usage.name.startswith("bucket_by"):
        evidence = (
            "It keeps what it has for each key until that key's window is full or the data ends."
            " Ever more of its windows are waiting."
        )
        fix = (
            "Use a key with fewer values, such as `key % 64`, or a window that every key can fill."
            " Or sort the data by its key, and use `batch`. Each of these changes results, since"
            " the elements are grouped differently."
        )
    else:
        return None
    return Explanation(
        Strength.COUNTED,
        lambda fault: Words(
            summary=f"`{usage.name}` holds more in every {fault.per}",
            evidence=[evidence, f"It has reached {size(usage.peak)}.", *library_evidence(usage)],
            fix=fix,
            call=usage.stage.call,
            stage=usage,
        ),
    )


def _is_refilled_each_repetition(case: Case, usage: Usage) -> bool:
    """Return whether the stage is refilled in about every repetition of an outer loop.

    That excludes a buffer that fills once over many epochs, and one that autotuning enlarges.
    """
    phase, timeline = case.shape.phase, case.process.timeline
    if not phase or phase.judging_axis is phase.axes[-1] or usage.bound == "autotuned":
        return False
    census = timeline.censuses.get(usage.node.id, [])
    holdings = timeline.holdings_on(case.account.space.device).get(usage.node.id, [])
    times_made = census[-1][1].made if census else 0
    if holdings and usage.node.op != "Cache":
        times_made = max(times_made, holdings[-1][1].iterators_made // usage.copies)
    return times_made >= _REFILLED_SHARE * phase.judging_axis.repetitions
