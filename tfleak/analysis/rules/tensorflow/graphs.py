"""Rules about TF1 graphs and sessions."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    repeated_call_site,
    rule,
)
from tfleak.analysis.rules.tensorflow._links import (
    is_side_effect_of,
    link_strength,
    may_be_in_sessions,
)
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Hoist, Hoisted, InsertCall, NewCall
from tfleak.report.words import size

# Ops that are added to the graph inside the loop

# With fewer sessions alive at once than this, the job is closing them. An old and a new one may
# overlap.
_SESSIONS_LEFT_OPEN = 3

# The keys are prefixes of op types. The first entry that matches is used.
_MADE_BY_OPS = {
    ("SaveV", "RestoreV"): Hoisted.SAVER,
    ("Iterator", "OneShotIterator", "MakeIterator"): Hoisted.ITERATOR,
    ("VarHandleOp", "VariableV"): Hoisted.VARIABLES,
    ("Assign",): Hoisted.ASSIGN_OP,
}
# A sentence lists no more op types, or lines, than this.
_MAX_LISTED = 4


@rule(
    Kind.GRAPH_GROWTH,
    cause="In TF1, a loop adds ops, constants or savers to the graph.",
    fix="Build them once, and call `graph.finalize()`.",
)
def graph_growth(case: Case) -> Explanation | None:
    adding = [
        repeated
        for repeated in case.repeated("graph-op")
        if not is_side_effect_of(case, repeated, "py_function")
    ]
    if not adding or not case.keeps_pace(case.process.timeline.graph_sizes):
        return None
    strength = link_strength(case, adding)
    if strength is None:
        if not may_be_in_sessions(case):
            return None
        # A session keeps its own copy of the graph and constants, and a plan for each new fetch.
        strength = Strength.ALONGSIDE
    return Explanation(strength, partial(_describe_graph_growth, adding), group_keys=[SAME_KIND])


def _describe_graph_growth(adding: Sequence[RepeatedCall], footprint: Footprint) -> Description:
    process = footprint.main_case.process

    def weight(repeated: RepeatedCall) -> tuple[float, int]:
        gained = sum(
            case.shape.gained for case in footprint.cases if case.calls_at_line([repeated])
        )
        return gained, repeated.count

    heaviest = max(adding, key=weight)
    same_line = [repeated for repeated in adding if repeated.place == heaviest.place]
    op_counts = Counter[str]()
    for repeated in same_line:
        op_counts += Counter(repeated.ops)
    total = sum(repeated.count for repeated in same_line)
    commonest = dict(op_counts.most_common(_MAX_LISTED))
    listed = ", ".join(f"{count:,} `{name}`" for name, count in commonest.items())
    about_constants = ""
    if "Const" in commonest:
        about_constants = " A `Const` holds a copy of the array or number that it was made from."
    evidence = [f"This line has added {total:,} ops: {listed}.{about_constants}"]

    elsewhere = [repeated for repeated in adding if repeated not in same_line]
    other_lines = list(
        dict.fromkeys(process.locations.line(repeated.frame) for repeated in elsewhere)
    )
    if other_lines:
        evidence.append(f"Ops are also added at {', '.join(other_lines[:_MAX_LISTED])}.")
    nodes = process.timeline.graph_nodes
    evidence.append(
        f"The graph grew from {nodes[0]:,} to {max(nodes):,} nodes. A graph never drops a node, so"
        " `del` and `gc.collect()` cannot free them."
    )
    sessions = footprint.main_case.repeated("session")
    if any(max(session.alive) < _SESSIONS_LEFT_OPEN for session in sessions):
        evidence.append("Each new session copies the whole graph, for as long as it is open.")

    build_once = Hoist(
        site=repeated_call_site(process, heaviest),
        what=_what_ops_make(op_counts),
        placeholder=process.api.name("placeholder"),
    )
    return Description(
        summary="ops are added to the graph inside the loop",
        evidence=evidence + remedies.describe_useless_calls(process),
        fixes=[build_once, InsertCall(call=NewCall.FINALIZE_GRAPH)],
        call=heaviest.call,
    )


def _what_ops_make(op_types: Collection[str]) -> Hoisted:
    """Return the kind of object whose creation adds ops of these types."""
    for prefixes, what in _MADE_BY_OPS.items():
        if any(op_type.startswith(prefixes) for op_type in op_types):
            return what
    return Hoisted.OPS


# Sessions, or partial runs within one, that are begun and never finished


@rule(
    Kind.OPEN_SESSIONS, cause="TF1 sessions are opened and never closed.", fix="Close each session."
)
def open_sessions(case: Case) -> Explanation | None:
    sessions = case.repeated("session")
    opened = next((session for session in sessions if case.keeps_pace(session.alive)), None)
    if opened is None or not may_be_in_sessions(case):
        return None

    def describe(footprint: Footprint) -> Description:
        count = round(max(opened.alive))
        evidence = [
            f"{count:,} sessions from this line are still open. Each has its own copy of the graph "
            f"and of every variable, about {size(footprint.held / count)}."
        ]
        if "Interactive" in opened.activity.name:
            evidence.append(
                "An `InteractiveSession` lasts until it is closed, even if nothing refers to it."
            )
        fix = Advice(
            f"Use `with {case.process.api.name('Session')}() as session:`, or call `close()` on"
            " each. Or keep one session and run the initializer again."
        )
        return Description(
            summary="sessions are opened and never closed",
            evidence=evidence + remedies.describe_useless_calls(case.process),
            fixes=[fix],
            call=opened.call,
        )

    return Explanation(Strength.COUNTED, describe, group_keys=[SAME_KIND])


@rule(
    Kind.OPEN_PARTIAL_RUNS,
    cause="TF1 partial runs are never finished.",
    fix="Run every fetch.",
)
def open_partial_runs(case: Case) -> Explanation | None:
    begun = case.repeated("partial-run")
    line = case.account.line
    if not begun:
        return None
    if line:
        is_a_run = case.calls_at_line(begun) or "partial_run" in line.frames[0].source
        if not (is_a_run and case.has_tensors):
            return None
    fix = Advice(
        "Run every fetch that you name in `partial_run_setup`, each time. Or use `session.run`."
    )
    description = Description(
        summary="partial runs are begun and not finished",
        evidence=[
            f"This line has set up {begun[0].count:,} partial runs. The session keeps the tensors "
            "of each until all of its feeds have been given and all of its fetches run."
        ],
        fixes=[fix],
        call=begun[0].call,
    )
    return Explanation(Strength.COUNTED, lambda _: description, group_keys=[SAME_KIND])
