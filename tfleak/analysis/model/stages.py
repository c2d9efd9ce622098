"""Finds what each tf.data stage held over the run, and lays the stages out as pipelines.

The bytes are as the ledger measured them, or else estimated. A pipeline is a chain of stages, which
is split wherever datasets merge, branch or nest.
"""

import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mean, median_low

from tfleak.analysis.model.dataset_sizes import Bound, ByteEstimates, Capacity, ExactSizes
from tfleak.analysis.model.lines import LocationFormatter
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.analysis.model.topology import Topology
from tfleak.analysis.model.views import ViewUsage, find_views
from tfleak.recording.events import Frame, Holding, Node, Stage
from tfleak.recording.events.pipelines import FILE_READERS, SHUFFLES, SOURCES
from tfleak.report import Method

# If arithmetic expects this many times the measured bytes, the ledger could not see the stage's
# data.
_MISSED_FACTOR = 2

_ACCURACY = 0.05  # a figure with a larger unseen share than this is labelled as estimated
_MAX_FOREIGN = 0.9  # caps the scaling that makes up for the unseen share
_OVERHEAD_PER_TENSOR = 200  # the Tensor, its buffer object and their mallocs
# This TensorFlow hides its thread pool, so the ledger cannot follow a stage to other threads.
_HIDES_ITS_THREAD_POOL = "2.11."

_Changes = list[tuple[int, Holding]]  # one holder's, each with the index of its sample


@dataclass(frozen=True)
class _NodeUsage:
    """What one dataset held. A stage can consist of several datasets."""

    node: Node
    method: Method
    iterators: Series
    bytes: Series | None = None  # None is unknown
    peaks: Series | None = None
    peak_elements: int | None = None
    overhead: Series | None = None
    stage_peaks: Series | None = None
    views: ViewUsage | None = None

    @cached_property
    def peak(self) -> float:
        return max(self.peaks or [0])


@dataclass(frozen=True, eq=False, kw_only=True)
class StageUsage:
    """The memory of one tf.data stage over the run, and the most that it could hold."""

    stage: Stage
    node: Node  # the one of the stage's datasets that holds the most
    method: Method
    known: bool  # False if its size could be neither measured nor estimated
    bytes: Series
    peaks: Series  # the most that it held between each sample and the one before
    overhead: Series  # what TensorFlow holds beside the data, such as its bookkeeping
    is_overhead_measured: bool
    iterators: Series
    element_bytes: int | None
    counted_elements: int | None
    capacity: Capacity | None  # of all its copies together
    copies: int  # how many iterators hold data at the same time
    views: ViewUsage | None = None  # set if much of its memory is the parents of views

    @property
    def name(self) -> str:
        if not self.stage.added_by_tensorflow:
            return self.stage.call.name
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.node.op).lower()

    @property
    def frame(self) -> Frame | None:
        """Return the user's line that built the stage, if there is one."""
        if self.stage.added_by_tensorflow or not self.stage.call.frames:
            return None
        return self.stage.call.frames[0]

    @property
    def added_by(self) -> str | None:
        return "TensorFlow" if self.stage.added_by_tensorflow else self.stage.call.library

    @property
    def is_graph_constant(self) -> bool:
        """Return whether the stage's data is embedded in a TF1 graph as a constant."""
        if self.node.op not in SOURCES or not self.node.graph_mode:
            return False
        return self.node.data_origin not in ("fed", "variable")

    @property
    def bound(self) -> Bound | None:
        return self.capacity.bound if self.capacity else None

    @cached_property
    def peak(self) -> int:
        return round(max(self.peaks, default=0))

    @cached_property
    def peak_overhead(self) -> int:
        return round(max(self.overhead, default=0))

    @property
    def bytes_per_element(self) -> float | None:
        """Return what each element of a full buffer costs, with its share of any parents."""
        if self.views and self.capacity and self.capacity.bytes and self.capacity.elements:
            return self.capacity.bytes / self.capacity.elements
        return self.views.bytes_per_element if self.views else self.element_bytes

    @property
    def peak_elements(self) -> int | None:
        """Return the most elements held at once: as counted, or else from the peak's size."""
        elements = self.counted_elements
        if not self.capacity:
            return elements
        if (
            elements is None
            and self.bytes_per_element
            and self.peak
            and self.node.op not in FILE_READERS
        ):
            elements = round(self.peak / self.bytes_per_element)
        if elements and self.capacity.elements and self.node.op not in SHUFFLES:
            return min(elements, self.capacity.elements)  # one in transit is counted at both ends
        return elements

    @property
    def ceiling(self) -> int | None:
        if self.capacity is None or self.capacity.bytes is None:
            return None
        return max(self.capacity.bytes, self.peak)


