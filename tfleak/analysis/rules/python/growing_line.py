"""Lines whose allocations are never freed, for a reason that no other rule knows."""

from collections import Counter
from functools import partial

from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.model import remedies
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.unexplained import hints
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.LINE_GROWTH,
    "What a line allocates is never freed, and its keeper was not found.",
    "Find what stores its result.",
)
def line_growth(case: Case) -> Explanation | None:
    line, shape = case.account.line, case.shape
    has_grown = shape.has_risen or (shape.jumps > 1 and not case.is_tensorflows)
    if not line or not has_grown or shape.form is Form.SAWTOOTH:
        return None
    return Explanation(Strength.PRESUMED, partial(_describe, line), cause=case.neighbourhood)


def _describe(line: LineUsage, fault: Fault) -> Words:
    case = fault.cases[0]
    places = case.process.places
    gained_by_line = Counter[str]()
    for member in fault.cases:
        if member.account.line:
            quoted = places.quoted(member.account.line.frames[0])
            gained_by_line[quoted] += round(member.shape.gained)
    own_gain = gained_by_line.pop(places.quoted(line.frames[0]))

    evidence = [f"Of what it allocated over the run, {size(own_gain)} has never been freed."]
    for other_line, gained in gained_by_line.most_common(2):
        if gained > case.policy.mention_share * fault.held:
            evidence.append(f"So has {size(gained)} from {other_line}.")
    evidence.append("tfleak did not find what keeps it.")
    evidence.extend(hints(case))
    evidence.extend(remedies.in_vain(case.process))
    return Words(
        summary="what this line allocates is kept",
        evidence=evidence,
        fix=(
            "Follow this line's result to whatever stores it, such as a list, dict, cache or "
            "callback, and keep only what you need of it."
        ),
        call=line.call,
    )
