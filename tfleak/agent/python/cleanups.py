"""Notices what the job's own code does to free memory: `del`, `gc.collect()`, `malloc_trim`."""

from __future__ import annotations

from types import FrameType
from typing import Hashable, Iterator

from tfleak.agent.python import frames, source, variables
from tfleak.recording.events import Deleted, Event, Remedy, UserText

_MOST = 500
_REMEDIES = {"collect": "gc.collect", "malloc_trim": "malloc_trim"}


class Cleanups:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def new(self, innermost: FrameType | None) -> list[Event]:
        found: list[Event] = []
        for frame in frames.outward(innermost):
            if frames.owner(frame) == frames.USER and len(self._seen) < _MOST:
                found += self._remedies(frame.f_code.co_filename, frame.f_code.co_firstlineno)
                found += self._deletions(frame)
        return found

    def _remedies(self, file: str, running: int) -> Iterator[Remedy]:
        if (file, running) not in self._seen:
            self._seen.add((file, running))
            for name, line in source.reachable_calls_in(file, running):
                place = frames.describe(file, line, "") if name in _REMEDIES else None
                if (
                    place
                    and _REMEDIES[name] in place.source
                    and (file, line, name) not in self._seen
                ):
                    self._seen.add((file, line, name))
                    yield Remedy(_REMEDIES[name], place)

    def _deletions(self, frame: FrameType) -> Iterator[Deleted]:
        code = frame.f_code
        for deletion in source.deletions_in(frame):
            key = (code.co_filename, deletion.line, deletion.name)
            passed = key not in self._seen and deletion.line < (frame.f_lineno or 0)
            if passed and variables.read(frame, deletion.name) is None:
                self._seen.add(key)
                place = frames.describe(code.co_filename, deletion.line, code.co_name)
                yield Deleted(UserText(deletion.name), place, list(deletion.assigned))
