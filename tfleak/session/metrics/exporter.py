"""Hands the job's figures to each destination, without ever making the supervisor wait."""

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from tfleak.agent import ranks
from tfleak.recording.writer import now
from tfleak.render.wording import log_prefix, printable
from tfleak.report import Report
from tfleak.session.metrics.figures import Figures, Tracker
from tfleak.session.metrics.targets import Targets
from tfleak.supervisor.watcher import Status

# Figures are taken at this share of the run's length so far, so a short job has a curve too.
_INTERVAL_SHARE = 0.01
_MIN_INTERVAL_SECONDS = 0.2
_MAX_INTERVAL_SECONDS = 5  # half of the 10 s within which each destination is to be refreshed
_MIN_SECONDS_BETWEEN_WRITES = 1
_MAX_UNWRITTEN = 120  # the figures that wait for a destination that hangs
_MAX_SECONDS_TO_FINISH = 5


class Destination(Protocol):
    name: str

    def write(self, figures: Sequence[Figures]) -> None:
        """Publish the figures since the last write, of which the latest is last. It may block."""

    def close(self) -> None: ...


class Writer:
    """Writes to one destination on a thread of its own, so that it can hang without harm."""

    def __init__(self, destination: Destination, say: Callable[[str], None]) -> None:
        self._destination = destination
        self._say = say
        self._unwritten: collections.deque[Figures] = collections.deque(maxlen=_MAX_UNWRITTEN)
        self._has_news = threading.Event()
        self._is_ending = threading.Event()
        self._has_warned = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, figures: Figures) -> None:
        """Queue figures. Those of a job that has ended are the last."""
        self._unwritten.append(figures)
        self._has_news.set()
        if not figures.is_running:
            self._is_ending.set()

    def wait(self, seconds: float) -> None:
        """Wait for the last write, but no longer than `seconds`."""
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._warn("it does not answer")

    def _run(self) -> None:
        is_running = True
        while is_running:
            self._has_news.wait()
            self._has_news.clear()
            figures = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            if figures:
                is_running = figures[-1].is_running
                self._write(figures)
                self._is_ending.wait(_MIN_SECONDS_BETWEEN_WRITES)
        self._destination.close()

    def _write(self, figures: Sequence[Figures]) -> None:
        try:
            self._destination.write(figures)
        except OSError as error:
            self._warn(error.strerror or str(error))
        except Exception as error:
            self._warn(repr(error))

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = self._destination.name
            self._say(f"cannot publish metrics at {name}: {reason}. The job goes on.")


class Exporter:
    """Publishes one job's figures from `start` to `finish`."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._rank: ranks.Rank | None = None
        self._tracker: Tracker | None = None
        self._writers: list[Writer] = []
        self._due_at = 0.0
        self._has_failed = False

    def start(self, environment: Mapping[str, str], given_limit: int | None = None) -> None:
        """Prepare to publish for the job that has this environment, and this --limit."""
        self._rank = ranks.find(environment)
        self._tracker = Tracker(given_limit)
        destinations = self._destinations(environment, self._tracker.began)
        self._writers = [Writer(destination, self._say) for destination in destinations]

    def update(
        self, status: Status, report: Report | None = None, seconds_to_limit: float | None = None
    ) -> None:
        """Take in a poll, and the latest redacted report. This does no I/O."""
        if not (self._tracker and status.memory.bytes):
            return
        if now() < self._due_at and report is self._tracker.report:
            return
        interval = _INTERVAL_SHARE * (now() - self._tracker.began)
        self._due_at = now() + min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        try:
            figures = self._tracker.at_poll(status, report, seconds_to_limit)
        except Exception as error:  # the supervisor must go on
            self._warn(error)
            return
        for writer in self._writers:
            writer.add(figures)

    def finish(self, report: Report | None) -> None:
        """Publish the last figures, from the final redacted report if there is one."""
        if not self._tracker:
            return
        try:
            figures = self._tracker.at_end(report)
        except Exception as error:  # the job's exit code must still be passed on
            self._warn(error)
            figures = self._tracker.at_end(None)
        for writer in self._writers:
            writer.add(figures)
        deadline = time.monotonic() + _MAX_SECONDS_TO_FINISH
        for writer in self._writers:
            writer.wait(max(deadline - time.monotonic(), 0))

    def _destinations(self, environment: Mapping[str, str], began: float) -> list[Destination]:
        from tfleak.session.metrics import prometheus

        targets, rank = self._targets, self._rank
        labels = prometheus.job_labels(environment, rank)
        destinations: list[Destination] = []
        if targets.file:
            destinations.append(prometheus.TextFile(targets.file, rank, labels, began))
        if targets.address:
            from tfleak.session.metrics.server import Endpoint

            destinations.append(Endpoint(targets.address, rank, labels, self._say))
        if targets.logdir:
            from tfleak.session.metrics.event_files import EventFile

            destinations.append(EventFile(targets.logdir, rank, began))
        return destinations

    def _say(self, text: str) -> None:
        """Print a line without Python's buffer, whose lock no daemon thread may hold at exit."""
        prefix = log_prefix(self._rank.number if self._rank else None)
        if sys.stderr:
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), f"{prefix}: {printable(text)}\n".encode())

    def _warn(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._say(f"working out the metrics failed with {error!r}. The job goes on.")
