"""A gradient tape that records the whole loop."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.lines import call_at
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.recording.events import Frame, OpenTape
from tfleak.report import Kind
from tfleak.report.words import size

# A tape that was open for less than this share of the rise cannot have recorded most of it.
_OPEN_SHARE = 0.5


@rule(Kind.OPEN_TAPE, "A `GradientTape` records the whole loop.", "One tape for each step.")
def open_tape(case: Case) -> Explanation | None:
    shape, timeline = case.shape, case.process.timeline
    if not shape.has_risen or case.account.is_worker:
        return None
    if not (case.is_tensorflows or case.stands_for_lines):
        return None
    # Each event holds until the next one. An event with no frame means that no tape is open.
    changes = timeline.of(OpenTape)
    ends = [at for at, _ in changes[1:]] + [len(timeline.samples)]
    for (opened, tape), closed in zip(changes, ends, strict=False):
        overlap = min(closed, shape.end) - max(opened, shape.onset)
        if tape.frame and overlap > _OPEN_SHARE * (shape.end - shape.onset):
            return Explanation(Strength.OWN_CALL, partial(_describe, tape.frame), cause=[()])
    return None


def _describe(tape: Frame, fault: Fault) -> Words:
    case = fault.cases[0]
    evidence = [
        "A tape keeps the inputs and results of every operation that it records, and this one was"
        " never closed while the loop ran."
    ]
    if case.account.line:
        line = case.process.places.quoted(case.account.line.frames[0])
        evidence.append(f"The most, {size(case.shape.gained)}, comes from {line}.")
    return Words(
        summary=f"this gradient tape stays open over every {fault.per}",
        evidence=evidence + remedies.in_vain(case.process),
        fix=(
            f"Open a new tape inside the loop, around the forward pass of one {fault.per}, and call"
            " `tape.gradient` after its `with` block. That changes results if you take one gradient"
            " through the whole loop."
        ),
        call=call_at([tape]),
    )
