"""Runs the job to its end, or follows one that is running, and writes the supervisor's stream."""

import contextlib
import getpass
import os
import platform
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

from tfleak import __version__
from tfleak.recording import origin, status_file
from tfleak.recording.events import Ended, Launch, Note, UserText
from tfleak.recording.writer import StreamWriter, now
from tfleak.supervisor import stopping
from tfleak.supervisor.gpus import Gpus
from tfleak.supervisor.housekeeping import Housekeeper
from tfleak.supervisor.limits import MemoryLimit
from tfleak.supervisor.signals import SignalRelay
from tfleak.supervisor.stopping import AT_A_DEADLINE, UNHURRIED, SafeMoment
from tfleak.supervisor.watcher import POLL_SECONDS, WARNING_PERCENTS, Status, Watcher

_SIGNALS_TO_STOP = (signal.SIGINT, signal.SIGTERM)
_SLOW_POLL_SECONDS = 0.3
_FAR_FROM_A_LIMIT = 3 << 30
# Still memory is polled more rarely again, as far as the job has as much more room to spare.
_SLOWEST_POLL_SECONDS = 1.0
# With this many polls in the time of its steps, a job that ends at any moment has had the last
# quarter of its steps looked at.
_MIN_POLLS = 12
_MAX_START_ERRORS = 3
_MAX_ERROR_LENGTH = 300


@dataclass(frozen=True)
class JobSpec:
    """A command to supervise, with the limits at which to stop it."""

    command: Sequence[str]
    environment: Mapping[str, str]
    min_retained_bytes: int
    max_seconds: float | None = None
    max_memory: int | None = None
    directory: str | None = None
    output: IO[bytes] | None = None  # where its output goes, if not to tfleak's own streams
    stdout: IO[bytes] | None = None  # where its standard output goes, if not to `output`
    facts: Mapping[str, Any] = field(default_factory=dict)  # more fields of its Launch
    is_enough: Callable[[Status], bool] | None = None  # says when a forecast has seen enough
    has_step_limit: bool = False  # the agent counts the steps, and reports the limit
    # Called with the path of a file whose save is delaying the job's stop.
    announce_save: Callable[[str], None] = lambda path: None

    @property
    def may_be_stopped(self) -> bool:
        return bool(self.max_seconds or self.is_enough or self.has_step_limit)


@dataclass(frozen=True)
class Outcome:
    """How a supervised job ended."""

    ended: Ended
    died_of_ctrl_c: bool
    write_error: int  # the errno that cut the supervisor's stream short, or 0
    was_signalled: bool = False  # someone other than tfleak told the job to stop
    left_work_running: bool = False  # the command ended, but its work goes on unrecorded


def supervise(job: JobSpec, recording: Path, show: Callable[[Status], None]) -> Outcome:
    """Start the job, and record it until it ends. `show` is called at each poll.

    Raise OSError only if the job could not be started.
    """
    limit = MemoryLimit()
    gpus = Gpus()
    writer = StreamWriter(str(recording), "supervisor")
    writer.write(_launch(job, limit, origin.stamp(str(recording))), *gpus.describe())
    with SignalRelay() as signals:
        # Descriptors that tfleak inherited are the job's; tfleak's own close on exec.
        process = subprocess.Popen(
            job.command,
            env=job.environment,
            cwd=job.directory,
            close_fds=False,
            stdin=subprocess.DEVNULL if job.output else None,
            stdout=job.stdout or job.output,
            stderr=job.output,
        )
        watcher = Watcher(psutil.Process(process.pid), recording, writer, gpus, limit)
        with Housekeeper(recording) as housekeeper:

            def poll() -> Status:
                signals.relay(process)
                status = watcher.poll()
                housekeeper.running_pids = status.memory.pids
                show(status)
                return status

            stopped_at = _run_to_its_end(job, process, watcher, recording, poll)
    if housekeeper.dropped_streams:
        count = housekeeper.dropped_streams
        writer.write(Note(f"To save space, {count:,} of the workers that had ended were dropped."))
    had_ctrl_c = signal.SIGINT in signals.received
    ended = _ending(process.returncode, stopped_at, had_ctrl_c, limit)
    writer.write(*_failures_to_start(recording), ended)
    writer.close()
    died_of_ctrl_c = had_ctrl_c and ended.signal == "SIGINT"
    was_signalled = not signals.received.isdisjoint(_SIGNALS_TO_STOP)
    left_work_running = stopped_at is None and watcher.is_work_left_running()
    return Outcome(ended, died_of_ctrl_c, writer.error, was_signalled, left_work_running)


def _run_to_its_end(
    job: JobSpec,
    process: subprocess.Popen[bytes],
    watcher: Watcher,
    recording: Path,
    poll: Callable[[], Status],
) -> str | None:
    """Poll until the job ends. Return the limit at which tfleak stopped it, if it did."""
    moment = SafeMoment(recording, job.announce_save)
    limit = None
    interval = POLL_SECONDS
    with contextlib.closing(moment):
        while not _has_ended(process, interval):
            status = poll()
            if _is_over_max_memory(job, status):
                limit = "memory"
            limit = limit or _limit_reached(job, watcher, status)
            if limit is None:
                if job.may_be_stopped:
                    moment.prepare(status, now())
                interval = _poll_interval(job, status)
                continue
            timeouts = AT_A_DEADLINE if limit in ("seconds", "memory") else UNHURRIED
            cannot_wait = limit == "memory" or stopping.is_about_to_be_killed(status)
            if cannot_wait or moment.poll_for_stop(status, now(), timeouts):
                stopping.send_sigterm(watcher.tree, status.python_pids)
                moment.release()
                stopping.wait_then_kill(watcher.tree, poll, moment, timeouts)
                process.wait()
                return limit
            interval = POLL_SECONDS
    return None


