"""Lays out one process's events as series that have a value for every sample."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from tfleak.recording.events import Census, Holding, Phase, Sample, TensorFlow, TreeSample
from tfleak.recording.streams import Stream

E = TypeVar("E")
Series = Sequence[float]
Holdings = dict[int, list[tuple[int, Holding]]]  # holder id -> its (sample index, change) pairs


class Timeline:
    """A process's samples, and its other events with the index of the sample before each."""

    def __init__(self, stream: Stream, tree: Sequence[TreeSample] = ()) -> None:
        self.samples: list[Sample] = []
        self.censuses: dict[int, list[tuple[int, Census]]] = {}
        self._holdings: dict[str, Holdings] = defaultdict(dict)
        self._events: dict[type, list[tuple[int, Any]]] = defaultdict(list)
        self._alive: dict[int, Series] = {}
        before_import = 0
        for event in stream.events:
            at = max(len(self.samples) - 1, 0)
            if isinstance(event, Sample):
                self.samples.append(event)
            elif isinstance(event, Holding):
                self._holdings[event.device].setdefault(event.holder, []).append((at, event))
            elif isinstance(event, Census):
                self.censuses.setdefault(event.subject, []).append((at, event))
            else:
                self._events[type(event)].append((at, event))
            if isinstance(event, TensorFlow):
                before_import = len(self.samples)
        # The index of the first sample after TensorFlow was imported.
        self.start = min(before_import, len(self.samples) - 1)
        # Without /proc, nothing tells memory in use from mapped files or an allocator's slack.
        self.has_only_rss = bool(tree) and not any(sample.rss for sample in self.samples)
        if self.has_only_rss:
            self.samples = list(_with_memory_of_tree(self.samples, tree))

    def with_phase(self, phase: Phase, samples: list[Sample]) -> "Timeline":
        """Return a copy with one more phase, and with `samples` in place of its own.

        The new samples must differ from the old only in their counts of the job's progress.
        """
        other = self.with_events(Phase, [*self.indexed(Phase), (0, phase)])
        other.samples = samples
        return other

    def with_events(self, kind: type[E], events: list[tuple[int, E]]) -> "Timeline":
        """Return a copy with these in place of its own events of one type."""
        other = copy(self)
        other._events = {**self._events, kind: events}
        return other

    def indexed(self, kind: type[E]) -> list[tuple[int, E]]:
        """Return the events of one type, each with the index of the sample that it follows."""
        return self._events.get(kind, [])

    def all(self, kind: type[E]) -> list[E]:
        return [event for _, event in self.indexed(kind)]

    def holdings_on(self, device: str) -> Holdings:
        return self._holdings.get(device, {})

    def to_series(
        self, changes: Sequence[tuple[int, E]], value: Callable[[E], float]
    ) -> list[float]:
        """Turn (sample index, event) pairs into a series of `value(event)`.

        Each value lasts until the next change, and the series is 0 before the first.
        """
        series: list[float] = []
        current: float = 0
        for index, event in changes:
            series += [current] * (index - len(series))
            current = value(event)
        return series + [current] * (len(self.samples) - len(series))

    def total(self, all_series: Iterable[Series]) -> Series:
        return total(all_series, len(self.samples))

    def alive(self, subject: int) -> Series:
        """Return how many instances of an object exist at each sample.

        `subject` is the id of the activity, dataset or iterator whose instances a `Census` counts.
        """
        if subject not in self._alive:
            self._alive[subject] = self.to_series(self.censuses.get(subject, []), lambda c: c.alive)
        return self._alive[subject]

    @cached_property
    def times(self) -> Series:
        return [sample.time for sample in self.samples]

    @cached_property
    def graph_sizes(self) -> Series:
        """Return the number of nodes in the TF1 graph at every sample, with 0 where unknown."""
        return [sample.graph_nodes or 0 for sample in self.samples]

    @cached_property
    def graph_nodes(self) -> list[int]:
        """Return the size of the TF1 graph at each sample since a Session first ran it."""
        return [sample.graph_nodes for sample in self.samples if sample.graph_nodes]

    @cached_property
    def live(self) -> Series | None:
        """Return the bytes allocated from malloc and TensorFlow's pools, or None if unknown."""
        if any(sample.heap_used is None for sample in self.samples):
            return None
        return [
            (sample.heap_used or 0) - _pool_slack(sample) + (sample.pinned_used or 0)
            for sample in self.samples
        ]

    @cached_property
    def touched(self) -> Series:
        """Return resident memory less free heap. Unlike `live`, it has Python's small objects."""
        return [(sample.anonymous or 0) - (sample.heap_free or 0) for sample in self.samples]

    @cached_property
    def reserved(self) -> Series:
        """Return the address space in use, which stays flat while old pages are first written."""
        return [
            (sample.mapped or 0) - (sample.heap_free or 0) - _pool_slack(sample)
            for sample in self.samples
        ]


def _with_memory_of_tree(samples: Sequence[Sample], tree: Sequence[TreeSample]) -> Iterator[Sample]:
    """Yield the samples with the supervisor's RSS as every counter, for an agent with no /proc."""
    for sample in samples:
        # Use the supervisor's previous sample: by its next, the job may have freed all and exited.
        at = bisect_right(tree, sample.time, key=lambda tree_sample: tree_sample.time) - 1
        rss = tree[max(at, 0)].bytes
        yield replace(sample, rss=rss, anonymous=rss, mapped=rss)


def _pool_slack(sample: Sample) -> int:
    return (sample.pool_size or 0) - (sample.pool_used or 0)


def total(all_series: Iterable[Series], length: int) -> Series:
    """Add series sample by sample. If there are none, return `length` zeros."""
    sums: Series = list(map(sum, zip(*all_series, strict=True)))
    return sums or [0] * length


def minus(series: Series, other: Series) -> list[float]:
    """Subtract `other` from `series` sample by sample, with a floor of 0."""
    return [max(value - part, 0) for value, part in zip(series, other, strict=True)]
