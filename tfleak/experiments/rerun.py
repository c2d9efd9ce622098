"""Runs a job for an experiment. Every experiment starts its jobs through `rerun`.

To repeat a job from its folder, get its command and options from `RecordedJob`. To see what a
change did, pass the reports of two reruns to `compare.py`.
"""

import itertools
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.agent.trials import patched_files
from tfleak.analysis import Analysis
from tfleak.recording import origin, written_files
from tfleak.recording.events import VARIABLES, Launch, Sample
from tfleak.recording.streams import Recording
from tfleak.report import Report
from tfleak.session import folders, reports
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse, Stopped
from tfleak.session.run import Options, record
from tfleak.supervisor.limits import MemoryLimit

LOG = "output.log"  # the file in a rerun's folder that has the job's stdout and stderr

_MAX_RERUN_SECONDS = 120  # at the speed of the recorded run
_MIN_REPETITIONS = 30  # a slow job still makes this many, so that growth can be judged
_SAFE_SHARE_OF_KILLED_RUN = 0.8  # a killed job would be killed again at the same point
_MEMORY_SHARE = 0.9  # of this machine's free memory, which an experiment's job must never fill


@dataclass(frozen=True)
class Rerun:
    """A finished run of an experiment."""

    folder: Path
    analysis: Analysis

    @property
    def recording(self) -> Recording:
        return self.analysis.recording

    @property
    def report(self) -> Report:
        """The report, which is not redacted."""
        return self.analysis.report

    @property
    def log(self) -> Path:
        return self.folder / LOG

    @property
    def patched_files_run(self) -> set[str]:
        """The keys of `Options.patched` whose text the job executed. Empty if the hook failed."""
        return patched_files.names_run(str(self.folder / folders.RECORDING))

    def read_output(self) -> str:
        """Return what the job printed."""
        return self.log.read_text(errors="replace")


def rerun(command: Command, options: Options, *, save_report: bool = True) -> Rerun:
    """Run a job with its output sent to a log, and diagnose it.

    A signal that stops the job is meant for the whole experiment, so it raises KeyboardInterrupt or
    Stopped. Pass `save_report=False` if the folder is temporary and needs no report files.
    """
    folder, outcome = record(command, replace(options, log=LOG))
    ended = outcome.ended
    was_told_to_stop = ended.signal in ("SIGTERM", "SIGHUP") and ended.end != "limit"
    if ended.end == "interrupted" or was_told_to_stop:
        if outcome.died_of_ctrl_c:
            raise KeyboardInterrupt
        raise Stopped
    if save_report:
        reports.save(folder)
    return Rerun(folder, Analysis(reports.read(folder)))


def memory_allowance(share: float = _MEMORY_SHARE) -> int:
    """Return the bytes at which to stop an experiment's job: a share of what is free now."""
    return round(share * MemoryLimit().free())


def exited_normally(report: Report) -> bool:
    """Return whether the job ran to its own end and exited with status 0."""
    return report.run.end == "exited" and report.run.exit_code == 0


def ran_without_failing(report: Report) -> bool:
    """Return whether the job exited normally, or ran until tfleak stopped it at a limit."""
    return report.run.end == "limit" or exited_normally(report)


def has_script_from_stdin(launch: Launch) -> bool:
    """Return whether the job was started as `python -`, so that its script is gone."""
    return launch.command[1:2] == ["-"]


def new_folder(parent: Path, prefix: str) -> Path:
    """Create the first of PREFIX-1, PREFIX-2 and so on that does not exist in `parent`."""
    for number in itertools.count(1):
        folder = parent / f"{prefix}-{number}"
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise Misuse(f"Cannot write to {parent}: {error.strerror}.") from error
    return folder


