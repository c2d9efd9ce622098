"""Formats a location in the source code."""

import re

# Matches what stands for a file name in a notebook: "cell 3" or "train.ipynb, cell 3".
CELL = re.compile(r"(^|\.(?i:ipynb), )cell \d+$")


def at(file: str, line: int | None) -> str:
    """Return a location such as "train.py:7" or, in a notebook, "cell 3, line 7"."""
    return f"{file}, line {line}" if CELL.search(file) else f"{file}:{line}"
