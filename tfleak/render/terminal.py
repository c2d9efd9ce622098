"""Prints a report in the terminal, either as one screen or in full."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tfleak.render import layout, outline, screen
from tfleak.render.strings import escape_unencodable
from tfleak.render.tables import Table
from tfleak.render.wording import printable
from tfleak.report import Report

# The outline's blocks are plain strings, so a heading is marked with a character that `printable`
# never lets through.
_HEADING_MARK = "\0"


def print_report(
    report: Report, console: Console, verbose: bool = False, closing: Sequence[str] = ()
) -> None:
    """Print the one-screen report, or the full one if `verbose`, and then the `closing` lines."""
    report, closing = escape_unencodable((report, closing), console.encoding)
    width = layout.usable_width(console)
    if verbose:
        rows = _full_report_rows(report, width, closing)
    else:
        rows = screen.screen_rows(report, width, closing)
    layout.print_rows(rows, console)


def _full_report_rows(report: Report, width: int, closing: Sequence[str]) -> layout.Rows:
    style = _terminal_style(width)
    rows = screen.headline_rows(report, width)
    blocks = (*outline.answer_blocks(report, style), *outline.measurement_blocks(report, style))
    for block in filter(None, blocks):
        rows.append(Text())
        for line in block.split("\n"):
            rows += _wrap_line(line, width)
    if closing:
        rows.append(Text())
        rows += [layout.styled(line) for line in closing]
    return rows


def _terminal_style(width: int) -> outline.Style:
    def heading(_level: int, text: str) -> str:
        return _HEADING_MARK + printable(text)

    def bullets(items: Sequence[str]) -> str:
        return "\n".join(f"- {printable(item)}" for item in items)

    def table(content: Table) -> str:
        return "\n".join(row.plain for row in layout.table_rows(content, width, indent=2))

    return outline.Style(
        heading=heading,
        plain=printable,
        prose=printable,
        code=printable,
        bold=printable,
        bullets=bullets,
        table=table,
    )


def _wrap_line(line: str, width: int) -> layout.Rows:
    """Wrap one line of a block, keeping its indentation and hanging the text of a bullet."""
    if line.startswith(_HEADING_MARK):
        return layout.wrap(layout.styled(line.removeprefix(_HEADING_MARK), "bold"), width)
    text = line.lstrip(" ")
    hanging = 2 if text.startswith("- ") else 0
    return layout.wrap(text, width, indent=len(line) - len(text), hanging=hanging)
