"""Rules about growth that cannot be attributed to a stage or a line."""

from bisect import bisect_right
from itertools import pairwise

from tfleak.analysis import trend
from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.accounts.shapes import Form
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import (
    AcrossRules,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    rule,
)
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Effect, either
from tfleak.report.words import size

# An estimate of TensorFlow's bookkeeping can fall short by this many times its own size.
_OVERHEAD_ERROR_FACTOR = 2

# What is left when the stages and lines have been counted

# Headers, padding and sampling error add up to this share of the growth that has a holder.
_BOOKKEEPING_SHARE = 0.25
# If less than this share of the growth is newly mapped, the job is touching pages that it already
# had.
_NEW_MAPPINGS_SHARE = 0.25

_REMAINDERS = (Holder.UNEXPLAINED, Holder.OTHER_LINES, Holder.OTHER_STAGES)


@rule(
    None,
    cause="It is a small part of other growth: headers, rounding and the ledger's own records.",
)
def bookkeeping(case: Case) -> Explanation | None:
    shape = case.shape
    if case.account.holder not in _REMAINDERS or not shape.has_risen or not shape.phase:
        return None
    other_growth = case.breakdown.named_growth.get(shape.phase, 0)
    # Where TensorFlow's bookkeeping for a stage is not measured, the estimate may be well short.
    margin = 0
    for usage in case.breakdown.stages.values():
        if not usage.is_overhead_measured and not usage.is_graph_constant:
            margin += _OVERHEAD_ERROR_FACTOR * usage.peak_overhead
    if other_growth and shape.gained <= _BOOKKEEPING_SHARE * other_growth + margin:
        return Explanation(Strength.OWN_CALL)
    return None


@rule(None, cause="Pages that were reserved earlier are being touched, and their owner is unknown.")
def reserved_earlier(case: Case) -> Explanation | None:
    shape, timeline = case.shape, case.process.timeline
    if case.account.holder is not Holder.UNEXPLAINED or not shape.has_risen or case.on_gpu:
        return None
    if shape.form is Form.SAWTOOTH or case.account.is_worker:
        return None
    if not _is_in_old_mappings(case):
        return None
    # A line that is older than the first sample may have had few of its pages then.
    if (timeline.samples[timeline.start].line_bytes or 0) >= shape.gained:
        return Explanation(Strength.BY_ELIMINATION)
    doubt = (
        f"The job's RAM rose by {size(shape.gained)}, in memory that it had reserved earlier. An"
        " array that is being filled in looks the same as a leak inside a pool."
    )
    return Explanation(Strength.BY_ELIMINATION, doubt=doubt)


def _is_in_old_mappings(case: Case) -> bool:
    """Return whether nearly all of the growth is in address space that was mapped earlier."""
    new_share = case.breakdown.newly_mapped_share(case.account)
    return new_share is not None and new_share < _NEW_MAPPINGS_SHARE


@rule(None, cause="Shared memory that no line mapped is being touched.")
def shared_pages(case: Case) -> Explanation | None:
    if case.account.holder is not Holder.SHARED or not case.shape.has_risen:
        return None
    doubt = (
        f"Shared memory rose by {size(case.shape.gained)}, and no line is known to have mapped it."
        " A file in `/dev/shm` that is being read looks the same as a leak."
    )
    return Explanation(Strength.BY_ELIMINATION, doubt=doubt)


@rule(
    Kind.PROCESS_GROWTH,
    cause="`tfleak attach` saw memory grow, from outside.",
    fix="Use `tfleak run` to find the cause.",
)
def process_growth(case: Case) -> Explanation | None:
    is_growth = case.shape.has_risen and case.shape.form is not Form.SAWTOOTH
    if case.process.has_agent or case.account.holder is not Holder.UNEXPLAINED:
        return None
    if not is_growth:
        return Explanation(Strength.BY_ELIMINATION)
    if not case.on_gpu and _is_in_old_mappings(case):
        return None
    how = "steadily" if case.shape.growth else "and stopped"
    if case.on_gpu:
        summary = "the job's GPU memory grows"
        evidence = (
            f"Its share of the GPU rose {how}. From outside, a pool that is warming up looks the"
            " same."
        )
    else:
        summary = "the job's memory grows"
        evidence = (
            f"The job's RAM, without mapped files, rose {how}. From outside, a buffer that is"
            " filling looks the same."
        )
    fix = Advice("Start the job with `tfleak run`, which names the stage or line.")
    description = Description(
        summary=summary,
        evidence=[evidence],
        fixes=[fix],
    )
    return Explanation(Strength.BY_ELIMINATION, lambda _: description)


# Growth that only the ledger, or Linux's counters, could tell from a leak


@rule(
    None,
    cause="Without `/proc`, resident memory grows with no keeper found. That is `inconclusive`.",
)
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
    cause=(
        "Without the ledger, Python objects that your variables do not lead to pile up, and the"
        " collector has not run. That is `inconclusive`."
    ),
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
    if not case.covers_all_lines or case.on_gpu or case.account.is_worker:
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


# Growth that no single child process shows


