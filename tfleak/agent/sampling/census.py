"""Counts what the job makes, such as datasets, and how many still exist, keeping none alive."""

from __future__ import annotations

import weakref
from typing import Any

from tfleak.recording.events import Census, Event, Sample

_MAX_WATCHED = 50_000


class CensusTaker:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._counts: dict[int, list[int]] = {}
        self._changed: set[int] = set()

    def add(self, thing: Any, subject: int) -> None:
        """Count `thing` under `subject` for as long as it exists. None counts only as made."""
        counts = self._counts.setdefault(subject, [0, 0])
        counts[0] += 1
        self._changed.add(subject)
        key = id(thing)
        if thing is None or len(self._watched) >= _MAX_WATCHED or key in self._watched:
            return

        self._watched[key] = (weakref.ref(thing, lambda _: self._forget(key)), subject)
        counts[1] += 1

    def remove(self, thing: Any) -> None:
        """It still exists, but has let go of its memory."""
        self._forget(id(thing))

    def _forget(self, key: int) -> None:
        watched = self._watched.pop(key, None)
        if watched:
            self._counts[watched[1]][1] -= 1
            self._changed.add(watched[1])

    def subject_of(self, thing: Any) -> int | None:
        watched = self._watched.get(id(thing))
        return watched[1] if watched else None

    def events(self, _: Sample) -> list[Event]:
        changed: list[Event] = []
        while self._changed:  # not a loop over the set: `_forget` can run at any moment
            subject = self._changed.pop()
            changed.append(Census(subject, *self._counts[subject]))
        return changed

    def report_all_again(self) -> None:
        self._changed.update(self._counts)
