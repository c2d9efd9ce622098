"""Watches a job until its forecast is settled, and runs it again at other batch sizes."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.agent.trials.changes import Change
from tfleak.analysis.forecast import batch as sizes
from tfleak.analysis.forecast import pending, sizing
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import Progress, find_progress
from tfleak.analysis.policy import DEFAULT
from tfleak.recording.events import Pool, Resized
from tfleak.recording.writer import StreamWriter
from tfleak.report import Forecast, Kind, Report
from tfleak.report.words import size
from tfleak.session import folders, reports
from tfleak.session.commands import Command
from tfleak.session.run import Options, record, record_one_of_several
from tfleak.supervisor.limits import MemoryLimit
from tfleak.supervisor.supervise import Outcome
from tfleak.supervisor.watcher import Status

# How long the first run is watched, in seconds of steps.
_MIN_WATCH_SECONDS = 5
_MAX_WATCH_SECONDS = 60
_MAX_PENDING_SECONDS = 120  # applies if pending work, such as validation, will have run by then
# The pause between analyses is at least this many seconds, and this multiple of their duration.
_MIN_PAUSE_SECONDS = 1.5
_PAUSE_FACTOR = 5
_AGREEMENT = 0.02  # two forecasts in a row agree if their peaks differ by at most this fraction
_STEPS_IF_LEVEL = 10
_STEPS_IF_GROWING = 60
# The fraction of this machine's free memory that a run may use.
_FIRST_RUN_MEMORY_SHARE = 0.9
_RERUN_MEMORY_SHARE = 0.8
_LOG = "output.log"


class _StopCondition:
    """Decides when the running job has been watched for long enough to forecast its peak.

    It analyses the recording on its own thread, so that the supervisor can go on watching.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._next_analysis = time.monotonic() + _MIN_PAUSE_SECONDS
        self._last_peak: int | None = None
        self._max_seconds: float = _MAX_WATCH_SECONDS
        self._is_enough = False

    def has_seen_enough(self, folder: Path, status: Status) -> bool:
        is_analysing = self._thread is not None and self._thread.is_alive()
        if time.monotonic() >= self._next_analysis and not is_analysing:
            self._thread = threading.Thread(
                target=self._analyse, args=(folder, status), daemon=True
            )
            self._thread.start()
        return self._is_enough or status.seconds_of_steps >= self._max_seconds

    def _analyse(self, folder: Path, status: Status) -> None:
        began = time.monotonic()
        # An error here will happen again when the report is made, and is shown then.
        with contextlib.suppress(Exception):
            self._update_decision(folder, status)
        duration = time.monotonic() - began
        self._next_analysis = time.monotonic() + max(_MIN_PAUSE_SECONDS, duration * _PAUSE_FACTOR)

    def _update_decision(self, folder: Path, status: Status) -> None:
        seconds = status.seconds_of_steps or _seconds_without_steps(folder)
        forecast = None
        if seconds >= _MIN_WATCH_SECONDS - _MIN_PAUSE_SECONDS:
            forecast = reports.load(folder).forecast
        peak = forecast.peak_host_bytes if forecast and forecast.is_settled else None
        previous_peak, self._last_peak = self._last_peak, peak
        agree = bool(previous_peak and peak and abs(peak - previous_peak) <= _AGREEMENT * peak)
        wait = look_for_pending_work(forecast, seconds) if forecast else 0
        self._max_seconds = max(wait, _MAX_WATCH_SECONDS)
        self._is_enough = (agree and not wait) or seconds >= self._max_seconds


def look_for_pending_work(forecast: Forecast, seconds: float) -> float:
    """Return the total time to watch for so that pending work is seen, or 0 not to wait for it.

    `seconds` is how long the job has been watched so far.
    """
    if forecast.fits is False:
        return 0
    longest = 0
    for work in forecast.pending:
        if work.due_in_seconds is None:
            longest = max(longest, _MAX_WATCH_SECONDS)
        elif seconds + work.due_in_seconds <= _MAX_PENDING_SECONDS:
            longest = _MAX_PENDING_SECONDS
    return longest


def _seconds_without_steps(folder: Path) -> float:
    """Return the time spent in a loop of the job's own, unless that only leads up to more work."""
    loops = filter(None, map(find_progress, Job(reports.read(folder), DEFAULT).leads))
    return max((loop.phase.seconds for loop in loops if not _is_preparation(loop)), default=0)


def _is_preparation(progress: Progress) -> bool:
    """Return whether a loop seems to load data for work that comes after it."""
    if progress.phase.trains or progress.phase.unit in ("epoch", "episode", "step"):
        return False
    for work in pending.after_the_loop(progress):
        is_far = work.seconds is not None and work.seconds > _MAX_PENDING_SECONDS
        if work.kind not in ("call", "checkpoint") or not is_far:
            return True
    return False


def watch(command: Command, options: Options) -> tuple[Path, Outcome]:
    """Run the job until its forecast is settled. Return its folder and how it ended."""
    max_memory = round(_FIRST_RUN_MEMORY_SHARE * MemoryLimit().free())
    return record(
        command, replace(options, max_memory=max_memory, is_enough=_StopCondition().has_seen_enough)
    )


@dataclass(frozen=True)
class Plan:
    """What is needed to run the job again at other batch sizes."""

    folder: Path
    command: Command
    options: Options
    process: Process
    report: Report
    batch: sizes.Batch
    max_reruns: int = sizes.MOST_TRIED

    @property
    def steps(self) -> int:
        return self.options.max_steps or 0

    @property
    def where(self) -> str:
        """The call that sets the batch size, and its file and line."""
        name, frame = self.batch.places[0]
        return f"`{name}` at {self.process.places.line(frame)}"


