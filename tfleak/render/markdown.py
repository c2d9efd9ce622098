"""Renders report.md, and has the functions that write Markdown with the user's text escaped."""

import re
from collections.abc import Sequence

from tfleak.render import outline, wording
from tfleak.render.abridge import render_within_limit
from tfleak.render.tables import Table
from tfleak.report import Report

_SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>|&~#$@!]")


def render_markdown(report: Report) -> str:
    """Return the full report as Markdown that is short enough to paste into a ticket."""
    return render_within_limit(report, _render_unabridged)


def _render_unabridged(report: Report) -> str:
    """Return the whole report as Markdown, with no limit on its length."""
    blocks = (
        heading(1, f"tfleak: {report.verdict}"),
        bold(report.headline),
        *outline.answer_blocks(report, _STYLE),
        *outline.measurement_blocks(report, _STYLE),
    )
    return "\n\n".join(filter(None, blocks)) + "\n"


def escape(text: str) -> str:
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", wording.printable(text))


def heading(level: int, text: str) -> str:
    return f"{'#' * level} {escape(text)}"


def bold(text: str) -> str:
    return f"**{escape(text)}**"


def code(text: str) -> str:
    """Return a code span whose delimiter is longer than any run of backticks in the text."""
    text = wording.printable(text)
    backtick_runs = re.findall("`+", text)
    if not backtick_runs:
        return f"`{text}`"
    delimiter = max(backtick_runs, key=len) + "`"
    return f"{delimiter} {text} {delimiter}"


def prose(text: str) -> str:
    """Escape a sentence, keeping its spans in backticks as code.

    A stray backtick swaps code and text, but neither kind of part can become markup.
    """
    parts = []
    for index, part in enumerate(text.split("`")):
        is_code = index % 2 == 1 and part.strip()
        parts.append(code(part) if is_code else escape(part))
    return "".join(parts)


def bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {prose(item)}" for item in items)


def table(content: Table) -> str:
    rows = [content.header, ["---"] * len(content.header)]
    for row in content.rows:
        rows.append([escape(cell) for cell in row])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


_STYLE = outline.Style(
    heading=heading, plain=escape, prose=prose, code=code, bold=bold, bullets=bullets, table=table
)
