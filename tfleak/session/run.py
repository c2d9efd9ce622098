"""Runs one job under the agent and the supervisor."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tfleak.agent.settings import Settings
from tfleak.analysis.thresholds import MIN_RETAINED
from tfleak.recording.events import Ended
from tfleak.render.progress import ProgressLine
from tfleak.session import folders
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse
from tfleak.supervisor.supervise import Job, Status, supervise


@dataclass(frozen=True)
class Options:
    output: Path | None = None
    ledger: bool = True
    max_steps: int | None = None
    max_seconds: float | None = None
    min_retained: int = MIN_RETAINED


def record(command: Command, options: Options) -> tuple[Path, Ended]:
    """Returns the run's folder and how the job ended."""
    folder = folders.claim(options.output or folders.default_folder(command.name))
    recording = (folder / folders.RECORDING).absolute()
    settings = Settings(str(recording), options.ledger, options.max_steps)
    job = Job(
        command.words, settings.applied_to(os.environ), options.min_retained, options.max_seconds
    )
    with ProgressLine(sys.stderr) as line:

        def show(status: Status) -> None:
            line.show(status.steps, status.bytes, status.largest_holder, status.largest_bytes)

        try:
            return folder, supervise(job, recording, show)
        except OSError as error:
            shutil.rmtree(recording, ignore_errors=True)
            raise Misuse(f"Cannot start {command.words[0]}: {error.strerror}.") from error
