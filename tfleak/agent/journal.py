"""The agent's end of the recording: one stream and one status file for each process."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import functools
import itertools
import os
import signal
import sys
from collections import deque
from signal import getsignal as _handler_of
from typing import Any, Callable, TypeVar, cast

from tfleak.agent.python import collector, files, frames, gil, threads
from tfleak.recording import private_files, status_file
from tfleak.recording.events import Event, Interpreter, Note, UserText
from tfleak.recording.events.raw import SourceText
from tfleak.recording.writer import StreamWriter, now

_MAX_NOTES = 20
# Datasets are named after these ids and outlive a block, so no two journals may share an id.
_ids = itertools.count(1)

F = TypeVar("F", bound=Callable[..., Any])


class Journal:
    """Writes this process's events and status file. The files are created at their first use."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._began = now()
        self._writer: StreamWriter | None = None
        self._status: status_file.StatusFile | None = None
        self._definitions: list[Event] = []
        self._notes: set[str] = set()
        self._waiting: deque[tuple[Event, ...]] = deque()
        self._copied_files = 0  # how many of `frames.referred_files` are in the recording
        self._stacks: int | None = None  # the descriptor to which faulthandler dumps stacks
        self._opening = threads.ReentrantLock()
        version = ".".join(map(str, sys.version_info[:3]))
        self.define(Interpreter(version, UserText(sys.executable)))

    def new_id(self) -> int:
        return next(_ids)

    def define(self, event: Event) -> None:
        """Write an event that later ones refer to, and that a forked child must write again."""
        self.write(event)
        self._definitions.append(event)

    def write(self, *events: Event) -> None:
        """Write these events, after any that are queued.

        While other threads are paused the events are only queued, because opening a file can give
        up the GIL. A later call writes them, even one that has no events.
        """
        self._waiting.append(events)
        with contextlib.suppress(IndexError):  # another thread has taken the last
            while self._waiting and not gil.is_held():
                self._copy_new_source_files()
                self._stream().write(*self._waiting.popleft())

    def _copy_new_source_files(self) -> None:
        paths = frames.referred_files[self._copied_files :]
        self._copied_files += len(paths)
        for path in paths:
            self._stream().write(SourceText(path, "".join(files.source_lines(path))))

    def note(self, text: str, detail: str | None = None) -> None:
        """Put a note in the report, once. `detail` may be the user's text, and is redacted."""
        if text not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(text)
            self.write(Note(text, UserText(detail) if detail else None))

    @property
    def status(self) -> status_file.StatusFile:
        if self._status is None:
            with self._opening:
                if self._status is None:
                    self._status = status_file.StatusFile(self.stem + status_file.SUFFIX)
        return self._status

    @property
    def stem(self) -> str:
        """The path of this process's stream without its suffix, which its other files share."""
        return self._stream().stem

    @property
    def write_error(self) -> int:
        return self._stream().error

    def dump_stacks_on_signal(self) -> None:
        """Let the supervisor get all stacks by signalling this thread.

        That works even while another thread never gives up the GIL.
        """
        if sys.platform != "linux":
            return
        if _handler_of(status_file.STACKS_SIGNAL) != signal.SIG_DFL:  # the job has taken it
            self.status.watchdog = (0, 0)
            return
        with contextlib.suppress(OSError):
            if self._stacks is None:
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
                path = self._stream().stem + status_file.STACKS_SUFFIX
                self._stacks = private_files.open_file(path, flags)
                faulthandler.register(status_file.STACKS_SIGNAL, self._stacks, all_threads=True)
            self.status.watchdog = (threads.accept_signal(status_file.STACKS_SIGNAL), self._stacks)

    def forget_parent(self) -> None:
        """Close the parent's files in a forked child, which opens its own if it writes anything."""
        if self._writer:
            self._writer.close()
        if self._status:
            self._status.close()
        self._writer = self._status = None
        self._waiting.clear()
        self._began = now()
        self._opening = threads.ReentrantLock()

    def close(self) -> None:
        """Close the files. Whatever is written later is dropped."""
        self._stream().error = errno.EBADF
        self._stream().close()
        if self._status:
            self._status.close()

    def catch_errors(self, function: F) -> F:
        """Wrap a function so that an error in it becomes a note, and never reaches the job.

        The wrapper then returns None. The function's temporary objects do not start a garbage
        collection, either.
        """
        counts = collector.counts_for_hooks()

        @functools.wraps(function)
        def guarded(*args: Any) -> Any:
            lowered_by = counts[0] * 7 // 8  # it is negative while the collector is paused
            if lowered_by > 0:
                counts[0] -= lowered_by
            try:
                return function(*args)
            except Exception as error:
                if _raised_by_signal_handler(error):
                    raise
                try:  # noqa: SIM105
                    self.note(
                        f"tfleak failed in {function.__name__}, so the report may be incomplete.",
                        f"{type(error).__name__}: {error}",
                    )
                except Exception:
                    pass
                return None
            finally:
                if lowered_by > 0:
                    counts[0] += lowered_by

        return cast(F, guarded)

    def _stream(self) -> StreamWriter:
        if self._writer is None:
            with self._opening:
                if self._writer is None:
                    writer = StreamWriter(self._folder, "agent", self._began)
                    writer.write(*self._definitions)
                    self._writer = writer
        return self._writer


def _raised_by_signal_handler(error: Exception) -> bool:
    """Return whether one of the job's signal handlers raised this error.

    A handler can interrupt the agent, and what it raises is for the job to catch.
    """
    handlers = {getattr(_handler_of(number), "__code__", None) for number in signal.Signals}
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code not in handlers:
        entry = entry.tb_next
    return entry is not None