def plan(folder: Path) -> Plan | str:
    """Plan the reruns at other batch sizes, or return a sentence on why there can be none."""
    job, report = Job(reports.read(folder), DEFAULT), reports.load(folder)
    launch, process, run = job.launch, sizing.main_process(job), report.run
    if run.rank is not None or report.ranks or (launch and launch.command[1:2] == ["-"]):
        return "No other batch sizes were tried, as tfleak cannot start this job again by itself."
    if run.exit_code and run.end != "limit" and not _ran_out_of_memory(report):
        return "No other batch sizes were tried, as the job failed."
    batch = sizes.find_batch(process) if process else None
    if not (launch and process and batch):
        return (
            "No other batch sizes were tried: the job has no `batch` stage, and gives Keras no"
            " arrays to batch."
        )
    options = Options(
        max_steps=_STEPS_IF_GROWING if _grows(report) else _STEPS_IF_LEVEL,
        max_seconds=2 * (run.seconds or 0) + _MAX_WATCH_SECONDS,
        limit=launch.given_limit_bytes,
        gpu_limit=launch.given_gpu_limit_bytes,
        log=_LOG,
    )
    return Plan(folder, Command(launch.command, ""), options, process, report, batch)


def run(plan: Plan) -> Iterator[str]:
    """Run the job at other batch sizes. Yield a line for each rerun, and then the conclusion."""
    writer = StreamWriter(str(plan.folder / folders.RECORDING), "forecast")
    reruns = [_memory_needed(plan.batch.size, plan.report, plan.report)]
    writer.write(*reruns)
    try:
        while batch_size := _next_size(plan, reruns):
            reruns.append(_memory_needed(batch_size, _rerun(plan, batch_size), plan.report))
            writer.write(reruns[-1])
            yield _describe_rerun(reruns[-1], plan)
    finally:
        writer.close()
        reports.write_files(plan.folder)
    forecast = reports.load(plan.folder).forecast
    if forecast and forecast.batch_summary:
        yield forecast.batch_summary
    else:
        yield "No other batch size could be tried here."


def _next_size(plan: Plan, reruns: list[Resized]) -> int | None:
    """Return the next batch size to try within this machine's memory, or None when done."""
    assert plan.report.forecast
    host, *gpus = sizing.needs(plan.process, plan.report.forecast, reruns)
    needs = [replace(host, here=_rerun_memory_limit() + _remaining_growth(plan.report))]
    pool_limits = (state.limit for state in plan.process.timeline.all(Pool) if state.limit)
    for gpu in gpus:
        needs.append(replace(gpu, here=_RERUN_MEMORY_SHARE * min(pool_limits, default=math.inf)))
    return sizes.next_size(plan.batch, needs, reruns[1:])


def _rerun_memory_limit() -> int:
    return round(_RERUN_MEMORY_SHARE * MemoryLimit().free())


def _remaining_growth(report: Report) -> int:
    """Return how many more bytes the whole job is forecast to need than this short run did."""
    if not report.forecast:
        return 0
    return max((report.forecast.peak_host_bytes or 0) - (report.run.peak_host_bytes or 0), 0)


def _rerun(plan: Plan, batch_size: int) -> Report:
    changes = [
        Change(name, batch_size, frame.file, frame.line) for name, frame in plan.batch.places
    ]
    output = plan.folder / f"batch-{batch_size}"
    options = replace(
        plan.options, output=output, changes=changes, max_memory=_rerun_memory_limit()
    )
    folder = record_one_of_several(plan.command, options)
    report, shared = reports.own_and_shareable([folder])
    reports.save(folder, shared)
    return report


def _memory_needed(batch_size: int, report: Report, first: Report) -> Resized:
    """Return the memory that the job would need by its planned end at this batch size.

    If memory does not grow, a rerun has only ten steps, and its measured peak is a better guide
    than its own forecast.
    """
    if _ran_out_of_memory(report):
        return Resized(batch_size, ran_out=True)
    run, forecast = report.run, report.forecast
    succeeded = run.end == "limit" or run.exit_code == 0
    was_resized = not run.changes or run.changes[0].applied
    if not (forecast and succeeded and run.steps and was_resized):
        return Resized(batch_size, ran_out=False)

    host = (run.peak_host_bytes or 0) + _remaining_growth(first)
    if _grows(first) and forecast.peak_host_bytes:
        host = forecast.peak_host_bytes
    gpu_peaks = (peak.live_bytes for peak in report.peaks if peak.device != "host")
    return Resized(batch_size, host, forecast.peak_gpu_bytes or max(gpu_peaks, default=None))


def _grows(report: Report) -> bool:
    will_grow = _remaining_growth(report) > DEFAULT.minor / 2 * (report.run.peak_host_bytes or 0)
    return will_grow or any(finding.growth for finding in report.findings)


def _ran_out_of_memory(report: Report) -> bool:
    if "--max-memory" in (report.run.ending or "") or report.run.end == "oom-killed":
        return True
    if not report.run.exit_code:
        return False
    kinds = (Kind.POOL_EXHAUSTED, Kind.LARGEST_AT_THE_END)
    return any(finding.kind in kinds for finding in report.findings)


def _describe_rerun(rerun: Resized, plan: Plan) -> str:
    if rerun.host_bytes:
        outcome = size(rerun.host_bytes)
        if rerun.gpu_bytes:
            outcome += f", and {size(rerun.gpu_bytes)} of a GPU"
    elif rerun.ran_out:
        outcome = "it ran out of memory"
    else:
        log = plan.folder / f"batch-{rerun.batch_size}" / _LOG
        outcome = f"it failed, or made no step. See {log}"
    return f"  {rerun.batch_size:,}: {outcome}"
