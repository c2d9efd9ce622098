"""Reads the code cells of a notebook file."""

from __future__ import annotations

import json
from itertools import takewhile
from typing import Any, NamedTuple


class Cell(NamedTuple):
    """One code cell. `may_fail` is set if its tags say that it is expected to raise."""

    source: str
    may_fail: bool


class UnreadableNotebook(Exception):
    """The notebook cannot be run. The message says why, worded as the end of a sentence."""


def read_cells(path: str) -> list[Cell]:
    """Return the cells that Jupyter would run and number, in order."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            notebook = json.load(file)
        if notebook["nbformat"] < 4:
            raise UnreadableNotebook("it is in a format from before 2015. Save it again in Jupyter")
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language") or "python"
        if not language.lower().startswith("python"):
            raise UnreadableNotebook(f"it is written in {language}, not in Python")
        return _code_cells(notebook["cells"])
    except OSError as error:
        raise UnreadableNotebook(str(error.strerror).lower()) from error
    except (ValueError, RecursionError) as error:
        raise UnreadableNotebook(f"it is not valid JSON in UTF-8 ({error})") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise UnreadableNotebook("its JSON is not that of a notebook") from error


def _code_cells(cells: list[dict[str, Any]]) -> list[Cell]:
    found = []
    for cell in cells:
        if cell["cell_type"] != "code":
            continue
        source = "".join(cell["source"])
        tags = cell.get("metadata", {}).get("tags", ())
        if source.strip() and "skip-execution" not in tags:
            found.append(Cell(source, may_fail="raises-exception" in tags))
    return found


def blank_lines_before(cell: str) -> int:
    """Return how many blank lines a cell begins with. IPython drops them before it compiles."""
    return len(list(takewhile(lambda line: not line.strip(), cell.split("\n"))))
