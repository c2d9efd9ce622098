"""Derives the figures for one variant's run from its report and from what the script printed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median, median_low

from tfleak.experiments.rerun import exited_normally
from tfleak.experiments.scenarios.catalogue import Variant
from tfleak.report import Finding, GpuPoint, GpuRow, Report

# The scripts in scenarios/ print this line. `losses` and `stale_samples` read their output too.
_EPOCH = re.compile(r"^epoch \d+: (.*) in ([\d.]+) s$", re.MULTILINE)


@dataclass(frozen=True)
class GpuLevel:
    """The median GPU memory over a range of steps."""

    live: int | None  # the bytes of the tensors in use
    shown: int | None  # NVML's figure for the job, or for the whole card if that is unknown


def _median_level(points: Sequence[GpuPoint]) -> GpuLevel:
    live = _median_of_known(point.live_bytes for point in points)
    shown = _median_of_known(point.process_bytes for point in points)
    if shown is None:
        shown = _median_of_known(point.device_bytes for point in points)
    return GpuLevel(live, shown)


def _median_of_known(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return median_low(known) if known else None


@dataclass(frozen=True)
class Result:
    """One variant's run: its report, and the text that its script printed."""

    variant: Variant
    folder: Path
    report: Report
    output: str

    @property
    def ran(self) -> bool:
        """Whether the script ran to its end and exited successfully."""
        return exited_normally(self.report)

    @property
    def finding(self) -> Finding | None:
        return next(iter(self.report.findings), None)

    @property
    def held(self) -> int:
        """The bytes held by the worst finding, or 0."""
        if self.finding is None:
            return 0
        return self.finding.held_bytes or 0

    @property
    def added_at_peak(self) -> int | None:
        """The bytes that the process had gained at its peak, since importing TensorFlow."""
        return self._above_baseline(self.report.run.peak_host_bytes)

    @property
    def added_late(self) -> int | None:
        return self._above_baseline(self.report.run.late_host_bytes)

    @property
    def gpu(self) -> GpuRow | None:
        """The GPU on which TensorFlow held the most."""
        used = [gpu for gpu in self.report.gpus if gpu.peak_live_bytes]
        return max(used, key=lambda gpu: gpu.peak_live_bytes or 0, default=None)

    @property
    def gpu_early(self) -> GpuLevel:
        return self._gpu_between(0, 0.5)

    @property
    def gpu_late(self) -> GpuLevel:
        return self._gpu_between(0.75, 1)

    @property
    def seconds_per_epoch(self) -> float | None:
        seconds = [float(found[1]) for found in _EPOCH.findall(self.output)]
        return median(seconds) if seconds else None

    @property
    def losses(self) -> int:
        """The number of epochs for which the script printed a loss."""
        return sum(text.startswith("loss") for text, _ in _EPOCH.findall(self.output))

    @property
    def stale_samples(self) -> int | None:
        counts = re.findall(r"(\d+) stale samples", self.output)
        return sum(map(int, counts)) if counts else None

    @property
    def in_flight(self) -> int | None:
        """The most records that any pipeline had read ahead, or None if any count is unknown."""
        counts = []
        for pipeline in self.report.in_flight:
            if pipeline.records is None:
                return None
            counts.append(pipeline.records)
        return max(counts, default=None)

    @property
    def shows_a_fault(self) -> bool:
        """Whether tfleak detected the trap.

        Stale samples are not a memory fault and give no finding. They count as detected if the
        report shows records in flight.
        """
        is_shown = bool(self.report.in_flight) and self.in_flight != 0
        return bool(self.finding or (self.stale_samples and is_shown))

    @property
    def is_clean(self) -> bool:
        return self.report.verdict == "healthy" and not self.stale_samples

    @property
    def is_as_expected(self) -> bool:
        """Whether a trap showed its fault, or a remedy was clean."""
        if not self.ran:
            return False
        return self.shows_a_fault if self.variant.is_trap else self.is_clean

    def _gpu_between(self, start: float, end: float) -> GpuLevel:
        """Return the GPU level between two points, given as fractions of the run's steps."""
        points = self.gpu.steps if self.gpu else []
        last = max((point.step for point in points), default=0)
        return _median_level([point for point in points if start * last < point.step <= end * last])

    def _above_baseline(self, total: int | None) -> int | None:
        """Subtract the process's baseline memory from `total`."""
        memory = self.report.memory
        if total is None or memory is None:
            return None
        return max(total - (memory.peak.total - memory.growth.total), 0)
