"""The rule about TF1 graphs that are made in a loop, and that a Python container keeps."""

from tfleak.analysis.model import remedies
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Description, Explanation, Footprint, Strength, rule
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Effect


@rule(
    Kind.PYTHON_RETENTION,
    cause="In TF1, a loop makes graphs, and a container keeps them.",
    fix="Build one graph.",
)
def graphs_kept(case: Case) -> Explanation | None:
    # Each of these keeps its graph too, and has a rule with a better fix.
    for repeated in case.repeated("model", "session", "py_function"):
        if case.keeps_pace(repeated.alive):
            return None
    adding = case.repeated("graph-op")
    first_ops = [repeated for repeated in adding if case.keeps_pace(repeated.alive)]
    keeper = keepers.collection_of(case, {repeated.activity.id for repeated in first_ops})
    if keeper is None or not (case.allocated_by_tensorflow and case.calls_at_line(adding)):
        return None
    name = keeper.reference.expression

    def describe(footprint: Footprint) -> Description:
        count = round(sum(max(repeated.alive) for repeated in first_ops))
        evidence = [
            f"At least {count:,} graphs still exist. Any one tensor or op keeps its whole graph,"
            " with all its constants.",
            f"They are kept by {keepers.describe_keeper(keeper)}.",
        ]
        fix = Advice(
            "Build one graph, and feed it what changes through placeholders. Or remove each"
            f" graph's entry from `{name}` when you have finished with that graph. That changes"
            " results if the entry is still needed.",
            effect=Effect.POSSIBLE,
        )
        return Description(
            summary=f"a new graph is made again and again, and `{name}` keeps each",
            evidence=evidence + remedies.describe_useless_calls(case.process),
            fixes=[fix],
            call=footprint.main_case.account.call,
            kept_by=name,
        )

    return Explanation(Strength.OWN_CALL, describe, group_keys=[keeper.id])
