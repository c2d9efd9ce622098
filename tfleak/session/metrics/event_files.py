"""Writes the figures as TensorBoard's scalars, in a run of their own beside the job's.

It takes only the messages and the record format from the tensorboard package. That package's
EventFileWriter would import TensorFlow, and blocks its caller for ever once a write has failed.
"""

import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tfleak.agent.ranks import Rank
from tfleak.report.words import MIB
from tfleak.session.metrics.figures import Figures

_FILE_VERSION = "brain.Event:2"
_RAM = "RAM (MiB)"


class _Scalar(NamedTuple):
    name: str
    time: float
    steps: int
    value: float


class EventFile:
    """Appends scalars to an event file in LOGDIR/tfleak, or in LOGDIR/tfleak-rank-R."""

    def __init__(self, logdir: Path, rank: Rank | None, began: float) -> None:
        self.name = str(logdir)
        self._logdir = logdir
        self._run_name = f"tfleak-rank-{rank.number}" if rank else "tfleak"
        self._began = began
        self._path: Path | None = None
        self._whole_bytes = 0  # the size of the file after the last write that succeeded
        self._last_by_tag: dict[str, tuple[float, int]] = {}  # the time and the step

    def write(self, figures: Sequence[Figures]) -> None:
        moments = [moment for moment in figures if not moment.is_starting(self._began)]
        if not moments:
            return
        last_by_tag = dict(self._last_by_tag)
        events = []
        for moment in moments:
            events += self._new_events(moment, last_by_tag)
        self._append(events)
        self._last_by_tag = last_by_tag

    def close(self) -> None:
        """Do nothing, because the file is open only during a write."""

    def _new_events(
        self, figures: Figures, last_by_tag: dict[str, tuple[float, int]]
    ) -> list[Event]:
        """Return events for the scalars that are later than their tag's last, and note them."""
        # TensorBoard shows one value for each step, so a job without steps is charted by the
        # second, under other tags.
        is_by_second = not figures.steps
        group = "tfleak by second" if is_by_second else "tfleak"
        events = []
        for scalar in _scalars(figures):
            tag = f"{group}/{scalar.name}"
            last_time, last_step = last_by_tag.get(tag, (0.0, 0))
            step = int(scalar.time - self._began) if is_by_second else scalar.steps
            # TensorBoard takes a step back for a restart, and discards what came after that step.
            if (scalar.time, step) > (last_time, last_step) and step >= last_step:
                last_by_tag[tag] = (scalar.time, step)
                event = Event(wall_time=scalar.time, step=step)
                event.summary.value.add(tag=tag, simple_value=scalar.value)
                events.append(event)
        return events

    def _append(self, events: Sequence[Event]) -> None:
        """Add whole records to the file, or make it anew if the job has emptied its LOGDIR."""
        if self._path is None or not self._path.exists():
            self._path = self._claim_folder() / f"events.out.tfevents.{int(self._began)}.tfleak"
            self._whole_bytes = 0
        records = io.BytesIO()
        writer = RecordWriter(records)
        if not self._whole_bytes:
            writer.write(
                Event(wall_time=self._began, file_version=_FILE_VERSION).SerializeToString()
            )
        for event in events:
            writer.write(event.SerializeToString())
        with open(self._path, "ab") as file:
            if file.tell() > self._whole_bytes:  # a reader would stop at half a record
                file.truncate(self._whole_bytes)
            file.write(records.getvalue())
        self._whole_bytes += records.tell()

    def _claim_folder(self) -> Path:
        """Create the run's folder. TensorBoard follows only one file in each, so none is shared."""
        if self._path and self._path.parent.is_dir():
            return self._path.parent
        self._logdir.mkdir(parents=True, exist_ok=True)
        folder = self._logdir / self._run_name
        for attempt in itertools.count(2):
            try:
                folder.mkdir()
                break
            except FileExistsError:
                folder = self._logdir / f"{self._run_name}-attempt-{attempt}"
        return folder


def _scalars(figures: Figures) -> Iterator[_Scalar]:
    """Yield all the values that the figures have, with each name's in the order of time."""
    for point in figures.history:
        yield _Scalar(_RAM, point.time, point.steps, point.ram / MIB)
        for holder, size in point.holders.items():
            yield _Scalar(_holder_name(holder), point.time, point.steps, size / MIB)
    if figures.steps:
        for gpu, points in figures.gpu_history.items():
            for step, size in points:
                yield _Scalar(_gpu_name(gpu, "live tensors"), figures.time, step, size / MIB)
    for name, value in _current_values(figures):
        yield _Scalar(name, figures.time, figures.steps, value)


def _current_values(figures: Figures) -> Iterator[tuple[str, float]]:
    sizes = {_RAM: figures.ram, "RAM limit (MiB)": figures.limit}
    for holder, held in figures.holders.items():
        sizes[_holder_name(holder)] = held
    for finding, held in figures.findings.items():
        if finding.device != "host":  # the holders are those of RAM
            sizes[_holder_name(f"{finding.holder} on {finding.device}")] = held
    for name, gpu in figures.gpus.items():
        # This figure is as old as the report, whose history has it at its true step.
        if not (figures.steps and name in figures.gpu_history):
            sizes[_gpu_name(name, "live tensors")] = gpu.live
        sizes[_gpu_name(name, "this job")] = gpu.job
        sizes[_gpu_name(name, "all processes")] = gpu.used
    for name, size in sizes.items():
        if size is not None:
            yield name, size / MIB
    if figures.seconds_to_limit is not None:
        yield "time to the limit (minutes)", figures.seconds_to_limit / 60


def _holder_name(holder: str) -> str:
    return f"holders (MiB)/{holder}"


def _gpu_name(gpu: str, part: str) -> str:
    return f"GPU {gpu} (MiB)/{part}"
