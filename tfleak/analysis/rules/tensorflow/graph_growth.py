"""TF1: ops that are added to the graph inside the loop."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from string import Template

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._repeats import (
    is_side_effect_of,
    link_strength,
)
from tfleak.report import Kind

# With fewer sessions alive at once than this, the job is closing them. An old and a new one may
# overlap.
_SESSIONS_LEFT_OPEN = 3

# The keys are prefixes of op types. The first entry that matches is used.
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
_DEFAULT_FIX = (
    "Build these ops once, before the loop, with a `$placeholder` for whatever changes, and only "
    "`session.run` them inside."
)


@rule(
    Kind.GRAPH_GROWTH,
    "TF1: ops, constants or savers are added in the loop. The report lists their types.",
    "Build them once; `graph.finalize()`.",
)
def graph_growth(case: Case) -> Explanation | None:
    adding = [
        repeat
        for repeat in case.repeated("graph-op")
        if not is_side_effect_of(case, repeat, "py_function")
    ]
    if not adding or not case.keeps_pace(case.process.timeline.graph_sizes):
        return None
    strength = link_strength(case, adding)
    if strength is None:
        if not case.is_tensorflows:
            return None
        # A session keeps its own copy of the graph and constants, and a plan for each new fetch.
        strength = Strength.ALONGSIDE
    return Explanation(strength, partial(_describe, adding), cause=[()])


def _describe(adding: Sequence[Repeat], fault: Fault) -> Words:
    process = fault.cases[0].process

    def weight(repeat: Repeat) -> tuple[float, int]:
        gained = sum(case.shape.gained for case in fault.cases if case.calls_at_line([repeat]))
        return gained, repeat.count

    heaviest = max(adding, key=weight)
    same_line = [repeat for repeat in adding if repeat.place == heaviest.place]
    op_counts = Counter[str]()
    for repeat in same_line:
        op_counts += Counter(repeat.ops)
    total = sum(repeat.count for repeat in same_line)
    listed = ", ".join(f"{count:,} `{name}`" for name, count in op_counts.most_common(4))
    evidence = [f"This line has added {total:,} ops: {listed}."]
    if "`Const`" in listed:
        evidence[0] += " A `Const` holds a copy of the array or number that it was made from."

    elsewhere = [repeat for repeat in adding if repeat not in same_line]
    other_lines = list(dict.fromkeys(process.places.line(repeat.frame) for repeat in elsewhere))
    if other_lines:
        evidence.append(f"Ops are also added at {', '.join(other_lines[:4])}.")
    nodes = process.timeline.graph_nodes
    evidence.append(
        f"Graph: {nodes[0]:,} -> {max(nodes):,} nodes. A graph never drops a node, so `del` and "
        "`gc.collect()` cannot free them."
    )
    sessions = fault.cases[0].repeated("session")
    if any(max(session.alive) < _SESSIONS_LEFT_OPEN for session in sessions):
        evidence.append("Each new session copies the whole graph, for as long as it is open.")

    fix = Template(_fix_template(op_counts)).substitute(placeholder=process.api.name("placeholder"))
    return Words(
        summary="ops are added to the graph inside the loop",
        evidence=evidence + remedies.in_vain(process),
        fix=(
            f"{fix} Then call `session.graph.finalize()` before the loop, which makes"
            " any new op an error."
        ),
        call=heaviest.call,
    )


def _fix_template(op_types: Collection[str]) -> str:
    for prefixes, template in _FIXES.items():
        if any(op_type.startswith(prefixes) for op_type in op_types):
            return template
    return _DEFAULT_FIX
