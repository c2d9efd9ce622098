"""Ends every process of the job: SIGTERM first, and SIGKILL once it has had time to save."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Sequence

import psutil

from tfleak.recording.writer import now
from tfleak.supervisor.safe_moment import Patience, SafeMoment
from tfleak.supervisor.tree import ProcessTree
from tfleak.supervisor.watcher import POLL_SECONDS, Status

_GRACE_SECONDS = 10
_SHARE_OF_LIMIT_BEFORE_A_KILL = 0.97


def is_about_to_be_killed(status: Status) -> bool:
    """Tell whether the job is so near its memory limit that waiting could bring the OOM killer."""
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
    tree: ProcessTree, poll: Callable[[], Status], moment: SafeMoment, patience: Patience
) -> None:
    """Wait until every process has ended, and kill those that outlast the grace period.

    A wrapper script dies of SIGTERM at once, so the end of the first process says nothing of the
    rest. SIGKILL waits for a safe moment too, since the job may still be saving.
    """
    deadline = now() + _GRACE_SECONDS
    while True:
        time.sleep(POLL_SECONDS)
        if not _has_living_member(tree):
            break
        status = poll()
        if is_about_to_be_killed(status):
            break
        if now() < deadline:
            moment.prepare(status, now())
        elif moment.has_come(status, now(), patience.after_sigterm()):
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
