"""A large array or mapping that takes up memory only as its pages are first written."""

from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size

# Memory counts as preallocated if it was all there this far into the rise of its resident pages.
_ALLOCATION_PERIOD = 0.25
# Later allocations of more than this share of that rise are growth of their own.
_LATE_ALLOCATION_SHARE = 0.1


@rule(
    Kind.PREALLOCATED,
    "An array or mapping whose pages are being written for the first time. It is a finding only if"
    " it will not fit.",
    "Use `np.memmap`. Allocating less changes results.",
)
def preallocated(case: Case) -> Explanation | None:
    account, shape = case.account, case.shape
    if not shape.has_risen or shape.form is Form.SAWTOOTH or account.is_worker:
        return None
    allocated = _allocated_bytes(case)
    if allocated is None:
        return None
    # Use the minimum, because any one sample may have caught a step's scratch space.
    allocated_by = shape.onset + int(_ALLOCATION_PERIOD * (shape.end - shape.onset))
    early = min(allocated[allocated_by : shape.end + 1])
    if (
        allocated[shape.end] - early > _LATE_ALLOCATION_SHARE * shape.gained
        or early < account.resident[shape.end]
    ):
        return None
    return Explanation(
        Strength.PURPOSE,
        _describe,
        cause=[()],
        ends=True,
        ceiling=allocated[shape.end],
        is_intended=True,
    )


def _allocated_bytes(case: Case) -> Series | None:
    """Return the account's bytes including untouched pages, or None if that does not apply."""
    account, process = case.account, case.process
    if account.line and account.line.with_room:
        return account.line.with_room
    if not account.untouched:
        return None
    if account.line:
        return account.bytes
    # Without the ledger, TensorFlow's pool looks like such an array, and a leak can fill that.
    if case.stands_for_lines and (process.has_ledger or not process.tensorflow):
        return account.bytes
    return None


def _describe(fault: Fault) -> Words:
    case = fault.cases[0]
    line = case.account.line
    ceiling = size(fault.ceiling or 0)
    array = "an array"
    if line:
        array = f"the memory from {case.process.places.quoted(line.frames[0])}"
    text = (
        f"The job's RAM rose by {size(fault.shape.gained)} as {array} was first written. That"
        f" stops at {ceiling}."
    )
    return Words(
        summary=f"a preallocated array is still filling, towards {ceiling}",
        evidence=[
            text,
            "The system gives an array its memory page by page, so allocating it did not fail.",
        ],
        fix=(
            "Keep it on disk with `np.memmap`. Or allocate fewer rows or a smaller dtype, which"
            " changes results: it then holds less history or less precision."
        ),
        call=line.call if line else None,
        remark=text,
    )