def _failures_to_start(recording: Path) -> list[Note]:
    """Return a note for each of the first few distinct errors that kept an agent from starting."""
    try:
        errors = (recording / status_file.START_FAILED).read_text("utf-8", "replace").splitlines()
    except OSError:
        return []
    text = "tfleak's agent failed to start in a Python process, which ran unwatched."
    distinct = list(dict.fromkeys(errors))[:_MAX_START_ERRORS]
    return [Note(text, UserText(error[:_MAX_ERROR_LENGTH])) for error in distinct]


def follow(
    process: psutil.Process,
    job: JobSpec,
    recording: Path,
    show: Callable[[Status], None],
    notes: Sequence[Note],
) -> Ended:
    """Record a running process until it ends, the time is up, or tfleak is interrupted.

    The process is never signalled.
    """
    pid = process.pid
    limit = MemoryLimit(pid=pid)
    gpus = Gpus()
    writer = StreamWriter(str(recording), "supervisor")
    # Only an injected agent names libraries and data files, which may then be looked up here.
    mark = origin.stamp(str(recording)) if job.facts.get("ledger") else None
    writer.write(_launch(job, limit, mark), *gpus.describe(), *notes)
    watcher = Watcher(process, recording, writer, gpus, limit)
    end = None
    with SignalRelay() as signals, Housekeeper(recording):
        while end is None:
            status = watcher.poll()
            show(status)
            if pid not in status.memory.pids:
                end = "oom-killed" if limit.killed_something() else "exited"
            elif signals.received:
                end = "interrupted"
            elif _limit_reached(job, watcher, status):
                end = "limit"
            time.sleep(POLL_SECONDS)
    ended = Ended(now(), end, None)
    writer.write(ended)
    writer.close()
    return ended


def _has_ended(process: subprocess.Popen[bytes], within: float = POLL_SECONDS) -> bool:
    """Wait up to `within` seconds for the process to end, and return whether it has."""
    try:
        # Popen's own wait wakes up many times, and still notices the end late.
        descriptor = os.pidfd_open(process.pid)
    except (AttributeError, OSError):  # not Linux 5.3 or later
        time.sleep(within)
    else:
        waiting = select.poll()
        waiting.register(descriptor, select.POLLIN)
        waiting.poll(within * 1000)
        os.close(descriptor)
    return process.poll() is not None


def _poll_interval(job: JobSpec, status: Status) -> float:
    """Return the seconds until the next poll.

    A single process that makes steps samples itself, and needs little watching far from a limit.
    So do several processes, such as a server's, for as long as their memory is still.
    """
    used = status.memory.lasting
    first_warning = status.limit * WARNING_PERCENTS[0] / 100
    room = first_warning - max(status.in_use, used)
    if job.max_memory:
        room = min(room, job.max_memory - used)
    if room <= _FAR_FROM_A_LIMIT:
        return POLL_SECONDS
    quiet_seconds = status.seconds_of_steps
    if len(status.memory.pids) != 1:
        quiet_seconds = min(quiet_seconds, status.memory.seconds_still)
    for_room = _SLOW_POLL_SECONDS * room / _FAR_FROM_A_LIMIT
    while_still = min(status.memory.seconds_still / _MIN_POLLS, for_room, _SLOWEST_POLL_SECONDS)
    longest = _SLOW_POLL_SECONDS if job.may_be_stopped else max(while_still, _SLOW_POLL_SECONDS)
    return max(min(quiet_seconds / _MIN_POLLS, longest), POLL_SECONDS)


def _is_over_max_memory(job: JobSpec, status: Status) -> bool:
    return job.max_memory is not None and status.memory.lasting >= job.max_memory


def _limit_reached(job: JobSpec, watcher: Watcher, status: Status) -> str | None:
    """Return the limit on the run's length that has been reached, if any."""
    if job.max_seconds and now() - watcher.began >= job.max_seconds:
        return "seconds"
    if job.is_enough and job.is_enough(status):
        return "forecast"
    return "steps" if status.at_step_limit else None


def _ending(status: int, stopped_at: str | None, interrupted: bool, limit: MemoryLimit) -> Ended:
    """Return the event that says how the job ended. A negative `status` is a signal's number."""
    number = -status if status < 0 else None
    exit_code = 128 + number if number else status
    killed = limit.killed_something()
    if stopped_at:
        end = "limit"
    elif exit_code == 128 + signal.SIGINT or (exit_code and interrupted):
        end = "interrupted"
    elif exit_code == 128 + 9 and killed:  # SIGKILL, which Windows has no name for
        end = "oom-killed"
    elif number:
        end = "signal"
    else:
        end = "exited"
    name = _signal_name(number) if number else None
    return Ended(now(), end, exit_code, name, stopped_at, killed)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _launch(job: JobSpec, limit: MemoryLimit, mark: str | None) -> Launch:
    """Return the Launch event. `mark` is the recording's origin, as `origin.stamp` gives it."""
    return Launch(
        command=[UserText(word) for word in job.command],
        directory=UserText(job.directory or os.getcwd()),
        tfleak_version=__version__,
        platform=platform.platform(),
        cpus=os.cpu_count(),
        limit_bytes=limit.bytes,
        limit_source=limit.source,
        min_retained_bytes=job.min_retained_bytes,
        usable_cpus=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
        available_bytes=limit.available,
        free_bytes=limit.unused,
        host=UserText(platform.node()),
        origin=mark,
        home=UserText(os.path.expanduser("~")),
        user=_user(),
        **job.facts,
    )


def _user() -> UserText | None:
    try:
        return UserText(getpass.getuser())
    except (KeyError, OSError):  # a container's uid may have no name
        return None
