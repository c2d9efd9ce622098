"""Rules about memory that belongs to no stage or line."""

from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.accounts.mapped import newly_mapped_share
from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.rules.rule import Case, Explanation, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size

# Headers, padding and sampling error add up to this share of the growth that has a holder.
_BOOKKEEPING_SHARE = 0.25
# If less than this share of the growth is newly mapped, the job is touching pages that it already
# had.
_NEW_MAPPINGS_SHARE = 0.25

_REMAINDERS = (Holder.UNEXPLAINED, Holder.OTHER_LINES, Holder.OTHER_STAGES)


@rule(None, "It is a small part of other growth: headers, rounding and the ledger's own records.")
def bookkeeping(case: Case) -> Explanation | None:
    shape = case.shape
    if case.account.holder not in _REMAINDERS or not shape.has_risen or not shape.phase:
        return None
    other_growth = case.books.grown.get(shape.phase, 0)
    # Where TensorFlow's bookkeeping for a stage is not measured, the estimate may be well short.
    stages = case.books.stages.values()
    margin = sum(2 * usage.peak_overhead for usage in stages if not usage.is_overhead_measured)
    if other_growth and shape.gained <= _BOOKKEEPING_SHARE * other_growth + margin:
        return Explanation(Strength.OWN_CALL)
    return None


@rule(None, "Pages that were reserved earlier are being touched, and their owner is unknown.")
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
        f"The job's RAM rose by {size(shape.gained)}, in room that was reserved earlier. An array"
        " that is being filled in looks the same as a leak inside a pool."
    )
    return Explanation(Strength.BY_ELIMINATION, doubt=doubt)


def _is_in_old_mappings(case: Case) -> bool:
    """Return whether nearly all of the growth is in address space that was mapped earlier."""
    new_share = newly_mapped_share(case.account, case.books)
    return new_share is not None and new_share < _NEW_MAPPINGS_SHARE


@rule(None, "Shared memory that no line mapped is being touched.")
def shared_pages(case: Case) -> Explanation | None:
    if case.account.holder is not Holder.SHARED or not case.shape.has_risen:
        return None
    doubt = (
        f"Shared memory rose by {size(case.shape.gained)}, and no line is known to have mapped it."
        " A file in `/dev/shm` that is being read looks the same as a leak."
    )
    return Explanation(Strength.BY_ELIMINATION, doubt=doubt)


@rule(Kind.PROCESS_GROWTH, "`tfleak attach` saw memory grow.", "`tfleak run` names the cause.")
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
    words = Words(
        summary=summary,
        evidence=[evidence],
        fix="Start the job with `tfleak run`, which names the stage or line.",
    )
    return Explanation(Strength.BY_ELIMINATION, lambda _: words)
