"""A large array or mapping that takes up memory only as its pages are first written."""

from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.PREALLOCATED,
    "An array or mapping whose pages are being written for the first time. It is a finding only if"
    " it will not fit.",
    "Use `np.memmap`. Allocating less changes results.",
)
def preallocated(case: Case) -> Explanation | None:
    account, shape, policy = case.account, case.shape, case.policy
    if not shape.has_risen or shape.form is Form.SAWTOOTH or account.is_worker:
        return None
    allocated = _allocated_bytes(case)
    if allocated is None:
        return None
    # It must all have been allocated by a quarter of the way through the rise, and no more since.
    # Use the minimum, because any one sample may have caught a step's scratch space.
    quarter = shape.onset + int(policy.tolerance * (shape.end - shape.onset))
    early = min(allocated[quarter : shape.end + 1])
    if (
        allocated[shape.end] - early > policy.minor * shape.gained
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
