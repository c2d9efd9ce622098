"""Watches a job until its forecast is settled, and runs it again at other batch sizes."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.agent.trials.changes import Change
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import Progress, find_progress
from tfleak.analysis.policy import DEFAULT
from tfleak.analysis.sections.forecast import batch as sizes
from tfleak.analysis.sections.forecast import pending, sizing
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

_SHORTEST_LOOK, _LONGEST_LOOK = 5, 60  # seconds of steps
_LONGEST_WAIT = 120  # seconds of steps, if pending work will have run by then
_PAUSE, _TIME_PER_COST = 1.5, 5
_AGREEMENT = 0.02
_STEPS_IF_LEVEL, _STEPS_IF_GROWING = 10, 60
_ROOM_FOR_A_LOOK, _ROOM_FOR_A_RERUN = 0.9, 0.8  # of what is free here
_LOG = "output.log"


class _Judge:
    """It reads the recording on a thread of its own, so that the supervisor goes on watching."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._due = time.monotonic() + _PAUSE
        self._last_peak: int | None = None
        self._longest_look: float = _LONGEST_LOOK
        self._is_enough = False

    def has_seen_enough(self, folder: Path, status: Status) -> bool:
        if time.monotonic() >= self._due and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(
                target=self._consider, args=(folder, status), daemon=True
            )
            self._thread.start()
        return self._is_enough or status.seconds_of_steps >= self._longest_look

    def _consider(self, folder: Path, status: Status) -> None:
        began = time.monotonic()
        with contextlib.suppress(Exception):  # it fails again, with a message, for the report
            seconds = status.seconds_of_steps or _seconds_without_steps(folder)
            forecast = reports.load(folder).forecast if seconds >= _SHORTEST_LOOK - _PAUSE else None
            peak = forecast.peak_host_bytes if forecast and forecast.is_settled else None
            before, self._last_peak = self._last_peak, peak
            agree = bool(before and peak and abs(peak - before) <= _AGREEMENT * peak)
            wait = look_for_pending_work(forecast, seconds) if forecast else 0
            self._longest_look = max(wait, _LONGEST_LOOK)
            self._is_enough = (agree and not wait) or seconds >= self._longest_look
        self._due = time.monotonic() + max(_PAUSE, (time.monotonic() - began) * _TIME_PER_COST)


def look_for_pending_work(forecast: Forecast, seconds: float) -> float:
    """Return how long a look of `seconds` so far may last to see pending work run, or 0."""
    if forecast.fits is False:
        return 0
    longest = 0
    for work in forecast.pending:
        if work.due_in_seconds is None:
            longest = max(longest, _LONGEST_LOOK)
        elif seconds + work.due_in_seconds <= _LONGEST_WAIT:
            longest = _LONGEST_WAIT
    return longest


def _seconds_without_steps(folder: Path) -> float:
    """Return the time spent in a loop of the job's own, unless that only leads up to more work."""
    found = filter(None, map(find_progress, Job(reports.read(folder), DEFAULT).leads))
    return max((each.phase.seconds for each in found if not _is_preparation(each)), default=0)


def _is_preparation(progress: Progress) -> bool:
    """Return whether a loop seems to load data for work that comes after it."""
    if progress.phase.trains or progress.phase.unit in ("epoch", "episode", "step"):
        return False
    for work in pending.after_the_loop(progress):
        is_far = work.seconds is not None and work.seconds > _LONGEST_WAIT
        if work.kind not in ("call", "checkpoint") or not is_far:
            return True
    return False


def look(command: Command, options: Options) -> tuple[Path, Outcome]:
    room = round(_ROOM_FOR_A_LOOK * MemoryLimit().free())
    return record(command, replace(options, max_memory=room, is_enough=_Judge().has_seen_enough))


@dataclass(frozen=True)
class Plan:
    folder: Path
    command: Command
    options: Options
    process: Process
    report: Report
    batch: sizes.Batch
    most: int = sizes.MOST_TRIED

    @property
    def steps(self) -> int:
        return self.options.max_steps or 0

    @property
    def where(self) -> str:
        name, frame = self.batch.places[0]
        return f"`{name}` at {self.process.places.line(frame)}"