@rule(
    Kind.CHILDREN_PILE_UP,
    cause="Child processes are started and never end.",
    fix="Join each child, or reuse one pool.",
)
def children_pile_up(case: Case) -> Explanation | None:
    is_steady_worker = case.account.is_worker and not case.shape.growth
    if case.account.holder is not Holder.CHILDREN and not is_steady_worker:
        return None
    count_shape = case.breakdown.child_count_shape
    if not (count_shape and count_shape.grows and count_shape.gained >= case.policy.fewest_rises):
        return None
    lead = case.breakdown.space.process
    count = round(max(case.breakdown.child_counts))
    starts = [repeated for repeated in lead.repeated_calls if repeated.kind == "process"]
    # Another line may start more processes, which end.
    starts.sort(key=lambda repeated: abs(repeated.count - count))
    return Explanation(
        Strength.COUNTED,
        lambda footprint: Description(
            summary="child processes are started and never end",
            evidence=[
                (
                    f"{count:,} are running, and the number is rising. Each takes about"
                    f" {size(footprint.held / count)}, with shared pages counted once."
                )
            ],
            fixes=either(
                Advice(
                    "End each one when its work is done: `with Pool() as pool:`, `close()` and"
                    " `join()`, or `wait()` for a subprocess."
                ),
                Advice(
                    "make the pool or loader once, which changes results if its workers read"
                    " globals that the loop changes.",
                    effect=Effect.POSSIBLE,
                ),
            ),
            call=starts[0].call if starts else None,
        ),
        group_keys=[AcrossRules("children")],
    )


@rule(
    Kind.CHILD_PROCESSES,
    cause="Child processes grow, and no line accounts for it.",
    fix="Run once without workers.",
)
def child_processes(case: Case) -> Explanation | None:
    if case.account.holder is not Holder.CHILDREN or not case.shape.growth:
        return None
    # Some growth is normal. A child's resident memory creeps up as it touches inherited pages, and
    # tfleak starts to watch it only late.
    attributed_bytes = sum(account.peak for account in case.breakdown.accounts if account.is_worker)
    if case.shape.gained < max(case.policy.least_retained, attributed_bytes):
        return Explanation(Strength.BY_ELIMINATION)
    return Explanation(Strength.BY_ELIMINATION, _describe_child_growth)


def _describe_child_growth(footprint: Footprint) -> Description:
    evidence = [
        f"Their RAM rose by {size(footprint.held)}, with shared pages counted once, and was still"
        " rising."
    ]
    fix = Advice("Run once without workers, so that their work is watched in the main process.")
    if footprint.main_case.account.space.has_lines:
        evidence.append(
            "No line of theirs accounts for it. One possibility is that a forked worker copies each"
            " page of its parent's Python objects that it reads."
        )
        fixes = [
            fix,
            Advice("If memory then stays flat, keep what the workers read in NumPy arrays."),
        ]
    else:
        evidence.append("Their lines were not measured in this run.")
        fixes = [fix]
    return Description(
        summary="memory grows in the job's child processes, and the cause is unknown",
        evidence=evidence,
        fixes=fixes,
    )


# Apparent growth that comes from injecting the agent into a running job

_INTERVALS = 5  # A rise is measured over this many intervals.


@rule(None, cause="It takes the place of memory from before `attach --inject`, which no line has.")
def replaces_older(case: Case) -> Explanation | None:
    """Recognise new memory that only replaces memory from before the injection.

    The ledger sees a full buffer's new items being allocated, but not its old ones being freed.
    """
    account, policy = case.account, case.policy
    has_grown = case.shape.has_risen and case.shape.form is not Form.SAWTOOTH
    if not (case.process.is_injected and has_grown and (account.line or account.stage)):
        return None
    own_rise = _steady_rise(case, account.bytes)
    total_rise = max(_steady_rise(case, series) for series in case.breakdown.in_use)
    # Where the accounts rose by more than the process did, older memory must have been freed.
    freed = _attributed_rise(case) - total_rise
    if own_rise <= 0 or freed < policy.cause_share * own_rise:
        return None
    keeper_grew = any(
        history.earlier and keepers.may_be_growing(case, history)
        for history in keepers.shares(case)
    )
    if keeper_grew and total_rise >= policy.cause_share * own_rise:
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
    accounts = [account for account in case.breakdown.accounts if account.line or account.stage]
    if not _has_constant_size(case):
        accounts = [
            other for other in accounts if not _has_constant_size(Case(other, case.breakdown))
        ]
    return sum(_steady_rise(case, account.bytes) for account in accounts)


def _steady_rise(case: Case, series: Series) -> float:
    """Return how much a series rose, at its typical pace, while the account rose.

    A single large drop is ignored, because memory that is freed all at once was not replaced.
    """
    values = series[case.shape.onset : case.shape.end + 1]
    parts = min(_INTERVALS + 1, len(values))
    edges = [len(values) * part // parts for part in range(parts + 1)]
    floors = [min(values[start:stop]) for start, stop in pairwise(edges)]
    fitted = trend.fit(list(enumerate(floors)))
    return max(fitted.rate, fitted.mean) * parts


def _has_constant_size(case: Case) -> bool:
    """Return whether the account is a bounded stage, or is mostly in keepers that did not grow."""
    if case.account.stage:
        return case.account.stage.bound in ("fixed", "autotuned")
    shares = keepers.shares(case)
    constant_share = sum(
        share for history, share in shares.items() if not keepers.may_be_growing(case, history)
    )
    return constant_share >= case.policy.cause_share
