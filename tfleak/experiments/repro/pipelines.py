"""Recipes for tf.data findings, which rebuild the pipeline and the loop that reads it."""

import math
from dataclasses import dataclass

from tfleak.analysis import DEFAULT_POLICY, StageUsage
from tfleak.experiments.repro.dataset_code import DatasetCode, divide_count
from tfleak.experiments.repro.measurements import MAX_ELEMENTS, Target
from tfleak.experiments.repro.script import (
    CannotRebuild,
    Draft,
    RecordedFinding,
    indented,
    loop,
    report_lines,
)
from tfleak.experiments.repro.stage_writer import NEVER_COMPLETE, InputRequest, StageWriter
from tfleak.recording.events import Call, Consumer, Node
from tfleak.recording.events.pipelines import SOURCES
from tfleak.report.words import MIB, size

_STEPS = 48
_MAX_STEPS = 200_000
_KEPT_PIPELINE_STEPS = 4  # a pipeline that is kept in every epoch only has to be started
_MIN_EPOCHS = 2 * DEFAULT_POLICY.fewest_repetitions
_MIN_EPOCHS_OF_SHORT_JOB = DEFAULT_POLICY.fewest_repetitions + 2  # enough to judge, with a margin
_QUICK_EPOCHS = 40  # a script runs more than this only if fewer would not add up to a leak
_MAX_EPOCHS = 1200  # a leak that needs more would take too long to show
_SMALL_PIPELINE_EPOCHS = 150  # for a pipeline whose stages hold almost nothing
_MIN_LEAK_BYTES = 1.75 * DEFAULT_POLICY.least_leak  # enough to be reported as a leak, with a margin
_GRAPH_COPIES = 5  # copies of a constant once it has been run, as measured on 2.22 and 2.15
_MAX_ITERATORS = 256
_EXPLAINED_SHARE = 0.7  # if stages held less of a leak than this, the script must add the rest
# A script sleeps so that a buffer can fill. These rough rates say for how long.
_FILL_START_SECONDS = 2
_FILL_BYTES_PER_SECOND = 150 * MIB
_FILL_ELEMENTS_PER_SECOND = 3000
_MAX_FILL_SECONDS = 60
_CACHE_GROWTH_SECONDS = 1.5  # long enough for several samples to see a cache grow
# A buffer that fills once in every epoch gets a shorter wait, since the waits add up.
_EPOCH_FILL_START_SECONDS = 0.05
_EPOCH_FILL_BYTES_PER_SECOND = 500 * MIB
_PARTIAL_READ_DIVISOR = (
    8  # reading an eighth of a dataset leaves its iterator well short of the end
)
# The buffers of these ops fill only while the loop that reads them is slower than they are.
_RUN_AHEAD = ("Prefetch", "ParallelMap", "ParallelBatch", "ParallelInterleave", "MapAndBatch")
_TITLES = {
    "shuffle-buffer": "A tf.data shuffle holds its whole buffer in memory.",
    "prefetch-buffer": "A tf.data prefetch holds its whole buffer in memory.",
    "cache": "A tf.data cache holds every element in memory.",
    "unfinished-cache": "A tf.data cache that is never read to its end is refilled in every epoch.",
    "endless-cache": "A tf.data cache over endless data grows for as long as it is read.",
    "tensor-slices": "A dataset that is made from arrays keeps its own copy of them.",
    "gpu-tensor-slices": "A dataset that is made from arrays puts a copy of them on the GPU.",
    "read-buffer": "Each file that tf.data has open holds a read buffer.",
    "parallel-buffer": "A parallel map holds an element for each of its calls.",
    "interleave-buffer": "An interleave holds each input that it has open.",
    "window-buffer": "tf.data holds the elements of every unfinished window or bucket.",
    "batch-buffer": "A tf.data batch holds all of its elements before it joins them.",
    "stage-buffer": "A tf.data stage holds the elements that it has taken in.",
}
ONE_STAGE_KINDS = tuple(_TITLES)


@dataclass(frozen=True)
class _Pipeline:
    """The code that builds a pipeline, and what a loop must know to read it."""

    setup: list[str]
    code: DatasetCode
    steps: int  # how many elements must be read to fill the target stage
    feed: str  # the code for the initializer's feed_dict, with a leading comma, or ""
    graph_mode: bool

    @property
    def build_lines(self) -> list[str]:
        return list(self.code.lines)

    def steps_within(self, available: float) -> int:
        """Return the steps to run if only `available` elements may be read, and at least one."""
        return int(min(self.steps, max(available, 1)))


