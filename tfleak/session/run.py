"""Runs one job under the agent and the supervisor, and shows its status while it runs."""

import contextlib
import functools
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from tfleak.agent import ranks
from tfleak.agent.settings import Settings
from tfleak.agent.trials.changes import Change
from tfleak.recording import digests, private_files, secrets
from tfleak.recording.events import VARIABLES
from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES
from tfleak.render.progress import ProgressLine
from tfleak.render.wording import log_prefix, printable
from tfleak.report.words import size
from tfleak.resolve.local_files import DataFileWatcher
from tfleak.session import changes, folders, live, patched, preload
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse
from tfleak.supervisor.contention import ContentionLog
from tfleak.supervisor.file_server import FileServer
from tfleak.supervisor.limits import MemoryLimit
from tfleak.supervisor.supervise import JobSpec, Outcome, supervise
from tfleak.supervisor.watcher import Status

# Hosts can have the same name, as containers do, so the launcher's number for the node counts too.
_NODE_NUMBERS = ("SLURM_NODEID", "GROUP_RANK")
_USUAL_RANKS_ON_NODE = 8  # one for each GPU of a large node


@dataclass(frozen=True)
class Options:
    """How to run one job. Most fields are options of `tfleak run`."""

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
    monitor: live.LiveOptions | None = None  # None if nothing is analysed while the job runs
    # For running a job again.
    max_rounds: int | None = None
    # The text to execute in place of each of these files, by absolute path, or notebook cells.
    patched: Mapping[str, str] = field(default_factory=dict)
    directory: str | None = None
    environment: Mapping[str, str] | None = None
    log: str | None = None  # a file in the run's folder, for the job's output
    # Seed the job and record its results. Its stdout is one of those, so the log gets only stderr.
    records_results: bool = False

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
    environment = changes.applied_to(options.environment or os.environ, options.changes)
    # Only reruns have a log. A rerun is no rank, even if tfleak itself was started by a launcher.
    rank = None if options.log else ranks.find(environment)
    folder = folders.claim(options.output or folders.default_folder(command.name, rank), rank)
    recording = (folder / folders.RECORDING).absolute()
    if options.patched:
        patched.store(recording, options.patched)

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / options.log, "wb")) if options.log else None
        stdout = None
        if options.records_results:
            stdout = stack.enter_context(_open_stdout(recording))
            environment = _repeatable(environment)
        status_line = stack.enter_context(StatusLine(folder, rank.number if rank else None))
        ledger = stack.enter_context(
            preload.ledger_for(command.words[0], environment, options.ledger)
        )
        file_server = stack.enter_context(FileServer(recording))
        settings = _agent_settings(command, options, recording, ledger.error)
        job = JobSpec(
            command=command.words,
            environment={**settings.applied_to(environment, ledger.path), **file_server.variables},
            min_retained_bytes=options.min_retained,
            max_seconds=options.max_seconds,
            max_memory=options.max_memory,
            directory=options.directory,
            output=log,
            stdout=stdout,
            facts=_launch_facts(options, environment, rank),
            is_enough=functools.partial(options.is_enough, folder) if options.is_enough else None,
            has_step_limit=bool(options.max_steps or options.max_rounds),
            announce_save=status_line.announce_save,
        )
        observers: list[Callable[[Status], None]] = [status_line.show]
        if options.monitor:
            live_job = live.LiveJob(
                folder=folder,
                environment=environment,
                rank=rank.number if rank else None,
                ranks_sharing_limit=ranks_sharing_limit(environment),
                given_limit=options.limit,
                max_memory=options.max_memory,
            )
            observers.append(stack.enter_context(live.monitoring(live_job, options.monitor)))
        return folder, _supervise(job, recording, observers, options.records_results)


def _open_stdout(recording: Path) -> IO[bytes]:
    """Create the folder for a job's results, and open the file in it that gets its stdout."""
    os.mkdir(digests.folder_in(str(recording)), private_files.FOLDER_MODE)
    return open(digests.stdout_path(str(recording)), "wb")


