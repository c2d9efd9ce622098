"""The agent that `tfleak attach --inject` puts into a running job. It stays while it is wanted."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys

from tfleak.agent.block import Block
from tfleak.agent.heap.classes import is_users_module, module_globals
from tfleak.agent.python import collector, edits, files, gil, threads
from tfleak.agent.settings import Settings
from tfleak.recording.events import Exit, UserText
from tfleak.recording.status_file import ATTACH_REQUEST, ATTACHED
from tfleak.recording.writer import now

_SECONDS_BETWEEN_LOOKS = 0.1

_visits: list[_Visit] = []


class _Visit:
    def __init__(self, recording: str, supervisor: int, min_retained: int) -> None:
        self._recording, self._supervisor = recording, supervisor
        self._ending = threads.ReentrantLock()
        self._block = Block(Settings(recording, True, None, min_retained, injected=True))
        self._has_adopted = False
        _visits.append(self)
        try:
            self._block.survey_at_end()
            self._block.journal.guard(self._note_edited_files)()
            os.close(os.open(os.path.join(recording, ATTACHED), os.O_WRONLY | os.O_CREAT, 0o600))
            threads.TimerThread(self._look, _SECONDS_BETWEEN_LOOKS)
        except BaseException:
            self.end()
            raise

    def end(self, last: Exit | None = None) -> None:
        with self._ending, contextlib.suppress(Exception):
            if self in _visits:
                try:
                    self._block.end(last)
                finally:
                    _visits.remove(self)
                    os.remove(os.path.join(self._recording, ATTACHED))

    def _look(self) -> float | None:
        if self not in _visits or not _is_wanted(self._recording, self._supervisor):
            self.end()
            return None
        # Now, as the job may be killed for memory before the end.
        self._has_adopted = self._has_adopted or self._block.adopt_older_datasets()
        return _SECONDS_BETWEEN_LOOKS

    def _note_edited_files(self) -> None:
        names = [name for name in list(sys.modules) if is_users_module(name)]
        namespaces = (module_globals(sys.modules.get(name)) for name in names)
        files.outdated = edits.since(_start_of_process(), namespaces)
        for file in sorted(files.outdated):
            self._block.journal.note(
                "A file has changed since the job began, so its lines are given by their old"
                " numbers, with no source.",
                file,
            )


class _Farewell:
    """Ends the visits as the job exits, before Python frees the frames that the ledger reads."""

    def __call__(self) -> None:
        uncaught = getattr(sys, "last_type", None)
        for visit in _visits[:]:
            visit.end(Exit(UserText(uncaught.__name__) if uncaught else None))

    __del__ = __call__  # what is registered while the job's own handlers run is only dropped


def begin(recording: str, supervisor: int, min_retained: int, collector_count: int) -> None:
    """Begin a visit. The caller has stopped the job's threads.

    `collector_count` is what the garbage collector's count would be without the injected code.
    """
    collector.set_count(collector_count)
    with gil.already_held():
        atexit.register(_Farewell())
        if _is_wanted(recording, supervisor):  # tfleak may have given up waiting
            threads.MAIN_THREAD = list(sys._current_frames())[-1]  # the oldest is listed last
            _Visit(recording, supervisor, min_retained)


def is_under_way() -> bool:
    return bool(_visits)


def _is_wanted(recording: str, supervisor: int) -> bool:
    return files.exists(os.path.join(recording, ATTACH_REQUEST)) and _is_alive(supervisor)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return _stat_of(pid)[:1] != [b"Z"]


def _stat_of(pid: int) -> list[bytes]:
    return files.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _start_of_process() -> float:
    ticks = int(_stat_of(os.getpid())[19]) + 1
    return now() - float(files.read("/proc/uptime").split()[0]) + ticks / os.sysconf("SC_CLK_TCK")


os.register_at_fork(after_in_child=_visits.clear)
