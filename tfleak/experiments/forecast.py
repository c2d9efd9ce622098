"""Watches a job until its forecast is settled."""

import contextlib
import threading
import time
from dataclasses import replace
from pathlib import Path

from tfleak.analysis import Analysis, report_for_run
from tfleak.report import Forecast
from tfleak.session import reports
from tfleak.session.commands import Command
from tfleak.session.run import Options, record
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
_FIRST_FORECAST_SECONDS = _MIN_WATCH_SECONDS - _MIN_PAUSE_SECONDS  # two must agree by the minimum
_AGREEMENT = 0.02  # two forecasts in a row agree if their peaks differ by at most this fraction
_MEMORY_SHARE = 0.9  # the fraction of this machine's free memory that the job may use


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

    def poll(self, folder: Path, status: Status) -> bool:
        """Start an analysis if one is due, and return whether the job can be stopped."""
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
        """Analyse the recording so far. Two agreeing forecasts with no pending work are enough."""
        if 0 < status.seconds_of_steps < _FIRST_FORECAST_SECONDS:
            return  # Do not slow the job down by reading its recording yet.
        analysis = Analysis(reports.read(folder))
        seconds = status.seconds_of_steps or analysis.seconds_in_main_loop(_MAX_PENDING_SECONDS)
        forecast = None
        if seconds >= _FIRST_FORECAST_SECONDS:
            forecast = report_for_run(analysis.diagnosis).forecast
        peak = forecast.peak_host_bytes if forecast and forecast.is_settled else None
        previous_peak, self._last_peak = self._last_peak, peak
        agree = bool(previous_peak and peak and abs(peak - previous_peak) <= _AGREEMENT * peak)
        wait = seconds_to_watch_for_pending_work(forecast, seconds) if forecast else 0
        self._max_seconds = max(wait, _MAX_WATCH_SECONDS)
        self._is_enough = (agree and not wait) or seconds >= self._max_seconds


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
    max_memory = round(_MEMORY_SHARE * MemoryLimit().free())
    return record(command, replace(options, max_memory=max_memory, is_enough=_StopCondition().poll))
