"""A recording in memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar

from tfleak.recording.events import Event, Launch, Opened
from tfleak.recording.status_file import AgentProgress

E = TypeVar("E")


@dataclass
class Stream:
    """The events that one process wrote, in order."""

    opened: Opened
    events: list[Event]
    damaged_lines: int = 0
    progress: AgentProgress = field(
        default_factory=AgentProgress
    )  # ahead of its last sample after a kill

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def last(self, kind: type[E]) -> E | None:
        for event in reversed(self.events):
            if isinstance(event, kind):
                return event
        return None


@dataclass
class Recording:
    """The streams of one run's processes."""

    streams: list[Stream]
    is_growing: bool = False  # the job is still running
    # The agents' copies of source files, by path, which `resolve` takes out of the streams. They
    # are not redacted, and no shared form of a recording has them.
    source_texts: dict[str, str] = field(default_factory=dict)
    # The paths whose copy may not be what ran, because the file was written while the job ran.
    changed_files: set[str] = field(default_factory=set)

    @property
    def agents(self) -> list[Stream]:
        return [stream for stream in self.streams if stream.opened.role == "agent"]

    @property
    def launch(self) -> Launch | None:
        return self.last(Launch)

    def all(self, kind: type[E]) -> list[E]:
        return [event for stream in self.streams for event in stream.all(kind)]

    def last(self, kind: type[E]) -> E | None:
        """Return the last event of this type in the last stream that has one."""
        for stream in reversed(self.streams):
            event = stream.last(kind)
            if event is not None:
                return event
        return None
