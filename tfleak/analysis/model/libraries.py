"""Describes the path that a call takes through libraries, below the user's line."""

import posixpath
import re
from collections.abc import Sequence

from tfleak.recording.events import Call, Guard, LibraryFrame, NamedValue
from tfleak.report import LibraryCondition, LibraryLine
from tfleak.report.words import format_location

_INSTALL_FOLDER = re.compile(r".*/(?:site|dist)-packages/")


def library_file(record: LibraryFrame) -> str:
    """Return a library's file from its package's name on, such as "dlimp/dataset.py"."""
    path = record.frame.file
    if folder := _INSTALL_FOLDER.match(path):
        return path[folder.end() :]
    _, package, below = path.rpartition(f"/{record.package}/")
    return package[1:] + below if package else posixpath.basename(path)


def library_location(record: LibraryFrame) -> str:
    """Return a library's file and line, such as "dlimp/dataset.py:40"."""
    return format_location(library_file(record), record.frame.line)


def innermost_location(call: Call) -> str | None:
    """Return the library's line that made a call, or None if no such line was recorded."""
    return library_location(call.library_path[0]) if call.library_path else None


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

    That is one which mentions the call's name, as `if params.cache:` does, or else the nearest in
    the function that makes the call. Those of its callers decide much else besides.
    """
    path = call.library_path or []
    for record in path:
        for guard in record.guards:
            if call.name and call.name.lower() in guard.condition.lower():
                return record, guard
    if path and path[0].guards:
        return path[0], path[0].guards[0]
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


def describe_library_line(call: Call) -> list[str]:
    """Return a sentence on the library's line that made a call, if one was recorded."""
    if not call.library_path:
        return []
    record = call.library_path[0]
    text = f"Inside {record.package}, the line is {library_location(record)}"
    if re.search(r"\w", record.frame.source):
        text += f", `{record.frame.source}`"
    if deciding := deciding_guard(call):
        text += f", which runs because {describe_guard(*deciding)}"
    return [f"{text}."]
