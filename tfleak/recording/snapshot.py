"""The last line of a stream in a bundle. It replaces the status file, which is not bundled.

Redaction finds user text by the types of these fields, so their annotations must not be deferred.
"""

from dataclasses import dataclass
from typing import List, Optional

from tfleak.recording.events import Event, Opened, UserText
from tfleak.recording.status_file import AgentProgress
from tfleak.recording.streams import Stream


@dataclass
class SharedStream(Stream):
    """A stream that has been redacted, or read from a bundle."""

    was_growing: bool = False


@dataclass
class Surge:
    """A line of the user's code whose memory has grown fast since the last sample."""

    bytes: int
    line: int
    file: UserText


@dataclass
class Snapshot:
    """The state of a stream that is not in its events."""

    steps: int = 0
    write_error: int = 0
    surge: Optional[Surge] = None
    damaged_lines: int = 0
    was_growing: bool = False  # the job was still running

    @classmethod
    def of(cls, stream: Stream) -> "Snapshot":
        progress = stream.progress
        surge = None
        if progress.surge:
            size, line, file = progress.surge
            surge = Surge(size, line, UserText(file))
        was_growing = isinstance(stream, SharedStream) and stream.was_growing
        return cls(progress.steps, progress.write_error, surge, stream.damaged_lines, was_growing)

    def restore(self, opened: Opened, events: List[Event], damaged: int) -> SharedStream:
        """Return a stream that has these events and this snapshot's state."""
        surge = (self.surge.bytes, self.surge.line, self.surge.file) if self.surge else None
        progress = AgentProgress(self.steps, write_error=self.write_error, surge=surge)
        damaged += self.damaged_lines
        return SharedStream(opened, events, damaged, progress, self.was_growing)
