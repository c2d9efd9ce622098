"""Completes each library's frame with the conditions that guard its line, and with its values."""

from collections.abc import Iterable, Mapping

from tfleak.recording.events import (
    Activity,
    Call,
    Frame,
    FunctionCreation,
    Guard,
    Keeper,
    LibraryFrame,
    LibraryPath,
    LibraryStore,
    Line,
    NamedValue,
    UserText,
)
from tfleak.recording.events.common import LONGEST_SOURCE, UNRECORDED_STRING
from tfleak.recording.events.raw import KeeperFacts
from tfleak.recording.streams import Stream
from tfleak.resolve.call_sites import frame_at, records_in
from tfleak.source import containers, guards
from tfleak.source.index import Sources

_MAX_GUARDS = 3
_MAX_VALUES = 6  # in each list


def find_library_stores(stream: Stream, sources: Sources) -> None:
    """Add a LibraryStore for each keeper that a library adds to, and the user's code does not."""
    paths: dict[str, list[LibraryFrame]] = {}
    for event in stream.all(LibraryPath):
        paths.setdefault(str(event.subject), []).extend(event.path)
    names = {facts.keeper: facts.name for facts in stream.all(KeeperFacts)}
    latest = {keeper.id: keeper for keeper in stream.all(Keeper)}
    for keeper in latest.values():
        name = names.get(keeper.id)
        if name and keeper.items and keeper.lines and not keeper.stores:
            largest_line = max(keeper.lines, key=keeper.lines.__getitem__)
            store = _find_store(name, paths.get(largest_line, ()), sources)
            if store:
                stream.events.append(LibraryStore(keeper.id, store))


def _find_store(name: str, path: Iterable[LibraryFrame], sources: Sources) -> LibraryFrame | None:
    """Return the line that adds to a container, if the files on a path have just one."""
    packages = {record.frame.file: record.package for record in path}
    stores = []
    for file_name, package in packages.items():
        file = sources.file(file_name)
        for line in containers.find_uses(file, name).stores:
            stores.append(LibraryFrame(package, frame_at(file, line), recorded_values={}))
    return stores[0] if len(stores) == 1 else None


def complete_library_paths(stream: Stream, sources: Sources) -> None:
    """Fill in the guards, values and loop of each LibraryFrame."""
    for call in records_in(stream.events, Call):
        if call.library_path and call.library_path[0].frame.file in sources:
            frame = call.library_path[0].frame
            file = sources.file(frame.file)
            line = guards.line_of_method(file, frame.line, call.name)
            call.library_path[0].frame = frame_at(file, line, frame.function)
    for record in records_in(stream.events, LibraryFrame):
        values, record.recorded_values = record.recorded_values, None
        if values is not None:
            _complete(record, values, sources)
    _find_loops(stream, sources)


def _find_loops(stream: Stream, sources: Sources) -> None:
    """Mark the loops on each path that the user's code runs outside any loop of its own."""
    frames = {activity.id: activity.frames for activity in stream.all(Activity)}
    frames.update({line.id: line.frames for line in stream.all(Line)})
    for event in stream.all(LibraryPath):
        _mark_loops(frames.get(event.subject, []), event.path, sources)
    for creation in stream.all(FunctionCreation):
        _mark_loops(creation.call.frames, creation.call.library_path or [], sources)


def _mark_loops(users: list[Frame], path: list[LibraryFrame], sources: Sources) -> None:
    def loop_line(frame: Frame) -> int | None:
        return guards.read_line(sources.file(frame.file), frame.line).loop_line

    if path and users and not any(map(loop_line, users)):
        for record in path:
            record.loop_line = loop_line(record.frame)


def _complete(record: LibraryFrame, values: Mapping[str, UserText], sources: Sources) -> None:
    reading = guards.read_line(sources.file(record.frame.file), record.frame.line)
    record.frame.function = record.frame.function or UserText(reading.function)
    for test in reading.tests[:_MAX_GUARDS]:
        condition = UserText(test.text[:LONGEST_SOURCE])
        record.guards.append(
            Guard(test.line, condition, test.outcome, _named(test.lookups, values))
        )
    # In a condition, it says something that a string is not empty. Elsewhere it does not.
    known = {key: value for key, value in values.items() if value != UNRECORDED_STRING}
    record.arguments = _named(reading.arguments, known)
    record.parameters = _named(reading.parameters, known)


def _named(lookups: Iterable[guards.Lookup], values: Mapping[str, UserText]) -> list[NamedValue]:
    """Return the values of those lookups that were recorded, each once."""
    named = {}
    for lookup in lookups:
        if lookup.key in values:
            named[lookup.key] = NamedValue(UserText(lookup.text), values[lookup.key])
    return list(named.values())[:_MAX_VALUES]
