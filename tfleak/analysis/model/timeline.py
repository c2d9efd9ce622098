"""One process's events, laid out as series with a value for every sample."""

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
Holdings = dict[int, list[tuple[int, Holding]]]  # by holder: its changes, each with its sample


class Timeline:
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
        self.start = min(before_import, len(self.samples) - 1)  # the first after that import
        # Without /proc, nothing tells memory in use from mapped files or an allocator's slack.
        self.has_only_rss = bool(tree) and not any(sample.rss for sample in self.samples)
        if self.has_only_rss:
            self.samples = list(_with_memory_of_tree(self.samples, tree))

    def with_phase(self, phase: Phase, samples: list[Sample]) -> "Timeline":
        """These differ from its own samples only in how far the job has come."""
        other = copy(self)
        other.samples = samples
        other._events = {**self._events, Phase: [*self.of(Phase), (0, phase)]}
        return other

    def of(self, kind: type[E]) -> list[tuple[int, E]]:
        """Each with the sample that it follows."""
        return self._events.get(kind, [])

    def all(self, kind: type[E]) -> list[E]:
        return [event for _, event in self.of(kind)]

    def holdings_on(self, device: str) -> Holdings:
        return self._holdings.get(device, {})

    def spread(self, changes: Sequence[tuple[int, E]], value: Callable[[E], float]) -> list[float]:
        """Each value lasts until the next change, and the series is 0 before the first."""
        series: list[float] = []
        current: float = 0
        for index, event in changes:
            series += [current] * (index - len(series))
            current = value(event)
        return series + [current] * (len(self.samples) - len(series))

    def total(self, all_series: Iterable[Series]) -> Series:
        return total(all_series, len(self.samples))

    def alive(self, subject: int) -> Series:
        if subject not in self._alive:
            self._alive[subject] = self.spread(self.censuses.get(subject, []), lambda c: c.alive)
        return self._alive[subject]

    @cached_property
    def times(self) -> Series:
        return [sample.time for sample in self.samples]

    @cached_property
    def graph_sizes(self) -> Series:
        return [sample.graph_nodes or 0 for sample in self.samples]

    @cached_property
    def graph_nodes(self) -> list[int]:
        """The size of the TF1 graph, at each sample since a Session first ran it."""
        return [sample.graph_nodes for sample in self.samples if sample.graph_nodes]

    @cached_property
    def live(self) -> Series | None:
        """The bytes that malloc and TensorFlow's pools have handed out and not got back."""
        if any(sample.heap_used is None for sample in self.samples):
            return None
        return [(s.heap_used or 0) - _pool_slack(s) + (s.pinned_used or 0) for s in self.samples]

    @cached_property
    def touched(self) -> Series:
        """Resident memory that is not free heap. Unlike `live`, it has Python's small objects."""
        return [(sample.anonymous or 0) - (sample.heap_free or 0) for sample in self.samples]

    @cached_property
    def reserved(self) -> Series:
        """Address space in use. It stays flat while pages reserved earlier are first touched."""
        return [(s.mapped or 0) - (s.heap_free or 0) - _pool_slack(s) for s in self.samples]


def _with_memory_of_tree(samples: Sequence[Sample], tree: Sequence[TreeSample]) -> Iterator[Sample]:
    """Where the agent has no /proc to read, the supervisor's RSS stands in for every counter."""
    for sample in samples:
        # Not the supervisor's next sample, by which the job may have freed everything to exit.
        at = bisect_right(tree, sample.time, key=lambda whole: whole.time) - 1
        rss = tree[max(at, 0)].bytes
        yield replace(sample, rss=rss, anonymous=rss, mapped=rss)


def _pool_slack(sample: Sample) -> int:
    return (sample.pool_size or 0) - (sample.pool_used or 0)


def total(all_series: Iterable[Series], length: int) -> Series:
    return [*map(sum, zip(*all_series, strict=True))] or [0] * length


def minus(series: Series, other: Series) -> list[float]:
    """Never less than nothing."""
    return [max(value - part, 0) for value, part in zip(series, other, strict=True)]
