"""Lookup tables and other resources that TensorFlow files under a name, and never destroys."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._caches import RESOURCES, TABLES, grows_in
from tfleak.analysis.rules.tensorflow._repeats import link_strength
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.NAMED_RESOURCES,
    "A lookup table, or another resource with a name, is made in the loop.",
    "Make it once, or anonymous.",
)
def named_resources(case: Case) -> Explanation | None:
    if case.process.graph_grows or case.repeated("saved-model"):
        return None
    tables = case.repeated("table")
    strength = Strength.SEEN if tables and grows_in(case, TABLES) else link_strength(case, tables)
    if strength and (case.is_tensorflows or case.stands_for_lines):
        suspects = case.calls_at_line(tables) or tables
        return Explanation(strength, partial(_describe_tables, suspects[0]), cause=[()])
    if grows_in(case, RESOURCES) and not case.repeated("model", "session"):
        return Explanation(Strength.COUNTED, _describe_other_resources, cause=["resources"])
    return None


def _describe_tables(first: Repeat, fault: Fault) -> Words:
    case, name = fault.cases[0], first.activity.name
    evidence = [
        f"`{name}` has made {first.count:,} tables, of about {size(fault.held / first.count)} each."
        " TensorFlow files each under a name, and keeps it after the Python object has gone."
    ]
    fix = f"Call `{name}` once, before the loop, and reuse its result."
    if name.endswith(("HashTable", "VocabularyTable")):
        fix = (
            "Make one `tf.lookup.experimental.DenseHashTable` before the loop, and `remove` and"
            " `insert` its keys."
        )
        if argument := case.process.api.name("is_anonymous"):
            fix = f"Pass `{argument}=True` to `{name}`, so that each table goes with its object."
    else:
        fix += " If the keys must change, run each round in a process of its own."
    if keeper := case.process.holder_of({first.activity.id}):
        fix += f" Also drop the old ones from `{keeper.reference.expression}`."
    return Words(
        summary="a lookup table is made again and again, and none is destroyed",
        evidence=evidence + remedies.in_vain(case.process),
        fix=fix,
        call=first.call,
    )


def _describe_other_resources(fault: Fault) -> Words:
    case = fault.cases[0]
    return Words(
        summary="a TensorFlow resource is made again and again, and none is destroyed",
        evidence=[
            "TensorFlow files each resource, such as a queue or a writer, under a name, and keeps"
            " it after the Python object has gone.",
            *remedies.in_vain(case.process),
        ],
        fix=(
            "Make the object that this line makes or uses once, before the loop, and reuse it. That"
            " changes results unless you empty or reset it in each round."
        ),
        call=case.account.line.call if case.account.line else None,
    )
