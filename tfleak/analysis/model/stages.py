"""What each stage held over the run, measured where the ledger could and estimated elsewhere."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mean, median_low

from tfleak.analysis.model.arithmetic import READERS, SHUFFLES, SOURCES, Arithmetic, Capacity
from tfleak.analysis.model.estimates import Estimates
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.analysis.model.topology import Topology
from tfleak.recording.events import Frame, Holding, Node, Stage
from tfleak.report import Method

_ACCURACY = 0.05  # that the ledger is held to
_MOST_FOREIGN = 0.9
_OVERHEAD_PER_TENSOR = 200  # the Tensor, its buffer object and their mallocs
_HIDES_ITS_THREAD_POOL = "2.11."  # so the ledger cannot follow a stage's work to other threads


@dataclass(frozen=True)
class _NodeUsage:
    node: Node
    method: Method
    iterators: Series
    bytes: Series | None = None  # None is unknown
    peaks: Series | None = None
    peak_elements: int | None = None
    overhead: Series | None = None
    stage_peaks: Series | None = None

    @cached_property
    def peak(self) -> float:
        return max(self.peaks or [0])


@dataclass(frozen=True, eq=False, kw_only=True)
class Usage:
    stage: Stage
    node: Node  # the one of the stage's datasets that holds the most
    method: Method
    known: bool
    bytes: Series
    peaks: Series
    overhead: Series  # TensorFlow's bookkeeping, beside the data
    is_overhead_measured: bool
    iterators: Series
    element_bytes: int | None
    counted_elements: int | None
    capacity: Capacity | None  # of all its copies together
    copies: int  # how many iterators hold data at the same time

    @property
    def name(self) -> str:
        if not self.stage.added_by_tensorflow:
            return self.stage.call.name
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.node.op).lower()

    @property
    def frame(self) -> Frame | None:
        """The user's line that built it."""
        return None if self.stage.added_by_tensorflow else next(iter(self.stage.call.frames), None)

    @property
    def added_by(self) -> str | None:
        return "TensorFlow" if self.stage.added_by_tensorflow else self.stage.call.library

    @property
    def bound(self) -> str | None:
        return self.capacity.bound if self.capacity else None

    @cached_property
    def peak(self) -> int:
        return round(max(self.peaks, default=0))

    @cached_property
    def peak_overhead(self) -> int:
        return round(max(self.overhead, default=0))

    @property
    def peak_elements(self) -> int | None:
        elements, each, op = self.counted_elements, self.element_bytes, self.node.op
        if elements is None and each and self.capacity and op not in READERS and self.peak:
            elements = round(self.peak / each)
        if elements and self.capacity and self.capacity.elements and op not in SHUFFLES:
            return min(elements, self.capacity.elements)  # one in transit is counted at both ends
        return elements

    @property
    def ceiling(self) -> int | None:
        if self.capacity is None or self.capacity.bytes is None:
            return None
        return max(self.capacity.bytes, self.peak)


def find_usages(
    timeline: Timeline,
    arithmetic: Arithmetic,
    device: str,
    is_measured: bool,
    has_lines: bool,
    version: str,
) -> dict[int, Usage]:
    topology = arithmetic.topology
    estimates = Estimates(timeline, arithmetic)
    mixed = {id for ids in topology.mixed_holders.values() for id in ids}
    accounts: dict[int, list[list[tuple[int, Holding]]]] = {id: [] for id in topology.nodes}
    for holder, changes in timeline.holdings_on(device).items():
        if holder in topology.holder_nodes:
            accounts[topology.holder_nodes[holder]].append(changes)

    # Without names, the ledger keeps the joint peak of each whole pipeline, not of each stage.
    unnamed = () if topology.named else timeline.holdings_on(device).values()
    joint = timeline.total(timeline.spread(c, lambda h: h.stage_peak_bytes or 0) for c in unnamed)

    def on_the_host(node: Node) -> _NodeUsage:
        is_unseen = node.op == "ParallelMap" and version.startswith(_HIDES_ITS_THREAD_POOL)
        if not is_measured or is_unseen or node.id in mixed:
            held = estimates.of(node)
            return _NodeUsage(node, Method.ESTIMATED, estimates.iterators(node), held, held)
        usage = _measured(node, accounts[node.id], timeline)
        if not topology.named:
            usage = replace(usage, iterators=estimates.iterators(node), stage_peaks=joint)
        # The ledger cannot see a source's data in a graph, or a reader's buffer without malloc.
        is_shared = node.data_origin in ("tensor", "variable") and not node.graph_mode
        if node.op in SOURCES and not is_shared:
            return _unless_seen(usage, estimates.of(node))
        each = capacity.bytes if (capacity := arithmetic.capacity(node)) else None
        if node.op in READERS and each and not has_lines:
            return _unless_seen(usage, [each * count for count in usage.iterators])
        return usage

    def on_a_gpu(node: Node) -> _NodeUsage:
        usage = _measured(node, accounts[node.id], timeline)
        return _unless_seen(usage, estimates.of(node)) if node.device == device else usage

    usage_of = on_the_host if device == "host" else on_a_gpu
    return {
        id: _combined(topology.stages[id], [*map(usage_of, nodes)], timeline, arithmetic)
        for id, nodes in topology.members.items()
    }


