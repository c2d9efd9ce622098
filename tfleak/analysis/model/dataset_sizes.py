"""Works out the sizes of datasets that the ledger did not measure.

`ExactSizes` gives cardinalities and capacities from element specs and arguments. `LikelySizes` adds
likely cardinalities, and `ByteEstimates` turns capacities into bytes over time.

A buffer that is being read counts as full. A cache fills with the steps, but never by more than the
process really grew. Strings and ragged elements cannot be sized.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import mean
from typing import Literal

from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.analysis.model.topology import Topology, reach
from tfleak.recording.events import AUTOTUNE, ENDLESS, Flow, Node
from tfleak.recording.events.pipelines import (
    BATCHES,
    FILE_READERS,
    INTERLEAVES,
    MAPS,
    SHUFFLES,
    SOURCES,
)

# `enumerate` and `counter` count to 2**63, so a range of more than this length is endless.
_LONGEST_RANGE = 1 << 61

_WRAPPERS = ("Options", "Optimize", "Model", "Prefetch", "Cache", "Shuffle", "Snapshot")
_ONE_FOR_ONE = (*MAPS, *_WRAPPERS, "Scan", "CopyToDevice", "Restructured", "DenseToRagged")
_MAY_STOP_EARLY = ("TakeWhile", "Unique")

# The bytes that TensorFlow needs for a string, beside its text. See `TF_TString` in
# https://github.com/tensorflow/tensorflow/blob/v2.4.4/tensorflow/core/platform/ctstring_internal.h
_STRING_OVERHEAD = 24
# The bytes that a file adds to each record. For a TFRecord, see `kHeaderSize` and `kFooterSize` in
# https://github.com/tensorflow/tensorflow/blob/v2.4.4/tensorflow/core/lib/io/record_writer.h
_FRAMING = {"TFRecord": 16, "TextLine": 1}
_MIN_ELEMENTS = 8  # in and out of a stage, for their ratio to be trusted
Bound = Literal["fixed", "autotuned", "none", "unknown"]  # what limits a buffer


@dataclass(frozen=True)
class Capacity:
    """The most that one iterator can hold, or one dataset if its iterators share the data."""

    bound: Bound
    elements: int | None = None
    bytes: int | None = None


class ExactSizes:
    """Gives each dataset's cardinality, element size and capacity, where those can be known."""

    def __init__(self, topology: Topology, measured_inputs: dict[int, int]) -> None:
        """`measured_inputs` maps each node id to the mean size of the elements it received."""
        self.topology = topology
        self._measured_inputs = measured_inputs
        self._cardinalities: dict[int, int | None] = {}
        self._batch_sizes: dict[int, int | None] = {}
        for node in topology.nodes.values():  # in build order, so inputs come first
            self._cardinalities[node.id] = self.cardinality(node)
            self._batch_sizes[node.id] = self.batch_size(node)

    def capacity(self, node: Node) -> Capacity | None:
        """Return the capacity of a dataset's buffer, or None if it buffers next to nothing."""
        arguments = node.arguments
        element_bytes = self.element_bytes(node)
        buffer_size = arguments.get("buffer_size")
        available = self._input_cardinality(node)
        if node.op in SOURCES:
            if node.outer is not None:
                return None  # it slices an element that the outer stage holds
            if node.data_origin == "fed":
                return Capacity("unknown")
            return _fixed(arguments.get("rows", 1), element_bytes)
        if node.op in FILE_READERS:
            return Capacity("fixed", None, buffer_size) if buffer_size else None
        if node.op == "Cache" and arguments.get("to_file"):
            return None
        shuffles_everything = node.op in SHUFFLES and (buffer_size or 0) < 0
        if node.op == "Cache" or shuffles_everything:
            return Capacity("none") if available == ENDLESS else _fixed(available, element_bytes)
        if node.op == "ParallelMap":
            buffer_size = arguments.get("num_parallel_calls")
        elif node.op not in (*SHUFFLES, "Prefetch"):
            return None
        if buffer_size == AUTOTUNE:
            return Capacity("autotuned")
        if buffer_size is not None and available is not None and available != ENDLESS:
            buffer_size = min(buffer_size, available)
        return _fixed(buffer_size, element_bytes)

    def element_bytes(self, node: Node) -> int | None:
        """Return the size of a node's elements: from their spec, or else as measured."""
        from_spec = self._bytes_from_spec(node)
        return self._measured_output(node) if from_spec is None else from_spec

    def _bytes_from_spec(self, node: Node) -> int | None:
        """Return an element's size from its dtypes and shapes, or None if they leave it open."""
        if not node.element:
            return None
        total = 0
        for component in node.element:
            if component.layout != "dense":
                return None
            if component.shape is None or component.item_bytes is None:
                return None
            size = component.item_bytes
            for position, length in enumerate(component.shape):
                if position == 0 and length is None:
                    length = self.batch_size(node)
                if length is None:
                    return None
                size *= length
            total += size
        return total

    def batch_size(self, node: Node) -> int | None:
        """Return the number of examples in each element, for a node at or after a batch."""
        if node.op in BATCHES:
            return node.arguments.get("batch_size")
        inputs = self.topology.inputs(node)
        passes_on = node.op in (*_ONE_FOR_ONE, "Repeat", "Take", "Skip", "Filter", "Shard")
        return self._batch_sizes.get(inputs[0].id) if passes_on and len(inputs) == 1 else None

    def _input_cardinality(self, node: Node) -> int | None:
        return self._cardinalities.get(node.inputs[0]) if node.inputs else None

    def _measured_output(self, node: Node) -> int | None:
        """Return the size of a node's elements as measured by a node that received them."""
        receivers = self.topology.outputs[node.id]
        if node.op in (*_WRAPPERS, *SHUFFLES):  # it passes on the same elements that it receives
            receivers = [node, *receivers]
        for receiver in receivers:
            size = self._measured_inputs.get(receiver.id)
            if size and len(receiver.inputs) == 1 and receiver.op not in INTERLEAVES:
                return size
        return None

    def cardinality(self, node: Node) -> int | None:
        """Return a dataset's number of elements, ENDLESS, or None if that is unknown.

        Unlike TensorFlow's own count, this sees that an endless source stays endless when filtered.
        """
        inputs = [self._cardinalities.get(input_id) for input_id in node.inputs]
        first = inputs[0] if inputs else None
        argument = node.arguments.get
        if node.op in _ONE_FOR_ONE:
            return first
        if node.op in SOURCES:
            return argument("rows", 1)
        if node.op == "Range":
            return _range_length(argument("start"), argument("stop"), argument("step"))
        if node.op == "Random":
            return ENDLESS
        if node.op == "AssertCardinality":
            return _known(argument("expected_cardinality"))
        if node.op in ("Repeat", "ShuffleAndRepeat"):
            return _repeated(first, argument("count"))
        if node.op == "Take":
            return _shortest([first, _known(argument("count"))], at_most=True)
        if node.op == "Zip":
            return _shortest(inputs, at_most=False)
        if node.op in _MAY_STOP_EARLY:
            return None
        if node.op == "DirectedInterleave":  # the first input only chooses among the others
            return ENDLESS if inputs and all(count == ENDLESS for count in inputs) else None
        return self._derived_cardinality(node, inputs)

    def _derived_cardinality(self, node: Node, inputs: list[int | None]) -> int | None:
        """Return the cardinality of a node that is endless if any of its inputs is."""
        inner = self.topology.inner(node) if node.op in ("FlatMap", *INTERLEAVES) else []
        inner_length = self._cardinalities.get(inner[-1].id) if inner else None
        if ENDLESS in inputs or inner_length == ENDLESS:
            return ENDLESS
        first = inputs[0] if inputs else None
        if first is None or None in inputs:
            return None
        if inner_length is not None:
            return first * inner_length
        if node.op == "Concatenate":
            return sum(filter(None, inputs))
        if node.op == "Skip":
            count = node.arguments.get("count")
            if count is None:
                return None
            return max(first - count, 0) if count >= 0 else 0  # a negative count skips everything
        if node.op in (*BATCHES, "Shard"):
            divisor = node.arguments.get("batch_size") or node.arguments.get("num_shards")
            if not divisor:
                return None
            rounding = math.floor if node.arguments.get("drop_remainder") else math.ceil
            return rounding(first / divisor)
        return None