def find_usages(
    timeline: Timeline,
    exact_sizes: ExactSizes,
    device: str,
    is_measured: bool,
    has_lines: bool,
    version: str,
) -> dict[int, StageUsage]:
    """Map each stage id to what the stage held on one device. `version` is TensorFlow's."""
    topology = exact_sizes.topology
    estimates = ByteEstimates(timeline, exact_sizes)
    holdings = timeline.holdings_on(device)
    ambiguous = {node_id for ids in topology.mixed_holders.values() for node_id in ids}
    holders_of: dict[int, list[_Changes]] = {node_id: [] for node_id in topology.nodes}
    for holder, changes in holdings.items():
        if holder in topology.holder_nodes:
            holders_of[topology.holder_nodes[holder]].append(changes)

    # Without names, the ledger keeps the joint peak of each whole pipeline, not of each stage.
    unnamed = () if topology.named else holdings.values()
    pipeline_peaks = timeline.total(_stage_peaks(changes, timeline) for changes in unnamed)

    def host_usage(node: Node) -> _NodeUsage:
        is_unseen = node.op == "ParallelMap" and version.startswith(_HIDES_ITS_THREAD_POOL)
        if not is_measured or is_unseen or node.id in ambiguous:
            held = estimates.bytes_held(node)
            return _NodeUsage(node, Method.ESTIMATED, estimates.iterators(node), held, held)
        usage = _measured_usage(node, holders_of[node.id], timeline)
        if not topology.named:
            usage = replace(usage, iterators=estimates.iterators(node), stage_peaks=pipeline_peaks)
        # The ledger cannot see a source's data in a graph, or a reader's buffer without malloc.
        is_shared = node.data_origin in ("tensor", "variable") and not node.graph_mode
        if node.op in SOURCES and not is_shared:
            return _estimate_if_missed(usage, estimates.bytes_held(node))
        if node.op in FILE_READERS and not has_lines:
            buffer_bytes = _capacity_bytes(exact_sizes.capacity(node))
            if buffer_bytes:
                expected = [buffer_bytes * count for count in usage.iterators]
                return _estimate_if_missed(usage, expected)
        return usage

    def gpu_usage(node: Node) -> _NodeUsage:
        usage = _measured_usage(node, holders_of[node.id], timeline)
        return (
            _estimate_if_missed(usage, estimates.bytes_held(node))
            if node.device == device
            else usage
        )

    usage_of = host_usage if device == "host" else gpu_usage
    usages = {}
    for stage_id, nodes in topology.members.items():
        parts = [usage_of(node) for node in nodes]
        usages[stage_id] = _combine_nodes(topology.stages[stage_id], parts, timeline, exact_sizes)
    return usages


def measured_inputs(topology: Topology, timeline: Timeline) -> dict[int, int]:
    """Map each node id to the mean size of the elements that the node received."""
    sizes = {}
    for holder, changes in timeline.holdings_on("host").items():
        if not topology.named and holder in topology.holder_nodes:
            node_ids = [topology.holder_nodes[holder]]
        elif holder in topology.nodes:
            node_ids = [holder]
        else:
            node_ids = topology.mixed_holders.get(holder, [])
        _, latest = changes[-1]
        if latest.element_bytes:
            sizes.update(dict.fromkeys(node_ids, latest.element_bytes))
    return sizes


def _measured_usage(node: Node, holders: list[_Changes], timeline: Timeline) -> _NodeUsage:
    """Add up the ledger's figures for the holders that belong to one node."""

    def sum_of(value: Callable[[Holding], float], among: list[_Changes] = holders) -> Series:
        return timeline.total(timeline.to_series(changes, value) for changes in among)

    latest = [changes[-1][1] for changes in holders]
    # Unless it is preloaded, the ledger cannot see memory borrowed from NumPy, only its share.
    foreign_share = max((holding.foreign_share for holding in latest), default=0)
    scale = 1 / (1 - min(foreign_share, _MAX_FOREIGN))
    counts = [holding.peak_elements for changes in holders for _, holding in changes]
    has_overhead = any(holding.overhead is not None for holding in latest)
    return _NodeUsage(
        node,
        views=find_views(holders[0], timeline) if holders else None,
        method=Method.MEASURED if foreign_share <= _ACCURACY else Method.ESTIMATED,
        iterators=sum_of(lambda holding: holding.peak_iterators, among=holders[:1]),
        bytes=sum_of(lambda holding: holding.bytes * scale),
        peaks=sum_of(lambda holding: holding.peak_bytes * scale),
        peak_elements=max(filter(None, counts), default=None),
        overhead=sum_of(lambda holding: holding.overhead or 0) if has_overhead else None,
        stage_peaks=_stage_peaks(holders[0], timeline) if holders else None,
    )


