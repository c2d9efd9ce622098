"""Works out the figures that are published, from the supervisor's polls and the latest report.

Every name comes from the redacted report, so the holders are those of its memory chart and of its
list of the largest, in the same words. A report may be some time old, so the polls say how their
sizes have changed since.
"""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

from tfleak.recording.events import GpuSample
from tfleak.recording.writer import now
from tfleak.render.wording import printable
from tfleak.report import Band, Finding, GpuRow, History, HolderRow, Report
from tfleak.report.words import format_location
from tfleak.supervisor.watcher import Status

# A report names only a few holders, but they can change. This bounds the series of a whole run.
MAX_NAMES = 50
OTHER_HOLDERS = "other holders"
_MAX_NAME_LENGTH = 200
_MAX_FINDINGS = 10
_MAX_SECONDS_TO_FIRST_STEP = 20  # after this, a job is taken to have no steps


class FindingKey(NamedTuple):
    holder: str
    verdict: str
    kind: str
    device: str


@dataclass(frozen=True)
class Gpu:
    """The bytes on one GPU. A figure that is unknown is None."""

    live: int | None  # in TensorFlow's tensors
    job: int | None  # held by the job's processes, including TensorFlow's idle pool
    used: int | None  # by all processes
    total: int | None


class Point(NamedTuple):
    """The holders' bytes at an earlier moment."""

    time: float
    steps: int
    ram: int
    holders: Mapping[str, int]


@dataclass(frozen=True)
class Figures:
    """What is known of the job at one moment. Sizes are bytes."""

    time: float  # since the epoch
    is_running: bool = True
    steps: int = 0
    iterations: int = 0  # of a plain loop, in a job without steps. Only a report counts those.
    ram: int | None = None
    peak_ram: int | None = None
    limit: int | None = None
    seconds_to_limit: float | None = None
    forecast_peak: int | None = None
    holders: Mapping[str, int] = field(default_factory=dict)
    holder_peaks: Mapping[str, int] = field(default_factory=dict)
    other_parts: Mapping[str, int] = field(default_factory=dict)  # by the name in report.json
    findings: Mapping[FindingKey, int] = field(default_factory=dict)
    gpus: Mapping[str, Gpu] = field(default_factory=dict)
    # These tell of the time before a holder or a GPU was first known.
    history: Sequence[Point] = ()
    gpu_history: Mapping[str, Sequence[tuple[int, int]]] = field(default_factory=dict)  # step, live

    def is_starting(self, began: float) -> bool:
        """Return whether a job that began at that time is still on its way to its first step.

        No folder is created until then. The job may be about to create the same one, or to check
        that it is empty, and would fail if tfleak had been there first.
        """
        if self.steps or self.iterations or not self.is_running:
            return False
        return self.time - began < _MAX_SECONDS_TO_FIRST_STEP


