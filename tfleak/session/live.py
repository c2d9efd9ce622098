"""Everything that `run` and `attach` do for the user while the job runs."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tfleak.recording.reader import read_launch
from tfleak.render.wording import log_prefix
from tfleak.session import folders
from tfleak.session.background import BackgroundAnalysis
from tfleak.session.schedule import EAGER, THRIFTY, Headroom, Pace, Schedule
from tfleak.session.verdict_file import VerdictFile
from tfleak.supervisor.limits import MemoryLimit
from tfleak.supervisor.watcher import Status

if TYPE_CHECKING:
    from tfleak.report import Report
    from tfleak.session.metrics.exporter import Exporter

_SECONDS_BETWEEN_LOOKS_FOR_ROOM = 1.0


@dataclass(frozen=True)
class LiveOptions:
    """The options of `run` and `attach` that concern a job while it runs."""

    exporter: "Exporter | None" = None
    verdict_file: VerdictFile | None = None

    def finish(self, report: "Report | None", folder: Path) -> None:
        """Publish the final, redacted report, if there is one."""
        if self.verdict_file and report:
            self.verdict_file.update(report, folder)
        if self.exporter:
            self.exporter.finish(report)


@dataclass(frozen=True, kw_only=True)
class LiveJob:
    """What has to be known of a job in order to monitor it."""

    folder: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    rank: int | None = None
    ranks_sharing_limit: int = 1
    given_limit: int | None = None  # --limit
    max_memory: int | None = None


@dataclass(frozen=True)
class Interim:
    """The result of one analysis of a job that is still running."""

    report: "Report"  # redacted
    taken_at: float  # when the recording was read, by time.time()
    files: Mapping[str, bytes] = field(default_factory=dict)  # the report in each format

    def seconds_to_limit(self) -> float | None:
        """Return the time from now until RAM reaches its limit, or None if that is not forecast."""
        forecast = self.report.forecast
        if forecast is None or forecast.limit_reached_in_seconds is None:
            return None
        return max(forecast.limit_reached_in_seconds - (time.time() - self.taken_at), 0)


@contextlib.contextmanager
def monitoring(job: LiveJob, options: LiveOptions) -> Iterator[Callable[[Status], None]]:
    """Yield the function to call at each of the supervisor's polls. It never blocks or raises."""
    exporter = options.exporter
    listeners: list[Callable[[Interim], None]] = []
    if verdict_file := options.verdict_file:
        listeners.append(lambda interim: verdict_file.update(interim.report, job.folder))
    listeners.append(functools.partial(_save_files, job.folder))
    listeners.append(_EarlyWarning(job).check)  # last, since a write to stderr can block
    analysis = LiveAnalysis(job, EAGER if exporter else THRIFTY, listeners)
    if exporter:
        exporter.start(job.environment, job.given_limit)

    def poll(status: Status) -> None:
        analysis.poll(status)
        latest = analysis.latest
        if exporter and latest:
            exporter.update(status, latest.report, latest.seconds_to_limit())
        elif exporter:
            exporter.update(status)

    with contextlib.closing(analysis):
        yield poll


class LiveAnalysis:
    """Analyses a running job from time to time, and tells its listeners on another thread."""

    def __init__(
        self, job: LiveJob, pace: Pace, listeners: Sequence[Callable[[Interim], None]]
    ) -> None:
        self.latest: Interim | None = None
        self._job = job
        self._pace = pace
        self._listeners = listeners
        self._schedule: Schedule | None = None
        self._headroom = Headroom(MemoryLimit(), job.ranks_sharing_limit)
        self._next_look_for_room = 0.0
        self._background = BackgroundAnalysis(self._receive, self._headroom.is_running_out)

    def poll(self, status: Status) -> None:
        """Start an analysis if one is due and there is room for it."""
        now, cost = time.monotonic(), self._background.last_cost
        self._headroom.update(status, cost)
        if self._schedule is None:
            self._schedule = Schedule(self._pace, now, self._limits(status))
        if self._background.is_busy or now < self._next_look_for_room:
            return
        is_leaking = self.latest is not None and self.latest.report.verdict == "leak"
        if not self._schedule.is_due(status, now, self._background.last_cost, is_leaking):
            return
        if self._headroom.allows_an_analysis():
            self._schedule.note_analysis()
            self._background.start(functools.partial(_analyse, self._job))
        else:
            self._next_look_for_room = now + _SECONDS_BETWEEN_LOOKS_FOR_ROOM

    def close(self) -> None:
        self._background.close()

    def _limits(self, status: Status) -> list[int]:
        job = self._job
        limits = (status.limit // job.ranks_sharing_limit, job.given_limit, job.max_memory)
        return [limit for limit in limits if limit]

    def _receive(self, interim: Interim) -> None:
        if not interim.report.run.is_running:  # it has just ended, or has been suspended
            return
        self.latest = interim
        for listener in self._listeners:
            with contextlib.suppress(Exception):  # a full disk must not silence a warning
                listener(interim)


class _EarlyWarning:
    """Prints the warning about a leak on stderr, once."""

    def __init__(self, job: LiveJob) -> None:
        self._job = job
        self._has_warned = False

    def check(self, interim: Interim) -> None:
        from tfleak.analysis import find_alarm
        from tfleak.render.brief import alarm_lines

        if self._has_warned:
            return
        launch = read_launch(str(self._job.folder / folders.RECORDING))
        machine_limit = launch.limit_bytes if launch else None
        alarm = find_alarm(interim.report, machine_limit, self._job.max_memory)
        if alarm is None:
            return
        self._has_warned = True
        prefix = log_prefix(self._job.rank)
        # It is one write, since the job and other ranks share the log.
        sys.stderr.write("".join(f"{prefix}: {line}\n" for line in alarm_lines(alarm)))
        sys.stderr.flush()


# The modules that make reports are imported late, so that the job starts sooner.


def _analyse(job: LiveJob) -> Interim:
    from tfleak.session import interim, reports

    taken_at = time.time()
    report = interim.label(reports.shareable(job.folder), taken_at)
    return Interim(report, taken_at, interim.render(report))


def _save_files(folder: Path, result: Interim) -> None:
    from tfleak.session import interim

    interim.save(folder, result.files)