def _repeatable(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which sets have one order, and a stopped job loses no output."""
    result = {**environment, "PYTHONUNBUFFERED": "1"}
    if not result.get("PYTHONHASHSEED", "").isdecimal():
        result["PYTHONHASHSEED"] = "0"
    return result


def _supervise(
    job: JobSpec, recording: Path, observers: Sequence[Callable[[Status], None]], is_timed: bool
) -> Outcome:
    """Run the job to its end. If it cannot start, remove its recording and raise Misuse."""
    contention = ContentionLog(recording) if is_timed else None

    def show(status: Status) -> None:
        for observer in observers:
            observer(status)
        if contention:
            contention.poll(status.memory.pids)

    try:
        with DataFileWatcher(recording):
            return supervise(job, recording, show)
    except OSError as error:
        shutil.rmtree(recording, ignore_errors=True)
        raise Misuse(f"Cannot start {job.command[0]}: {error.strerror}.") from error


def _agent_settings(
    command: Command, options: Options, recording: Path, ledger_error: str | None
) -> Settings:
    """Return the part of the options that the agent needs inside the job."""
    return Settings(
        recording=str(recording),
        ledger=options.ledger,
        max_steps=options.max_steps,
        min_retained=options.min_retained,
        changes=[str(change) for change in options.changes],
        max_rounds=options.max_rounds,
        ledger_error=ledger_error,
        is_patched=bool(options.patched),
        call_positions=changes.call_positions(options.changes, command.words, options.directory),
        may_be_stopped=options.has_limit,
        records_results=options.records_results,
    )


def _launch_facts(
    options: Options, environment: Mapping[str, str], rank: ranks.Rank | None
) -> dict[str, object]:
    """Return the fields of the recording's Launch that the supervisor cannot find by itself."""
    facts: dict[str, object] = {
        "ledger": options.ledger,
        "changes": [str(change) for change in options.changes],
        "given_limit_bytes": options.limit,
        "given_gpu_limit_bytes": options.gpu_limit,
        "environment": {name: environment[name] for name in VARIABLES if name in environment},
        "secret_checksums": secrets.in_environment(environment),
    }
    if rank:
        facts.update(rank=rank.number, ranks=rank.size, **shared_limit_facts(environment))
    return facts


def shared_limit_facts(environment: Mapping[str, str], pid: int | None = None) -> dict[str, object]:
    """Return the fields of a Launch that say whether other ranks share this one's memory limit.

    `pid` is that of a job that is already running.
    """
    rank = ranks.find(environment)
    if rank is None or rank.on_node == 1:
        return {}
    limit = MemoryLimit(pid=pid)
    if not limit.is_shared(rank.variable):
        return {}
    numbers = (environment.get(variable, "") for variable in _NODE_NUMBERS)
    node = next(filter(str.isdecimal, numbers), "0")
    return {"shared_limit": f"{limit.source} of node {node}", "ranks_on_node": rank.on_node}


def ranks_sharing_limit(environment: Mapping[str, str], pid: int | None = None) -> int:
    """Return how many ranks live under this one's memory limit, or may if no launcher says."""
    rank = ranks.find(environment)
    if rank is None or not shared_limit_facts(environment, pid):
        return 1
    return rank.on_node or min(rank.size, _USUAL_RANKS_ON_NODE)


class StatusLine(ProgressLine):
    """Shows progress and memory warnings on stderr while the job runs."""

    def __init__(self, folder: Path | None = None, rank: int | None = None) -> None:
        super().__init__(sys.stderr)
        self._folder = folder
        self._rank = rank

    def show(self, status: Status) -> None:
        held, holder = status.holders[0] if status.holders else (0, "")
        self.update(status.steps, status.memory.bytes, holder.partition("  ")[0], held)
        if status.percent_reached:
            with contextlib.suppress(OSError):
                print(self._warning(status), file=self.stream, flush=True)

    def announce_save(self, path: str) -> None:
        text = f"tfleak: waiting for the job to finish writing {printable(path)} before it stops."
        with contextlib.suppress(OSError):
            print(text, file=self.stream, flush=True)

    def _warning(self, status: Status) -> str:
        """Return the warning that memory is near its limit, with the largest holders.

        A container's OOM kill also ends tfleak and discards its disk, so this text in the log may
        be all that the user gets.
        """
        usage = (
            f"{status.percent_reached}% of the memory limit is in use at step {status.steps:,}: "
            f"{size(status.in_use)} of {size(status.limit)}."
        )
        heading = "The largest holders:" if status.holders else "No holder is known."
        lines = [f"{usage} {heading}"]
        for held, label in status.holders:
            lines.append(f"{size(held):>10}  {printable(label)}")
        if status.kills_all and self._folder:
            command = f"tfleak report {printable(shlex.quote(str(self._folder)))}"
            lines.append(f"A kill here takes tfleak too. If its disk is left, run: {command}")
        prefix = log_prefix(self._rank)
        return "\n".join(f"{prefix}: {line}" for line in lines)
