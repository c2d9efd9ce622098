"""Lays out sentences and tables as rows of a terminal, without breaking a word that fits."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from tfleak.render.tables import Table
from tfleak.render.wording import printable

Rows = list[Text]

_MAX_WIDTH = 120
_COLUMN_GAP = "  "
# Each matches a chunk of text to keep on one row. A chunk that is too wide is split by the next.
_CHUNK_PATTERNS = (
    re.compile(r"(?:`[^`]{1,36}`|\d [KMGTP]?i?B\b|[^ ])+ *| +"),  # short code, or a size
    re.compile(r"[^ ]+ *| +"),  # a word
    re.compile(r"[^/(=]*[/(=] *|[^/(=]+"),  # a part of a path or call
    re.compile(r"[^.]*\. *|[^.]+"),  # a part of a dotted name
)


def usable_width(console: Console) -> int:
    return min(console.width, _MAX_WIDTH)


def print_rows(rows: Iterable[Text], console: Console) -> None:
    console.print(Text("\n").join(rows), soft_wrap=True)


def styled(text: str, style: str = "") -> Text:
    """Return the text in a rich style, with its control characters escaped."""
    return Text(printable(text), style=style)


def wrap(text: str | Text, width: int, indent: int = 0, hanging: int = 0) -> Rows:
    """Wrap text to `width`. Every row is indented by `indent`, and later rows by `hanging` more."""
    if isinstance(text, str):
        text = styled(text)
    room = max(width - indent - hanging, 2)
    breaks = []
    offset = 0
    used = -hanging  # the first row has that much more room
    for chunk in _chunks(text.plain, room):
        if offset > 0 and used + cell_len(chunk.rstrip(" ")) > room:
            breaks.append(offset)
            used = 0
        offset += len(chunk)
        used += cell_len(chunk)
    rows = []
    for number, row in enumerate(text.divide(breaks)):
        row.rstrip()
        margin = indent if number == 0 else indent + hanging
        rows.append(Text.assemble(" " * margin, row))
    return rows


def _chunks(text: str, room: int, level: int = 0) -> Iterator[str]:
    """Split text into the chunks between which a row may break, none wider than `room`."""
    if level == len(_CHUNK_PATTERNS):
        yield from chop_cells(text, room)
        return
    for chunk in _CHUNK_PATTERNS[level].findall(text):
        if cell_len(chunk.rstrip(" ")) <= room:
            yield chunk
        else:
            yield from _chunks(chunk, room, level + 1)


def table_rows(
    table: Table, width: int, indent: int = 0, right_aligned: Collection[int] = ()
) -> Rows:
    """Lay out a table. The columns that do not fit go under each row, as "title: value"."""
    header = [printable(title) for title in table.header]
    body = [[printable(cell) for cell in row] for row in table.rows]
    room = width - indent
    titles, widths = _fit_titles(header, body, room)
    shown_columns = _count_columns_that_fit(widths, room)

    def align(cells: Sequence[str], style: str = "") -> Rows:
        line = _join_cells(cells, widths, right_aligned) if shown_columns > 1 else cells[0]
        if not line.strip():
            return []
        return wrap(Text(line, style), width, indent)

    rows = []
    for cells in _header_lines(titles[:shown_columns]):
        rows += align(cells, "bold")
    for cells in body:
        rows += align(cells[:shown_columns])
        overflow = _overflow_text(header[shown_columns:], cells[shown_columns:])
        if overflow:
            rows += wrap(Text(overflow, "dim"), width, indent + 2)
    return rows


def _fit_titles(
    header: Sequence[str], body: Sequence[Sequence[str]], room: int
) -> tuple[list[list[str]], list[int]]:
    """Return the lines of each column's title, and the width of each column.

    The titles are wrapped only if that is what lets the whole table fit.
    """
    one_line_titles = [[title] for title in header]
    full_widths = _column_widths(one_line_titles, body)
    min_widths = _column_widths([title.split(" ") for title in header], body)
    if _total_width(full_widths) <= room or _total_width(min_widths) > room:
        return one_line_titles, full_widths
    wrapped_titles = []
    for title, width in zip(header, min_widths, strict=True):
        wrapped_titles.append([row.plain for row in wrap(title, width)])
    return wrapped_titles, min_widths


def _column_widths(titles: Sequence[Sequence[str]], body: Sequence[Sequence[str]]) -> list[int]:
    widths = []
    for title_lines, *cells in zip(titles, *body, strict=True):
        widths.append(max(cell_len(text) for text in (*title_lines, *cells)))
    return widths


def _total_width(widths: Sequence[int]) -> int:
    return sum(widths) + len(_COLUMN_GAP) * (len(widths) - 1)


def _count_columns_that_fit(widths: Sequence[int], room: int) -> int:
    """Return how many leading columns fit in `room`. The first is always shown."""
    for count in range(len(widths), 1, -1):
        if _total_width(widths[:count]) <= room:
            return count
    return 1


def _header_lines(titles: Sequence[list[str]]) -> list[Sequence[str]]:
    """Turn the lines of each title into rows of cells, with the titles aligned at the bottom."""
    height = max((len(lines) for lines in titles), default=0)
    padded = [[""] * (height - len(lines)) + lines for lines in titles]
    return list(zip(*padded, strict=True))


def _join_cells(cells: Sequence[str], widths: Sequence[int], right_aligned: Collection[int]) -> str:
    padded = []
    for column, cell in enumerate(cells):
        padding = " " * (widths[column] - cell_len(cell))
        padded.append(padding + cell if column in right_aligned else cell + padding)
    return _COLUMN_GAP.join(padded)


def _overflow_text(titles: Sequence[str], cells: Sequence[str]) -> str:
    """Join the cells that did not fit in their row, leaving out the empty ones."""
    parts = []
    for title, cell in zip(titles, cells, strict=True):
        if cell not in ("", "-"):
            parts.append(f"{title}: {cell}" if title else cell)
    return "; ".join(parts)
