"""A device's future memory, as the sum of what it holds now and what each holder will add."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tfleak.analysis.forecast.assumptions import Assumption, Unknown
from tfleak.analysis.model.phases import HANDLED
from tfleak.analysis.model.progress import Progress

_NOISE = 0.03  # the relative difference between the peaks of two runs of one job
# These two distances are multiples of the part of the job that was seen.
_SEARCH_HORIZON = 1e9  # how far ahead the limit is looked for
_ENDLESS_HORIZON = 10  # how far ahead the high estimate is read, if the job has no known end
_BISECTIONS = 60


class Range(NamedTuple):
    """An estimate in bytes."""

    low: float
    likely: float
    high: float


@dataclass(frozen=True)
class Curve:
    """The bytes that a holder adds, as a function of how much further the job has gone."""

    rate: float = 0
    acceleration: float = 0
    ceiling: float = math.inf  # the most that it adds
    delay: float = 0  # it adds nothing until this far ahead

    def at(self, ahead: float) -> float:
        distance = ahead - self.delay
        if distance < 0 or not self.rate:
            return 0
        if math.isinf(distance) or math.isinf(self.rate):
            return self.ceiling
        return min(self.rate * distance + self.acceleration * distance**2 / 2, self.ceiling)

    def scaled(self, factor: float) -> "Curve":
        if factor <= 0:
            return Curve()
        return Curve(
            self.rate * factor, self.acceleration * factor, self.ceiling * factor, self.delay
        )

    def capped(self, ceiling: float) -> "Curve":
        return replace(self, ceiling=min(self.ceiling, ceiling))

    def stopped_at(self, ahead: float) -> "Curve":
        """Return a curve that stays level from this far ahead."""
        return replace(self, ceiling=self.at(ahead))


def jump(size: float, delay: float = 0) -> Curve:
    """Return a curve that adds `size` bytes all at once."""
    return Curve(math.inf, ceiling=max(size, 0), delay=delay)


@dataclass(frozen=True)
class Contribution:
    """What one holder is forecast to add to its device's memory."""

    low: Curve = field(default_factory=Curve)
    likely: Curve = field(default_factory=Curve)
    high: Curve = field(default_factory=Curve)
    assumption: Assumption | None = None
    unknown: Unknown | None = None  # why it may add more than `high`
    is_tensors: bool = False  # the bytes would be on a GPU if the job had one
    is_host_copy: bool = False  # the bytes are in RAM, even if the holder is on a GPU
    is_finding: bool = False  # the report says that it grows, so its assumption is always listed

    def scaled(self, factor: float, assumption: Assumption | None = None) -> "Contribution":
        """Return a new contribution that grows in proportion to this one."""
        return Contribution(
            self.low.scaled(factor),
            self.likely.scaled(factor),
            self.high.scaled(factor),
            assumption,
        )


@dataclass(frozen=True)
class ProcessGrowth:
    """The contributions of one process. Their distances are in that process's own positions."""

    progress: Progress | None
    contributions: Sequence[Contribution]

    def filtered(self, keep: Callable[[Contribution], bool]) -> "ProcessGrowth":
        """Return a copy with only the contributions that `keep` accepts."""
        return ProcessGrowth(self.progress, list(filter(keep, self.contributions)))


@dataclass(frozen=True)
class Projection:
    """One device's memory from now on. Its distances are in the main process's positions."""

    peak: float  # the highest level so far
    recent: float  # the highest recent level, to which growth is added
    processes: Sequence[ProcessGrowth] = ()  # the main process comes first

    @property
    def progress(self) -> Progress | None:
        """Return the main process's progress."""
        return self.processes[0].progress if self.processes else None

    @property
    def contributions(self) -> list[Contribution]:
        return [item for process in self.processes for item in process.contributions]

    @property
    def left(self) -> float:
        """Return the distance to the job's planned end, which is infinite if that is unknown."""
        if self.progress is None or self.progress.left is None:
            return math.inf
        return self.progress.left

    def at(self, ahead: float) -> Range:
        """Return the device's memory when the main process has gone this much further."""
        low = likely = high = 0.0
        for process in self.processes:
            distance = self._distance_in(process, ahead)
            for contribution in process.contributions:
                low += contribution.low.at(distance)
                likely += contribution.likely.at(distance)
                high += contribution.high.at(distance)
        noise = _NOISE * (self.recent + likely) if likely < math.inf else 0
        return Range(
            self.recent + low - noise, self.recent + likely, self.recent + max(high, likely) + noise
        )

    def final_peak(self) -> Range:
        """Return the peak of the whole job, including the part that was seen."""
        low, likely, high = self.at(self.left)
        if math.isinf(self.left) and likely < math.inf and self.progress:
            far_ahead = self.at(self.progress.span * _ENDLESS_HORIZON)
            high = max(far_ahead.high, likely * (1 + _NOISE))
        return Range(
            max(low, self.peak * (1 - _NOISE)),
            max(likely, self.peak),
            max(high, self.peak * (1 + _NOISE)),
        )

    def certain_peak(self) -> float:
        """Return the least that the job needs, counting only the growth that has a ceiling."""
        bounded = [
            process.filtered(lambda contribution: contribution.low.ceiling < math.inf)
            for process in self.processes
        ]
        return max(replace(self, processes=bounded).at(self.left).low, self.peak)

    def distance_to(self, limit: float) -> float | None:
        """Return how far ahead memory would reach `limit` if the job never ended, or None."""
        if self.progress is None or not self.progress.span:
            return None
        furthest = _SEARCH_HORIZON * self.progress.span
        return find_crossing(lambda ahead: self.at(ahead).likely, limit, furthest)

    def step_at(self, ahead: float) -> int | None:
        """Return the job's step number this far ahead, or None if steps are not counted."""
        if math.isinf(ahead):
            return None
        return round(self.count_at("step", ahead)) or None

    def count_at(self, unit: str, ahead: float) -> float:
        """Return how many repetitions of `unit` will have run this far ahead, or 0 if unknown.

        A server's workers share out its requests, so those are counted over all the workers.
        """
        main = self.progress
        if main is None:
            return 0
        counts = {}
        for process in self.processes:
            progress = process.progress
            if progress is None:
                continue
            shares_requests = main.phase.kind in HANDLED and progress.phase.kind in HANDLED
            if progress is main or shares_requests:
                distance = self._distance_in(process, ahead)
                counts[progress.process] = progress.count_at(unit, distance) or 0
        return sum(counts.values())

    def _distance_in(self, process: ProcessGrowth, ahead: float) -> float:
        """Convert a distance of the main process to one of `process`.

        Processes with planned ends are assumed to finish together, and others to keep their pace.
        """
        own, main = process.progress, self.progress
        if own is main or own is None or main is None or math.isinf(ahead):
            return ahead
        if own.left is not None and main.left:
            return ahead * own.left / main.left
        return ahead * (main.pace("second") or 0) / (own.pace("second") or math.inf)


def find_crossing(size_at: Callable[[float], float], limit: float, furthest: float) -> float | None:
    """Return where a rising function first reaches `limit`, or None if not by `furthest`.

    Every statement of when a limit is reached comes from here: a job's, a leak's and a node's.
    """
    if size_at(furthest) < limit:
        return None
    below, reached = 0.0, furthest
    for _ in range(_BISECTIONS):
        middle = (below + reached) / 2
        if size_at(middle) < limit:
            below = middle
        else:
            reached = middle
    return reached
