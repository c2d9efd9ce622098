"""Builds the tables of the report as cells of plain text, which each format lays out."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfleak.render import wording
from tfleak.report import Forecast, GpuRow, RankRow, Report, StageRow
from tfleak.report.words import format_location, size

ABOUT_GPUS = (
    "The whole device and this job are what nvidia-smi shows. They include all that TensorFlow has"
    " reserved, so only the tensors in use can show a leak."
)
ABOUT_LINES = "The most memory that each line had allocated at once, outside any tf.data stage."
ABOUT_MEMORY = (
    "Memory that is freed but kept for reuse still counts as the job's: malloc or TensorFlow has"
    " not given it back to the system."
)
GPU_COLUMNS = ("whole device", "this job", "tensors in use")
_STAGE_COLUMNS = ("holds", "elements", "can reach")
_RANK_COLUMNS = ("rank", "host", "verdict", "steps", "peak", "end", "")
_MAX_GPU_STEPS = 8


@dataclass
class Table:
    """A header and rows of text. A table without rows is false."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __bool__(self) -> bool:
        return bool(self.rows)


def stages(pipeline: Sequence[StageRow]) -> Table:
    rows = []
    for stage in pipeline:
        name = f"{stage.name}, grows" if stage.grows else stage.name
        rows.append((name, _stage_origin(stage), *_stage_figures(stage)))
    return Table(("stage", "line", *_STAGE_COLUMNS), rows)


def _stage_origin(stage: StageRow) -> str:
    """Say which line built the stage, and which library if it was not the user's own code."""
    location = wording.location(stage)
    if not stage.added_by:
        return location or ""
    if stage.library_line:
        return f"{stage.library_line}, under {location}"
    if location:
        return f"{location} by {stage.added_by}"
    return f"added by {stage.added_by}"


def _stage_figures(stage: StageRow) -> tuple[str, str, str]:
    return wording.stage_peak(stage), wording.stage_elements(stage), wording.stage_ceiling(stage)


def compact_stages(title: str, pipeline: Sequence[StageRow], file: str | None) -> Table:
    """Return a narrow table of stages to go under a finding in `file`, whose name it omits."""
    rows = []
    for stage in pipeline:
        if stage.library_line:
            origin = posixpath.basename(stage.library_line)
        elif stage.added_by:
            origin = f"by {stage.added_by}"
        elif stage.file == file:
            origin = str(stage.line)
        else:
            origin = wording.location(stage) or ""
        marker = "<- grows" if stage.grows else ""
        rows.append((stage.name, origin, *_stage_figures(stage), marker))
    return Table((title, "line", *_STAGE_COLUMNS, ""), rows)


def lines(report: Report) -> Table:
    rows = []
    for line in report.lines:
        call_chain = ", from ".join([format_location(line.file, line.line), *line.called_from])
        held = size(line.peak_bytes)
        if line.grows:
            held += ", grows"
        rows.append((call_chain, held, line.source))
    return Table(("line", "holds", "source"), rows)


def last_holders(report: Report) -> Table:
    rows = []
    for holder in report.last_holders:
        location = format_location(holder.file, holder.line)
        if holder.stage:
            location += f" ({holder.stage})"
        rows.append((location, size(holder.bytes), holder.source or ""))
    return Table(("line", "holds", "source"), rows)


def ranks(rows: Sequence[RankRow]) -> Table:
    return Table(_RANK_COLUMNS, [_rank_cells(row) for row in rows])


def _rank_cells(row: RankRow) -> tuple[str, ...]:
    return (
        str(row.rank),
        row.host or "-",
        row.verdict,
        f"{row.steps:,}",
        wording.size_or_unknown(row.peak_host_bytes),
        row.end or "-",
        "<- differs" if row.differs else "",
    )


def memory(report: Report) -> Table:
    rows = []
    if report.memory:
        peak, growth = report.memory.peak, report.memory.growth
        for part, label in (*wording.PART_LABELS.items(), ("total", "total")):
            if part == "pool_index" and not peak.pool_index:  # a job without a GPU has none
                continue
            rows.append((label, *_sizes(getattr(peak, part), getattr(growth, part))))
    return Table(("", "at the peak", "added after the imports"), rows)


def _sizes(*byte_counts: int | None) -> list[str]:
    return [wording.size_or_unknown(byte_count) for byte_count in byte_counts]


def gpus(report: Report) -> Table:
    rows = []
    for gpu in wording.relevant_gpus(report):
        sizes = _sizes(
            gpu.total_bytes, gpu.peak_device_bytes, gpu.peak_process_bytes, gpu.peak_live_bytes
        )
        rows.append((wording.gpu_title(gpu), *sizes))
    return Table(("at its peak", "capacity", *GPU_COLUMNS), rows)


def gpu_steps(gpu: GpuRow) -> Table:
    """Tabulate a GPU's memory at evenly spaced steps. With fewer than two, the table is empty."""
    rows_by_step = {}
    if gpu.steps:
        last_index = len(gpu.steps) - 1
        for number in range(_MAX_GPU_STEPS):
            point = gpu.steps[last_index * number // (_MAX_GPU_STEPS - 1)]
            sizes = _sizes(point.device_bytes, point.process_bytes, point.live_bytes)
            rows_by_step[point.step] = (f"{point.step:,}", *sizes)
    rows = list(rows_by_step.values()) if len(rows_by_step) > 1 else []
    return Table(("step", *GPU_COLUMNS), rows)


def batches(forecast: Forecast) -> Table:
    has_gpu = any(batch.peak_gpu_bytes for batch in forecast.batches)
    header = ["batch size", "RAM"]
    if has_gpu:
        header.append("GPU")
    rows = []
    for batch in forecast.batches:
        ram = size(batch.peak_host_bytes) if batch.peak_host_bytes else "did not run"
        row = [f"{batch.batch_size:,}", ram]
        if has_gpu:
            row.append(wording.size_or_unknown(batch.peak_gpu_bytes))
        rows.append(row)
    return Table(header, rows)


def run(report: Report) -> Table:
    """Tabulate how the job ran, followed by its environment."""
    return Table(("", ""), [*_run_rows(report), *report.environment.items()])


def _run_rows(report: Report) -> Iterator[tuple[str, str]]:
    run = report.run
    yield "duration", f"{run.seconds or 0:.1f} s"
    if run.steps:
        yield "steps", f"{run.steps:,}"
    if run.epochs:
        yield "epochs", f"{run.epochs:,}"
    if report.remedies:
        yield "remedies already applied", ", ".join(report.remedies)
    if run.end:
        yield "end", run.end if run.exit_code is None else f"{run.end}, exit code {run.exit_code}"
    if run.peak_host_bytes:
        yield "peak RAM", size(run.peak_host_bytes)
    if run.limit_bytes:
        yield "memory limit", f"{size(run.limit_bytes)} ({run.limit_source})"