def measured_inputs(topology: Topology, timeline: Timeline) -> dict[int, int]:
    """The mean size of the elements that each node took in."""
    sizes = {}
    for holder, changes in timeline.holdings_on("host").items():
        ids = [holder] if holder in topology.nodes else topology.mixed_holders.get(holder, [])
        if not topology.named and holder in topology.holder_nodes:
            ids = [topology.holder_nodes[holder]]
        if size := changes[-1][1].element_bytes:
            sizes.update(dict.fromkeys(ids, size))
    return sizes


def _measured(
    node: Node, accounts: list[list[tuple[int, Holding]]], timeline: Timeline
) -> _NodeUsage:
    # Unless it is preloaded, the ledger cannot see memory borrowed from NumPy, only its share.
    foreign = max((changes[-1][1].foreign_share for changes in accounts), default=0)
    scale = 1 / (1 - min(foreign, _MOST_FOREIGN))
    queued = [h.peak_elements for changes in accounts for _, h in changes if h.peak_elements]
    has_overhead = any(changes[-1][1].overhead is not None for changes in accounts)
    total, spread = timeline.total, timeline.spread
    return _NodeUsage(
        node,
        Method.MEASURED if foreign <= _ACCURACY else Method.ESTIMATED,
        total(spread(c, lambda h: h.peak_iterators) for c in accounts[:1]),
        total(spread(c, lambda h: h.bytes * scale) for c in accounts),
        total(spread(c, lambda h: h.peak_bytes * scale) for c in accounts),
        max(queued, default=None),
        total(spread(c, lambda h: h.overhead or 0) for c in accounts) if has_overhead else None,
        spread(accounts[0], lambda h: h.stage_peak_bytes or 0) if accounts else None,
    )


def _unless_seen(usage: _NodeUsage, expected: Series | None) -> _NodeUsage:
    if expected and max(expected) > 2 * usage.peak:
        return replace(usage, bytes=expected, peaks=expected, method=Method.ESTIMATED)
    return usage


def _combined(
    stage: Stage, parts: list[_NodeUsage], timeline: Timeline, arithmetic: Arithmetic
) -> Usage:
    topology = arithmetic.topology
    main = max(parts, key=lambda part: (part.peak, arithmetic.capacity(part.node) is not None))
    held = timeline.total(part.bytes for part in parts if part.bytes)
    node = max(topology.variants[main.node.id], key=lambda n: _bytes(arithmetic.capacity(n)))
    copies = 1
    if node.op not in (*SOURCES, "Cache") and main.peak:
        # Not the most at once: Keras makes the next epoch's iterator before it drops the last.
        counts = zip(main.iterators, main.peaks or held, strict=True)
        copies = max(int(median_low([n for n, size in counts if size > main.peak / 2] or [1])), 1)
    usage = Usage(
        stage=stage,
        node=node,
        method=main.method,
        known=main.bytes is not None,
        bytes=held,
        peaks=_joint_peaks(parts, held, timeline),
        overhead=timeline.total(part.overhead for part in parts if part.overhead),
        is_overhead_measured=main.overhead is not None,
        iterators=main.iterators,
        element_bytes=arithmetic.element_bytes(node),
        counted_elements=main.peak_elements,
        capacity=_for_copies([*map(arithmetic.capacity, topology.variants[node.id])], copies),
        copies=copies,
    )
    if main.overhead is None and usage.peak_elements and main.peak and node.op not in SOURCES:
        share = usage.peak_elements * len(node.element) * _OVERHEAD_PER_TENSOR / main.peak
        return replace(usage, overhead=[size * share for size in held])
    return usage


def _joint_peaks(parts: list[_NodeUsage], held: Series, timeline: Timeline) -> Series:
    """The parts' peaks may have come at different moments, as when one hands on its batch."""
    each = [part.peaks for part in parts if part.peaks]
    together = [part.stage_peaks for part in parts if part.stage_peaks]
    at_most = timeline.total(each)
    if len(each) < 2:
        return at_most
    return [
        min(most, max(seen)) for most, *seen in zip(at_most, held, *each, *together, strict=True)
    ]


def _bytes(capacity: Capacity | None) -> int:
    return (capacity and capacity.bytes) or 0


def _for_copies(variants: list[Capacity | None], copies: int) -> Capacity | None:
    largest = sorted(filter(None, variants), key=_bytes, reverse=True)[:copies]
    if not largest:
        return None

    def of_all(values: list[int | None]) -> int | None:
        known = [value for value in values if value is not None]
        return round(mean(known) * copies) if len(known) == len(values) else None

    elements, sizes = [c.elements for c in largest], [c.bytes for c in largest]
    return Capacity(largest[0].bound, of_all(elements), of_all(sizes))
