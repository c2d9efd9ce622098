"""The agent that `tfleak attach --inject` starts in a running job.

It runs until tfleak removes its request file or dies, or until the job exits.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys

from tfleak.agent.heap.classes import is_users_module, module_globals
from tfleak.agent.python import collector, edits, files, frames, gil, threads
from tfleak.agent.settings import Settings
from tfleak.agent.temporary_watch import TemporaryWatch
from tfleak.recording.events import Exit, UserText
from tfleak.recording.status_file import ATTACH_REQUEST, ATTACHED
from tfleak.recording.writer import now

_POLL_SECONDS = 0.1
_START_TIME_FIELD = 19  # the position of `starttime` in the result of `_stat_fields`

_agents: list[_InjectedAgent] = []


class _InjectedAgent:
    """Runs a temporary watch, and polls to see whether tfleak still wants it."""

    def __init__(self, recording: str, supervisor: int, min_retained: int) -> None:
        self._recording = recording
        self._supervisor = supervisor
        self._ending = threads.ReentrantLock()
        self._block = TemporaryWatch(Settings(recording, min_retained=min_retained, injected=True))
        self._has_adopted = False
        _agents.append(self)
        try:
            self._block.survey_at_end()
            self._block.journal.catch_errors(self._record_rewritten_files)()
            os.close(os.open(os.path.join(recording, ATTACHED), os.O_WRONLY | os.O_CREAT, 0o600))
            threads.TimerThread(self._poll, _POLL_SECONDS)
        except BaseException:
            self.end()
            raise

    def end(self, last: Exit | None = None) -> None:
        with self._ending, contextlib.suppress(Exception):
            if self in _agents:
                try:
                    self._block.end(last)
                finally:
                    _agents.remove(self)
                    os.remove(os.path.join(self._recording, ATTACHED))

    def _poll(self) -> float | None:
        if self not in _agents or not _is_requested(self._recording, self._supervisor):
            self.end()
            return None
        # This cannot be left to the end, because the job may be killed for memory first.
        if not self._has_adopted:
            self._has_adopted = self._block.adopt_older_datasets()
        return _POLL_SECONDS

    def _record_rewritten_files(self) -> None:
        """Record what the job runs of each source file that has changed since it started."""
        names = [name for name in list(sys.modules) if is_users_module(name)]
        namespaces = (module_globals(sys.modules.get(name)) for name in names)
        rewritten = edits.written_since(_process_start_time(), namespaces)
        # `frames.describe` then quotes no line from these files.
        frames.rewritten_files.update(loaded.file for loaded in rewritten)
        self._block.journal.write(*rewritten)


class _ExitHandler:
    """Ends the agents as the job exits, before Python frees the frames that the ledger reads."""

    def __call__(self) -> None:
        uncaught = getattr(sys, "last_type", None)
        for agent in _agents[:]:
            agent.end(Exit(UserText(uncaught.__name__) if uncaught else None))

    # `atexit` drops, and never calls, a handler that is registered while the job's own are running.
    __del__ = __call__


def start(recording: str, supervisor: int, min_retained: int, collector_count: int) -> None:
    """Start the agent. The caller has stopped the job's threads.

    `collector_count` is what the garbage collector's count would be without the injected code.
    """
    collector.set_count(collector_count)
    with gil.already_held():
        atexit.register(_ExitHandler())
        if _is_requested(recording, supervisor):  # tfleak may have given up waiting
            # `threads` took the thread that imported it for the main one, but that was this one.
            threads.MAIN_THREAD = list(sys._current_frames())[-1]  # the oldest is listed last
            _InjectedAgent(recording, supervisor, min_retained)


def is_running() -> bool:
    return bool(_agents)


def _is_requested(recording: str, supervisor: int) -> bool:
    return files.exists(os.path.join(recording, ATTACH_REQUEST)) and _is_alive(supervisor)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    is_zombie = _stat_fields(pid)[:1] == [b"Z"]
    return not is_zombie


def _stat_fields(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat that follow the command's name. See proc_pid_stat(5)."""
    return files.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _process_start_time() -> float:
    ticks_after_boot = int(_stat_fields(os.getpid())[_START_TIME_FIELD]) + 1  # rounded up
    boot_time = now() - float(files.read("/proc/uptime").split()[0])
    return boot_time + ticks_after_boot / os.sysconf("SC_CLK_TCK")


os.register_at_fork(after_in_child=_agents.clear)
