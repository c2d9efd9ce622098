"""TF1: ops that are added to the graph inside the loop."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from string import Template

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._repeats import builds_models, made_by, tie
from tfleak.report import Kind

# By the start of an op's type. The first that fits.
_FIXES = {
    ("SaveV", "RestoreV"): (
        "Create one `Saver` before the loop, and only call its `save` or `restore` inside."
    ),
    ("Iterator", "OneShotIterator", "MakeIterator"): (
        "Make the iterator and call `get_next()` once, before the loop, and only run the result"
        " inside. To start the data again, use an initializable iterator and run its initializer."
    ),
    ("VarHandleOp", "VariableV"): (
        "Create the variables, and any optimizer, once, before the loop. To start afresh, run the"
        " initializers of both again."
    ),
    ("Assign",): (
        "Build the assign op once, before the loop, from a `$placeholder`, and feed it the new"
        " value: `session.run(update, {placeholder: value})`."
    ),
}
_ANY = (
    "Build these ops once, before the loop, with a `$placeholder` for whatever changes, and only "
    "`session.run` them inside."
)


@rule(
    Kind.GRAPH_GROWTH,
    "TF1: ops, constants or savers are added in the loop. The report lists their types.",
    "Build them once; `graph.finalize()`.",
)
def graph_growth(case: Case) -> Explanation | None:
    adding = [r for r in case.repeated("graph-op") if not made_by(case, r, "py_function")]
    if not adding or not case.keeps_pace(case.process.timeline.graph_sizes) or builds_models(case):
        return None
    # A session keeps its own copy of the graph, with its constants, and a plan for each new fetch.
    strength = tie(case, adding) or (Strength.ALONGSIDE if case.is_tensorflows else None)
    return Explanation(strength, partial(_words, adding), cause=[()]) if strength else None


def _words(adding: Sequence[Repeat], fault: Fault) -> Words:
    process = fault.cases[0].process

    def weight(repeat: Repeat) -> tuple[float, int]:
        return sum(case.shape.gained for case in fault.cases if case.under([repeat])), repeat.count

    first, nodes = max(adding, key=weight), process.timeline.graph_nodes
    same_line = [repeat for repeat in adding if repeat.place == first.place]
    types = sum((Counter(repeat.ops) for repeat in same_line), Counter())
    listed = ", ".join(f"{count:,} `{name}`" for name, count in types.most_common(4))
    evidence = [f"This line has added {sum(r.count for r in same_line):,} ops: {listed}."]
    if "`Const`" in listed:
        evidence[0] += " A `Const` holds a copy of the array or number that it was made from."
    others = dict.fromkeys(process.places.line(r.frame) for r in adding if r not in same_line)
    if others:
        evidence.append(f"Ops are also added at {', '.join(list(others)[:4])}.")
    evidence.append(
        f"Graph: {nodes[0]:,} -> {max(nodes):,} nodes. A graph never drops a node, so `del` and "
        "`gc.collect()` cannot free them."
    )
    if any(
        max(r.alive) < process.policy.again_and_again for r in fault.cases[0].repeated("session")
    ):
        evidence.append("Each new session copies the whole graph, for as long as it is open.")
    fixes = (fix for starts, fix in _FIXES.items() if any(t.startswith(starts) for t in types))
    fix = Template(next(fixes, _ANY)).substitute(placeholder=process.api.name("placeholder"))
    return Words(
        summary="ops are added to the graph inside the loop",
        evidence=evidence + remedies.in_vain(process),
        fix=(
            f"{fix} Then call `session.graph.finalize()` before the loop, which makes"
            " any new op an error."
        ),
        call=first.call,
    )
