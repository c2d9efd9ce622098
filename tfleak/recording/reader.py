"""Reads a recording's streams back into events."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import typing
from typing import Any, Callable, Union

from tfleak.recording import parts, status_file
from tfleak.recording.events import FORMAT_VERSION, Event, Launch, Opened
from tfleak.recording.snapshot import SharedStream, Snapshot
from tfleak.recording.streams import Recording, Stream

_EVENT_TYPES = {kind.__name__: kind for kind in (*Event.__args__, Snapshot)}  # type: ignore[attr-defined]
_DECODING_ERRORS = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
_READ_ATTEMPTS = 3
_MAX_MAGNITUDE = 1e30  # no measurement is this large, so such a number is damage
_LINES_UP_TO_LAUNCH = 4  # it follows Opened, and Thinned if the stream has that


class RecordingError(Exception):
    """The folder is not a recording that this version can read."""


def read_recording(folder: str) -> Recording:
    """Read a folder's streams, oldest first. Raise RecordingError if none is readable."""
    try:
        found = [_read_stream(stem) for stem in parts.list_streams(folder)]
    except PermissionError as error:
        raise RecordingError(
            f"cannot read {error.filename}: a recording is not redacted, so only its owner can."
            " They can share it with `tfleak bundle`"
        ) from error
    except OSError as error:
        raise RecordingError(f"cannot read {error.filename}: {error.strerror}") from error
    streams = sorted((stream for stream in found if stream), key=lambda stream: stream.opened.time)
    if not streams:
        raise RecordingError(f"{folder} holds no readable recording")
    is_growing = any(isinstance(stream, SharedStream) and stream.was_growing for stream in streams)
    return Recording(streams, is_growing)


def _read_lines(stem: str) -> list[bytes]:
    """Return a stream's lines. Retry, as the supervisor may thin or drop it during the read."""
    for _ in range(_READ_ATTEMPTS):
        numbers = parts.list_streams(os.path.dirname(stem)).get(stem)
        if numbers is None:
            return []
        with contextlib.suppress(FileNotFoundError):
            return parts.read_lines(stem, numbers)
    return []


def _read_stream(stem: str) -> Stream | None:
    """Read a stream and count its damaged lines. Return None if it has no Opened event."""
    events: list[Event] = []
    damaged = 0
    snapshot = None
    for line in _read_lines(stem):
        try:
            event = _decode(json.loads(line))
        except RecordingError as error:
            raise RecordingError(f"{parts.part_path(stem, 0)} {error}") from None
        except _DECODING_ERRORS:
            damaged += 1
            continue
        if isinstance(event, Snapshot):
            snapshot = event
        elif event is not None:
            events.append(event)
    if not events or not isinstance(events[0], Opened):
        return None
    if snapshot:
        return snapshot.restore(events[0], events[1:], damaged)
    progress = status_file.read(stem + status_file.SUFFIX)
    return Stream(events[0], events[1:], damaged, progress or status_file.AgentProgress())


def read_launch(folder: str) -> Launch | None:
    """Return the Launch event cheaply, by reading only the first lines of a supervisor's stream."""
    with contextlib.suppress(OSError, RecordingError, *_DECODING_ERRORS):
        for stem in parts.list_streams(folder):
            if not os.path.basename(stem).startswith("supervisor-"):
                continue
            with open(parts.part_path(stem, 0), "rb") as file:
                for line in itertools.islice(file, _LINES_UP_TO_LAUNCH):
                    event = _decode(json.loads(line))
                    if isinstance(event, Launch):
                        return event
    return None


def check_line(line: bytes, is_first: bool) -> None:
    """Raise ValueError, with the reason, unless the line is a whole and valid event.

    This is stricter than reading. It is for a bundle's streams, which no kill can have cut short.
    """
    try:
        event = _decode(_strict_json(line.decode()))
    except _DECODING_ERRORS:
        raise ValueError("is not a valid event") from None
    if not line.endswith(b"\n"):
        raise ValueError("is cut short")
    if is_first != isinstance(event, Opened):
        raise ValueError("is out of place")


def _decode(fields: Any) -> Event | Snapshot | None:
    """Turn a line's JSON into an event. Return None for an unknown type of event."""
    kind = _EVENT_TYPES.get(fields["event"])
    if kind is Opened and fields["format"] > FORMAT_VERSION:
        raise RecordingError(
            f"is in format {fields['format']}, and this tfleak reads formats up to "
            f"{FORMAT_VERSION}. Upgrade tfleak."
        )
    if kind is None:  # a later release may add events
        return None
    event: Event | Snapshot = _decoder(kind)(fields)
    return event


def _parse_finite_float(text: str) -> float:
    number = float(text)
    if not abs(number) < _MAX_MAGNITUDE:  # `>=` would let NaN through
        raise ValueError(text)
    return number


_strict_json = json.JSONDecoder(
    parse_float=_parse_finite_float, parse_constant=_parse_finite_float
).decode


@functools.lru_cache(maxsize=None)
def _decoder(hint: Any) -> Callable[[Any], Any]:
    """Return a function that turns JSON into a value of this type, or raises TypeError."""
    hint = getattr(hint, "__supertype__", hint)  # unwraps a NewType
    origin = getattr(hint, "__origin__", None)
    if origin is Union:  # the events' only unions are Optional
        decode_value = _decoder(hint.__args__[0])
        return lambda value: None if value is None else decode_value(value)
    if origin is list:
        decode_item = _decoder(hint.__args__[0])
        return lambda values: [decode_item(value) for value in _require_type(list, values)]
    if origin is dict:
        decode_entry = _decoder(hint.__args__[1])
        return lambda values: {key: decode_entry(value) for key, value in values.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record_decoder(hint)
    return functools.partial(_require_type, (int, float) if hint is float else hint)


def _record_decoder(kind: type) -> Callable[[Any], Any]:
    """Return a function that builds this dataclass from JSON, ignoring unknown fields."""
    hints = typing.get_type_hints(kind)
    decoders = {name: _decoder(hint) for name, hint in hints.items()}
    # The writer leaves out None.
    optional_fields = {name: None for name, hint in hints.items() if hint == Union[hint, None]}

    def decode(fields: dict[str, Any]) -> Any:
        known = {name: decoders[name](value) for name, value in fields.items() if name in decoders}
        return kind(**{**optional_fields, **known})

    return decode


def _require_type(expected: Any, value: Any) -> Any:
    if not isinstance(value, expected):
        raise TypeError(value)
    return value