def one_stage(recorded: RecordedFinding) -> Draft:
    """Write a script in which one stage of a pipeline fills up and holds its memory."""
    finding, usage = recorded.finding, _find_stage(recorded)
    wanted = recorded.held
    if finding.still_filling and finding.ceiling_bytes and usage.node.op != "Cache":
        wanted = max(int(finding.ceiling_bytes), 1)
    share = min(recorded.budget / wanted, 1)
    if usage.node.op not in SOURCES:
        count = (usage.peak_elements or 1) * wanted / recorded.held
        share = min(share, MAX_ELEMENTS / max(count, 1))
    last = _find_last_dataset(recorded, usage.node)
    pipeline = _rebuild(recorded, Target(usage, share), last)
    expected = round(wanted * share)
    wait = _step_delay(recorded, usage, share, expected, pipeline.steps)
    # Inside an interleave, the copies of a stage come from the interleave and not from iterators.
    iterators = 1 if usage.node.outer else round(usage.copies / max(pipeline.code.copies, 1))
    reading = _read_loop(pipeline, wait, min(iterators, _MAX_ITERATORS))
    if finding.kind == "unfinished-cache":
        reading = ["for epoch in range(3):", *indented(reading)]
    elif _iterators_made(recorded, last) > max(iterators, 1) and not (wait or pipeline.graph_mode):
        # The job read its data more than once. Do so too where a second pass is quick.
        reading = ["for epoch in range(2):", *indented(reading)]
    body = [*pipeline.setup, *pipeline.build_lines, 'report("built")', "", *_session(pipeline)]
    return Draft(_TITLES[finding.kind], [*body, *reading], expected, pipeline.graph_mode)


def _step_delay(
    recorded: RecordedFinding, usage: StageUsage, share: float, expected_bytes: int, steps: int
) -> list[str]:
    """Return a sleep for each step, if the stage needs time to fill or to be seen growing."""
    finding = recorded.finding
    if usage.node.op in _RUN_AHEAD or usage.node.outer:
        elements = (usage.peak_elements or 0) * share
        seconds = (
            _FILL_START_SECONDS
            + expected_bytes / _FILL_BYTES_PER_SECOND
            + elements / _FILL_ELEMENTS_PER_SECOND
        )
    elif finding.kind in NEVER_COMPLETE or (finding.kind == "cache" and finding.still_filling):
        seconds = _CACHE_GROWTH_SECONDS
    else:
        return []
    pause = round(min(seconds, _MAX_FILL_SECONDS) / steps, 3)
    if not pause:
        return []
    return [f"time.sleep({pause})  # stands for the work of a step"]


def growing_stage(recorded: RecordedFinding) -> Draft:
    """Write a script in which one stage is given more data in every epoch."""
    usage = _find_stage(recorded)
    if usage.node.op not in ("Shuffle", "Prefetch", "Cache") or usage.node.outer:
        raise CannotRebuild("the recording does not say what makes that stage grow")
    in_all_epochs = max(usage.peak_elements or 1, 1) * _MIN_EPOCHS
    share = min(recorded.budget / recorded.held, MAX_ELEMENTS / in_all_epochs, 1)
    target = Target(usage, share, grows_over=_MIN_EPOCHS)
    pipeline = _rebuild(recorded, target, _find_last_dataset(recorded, usage.node))
    wait = [] if usage.node.op == "Cache" else ["time.sleep(0.01)"]
    epoch = [*pipeline.build_lines, *_read_loop(pipeline, wait, is_quiet=True)]
    return Draft(
        "A tf.data stage is given more data in every epoch, and holds all of it.",
        [*pipeline.setup, *_session(pipeline), *loop("epoch", _MIN_EPOCHS, epoch)],
        round(recorded.held * target.share),
        pipeline.graph_mode,
    )


