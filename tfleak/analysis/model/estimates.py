"""Each dataset's bytes over time by arithmetic, for wherever the ledger has no measure."""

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
        topology, readers = self._topology, defaultdict(list)
        for consumer in topology.consumers:
            if consumer.node in topology.nodes:
                for node in topology.upstream(topology.nodes[consumer.node]):
                    readers[node.id].append(consumer.id)
        return readers

    def of(self, node: Node) -> Series | None:
        """None where its elements cannot be sized. A buffer counts as full while it is read."""
        if self._arithmetic.capacity(node) is None:
            return [0] * len(self._timeline.samples)
        if node.op == "Cache":
            return self._cache_claim(node)
        each = self._mean_capacity(node)
        if each is None:
            return None
        if node.op in SOURCES:
            return [each * alive for alive in self._timeline.alive(node.id)]
        readers = self.iterators(node)
        most = self._gain_while(readers)
        return [min(each * count, most) for count in readers]

    def _gain_while(self, readers: Series) -> float:
        """The most that the process ever gained between an iterator's start and its end."""
        memory, most = self._timeline.touched, 0.0
        for is_read, run in groupby(range(len(readers)), lambda index: readers[index] > 0):
            first, *rest = run
            if is_read:
                before = min(memory[max(first - 1, 0) : first + 1])
                most = max(most, max(memory[first : first + len(rest) + 1]) - before)
        return most

    def iterators(self, node: Node) -> Series:
        readers = [self._timeline.alive(consumer) for consumer in self._readers[node.id]]
        # A TF1 initializer or a loop inside tf.function reads without a Python iterator.
        if not readers and (node.graph_mode or not self._topology.consumers):
            readers = [self._timeline.alive(node.id)]
        at_once = 1
        seen = {node.id}
        while (outer := self._topology.nodes.get(node.outer or 0)) and outer.id not in seen:
            if outer.op in INTERLEAVES:
                at_once *= max(outer.arguments.get("cycle_length") or 1, 1)
            seen.add(outer.id)
            node = outer
        return [count * at_once for count in self._timeline.total(readers)]

    def _mean_capacity(self, node: Node) -> float | None:
        capacities = map(self._arithmetic.capacity, self._topology.variants[node.id])
        sizes = [
            capacity.bytes for capacity in capacities if capacity and capacity.bytes is not None
        ]
        return mean(sizes) if sizes else None

    def _cache_claim(self, node: Node) -> list[float]:
        """A cache fills as steps draw through it. With no element size, it claims whatever the
        process gains during the first pass."""
        samples, memory = self._timeline.samples, self._timeline.touched
        reading = self.iterators(node)
        start = next((index for index, count in enumerate(reading) if count), None)
        if start is None:
            return [0.0] * len(samples)
        each, length = self._arithmetic.element_bytes(node), self._arithmetic.cardinality(node)
        per_step, ahead = self._demand(node)
        claim, held, gained = [0.0] * start, 0.0, 0.0
        before = min(memory[max(start - 1, 0) : start + 1])
        for index, alive in enumerate(self._timeline.alive(node.id)[start:], start):
            sample = samples[index]
            drawn = (sample.steps - samples[max(start - 1, 0)].steps) * per_step + ahead
            first_pass = sample.epochs <= samples[start].epochs + 1
            filling = length == ENDLESS or (first_pass if length is None else drawn <= length)
            gained = max(gained, memory[index] - before)
            if each is None:
                held = max(memory[index] - memory[start], 0) if filling else held
            elif filling or length is not None:
                held = each * (drawn if filling else length or 0)
            claim.append(min(held * alive, gained))
        return claim

    def _demand(self, node: Node) -> tuple[int, int]:
        """How many of the node's elements one step takes, and how many are drawn ahead."""
        per_step, ahead, seen = 1, 0, {node.id}
        while (outputs := self._topology.outputs[node.id]) and outputs[0].id not in seen:
            node = outputs[0]
            seen.add(node.id)
            if node.op in BATCHES:
                per_step *= node.arguments.get("batch_size") or 1
            elif node.op in (*SHUFFLES, "Prefetch"):
                ahead += per_step * max(node.arguments.get("buffer_size") or 0, 0)
        return per_step, ahead
