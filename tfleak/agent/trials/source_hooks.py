"""Makes Python execute and show the patched text of a file, while the file itself stays as it is.

Python reads source in four places, and each gets a hook: the main script, `SourceFileLoader`,
`runpy.run_path`, and `tokenize.open` for `linecache`. Other code that opens the file reads the
original. If that is the only way in which the job runs a file, the file is never marked as run.
"""

from __future__ import annotations

import _imp
import builtins
import contextlib
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, Iterable

from tfleak.agent.python import files, frames
from tfleak.agent.trials.patched_files import PatchedFile


class _PatchedPaths:
    """Finds the patched text of a file by any path that leads to it."""

    def __init__(self, patched: Iterable[PatchedFile]) -> None:
        self._by_identity = {_identity(file.name): file for file in patched}
        self._by_identity.pop(None, None)  # a notebook's cells are not files

    def find(self, path: Any) -> PatchedFile | None:
        return self._by_identity.get(_identity(path))


def _identity(file: Any) -> tuple[int, int] | None:
    """Return the device and inode of a path or descriptor, or None if there is no such file."""
    try:
        status = os.stat(file)
    except (OSError, TypeError, ValueError):
        return None
    return status.st_dev, status.st_ino


def install(patched: Iterable[PatchedFile]) -> None:
    """Install the hooks. Call this as the interpreter starts, before it opens the main script."""
    paths = _PatchedPaths(patched)
    _hook_imports(paths)
    _hook_run_path(paths)
    _hook_shown_source(paths)
    main = vars(sys.modules["__main__"])
    main["__cached__"] = _MainScriptHook(paths, main)


def _note_execution(file: PatchedFile, filename: str) -> None:
    """Record that a patched text is about to run under this name, and let the agent copy it."""
    files.substitute(frames.absolute(filename), file.source)
    file.mark_as_run()


def _jobs_module(name: str) -> Any:
    """Import the job's copy of a standard module. An `import` here would give the agent's."""
    return builtins.__import__(name)


def _hook_imports(paths: _PatchedPaths) -> None:
    """Compile a patched module from its text, without reading or writing a `.pyc` file."""
    loader_class: Any = SourceFileLoader
    original = loader_class.get_code

    def get_code(self: Any, fullname: str) -> Any:
        path = self.get_filename(fullname)
        file = paths.find(path)
        if file is None:
            return original(self, fullname)
        code = self.source_to_code(file.source, path)
        _note_execution(file, code.co_filename)
        return code

    # Tracebacks and warnings pass over the frames of this file.
    vars(_imp)["_fix_co_filename"](get_code.__code__, "<frozen importlib._bootstrap_external>")
    loader_class.get_code = get_code


def _hook_run_path(paths: _PatchedPaths) -> None:
    """Patch what `runpy.run_path` runs, which is how a spawned child gets the main script.

    Its one call of `compile` is in `_get_code_from_file`:
    https://github.com/python/cpython/blob/v3.12.0/Lib/runpy.py
    """

    def compile_file(source: bytes, filename: Any, mode: str) -> CodeType:
        file = paths.find(filename)
        code: CodeType = compile(file.source if file else source, filename, mode, dont_inherit=True)
        if file:
            _note_execution(file, code.co_filename)
        return code

    _jobs_module("runpy").compile = compile_file


def _hook_shown_source(paths: _PatchedPaths) -> None:
    """Give the patched text to `linecache`, and so to `inspect`, AutoGraph and tracebacks."""
    tokenize = _jobs_module("tokenize")
    original = tokenize.open

    def open_source(filename: Any) -> Any:
        file = paths.find(filename)
        return original(file.copy if file else filename)

    tokenize.open = open_source
    # Before 3.13, the default hook is written in C and reads the file by itself.
    if sys.version_info < (3, 13) and sys.excepthook is sys.__excepthook__:
        sys.excepthook = _jobs_module("traceback").print_exception


class _MainScriptHook:
    """Points the descriptor from which Python is about to read the main script at its patched copy.

    Python opens the script in C, sets `__main__.__file__` and `__main__.__cached__`, and only then
    reads it. This object is the earlier value of `__cached__`, so its finalizer runs at that
    moment. Python then runs the script as it always does, with no frame of tfleak's beneath it.
    See `_PyRun_SimpleFileObject` in https://github.com/python/cpython/blob/v3.12.0/Python/pythonrun.c
    """

    def __init__(self, paths: _PatchedPaths, main: dict[str, Any]) -> None:
        self._paths = paths
        self._main = main
        self._is_finalizing = sys.is_finalizing  # modules may be empty when the finalizer runs

    def __del__(self) -> None:
        if self._is_finalizing():  # there was no script, as with `python -c`
            return
        if sys._getframe().f_back is not None:  # `runpy` has set it, as for `python -m`
            return
        script = self._main.get("__file__", "")
        file = self._paths.find(script)
        if file is None:
            return
        try:
            _redirect(_unread_descriptor_of(script), file.copy)
        except OSError:
            file.mark_as_failed()
        else:
            _note_execution(file, script)


def _unread_descriptor_of(path: str) -> int:
    """Return the open descriptor of a file from which nothing has been read, or raise OSError."""
    identity = _identity(path)
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if _identity(descriptor) == identity and os.lseek(descriptor, 0, os.SEEK_CUR) == 0:
                found.append(descriptor)
    if len(found) != 1:
        raise OSError(f"{len(found)} unread descriptors refer to {path}")
    return found[0]


def _redirect(descriptor: int, path: str) -> None:
    with open(path, "rb") as file:
        os.dup2(file.fileno(), descriptor, inheritable=False)
