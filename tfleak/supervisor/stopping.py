"""Stops the job without harming its work.

First it waits for a safe moment, between two steps and not during a save. Then it sends SIGTERM,
and then SIGKILL to whatever is left once the job has had time to save.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from time import sleep
from typing import NamedTuple

import psutil

from tfleak.recording import pause_requests
from tfleak.recording.status_file import AgentProgress
from tfleak.recording.writer import now
from tfleak.supervisor.saves import Saves
from tfleak.supervisor.tree import ProcessTree
from tfleak.supervisor.watcher import POLL_SECONDS, Status

_SECONDS_BETWEEN_FILE_CHECKS = 0.25  # before a stop is due
_SECONDS_BEFORE_ANNOUNCING_A_SAVE = 3.0
_SECONDS_FOR_UNPAUSED_PROCESSES = 2.0  # they may be waiting for one that has paused
_GRACE_SECONDS = 10  # between SIGTERM and SIGKILL
_SHARE_OF_LIMIT_BEFORE_A_KILL = 0.97


class Timeouts(NamedTuple):
    """How long to wait for each thing, in seconds, before the job is stopped without it."""

    main_loop: float  # for a step or an iteration of the main loop. After that, any loop will do
    any_loop: float
    log: float  # for a file that has long been open to stop changing
    file_in_a_loop: float  # for a loop to close the file that it was paused in the middle of
    total: float
    steps: int  # if this many steps take longer than `any_loop`, that time is waited instead

    def after_sigterm(self) -> "Timeouts":
        """Return the timeouts for a job that has had its grace period, and is to be killed."""
        return Timeouts(
            main_loop=1, any_loop=1, log=0, file_in_a_loop=self.total, total=self.total, steps=0
        )


# The user has named a time, which should not be overrun by much.
AT_A_DEADLINE = Timeouts(main_loop=4, any_loop=5, log=2, file_in_a_loop=15, total=30, steps=0)
UNHURRIED = Timeouts(main_loop=10, any_loop=30, log=10, file_in_a_loop=60, total=300, steps=3)


class SafeMoment:
    """Asks the job's agents to pause at their next step, and waits for its files to be closed.

    The pause protects whatever the job does between steps, even a save to a remote store. Watching
    the files protects a save that runs beside the steps, on a thread or in another process.
    """

    def __init__(self, recording: Path, announce_save: Callable[[str], None]) -> None:
        """`announce_save` is given a file's path, once, if the wait for it becomes long."""
        self._recording = recording
        self._saves = Saves(recording)
        self._announce_save = announce_save
        self._has_announced = False
        self._asked_stems: set[str] = set()
        self._renewals = 0

        self._first_check_at: float | None = None  # or the first after the job's first step
        self._checked_at = 0.0
        self._steps_at_check = 0
        self._last_step_at = 0.0  # when the number of steps was last seen to change
        self._waiting_since: float | None = None
        self._last_save_at = 0.0  # or when the wait began, if that is later
        self._first_pause_at: float | None = None
        self._last_pause_at = 0.0

    def prepare(self, status: Status, time: float) -> None:
        """Check the job's files now and then, so that its logs are known when it is to stop."""
        has_begun_steps = status.steps > 0 and self._steps_at_check == 0
        if has_begun_steps or time - self._checked_at >= _SECONDS_BETWEEN_FILE_CHECKS:
            self._check_files(status, time)
            if has_begun_steps or self._first_check_at is None:
                self._first_check_at = time

    def poll_for_stop(self, status: Status, time: float, timeouts: Timeouts) -> bool:
        """Return whether to stop the job now. Call it at every poll, as it renews the request."""
        self._check_files(status, time)
        waited = time - self._begin_waiting(time)
        is_saving = self._note_save(time, waited)
        agents = _agents_to_pause(status)
        if any(progress.is_paused for progress in agents.values()):
            self._first_pause_at = self._first_pause_at or time
            self._last_pause_at = time

        if waited < timeouts.file_in_a_loop and self._has_paused_a_save(status, time):
            self._withdraw_request()
            return False
        self._request_pause(set(agents), self._will_any_loop_do(time, waited, timeouts))

        if waited >= timeouts.total:
            return True
        if is_saving or (waited < timeouts.log and not self._saves.are_logs_quiet(time)):
            return False
        if all(progress.is_paused or progress.needs_no_pause for progress in agents.values()):
            return True
        return self._has_pause_timed_out(status, time, waited, timeouts)

    def release(self) -> None:
        """Let the paused processes go on, so that they can act on SIGTERM."""
        self._waiting_since = None
        self._withdraw_request()

    def close(self) -> None:
        pause_requests.remove_all(str(self._recording))

    def _check_files(self, status: Status, time: float) -> None:
        self._saves.poll(status.memory.pids, time)
        if status.steps != self._steps_at_check:
            self._last_step_at = time
        self._checked_at = time
        self._steps_at_check = status.steps

    def _begin_waiting(self, time: float) -> float:
        """Return the time at which the wait began. The first call begins it."""
        if self._waiting_since is None:
            self._waiting_since = self._last_save_at = time
            # Logs are chosen only in the first wait. A file opened in answer to SIGTERM is no log.
            if not self._renewals:
                halfway = ((self._first_check_at or time) + time) / 2
                self._saves.treat_as_logs(opened_before=halfway)
        return self._waiting_since

    def _note_save(self, time: float, waited: float) -> bool:
        """Return whether a save is in progress, and tell the user if the save delays the stop."""
        path = self._saves.in_progress(time)
        if not path:
            return False
        self._last_save_at = time
        if waited >= _SECONDS_BEFORE_ANNOUNCING_A_SAVE and not self._has_announced:
            self._has_announced = True
            self._announce_save(path)
        return True

    def _will_any_loop_do(self, time: float, waited: float, timeouts: Timeouts) -> bool:
        """Return whether to give up on the main loop, and accept a pause in an inner one."""
        is_last_chance = waited >= timeouts.total - timeouts.any_loop
        return is_last_chance or time - self._last_save_at >= timeouts.main_loop

    def _has_pause_timed_out(
        self, status: Status, time: float, waited: float, timeouts: Timeouts
    ) -> bool:
        """Return whether to stop waiting for the processes that have not paused."""
        since_save = time - self._last_save_at
        if self._first_pause_at is not None:
            since_pause = time - self._first_pause_at
            return min(since_pause, since_save) >= _SECONDS_FOR_UNPAUSED_PROCESSES
        step_seconds = (status.seconds_of_steps - waited) / max(status.steps, 1)
        return since_save >= max(timeouts.any_loop, timeouts.steps * step_seconds)

    def _has_paused_a_save(self, status: Status, time: float) -> bool:
        """Return whether the job was paused in a loop that writes a file, which is still open.

        A file that stays open from one step to the next is not that loop's, and a job that has
        reached its limit of steps is paused at a step.
        """
        if status.at_step_limit and status.steps:
            return False
        return self._saves.has_open_save_begun_between(
            self._last_step_at, self._last_pause_at, time
        )

    def _withdraw_request(self) -> None:
        self._first_pause_at = None
        for stem in self._asked_stems:
            pause_requests.write(
                stem, pause_requests.PauseRequest(self._renewals, is_withdrawn=True)
            )

    def _request_pause(self, stems: set[str], in_any_loop: bool) -> None:
        self._renewals += 1
        self._asked_stems |= stems
        for stem in stems:
            pause_requests.write(stem, pause_requests.PauseRequest(self._renewals, in_any_loop))


