"""Adds a few redacted lines of source around each finding, for report.html.

The lines come from the copies that the agent made while the job ran. They go into the report and
never into the redacted recording, so a bundle has none of them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tfleak.bundle import source_lines
from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.redaction import Redactor
from tfleak.recording.events import Frame, UserText
from tfleak.recording.events.common import LONGEST_SOURCE
from tfleak.recording.streams import Recording
from tfleak.report import Finding, SourceLine

if TYPE_CHECKING:
    from tfleak.source.index import SourceFile

# docs/sharing.md promises both of these limits.
_LINES_ON_EACH_SIDE = 3
_MAX_EXCERPTS = 5
# The patterns that find secrets are slow on more text than this, which is probably data anyway.
_LONGEST_PASSAGE = 4000


def with_excerpts(
    findings: Sequence[Finding], recording: Recording, redactor: Redactor
) -> list[Finding]:
    """Return the findings of a redacted recording, with excerpts from the original `recording`."""
    completed = list(findings)
    for index, finding in enumerate(findings[:_MAX_EXCERPTS]):
        # A line that may not be quoted, as under --no-source, gets no neighbours either.
        if not finding.line or finding.source in (None, OMITTED):
            continue
        file = _find_file(finding, finding.line, recording, redactor)
        if file:
            completed[index] = replace(finding, excerpt=_excerpt(file, finding.line, redactor))
    return completed


def _find_file(
    finding: Finding, line: int, recording: Recording, redactor: Redactor
) -> "SourceFile | None":
    """Return the file that a finding is in, or None unless its text is certainly what ran."""
    matches = []
    for path, text in recording.source_texts.items():
        # A report's paths are relative to the job's folder.
        if f"/{redactor.file(path, None)}".endswith(f"/{finding.file}"):
            from tfleak.source.index import Sources  # it imports LibCST, which is slow

            file = Sources({path: text}).file(path)
            if _redact(file, line, redactor) == finding.source:
                matches.append(file)
    if len(matches) != 1 or matches[0].path in recording.changed_files:
        return None
    return matches[0]


def _excerpt(file: "SourceFile", line: int, redactor: Redactor) -> tuple[SourceLine, ...]:
    """Return a line and its neighbours, with their indentation and without blanks at the ends."""
    first = max(line - _LINES_ON_EACH_SIDE, 1)
    last = min(line + _LINES_ON_EACH_SIDE, len(file.lines))
    may_keep_literals = _can_redact_line_by_line(file, first, last)

    excerpt = []
    for number in range(first, last + 1):
        text = _redact(file, number, redactor)
        if number != line and not may_keep_literals:
            text = source_lines.without_literals(text)
        if len(file.text_of_line(number)) > LONGEST_SOURCE and text not in ("", OMITTED):
            text += f" {OMITTED}"  # it has been cut short
        original = file.lines[number - 1].expandtabs(4)
        indent = len(original) - len(original.lstrip(" ")) if text else 0
        excerpt.append(SourceLine(line=number, indent=indent, source=text))

    numbers_with_text = [row.line for row in excerpt if row.source]
    return tuple(excerpt[numbers_with_text[0] - first : numbers_with_text[-1] - first + 1])


def _can_redact_line_by_line(file: "SourceFile", first: int, last: int) -> bool:
    """Return whether redacting each line by itself removes all that redacting them together would.

    It does not if a value is on another line than the name that shows it to be a secret or data.
    """
    while file.continues_statement(first):
        first -= 1
    while file.continues_statement(last + 1):
        last += 1
    numbers = range(first, last + 1)
    if any(file.begins_in_string(number) for number in numbers):
        return False
    if sum(len(file.lines[number - 1]) for number in numbers) > _LONGEST_PASSAGE:
        return False
    return source_lines.is_redacted_alike([file.text_of_line(number) for number in numbers])


def _redact(file: "SourceFile", line: int, redactor: Redactor) -> str:
    """Redact one line exactly as if the recording had quoted it."""
    text = UserText(file.text_of_line(line)[:LONGEST_SOURCE])
    frame = Frame(UserText(file.path), line, UserText(""), text, file.begins_in_string(line))
    return redactor.source(text, frame)
