"""Rules about pipelines that grow: more datasets, more iterators, or more in one stage."""

from collections.abc import Sequence
from functools import partial

from tfleak.analysis.accounts.live_datasets import LiveInstances, count_if_accumulating
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.datasets._stages import library_evidence
from tfleak.analysis.rules.datasets.tensor_slices import data_name
from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    line_site,
    rule,
)
from tfleak.recording.events.pipelines import SOURCES
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Effect, Hoist, Hoisted
from tfleak.report.words import size

# TF1: a pipeline or iterator that is added to the graph again in every repetition


@rule(
    Kind.PIPELINE_REBUILT,
    cause="In TF1, each epoch adds a dataset or iterator to the graph.",
    fix="Build it once, from a placeholder.",
)
def pipeline_rebuilt(case: Case) -> Explanation | None:
    if not (case.shape.has_risen and case.process.graph_grows):
        return None
    accumulating = [
        instances
        for instances in case.breakdown.live_instances(case.process)
        if instances.graph_mode
    ]
    usage = case.account.stage
    if usage:
        if not any(usage.stage.id in instances.stages for instances in accumulating):
            return None
        strength = Strength.FLAW
    # Most of the growth is in the graph's and the session's copies, which belong to no stage.
    elif not accumulating or not (case.allocated_by_tensorflow or case.covers_all_lines):
        return None
    elif _line_builds_pipeline(case, accumulating):
        strength = Strength.SEEN
    elif case.calls_at_line(case.repeated("graph-op")):
        strength = Strength.ALONGSIDE  # The line adds other ops to the graph.
    else:
        strength = Strength.COUNTED
    return Explanation(
        strength, partial(_describe_rebuilt_pipeline, accumulating), group_keys=[SAME_KIND]
    )


def _line_builds_pipeline(case: Case, accumulating: Sequence[LiveInstances]) -> bool:
    """Return whether the account's line makes one of the accumulating iterators or stages."""
    line = case.account.line
    if not line:
        return False
    calls = []
    for instances in accumulating:
        calls.append(instances.call)
        calls.extend(
            case.account.space.stages[stage_id].stage.call for stage_id in instances.stages
        )
    return any(call.frames and place_of(call.frames[0]) == line.place for call in calls)


def _describe_rebuilt_pipeline(
    accumulating: Sequence[LiveInstances], footprint: Footprint
) -> Description:
    process = footprint.main_case.process
    stages = footprint.main_case.account.space.stages

    def importance(instances: LiveInstances) -> tuple[float, bool]:
        return sum(stages[stage_id].peak for stage_id in instances.stages), instances.are_iterators

    instances = max(accumulating, key=importance)
    usages = [stages[stage_id] for stage_id in sorted(instances.stages)]
    largest = max(usages, key=lambda usage: usage.peak)
    nodes = process.timeline.graph_nodes
    call = instances.call if instances.are_iterators else largest.stage.call
    has_data = any(usage.node.op in SOURCES for usage in usages)
    build_once = Hoist(
        site=line_site(process, call.frames[0], call.name) if call.frames else None,
        what=Hoisted.PIPELINE,
        placeholder=process.api.name("placeholder") if has_data else None,
    )
    return Description(
        summary=f"the input pipeline is added to the graph again in every {footprint.unit}",
        evidence=[
            f"Each {footprint.unit} adds {_describe_addition(process, usages)}. There are now"
            f" {instances.alive:,}.",
            (
                f"The graph grew from {nodes[0]:,} to {max(nodes):,} nodes. A graph never drops a"
                " node, so `del` and `gc.collect()` cannot free them."
            ),
        ],
        fixes=[build_once],
        call=call,
        stage=largest,
    )


def _describe_addition(process: Process, usages: Sequence[StageUsage]) -> str:
    """Return a phrase for what each repetition adds to the graph: an iterator or a pipeline."""
    if not any(count_if_accumulating(process, usage.node.id) for usage in usages):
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


# Iterators or datasets that are made anew while the old ones are kept


@rule(
    Kind.ITERATORS_KEPT,
    cause="A loop makes new iterators, and the old ones are kept.",
    fix="Store results, not iterators.",
)
def iterators_kept(case: Case) -> Explanation | None:
    return _explain_kept(case, "iterator")


@rule(
    Kind.DATASETS_KEPT,
    cause="A loop makes new datasets, and the old ones are kept.",
    fix="Build the dataset once.",
)
def datasets_kept(case: Case) -> Explanation | None:
    return _explain_kept(case, "dataset")


def _explain_kept(case: Case, thing: str) -> Explanation | None:
    """Explain a stage's growth by old objects that are kept. `thing` is "iterator" or "dataset"."""
    usage, process = case.account.stage, case.process
    if not (usage and case.shape.grows):
        return None
    instances = case.breakdown.live_instances_with(process, usage)
    if instances is None:
        return None
    usages = [case.account.space.stages[stage_id] for stage_id in instances.stages]
    largest = max(usages, key=lambda usage: usage.peak)
    # The data of a source or a cache belongs to the dataset. Other buffers belong to the iterator.
    is_shared_by_iterators = largest.node.op in (*SOURCES, "Cache")
    in_dataset = is_shared_by_iterators and count_if_accumulating(process, largest.node.id)
    kept_in = "iterator" if instances.are_iterators and not in_dataset else "dataset"
    if thing != kept_in:
        return None
    return Explanation(
        Strength.SEEN, partial(_describe_kept, instances, thing), group_keys=[instances.subject]
    )