def _fixed(elements: int | None, element_bytes: int | None) -> Capacity:
    if elements is None:
        return Capacity("unknown")
    return Capacity("fixed", elements, None if element_bytes is None else elements * element_bytes)


def _known(count: int | None) -> int | None:
    """Return a count or ENDLESS as it is, and None for any lower value, which means unknown."""
    return count if count is None or count >= ENDLESS else None


def _range_length(start: int | None, stop: int | None, step: int | None) -> int | None:
    if start is None or stop is None or not step:
        return None
    length = max(-((start - stop) // step), 0)
    return ENDLESS if length > _LONGEST_RANGE else length


def _repeated(once: int | None, count: int | None) -> int | None:
    if count is None:
        return None
    if count == 0 or once == 0:
        return 0
    if count < 0 or once == ENDLESS:
        return ENDLESS
    return None if once is None else once * count


def _shortest(counts: list[int | None], at_most: bool) -> int | None:
    """Return the lowest count. With `at_most`, a finite count stands in for unknown ones."""
    finite = [count for count in counts if count is not None and count != ENDLESS]
    if None in counts and not (at_most and finite):
        return None
    return min(finite, default=ENDLESS)


class LikelySizes(ExactSizes):
    """Extends the exact cardinalities with estimates from file sizes and counts of elements."""

    def __init__(self, topology: Topology, measured_inputs: dict[int, int], flow: Flow) -> None:
        self._received: dict[int, int] = {}
        for holder, node in topology.holder_nodes.items():
            self._received.setdefault(node, flow.received.get(str(holder), 0))
        super().__init__(topology, measured_inputs)

    def cardinality(self, node: Node) -> int | None:
        exact = super().cardinality(node)
        input_length = self._input_cardinality(node)
        if exact is not None or input_length in (None, ENDLESS) or len(node.inputs) != 1:
            return exact
        per_input = self._records_per_file(node) or self._outputs_per_input(node)
        if not input_length or not per_input or node.op == "TakeWhile":
            return None
        return round(input_length * per_input)

    def _records_per_file(self, node: Node) -> float | None:
        """Return the likely number of records in each file that a node reads, if it reads any."""
        file_bytes = node.arguments.get("file_bytes")
        nested = reach([node], self.topology.inner)
        reader = next((inner for inner in nested if inner.op in FILE_READERS), None)
        if not file_bytes or not reader:
            return None
        measured = self.element_bytes(node) or self._measured_inputs.get(reader.outer or 0, 0)
        # A short text is stored inside its string object, so its size cannot be measured.
        if measured > 2 * _STRING_OVERHEAD:
            return file_bytes / (measured - _STRING_OVERHEAD + _FRAMING.get(reader.op, 0))
        record_bytes = node.arguments.get("record_bytes")
        return file_bytes / record_bytes if record_bytes else None

    def _outputs_per_input(self, node: Node) -> float | None:
        """Return how many elements a node has produced for each one that it consumed."""
        consumed = self._received.get(node.id, 0)
        outputs = [output for output in self.topology.outputs[node.id] if len(output.inputs) == 1]
        produced = sum(self._received.get(output.id, 0) for output in outputs)
        if node.op in ("FlatMap", *INTERLEAVES):
            if node.op == "ParallelInterleave" or (node.arguments.get("cycle_length") or 1) != 1:
                return None
            consumed -= produced  # it also receives all that it passes on
        return produced / consumed if min(consumed, produced) >= _MIN_ELEMENTS else None


class ByteEstimates:
    """Estimates each dataset's bytes over time from shapes and sizes, without the ledger."""

    def __init__(self, timeline: Timeline, exact_sizes: ExactSizes) -> None:
        self._topology = exact_sizes.topology
        self._timeline = timeline
        self._exact_sizes = exact_sizes

    @cached_property
    def _consumers_by_node(self) -> dict[int, list[int]]:
        """Map each node id to the ids of the consumers that read it, directly or not."""
        topology = self._topology
        consumers = defaultdict(list)
        for consumer in topology.consumers:
            if consumer.node in topology.nodes:
                for node in topology.upstream(topology.nodes[consumer.node]):
                    consumers[node.id].append(consumer.id)
        return consumers

    def bytes_held(self, node: Node) -> Series | None:
        """Return a node's estimated bytes at each sample, or None if its size is unknown.

        A buffer counts as full while it is being read.
        """
        if self._exact_sizes.capacity(node) is None:
            return [0] * len(self._timeline.samples)
        if node.op == "Cache":
            return self._estimate_cache(node)
        capacity = self._mean_capacity(node)
        if capacity is None:
            return None
        if node.op in SOURCES:
            return [capacity * alive for alive in self._timeline.alive(node.id)]
        iterators = self.iterators(node)
        at_most = self._largest_gain_while_read(iterators)
        return [min(capacity * count, at_most) for count in iterators]

    def _largest_gain_while_read(self, iterators: Series) -> float:
        """Return the most that the process ever gained between an iterator's start and its end."""
        memory = self._timeline.touched
        largest = 0.0
        for is_read, group in groupby(range(len(iterators)), lambda index: iterators[index] > 0):
            if is_read:
                indices = list(group)
                first, last = indices[0], indices[-1]
                before = min(memory[max(first - 1, 0) : first + 1])
                largest = max(largest, max(memory[first : last + 1]) - before)
        return largest

    def iterators(self, node: Node) -> Series:
        """Return the estimated number of a node's iterators at each sample."""
        consumers = [
            self._timeline.alive(consumer) for consumer in self._consumers_by_node[node.id]
        ]
        # A TF1 initializer or a loop inside tf.function reads without a Python iterator.
        if not consumers and (node.graph_mode or not self._topology.consumers):
            consumers = [self._timeline.alive(node.id)]
        per_consumer = self._interleaved_copies(node)
        return [count * per_consumer for count in self._timeline.total(consumers)]

    def _interleaved_copies(self, node: Node) -> int:
        """Return how many copies of a node the interleaves around it keep open at once."""
        copies = 1
        seen = {node.id}
        outer = self._topology.outer(node)
        while outer and outer.id not in seen:
            if outer.op in INTERLEAVES:
                copies *= max(outer.arguments.get("cycle_length") or 1, 1)
            seen.add(outer.id)
            outer = self._topology.outer(outer)
        return copies

    def _mean_capacity(self, node: Node) -> float | None:
        capacities = map(self._exact_sizes.capacity, self._topology.variants[node.id])
        sizes = [
            capacity.bytes for capacity in capacities if capacity and capacity.bytes is not None
        ]
        return mean(sizes) if sizes else None

    def _estimate_cache(self, node: Node) -> list[float]:
        """Return a cache's estimated bytes, which rise as steps draw elements through it.

        If the size of an element is unknown, the cache is given all that the process gains during
        the first pass. It is never given more than the process has gained.
        """
        samples, memory = self._timeline.samples, self._timeline.touched
        iterators = self.iterators(node)
        start = next((index for index, count in enumerate(iterators) if count), None)
        if start is None:
            return [0.0] * len(samples)
        element_bytes = self._exact_sizes.element_bytes(node)
        length = self._exact_sizes.cardinality(node)
        per_step, read_ahead = self._demand(node)
        alive = self._timeline.alive(node.id)
        steps_before = samples[max(start - 1, 0)].steps
        memory_before = min(memory[max(start - 1, 0) : start + 1])

        estimate = [0.0] * start
        held = gained = 0.0
        for index in range(start, len(samples)):
            drawn = (samples[index].steps - steps_before) * per_step + read_ahead
            if length is None:  # it fills during the first epoch
                is_filling = samples[index].epochs <= samples[start].epochs + 1
            else:
                is_filling = length == ENDLESS or drawn <= length
            if element_bytes is None:
                if is_filling:
                    held = max(memory[index] - memory[start], 0)
            elif is_filling:
                held = element_bytes * drawn
            elif length is not None:
                held = element_bytes * length
            gained = max(gained, memory[index] - memory_before)
            estimate.append(min(held * alive[index], gained))
        return estimate

    def _demand(self, node: Node) -> tuple[int, int]:
        """Return how many of a node's elements one step takes, and how many are read ahead."""
        per_step, read_ahead = 1, 0
        seen = {node.id}
        outputs = self._topology.outputs[node.id]
        while outputs and outputs[0].id not in seen:
            output = outputs[0]
            seen.add(output.id)
            if output.op in BATCHES:
                per_step *= output.arguments.get("batch_size") or 1
            elif output.op in (*SHUFFLES, "Prefetch"):
                read_ahead += per_step * max(output.arguments.get("buffer_size") or 0, 0)
            outputs = self._topology.outputs[output.id]
        return per_step, read_ahead
