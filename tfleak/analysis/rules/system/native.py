"""Memory for which a search of Python's heap found no keeper."""

from tfleak.analysis.accounts.shapes import Form
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.rules import facts, keepers
from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    rule,
)
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Effect
from tfleak.report.words import size


def _is_unreferenced(case: Case, line: LineUsage) -> bool:
    """Return whether a survey found no keeper for the line's memory, and it was never freed."""
    heap = case.process.heap
    candidates = list(heap.by_line.get(line.id, ()))
    if heap.garbage:
        candidates.append(heap.garbage)
    is_kept = any(keepers.holds_part_of_account(case, history.weighed[1]) for history in candidates)
    is_missing = line.id in heap.searched and line.id not in heap.reached
    return is_missing and not is_kept and case.outlasts_the_job


def _describe_search(case: Case, line: LineUsage) -> str:
    """Return a sentence on where a keeper of the line's memory was looked for in vain."""
    if line.id in case.process.heap.scanned:
        return (
            "tfleak searched Python's objects, and the native memory that they point to, and found"
            " nothing that keeps it."
        )
    return (
        "tfleak found no Python object that keeps it, but did not follow every pointer into native"
        " memory, so one may still own it."
    )


@rule(
    Kind.NATIVE_LEAK,
    cause="Native memory grows, and no Python object was found to keep it.",
    fix="Call the matching free or close.",
)
def native_leak(case: Case) -> Explanation | None:
    line = case.account.line
    if not (line and case.shape.growth and _is_unreferenced(case, line)):
        return None
    if case.allocated_by_tensorflow:
        return None  # `inside_tensorflow` explains that
    fix = Advice(
        "If what this line makes has a matching free, close or release, call that in a `finally`"
        " block."
    )
    unknown = (
        "The cause is unknown: a call that frees it may be missing, or a library may keep it, as in"
        " a cache whose limit this run did not reach."
    )

    def describe(footprint: Footprint) -> Description:
        return Description(
            summary="native memory from this line grows, and was not freed in this run",
            evidence=[_describe_search(case, line), unknown, *facts.describe(footprint)],
            fixes=[fix, *facts.next_steps(footprint)],
            call=line.call,
        )

    return Explanation(Strength.BY_ELIMINATION, describe, group_keys=[line.place])


@rule(
    Kind.NATIVE_CACHE,
    cause="Native memory grew and then stopped, as a cache does.",
    fix="Limit the cache, or use fewer distinct inputs.",
)
def native_cache(case: Case) -> Explanation | None:
    line = case.account.line
    if not line or case.shape.form not in (Form.FILLED, Form.FILLING):
        return None
    if not (
        _is_unreferenced(case, line) or (case.allocated_by_tensorflow and not case.has_tensors)
    ):
        return None
    library = "TensorFlow" if case.allocated_by_tensorflow else "native code"
    # All of TensorFlow's caches make one finding. Other native code gets one for each line.
    group_key = SAME_KIND if case.allocated_by_tensorflow else line.place

    def describe(footprint: Footprint) -> Description:
        where = case.account.name
        ended = "has nearly" if footprint.is_filling else "has"
        text = (
            f"What {library} keeps for {where} rose to {size(footprint.held)}, and {ended} stopped."
        )
        fix = Advice(
            "If that is too much, look for a setting that limits the cache of what this line"
            " calls, or give it fewer distinct shapes or keys, which can change results.",
            effect=Effect.POSSIBLE,
        )
        evidence = [f"{text} A cache fills in that way, but tfleak did not see what holds it."]
        if not case.allocated_by_tensorflow:
            evidence.append(_describe_search(case, line))
        return Description(
            summary=f"{library} keeps {footprint.describe_size()} for {where}",
            evidence=evidence,
            fixes=[fix],
            call=line.call,
            states_size=True,
            remark=text,
        )

    return Explanation(Strength.BY_ELIMINATION, describe, group_keys=[group_key])


@rule(
    Kind.LIBRARY_POOL,
    cause="A library's own pool, such as pyarrow's, grows.",
    fix="Store fewer of its objects.",
)
def library_pool(case: Case) -> Explanation | None:
    library, phase = case.account.library, case.shape.phase
    if not library or not case.shape.has_risen or case.shape.form is Form.SAWTOOTH:
        return None
    during = ""
    if phase and phase.code:
        during = f" during {case.process.locations.quoted(phase.code.frame)}"
    fix = Advice(
        f"Look in that loop for objects of `{library}` that are stored, and for a call that"
        " makes it give back what it does not use."
    )
    return Explanation(
        Strength.PRESUMED,
        lambda footprint: Description(
            summary=f"the memory that `{library}` maps for itself grows",
            evidence=[
                (
                    f"It rose by {size(footprint.held)}{during}. The library has its own"
                    " allocator, so tfleak cannot tell which line asked for it, or whether it is"
                    " free again."
                )
            ],
            fixes=[fix],
        ),
    )


@rule(
    Kind.SHARED_SEGMENTS,
    cause="Shared memory is closed, but stays in `/dev/shm`.",
    fix="Call `unlink()`.",
)
def shared_segments(case: Case) -> Explanation | None:
    line = case.account.line
    if not line or not case.shape.has_risen or case.allocated_by_tensorflow:
        return None
    if line.detached < case.policy.cause_share * line.peak:
        return None
    fix = Advice("Call `unlink()` on each block when every process has finished with it.")
    description = Description(
        summary="shared memory from this line is closed and never unlinked",
        evidence=[
            "Each block stays in `/dev/shm`, even after the job has ended. It is in no process's"
            " resident memory, but it counts against the memory limit."
        ],
        fixes=[fix],
        call=line.call,
    )
    return Explanation(Strength.SEEN, lambda _: description, group_keys=[line.place])
