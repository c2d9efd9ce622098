"""Runs a notebook's cells in one IPython shell, in this process, and prints their outputs."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import sys
import time
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tfleak.agent import settings
from tfleak.agent.notebook.cells import blank_lines_before, read_cells
from tfleak.agent.trials import patched_files

_EXIT_INTERRUPTED = 130
# IPython would compile such a cell under a name that all timed cells share, with no source.
_TIMED = re.compile(r"\A(\s*)%%time[ \t\r]*(?=\n)")


class _Compiler(CachingCompiler):
    """Compiles under the name by which reports and tracebacks know the cell."""

    cell = ""

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        """Return the running cell's name. IPython calls this for the code's file name."""
        return self.cell


class _Shell(InteractiveShell):
    def enable_gui(self, gui: str | None = None) -> None:
        """Do nothing. `%matplotlib` calls this, but there is no window to draw in."""

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            super()._showtraceback(etype, evalue, stb)


def _patched_cells() -> dict[str, patched_files.PatchedFile]:
    """Return the patched texts of this run, by their names."""
    given = settings.from_environment()
    if given is None or not given.is_patched:
        return {}
    return {file.name: file for file in patched_files.read(given.recording)}


def run(notebook: str) -> int | str | None:
    """Run a notebook's cells in order, and return the argument for `sys.exit`."""
    path = os.path.abspath(notebook)
    cells = read_cells(notebook)
    patched = _patched_cells()
    os.chdir(os.path.dirname(path))  # as Jupyter does
    sys.path[0] = os.getcwd()
    sys.argv = [path, *sys.argv[2:]]
    config = Config({"HistoryManager": {"enabled": False}})
    shell: Any = _Shell.instance(config=config, compiler_class=_Compiler, colors="nocolor")
    # This would delete the variables before the agent's last survey.
    atexit.unregister(shell.atexit_operations)
    # IPython drops a cell's leading lines. This has how many to put back at each of the coming
    # transformations, so that every line keeps its number.
    dropped: list[int] = []

    def restore_dropped_lines(lines: list[str]) -> list[str]:
        count = dropped.pop(0) if dropped else 0
        return ["\n"] * count + lines

    shell.input_transformers_post.append(restore_dropped_lines)
    for number, cell in enumerate(cells, start=1):
        name = shell.compile.cell = f"{path}, cell {number}"
        source = cell.source
        if name in patched:
            source = patched[name].source.decode()
            patched[name].mark_as_run()
        source, is_timed = _TIMED.subn(r"\1", source)
        dropped[:] = [blank_lines_before(source)]
        if source.lstrip().startswith("%%capture"):
            dropped.append(dropped[0] + 1)
        began = time.perf_counter()
        result = shell.run_cell(source, store_history=True)
        if is_timed:
            print(f"Wall time: {time.perf_counter() - began:.3g} s")
        sys.stdout.flush()
        error = result.error_before_exec or result.error_in_exec
        if isinstance(error, SystemExit):
            vars(sys).pop("last_type", None)  # IPython took it for an error
            return error.code
        if isinstance(error, KeyboardInterrupt):
            return _EXIT_INTERRUPTED
        if error is not None and not cell.may_fail:
            sys.last_type = type(error)
            return f"tfleak: {notebook} failed in cell {number}."
        del result, error
    return 0
