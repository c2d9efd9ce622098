"""Notices a gradient tape that has been recording for a long time."""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType
from typing import Any

from tfleak.agent.python import frames
from tfleak.recording.events import Event, OpenTape, Sample

_MOST_WATCHED = 64
_SAMPLES_TO_BE_OLD = 4


@dataclass
class _Tape:
    """Times are counted in samples."""

    place: tuple[str, int, str]
    since: int
    paused_at: int | None = None
    longest_pause: int | None = None  # once it has been resumed


class Tapes:
    """A tape that is paused and resumed, or entered again, keeps all that it has recorded."""

    def __init__(self) -> None:
        self._tapes: dict[int, _Tape] = {}  # by id, in the order of opening
        self._samples = 0
        self._reported: _Tape | None = None

    def opening(self, tape: Any, start: FrameType) -> None:
        known = self._tapes.get(id(tape))
        if known and tape._tape is not None:
            paused = self._samples - (known.paused_at or self._samples)
            known.paused_at, known.longest_pause = None, max(known.longest_pause or 0, paused)
            return
        self._tapes.pop(id(tape), None)
        if len(self._tapes) >= _MOST_WATCHED:
            self._tapes = {
                id: each for id, each in list(self._tapes.items()) if self._is_live(each)
            }
        caller = frames.nearest_users(start)
        if caller and len(self._tapes) < _MOST_WATCHED:
            place = (caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
            self._tapes[id(tape)] = _Tape(place, self._samples)

    def closing(self, tape: Any) -> None:
        known = self._tapes.get(id(tape))
        if known:
            known.paused_at = self._samples

    def events(self, _: Sample) -> list[Event]:
        self._samples += 1
        oldest = next(filter(self._is_live, list(self._tapes.values())), None)
        if oldest and self._samples - oldest.since < _SAMPLES_TO_BE_OLD:
            oldest = None
        if oldest is self._reported:
            return []
        self._reported = oldest
        return [OpenTape(frames.describe(*oldest.place) if oldest else None)]

    def _is_live(self, tape: _Tape) -> bool:
        if tape.paused_at is None:
            return True
        return (
            tape.longest_pause is not None
            and self._samples - tape.paused_at <= 2 * tape.longest_pause + 2
        )
