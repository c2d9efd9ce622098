"""Counts, for each place in the user's code, the things that leak when a loop repeats them."""

from __future__ import annotations

import weakref
from collections import Counter
from types import FrameType
from typing import Any, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.python import calls, frames, library_paths
from tfleak.recording.events import (
    Activity,
    Census,
    Event,
    Frame,
    LibraryPath,
    OpCounts,
    Sample,
    UserText,
)
from tfleak.recording.events.kinds import ActivityKind
from tfleak.recording.writer import now

_MAX_ACTIVITIES = 1000
_PATH_DEPTH = 4
_OP_TYPES_WRITTEN = 8
_MAX_WATCHED_OBJECTS = 50_000
# A subject's objects are piling up if this many exist, and that many show where they are kept.
_PILE = 4


class _Counts:
    def __init__(self) -> None:
        self.made = 0
        self.alive = 0


class ObjectCounter:
    """Counts the objects that the job makes, such as datasets, and how many of them still exist.

    Each is counted under a subject, which is the id of the Node, Consumer or Activity that
    describes where it was made. A subject's two counts are written as a Census. No object is kept
    alive.
    """

    def __init__(self) -> None:
        self._watched: dict[int, tuple[weakref.ref[Any], int]] = {}  # by id: a reference, a subject
        self._counts: dict[int, _Counts] = {}
        self._changed: set[int] = set()

    def add(self, thing: Any, subject: int) -> None:
        """Count `thing` under `subject` for as long as it exists. None counts only as made."""
        counts = self._counts.get(subject) or self._counts.setdefault(subject, _Counts())
        counts.made += 1
        self._changed.add(subject)
        key = id(thing)
        if thing is None or len(self._watched) >= _MAX_WATCHED_OBJECTS or key in self._watched:
            return
        self._watched[key] = (weakref.ref(thing, lambda _: self._forget(key)), subject)
        counts.alive += 1

    def remove(self, thing: Any) -> None:
        """Stop counting an object that still exists but has released its memory."""
        self._forget(id(thing))

    def _forget(self, key: int) -> None:
        watched = self._watched.pop(key, None)
        if watched:
            _, subject = watched
            self._counts[subject].alive -= 1
            self._changed.add(subject)

    def subject_of(self, thing: Any) -> int | None:
        """Return the subject under which an object is counted, or None if it is not."""
        watched = self._watched.get(id(thing))
        return watched[1] if watched else None

    def piling_up(self) -> list[Any]:
        """Return the oldest few objects of each subject that has several. Do not keep them."""
        taken: Counter[int] = Counter()
        things = []
        for reference, subject in list(self._watched.values()):
            if self._counts[subject].alive >= _PILE and taken[subject] < _PILE:
                taken[subject] += 1
                things.append(reference())
        return things

    def events(self, _: Sample) -> list[Event]:
        """Return an event for each subject whose counts have changed since the last call."""
        changed: list[Event] = []
        while self._changed:  # a `for` loop would fail, because `_forget` can run at any moment
            subject = self._changed.pop()
            counts = self._counts[subject]
            changed.append(Census(subject, counts.made, counts.alive))
        return changed

    def report_all_again(self) -> None:
        self._changed.update(self._counts)


class Activities:
    """Counts activities. An activity is one kind of work, such as tracing, on one call path."""

    def __init__(self, journal: Journal, object_counter: ObjectCounter) -> None:
        self._journal = journal
        self._object_counter = object_counter
        self._ids: dict[Hashable, int] = {}
        self._ops: dict[int, Counter[str]] = {}
        self._with_new_ops: set[int] = set()
        self._library_paths = library_paths.CommonestPaths()
        self.process_started_at: float | None = None  # the job's latest child

    def count(
        self,
        kind: ActivityKind,
        start: FrameType,
        thing: Any = None,
        apart: Hashable = None,
        capacity: int | None = None,
        name: str = "",
    ) -> int | None:
        """Count one occurrence on the call path to `start`, and return the activity's id.

        `thing` is counted for as long as it exists. Different values of `apart` make different
        activities of one path. Return None if no frame is the user's, or there are too many.
        """
        path, called = _split_stack(start)
        key = (kind, apart, name, *path)
        if key not in self._ids:
            if not path or len(self._ids) >= _MAX_ACTIVITIES:
                return None
            self._ids[key] = self._journal.new_id()
            described = [frames.describe(*place) for place in path]
            entry = UserText(name or calls.entry_name(called))
            written = _line_behind_autograph(called)
            activity = Activity(self._ids[key], kind, described, entry, capacity, written)
            self._journal.define(activity)
        if kind == "process":
            self.process_started_at = now()
        self._object_counter.add(thing, self._ids[key])
        self._count_library_path(self._ids[key], start)
        return self._ids[key]

    def _count_library_path(self, activity: int, start: FrameType) -> None:
        """Count the path below the user's line, and write it if it has become the commonest."""
        below = library_paths.frames_below_user(start)
        if below and self._library_paths.takes_lead(activity, library_paths.key_of(below)):
            self._journal.define(LibraryPath(activity, library_paths.describe(below)))

    def count_op(self, op_type: str, start: FrameType, graph: Any) -> None:
        """Count an op that has been added to a graph. The graph is counted with its first op."""
        activity = self.count("graph-op", start, graph)
        if activity:
            self._ops.setdefault(activity, Counter())[op_type] += 1
            self._with_new_ops.add(activity)

    def events(self, _: Sample) -> list[Event]:
        """Return the commonest types of op for each activity that has added ops to a graph."""
        changed: list[Event] = []
        while self._with_new_ops:
            activity = self._with_new_ops.pop()
            counts = Counter(dict(self._ops[activity])).most_common(_OP_TYPES_WRITTEN)
            changed.append(OpCounts(activity, dict(counts)))
        return changed


def _split_stack(start: FrameType) -> tuple[list[tuple[str, int, str]], list[FrameType]]:
    """Return the user's call path, and the frames of libraries that its innermost line called.

    Both are innermost first. The path is a list of (file, line, function).
    """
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
    return path, called


def _line_behind_autograph(called: list[FrameType]) -> Frame | None:
    """Return the user's line from which AutoGraph generated one of these frames, if it did."""
    for frame in called:
        if frames.original_owner(frame) == frames.USER:
            return frames.describe(*frames.origin(frame))
    return None
