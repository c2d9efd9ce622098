"""Growth that only the ledger, or Linux's counters, could tell from a leak."""

from bisect import bisect_right

from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule
from tfleak.report.words import size


@rule(None, "Without `/proc`, resident memory grows with no keeper found. That is `inconclusive`.")
def resident_only(case: Case) -> Explanation | None:
    if not (case.process.timeline.has_only_rss and _grows_with_no_keeper(case)):
        return None
    doubt = (
        f"{_describe_growth(case)} Only resident memory can be read on this system, where a"
        " memory-mapped file or an allocator's slack looks the same as a leak."
    )
    return Explanation(Strength.BY_ELIMINATION, doubt=doubt)


@rule(
    None,
    "Without the ledger, Python objects that your variables do not lead to pile up, and the"
    " collector has not run. That is `inconclusive`.",
)
def perhaps_garbage(case: Case) -> Explanation | None:
    if not (_grows_with_no_keeper(case) and _is_made_of_python_objects(case)):
        return None
    samples = case.process.timeline.samples
    first, last = samples[case.shape.onset], samples[case.shape.end]
    collections = (last.full_collections or 0) - (first.full_collections or 0)
    if collections >= case.policy.fewest_collections:
        return None
    doubt = (
        f"{_describe_growth(case)} It is in Python objects that none of your variables was seen to"
        " keep. Without the ledger, garbage that awaits the collector looks the same as a leak."
        " Call `gc.collect()` in the loop to tell."
    )
    return Explanation(Strength.BY_ELIMINATION, doubt=doubt)


def _grows_with_no_keeper(case: Case) -> bool:
    if not case.stands_for_lines or case.on_gpu or case.account.is_worker:
        return False
    if not case.shape.growth or case.shape.gained < case.policy.least_leak:
        return False
    return sum(keepers.shares(case).values()) < case.policy.cause_share


def _is_made_of_python_objects(case: Case) -> bool:
    """Return whether tracemalloc saw most of the growth, while it ran before each survey."""
    times = case.process.timeline.times
    traced = grown = 0.0
    for at, survey in case.process.heap.surveys:
        if survey.traced_since is not None:
            start = max(bisect_right(times, survey.traced_since) - 1, 0)
            traced += survey.traced_bytes or 0
            grown += case.bytes_at(at) - case.bytes_at(start)
    return traced >= case.policy.cause_share * grown > 0


def _describe_growth(case: Case) -> str:
    growth = case.shape.growth
    assert growth
    return f"Memory rose by {size(case.shape.gained)}, about {size(growth.bytes)} per {growth.per}."