def _agents_to_pause(status: Status) -> Mapping[str, AgentProgress]:
    """Return the agents that make steps, by their streams, or all of them if none does.

    Workers that make no steps are left running, because a step may be waiting for their results.
    """
    agents = status.progress_by_stream
    stepping = {stem: progress for stem, progress in agents.items() if progress.steps}
    return stepping or agents


def is_about_to_be_killed(status: Status) -> bool:
    """Return whether the job is so near its limit that waiting could bring the OOM killer."""
    return status.in_use >= _SHARE_OF_LIMIT_BEFORE_A_KILL * status.limit


def send_sigterm(tree: ProcessTree, python_pids: Collection[int]) -> None:
    """Signal every process, except for programs such as `tee` that read Python's output.

    Those end by themselves when the output does. If they ended first, the job's next `print` would
    raise BrokenPipeError, and its SIGTERM handler would never get to save.
    """
    members = tree.members()
    spared = _readers_of_output(members, python_pids)
    for member in members:
        if member.pid not in spared:
            with contextlib.suppress(psutil.Error):
                member.terminate()


def _readers_of_output(members: Sequence[psutil.Process], writers: Collection[int]) -> set[int]:
    """Return the pids of the other members that follow one of `writers` in a shell's pipeline."""
    inputs = {member.pid: _pipe(member.pid, 0) for member in members if member.pid not in writers}
    readers: set[int] = set()
    upstream = list(writers)
    while upstream:
        writer = upstream.pop()
        outputs = {_pipe(writer, 1), _pipe(writer, 2)} - {None}
        following = {pid for pid, pipe in inputs.items() if pipe in outputs} - readers
        readers |= following
        upstream.extend(following)
    return readers


def _pipe(pid: int, descriptor: int) -> str | None:
    """Return a name for the pipe that a descriptor is open on, or None if it is no pipe."""
    try:
        target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return None
    return target if target.startswith("pipe:") else None


def wait_then_kill(
    tree: ProcessTree, poll: Callable[[], Status], moment: SafeMoment, timeouts: Timeouts
) -> None:
    """Wait until every process has ended, and kill those that outlast the grace period.

    A wrapper script dies of SIGTERM at once, so the end of the first process says nothing of the
    rest. SIGKILL waits for a safe moment too, since the job may still be saving.
    """
    deadline = now() + _GRACE_SECONDS
    while True:
        sleep(POLL_SECONDS)
        if not _has_living_member(tree):
            break
        status = poll()
        if is_about_to_be_killed(status):
            break
        if now() < deadline:
            moment.prepare(status, now())
        elif moment.poll_for_stop(status, now(), timeouts.after_sigterm()):
            break
    for member in tree.members():
        with contextlib.suppress(psutil.Error):
            member.kill()


def _has_living_member(tree: ProcessTree) -> bool:
    for member in tree.members():
        with contextlib.suppress(psutil.Error):
            # A zombie's other threads may still be running, or closing its files.
            if member.status() != psutil.STATUS_ZOMBIE or member.num_threads() > 1:
                return True
    return False
