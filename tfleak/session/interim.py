"""Makes the report files of a job that is still running, and replaces those that a kill left.

They have the names of the final files. A marker in the recording says that they are interim: it is
made before the first one is written, and removed once final ones have replaced them all.
"""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tfleak.render.formats import FILES
from tfleak.report import Report
from tfleak.session import folders, reports
from tfleak.session.errors import Misuse

_POLL_SECONDS = 0.05


def label(report: Report, taken_at: float) -> Report:
    """Return the report with a notice that stays true if the job is killed afterwards."""
    moment = time.gmtime(taken_at)
    notice = (
        f"This is an interim report, as of {time.strftime('%Y-%m-%d %H:%M:%S', moment)} UTC, when"
        " the job was still running. `tfleak report` on its folder gives the latest."
    )
    return replace(
        report,
        interim_as_of=time.strftime("%Y-%m-%dT%H:%M:%SZ", moment),
        run=replace(report.run, ending=notice),
    )


def render(report: Report) -> dict[str, bytes]:
    """Return the contents of each report file that can be made, by name."""
    files = {}
    for name, renderer in FILES.items():
        with contextlib.suppress(Exception):  # the error is shown when the final file is made
            files[name] = reports.as_bytes(renderer(report))
    return files


def save(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write interim report files. Only the process that will write the final ones may do so."""
    folders.interim_marker(folder).touch()
    for name, data in files.items():
        reports.write_atomically(folder / name, data)


def wait_for_a_sign_of_life(attempt: Path) -> None:
    """Wait until it is clear whether the jobs that left interim files are still running.

    For a few seconds after a kill, a recording still seems to grow.
    """
    runs = [run for run in folders.runs_in(attempt) if folders.interim_marker(run).exists()]
    written_at = {run: _last_write(run) for run in runs}
    deadline = time.monotonic() + reports.MAX_SILENCE_SECONDS
    for run, written in written_at.items():
        while time.time() - written <= reports.MAX_SILENCE_SECONDS and time.monotonic() < deadline:
            if _last_write(run) != written:
                break
            time.sleep(_POLL_SECONDS)


def _last_write(run: Path) -> float:
    """Return when the supervisor or an agent last wrote to a run's recording."""
    latest = 0.0
    for pattern in ("supervisor-*", "agent-*"):
        for path in (run / folders.RECORDING).glob(pattern):
            with contextlib.suppress(OSError):  # it has just been thinned away
                latest = max(latest, path.stat().st_mtime)
    return latest


def replace_leftovers(folder: Path) -> None:
    """Replace the interim files of each rank and attempt in a run's folder that has ended."""
    for attempt in (*folders.earlier_attempts(folder), folders.latest_attempt(folder)):
        for run in folders.runs_in(attempt):
            if not folders.interim_marker(run).exists():
                continue
            with contextlib.suppress(Misuse):  # without a recording, they are the best there is
                report = reports.shareable(run)
                if not report.run.is_running:
                    reports.write_files(run, shared=report)
