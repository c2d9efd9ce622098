"""Works out what a dataset can hold from its element spec, arguments and cardinality."""

import math
from dataclasses import dataclass

from tfleak.analysis.model.topology import Topology
from tfleak.recording.events import AUTOTUNE, ENDLESS, Node

SHUFFLES = ("Shuffle", "ShuffleAndRepeat")
SOURCES = ("TensorSlice", "Tensor")
READERS = ("TFRecord", "TextLine", "FixedLengthRecord")
BATCHES = ("Batch", "ParallelBatch", "PaddedBatch", "MapAndBatch", "DenseToSparseBatch")
MAPS = ("Map", "ParallelMap")
INTERLEAVES = ("Interleave", "ParallelInterleave")
_WRAPPERS = ("Options", "Optimize", "Model", "Prefetch", "Cache", "Shuffle", "Snapshot")
_ONE_FOR_ONE = (*MAPS, *_WRAPPERS, "Scan", "CopyToDevice", "Restructured", "DenseToRagged")
_MAY_STOP_EARLY = ("TakeWhile", "Unique")


@dataclass(frozen=True)
class Capacity:
    """The most that one iterator can hold, or one dataset if its iterators share the data."""

    bound: str  # fixed, autotuned, none or unknown
    elements: int | None = None
    bytes: int | None = None


class Arithmetic:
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
        """Return what a dataset can hold, or None if it buffers next to nothing."""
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
        if node.op in READERS:
            return Capacity("fixed", None, buffer_size) if buffer_size else None
        if node.op == "Cache" and arguments.get("to_file"):
            return None
        if node.op == "Cache" or (node.op in SHUFFLES and (buffer_size or 0) < 0):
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
    return ENDLESS if length > 1 << 61 else length  # enumerate and counter count to 2**63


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