class Tracker:
    """Follows one job, and gives its figures."""

    def __init__(self, given_limit: int | None = None) -> None:
        """`given_limit` is the size of --limit, which takes the place of this machine's limit."""
        self.began = now()
        self._given_limit = given_limit
        self._latest = Figures(self.began)
        self._names: set[str] = set()
        self.report: Report | None = None
        self._polled_at_report: dict[str, int] = {}

    def at_poll(
        self, status: Status, report: Report | None, seconds_to_limit: float | None
    ) -> Figures:
        """Return the figures of a running job. `report` is its latest redacted report."""
        polled = _polled_holders(status)
        if report and report is not self.report:
            self._take_in(report)
            self._polled_at_report = polled
        memory = status.memory
        self._latest = replace(
            self._latest,
            time=now(),
            steps=max(self._latest.steps, status.steps),  # a process that ends takes its count away
            ram=memory.bytes,
            peak_ram=max(self._latest.peak_ram or 0, memory.bytes, memory.highest),
            limit=self._given_limit or status.limit,
            seconds_to_limit=seconds_to_limit,
        )
        if report is None:
            return self._latest
        self._latest = replace(self._latest, gpus=_gpus(report.gpus, status.gpus))
        holders = self._holders_now(report, polled)
        peaks = {name: max(peak, holders[name]) for name, peak in self._latest.holder_peaks.items()}
        self._latest = replace(self._latest, holder_peaks=peaks)
        return replace(self._latest, holders=holders)

    def at_end(self, report: Report | None) -> Figures:
        """Return the last figures. `report` is the final redacted report, if one could be made."""
        figures = self._latest
        if report:
            self._take_in(report)
            figures = replace(
                self._latest,
                peak_ram=report.run.peak_host_bytes,
                limit=report.run.limit_bytes,
                gpus=_gpus_at_end(report.gpus, figures.gpus),
            )
        if report and figures.history:
            # The last poll may have seen the job half way through freeing its memory.
            figures = replace(figures, ram=figures.history[-1].ram)
        return replace(figures, time=now(), is_running=False, seconds_to_limit=None)

    def _take_in(self, report: Report) -> None:
        """Replace the figures that only a report has."""
        self.report = report
        findings: dict[FindingKey, int] = {}
        for finding in report.findings[:_MAX_FINDINGS]:
            if finding.held_bytes is not None:
                key = FindingKey(self._name(finding), finding.verdict, finding.kind, finding.device)
                findings[key] = findings.get(key, 0) + finding.held_bytes
        steps = max([self._latest.steps, *(report.history.steps if report.history else ())])
        self._latest = replace(
            self._latest,
            steps=steps,
            iterations=0 if steps else report.run.steps,
            findings=findings,
            forecast_peak=report.forecast.peak_host_bytes if report.forecast else None,
            gpu_history=_gpu_history(report),
        )
        if not report.history:
            return

        points = self._points(report.history)
        if report.run.end in ("exited", "exception") and _ends_with_a_fall(points):
            del points[-1]  # by its last sample, the job has let go of its functions' variables
        holders = dict(points[-1].holders)
        last = len(points) - 1
        parts = {band.part: band.bytes[last] for band in report.history.bands if not band.file}
        self._add_uncharted(report.last_holders, holders, parts)
        peaks = {}
        for name, size in holders.items():
            # The polls or an earlier report may have seen a peak that this chart lacks.
            earlier = self._latest.holder_peaks.get(name, 0)
            peaks[name] = max(size, earlier, *(point.holders.get(name, 0) for point in points))
        self._latest = replace(
            self._latest,
            history=points,
            holders=holders,
            holder_peaks=peaks,
            other_parts=parts,
        )

    def _add_uncharted(
        self, rows: Sequence[HolderRow], holders: dict[str, int], parts: dict[str, int]
    ) -> None:
        """Move the bytes of the job's largest holders out of the chart's unnamed parts.

        The chart names only what had the highest peaks, and only in one of a server's processes.
        """
        for row in rows:
            name = self._name(row)
            sources = ["other_processes"]
            if name not in holders:
                sources.insert(0, "stages" if row.stage else "lines")
            held = holders.get(name, 0)
            for part in sources:
                if part in parts and held < row.bytes:
                    moved = min(row.bytes - held, parts[part])
                    parts[part] -= moved
                    held += moved
            holders[name] = held

    def _points(self, history: History) -> list[Point]:
        named = [(self._name(band), band) for band in history.bands if band.file]
        points = []
        for index, seconds in enumerate(history.seconds):
            holders: dict[str, int] = {}
            for name, band in named:  # the main process and its workers may each have a band
                holders[name] = holders.get(name, 0) + band.bytes[index]
            time = self.began + seconds
            points.append(Point(time, history.steps[index], history.total_bytes[index], holders))
        return points

    def _holders_now(self, report: Report, polled: Mapping[str, int]) -> dict[str, int]:
        """Return the report's holders, with what each has gained or lost since the report."""
        holders = dict(self._latest.holders)
        bands = report.history.bands if report.history else []
        rows: list[Band | HolderRow] = [*bands, *report.last_holders]
        names = {_label_in_status(row): self._name(row) for row in rows if row.file}
        for label, name in names.items():
            if name in holders and label in polled and label in self._polled_at_report:
                change = polled[label] - self._polled_at_report[label]
                holders[name] = max(holders[name] + change, 0)
        return holders

    def _name(self, row: Band | Finding | HolderRow) -> str:
        """Return a holder's name, such as "cache at train.py:17", as one line of valid Unicode."""
        place = format_location(row.file, row.line) if row.file else None
        name = " at ".join(filter(None, (row.stage, place))) or "unknown"
        name = printable(name)
        if len(name) > _MAX_NAME_LENGTH:
            name = "..." + name[-_MAX_NAME_LENGTH:]
        if len(self._names) < MAX_NAMES:
            self._names.add(name)
        return name if name in self._names else OTHER_HOLDERS