@dataclass(frozen=True)
class RecordedJob:
    """A job that this user recorded on this machine, and that tfleak may therefore start again."""

    folder: Path
    launch: Launch
    analysis: Analysis

    @classmethod
    def load(cls, folder: Path) -> "RecordedJob":
        """Read a run's latest attempt. Raise Misuse if it is unsafe or impossible to repeat."""
        if folders.is_bundle(folder):
            raise Misuse(
                f"{folder} is a bundle or some other file, not a run that was recorded here by you."
                " tfleak never runs a command from a bundle. Use the run's own folder, or rebuild"
                " the finding on made-up data with `tfleak repro`."
            )
        folder = folders.latest_attempt(folder)
        if folders.ranks_in(folder):
            raise Misuse(
                "A job of several ranks needs its launcher."
                " Start it with `tfleak run --try CHANGE`."
            )
        recording = reports.read(folder)
        launch = _trusted_launch(folder, recording)
        if recording.is_growing:
            raise Misuse(f"The run in {folder} is still going. Try again once it has ended.")
        return cls(folder, launch, Analysis(recording))

    @property
    def recording(self) -> Recording:
        return self.analysis.recording

    @property
    def report(self) -> Report:
        return self.analysis.report

    @property
    def command(self) -> Command:
        return Command(self.launch.command, self.folder.name)

    @property
    def written_files(self) -> list[str]:
        """The absolute paths of the files that the run was seen to write, and that still exist."""
        return written_files.read(str(self.folder / folders.RECORDING))

    def options(self, max_steps: int | None = None) -> Options:
        """Return the options for a short rerun in the recorded folder and environment."""
        inherited = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        options = Options(
            ledger=self.launch.ledger,
            min_retained=self.launch.min_retained_bytes,
            directory=self.launch.directory,
            environment={**inherited, **self.launch.environment},
        )
        return self._with_limits(options, max_steps)

    def is_whole_run(self, options: Options) -> bool:
        """Return whether the limits of `options` let a rerun go as far as the recorded run did."""
        samples = self.recording.all(Sample)
        if options.max_steps:
            return all(sample.steps <= options.max_steps for sample in samples)
        if options.max_rounds:
            return all(sample.rounds <= options.max_rounds for sample in samples)
        return (self.report.run.seconds or 0) <= _MAX_RERUN_SECONDS

    def _with_limits(self, options: Options, max_steps: int | None) -> Options:
        """Return `options` with limits that keep a rerun short.

        The limit is a number of steps or loop iterations where possible. With a time limit, a
        remedy that only slows the job would seem to help.
        """
        # The agent enforces the limit, so it is in the agent's own counts and not the analysis's.
        samples = self.recording.all(Sample)
        start = self.recording.streams[0].opened.time
        has_steps = any(sample.steps for sample in samples)
        progress = []  # (repetitions done, seconds since the start)
        for sample in samples:
            count = sample.steps if has_steps else sample.rounds
            progress.append((count, sample.time - start))
        total = max((count for count, _ in progress), default=0)
        seconds = self.report.run.seconds or 0
        if not total:
            if exited_normally(self.report) and seconds <= _MAX_RERUN_SECONDS:
                return replace(options, max_seconds=_time_allowed(seconds))
            return replace(options, max_seconds=min(seconds, _MAX_RERUN_SECONDS) + 10)

        counts_in_time = [count for count, elapsed in progress if elapsed <= _MAX_RERUN_SECONDS]
        quick_limit = max([_MIN_REPETITIONS, *counts_in_time])
        safe_limit = total
        if self.report.run.end not in ("exited", "limit"):
            safe_limit = max(int(total * _SAFE_SHARE_OF_KILLED_RUN), 1)
        limit = max_steps or min(quick_limit, safe_limit)

        times_at_limit = [elapsed for count, elapsed in progress if count >= limit]
        expected_seconds = min(times_at_limit, default=seconds * limit / total)
        options = replace(options, max_seconds=_time_allowed(expected_seconds))
        if has_steps:
            return replace(options, max_steps=limit)
        return replace(options, max_rounds=limit)


def _time_allowed(expected_seconds: float) -> float:
    """Return the time after which a rerun is taken to be stuck, even on a busy machine."""
    return 60 + 5 * expected_seconds


def _trusted_launch(folder: Path, recording: Recording) -> Launch:
    """Return the recorded launch, or raise Misuse if it is unsafe or impossible to run again."""
    launch = recording.launch
    mark = origin.read(str(folder / folders.RECORDING))
    if launch and (launch.attached or launch.rank is not None):
        raise Misuse(
            f"tfleak cannot start the job in {folder} by itself. Use `tfleak run --try CHANGE`."
        )
    if launch is None or mark is None or launch.origin != mark:
        raise Misuse(
            f"{folder} was not recorded here by you: it is a copy, another user's, or from an older"
            " tfleak. tfleak does not run a command from such a folder. Record the job yourself"
            " with `tfleak run`, or apply one change with `tfleak run --try CHANGE`."
        )
    if launch.changes:
        raise Misuse(f"The run in {folder} was made with --try. Use a run without it.")
    if not os.path.isdir(launch.directory):
        raise Misuse(f"The job ran in {launch.directory}, which no longer exists.")
    program = launch.command[0]
    program_path = os.path.join(launch.directory, program) if os.sep in program else program
    if not shutil.which(program_path):
        raise Misuse(f"The job's command, {program}, no longer exists.")
    if has_script_from_stdin(launch):
        raise Misuse("The job's script came from standard input, so it cannot be run again.")
    return launch
