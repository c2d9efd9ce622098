"""IPython compiles each cell under a temporary file name. Reports say "cell 3" instead."""

import linecache
import sys
from typing import Any

from tfleak.agent.notebook.cells import blank_lines_before
from tfleak.analysis.model.block import rename_files
from tfleak.recording.streams import Stream
from tfleak.report.locations import CELL


def shell() -> Any:
    """The IPython that is running, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def name_cells(stream: Stream) -> None:
    if running := shell():
        rename_files(stream, lambda file: _cell_of(running, file))


def _cell_of(shell: Any, file: str) -> tuple[str, int]:
    number = getattr(shell.compile, "_filename_map", {}).get(file)
    if number is None or CELL.search(file):  # `tfleak run` has named it already
        return file, 0
    typed = "".join(shell.history_manager.input_hist_raw[number : number + 1])
    compiled = "".join(linecache.getlines(file))
    is_magic = typed.lstrip().startswith("%%")
    dropped = blank_lines_before(typed) - (0 if is_magic else blank_lines_before(compiled))
    return f"cell {number}", max(dropped, 0)