def _ends_with_a_fall(points: Sequence[Point]) -> bool:
    totals = [sum(point.holders.values()) for point in points[-2:]]
    return totals[-1] < totals[0]


def _polled_holders(status: Status) -> dict[str, int]:
    """Map the labels in the agents' status files, without their source text, to their bytes."""
    return {label.partition("  ")[0]: size for size, label in status.holders}


def _label_in_status(row: Band | HolderRow) -> str:
    """Return the label that an agent gives to a holder. It has no folder."""
    place = f"{posixpath.basename(row.file or '')}:{row.line}"
    return f"{row.stage} at {place}" if row.stage else place


def _gpu_name(row: GpuRow) -> str:
    return printable(row.tensorflow_name or "unknown") if row.index is None else str(row.index)


def _gpus(rows: Sequence[GpuRow], readings: Sequence[GpuSample | None]) -> dict[str, Gpu]:
    """Return the GPUs that the job may use. The rows begin with NVML's, in the readings' order."""
    gpus: dict[str, Gpu] = {}
    for row, reading in zip_longest(rows, readings):
        if not (row and row.in_use):
            continue
        gpu = Gpu(
            live=row.steps[-1].live_bytes if row.steps else None,
            job=reading.process_bytes if reading else None,
            used=reading.device_bytes if reading else None,
            total=row.total_bytes,
        )
        name = _gpu_name(row)
        # MIG instances have their card's index, and several processes' pools may have one name.
        gpus[name] = _sum(gpus[name], gpu) if name in gpus else gpu
    return gpus


def _gpus_at_end(rows: Sequence[GpuRow], polled: Mapping[str, Gpu]) -> dict[str, Gpu]:
    """Return the GPUs as the last step began, or as last polled if the job made no steps."""
    readings: list[GpuSample | None] = []
    for row in rows:
        if len(row.steps) > 1:
            point = row.steps[-1]
            readings.append(GpuSample(0, point.step, 0, point.device_bytes, point.process_bytes))
        else:
            readings.append(None)
    gpus = _gpus(rows, readings)
    return gpus if any(readings) else {**gpus, **polled}


def _sum(first: Gpu, second: Gpu) -> Gpu:
    def add(one: int | None, other: int | None) -> int | None:
        if one is None or other is None:
            return other if one is None else one
        return one + other

    return Gpu(
        live=add(first.live, second.live),
        job=add(first.job, second.job),
        used=add(first.used, second.used),
        total=add(first.total, second.total),
    )


def _gpu_history(report: Report) -> dict[str, list[tuple[int, int]]]:
    """Return the live bytes at each step, for the GPUs that have only one row."""
    names = [_gpu_name(row) for row in report.gpus if row.in_use]
    history = {}
    for row in report.gpus:
        if row.in_use and names.count(_gpu_name(row)) == 1:
            history[_gpu_name(row)] = [
                (point.step, point.live_bytes)
                for point in row.steps
                if point.live_bytes is not None
            ]
    return history
