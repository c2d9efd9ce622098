"""Watches a job until its forecast is settled."""

import contextlib
import functools
import time
from dataclasses import replace
from pathlib import Path

from tfleak.analysis import Analysis, report_for_run
from tfleak.experiments.rerun import memory_allowance
from tfleak.report import Forecast
from tfleak.session import reports
from tfleak.session.background import BackgroundAnalysis
from tfleak.session.commands import Command
from tfleak.session.run import Options, record
from tfleak.supervisor.supervise import Outcome
from tfleak.supervisor.watcher import Status

# How long the first run is watched, in seconds of steps.
_MIN_WATCH_SECONDS = 5
_MAX_WATCH_SECONDS = 60
_MAX_PENDING_SECONDS = 120  # applies if pending work, such as validation, will have run by then
# The pause between analyses is at least this many seconds, and this multiple of their CPU time.
_MIN_PAUSE_SECONDS = 1.5
_PAUSE_FACTOR = 5
_FIRST_FORECAST_SECONDS = _MIN_WATCH_SECONDS - _MIN_PAUSE_SECONDS  # two must agree by the minimum
_AGREEMENT = 0.02  # two forecasts in a row agree if their peaks differ by at most this fraction


class _StopCondition:
    """Decides when the running job has been watched for long enough to forecast its peak."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._background = BackgroundAnalysis(self._update_decision)
        self._last_peak: int | None = None
        self._max_seconds: float = _MAX_WATCH_SECONDS
        self._is_enough = False

    def poll(self, folder: Path, status: Status) -> bool:
        """Start an analysis if one is due, and return whether the job can be stopped."""
        is_too_early = 0 < status.seconds_of_steps < _FIRST_FORECAST_SECONDS
        if not is_too_early and not self._background.is_busy and self._has_paused():
            self._background.start(functools.partial(_look, folder, status.seconds_of_steps))
        return self._is_enough or status.seconds_of_steps >= self._max_seconds

    def close(self) -> None:
        self._background.close()

    def _has_paused(self) -> bool:
        last = self._background.last_cost
        if last is None:
            return time.monotonic() - self._began >= _MIN_PAUSE_SECONDS
        pause = max(_MIN_PAUSE_SECONDS, last.cpu_seconds * _PAUSE_FACTOR)
        return time.monotonic() - last.ended_at >= pause

    def _update_decision(self, look: tuple[float, Forecast | None]) -> None:
        """Take in an analysis. Two agreeing forecasts with no pending work are enough."""
        seconds, forecast = look
        peak = forecast.peak_host_bytes if forecast and forecast.is_settled else None
        previous_peak, self._last_peak = self._last_peak, peak
        agree = bool(previous_peak and peak and abs(peak - previous_peak) <= _AGREEMENT * peak)
        wait = seconds_to_watch_for_pending_work(forecast, seconds) if forecast else 0
        self._max_seconds = max(wait, _MAX_WATCH_SECONDS)
        self._is_enough = (agree and not wait) or seconds >= self._max_seconds


def _look(folder: Path, seconds_of_steps: float) -> tuple[float, Forecast | None]:
    """Return how long the job's loop has run, and its forecast if that is long enough for one."""
    analysis = Analysis(reports.read(folder))
    seconds = seconds_of_steps or analysis.seconds_in_main_loop(_MAX_PENDING_SECONDS)
    if seconds < _FIRST_FORECAST_SECONDS:
        return seconds, None
    return seconds, report_for_run(analysis.diagnosis).forecast


def seconds_to_watch_for_pending_work(forecast: Forecast, seconds: float) -> float:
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


def watch(command: Command, options: Options) -> tuple[Path, Outcome]:
    """Run the job until its forecast is settled. Return its folder and how it ended."""
    max_memory = memory_allowance()
    with contextlib.closing(_StopCondition()) as condition:
        return record(command, replace(options, max_memory=max_memory, is_enough=condition.poll))
