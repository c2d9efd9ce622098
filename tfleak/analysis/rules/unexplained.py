"""The fallback rule, which reports growth that no other rule explains."""

from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.rules.rule import Case, Description, Explanation, Footprint, Rule, Strength
from tfleak.report import Kind
from tfleak.report.fixes import Advice
from tfleak.report.words import size

_MAX_LISTED = 3
UNEXPLAINED = Rule(
    Kind.UNEXPLAINED,
    cause="The process grows, and no one stage or line accounts for it.",
    fix="Narrow down the loop that the report names.",
    explain=lambda case: Explanation(Strength.PRESUMED, _describe),
)


def _describe(footprint: Footprint) -> Description:
    case, shape = footprint.main_case, footprint.shape
    process = case.process
    ended = "was still rising" if shape.growth else "stopped"
    in_use = " It is in use, not just kept back by the allocator." if process.timeline.live else ""
    evidence = [f"It rose by {size(footprint.held)}, and {ended}.{in_use}"]
    lines = " or single line" if case.account.space.has_lines else ""
    evidence.append(f"No `tf.data` stage{lines} accounts for it.")
    if case.account.holder is not Holder.UNEXPLAINED or len(footprint.cases) > 1:
        largest = footprint.cases[:_MAX_LISTED]
        parts = [f"{size(part.shape.gained)} in {part.account.name}" for part in largest]
        evidence.append(f"The most is {', '.join(parts)}.")
    if shape.phase and shape.phase.code:
        evidence.append(f"It grows during {process.locations.quoted(shape.phase.code.frame)}.")
    fix = Advice(
        "Look in that loop for results appended to a list or dict, and for models, "
        "`tf.function`s or graph ops created on every pass. Remove half of the loop's body "
        "and run again to narrow it down."
    )
    return Description(
        summary="memory grows outside the input pipeline, for a reason that tfleak cannot name",
        evidence=evidence + describe_other_growth(case),
        fixes=[fix],
    )


def describe_other_growth(case: Case) -> list[str]:
    """Return sentences about other things that grow too: the graph, datasets or iterators."""
    process = case.process
    sentences = []
    nodes = process.timeline.graph_nodes
    if process.graph_grows:
        sentences.append(f"The graph grows too, from {nodes[0]:,} to {max(nodes):,} nodes.")
    for instances in case.breakdown.live_instances(process)[:1]:
        things = "iterators" if instances.are_iterators else "datasets"
        location = process.locations.of_call(instances.call)
        sentences.append(f"{instances.alive:,} {things} made at {location} still exist.")
    return sentences
