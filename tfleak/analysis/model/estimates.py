"""Estimates each dataset's bytes over time from shapes and sizes, where the ledger has none."""

from collections import defaultdict
from functools import cached_property
from itertools import groupby
from statistics import mean

from tfleak.analysis.model.arithmetic import BATCHES, INTERLEAVES, SHUFFLES, SOURCES, Arithmetic
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.recording.events import ENDLESS, Node


class Estimates:
    def __init__(self, timeline: Timeline, arithmetic: Arithmetic) -> None:
        self._topology = arithmetic.topology
        self._timeline = timeline
        self._arithmetic = arithmetic

    @cached_property
    def _readers(self) -> dict[int, list[int]]:
        """Map each node id to the ids of the consumers that read it, directly or not."""
        topology = self._topology
        readers = defaultdict(list)
        for consumer in topology.consumers:
            if consumer.node in topology.nodes:
                for node in topology.upstream(topology.nodes[consumer.node]):
                    readers[node.id].append(consumer.id)
        return readers

    def of(self, node: Node) -> Series | None:
        """Return a node's estimated bytes at each sample, or None if its size is unknown.

        A buffer counts as full while it is being read.
        """
        if self._arithmetic.capacity(node) is None:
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
        readers = [self._timeline.alive(consumer) for consumer in self._readers[node.id]]
        # A TF1 initializer or a loop inside tf.function reads without a Python iterator.
        if not readers and (node.graph_mode or not self._topology.consumers):
            readers = [self._timeline.alive(node.id)]
        per_reader = self._interleaved_copies(node)
        return [count * per_reader for count in self._timeline.total(readers)]

    def _interleaved_copies(self, node: Node) -> int:
        """Return how many copies of a node the interleaves around it keep open at once."""
        copies = 1
        seen = {node.id}
        outer = self._topology.nodes.get(node.outer or 0)
        while outer and outer.id not in seen:
            if outer.op in INTERLEAVES:
                copies *= max(outer.arguments.get("cycle_length") or 1, 1)
            seen.add(outer.id)
            outer = self._topology.nodes.get(outer.outer or 0)
        return copies

    def _mean_capacity(self, node: Node) -> float | None:
        capacities = map(self._arithmetic.capacity, self._topology.variants[node.id])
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
        element_bytes = self._arithmetic.element_bytes(node)
        length = self._arithmetic.cardinality(node)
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
