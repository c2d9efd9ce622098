"""Measures the time that a job loses because other programs have the CPUs.

An experiment that compares the speed of two runs needs this to know how far to trust them.
https://docs.kernel.org/scheduler/sched-stats.html#proc-pid-schedstat
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import psutil

from tfleak.recording.writer import now

_FILE = "contention"  # in the recording. Each line has an interval's start, end and lost seconds
_MIN_INTERVAL = 0.2  # seconds. The machine's CPU time is counted in hundredths of one


class ContentionLog:
    """Writes down the seconds that the job lost between two polls."""

    def __init__(self, recording: Path) -> None:
        self._path = recording / _FILE
        self._time = now()
        self._busy = _busy_seconds()
        self._threads: dict[str, tuple[float, float]] = {}

    def poll(self, pids: Iterable[int]) -> None:
        time = now()
        if time - self._time < _MIN_INTERVAL:
            return
        busy, threads = _busy_seconds(), _thread_times(pids)
        ran = waited = 0.0
        for thread, (has_run, has_waited) in threads.items():
            had_run, had_waited = self._threads.get(thread, (0, 0))
            ran += has_run - had_run
            waited += has_waited - had_waited
        # The job's threads also wait for each other, so no more is lost than others have used.
        used_by_others = busy - self._busy - ran
        lost = max(min(waited, used_by_others, time - self._time), 0)
        with contextlib.suppress(OSError), self._path.open("a") as file:
            file.write(f"{self._time} {time} {lost}\n")
        self._time, self._busy, self._threads = time, busy, threads


def lost_share(recording: Path, start: float, end: float) -> float:
    """Return the most of a period that the job can have lost, from 0 to 1. It is 0 if unknown."""
    path = recording / _FILE
    seconds = lost = 0.0
    for line in path.read_text().splitlines() if path.exists() else ():
        began, ended, lost_in_interval = map(float, line.split())
        if began < end and ended > start:
            seconds += ended - began
            lost += lost_in_interval
    return lost / seconds if seconds else 0


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


def _thread_times(pids: Iterable[int]) -> dict[str, tuple[float, float]]:
    """Map each thread's id to the seconds for which it has run, and has waited for a CPU."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):  # it has ended, or the kernel keeps no such figures
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(OSError, ValueError):
                    ran, waited, _ = (thread / "schedstat").read_text().split()
                    found[thread.name] = (int(ran) / 1e9, int(waited) / 1e9)
    return found