def plan(folder: Path) -> Plan | str:
    """Or why there is none."""
    job, report = Job(reports.read(folder), DEFAULT), reports.load(folder)
    launch, process, run = job.launch, sizing.main_process(job), report.run
    if run.rank is not None or report.ranks or (launch and launch.command[1:2] == ["-"]):
        return "No other batch sizes were tried, as tfleak cannot start this job again by itself."
    if run.exit_code and run.end != "limit" and not _ran_out(report):
        return "No other batch sizes were tried, as the job failed."
    batch = sizes.find_batch(process) if process else None
    if not (launch and process and batch):
        return (
            "No other batch sizes were tried: the job has no `batch` stage, and gives Keras no"
            " arrays to batch."
        )
    options = Options(
        max_steps=_STEPS_IF_GROWING if _grows(report) else _STEPS_IF_LEVEL,
        max_seconds=2 * (run.seconds or 0) + _LONGEST_LOOK,
        limit=launch.given_limit_bytes,
        gpu_limit=launch.given_gpu_limit_bytes,
        log=_LOG,
    )
    return Plan(folder, Command(launch.command, ""), options, process, report, batch)


def run(plan: Plan) -> Iterator[str]:
    """Says what each rerun needed, and then the answer."""
    writer = StreamWriter(str(plan.folder / folders.RECORDING), "forecast")
    reruns = [_needed(plan.batch.size, plan.report, plan.report)]
    writer.write(*reruns)
    try:
        while batch_size := _next_size(plan, reruns):
            reruns.append(_needed(batch_size, _rerun(plan, batch_size), plan.report))
            writer.write(reruns[-1])
            yield _in_words(reruns[-1], plan)
    finally:
        writer.close()
        reports.write_files(plan.folder)
    forecast = reports.load(plan.folder).forecast
    yield (forecast and forecast.batch_summary) or "No other batch size could be tried here."


def _next_size(plan: Plan, reruns: list[Resized]) -> int | None:
    assert plan.report.forecast
    host, *gpu = sizing.needs(plan.process, plan.report.forecast, reruns)
    pools = (state.limit for state in plan.process.timeline.all(Pool) if state.limit)
    here = [replace(host, here=_room() + _not_yet_taken(plan.report))]
    here += (replace(need, here=_ROOM_FOR_A_RERUN * min(pools, default=math.inf)) for need in gpu)
    return sizes.next_size(plan.batch, here, reruns[1:])


def _room() -> int:
    return round(_ROOM_FOR_A_RERUN * MemoryLimit().free())


def _not_yet_taken(report: Report) -> int:
    """What the whole job needs beyond a short run."""
    return max(
        ((report.forecast and report.forecast.peak_host_bytes) or 0)
        - (report.run.peak_host_bytes or 0),
        0,
    )


def _rerun(plan: Plan, batch_size: int) -> Report:
    changes = [
        Change(name, batch_size, frame.file, frame.line) for name, frame in plan.batch.places
    ]
    output = plan.folder / f"batch-{batch_size}"
    options = replace(plan.options, output=output, changes=changes, max_memory=_room())
    folder = record_one_of_several(plan.command, options)
    report, shared = reports.own_and_shareable([folder])
    reports.save(folder, shared)
    return report


def _needed(batch_size: int, report: Report, first: Report) -> Resized:
    """By the job's planned end. Where nothing grows, ten steps say less of that than the peak."""
    run, forecast = report.run, report.forecast
    ran_well = (run.end == "limit" or run.exit_code == 0) and run.steps
    if _ran_out(report) or not (forecast and ran_well and all(c.applied for c in run.changes[:1])):
        return Resized(batch_size, ran_out=_ran_out(report))
    host = (run.peak_host_bytes or 0) + _not_yet_taken(first)
    if _grows(first) and forecast.peak_host_bytes:
        host = forecast.peak_host_bytes
    measured = (peak.live_bytes for peak in report.peaks if peak.device != "host")
    return Resized(batch_size, host, forecast.peak_gpu_bytes or max(measured, default=None))


def _grows(report: Report) -> bool:
    is_much = _not_yet_taken(report) > DEFAULT.minor / 2 * (report.run.peak_host_bytes or 0)
    return is_much or any(finding.growth for finding in report.findings)


def _ran_out(report: Report) -> bool:
    kinds = (Kind.POOL_EXHAUSTED, Kind.LARGEST_AT_THE_END)
    was_stopped = "--max-memory" in (report.run.ending or "") or report.run.end == "oom-killed"
    return was_stopped or (
        bool(report.run.exit_code) and any(f.kind in kinds for f in report.findings)
    )


def _in_words(rerun: Resized, plan: Plan) -> str:
    log = plan.folder / f"batch-{rerun.batch_size}" / _LOG
    outcome = "it ran out of memory" if rerun.ran_out else f"it failed, or made no step. See {log}"
    if rerun.host_bytes:
        outcome = size(rerun.host_bytes) + (
            f", and {size(rerun.gpu_bytes)} of a GPU" if rerun.gpu_bytes else ""
        )
    return f"  {rerun.batch_size:,}: {outcome}"
