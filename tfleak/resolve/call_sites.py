"""Completes the places in the user's source that the agent recorded, and finds calls there."""

import dataclasses
import functools
import typing
from collections.abc import Iterator
from typing import Any

from tfleak.recording.events import (
    Call,
    Deleted,
    Event,
    Frame,
    Handled,
    Note,
    Remedy,
    Stage,
    UserText,
    raw,
)
from tfleak.recording.events.common import LONGEST_SOURCE
from tfleak.recording.streams import Stream
from tfleak.source import calls
from tfleak.source.calls import NamedCall
from tfleak.source.index import SourceFile, Sources

_REMEDIES = {"collect": "gc.collect", "malloc_trim": "malloc_trim"}  # by the called name
_MAX_ASSIGNING_LINES = 40
_EDITED = (
    "A file has changed since the job began, so its lines are given by their old numbers, with no"
    " source."
)


def frame_at(file: SourceFile, line: int, function: str = "") -> Frame:
    """Return the Frame that describes a line of a file."""
    text = UserText(file.text_of_line(line)[:LONGEST_SOURCE])
    in_string = True if file.begins_in_string(line) else None
    return Frame(UserText(file.path), line, UserText(function), text, in_string)


def drop_edited_files(stream: Stream, sources: Sources) -> None:
    """Forget the text of each file that no longer has the names where the job's code has them."""
    for loaded in stream.all(raw.LoadedCode):
        file = sources.file(loaded.file)
        for line, name in zip(loaded.lines, loaded.names, strict=True):
            if _is_written_in_source(name) and not calls.has_name_near(file, line, name):
                sources.drop(loaded.file)
                stream.events.append(Note(_EDITED, UserText(loaded.file)))
                break


def _is_written_in_source(name: str) -> bool:
    """Return False for a name that the compiler may have added or mangled."""
    return name.isidentifier() and "__" not in name and name != "AssertionError"


def complete_frames(stream: Stream, sources: Sources) -> None:
    """Give each Frame its line's text, and say whether that line begins inside a string literal.

    Redaction drops the text of such a line, since one line does not show that it is a string. The
    agent cannot tell, so it sets the flag in every Frame of a file that it has copied.
    """
    for frame in records_in(stream.events, Frame):
        if frame.file in sources:
            complete = frame_at(sources.file(frame.file), frame.line)
            # A line that differs is from an earlier text of a notebook's cell, and keeps its flag.
            if frame.source in ("", complete.source):
                frame.source, frame.in_string = complete.source, complete.in_string


def place_calls(stream: Stream, sources: Sources) -> None:
    """Move each Call's first frame to the line on which the called name stands."""
    for call in records_in(stream.events, Call):
        lookups, call.lookups = call.lookups, None
        if lookups and call.frames and call.frames[0].file in sources:
            frame = call.frames[0]
            file = sources.file(frame.file)
            is_in_lambda = frame.function == "<lambda>"
            line = calls.line_of_call(file, frame.line, lookups.name, is_in_lambda, lookups.lines)
            call.frames[0] = frame_at(file, line, frame.function)


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """A statement that may have built a dataset."""

    file: SourceFile
    calls: tuple[NamedCall, ...]

    def has(self, name: str) -> bool:
        return any(call.name == name for call in self.calls)


def place_adopted_stages(stream: Stream, sources: Sources) -> None:
    """Move each adopted stage to the one statement of the running files that can have built it.

    If there is not exactly one, the stage stays at the lines that were running when it was adopted.
    """
    stages = {stage.id: stage for stage in stream.all(Stage)}
    # The calls that precede each stage in its statement. They are the likeliest to be its inputs.
    preceding: dict[int | None, _Candidate | None] = {}
    for adopted in stream.all(raw.AdoptedStage):
        stage = stages.get(adopted.stage)
        chain = preceding[adopted.stage] = preceding.get(adopted.downstream)
        if stage is None:
            continue
        name, *input_methods = adopted.methods
        if chain and chain.has(name):
            candidates = [chain]
        else:
            candidates = _statements_calling(name, stage.call.frames, sources)
        for method in input_methods:
            candidates = [found for found in candidates if found.has(method)] or candidates
        if len(candidates) == 1:
            [found] = candidates
            position = max(at for at, call in enumerate(found.calls) if call.name == name)
            stage.call.frames = [frame_at(found.file, found.calls[position].line)]
            preceding[adopted.stage] = _Candidate(found.file, found.calls[:position])


def _statements_calling(name: str, running: list[Frame], sources: Sources) -> list[_Candidate]:
    candidates = []
    for path in dict.fromkeys(frame.file for frame in running):
        file = sources.file(path)
        candidates += [_Candidate(file, chain.calls) for chain in calls.chains_calling(file, name)]
    return candidates


def find_cleanups(stream: Stream, sources: Sources) -> None:
    """Add a Deleted for each variable that was cleared, and a Remedy for each such call."""
    running: dict[str, set[int]] = {}
    for function in stream.all(raw.RunningFunction):
        running.setdefault(function.file, set()).add(function.line)
    events: list[Event] = []
    for event in stream.events:
        events.append(event)
        if isinstance(event, raw.RunningFunction) and event.file in running:
            events += _remedies_in(sources.file(event.file), running.pop(event.file))
        elif isinstance(event, raw.ClearedVariable):
            file = sources.file(event.file)
            assigned = calls.lines_assigning(file, event.name, before=event.line)
            if assigned:
                frame = frame_at(file, event.line, event.function)
                name = UserText(event.name)
                events.append(Deleted(name, frame, assigned[-_MAX_ASSIGNING_LINES:]))
    stream.events = events


def _remedies_in(file: SourceFile, running: set[int]) -> Iterator[Remedy]:
    for called, remedy in _REMEDIES.items():
        for line in calls.reachable_lines_calling(file, called, running):
            if remedy in file.text_of_line(line):
                yield Remedy(remedy, frame_at(file, line))


def count_handlers_loop_bytes(stream: Stream, sources: Sources) -> None:
    """Fill in how many of each handler's bytes were allocated inside a loop of the user's."""
    accounts_in_loops = set()
    for path in stream.all(raw.AllocationPath):
        for file, line in zip(path.files, path.lines, strict=True):
            if calls.is_in_loop(sources.file(file), line):
                accounts_in_loops.add(str(path.account_id))
    latest: dict[int, Handled] = {}
    for event in stream.events:
        if isinstance(event, Handled):
            latest[event.handler] = event
        elif isinstance(event, raw.HandlerAllocations) and event.handler in latest:
            in_loops = accounts_in_loops.intersection(event.bytes)
            latest[event.handler].allocated_in_loop = sum(event.bytes[key] for key in in_loops)


def records_in(holder: Any, kind: Any) -> Iterator[Any]:
    """Yield every record of this kind in an event or a list of events, however deeply nested."""
    if isinstance(holder, kind):
        yield holder
    elif isinstance(holder, list):
        for member in holder:
            yield from records_in(member, kind)
    else:
        for name in _fields_holding(holder.__class__, kind):
            yield from records_in(getattr(holder, name), kind)


@functools.cache
def _fields_holding(holder: Any, kind: Any) -> list[str]:
    if not dataclasses.is_dataclass(holder):
        return []
    return [field.name for field in dataclasses.fields(holder) if _can_hold(field.type, kind)]


def _can_hold(hint: Any, kind: Any) -> bool:
    if hint is kind or _fields_holding(hint, kind):
        return True
    return any(_can_hold(argument, kind) for argument in typing.get_args(hint))
