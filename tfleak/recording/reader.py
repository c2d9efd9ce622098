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

from tfleak.recording import board, parts
from tfleak.recording.events import FORMAT_VERSION, Event, Launch, Opened
from tfleak.recording.snapshot import SharedStream, Snapshot
from tfleak.recording.streams import Recording, Stream

_EVENT_TYPES = {kind.__name__: kind for kind in (*Event.__args__, Snapshot)}  # type: ignore[attr-defined]
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


class RecordingError(Exception):
    """The folder is not a recording that this version can read."""


def read_recording(folder: str) -> Recording:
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
    return Recording(streams, any(isinstance(s, SharedStream) and s.was_growing for s in streams))


def _lines_of(stem: str) -> list[bytes]:
    """While the job runs, the supervisor may thin the stream or drop it."""
    for _ in range(3):
        numbers = parts.list_streams(os.path.dirname(stem)).get(stem)
        with contextlib.suppress(FileNotFoundError):
            return [] if numbers is None else parts.read_lines(stem, numbers)
    return []


def _read_stream(stem: str) -> Stream | None:
    events: list[Event] = []
    damaged, snapshot = 0, None
    for line in _lines_of(stem):
        try:
            event = _decode(json.loads(line))
        except RecordingError as error:
            raise RecordingError(f"{parts.part_path(stem, 0)} {error}") from None
        except _DAMAGE:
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
    progress = board.read(stem + board.SUFFIX)
    return Stream(events[0], events[1:], damaged, progress or board.Progress())


def read_launch(folder: str) -> Launch | None:
    """Without the cost of reading the rest. It is among a supervisor's first lines."""
    with contextlib.suppress(OSError, RecordingError, *_DAMAGE):
        for stem in parts.list_streams(folder):
            if os.path.basename(stem).startswith("supervisor-"):
                with open(parts.part_path(stem, 0), "rb") as file:
                    for line in itertools.islice(file, 4):
                        event = _decode(json.loads(line))
                        if isinstance(event, Launch):
                            return event
    return None


def check_line(line: bytes, is_first: bool) -> None:
    """For a stream that no kill can have torn. Raises ValueError, which says what is wrong."""
    try:
        event = _decode(_strict_json(line.decode()))
    except _DAMAGE:
        raise ValueError("is not a valid event") from None
    if not line.endswith(b"\n"):
        raise ValueError("is cut short")
    if is_first != isinstance(event, Opened):
        raise ValueError("is out of place")


def _decode(fields: Any) -> Event | Snapshot | None:
    kind = _EVENT_TYPES.get(fields["event"])
    if kind is Opened and fields["format"] > FORMAT_VERSION:
        raise RecordingError(
            f"is in format {fields['format']}, and this tfleak reads formats up to "
            f"{FORMAT_VERSION}. Upgrade tfleak."
        )
    return _decoder(kind)(fields) if kind else None  # a later release may add events


def _finite(text: str) -> float:
    if not abs(float(text)) < 1e30:
        raise ValueError(text)
    return float(text)


_strict_json = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


@functools.lru_cache(maxsize=None)
def _decoder(hint: Any) -> Callable[[Any], Any]:
    """A function that turns JSON into a value of this type, or raises TypeError."""
    hint = getattr(hint, "__supertype__", hint)
    origin = getattr(hint, "__origin__", None)
    if origin is Union:
        present = _decoder(hint.__args__[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _decoder(hint.__args__[0])
        return lambda values: [item(value) for value in _checked(list, values)]
    if origin is dict:
        entry = _decoder(hint.__args__[1])
        return lambda values: {key: entry(value) for key, value in values.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record_decoder(hint)
    return functools.partial(_checked, (int, float) if hint is float else hint)


def _record_decoder(kind: type) -> Callable[[Any], Any]:
    hints = typing.get_type_hints(kind)
    decoders = {name: _decoder(hint) for name, hint in hints.items()}
    # The writer leaves out None.
    absent = {name: None for name, hint in hints.items() if hint == Union[hint, None]}

    def decode(fields: dict[str, Any]) -> Any:
        known = {name: decoders[name](value) for name, value in fields.items() if name in decoders}
        return kind(**{**absent, **known})

    return decode


def _checked(expected: Any, value: Any) -> Any:
    if not isinstance(value, expected):
        raise TypeError(value)
    return value
