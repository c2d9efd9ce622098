"""Counts, for each place in the user's code, the things that leak when a loop repeats them."""

from __future__ import annotations

import weakref
from collections import Counter
from types import FrameType
from typing import Any, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.python import calls, frames
from tfleak.recording.events import Activity, Census, Event, OpCounts, Sample, UserText

_MAX_PLACES, _PATH_DEPTH = 1000, 4


class Activities:
    def __init__(self, journal: Journal, object_counter: ObjectCounter) -> None:
        self._journal = journal
        self._object_counter = object_counter
        self._ids: dict[Hashable, int] = {}
        self._ops: dict[int, Counter[str]] = {}
        self._with_new_ops: set[int] = set()
        self.kinds: set[str] = set()

    def count(
        self,
        kind: str,
        start: FrameType,
        thing: Any = None,
        apart: Hashable = None,
        capacity: int | None = None,
        name: str = "",
    ) -> int | None:
        """Returns the activity's id. `thing` is counted for as long as it exists."""
        path: list[tuple[str, int, str]] = []
        called: list[FrameType] = []
        for frame in frames.outward(start):
            owner = frames.owner(frame)
            if owner == frames.USER:
                path.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
                if len(path) == _PATH_DEPTH:
                    break
            elif not path and owner != frames.PYTHON:
                called.append(frame)
        key = (kind, apart, name, *path)
        if key not in self._ids:
            if not path or len(self._ids) >= _MAX_PLACES:
                return None
            self._ids[key] = self._journal.new_id()
            self.kinds.add(kind)
            described = [frames.describe(*place) for place in path]
            entry = UserText(name or calls.entry_name(called))
            traced = (f for f in called if frames.true_owner(f) == frames.USER)
            written = next((frames.describe(*frames.origin(frame)) for frame in traced), None)
            activity = Activity(self._ids[key], kind, described, entry, capacity, written)
            self._journal.define(activity)
        self._object_counter.add(thing, self._ids[key])
        return self._ids[key]

    def count_op(self, op_type: str, start: FrameType) -> None:
        activity = self.count("graph-op", start)
        if activity:
            self._ops.setdefault(activity, Counter())[op_type] += 1
            self._with_new_ops.add(activity)

    def events(self, _: Sample) -> list[Event]:
        changed: list[Event] = []
        while self._with_new_ops:
            activity = self._with_new_ops.pop()
            counts = Counter(dict(self._ops[activity])).most_common(8)
            changed.append(OpCounts(activity, dict(counts)))
        return changed


_MAX_WATCHED = 50_000


class ObjectCounter:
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
