"""Works out what a pipeline's caches and shuffle buffers have still to take in."""

from collections.abc import Iterator

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.forecast.assumptions import (
    CacheFills,
    Missing,
    UnknownAboutHolder,
    UnreadBufferFills,
)
from tfleak.analysis.forecast.projection import Contribution, Curve, jump
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import Progress, dataset_of
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.trend import Trend
from tfleak.recording.events import ENDLESS, Node
from tfleak.recording.events.pipelines import BATCHES, FILE_READERS, MAPS, SHUFFLES, SOURCES

_LENGTH_ERROR = 0.1  # the relative error of a dataset's length where that is only estimated
_NOTABLE_OVERHEAD = 0.1  # a cache's bookkeeping is mentioned if it adds more than this share
_UNREAD_SHARE = 0.25  # a buffer that has held more than this share of its ceiling has been read


def project_cache(account: Account, trend: Trend, progress: Progress | None) -> Contribution | None:
    """Project a cache that is being filled. Return None if its length is unknown or endless."""
    usage, process = account.stage, account.space.process
    assert usage
    length = _elements_in_one_pass(process, usage.node)
    if not (length and usage.peak_elements):
        return None
    now = account.bytes[progress.indices[-1] if progress else -1]
    full = max(account.bytes) * max(length / usage.peak_elements, 1)

    # A cache that feeds the loop fills at the loop's pace, and the job may end before it is full.
    if progress and trend.rate > 0 and _feeds_the_loop(progress, usage.node):
        likely = Curve(trend.rate, ceiling=full - now)
    else:
        likely = jump(full - now)

    is_exact = process.exact_sizes.cardinality(usage.node) is not None
    error = 0 if is_exact else _LENGTH_ERROR
    has_overhead = usage.ceiling and full > (1 + _NOTABLE_OVERHEAD) * usage.ceiling
    assumption = CacheFills(account.name, length, is_exact, full if has_overhead else None)
    return Contribution(likely.scaled(1 - error), likely, likely.scaled(1 + error), assumption)


def project_unread_buffers(
    breakdown: Breakdown, progress: Progress | None
) -> Iterator[Contribution]:
    """Project the buffers that have been built and not yet read, such as those for validation."""
    process = breakdown.space.process
    delay = 0.0
    if progress:  # they are assumed to be read when the outermost loop's iteration ends
        delay = min(progress.left_of_iteration(0) or 0, progress.left or 0)
    for usage in breakdown.stages.values():
        if not _is_unread_buffer(usage, process):
            continue
        name = process.mention(usage.node)
        full = _bytes_when_full(breakdown, usage)
        if full is not None:
            filling = jump(full, delay)
            is_certain = progress and _is_validation_data(progress, usage.node)
            low = filling if is_certain else Curve()
            yield Contribution(low, filling, filling, UnreadBufferFills(name))
        elif usage.node.op == "Cache":
            yield Contribution(unknown=UnknownAboutHolder(name, Missing.UNREAD_SIZE))


def _is_unread_buffer(usage: StageUsage, process: Process) -> bool:
    node = usage.node
    if node.op not in ("Cache", *SHUFFLES) or not usage.capacity or node.outer is not None:
        return False
    if usage.peak > _UNREAD_SHARE * (usage.ceiling or 0) or _is_being_read(usage, process):
        return False
    return _is_alive(process, node) and _has_its_own_data(process, node)


def _is_alive(process: Process, node: Node) -> bool:
    """Return whether a dataset still exists, by itself or as the input of another."""
    datasets = (node, *process.topology.downstream(node))
    return any(process.timeline.alive(dataset.id)[-1] for dataset in datasets)


def _is_being_read(usage: StageUsage, process: Process) -> bool:
    """Return whether an iterator is filling the buffer, and has not only peeked at one element."""
    if usage.bytes[-1] > 0:
        return True
    downstream = {node.id for node in process.topology.downstream(usage.node)}
    has_open_iterator = any(
        consumer.node in downstream and process.timeline.alive(consumer.id)[-1]
        for consumer in process.topology.consumers
    )
    return bool(usage.peak) and has_open_iterator


def _is_validation_data(progress: Progress, node: Node) -> bool:
    """Return whether the stage feeds `fit`'s validation data, which Keras is sure to read."""
    validation = {level.loop.validation for level in progress.levels}
    return any(later.id in validation for later in progress.process.topology.downstream(node))


def _has_its_own_data(process: Process, node: Node) -> bool:
    """Return whether a buffer's elements are new, and not references to a source's or a cache's."""
    for earlier in process.topology.straight_upstream(node):
        if earlier.op in (*MAPS, *BATCHES, *FILE_READERS, "FlatMap"):
            return True
        if earlier.op == "Cache" or earlier.op in SOURCES:
            return bool(earlier.arguments.get("to_file"))
    return True


def _bytes_when_full(breakdown: Breakdown, usage: StageUsage) -> float | None:
    element_bytes = usage.element_bytes or _element_bytes_of_similar_stage(breakdown, usage.node)
    elements = None
    if usage.node.op == "Cache":
        elements = _elements_in_one_pass(breakdown.space.process, usage.node)
    if not elements and usage.capacity:
        elements = usage.capacity.elements
    return elements * element_bytes if elements and element_bytes else None


def _element_bytes_of_similar_stage(breakdown: Breakdown, node: Node) -> float | None:
    """Return the element size of a stage that has been read, and has the same op and spec."""
    for other in breakdown.stages.values():
        is_similar = other.node.op == node.op and other.node.element == node.element
        if is_similar and other.peak and other.element_bytes:
            return other.element_bytes
    return None


def _elements_in_one_pass(process: Process, node: Node) -> int | None:
    """Return how many of a dataset's elements one pass reads, allowing for any later `take`."""
    sizes, outputs = process.likely_sizes, process.topology.outputs
    length = sizes.cardinality(node)
    if length is None or length == ENDLESS:
        return None
    seen = {node.id}
    while len(outputs[node.id]) == 1 and outputs[node.id][0].id not in seen:
        before = sizes.cardinality(node)
        node = outputs[node.id][0]
        seen.add(node.id)
        after = sizes.cardinality(node)
        if node.op == "Repeat" or not before or after is None:
            break
        if node.op == "Take":
            length = round(length * after / before)
    return length


def _feeds_the_loop(progress: Progress, node: Node) -> bool:
    """Return whether the loops read from this stage, or may because their datasets are unknown."""
    process = progress.process
    iterated = set()
    for level in progress.levels:
        dataset = dataset_of(process, level.loop)
        if dataset:
            iterated.add(dataset.id)
    if not iterated:
        return True
    return any(later.id in iterated for later in process.topology.downstream(node))
