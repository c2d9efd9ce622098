"""Describes the path that a call takes through libraries, below the user's line.

A stage has the path that built it, and a repeated call its commonest path. Any other memory has the
longest path under which 60% of its bytes, or of its growth, were allocated. Such a path has
conditions but no values.

A line's conditions are the nearest three in its function. Their values are read once, as the line
runs, so a variable may have changed since it was tested.
"""

import posixpath
import re
from collections.abc import Sequence

from tfleak.analysis.model.timeline import Timeline
from tfleak.recording.events import Call, Guard, LibraryFrame, LibraryPath, NamedValue
from tfleak.report import LibraryCondition, LibraryLine
from tfleak.report.words import format_location

_INSTALL_FOLDER = re.compile(r".*/(?:site|dist)-packages/")
# A condition further out than a helper's caller decides much else besides.
_DECIDING_FRAMES = 2


def without_install_folder(path: str) -> str:
    """Return the part of a path that follows site-packages, or all of it if it is elsewhere."""
    return _INSTALL_FOLDER.sub("", path)


def library_file(record: LibraryFrame) -> str:
    """Return a library's file from its package's name on, such as "dlimp/dataset.py"."""
    path = record.frame.file
    if _INSTALL_FOLDER.match(path):
        return without_install_folder(path)
    _, package, below = path.rpartition(f"/{record.package}/")
    return package[1:] + below if package else posixpath.basename(path)


def library_location(record: LibraryFrame) -> str:
    """Return a library's file and line, such as "dlimp/dataset.py:40"."""
    return format_location(library_file(record), record.frame.line)


def innermost_location(call: Call) -> str | None:
    """Return the library's line that made a call, or None if no such line was recorded."""
    return library_location(call.library_path[0]) if call.library_path else None


def path_of_bytes(timeline: Timeline, line_id: int) -> list[LibraryFrame]:
    """Return the library path that had allocated most of a line's bytes, at its fullest."""
    events = [event for event in timeline.all(LibraryPath) if event.subject == line_id]
    return next((event.path for event in reversed(events) if not event.is_of_growth), [])


def path_of_growth(timeline: Timeline, line_id: int, first: int, last: int) -> list[LibraryFrame]:
    """Return the library path under which a line grew for most of these samples."""
    changes = []
    for sample, event in timeline.indexed(LibraryPath):
        if event.subject == line_id and event.is_of_growth and first <= sample <= last:
            changes.append((sample, event.path))
    ends = [sample for sample, _ in changes[1:]] + [last + 1]
    spans = [(end - start, path) for (start, path), end in zip(changes, ends, strict=False)]
    _, longest = max(spans, key=lambda span: span[0], default=(0, []))
    return longest


def library_lines(call: Call) -> list[LibraryLine]:
    """Return a call's path as a report has it, starting with what the user's line called."""
    lines = []
    for record in reversed(call.library_path or ()):
        conditions = [
            LibraryCondition(
                line=guard.line,
                source=guard.condition,
                outcome=guard.outcome,
                values=_by_name(guard.values),
            )
            for guard in record.guards
        ]
        line = LibraryLine(
            package=record.package,
            file=library_file(record),
            line=record.frame.line,
            function=record.frame.function,
            source=record.frame.source,
            conditions=conditions,
            values=_by_name([*record.arguments, *record.parameters]),
        )
        lines.append(line)
    return lines


def _by_name(values: Sequence[NamedValue]) -> dict[str, str]:
    return {named.name: named.value for named in values}


def deciding_guard(call: Call) -> tuple[LibraryFrame, Guard] | None:
    """Return the condition that is likeliest to be the setting for a call, with its frame.

    That is one which mentions the call's name, as `if params.cache:` does, or else the nearest.
    """
    path = call.library_path or []
    for record in path:
        for guard in record.guards:
            if call.name and call.name.lower() in guard.condition.lower():
                return record, guard
    for record in path[:_DECIDING_FRAMES]:
        if record.guards:
            return record, record.guards[0]
    return None


def describe_guard(record: LibraryFrame, guard: Guard) -> str:
    """Describe a condition, as in "`n > 0` is true at kit.py:8 (`n` is 4)"."""
    location = format_location(library_file(record), guard.line)
    text = f"`{guard.condition}` is {str(guard.outcome).lower()} at {location}"
    values = []
    for named in guard.values:
        if named.name != guard.condition or named.value not in ("True", "False"):
            values.append(f"`{named.name}` is `{named.value}`")
    return f"{text} ({', '.join(values)})" if values else text


def describe_library_line(call: Call, role: str) -> list[str]:
    """Return a sentence on a path's innermost line. `role` says what it does: "that builds it"."""
    if not call.library_path:
        return []
    record = call.library_path[0]
    text = f"In {record.package}, the line {role} is {library_location(record)}"
    if re.search(r"\w", record.frame.source):
        text += f", `{record.frame.source}`"
    if deciding := deciding_guard(call):
        text += f". It runs because {describe_guard(*deciding)}"
    return [f"{text}."]
