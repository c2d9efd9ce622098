"""The fallback rule, which reports growth that no other rule explains."""

from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.rules import facts
from tfleak.analysis.rules.rule import Description, Explanation, Footprint, Rule, Strength
from tfleak.report import Kind
from tfleak.report.words import size

_MAX_LISTED = 3
UNEXPLAINED = Rule(
    Kind.UNEXPLAINED,
    cause="Memory grows, and the cause is unknown.",
    fix="Narrow down the loop that the report names.",
    explain=lambda case: Explanation(Strength.PRESUMED, _describe),
)


def _describe(footprint: Footprint) -> Description:
    case, shape = footprint.main_case, footprint.shape
    account, process = case.account, case.process
    ended = "was still rising" if shape.growth else "stopped"
    evidence = [f"It rose by {size(footprint.held)}, and {ended}."]
    if account.holder is not Holder.UNEXPLAINED or len(footprint.cases) > 1:
        largest = footprint.cases[:_MAX_LISTED]
        parts = [f"{size(part.shape.gained)} in {part.account.name}" for part in largest]
        evidence.append(f"The largest parts are {', '.join(parts)}.")
    elif case.covers_all_lines:
        evidence.append("Lines were not measured in this run, so it may come from any of them.")
    else:
        evidence.append("None of the allocations that tfleak records accounts for it.")
    if shape.phase and shape.phase.code:
        evidence.append(f"It grows during {process.locations.quoted(shape.phase.code.frame)}.")

    has_most = case.shape.gained >= case.policy.cause_share * shape.gained
    if account.stage and has_most:
        return Description(
            summary=f"`{account.stage.name}` holds more and more, and the cause is unknown",
            evidence=evidence + facts.describe(footprint),
            fixes=facts.next_steps(footprint),
            call=account.call,
            stage=account.stage,
        )
    return Description(
        summary="memory grows, and the cause is unknown",
        evidence=evidence + facts.describe(footprint),
        fixes=facts.next_steps(footprint),
    )