def _describe_kept(instances: LiveInstances, thing: str, footprint: Footprint) -> Description:
    case = footprint.main_case
    largest, stages = case.account.stage, case.account.space.stages
    assert largest
    node_ids = [stages[stage_id].node.id for stage_id in instances.stages]
    keeper = case.process.keeper_of({instances.subject, *node_ids})
    reason = "something in the program refers to them or to something built from them"
    store_less = Advice(
        f"Find the list, dict or object that stores each {thing}, and store only the results that"
        " you need from it."
    )
    if keeper:
        name = keeper.reference.expression
        reason = f"they are kept by {keepers.describe_keeper(keeper)}"
        store_less = Advice(f"Store only the results that you need in `{name}`, not the {thing}.")
    if thing == "iterator":
        make_once = Advice(
            "make one iterator before the loop, which changes results: it goes on where it"
            " stopped, and does not start again.",
            effect=Effect.ORDER,
            is_alternative=True,
        )
    else:
        make_once = Advice("If the data does not change, build the dataset once before the loop.")
    return Description(
        summary=f"a new {thing} is made in every {footprint.unit}, and the old ones are kept",
        evidence=[
            f"{instances.alive:,} {thing}s made by this line still exist, because {reason}.",
            f"Each keeps about {size(footprint.held / instances.alive)}, mostly in"
            f" {case.account.name}.",
        ],
        fixes=[store_less, make_once],
        call=instances.call if thing == "iterator" else largest.stage.call,
        stage=largest,
        kept_by=keeper.reference.expression if keeper else None,
    )


# A stage that holds ever more, although its arguments do not call for that

# Refills in this share of the repetitions count as one in each. The first and last may be missed.
_REFILLED_SHARE = 0.75

# A stage with this many times its capacity has the data of earlier datasets too.
_SEVERAL_FILLINGS = 2

_BY_KEY = ("GroupByWindow", "GroupByReducer", "Unique")


@rule(
    Kind.GROWING_STAGE,
    cause="A stage holds more in every epoch, or its windows never close.",
    fix="Cap the data, or use fewer keys.",
)
def growing_stage(case: Case) -> Explanation | None:
    usage = case.account.stage
    if not (usage and case.shape.grows):
        return None
    if case.keeps_pace(usage.iterators):
        evidence = (
            f"{int(max(usage.iterators)):,} iterators over it exist, and the number is rising."
        )
        fix = Advice("Drop each iterator when you have finished with it.")
    elif _is_refilled_each_repetition(case, usage) and _fits_in_one_filling(usage):
        evidence = "It is refilled on each pass, and each pass has more data."
        fix = Advice(
            "The data or the buffer size behind it keeps growing. Cap it, for example by keeping"
            " only the most recent examples. That changes results, since the older ones are no"
            " longer used.",
            effect=Effect.OTHER,
        )
    elif usage.node.op in _BY_KEY and not usage.name.startswith("bucket_by"):
        evidence = (
            "It keeps each key's elements until that key's window is full or the data ends. More"
            " and more windows are waiting."
        )
        fix = Advice(
            "Use a key with fewer values, such as `key % 64`, or a window that every key can fill."
            " Or sort the data by its key, and use `batch`. Each of these changes results, since"
            " the elements are grouped differently.",
            effect=Effect.BATCHES,
        )
    else:
        return None
    return Explanation(
        Strength.COUNTED,
        lambda footprint: Description(
            summary=f"`{usage.name}` holds more in every {footprint.unit}",
            evidence=[evidence, f"It has reached {size(usage.peak)}.", *library_evidence(usage)],
            fixes=[fix],
            call=usage.stage.call,
            stage=usage,
        ),
    )


def _fits_in_one_filling(usage: StageUsage) -> bool:
    """Return whether one dataset of the stage can account for its peak, as far as is known."""
    if usage.capacity is None or usage.capacity.bytes is None:
        return True
    return usage.peak < _SEVERAL_FILLINGS * usage.capacity.bytes


def _is_refilled_each_repetition(case: Case, usage: StageUsage) -> bool:
    """Return whether the stage is refilled in about every repetition of an outer loop.

    That excludes a buffer that fills once over many epochs, and one that autotuning enlarges.
    """
    phase, timeline = case.shape.phase, case.process.timeline
    if not phase or phase.judging_axis is phase.axes[-1] or usage.bound == "autotuned":
        return False
    census = timeline.censuses.get(usage.node.id, [])
    holdings = timeline.holdings_on(case.account.space.device).get(usage.node.id, [])
    times_made = census[-1][1].made if census else 0
    if holdings and usage.node.op != "Cache":
        times_made = max(times_made, holdings[-1][1].iterators_made // usage.copies)
    return times_made >= _REFILLED_SHARE * phase.judging_axis.repetitions
