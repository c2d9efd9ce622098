"""The status file, a small file beside an agent's stream that holds its latest progress.

The supervisor reads it while the job runs, and it outlives a SIGKILL. It is written and not mapped,
because the job would die of SIGBUS if anyone truncated a mapped file.
"""

from __future__ import annotations

import contextlib
import os
import struct
from typing import NamedTuple, Sequence

from tfleak.recording.private_files import OwnFile
from tfleak.recording.system_calls import rewind, write

SUFFIX = ".board"
STACKS_SUFFIX = ".stacks"
# These files in the recording's folder are for the whole job.
START_FAILED = "start-failed"  # a line for each process whose agent did not start
FIRST_AGENT = "first-agent"  # an empty file, made by the first Python process of the job
ATTACH_REQUEST = "invitation"  # an empty file; an injected agent stays for as long as it exists
ATTACHED = "visiting"  # an empty file that exists while an injected agent is in the job
STACKS_SIGNAL = 16  # SIGSTKFLT, which neither Linux nor any scheduler sends

# `read` names the fields. A recording in format 1 has only the first 128 bytes.
_LAYOUT = struct.Struct("<qq??110xdqqqqq240s1024s")
SURGE_OFFSET = 160  # the native ledger writes the surge here directly; see native/status_file.h


class AgentProgress(NamedTuple):
    """The contents of a status file."""

    steps: int = 0
    at_step_limit: bool = False
    sampled_at: float = 0.0
    # A thread that dumps all stacks to this descriptor when it is sent STACKS_SIGNAL.
    watchdog_thread: int = 0
    watchdog_descriptor: int = 0
    write_error: int = 0  # the errno that ended the stream
    # A line that has grown fast since the last sample: its bytes, its number and the user's file.
    surge: tuple[int, int, str] | None = None
    holders: Sequence[tuple[int, str]] = ()  # the largest first, in the user's text
    # The answer to a request for a pause: it waits between two steps, or has no steps to wait for.
    is_paused: bool = False
    needs_no_pause: bool = False


class StatusFile:
    """Writes a status file. Set the attributes, and then call `write`."""

    def __init__(self, path: str) -> None:
        self.steps = self.write_error = 0
        self.at_step_limit = self.is_paused = self.needs_no_pause = False
        self.sampled_at = 0.0
        self.watchdog = (0, 0)  # the thread and the descriptor, as in AgentProgress
        self._holders = b""
        self._file: OwnFile | None = None
        with contextlib.suppress(OSError):  # the disk is full already
            self._file = OwnFile(path, os.O_CREAT | os.O_EXCL)

    def set_holders(self, holders: Sequence[tuple[int, str]]) -> None:
        text = "".join(f"{size} {label[:150]}\0" for size, label in holders)
        self._holders = text.encode("utf-8", "replace")

    def write(self) -> int:
        """Write the attributes to the file. Return its descriptor, or -1 if that failed."""
        no_surge = (0, 0, b"")
        data = _LAYOUT.pack(
            self.steps,
            self.at_step_limit,
            self.is_paused,
            self.needs_no_pause,
            self.sampled_at,
            *self.watchdog,
            self.write_error,
            *no_surge,
            self._holders,
        )
        with contextlib.suppress(OSError):
            if self._file:
                descriptor = self._file.descriptor()
                rewind(descriptor)
                write(descriptor, data)
                return descriptor
        return -1

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def read(path: str) -> AgentProgress | None:
    """Return the contents of a status file, or None if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read(_LAYOUT.size)
    except OSError:
        return None
    (
        steps,
        at_step_limit,
        is_paused,
        needs_no_pause,
        sampled_at,
        watchdog_thread,
        watchdog_descriptor,
        write_error,
        surge_bytes,
        surge_line,
        surge_file,
        holders,
    ) = _LAYOUT.unpack(data.ljust(_LAYOUT.size, b"\0"))
    surge = None
    if surge_bytes > 0:
        file_name = surge_file.partition(b"\0")[0].decode("utf-8", "replace")
        surge = (surge_bytes, surge_line, file_name)
    return AgentProgress(
        steps=steps,
        at_step_limit=bool(at_step_limit),
        sampled_at=sampled_at,
        watchdog_thread=watchdog_thread,
        watchdog_descriptor=watchdog_descriptor,
        write_error=write_error,
        surge=surge,
        holders=_decode_holders(holders),
        is_paused=is_paused,
        needs_no_pause=needs_no_pause,
    )


def _decode_holders(data: bytes) -> list[tuple[int, str]]:
    """Parse what `StatusFile.set_holders` encoded. The last entry may have been cut short."""
    holders = []
    for entry in data.rstrip(b"\0").decode("utf-8", "ignore").split("\0"):
        size, _, label = entry.partition(" ")
        if size.isdecimal() and label:
            holders.append((int(size), label))
    return holders