@dataclass(frozen=True)
class _KeptPipeline:
    """A pipeline of which the job keeps one more copy in every epoch, scaled for the script."""

    pipeline: _Pipeline
    last: Node
    consumers: list[Consumer]  # the finding's line, if that line makes iterators
    is_rebuilt: bool  # each epoch builds the datasets again, and not only an iterator
    epochs: int
    epoch_bytes: int
    unattributed: int  # the part of `epoch_bytes` that no stage was seen to hold
    wait: list[str]  # the code that lets its buffer fill

    def write_body(self, before_loop: list[str], epoch: list[str], epochs: int) -> list[str]:
        """Return a script's body, which builds the pipeline ahead of `before_loop` or `epoch`."""
        if self.is_rebuilt:
            epoch = [*self.pipeline.build_lines, *epoch]
        else:
            before_loop = [*self.pipeline.build_lines, *before_loop]
        return [*self.pipeline.setup, *before_loop, *loop("epoch", epochs, [*epoch, *self.wait])]


def kept_every_epoch(recorded: RecordedFinding) -> Draft:
    """Write a script in which the job or the graph keeps a new iterator or dataset every epoch."""
    kept = _rebuild_kept_pipeline(recorded)
    if kept.pipeline.graph_mode:
        return _kept_by_graph(recorded, kept)
    if recorded.finding.kind == "iterators-kept":
        title = "Each tf.data iterator that is kept also keeps its buffers."
        reading = _partial_read(kept.pipeline, "next(iterator)")
        epoch = ["iterator = iter(dataset)", *reading, "kept.append(iterator)"]
    else:
        title = "Each dataset that is kept also keeps its data."
        epoch = [*_read_loop(kept.pipeline, [], is_quiet=True), "kept.append(dataset)"]
    body = kept.write_body(["kept = []"], epoch, kept.epochs)
    return Draft(title, body, kept.epochs * kept.epoch_bytes)


def _kept_by_graph(recorded: RecordedFinding, kept: _KeptPipeline) -> Draft:
    """Write a script that adds an iterator or an initializer to a TF1 graph in every epoch."""
    pipeline, epochs = kept.pipeline, kept.epochs
    expected: int | None = epochs * kept.epoch_bytes
    if kept.is_rebuilt and kept.unattributed and not pipeline.feed:
        # The unattributed bytes are in objects that the job's own functions refer to.
        expected = None
        if epochs * (kept.epoch_bytes - kept.unattributed) < _MIN_LEAK_BYTES:
            epochs = _SMALL_PIPELINE_EPOCHS
    if kept.is_rebuilt and not kept.consumers and not _iterators_made(recorded, kept.last):
        iterator_lines = _shared_iterator(pipeline)
    else:
        iterator_lines = _iterator(pipeline, _is_one_shot(kept.consumers) and not pipeline.feed)
    epoch = [*iterator_lines, *_partial_read(pipeline, "session.run(element)")]
    return Draft(
        "A tf.data pipeline that joins the graph anew in every epoch is never freed.",
        kept.write_body(_session(pipeline), epoch, epochs),
        expected,
        graph_mode=True,
    )


