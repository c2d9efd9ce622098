"""Turns the figures into Prometheus's gauges, and writes those to a file.

The names follow https://prometheus.io/docs/practices/naming/.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from tfleak.agent.ranks import Rank
from tfleak.render.wording import printable
from tfleak.session.metrics.figures import Figures, FindingKey

_FILE_MODE = 0o644  # node_exporter runs as another user, and the text is redacted


def job_labels(environment: Mapping[str, str], rank: Rank | None) -> dict[str, str]:
    """Return the labels that tell this job's series from those of others on the node."""
    labels = {}
    if rank:
        labels["rank"] = str(rank.number)
    if environment.get("SLURM_JOB_ID", "").isdecimal():
        labels["slurm_job"] = environment["SLURM_JOB_ID"]
    return labels


class Gauges:
    """Collects the gauges of the latest figures. A figure that is unknown has no series."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels
        self.figures: Figures | None = None

    def collect(self) -> Iterator[GaugeMetricFamily]:
        figures = self.figures
        if figures is not None:
            yield from self._totals(figures)
            yield from self._holders(figures)
            yield from self._gpus(figures)

    def _totals(self, figures: Figures) -> Iterator[GaugeMetricFamily]:
        for name, value, text in (
            ("running", figures.is_running, "1 while tfleak watches the job, and then 0."),
            ("updated_timestamp_seconds", round(figures.time, 3), "When these were measured."),
            ("steps", figures.steps or figures.iterations, "The job's steps, or iterations."),
            ("memory_bytes", figures.ram, "The RAM of all the job's processes."),
            ("memory_peak_bytes", figures.peak_ram, "The most RAM that the job has had."),
            ("memory_limit_bytes", figures.limit, "The job's limit on RAM."),
            ("memory_forecast_bytes", figures.forecast_peak, "The forecast of the peak in RAM."),
            (
                "time_to_limit_seconds",
                figures.seconds_to_limit,
                "The forecast time until RAM reaches its limit, if the job runs that long.",
            ),
        ):
            yield from self._gauge(name, text, (), {(): value})

    def _holders(self, figures: Figures) -> Iterator[GaugeMetricFamily]:
        for name, label, sizes, text in (
            ("holder_bytes", "holder", figures.holders, "The RAM that a line or stage holds."),
            ("holder_peak_bytes", "holder", figures.holder_peaks, "The most that it has held."),
            ("other_bytes", "part", figures.other_parts, "The RAM that no listed holder has."),
        ):
            yield from self._gauge(name, text, [label], {(key,): sizes[key] for key in sizes})
        text = "The size of a finding. For a leak, it is what the leak has added."
        findings = {tuple(key): size for key, size in figures.findings.items()}
        yield from self._gauge("finding_bytes", text, FindingKey._fields, findings)

    def _gpus(self, figures: Figures) -> Iterator[GaugeMetricFamily]:
        for attribute, text in (
            ("live", "The GPU memory in TensorFlow's live tensors, between two steps."),
            ("job", "The GPU memory that the job has, including TensorFlow's idle pool."),
            ("used", "The GPU memory that all processes have."),
            ("total", "The GPU's size."),
        ):
            sizes: dict[tuple[str, ...], int | None] = {
                (name,): getattr(gpu, attribute) for name, gpu in figures.gpus.items()
            }
            yield from self._gauge(f"gpu_{attribute}_bytes", text, ["gpu"], sizes)

    def _gauge(
        self,
        name: str,
        text: str,
        label_names: Sequence[str],
        values: Mapping[tuple[str, ...], float | None],
    ) -> Iterator[GaugeMetricFamily]:
        """Yield one gauge, unless none of its values is known. `values` is keyed by the labels."""
        gauge = GaugeMetricFamily(f"tfleak_{name}", text, labels=[*label_names, *self._labels])
        for labels, value in values.items():
            if value is not None:
                gauge.add_metric([*labels, *self._labels.values()], value)
        if gauge.samples:
            yield gauge


class TextFile:
    """Keeps a file up to date, in the form that node_exporter's textfile collector reads."""

    def __init__(
        self, path: Path, rank: Rank | None, labels: Mapping[str, str], began: float
    ) -> None:
        # The collector merges the files in its folder, and drops a series that two of them have.
        labels = {**labels, "textfile": printable(path.stem)}
        if rank:  # the collector reads only names that end in .prom
            path = path.with_name(f"{path.stem}.rank-{rank.number}{path.suffix}")
        self.name = str(path)
        self._path = path
        self._began = began
        self._gauges = Gauges(labels)

    def write(self, figures: Sequence[Figures]) -> None:
        """Replace the file in one step, so that a reader never sees a part of it."""
        if figures[-1].is_starting(self._began) and not self._path.parent.exists():
            return
        self._gauges.figures = figures[-1]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # The name is random, because the containers that share a folder may have the same pids.
        partial = self._path.with_name(f".tfleak-{os.urandom(6).hex()}.partial")
        try:
            with open(partial, "xb") as file:
                file.write(generate_latest(self._gauges))
            with contextlib.suppress(OSError):  # a mounted bucket has no modes
                partial.chmod(_FILE_MODE)
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)

    def close(self) -> None:
        """Leave the file, so that the last figures of a short job can still be read."""
