"""The parts of the whole report that are tables, as plain text for each format to lay out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfleak.render import cells
from tfleak.report import Forecast, GpuRow, RankRow, Report, StageRow
from tfleak.report.locations import at
from tfleak.report.words import counted, size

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


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __bool__(self) -> bool:
        return bool(self.rows)


def stages(rows: Sequence[StageRow]) -> Table:
    def line(row: StageRow) -> str:
        by = row.added_by and f"{'' if row.file else 'added '}by {row.added_by}"
        return " ".join(filter(None, (cells.place(row), by)))

    return Table(
        ("stage", "line", *cells.STAGE_COLUMNS),
        [(row.name + ", grows" * row.grows, line(row), *cells.stage_figures(row)) for row in rows],
    )


def pipeline(title: str, rows: Sequence[StageRow], file: str | None) -> Table:
    """Narrow, for beneath a finding in that file."""

    def line(row: StageRow) -> str:
        own = str(row.line) if row.file == file else cells.place(row)
        return f"by {row.added_by}" if row.added_by else own or ""

    return Table(
        (title, "line", *cells.STAGE_COLUMNS, ""),
        [(r.name, line(r), *cells.stage_figures(r), "<- grows" * r.grows) for r in rows],
    )


def lines(report: Report) -> Table:
    rows = [
        (
            ", from ".join([at(row.file, row.line), *row.called_from]),
            size(row.peak_bytes) + (", grows" if row.grows else ""),
            row.source,
        )
        for row in report.lines
    ]
    return Table(("line", "holds", "source"), rows)


def last_holders(report: Report) -> Table:
    rows = [
        (
            at(row.file, row.line) + (f" ({row.stage})" if row.stage else ""),
            size(row.bytes),
            row.source or "",
        )
        for row in report.last_holders
    ]
    return Table(("line", "holds", "source"), rows)


def ranks(rows: Sequence[RankRow]) -> Table:
    return Table(cells.RANK_COLUMNS, [*map(cells.rank_cells, rows)])


def memory(report: Report) -> Table:
    rows = []
    if report.memory:
        peak, growth = report.memory.peak, report.memory.growth
        for part, name in (*cells.PARTS.items(), ("total", "total")):
            if part == "pool_index" and not peak.pool_index:  # a job without a GPU has none
                continue
            rows.append((name, *(cells.known_size(getattr(each, part)) for each in (peak, growth))))
    return Table(("", "at the peak", "added after the imports"), rows)


def gpus(report: Report) -> Table:
    def row(gpu: GpuRow) -> tuple[str, ...]:
        peaks = (gpu.peak_device_bytes, gpu.peak_process_bytes, gpu.peak_live_bytes)
        return cells.gpu_title(gpu), *map(cells.known_size, (gpu.total_bytes, *peaks))

    header = ("at its peak", "capacity", *GPU_COLUMNS)
    return Table(header, [*map(row, cells.gpus_of_interest(report))])


def gpu_steps(gpu: GpuRow) -> Table:
    points = [gpu.steps[(len(gpu.steps) - 1) * n // 7] for n in range(8) if gpu.steps]
    rows = {
        point.step: (
            f"{point.step:,}",
            *map(cells.known_size, (point.device_bytes, point.process_bytes, point.live_bytes)),
        )
        for point in points
    }
    return Table(("step", *GPU_COLUMNS), list(rows.values()) if len(rows) > 1 else [])


def batches(forecast: Forecast) -> Table:
    has_gpu = any(row.peak_gpu_bytes for row in forecast.batches)
    rows = [
        (
            f"{row.batch_size:,}",
            size(row.peak_host_bytes) if row.peak_host_bytes else "did not run",
            *[cells.known_size(row.peak_gpu_bytes)] * has_gpu,
        )
        for row in forecast.batches
    ]
    return Table(("batch size", "RAM", *["GPU"] * has_gpu), rows)


def run(report: Report) -> Table:
    return Table(("", ""), [*_run_rows(report), *report.environment.items()])


def _run_rows(report: Report) -> Iterator[tuple[str, str]]:
    run = report.run
    yield (
        "length",
        f"{counted(run.steps, 'step')}, {counted(run.epochs, 'epoch')}, {run.seconds or 0:.1f} s",
    )
    if report.remedies:
        yield "remedies already applied", ", ".join(report.remedies)
    if run.end:
        yield "end", run.end if run.exit_code is None else f"{run.end}, exit code {run.exit_code}"
    if run.peak_host_bytes:
        yield "peak RAM", size(run.peak_host_bytes)
    if run.limit_bytes:
        yield "memory limit", f"{size(run.limit_bytes)} ({run.limit_source})"