def _stage_peaks(changes: _Changes, timeline: Timeline) -> Series:
    return timeline.to_series(changes, lambda holding: holding.stage_peak_bytes or 0)


def _estimate_if_missed(usage: _NodeUsage, expected: Series | None) -> _NodeUsage:
    """Replace a measurement with the `expected` bytes if the ledger missed most of them."""
    if expected and max(expected) > _MISSED_FACTOR * usage.peak:
        return replace(usage, bytes=expected, peaks=expected, method=Method.ESTIMATED)
    return usage


def _combine_nodes(
    stage: Stage, parts: list[_NodeUsage], timeline: Timeline, exact_sizes: ExactSizes
) -> StageUsage:
    """Return a stage's usage from those of its datasets. The largest one describes the stage."""
    main = max(parts, key=lambda part: (part.peak, exact_sizes.capacity(part.node) is not None))
    held = timeline.total(part.bytes for part in parts if part.bytes)
    variants = exact_sizes.topology.variants[main.node.id]
    node = max(variants, key=lambda variant: _capacity_bytes(exact_sizes.capacity(variant)))
    is_shared_by_iterators = node.op in (*SOURCES, "Cache")
    copies = 1 if is_shared_by_iterators else _count_copies(main, held)
    capacities = [exact_sizes.capacity(variant) for variant in variants]
    if main.views:
        capacities = [
            main.views.with_parents(capacity, node, exact_sizes) for capacity in capacities
        ]
    usage = StageUsage(
        stage=stage,
        node=node,
        method=main.method,
        known=main.bytes is not None,
        bytes=held,
        peaks=_joint_peaks(parts, held, timeline),
        overhead=timeline.total(part.overhead for part in parts if part.overhead),
        is_overhead_measured=main.overhead is not None,
        iterators=main.iterators,
        element_bytes=exact_sizes.element_bytes(node),
        counted_elements=main.peak_elements,
        capacity=_total_capacity(capacities, copies),
        copies=copies,
        views=main.views,
    )
    if usage.is_graph_constant:
        # The graph's definition has a copy of its own, which the ledger charges to a line.
        return replace(usage, overhead=held, is_overhead_measured=False)
    is_filled_buffer = main.peak and node.op not in SOURCES
    if main.overhead is None and usage.peak_elements and is_filled_buffer:
        # The overhead was not measured, so estimate it from the number of tensors.
        share = usage.peak_elements * len(node.element) * _OVERHEAD_PER_TENSOR / main.peak
        return replace(usage, overhead=[size * share for size in held])
    return usage


def _count_copies(usage: _NodeUsage, held: Series) -> int:
    """Return how many iterators a dataset usually has while it is more than half full.

    The maximum would be too high: Keras makes the next epoch's iterator before it drops the last.
    """
    if not usage.peak:
        return 1
    pairs = zip(usage.iterators, usage.peaks or held, strict=True)
    counts = [count for count, size in pairs if size > usage.peak / 2]
    return max(int(median_low(counts)), 1) if counts else 1


def _joint_peaks(parts: list[_NodeUsage], held: Series, timeline: Timeline) -> Series:
    """Return the most that a stage's datasets are known to have held together, for each sample.

    Their peaks may have come at different moments, as when one passes its batch to the next, so
    the sum of the peaks is only an upper bound.
    """
    part_peaks = [part.peaks for part in parts if part.peaks]
    upper_bounds = timeline.total(part_peaks)
    if len(part_peaks) < 2:
        return upper_bounds
    stage_peaks = [part.stage_peaks for part in parts if part.stage_peaks]
    rows = zip(upper_bounds, held, *part_peaks, *stage_peaks, strict=True)
    return [min(upper_bound, max(seen)) for upper_bound, *seen in rows]


