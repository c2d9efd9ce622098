"""Estimates the length of a dataset whose cardinality is unknown."""

from tfleak.analysis.model.arithmetic import INTERLEAVES, READERS, Arithmetic
from tfleak.analysis.model.topology import Topology, reach
from tfleak.recording.events import ENDLESS, Flow, Node

_STRING_OVERHEAD = 24  # the bytes that TensorFlow needs for a string, beside its text
_FRAMING = {"TFRecord": 16, "TextLine": 1}  # the bytes that a file adds to each record
_FEWEST_ELEMENTS = 8  # in and out of a stage, for their ratio to be trusted


class Lengths(Arithmetic):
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
        reader = next((inner for inner in nested if inner.op in READERS), None)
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
        return produced / consumed if min(consumed, produced) >= _FEWEST_ELEMENTS else None
