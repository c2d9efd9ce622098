"""TF1: a pipeline or iterator that is added to the graph again on every repetition."""

from collections.abc import Sequence
from functools import partial

from tfleak.analysis.accounts.piles import Pile, piling_up
from tfleak.analysis.model.api import Api
from tfleak.analysis.model.arithmetic import SOURCES
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets.tensor_slices import data_name
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.PIPELINE_REBUILT,
    "TF1: a dataset or iterator joins the graph in every epoch.",
    "Build it once, from a placeholder.",
)
def pipeline_rebuilt(case: Case) -> Explanation | None:
    if not (case.shape.has_risen and case.process.graph_grows):
        return None
    piles = [pile for pile in case.books.piles(case.process) if pile.graph_mode]
    usage = case.account.stage
    if usage:
        if not any(usage.stage.id in pile.stages for pile in piles):
            return None
        strength = Strength.FLAW
    # Most of the growth is in the graph's and the session's copies, which belong to no stage.
    elif not piles or not (case.is_tensorflows or case.stands_for_lines):
        return None
    elif _line_builds_pipeline(case, piles):
        strength = Strength.SEEN
    elif case.calls_at_line(case.repeated("graph-op")):
        strength = Strength.ALONGSIDE  # The line adds other ops to the graph.
    else:
        strength = Strength.COUNTED
    return Explanation(strength, partial(_describe, piles), cause=[()])


def _line_builds_pipeline(case: Case, piles: Sequence[Pile]) -> bool:
    """Return whether the account's line makes one of the accumulating iterators or stages."""
    line = case.account.line
    if not line:
        return False
    calls = []
    for pile in piles:
        calls.append(pile.call)
        calls.extend(case.account.space.stages[stage_id].stage.call for stage_id in pile.stages)
    return any(call.frames and place_of(call.frames[0]) == line.place for call in calls)


def _describe(piles: Sequence[Pile], fault: Fault) -> Words:
    process = fault.cases[0].process
    stages = fault.cases[0].account.space.stages

    def importance(pile: Pile) -> tuple[float, bool]:
        return sum(stages[stage_id].peak for stage_id in pile.stages), pile.of_iterators

    pile = max(piles, key=importance)
    usages = [stages[stage_id] for stage_id in sorted(pile.stages)]
    largest = max(usages, key=lambda usage: usage.peak)
    nodes = process.timeline.graph_nodes
    return Words(
        summary=f"the input pipeline is added to the graph again in every {fault.per}",
        evidence=[
            f"Each {fault.per} adds {_describe_addition(process, usages)}. There are now"
            f" {pile.alive:,}.",
            f"Graph: {nodes[0]:,} -> {max(nodes):,} nodes. A graph never drops a node, so `del` and"
            " `gc.collect()` cannot free them.",
        ],
        fix=_fix(usages, process.api),
        call=pile.call if pile.of_iterators else largest.stage.call,
        stage=largest,
    )


def _describe_addition(process: Process, usages: Sequence[Usage]) -> str:
    if not any(piling_up(process, usage.node.id) for usage in usages):
        return "an iterator to the graph, with buffers of its own"
    sources = [
        usage
        for usage in usages
        if usage.node.op in SOURCES and usage.capacity and usage.capacity.bytes
    ]
    source = max(sources, key=lambda usage: usage.peak, default=None)
    if source is None or source.capacity is None:
        return "a whole pipeline to the graph, with buffers of its own"
    return (
        f"a pipeline to the graph, with its own copy of {data_name(source)} "
        f"({size(source.capacity.bytes or 0)}, which the graph and the session each copy again)"
    )


def _fix(usages: Sequence[Usage], api: Api) -> str:
    fix = "Build the dataset, the iterator and `get_next()` once, before the loop"
    if any(usage.node.op in SOURCES for usage in usages):
        return (
            f"{fix}, from a `{api.name('placeholder')}`. In the loop, only feed the new data: "
            "`session.run(iterator.initializer, {placeholder: data})`."
        )
    return f"{fix}. In the loop, only run `iterator.initializer`."
