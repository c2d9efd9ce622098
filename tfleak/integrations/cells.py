"""Replaces the temporary file names of IPython's cells with names such as "cell 3".

The temporary name differs between IPython's versions, Jupyter and Colab, and seldom contains the
cell's number. So a cell is identified by comparing its code.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from tfleak.agent.notebook.cells import blank_lines_before
from tfleak.agent.python.files import lines_in_memory
from tfleak.recording.events import Frame, Holding, Sample, UserText
from tfleak.recording.streams import Stream
from tfleak.report.words import CELL

_MAGIC_LINE = re.compile(r"\A(\s*)%%.*")


def running_shell() -> Any:
    """Return the running IPython shell, or None."""
    if "IPython" not in sys.modules:
        return None
    return sys.modules["IPython"].get_ipython()


def cell_sources(shell: Any) -> dict[int, str]:
    """Map each cell's number to its source, as the user typed it.

    This reads the variables `_i1`, `_i2` and so on, because `In` is out of step after a `%reset`.
    """
    sources = {}
    for name, value in list(shell.user_ns.items()):
        if isinstance(name, str) and re.fullmatch(r"_i\d+", name) and isinstance(value, str):
            sources[int(name.removeprefix("_i"))] = value
    return sources


def name_cells(stream: Stream) -> None:
    """Rewrite the stream's frames to refer to cells by number. Outside IPython, do nothing."""
    if shell := running_shell():
        _rename_files(stream, functools.cache(functools.partial(_find_cell, shell)))


def _find_cell(shell: Any, file: str) -> tuple[str, int]:
    """Return the name of the cell that was compiled as `file`, and the offset to add to its lines.

    A file that is not a cell keeps its name.
    """
    compiled = "".join(lines_in_memory(file))
    if not compiled or CELL.search(file):  # `tfleak run` has named it already
        return file, 0
    transform = shell.input_transformer_manager.transform_cell
    for number, source in sorted(cell_sources(shell).items(), reverse=True):
        magic_body = _MAGIC_LINE.sub(r"\1", source)  # a cell magic may compile its body too
        for code in (source, magic_body):
            with contextlib.suppress(SyntaxError):
                if transform(code).split() == compiled.split():
                    return f"cell {number}", blank_lines_before(code) - blank_lines_before(compiled)
    return file, 0


def _rename_files(stream: Stream, rename: Callable[[str], tuple[str, int]]) -> None:
    """Rename the file of each frame. `rename` returns a new name, and a shift for its lines."""
    for frame in _frames_in(stream.events):
        name, shift = rename(frame.file)
        frame.file, frame.line = UserText(name), frame.line + shift


def _frames_in(thing: Any) -> Iterator[Frame]:
    if isinstance(thing, Frame):
        yield thing
    elif isinstance(thing, list):
        for part in thing:
            yield from _frames_in(part)
    elif is_dataclass(thing) and not isinstance(thing, (Sample, Holding)):
        yield from _frames_in([getattr(thing, field.name) for field in fields(thing)])
