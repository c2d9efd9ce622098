"""Runs a job again at other batch sizes, to find the largest that fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.agent.trials.changes import Change
from tfleak.analysis import Analysis, BatchSizing
from tfleak.experiments.rerun import (
    Rerun,
    has_script_from_stdin,
    memory_allowance,
    ran_without_failing,
    rerun,
)
from tfleak.recording.events import Ended, Resized
from tfleak.recording.writer import StreamWriter
from tfleak.report import Kind, Report
from tfleak.report.words import size
from tfleak.session import folders, reports
from tfleak.session.commands import Command
from tfleak.session.run import Options

_STEPS_IF_LEVEL = 10
_STEPS_IF_GROWING = 60
_GROWING_SHARE = 0.05  # a job grows if its forecast peak is this much above its measured peak
_SPARE_SECONDS = 60  # that a rerun may take, beyond twice the time of the first run
# The fraction of this machine's free memory that a rerun may use. It is lower than in other
# experiments, because the search chooses sizes that are meant to come close to it.
_RERUN_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class BatchSearchPlan:
    """What is needed to run the job again at other batch sizes."""

    first: Rerun  # the run at the job's own batch size
    command: Command
    options: Options
    sizing: BatchSizing

    @property
    def steps(self) -> int:
        return self.options.max_steps or 0


def plan(folder: Path) -> BatchSearchPlan | str:
    """Plan the reruns at other batch sizes, or return a sentence on why there can be none."""
    first = Rerun(folder, Analysis(reports.read(folder)))
    launch, report, run = first.recording.launch, first.report, first.report.run
    needs_launcher = run.rank is not None or report.ranks
    if needs_launcher or (launch and has_script_from_stdin(launch)):
        return "No other batch sizes were tried, as tfleak cannot start this job again by itself."
    if run.exit_code and run.end != "limit" and not _ran_out_of_memory(first):
        return "No other batch sizes were tried, as the job failed."
    sizing = first.analysis.batch_sizing()
    if not (launch and sizing):
        return (
            "No other batch sizes were tried: the job has no `batch` stage, and gives Keras no"
            " arrays to batch."
        )
    options = Options(
        max_steps=_STEPS_IF_GROWING if _grows(report) else _STEPS_IF_LEVEL,
        max_seconds=2 * (run.seconds or 0) + _SPARE_SECONDS,
        limit=launch.given_limit_bytes,
        gpu_limit=launch.given_gpu_limit_bytes,
    )
    return BatchSearchPlan(first, Command(launch.command, ""), options, sizing)


def run(plan: BatchSearchPlan) -> Iterator[str]:
    """Run the job at other batch sizes. Yield a line for each rerun, and then the conclusion."""
    writer = StreamWriter(str(plan.first.folder / folders.RECORDING), "forecast")
    results = [_memory_needed(plan.sizing.batch.size, plan.first, plan.first.report)]
    writer.write(*results)
    try:
        while batch_size := _next_size(plan, results):
            resized_run = _run_at_size(plan, batch_size)
            result = _memory_needed(batch_size, resized_run, plan.first.report)
            results.append(result)
            writer.write(result)
            yield _describe_result(result, resized_run.log)
    finally:
        writer.close()
        reports.write_files(plan.first.folder)
    forecast = reports.load(plan.first.folder).forecast
    if forecast and forecast.batch_summary:
        yield forecast.batch_summary
    else:
        yield "No other batch size could be tried here."


def _next_size(plan: BatchSearchPlan, results: list[Resized]) -> int | None:
    """Return the next batch size to try within this machine's memory, or None when done."""
    # The needs are those of the whole job, but a short rerun is spared the growth still to come.
    host_bytes = memory_allowance(_RERUN_MEMORY_SHARE) + _remaining_growth(plan.first.report)
    return plan.sizing.next_size(results, host_bytes, _RERUN_MEMORY_SHARE)


def _remaining_growth(report: Report) -> int:
    """Return how many more bytes the whole job is forecast to need than this short run did."""
    if not report.forecast:
        return 0
    return max((report.forecast.peak_host_bytes or 0) - (report.run.peak_host_bytes or 0), 0)


def _run_at_size(plan: BatchSearchPlan, batch_size: int) -> Rerun:
    changes = [
        Change(name, batch_size, frame.file, frame.line) for name, frame in plan.sizing.batch.calls
    ]
    output = plan.first.folder / f"batch-{batch_size}"
    options = replace(
        plan.options,
        output=output,
        changes=changes,
        max_memory=memory_allowance(_RERUN_MEMORY_SHARE),
    )
    return rerun(plan.command, options)


def _memory_needed(batch_size: int, resized_run: Rerun, first: Report) -> Resized:
    """Return the memory that the job would need by its planned end at this batch size.

    If memory does not grow, a rerun has only ten steps, and its measured peak is a better guide
    than its own forecast.
    """
    if _ran_out_of_memory(resized_run):
        return Resized(batch_size, ran_out=True)
    report = resized_run.report
    run, forecast = report.run, report.forecast
    was_resized = not run.changes or run.changes[0].applied
    if not (forecast and ran_without_failing(report) and run.steps and was_resized):
        return Resized(batch_size, ran_out=False)

    host = (run.peak_host_bytes or 0) + _remaining_growth(first)
    if _grows(first) and forecast.peak_host_bytes:
        host = forecast.peak_host_bytes
    gpu_peaks = (peak.live_bytes for peak in report.peaks if peak.device != "host")
    return Resized(batch_size, host, forecast.peak_gpu_bytes or max(gpu_peaks, default=None))


def _grows(report: Report) -> bool:
    will_grow = _remaining_growth(report) > _GROWING_SHARE * (report.run.peak_host_bytes or 0)
    return will_grow or any(finding.growth for finding in report.findings)


def _ran_out_of_memory(result: Rerun) -> bool:
    report, ended = result.report, result.recording.last(Ended)
    if report.run.end == "oom-killed" or (ended and ended.limit == "memory"):
        return True
    if not report.run.exit_code:
        return False
    kinds = (Kind.POOL_EXHAUSTED, Kind.LARGEST_AT_THE_END)
    return any(finding.kind in kinds for finding in report.findings)


def _describe_result(result: Resized, log: Path) -> str:
    if result.host_bytes:
        outcome = size(result.host_bytes)
        if result.gpu_bytes:
            outcome += f", and {size(result.gpu_bytes)} of a GPU"
    elif result.ran_out:
        outcome = "it ran out of memory"
    else:
        outcome = f"it failed, or made no step. See {log}"
    return f"  {result.batch_size:,}: {outcome}"
