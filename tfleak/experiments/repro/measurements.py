"""Works out the sizes of a rebuilt pipeline from its stages' arguments and measured memory."""

import math
from dataclasses import dataclass

from tfleak.analysis import StageUsage
from tfleak.experiments.repro import elements
from tfleak.experiments.repro.elements import Element
from tfleak.experiments.repro.script import RecordedFinding
from tfleak.recording.events import Node
from tfleak.recording.events.pipelines import BATCHES, SHUFFLES, SOURCES

MAX_ELEMENTS = 2_000_000  # in one stage: more would take minutes to fill
# These ops pass their elements on unchanged.
PASS_THROUGH_OPS = (
    *SHUFFLES, "Prefetch", "Cache", "Repeat", "Take", "Skip", "Shard", "Filter", "TakeWhile",
    "Options", "Optimize", "Model", "IgnoreErrors", "AssertCardinality", "Snapshot", "Unique",
)  # fmt: skip
_MAX_SEARCH_DEPTH = 8  # how many stages downstream to search for a measurement
_MAX_OUTPUTS_SEARCHED = 3  # of each stage, since the search branches at every one


@dataclass(frozen=True)
class Target:
    """The stage that the finding is about."""

    usage: StageUsage
    share: float = 1.0  # the fraction of its recorded size that fits in the script's budget
    pipelines: int = 1  # the number of whole pipelines that its figures are summed over
    unattributed: int = 0  # the bytes that each pipeline leaks but no stage was seen to hold
    grows_over: int = 0  # the number of epochs that it takes to reach its size


class Measurements:
    """Answers questions about the recorded size of each stage, and scales it for the script."""

    def __init__(self, recorded: RecordedFinding, target: Target) -> None:
        self._process = recorded.process
        self._budget = recorded.budget
        self._target = target
        self._stages = recorded.stages
        self._topology = recorded.process.topology
        self._input_sizes = recorded.process.input_sizes

    def largest_variant(self, node_id: int) -> Node:
        """Return the node with this id, in its largest variant if one call built several."""
        main = self.usage(self._topology.nodes[node_id]).node
        return main if main.id == node_id else self._topology.nodes[node_id]

    def usage(self, node: Node) -> StageUsage:
        return self._stages[node.stage]

    def is_target(self, node: Node) -> bool:
        return node.stage == self._target.usage.stage.id

    def element(self, node: Node) -> Element:
        """Return a synthetic element like those that the node produced."""
        batch = self._process.exact_sizes.batch_size(node)
        return elements.fit_element(node.element, self.bytes_out(node), batch)

    def bytes_in(self, node: Node) -> int | None:
        """Return the measured size of the elements that the node took in."""
        size = self._input_sizes.get(node.id, 0)
        return int(size) if size > 0 else None

    def bytes_out(self, node: Node, depth: int = 0) -> int | None:
        """Return the measured size of the elements that the node produced.

        A stage that TensorFlow fused with its neighbour is measured further downstream.
        """
        own_size = self.bytes_in(node) if node.op in PASS_THROUGH_OPS else None
        if own_size or depth > _MAX_SEARCH_DEPTH:
            return own_size
        outer = self._topology.outer(node)
        outputs = self._topology.outputs[node.id]
        if not outputs and outer:
            outputs = [outer]
        for output in outputs[:_MAX_OUTPUTS_SEARCHED]:
            if output is outer or output.op in (*PASS_THROUGH_OPS, "DirectedInterleave"):
                size = self.bytes_out(output, depth + 1) or self.bytes_in(output)
            elif output.op == "GroupByWindow":  # its own measurement includes the batches it makes
                inner_sizes = map(self.bytes_in, self._topology.inner(output))
                size = next(filter(None, inner_sizes), None)
            elif output.op in BATCHES and not self.bytes_in(output):
                rows = max(output.arguments.get("batch_size") or 1, 1)
                size = (self.bytes_out(output, depth + 1) or 0) // rows
            elif self._topology.inner(output):
                size = None
            else:
                size = self.bytes_in(output)
            if size:
                return size
        return None

    def held_bytes(self, node: Node) -> int:
        """Return the peak bytes that one copy of the stage held."""
        # On TensorFlow 1.15, the data that is fed to a stage is not attributed to it.
        unseen = self._target.unattributed if node.data_origin == "fed" else 0
        return max(self.usage(node).peak // self._copies(node), 0) + unseen

    def held_elements(self, node: Node) -> int | None:
        """Return the peak number of elements that one copy of the stage held."""
        count = self.usage(node).peak_elements or 0
        return math.ceil(count / self._copies(node)) if count > 0 else None

    def scaled(self, node: Node, count: int, element_bytes: int) -> int:
        """Return how many elements the script's stage should hold where the job's held `count`."""
        if self.is_target(node):
            return max(round(count * self._target.share), 1)
        budget = self._budget // 2 // max(self._copies(node), self._target.pipelines)
        return max(min(int(count), budget // element_bytes, MAX_ELEMENTS), 1)

    def _copies(self, node: Node) -> int:
        """Return the number of copies of the stage that its recorded figures are summed over."""
        usage, pipelines = self.usage(node), self._target.pipelines
        if pipelines == 1:
            return max(usage.copies, 1)
        if node.op in (*SOURCES, "Cache") and not node.outer:  # the dataset owns their data
            return pipelines
        return max(round(max(usage.iterators, default=0)), 1)


def positive_argument(node: Node, name: str) -> int | None:
    """Return a node's argument if it is positive, and None if it is AUTOTUNE or unknown.

    An argument is unknown if only the running graph had its value.
    """
    value = node.arguments.get(name)
    return min(int(value), 1 << 62) if value is not None and value > 0 else None
