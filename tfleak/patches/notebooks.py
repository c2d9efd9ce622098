"""Joins a notebook's cells into one module of plain Python, and splits it again.

The cells share their variables and imports, so an argument about a name must see them all.
"""

import ast
import re
from collections.abc import Sequence

SUFFIX = ".ipynb"

# A statement, unlike a comment, stays in place when an edit moves the code that follows it.
_MARKER = '"tfleak: cell {}"\n'
_MARKER_LINE = re.compile(r'^"tfleak: cell (\d+)"\n', re.MULTILINE)
_CELL_NAME = re.compile(r"(.+), cell (\d+)", re.DOTALL)

_MAGIC = re.compile(r"([ \t]*)((?:[\w, ]+=\s*)?(?:%%?[a-z]|![^=]).*)", re.DOTALL)
# These neither read nor bind the notebook's variables.
_HARMLESS_MAGIC = re.compile(
    r"(?:%(?:matplotlib|load_ext|reload_ext|autoreload|pip|conda|env|cd|config|tensorboard"
    r"|tensorflow_version|%time|%capture)\b|!)[^${]*"
)
_CELL_OF_PYTHON = re.compile(r"\s*(?:%%(?:time|capture)\b|(?!\s|%%))")
_HIDDEN = re.compile(r"([ \t]*)(?:exec\((.*)\)|(.*))  # tfleak: magic")


def is_notebook(path: str) -> bool:
    return path.lower().endswith(SUFFIX)


def parse_cell_name(name: str) -> tuple[str, int] | None:
    """Return the file and the number in a name such as "a.ipynb, cell 2", or None for others."""
    found = _CELL_NAME.fullmatch(name)
    return (found[1], int(found[2])) if found else None


def cell_name(notebook: str, number: int) -> str:
    return f"{notebook}, cell {number}"


def join_cells(cells: Sequence[str]) -> str:
    """Return one module, in which each line of each cell is one line."""
    parts = []
    for number, cell in enumerate(cells, start=1):
        parts += [_MARKER.format(number), _as_python(cell), "\n"]
    return "".join(parts)


def split_cells(module: str) -> dict[int, str]:
    """Return the cells of a joined notebook by their numbers, with their magics restored."""
    _, *pieces = _MARKER_LINE.split(module)
    cells = {}
    for number, text in zip(pieces[::2], pieces[1::2], strict=True):
        lines = text.removesuffix("\n").split("\n")
        cells[int(number)] = "\n".join(map(_restore_magic, lines))
    return cells


def marker_lines(module: str) -> dict[int, int]:
    """Map each cell's number to the line of the joined notebook that comes just before it."""
    return {
        int(marker[1]): module.count("\n", 0, marker.start()) + 1
        for marker in _MARKER_LINE.finditer(module)
    }


def _as_python(cell: str) -> str:
    """Return a cell with each of IPython's magics replaced by a Python statement."""
    lines = cell.split("\n")
    if not _CELL_OF_PYTHON.match(cell):  # such as %%bash
        return "\n".join(_hide_magic("", line) for line in lines)
    try:
        ast.parse(cell)
    except (SyntaxError, ValueError):
        for position, line in enumerate(lines):
            magic = _MAGIC.fullmatch(line)
            if magic:
                lines[position] = _hide_magic(magic[1], magic[2])
    return "\n".join(lines)


def _hide_magic(indent: str, magic: str) -> str:
    """Return a statement that keeps a magic's text, and is `exec` if it may use any variable."""
    if _HARMLESS_MAGIC.fullmatch(magic):
        return f"{indent}{magic!r}  # tfleak: magic"
    return f"{indent}exec({magic!r})  # tfleak: magic"


def _restore_magic(line: str) -> str:
    hidden = _HIDDEN.fullmatch(line)
    if hidden is None:
        return line
    return f"{hidden[1]}{ast.literal_eval(hidden[2] or hidden[3])}"
