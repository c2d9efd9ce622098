"""Works out what a pipeline's caches and shuffle buffers have still to take in."""

import math
from collections.abc import Iterator

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.forecast.assumptions import (
    CacheFills,
    Missing,
    UnknownAboutHolder,
    UnreadBufferFills,
    ViewsPinMore,
)
from tfleak.analysis.forecast.projection import Contribution, Curve, jump
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import Progress, dataset_of
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.model.views import ViewUsage, draws_while_full
from tfleak.analysis.trend import Trend, fit_in_loop
from tfleak.recording.events import ENDLESS, Node
from tfleak.recording.events.pipelines import BATCHES, FILE_READERS, MAPS, SHUFFLES, SOURCES

_LENGTH_ERROR = 0.1  # the relative error of a dataset's length where that is only estimated
_NOTABLE_OVERHEAD = 0.1  # a cache's bookkeeping is mentioned if it adds more than this share
_UNREAD_SHARE = 0.25  # a buffer that has held more than this share of its ceiling has been read
_PINNING_ERROR = 0.1  # the relative error of the model of what shuffled views keep
_FULL_SHARE = 0.9  # a shuffle with this share of its elements counts as full
# An iterator that drew less than this share of its shuffle's buffer only had a look at the data.
_PEEK_SHARE = 0.25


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


def project_shuffled_views(account: Account, progress: Progress | None) -> Contribution | None:
    """Project a shuffle of views that is being read. Return None for any other account.

    It grows with each element that it hands on, until its input, its iterator or the job ends.
    """
    usage, process = account.stage, account.space.process
    if not (usage and usage.views and usage.node.op in SHUFFLES and progress):
        return None
    views, last = usage.views, progress.indices[-1]
    buffer_size = usage.capacity.elements if usage.capacity else None
    if not (buffer_size and views.elements_held[last]):
        return None

    *earlier_passes, drawn = _draws_in_each_pass(views, buffer_size, last)
    most_draws = draws_while_full(usage.node, buffer_size, process.likely_sizes)
    draws_per_position = fit_in_loop(views.elements_received, progress).rate
    if progress.left is not None and draws_per_position > 0:
        most_draws = min(most_draws, drawn + draws_per_position * progress.left)
    likely_draws = most_draws
    longest_pass = max(earlier_passes, default=0)
    if longest_pass >= max(drawn, _PEEK_SHARE * buffer_size):
        likely_draws = min(most_draws, longest_pass)

    # The account also has TensorFlow's bookkeeping, which grows with the parents.
    now = account.bytes[last]
    scale = now / usage.bytes[last] if usage.bytes[last] else 1

    def level(draws: float) -> float:
        return scale * views.bytes_in_shuffle(buffer_size, draws)

    rate = math.inf
    if drawn and draws_per_position > 0:
        rate = draws_per_position * max(level(drawn + 1) - level(drawn), 0)

    def rise_to(final: float) -> Curve:
        return Curve(rate, ceiling=max(final - now, 0))

    likely = level(likely_draws)
    is_length_known = process.likely_sizes.cardinality(usage.node) is not None
    return Contribution(
        low=rise_to((1 - _PINNING_ERROR) * likely) if is_length_known else Curve(),
        likely=rise_to(likely),
        high=rise_to((1 + _PINNING_ERROR) * level(most_draws)),
        assumption=ViewsPinMore(account.name, max(likely, now), is_length_known),
    )


def _draws_in_each_pass(views: ViewUsage, buffer_size: int, last: int) -> list[float]:
    """Return how many elements a shuffle handed on each time that it was full, up to a sample.

    The last figure is for the current pass, and is 0 if the buffer is still being filled.
    """
    passes: list[float] = [0]
    received_when_full = float(buffer_size)
    for index in range(last + 1):
        held, received = views.elements_held[index], views.elements_received[index]
        if held >= _FULL_SHARE * buffer_size:
            passes[-1] = max(received - received_when_full, 0)
            continue
        received_when_full = received + buffer_size - held
        if passes[-1]:
            passes.append(0)
    return passes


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
