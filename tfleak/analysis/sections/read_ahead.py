"""Describes what tf.data pipelines read ahead of their consumers.

One part counts the records that have been read ahead, and says how to drop them. report.json calls
those `in_flight`. The other part warns if AUTOTUNE may grow its buffers past the job's memory
limit.

A record is one element of the source, even if a generator yields batches. The file names that feed
a reader are not records. A buffer of fixed size counts as full, and an autotuned one with the most
that it was measured to hold. Windows, buckets and read buffers are worked out from their bytes.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.model.api import ApiNames
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Pipeline, StageUsage
from tfleak.analysis.model.topology import reach
from tfleak.recording.events import AUTOTUNE, Node
from tfleak.recording.events.pipelines import BATCHES, FILE_READERS, INTERLEAVES, SHUFFLES, SOURCES
from tfleak.report import InFlight, InFlightStage
from tfleak.report.words import counted, round_down, size

_NESTING_OPS = ("FlatMap", *INTERLEAVES)
_RECORD_MAKING_OPS = (*FILE_READERS, *SOURCES, "Generator", "Range")
_MAX_NAMED = 6

# AUTOTUNE's budget, as a share of the machine's free RAM, which leaves out the page cache. It is
# `kRamBudgetShare` in
# https://github.com/tensorflow/tensorflow/blob/v2.15.0/tensorflow/core/framework/model.h
_AUTOTUNE_SHARE = 0.5
_ADVISED_BUDGET_SHARE = 0.25  # of the limit
# TensorFlow adds a tuned prefetch to nearly every pipeline. It is usually small, and is blamed only
# if it has held this share of the limit.
_NOTABLE_PREFETCH_SHARE = 0.05


def describe(breakdown: Breakdown) -> Iterator[InFlight]:
    """Yield the records that have been read ahead in each pipeline that the job iterates over.

    A pipeline that only feeds another is counted in that one.
    """
    process = breakdown.space.process
    topology = process.topology
    read_stages = set()
    for consumer in topology.consumers:
        if consumer.node in topology.nodes:
            read_stages.add(topology.nodes[consumer.node].stage)

    counter = _RecordCounter(process, breakdown.stages)
    for pipeline in breakdown.space.pipelines:
        nodes = [topology.members[usage.stage.id][-1] for usage in pipeline.usages]
        feeds_nothing = nodes[-1].outer is None and not topology.outputs[nodes[-1].id]
        if feeds_nothing or any(usage.stage.id in read_stages for usage in pipeline.usages):
            stages = counter.stages_with_records(nodes)
            records = {usage: counter.records_in(usage) for usage in stages}
            yield _describe_pipeline(process, pipeline.label, records)


class _RecordCounter:
    """Counts the records in a process's stages.

    A record is an element of the innermost source. The file names that feed that are not records.
    """

    def __init__(self, process: Process, stages: Mapping[int, StageUsage]) -> None:
        self._process = process
        self._stages = stages
        self._topology = process.topology
        self._per_element: dict[int, float] = {}
        for node in self._topology.nodes.values():  # in build order, so inputs come first
            self._per_element[node.id] = self._count_records_per_element(node)

    def stages_with_records(self, pipeline: Sequence[Node]) -> list[StageUsage]:
        """Return the stages that a pipeline's records pass through, in that order."""
        last_first = []
        for node in reversed(pipeline):
            last_first.append(node)
            if self._makes_records(node):
                break
        nodes = list(reach(last_first, self._record_sources))
        stage_ids = dict.fromkeys(node.stage for node in reversed(nodes))
        return [self._stages[stage_id] for stage_id in stage_ids]

    def records_in(self, usage: StageUsage) -> int | None:
        """Return how many records a stage holds for one iterator.

        The result is None where TensorFlow chooses the number, and nothing measured it.
        """
        node = usage.node
        if node.op in (*SOURCES, "Cache") or self._was_merged_away(usage):
            return 0
        capacity = self._process.exact_sizes.capacity(node)
        per_element = self._records_per_element(node)
        if capacity and capacity.elements is not None:
            copies = usage.copies if node.outer else 1
            return round(capacity.elements * per_element * copies)

        is_tuned = capacity and node.op not in FILE_READERS
        # TensorFlow may run a plain map in parallel, and the ledger then counts its elements.
        if is_tuned or (node.op == "Map" and usage.peak_elements):
            if usage.peak_elements is None:
                return None
            return round(usage.peak_elements * per_element)
        if node.op in FILE_READERS or "Window" in node.op or node.op.startswith("Parallel"):
            return self._records_from_bytes(usage)
        # A plain batch or map works only while its consumer waits, and keeps nothing in between.
        return 0

    def _records_from_bytes(self, usage: StageUsage) -> int:
        """Return a stage's records, from its peak and the size of the elements that it buffers."""
        node = usage.node
        inner, inputs = self._topology.inner(node), self._topology.inputs(node)
        buffered = node
        if node.op in _NESTING_OPS and inner:
            buffered = inner[-1]
        elif node.op not in FILE_READERS and inputs:
            buffered = inputs[0]
        element_bytes = self._process.exact_sizes.element_bytes(buffered)
        if not element_bytes:
            return 0
        return round(usage.peak // element_bytes * self._records_per_element(buffered))

    def _record_sources(self, node: Node) -> list[Node]:
        """Return the datasets from which a dataset gets its records."""
        inner_output = self._topology.inner(node)[-1:]
        if self._makes_records(node):
            return inner_output
        return self._topology.inputs(node) + inner_output

    def _was_merged_away(self, usage: StageUsage) -> bool:
        """Return whether TensorFlow fused a parallel stage into another, as a map into a batch."""
        is_parallel = usage.node.op.startswith("Parallel")
        return is_parallel and self._process.has_ledger and not any(usage.iterators)

    def _makes_records(self, node: Node) -> bool:
        """Return whether records begin in this dataset, or in one that is nested inside it."""
        if node.op in FILE_READERS:
            return True
        if node.op not in _NESTING_OPS:
            return False
        return any(
            inner.op in _RECORD_MAKING_OPS or self._makes_records(inner)
            for inner in self._topology.inner(node)
        )

    def _records_per_element(self, node: Node) -> float:
        return self._per_element.get(node.id, 1)

    def _count_records_per_element(self, node: Node) -> float:
        """Return how many records are in one element of a node, such as 32 after `batch(32)`."""
        inputs, inner = self._topology.inputs(node), self._topology.inner(node)
        per_input = max(map(self._records_per_element, inputs), default=1)
        is_window = "Window" in node.op
        has_no_known_batch = inner and self._records_per_element(inner[-1]) == 1
        if is_window and has_no_known_batch and inputs:
            # Each bucket has a batch size of its own, which only the running graph knows.
            output_bytes = self._process.exact_sizes.element_bytes(node)
            input_bytes = self._process.exact_sizes.element_bytes(inputs[0])
            if output_bytes and input_bytes:
                return per_input * max(output_bytes / input_bytes, 1)
            return per_input
        if inner and (is_window or node.op in _NESTING_OPS):
            return self._records_per_element(inner[-1])
        if node.op in BATCHES:
            return per_input * (node.arguments.get("batch_size") or 1)
        if node.op == "TensorSlice" and node.outer and self._process.call_of(node).library:
            # Keras batches arrays by slicing a table of row numbers.
            return next((part.shape[0] or 1 for part in node.element if part.shape), 1)
        if node.op in ("Unbatch", *FILE_READERS):
            return 1
        return per_input


def _describe_pipeline(
    process: Process, label: str, records: Mapping[StageUsage, int | None]
) -> InFlight:
    """Describe one pipeline, given the records in each of its stages in order."""
    usages = list(records)
    holding = [usage for usage in usages if records[usage] != 0]
    stages = [_describe_stage(process, usage, records[usage]) for usage in holding]
    # Only the ledger sees the prefetch that TensorFlow adds.
    may_have_prefetch = not process.has_ledger and usages[-1].node.op != "Prefetch"
    total = None
    if None not in records.values() and not may_have_prefetch:
        total = sum(count or 0 for count in records.values())
    return InFlight(
        pipeline=label,
        pid=process.pid,
        records=total,
        stages=stages,
        summary=_summarize(total, stages, may_have_prefetch),
        flush=_advise_on_flushing(holding, usages, may_have_prefetch, process.api),
    )


def _describe_stage(process: Process, usage: StageUsage, records: int | None) -> InFlightStage:
    frame = usage.frame
    return InFlightStage(
        name=usage.name,
        file=process.locations.file(frame) if frame else None,
        line=frame.line if frame else None,
        added_by=usage.added_by,
        records=records,
    )


def _summarize(total: int | None, stages: Sequence[InFlightStage], may_have_prefetch: bool) -> str:
    """Return a sentence with the total number of records, and the stages that have the most."""
    if total is not None and not stages:
        return "Nothing is read ahead: each record is read when your loop asks for it."
    name_counts = Counter(stage.name for stage in stages if not stage.added_by)
    largest_first = sorted(stages, key=lambda stage: -(stage.records or 0))
    parts = []
    for stage in largest_first[:_MAX_NAMED]:
        count = "an unknown number" if stage.records is None else f"{stage.records:,}"
        if stage.added_by:
            parts.append(f"{count} in the {stage.name} that {stage.added_by} added")
        elif name_counts[stage.name] > 1:
            parts.append(f"{count} in {stage.name} (line {stage.line})")
        else:
            parts.append(f"{count} in {stage.name}")
    if len(stages) > _MAX_NAMED:
        parts.append("more in other stages")
    if may_have_prefetch:
        parts.append("any in a prefetch that TensorFlow may have added")
    amount = "" if total is None else f" up to {counted(total, 'record')}"
    return f"The pipeline reads{amount} ahead of your loop: {', '.join(parts)}."


def _advise_on_flushing(
    holding: Sequence[StageUsage],
    usages: Sequence[StageUsage],
    may_have_prefetch: bool,
    api: ApiNames,
) -> str | None:
    """Say how to drop the records in `holding`, which are some of a pipeline's `usages`."""
    if all(usage.stage.call.library for usage in usages):
        return None  # its iterators are the library's too
    advice = []
    if holding or may_have_prefetch:
        how = "make a new iterator"
        if any(usage.node.graph_mode for usage in usages):
            how = "run the iterator's initializer again"
        advice.append(
            f"If the source changes, your loop still receives these records. To drop them, {how}."
        )
    if any(usage.node.op in SHUFFLES for usage in holding):
        advice.append("A shuffle releases its old records at random, over many steps.")
    option = api.name("inject_prefetch")
    has_added_stage = any(usage.stage.added_by_tensorflow for usage in holding)
    if option and (may_have_prefetch or has_added_stage):
        advice.append(
            f"To stop TensorFlow from reading ahead by itself, set `{option} = False` in the"
            " dataset's options."
        )
    if any(usage.node.op == "Cache" for usage in usages):
        advice.append(
            "A full cache replays its first pass even to a new iterator: build the dataset again,"
            " and delete the cache's files if it has any."
        )
    return " ".join(advice) or None


def autotune_remarks(job: Job) -> Iterator[str]:
    """Yield a warning for each process in which AUTOTUNE's budget is above the memory limit.

    AUTOTUNE takes its budget from the machine's free RAM, and knows nothing of the job's limit.
    """
    launch = job.launch
    if not (launch and launch.available_bytes and launch.limit_bytes):
        return
    free = launch.free_bytes or launch.available_bytes  # an older recording has only the latter
    budget, limit = _AUTOTUNE_SHARE * free, launch.limit_bytes
    if budget <= limit:
        return
    for process, space in job.host_spaces.items():
        usage = _find_uncapped_stage(space.pipelines, limit)
        if usage is None:
            continue
        fix = "Give it a number in place of AUTOTUNE."
        option = process.api.name("ram_budget")
        if option:
            fix = (
                f"Cap it with `options.{option} = {round_down(_ADVISED_BUDGET_SHARE * limit):_}` in"
                " a `tf.data.Options()`, and `dataset.with_options(options)`."
            )
        yield (
            f"AUTOTUNE in {process.mention(usage.node)} may use half of the machine's free RAM,"
            f" {size(budget)}, which is more than the {size(limit)} limit. {fix}"
        )


def _find_uncapped_stage(pipelines: Sequence[Pipeline], limit: int) -> StageUsage | None:
    """Return the first autotuned stage whose pipeline has no budget within the limit."""
    for pipeline in pipelines:
        if any(_caps_autotune(usage.node, limit) for usage in pipeline.usages):
            continue
        for usage in pipeline.usages:
            arguments = usage.node.arguments
            is_tuned = AUTOTUNE in (
                arguments.get("buffer_size"),
                arguments.get("num_parallel_calls"),
            )
            is_small = usage.peak < _NOTABLE_PREFETCH_SHARE * limit
            is_negligible = usage.stage.added_by_tensorflow and is_small
            # A shuffle's size of -1 looks like AUTOTUNE, but means that it takes all of its input.
            if is_tuned and not is_negligible and usage.node.op != "Shuffle":
                return usage
    return None


def _caps_autotune(node: Node, limit: int) -> bool:
    """Return whether a dataset's options turn AUTOTUNE off, or give it a budget within `limit`."""
    budget = node.arguments.get("ram_budget") or 0
    return node.arguments.get("autotune") == 0 or 0 < budget <= limit
