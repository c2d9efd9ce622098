"""Summarises a family's results as a table and a lesson."""

from collections.abc import Callable, Iterable, Sequence

from tfleak.experiments.rerun import LOG
from tfleak.experiments.scenarios.catalogue import Family
from tfleak.experiments.scenarios.lessons import gpu_lesson, lesson
from tfleak.experiments.scenarios.results import Result
from tfleak.render.scenario import GpuSide, Summary
from tfleak.report.words import MIB, size


def _format_growth(result: Result) -> str | None:
    growth = result.finding and result.finding.growth
    return f"{size(growth.bytes)}/{growth.per}" if growth else None


def _format_epoch_time(result: Result) -> str | None:
    seconds = result.seconds_per_epoch
    return None if seconds is None else f"{seconds:.2f} s"


def _format_count(count: int | None) -> str | None:
    return None if count is None else f"{count:,}"


def _format_size(amount: int | None) -> str | None:
    return None if amount is None else size(amount)


# Each column's heading, and the function that formats its cell.
_COLUMNS: dict[str, Callable[[Result], str | None]] = {
    "line": lambda result: _format_count(result.finding.line) if result.finding else None,
    "held": lambda result: size(result.held) if result.held else None,
    "growth": _format_growth,
    "peak": lambda result: _format_size(result.added_at_peak),
    "epoch": _format_epoch_time,
    "read ahead": lambda result: _format_count(result.in_flight),
    "stale": lambda result: _format_count(result.stale_samples),
}
# The columns that only some families have.
_FAMILIES_BY_COLUMN = {"read ahead": ("records", "stale-samples"), "stale": ("stale-samples",)}
_GPU_COLUMNS: dict[str, Callable[[Result], str | None]] = {
    "in use early": lambda result: _format_size(result.gpu_early.live),
    "in use late": lambda result: _format_size(result.gpu_late.live),
    "nvidia-smi early": lambda result: _format_size(result.gpu_early.shown),
    "nvidia-smi late": lambda result: _format_size(result.gpu_late.shown),
}


def summarize(family: Family, results: Sequence[Result], size_mib: float) -> Summary:
    """Return a family's table, with a row for each variant, and its lesson."""
    formatters = {}
    for name, format_cell in _COLUMNS.items():
        if name not in _FAMILIES_BY_COLUMN or family.name in _FAMILIES_BY_COLUMN[name]:
            formatters[name] = format_cell
    rows = [_row(result, formatters.values()) for result in results]
    version = results[0].report.environment.get("tensorflow", "of an unknown version")
    return Summary(
        title=f"{family.name}: {family.question}",
        setting=f"TensorFlow {version}, {size(size_mib * MIB)} of data. Peak is what the job added"
        " to the process after importing TensorFlow.",
        columns=("variant", "", "verdict", *formatters),
        rows=rows,
        variants=[f"`{variant.name}`: {variant.summary}" for variant in family.variants],
        lesson=lesson(family.name, results, size_mib),
        surprises=[_describe_surprise(result) for result in results if not result.is_as_expected],
        gpu=_gpu_side(results) if family.name == "tensor-slices" else None,
    )


def _row(result: Result, formatters: Iterable[Callable[[Result], str | None]]) -> tuple[str, ...]:
    name = result.variant.name
    role = "trap" if result.variant.is_trap else "remedy"
    if not result.ran:
        return (name, role, "failed", *("-" for _ in formatters))
    return (
        name,
        role,
        result.report.verdict,
        *(format_cell(result) or "-" for format_cell in formatters),
    )


def _gpu_side(results: Sequence[Result]) -> GpuSide | None:
    """Return the table and lesson for the variants that used a GPU, if any did."""
    on_a_gpu = [result for result in results if result.ran and result.gpu]
    if not on_a_gpu:
        return None
    names = [result.gpu.name for result in on_a_gpu if result.gpu]
    name = next(filter(None, names), None)
    device = f"the GPU ({name})" if name else "the GPU"
    return GpuSide(
        setting=f"On {device}: the tensors in use, and what"
        " nvidia-smi shows. Early is the first half of the steps, and late is the last quarter.",
        columns=("variant", *_GPU_COLUMNS),
        rows=[
            (
                result.variant.name,
                *(format_cell(result) or "-" for format_cell in _GPU_COLUMNS.values()),
            )
            for result in on_a_gpu
        ],
        lesson=gpu_lesson(results),
    )


def tally(results: Sequence[Result]) -> str:
    """Return one line that counts the traps and remedies that behaved as expected."""

    def share(is_trap: bool) -> str:
        met = [result.is_as_expected for result in results if result.variant.is_trap == is_trap]
        return f"{sum(met)} of {len(met)}"

    return f"Traps found: {share(True)}. Remedies clean: {share(False)}."


def _describe_surprise(result: Result) -> str:
    """Describe a result that was not as expected."""
    name, report = result.variant.name, result.report
    if not result.ran:
        return f"{name} failed. {report.run.ending} Its output is in {result.folder / LOG}."
    if result.variant.is_trap:
        return f"{name} showed no fault with this TensorFlow and size. {report.headline}"
    stale = f"{result.stale_samples} stale samples arrived. " if result.stale_samples else ""
    return f"{name} was not clean with this TensorFlow and size. {stale}{report.headline}"
