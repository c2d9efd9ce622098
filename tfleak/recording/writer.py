"""Appends events to a stream: one JSON object a line."""

from __future__ import annotations

import errno
import itertools
import json
import os
import time

from tfleak.recording.events import FORMAT_VERSION, Event, Opened, Sample, TreeSample
from tfleak.recording.events.kinds import StreamRole
from tfleak.recording.parts import STREAM_SUFFIX, part_path, stem_of
from tfleak.recording.private_files import OwnFile
from tfleak.recording.system_calls import write

PART_BYTES = 128 << 10
_LONGEST_INTERVAL = 0.4  # seconds
_SAMPLES_PER_RUN = 500  # the interval is the run's length so far, divided by this

_CLOCK_OFFSET = time.time() - time.monotonic()
_monotonic = time.monotonic  # a job's tests may patch the time module
# The calling thread's CPU time, which a busy machine does not inflate. Some systems lack it.
cpu_time = getattr(time, "thread_time", time.perf_counter)


def now() -> float:
    """Return a wall-clock time that never jumps, so that a machine's streams share one clock."""
    return _monotonic() + _CLOCK_OFFSET


def pace(elapsed: float, fastest: float) -> float:
    """Return the seconds between samples.

    The interval grows with the run, but stays short enough that the last second is never missed.
    """
    return max(fastest, min(elapsed / _SAMPLES_PER_RUN, _LONGEST_INTERVAL))


def _fields(event: object) -> dict[str, object]:
    return {name: value for name, value in vars(event).items() if value is not None}


_encode = json.JSONEncoder(separators=(",", ":"), default=_fields).encode


def encode(*events: object) -> bytes:
    """Return the events as lines of JSON, without the fields that are None."""
    lines = (_encode({"event": type(event).__name__, **_fields(event)}) for event in events)
    return "".join(line + "\n" for line in lines).encode("ascii")


class StreamWriter:
    """Writes a stream without buffering, so that a kill loses nothing.

    A failed write ends the stream, and never the job.
    """

    def __init__(self, folder: str, role: StreamRole, began: float | None = None) -> None:
        flags = os.O_APPEND | os.O_CREAT | os.O_EXCL
        for repeat in itertools.count():  # a pid recurs after exec, and on other machines
            self.stem = stem_of(folder, role, os.getpid(), repeat)
            try:
                self._file = OwnFile(self.stem + STREAM_SUFFIX, flags)
                break
            except FileExistsError:
                continue
        self._part = self._size = 0
        self.error = 0  # the errno that ended the stream
        self.write(Opened(FORMAT_VERSION, role, os.getpid(), os.getppid(), began or now()))

    def write(self, *events: Event) -> None:
        """Append events, starting a new part first if this one is full and a sample comes next."""
        if self.error or not events:
            return
        data = encode(*events)
        try:
            if self._size >= PART_BYTES and isinstance(events[0], (Sample, TreeSample)):
                # So that the supervisor can thin what has been written.
                self._file.move_to(part_path(self.stem, self._part + 1))
                self._part, self._size = self._part + 1, 0
            self._size += len(data)
            descriptor = self._file.descriptor()
            while data:
                data = data[write(descriptor, data) :]
        except OSError as error:
            self.error = error.errno or errno.EIO

    def close(self) -> None:
        self._file.close()