def _rebuild_kept_pipeline(recorded: RecordedFinding) -> _KeptPipeline:
    """Write the pipeline that the job keeps copies of, and size its epochs to fit the budget."""
    topology = recorded.process.topology
    consumers = [
        consumer
        for consumer in topology.consumers
        if _is_finding_consumer(consumer, recorded) and consumer.node in topology.nodes
    ]
    last, alive = _find_kept_pipeline(recorded, consumers)

    usages = [recorded.stages[node.stage] for node in topology.upstream(last)]
    largest = max(usages, key=lambda usage: usage.peak)
    job_epoch_bytes = max(recorded.held // alive, 1)
    epochs = _choose_epochs(recorded, alive, job_epoch_bytes)
    epoch_bytes = min(job_epoch_bytes, recorded.budget // epochs)
    explained = _explained_bytes(usages, _is_in_graph(recorded, last))
    unattributed = 0
    if explained < _EXPLAINED_SHARE * recorded.held:
        unattributed = max(epoch_bytes - explained // alive, 0)
    target = Target(largest, epoch_bytes / job_epoch_bytes, max(alive, 2), unattributed)

    wait = []
    if largest.node.op in _RUN_AHEAD:
        seconds = _EPOCH_FILL_START_SECONDS + epoch_bytes / _EPOCH_FILL_BYTES_PER_SECOND
        wait = [f"time.sleep({round(seconds, 2)})  # its buffer fills"]
    return _KeptPipeline(
        pipeline=_rebuild(recorded, target, last, steps=_KEPT_PIPELINE_STEPS),
        last=last,
        consumers=consumers,
        is_rebuilt=_peak_alive(recorded, last.id) >= alive / 2,
        epochs=epochs,
        epoch_bytes=epoch_bytes,
        unattributed=unattributed,
        wait=wait,
    )


def _find_kept_pipeline(recorded: RecordedFinding, consumers: list[Consumer]) -> tuple[Node, int]:
    """Return the last dataset of the pipeline that is kept, and how many copies were alive."""
    last = recorded.process.topology.find_node(consumers[0].node) if consumers else None
    if last:
        alive = sum(_peak_alive(recorded, consumer.id) for consumer in consumers)
    else:
        node = _find_stage(recorded).node
        last = _find_last_dataset(recorded, node)
        alive = _peak_alive(recorded, node.id)
    if not alive and recorded.finding.growth:
        alive = recorded.finding.growth.repetitions
    return last, max(alive, 1)


def _choose_epochs(recorded: RecordedFinding, job_epochs: int, epoch_bytes: int) -> int:
    """Choose a number of epochs that is quick and fits the budget, but adds up to a leak."""
    enough_for_leak = math.ceil(_MIN_LEAK_BYTES / epoch_bytes)
    if enough_for_leak > _MAX_EPOCHS:
        raise CannotRebuild(f"at {size(epoch_bytes)} a time, it would take too long to show")
    quick = max(_QUICK_EPOCHS, enough_for_leak)
    within_budget = recorded.budget // epoch_bytes
    preferred = min(job_epochs, quick, within_budget)

    # Two lower bounds override that. The analysis needs several epochs to see a trend, and a leak
    # that was only just large enough in the job gets up to twice the job's epochs.
    min_for_trend = min(max(job_epochs, _MIN_EPOCHS_OF_SHORT_JOB), _MIN_EPOCHS)
    min_for_size = min(enough_for_leak, 2 * job_epochs)
    return max(preferred, min_for_trend, min_for_size)


def _explained_bytes(usages: list[StageUsage], graph_mode: bool) -> int:
    """Return the bytes that these stages account for, including the copies of graph constants."""
    total = 0
    for usage in set(usages):
        is_constant = graph_mode and usage.node.op in SOURCES and usage.node.data_origin != "fed"
        if is_constant:
            total += usage.peak * _GRAPH_COPIES
        else:
            total += usage.peak
    return total


def _is_in_graph(recorded: RecordedFinding, last: Node) -> bool:
    """Return whether the pipeline that ends at `last` was built into a TF1 graph."""
    return any(node.graph_mode for node in recorded.process.topology.upstream(last))


def _rebuild(
    recorded: RecordedFinding, target: Target, last: Node, steps: int = _STEPS
) -> _Pipeline:
    """Write the pipeline that ends at `last`, with enough data to fill the target stage.

    It is written twice: the first pass finds the number of steps, and the length of the sources
    depends on that.
    """
    trial = StageWriter(recorded, target)
    target_elements = trial.write(last, InputRequest("dataset", steps)).target_elements
    if trial.to_fill and target_elements:
        if trial.to_fill / target_elements > _MAX_STEPS:
            raise CannotRebuild("filling its cache would take too many steps")
        steps = math.ceil(trial.to_fill / target_elements)
        if recorded.finding.kind not in NEVER_COMPLETE:
            steps += 1  # a cache is complete once it has been read past its end
    stages = StageWriter(recorded, target)
    code = stages.write(last, InputRequest("dataset", steps))
    if code.window:
        code = code.then("flat_map", f"lambda *w: tf.data.Dataset.zip(w).batch({code.window})")
    feeds = stages.sources.feeds
    feed = ", {" + ", ".join(feeds) + "}" if feeds else ""
    return _Pipeline(stages.sources.setup, code, steps, feed, _is_in_graph(recorded, last))


def _read_loop(
    pipeline: _Pipeline, wait: list[str], iterators: int = 1, is_quiet: bool = False
) -> list[str]:
    """Return a loop that reads the dataset with `iterators` iterators at once."""
    steps = pipeline.steps_within(pipeline.code.count)
    work = list(wait)
    if not is_quiet:
        work += report_lines("step", steps)
    if pipeline.graph_mode:
        whole = pipeline.steps_within(pipeline.code.count - 1)
        run = [f"for step in range({whole}):", *indented(["session.run(element)", *work])]
        return [*_iterator(pipeline, is_one_shot=False), *run]
    dataset = "dataset" if iterators <= 1 else f"zip(*[dataset] * {iterators})"
    if pipeline.code.count > pipeline.steps:
        dataset = f"itertools.islice({dataset}, {steps})"
    return [f"for step, element in enumerate({dataset}):", *indented(work or ["pass"])]


def _partial_read(pipeline: _Pipeline, call: str) -> list[str]:
    """Return code that reads only a few elements, since a finished iterator frees its buffers."""
    steps = pipeline.steps_within(divide_count(pipeline.code.count, _PARTIAL_READ_DIVISOR))
    return [f"for _ in range({steps}):", f"    {call}"] if steps > 1 else [call]


def _iterator(pipeline: _Pipeline, is_one_shot: bool) -> list[str]:
    if is_one_shot:
        return ["element = tf.data.make_one_shot_iterator(dataset).get_next()"]
    return [
        "iterator = tf.data.make_initializable_iterator(dataset)",
        "element = iterator.get_next()",
        f"session.run(iterator.initializer{pipeline.feed})",
    ]


def _shared_iterator(pipeline: _Pipeline) -> list[str]:
    """Return code that makes one iterator, and gives it a new initializer in every epoch."""
    structure = "tf.data.get_output_types(dataset), tf.data.get_output_shapes(dataset)"
    return [
        "if epoch == 0:",
        f"    structure = {structure}",
        "    iterator = tf.data.Iterator.from_structure(*structure)",
        "    element = iterator.get_next()",
        f"session.run(iterator.make_initializer(dataset){pipeline.feed})",
    ]


def _session(pipeline: _Pipeline) -> list[str]:
    return ["session = tf.Session()"] if pipeline.graph_mode else []


def _find_stage(recorded: RecordedFinding) -> StageUsage:
    """Return the stage that the finding names. Of several, return the closest in size."""
    found = []
    for usage in recorded.stages.values():
        if usage.name == recorded.finding.stage and _is_finding_line(usage.stage.call, recorded):
            found.append(usage)
    if not found:
        raise CannotRebuild("the recording does not describe its pipeline")
    return min(found, key=lambda usage: abs(usage.peak - recorded.held))


def _find_last_dataset(recorded: RecordedFinding, node: Node) -> Node:
    """Return the nearest dataset downstream that the job iterated over, or else the furthest."""
    topology = recorded.process.topology
    read = {consumer.node for consumer in topology.consumers}
    queue, seen = [node], {node.id}
    for current in queue:
        if current.id in read:
            return current
        outer = topology.outer(current)
        downstream = topology.outputs[current.id]
        if not downstream and outer:
            downstream = [outer]
        for later in downstream:
            if later.id not in seen and not topology.is_added_by_tensorflow(later):
                seen.add(later.id)
                queue.append(later)
    top_level = [visited for visited in queue if not visited.outer]
    return top_level[-1] if top_level else queue[-1]


def _iterators_made(recorded: RecordedFinding, node: Node) -> int:
    process = recorded.process
    consumer_ids = (
        consumer.id for consumer in process.topology.consumers if consumer.node == node.id
    )
    censuses = filter(None, map(process.timeline.censuses.get, consumer_ids))
    last_changes = (changes[-1] for changes in censuses)
    return sum(census.made for _, census in last_changes)


def _is_finding_consumer(consumer: Consumer, recorded: RecordedFinding) -> bool:
    """Return whether the finding names no stage, and points to the consumer's line."""
    if recorded.finding.stage is not None or not consumer.call.frames:
        return False
    return _is_finding_line(consumer.call, recorded)


def _is_finding_line(call: Call, recorded: RecordedFinding) -> bool:
    """Return whether the call is at the finding's file and line, or neither has a known line."""
    finding = recorded.finding
    if not call.frames:
        return finding.line is None
    frame = call.frames[0]
    return (recorded.process.locations.file(frame), frame.line) == (finding.file, finding.line)


def _is_one_shot(consumers: list[Consumer]) -> bool:
    return any(consumer.call.name == "make_one_shot_iterator" for consumer in consumers)


def _peak_alive(recorded: RecordedFinding, subject: int) -> int:
    """Return the peak number of live objects that a consumer or dataset node created."""
    peak = max(recorded.process.timeline.alive(subject), default=0)
    return max(round(peak), 0)