def _capacity_bytes(capacity: Capacity | None) -> int:
    if capacity is None:
        return 0
    return capacity.bytes or 0


def _total_capacity(variants: list[Capacity | None], copies: int) -> Capacity | None:
    """Return the capacity of `copies` iterators together, going by the largest variants."""
    largest = sorted(filter(None, variants), key=_capacity_bytes, reverse=True)[:copies]
    if not largest:
        return None

    def for_all_copies(values: list[int | None]) -> int | None:
        known = [value for value in values if value is not None]
        return round(mean(known) * copies) if len(known) == len(values) else None

    return Capacity(
        bound=largest[0].bound,
        elements=for_all_copies([capacity.elements for capacity in largest]),
        bytes=for_all_copies([capacity.bytes for capacity in largest]),
    )


@dataclass(frozen=True)
class Pipeline:
    """A chain of stages in the order in which data flows, with its label in the report."""

    label: str
    usages: list[StageUsage]


def find_pipelines(
    topology: Topology, usages: dict[int, StageUsage], locations: LocationFormatter
) -> list[Pipeline]:
    """Return the pipelines that the stages form, each with a unique label."""
    chains = _find_chains(topology, usages)
    paths = [_call_path(chain[0], topology, locations) for chain in chains]
    prefix_counts: Counter[tuple[str, ...]] = Counter()
    for distinct in set(map(tuple, paths)):
        prefix_counts.update(distinct[: depth + 1] for depth in range(len(distinct)))

    label_counts: Counter[str] = Counter()
    pipelines = []
    for path, chain in zip(paths, chains, strict=True):
        label = _shortest_label(path, prefix_counts)
        label_counts[label] += 1
        if label_counts[label] > 1:
            label += f" #{label_counts[label]}"
        pipelines.append(Pipeline(label, chain))
    return pipelines


def _find_chains(topology: Topology, usages: dict[int, StageUsage]) -> list[list[StageUsage]]:
    """Split the stages into chains. A new one starts wherever datasets merge or branch."""
    chains: list[list[StageUsage]] = []
    chain_of: dict[int, list[StageUsage]] = {}
    for stage_id, usage in usages.items():
        feeders = feeding_stages(topology, stage_id)
        chain = chain_of.get(feeders[0]) if len(feeders) == 1 else None
        if chain and usage.stage.added_by_tensorflow:
            _insert_added_stage(chain, usage, usages[feeders[0]])
        elif chain and usages[feeders[0]] in (chain[-1], _last_user_stage(chain)):
            chain.append(usage)
        else:
            chain = [usage]
            chains.append(chain)
        chain_of[stage_id] = chain
    return chains


def _insert_added_stage(chain: list[StageUsage], added: StageUsage, feeder: StageUsage) -> None:
    """Insert a stage that TensorFlow added after its feeder."""
    position = len(chain) - operator.indexOf(reversed(chain), feeder)
    # Skip any stages that TensorFlow fused into the feeder, which therefore never run.
    while position < len(chain) and not any(chain[position].iterators):
        position += 1
    chain.insert(position, added)


def feeding_stages(topology: Topology, stage: int) -> list[int]:
    """Return the ids of the other stages that feed a stage directly."""
    feeders = (source.stage for node in topology.members[stage] for source in topology.inputs(node))
    return list(dict.fromkeys(feeder for feeder in feeders if feeder != stage))


def _last_user_stage(chain: list[StageUsage]) -> StageUsage:
    for usage in reversed(chain):
        if not usage.stage.added_by_tensorflow:
            return usage
    return chain[-1]


def _call_path(first: StageUsage, topology: Topology, locations: LocationFormatter) -> list[str]:
    """Return the line at which a pipeline starts, and then the callers of that line."""
    call = first.stage.call
    path = [locations.line(frame) for frame in call.frames] or [call.name]
    outer = topology.outer(first.node)
    if outer and outer.stage != first.stage.id:
        around = topology.stages[outer.stage].call
        path[0] += f" inside {around.name} at {locations.of_call(around)}"
    return path


def _shortest_label(path: list[str], prefix_counts: Counter[tuple[str, ...]]) -> str:
    """Return the first line, with a caller if one is needed to tell it from other pipelines."""
    if prefix_counts[tuple(path[:1])] > 1:
        for depth, caller in enumerate(path[1:], start=2):
            if prefix_counts[tuple(path[:depth])] == 1:
                return f"{path[0]} from {caller}"
    return path[0]
