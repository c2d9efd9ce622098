"""Describes places in the user's source, and completes those that the agent recorded."""

import dataclasses
import functools
import typing
from collections.abc import Iterator
from typing import Any

from tfleak.recording.events import Frame, UserText
from tfleak.recording.events.common import LONGEST_SOURCE
from tfleak.recording.streams import Stream
from tfleak.source.index import SourceFile, Sources


def frame_at(file: SourceFile, line: int, function: str = "") -> Frame:
    """Return the Frame that describes a line of a file."""
    text = UserText(file.text_of_line(line)[:LONGEST_SOURCE])
    in_string = True if file.begins_in_string(line) else None
    return Frame(UserText(file.path), line, UserText(function), text, in_string)


def mark_lines_in_strings(stream: Stream, sources: Sources) -> None:
    """Clear `in_string` in each Frame whose line does not begin inside a string literal.

    Redaction drops the text of such a line, since one line does not show that it is a string. The
    agent cannot tell, so it sets the flag in every Frame of a file that it has copied.
    """
    for event in stream.events:
        for frame in _frames_in(event):
            if frame.file in sources and not sources.file(frame.file).begins_in_string(frame.line):
                frame.in_string = None


def _frames_in(record: Any) -> Iterator[Frame]:
    if isinstance(record, Frame):
        yield record
    elif isinstance(record, list):
        for member in record:
            yield from _frames_in(member)
    else:
        for name in _fields_with_frames(record.__class__):
            yield from _frames_in(getattr(record, name))


@functools.cache
def _fields_with_frames(kind: Any) -> list[str]:
    if not dataclasses.is_dataclass(kind):
        return []
    return [field.name for field in dataclasses.fields(kind) if _can_hold_frame(field.type)]


def _can_hold_frame(hint: Any) -> bool:
    if hint is Frame or _fields_with_frames(hint):
        return True
    return any(_can_hold_frame(argument) for argument in typing.get_args(hint))
