"""The figures that a pipeline is rebuilt from: its arguments, or else what it was seen to hold."""

import math
from dataclasses import dataclass

from tfleak.analysis.model.arithmetic import BATCHES, SHUFFLES, SOURCES
from tfleak.analysis.model.stages import Usage, measured_inputs
from tfleak.experiments.repro import elements
from tfleak.experiments.repro.draft import Original
from tfleak.experiments.repro.elements import Element
from tfleak.recording.events import Node

MOST_ELEMENTS = 2_000_000  # in one stage: more would take minutes to fill
KEEP_ELEMENTS = (
    *SHUFFLES, "Prefetch", "Cache", "Repeat", "Take", "Skip", "Shard", "Filter", "TakeWhile",
    "Options", "Optimize", "Model", "IgnoreErrors", "AssertCardinality", "Snapshot", "Unique",
)  # fmt: skip
_FURTHEST = 8  # stages, to look for a measurement


@dataclass(frozen=True)
class Target:
    """The stage that the finding is about."""

    usage: Usage
    share: float = 1.0  # of its size, that the script has room for
    pipelines: int = 1  # how many whole pipelines its figures are the sum of
    unplaced: int = 0  # the bytes that each of those leaks, and no stage was seen to hold
    grows_over: int = 0  # the number of epochs over which it gets to its size


class Measures:
    def __init__(self, original: Original, target: Target) -> None:
        self._process, self._room, self._target = original.process, original.room, target
        self._stages = original.stages
        self._topology = original.process.topology
        self._taken_in = measured_inputs(self._topology, original.process.timeline)

    def node(self, id: int) -> Node:
        """Of the datasets that one call built, the one that could hold the most."""
        main = self.usage(self._topology.nodes[id]).node
        return main if main.id == id else self._topology.nodes[id]

    def usage(self, node: Node) -> Usage:
        return self._stages[node.stage]

    def is_target(self, node: Node) -> bool:
        return node.stage == self._target.usage.stage.id

    def element(self, node: Node) -> Element:
        batch = self._process.arithmetic.batch_size(node)
        return elements.fitted(node.element, self.bytes_out(node), batch)

    def bytes_in(self, node: Node) -> int | None:
        size = self._taken_in.get(node.id, 0)
        return int(size) if size > 0 else None

    def bytes_out(self, node: Node, depth: int = 0) -> int | None:
        """A stage that TensorFlow fused with its neighbour is measured further on."""
        own = self.bytes_in(node) if node.op in KEEP_ELEMENTS else None
        if own or depth > _FURTHEST:
            return own
        outer = self._topology.nodes.get(node.outer or 0)
        takers = self._topology.outputs[node.id] or ([outer] if outer else [])
        for taker in takers[:3]:
            if taker is outer or taker.op in (*KEEP_ELEMENTS, "DirectedInterleave"):
                size = self.bytes_out(taker, depth + 1) or self.bytes_in(taker)
            elif taker.op == "GroupByWindow":  # it also takes in its own batches
                size = next(filter(None, map(self.bytes_in, self._topology.inner(taker))), None)
            elif taker.op in BATCHES and not self.bytes_in(taker):
                rows = max(taker.arguments.get("batch_size") or 1, 1)
                size = (self.bytes_out(taker, depth + 1) or 0) // rows
            else:
                size = None if self._topology.inner(taker) else self.bytes_in(taker)
            if size:
                return size
        return None

    def held_bytes(self, node: Node) -> int:
        """By one copy of the stage. On 1.15, the data that is fed to one is not seen."""
        unseen = self._target.unplaced if node.data_origin == "fed" else 0
        return max(self.usage(node).peak // self._copies(node), 0) + unseen

    def held_elements(self, node: Node) -> int | None:
        count = self.usage(node).peak_elements or 0
        return math.ceil(count / self._copies(node)) if count > 0 else None

    def scaled(self, node: Node, count: int, each: int) -> int:
        """How many elements of `each` bytes the script's stage holds in place of `count`."""
        if self.is_target(node):
            return max(round(count * self._target.share), 1)
        room = self._room // 2 // max(self._copies(node), self._target.pipelines)
        return max(min(int(count), room // each, MOST_ELEMENTS), 1)

    def _copies(self, node: Node) -> int:
        usage, pipelines = self.usage(node), self._target.pipelines
        if pipelines == 1:
            return max(usage.copies, 1)
        if node.op in (*SOURCES, "Cache") and not node.outer:  # their data is the dataset's
            return pipelines
        return max(round(max(usage.iterators, default=0)), 1)


def positive(node: Node, name: str) -> int | None:
    """None also where it was AUTOTUNE, or only the running graph knew it."""
    value = node.arguments.get(name)
    return min(int(value), 1 << 62) if value is not None and value > 0 else None
