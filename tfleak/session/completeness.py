"""Tells whether a run's recording covers the whole run, so that a gate may rely on it."""

from pathlib import Path

from tfleak.recording import status_file
from tfleak.recording.events import Ended
from tfleak.recording.streams import Recording
from tfleak.report.notes import describe_write_error
from tfleak.session import folders
from tfleak.supervisor.supervise import Outcome


def find_gap(folder: Path, recording: Recording, outcome: Outcome | None = None) -> str | None:
    """Return a clause that says what a run's recording lacks, or None if it lacks nothing.

    `folder` is the run's folder. `outcome` is how the run ended, if it has just ended.
    """
    if outcome and outcome.left_work_running:
        return "the command has ended, but the job is still running in the background"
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
    if (folder / folders.RECORDING / status_file.START_FAILED).exists():
        return "tfleak's agent failed to start in a Python process, which ran unwatched"
    return None
