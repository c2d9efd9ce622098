"""Runs one job under the agent and the supervisor."""

import contextlib
import functools
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tfleak.agent import ranks
from tfleak.agent.settings import Settings
from tfleak.agent.trials.changes import Change
from tfleak.recording import secrets
from tfleak.recording.events import VARIABLES
from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES
from tfleak.resolve.local_files import DataFileWatcher
from tfleak.session import changes, folders, node, preload
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse
from tfleak.session.status import StatusLine
from tfleak.supervisor.file_server import FileServer
from tfleak.supervisor.supervise import Job, Outcome, supervise
from tfleak.supervisor.watcher import Status


@dataclass(frozen=True)
class Options:
    output: Path | None = None
    ledger: bool = True
    max_steps: int | None = None
    max_seconds: float | None = None
    min_retained: int = MIN_RETAINED_BYTES
    changes: Sequence[Change] = ()
    max_memory: int | None = None
    # The host and GPU memory of another machine, to judge whether the job would fit there.
    limit: int | None = None
    gpu_limit: int | None = None
    # Called with the run's folder and status. The job is stopped once it returns True.
    is_enough: Callable[[Path, Status], bool] | None = None
    # For running a job again.
    max_rounds: int | None = None
    directory: str | None = None
    environment: Mapping[str, str] | None = None
    log: str | None = None  # a file in the run's folder, for the job's output

    @property
    def has_limit(self) -> bool:
        """Return whether tfleak may stop the job before it ends."""
        limits = (
            self.max_steps,
            self.max_rounds,
            self.max_seconds,
            self.max_memory,
            self.is_enough,
        )
        return any(limit is not None for limit in limits)


def record(command: Command, options: Options) -> tuple[Path, Outcome]:
    """Run and record a job. Return the run's folder and how the job ended."""
    base_environment = changes.applied_to(options.environment or os.environ, options.changes)
    rank = None if options.log else ranks.find(base_environment)
    folder = folders.claim(options.output or folders.default_folder(command.name, rank), rank)
    recording = (folder / folders.RECORDING).absolute()
    change_names = [str(change) for change in options.changes]
    settings = Settings(
        str(recording),
        options.ledger,
        options.max_steps,
        options.min_retained,
        change_names,
        options.max_rounds,
        call_positions=changes.call_positions(options.changes, command.words, options.directory),
        may_be_stopped=options.has_limit,
    )
    facts = {
        "ledger": options.ledger,
        "changes": change_names,
        "rank": rank.number if rank else None,
        "ranks": rank.size if rank else None,
        "given_limit_bytes": options.limit,
        "given_gpu_limit_bytes": options.gpu_limit,
        "environment": {
            name: base_environment[name] for name in VARIABLES if name in base_environment
        },
        "secret_checksums": secrets.in_environment(base_environment),
        **(node.facts(base_environment) if rank else {}),
    }
    log = open(folder / options.log, "wb") if options.log else contextlib.nullcontext()  # noqa: SIM115
    ledger_check = preload.ledger_for(command.words[0], base_environment, options.ledger)
    server = FileServer(recording)
    with log as output, StatusLine(sys.stderr) as status_line, ledger_check as ledger, server:
        environment = settings._replace(ledger_error=ledger.error).applied_to(
            base_environment, ledger.path
        )
        environment.update(server.variables)
        job = Job(
            command.words,
            environment,
            options.min_retained,
            options.max_seconds,
            options.max_memory,
            options.directory,
            output,
            facts,
            functools.partial(options.is_enough, folder) if options.is_enough else None,
            has_step_limit=bool(options.max_steps or options.max_rounds),
            announce_save=status_line.announce_save,
        )
        status_line.rank = rank.number if rank else None
        status_line.folder = folder
        try:
            with DataFileWatcher(recording):
                return folder, supervise(job, recording, status_line.show)
        except OSError as error:
            shutil.rmtree(recording, ignore_errors=True)
            raise Misuse(f"Cannot start {command.words[0]}: {error.strerror}.") from error
