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
    if not shape.has_risen or shape.form is Form.SAWTOOTH or account.clock:
        return None
    room = _room(case)
    if room is None:
        return None
    # It was all there by a quarter of the way through, and no more has come since. Only what
    # stayed counts, as any one sample may have caught a step's scratch space.
    quarter = shape.onset + int(policy.tolerance * (shape.end - shape.onset))
    early = min(room[quarter : shape.end + 1])
    if room[shape.end] - early > policy.minor * shape.gained or early < account.resident[shape.end]:
        return None
    return Explanation(
        Strength.PURPOSE, _words, cause=[()], ends=True, ceiling=room[shape.end], is_intended=True
    )


def _room(case: Case) -> Series | None:
    account, process = case.account, case.process
    if account.line:
        return account.line.with_room or (account.bytes if account.untouched else None)
    # Without the ledger, TensorFlow's pool looks like such an array, and a leak can fill that.
    is_plain = case.stands_for_lines and (process.has_ledger or not process.tensorflow)
    return account.bytes if is_plain and account.untouched else None


def _words(fault: Fault) -> Words:
    line, ceiling = fault.cases[0].account.line, size(fault.ceiling or 0)
    array = (
        f"the memory from {fault.cases[0].process.places.quoted(line.frames[0])}"
        if line
        else "an array"
    )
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
