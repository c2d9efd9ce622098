"""Tells whether a run's recording covers the whole run, so that a gate may rely on it."""

from pathlib import Path

from tfleak.recording import status_file
from tfleak.recording.events import Ended
from tfleak.recording.streams import Recording
from tfleak.report.notes import describe_write_error
from tfleak.session import folders, reports
from tfleak.session.errors import Misuse
from tfleak.supervisor.supervise import Outcome


def why_incomplete(attempt: Path, outcome: Outcome | None = None) -> str | None:
    """Return a clause that says what an attempt's recording lacks, or None if it lacks nothing.

    Every rank is checked. `outcome` is that of a run which has just ended.
    """
    if outcome and outcome.left_work_running:
        return "the command has ended, but the job is still running in the background"
    for run in folders.runs_in(attempt):
        try:
            recording = reports.read(run, outcome)
        except Misuse as problem:
            return str(problem)
        if gap := _gap_in(recording):
            return gap
        if (run / folders.RECORDING / status_file.START_FAILED).exists():
            return "tfleak's agent failed to start in a Python process, which ran unwatched"
    return None


def _gap_in(recording: Recording) -> str | None:
    for stream in recording.streams:
        if stream.progress.write_error:
            return (
                f"the recording stops early, as {describe_write_error(stream.progress.write_error)}"
            )
    if recording.launch is None:
        return "the start of the recording is missing"
    if recording.is_growing:
        return "the job is still running"
    if recording.last(Ended) is None:
        return "the recording has no end"
    if not recording.agents and not recording.launch.attached:
        return "no Python process could be watched"
    return None
