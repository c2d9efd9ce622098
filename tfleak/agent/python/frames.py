"""Tells the user's frames from TensorFlow's and other libraries', and says where they are."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType
from typing import Iterator

from tfleak.agent.ledger.library import AGENT_PATHS, IPYTHON_CELL, STANDARD_LIBRARY, Ledger
from tfleak.agent.python import distributions, files, threads, variables
from tfleak.recording.events import Frame, UserText
from tfleak.recording.events.common import LONGEST_SOURCE
from tfleak.recording.events.progress import KERAS_RUNS

USER, TENSORFLOW, KERAS, PYTHON, GENERATED = "<user>", "tensorflow", "keras", "<python>", "<ag>"

_ALIASES = {"tensorflow_core": TENSORFLOW, "tf_keras": KERAS}
# These start other people's code, so being the command does not make them the project.
_LAUNCHERS = (
    "pytest", "_pytest", "coverage", "ipykernel", "ipykernel_launcher", "IPython", "absl", "click",
    "fire", "gunicorn", "uvicorn", "hypercorn", "daphne", "granian", "waitress", "flask", "fastapi",
    "fastapi_cli", "django", "celery",
)  # fmt: skip


def _start_directory() -> str:
    """Return the directory in which the job started, which it may have left since.

    Before Python 3.9, the script's own file name is relative to that directory.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if type(script) is str and not os.path.isabs(script):
        candidates = []
        for variable in files.read("/proc/self/environ").split(b"\0"):  # as it was at the start
            if variable.startswith(b"PWD="):
                candidates.append(os.fsdecode(variable[len(b"PWD=") :]))
        candidates += [entry for entry in sys.path if type(entry) is str]
        for folder in candidates:
            path = os.path.realpath(os.path.join(folder, script))
            if os.path.isabs(folder) and os.path.dirname(path) in sys.path and os.path.isfile(path):
                return folder
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.sep


_START_DIRECTORY = _start_directory()
referred_files: list[str] = []  # the journal copies each one into the recording
_referred_versions: dict[str, int] = {}  # by path: a hash of the lines, if they are in memory
# The job may be running an earlier version of each of these. Only injected.py adds to them.
rewritten_files: set[str] = set()


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def innermost_of(thread: int) -> FrameType | None:
    """Return a thread's innermost frame. For this thread, that is the caller's caller.

    Ask for another thread's only while the garbage collector is paused. A collection inside
    `_current_frames` can deadlock: https://github.com/python/cpython/issues/106883
    """
    if thread == threads.get_ident():
        return sys._getframe(2)
    return sys._current_frames().get(thread)


def absolute(filename: str) -> str:
    if filename.startswith("<"):
        return filename
    return os.path.normpath(os.path.join(_START_DIRECTORY, filename))


def owner(frame: FrameType) -> str:
    """Return whose code a frame runs: USER, PYTHON, GENERATED, or an installed package's name."""
    return owner_of_file(frame.f_code.co_filename)


def nearest_users(frame: FrameType | None) -> FrameType | None:
    """Return the innermost of the user's frames. It avoids `outward`, as it runs in each step."""
    while frame is not None and owner_of_file(frame.f_code.co_filename) != USER:
        frame = frame.f_back
    return frame


def is_agents(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(AGENT_PATHS)


def is_tracer(frame: FrameType) -> bool:
    """Return whether this is the frame in which TensorFlow turns a function into a graph."""
    return frame.f_code.co_name == "func_graph_from_py_func" and owner(frame) == TENSORFLOW


def is_keras_run(frame: FrameType) -> bool:
    """Return whether this is the frame of Keras's `fit`, `evaluate` or `predict`."""
    return owner(frame) == KERAS and frame.f_code.co_name in KERAS_RUNS


def is_users(filename: str) -> bool:
    return owner_of_file(filename) == USER


@functools.lru_cache(maxsize=16384)
def owner_of_file(filename: str) -> str:
    """Return whose code is in a file, as `owner` does. The agent's own counts as Python's."""
    if filename.startswith("<"):
        is_inline = filename in ("<string>", "<stdin>") and _run_inline()
        return USER if is_inline or filename.startswith(IPYTHON_CELL) else PYTHON
    path = absolute(filename)
    name = os.path.basename(path)
    if path.startswith(AGENT_PATHS):
        return PYTHON
    if name.startswith("__autograph_generated_file") or _generated_by_tf1(path):
        return GENERATED
    package = installed_package(path)
    if path == _main_file() and package not in _LAUNCHERS:
        return PYTHON if _is_console_script(path) else USER
    if package is None:
        return PYTHON if path.startswith(STANDARD_LIBRARY) else USER
    if package == TENSORFLOW and os.path.join("python", "keras", "") in path:
        return KERAS
    return USER if package in _project_packages() else package


def installed_package(path: str) -> str | None:
    """Return the top-level package that a file belongs to, or None if it is not installed."""
    parts = path.split(os.sep)
    for index in range(len(parts) - 2, -1, -1):
        if parts[index] in distributions.INSTALL_FOLDERS:
            package = os.path.splitext(parts[index + 1])[0]
            return _ALIASES.get(package, package)
    recorded = distributions.package_of(path)
    if recorded:
        return _ALIASES.get(recorded, recorded)
    for package in (TENSORFLOW, KERAS):  # as built from source
        folder = _package_folder(package)
        if folder and path.startswith(folder):
            return package
    return None


def find_installed_packages(ledger: Ledger | None) -> None:
    """Look for installed packages in the new entries of `sys.path`, and tell the ledger of them."""
    if distributions.search_new_folders():
        owner_of_file.cache_clear()
        _project_packages.cache_clear()
        if ledger:
            ledger.add_installed(list(distributions.installed))


def _run_inline() -> bool:
    """Return whether the program came from `python -c` or from standard input."""
    in_ipython = hasattr(sys.modules.get("__main__"), "get_ipython")
    return _main_file() in ("", "<stdin>") and not in_ipython


def _main_file() -> str:
    filename = getattr(sys.modules.get("__main__"), "__file__", None)
    return absolute(filename) if filename else ""


def _is_console_script(path: str) -> bool:
    is_beside_python = os.path.dirname(path) == os.path.dirname(sys.executable)
    return is_beside_python and not path.lower().endswith(".py")


@functools.lru_cache(maxsize=None)
def _project_packages() -> frozenset[str]:
    """Return the installed packages that count as the user's, since the job's command is theirs."""
    main = _main_file()
    packages = {installed_package(main)}
    if _is_console_script(main):
        imports = (line.split() for line in files.source_lines(main) if line.startswith("from "))
        packages = {words[1].partition(".")[0] for words in imports}
    return frozenset(filter(None, packages)) - {TENSORFLOW, KERAS, *_LAUNCHERS}


def exceptional_paths() -> list[tuple[str, bool]]:
    """Return (path prefix, whether it is the user's) for each exception to the ledger's rule.

    The ledger takes all code outside installed packages to be the user's. A later exception
    overrides an earlier one.
    """
    paths = [(_package_folder(name), False) for name in (TENSORFLOW, KERAS)]
    paths += [(_package_folder(name), True) for name in _project_packages()]
    main = getattr(sys.modules.get("__main__"), "__file__", "<string>")
    paths.append((main, owner_of_file(main) == USER))
    return [(prefix, is_own) for prefix, is_own in paths if prefix]


def _package_folder(name: str) -> str:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return file[: -len("__init__.py")] if file.endswith("__init__.py") else file


def _generated_by_tf1(path: str) -> bool:
    """Return whether a file is AutoGraph's output, which TensorFlow 1 gives a temporary name."""
    name = os.path.basename(path)
    return name.startswith("tmp") and any("ag__." in line for line in files.source_lines(path))


def origin(frame: FrameType) -> tuple[str, int, str]:
    """Return the file, line and function that a frame runs, undoing AutoGraph's rewriting.

    AutoGraph's `converted_call` has the generated function, with its source map, in a variable:
    https://github.com/tensorflow/tensorflow/blob/v2.15.0/tensorflow/python/autograph/impl/api.py
    """
    code = frame.f_code
    if owner(frame) == GENERATED:
        for caller in outward(frame):
            if caller.f_code.co_name == "converted_call":
                source_map = getattr(variables.read(caller, "converted_f"), "ag_source_map", {})
                found = source_map.get((code.co_filename, frame.f_lineno))
                if found is not None:
                    return found.loc.filename, found.loc.lineno, found.function_name or "<lambda>"
    return code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name


def original_owner(frame: FrameType) -> str:
    """Return `owner`, but for AutoGraph's output, the owner of the code that it came from."""
    found = owner(frame)
    if found != GENERATED:
        return found
    original_file, _, _ = origin(frame)
    return owner_of_file(original_file)


def refer_to(filename: str) -> str:
    """Return a file's absolute path, and have its text copied into the recording."""
    path = absolute(filename)
    # A cell magic compiles the cell's body under the cell's own name, so its text can change.
    version = hash(tuple(files.lines_in_memory(path)))
    if _referred_versions.get(path) != version:
        _referred_versions[path] = version
        referred_files.append(path)
    return path


def describe(filename: str, line: int, function: str) -> Frame:
    """Return the record of a line. Its text stays private until `resolve` has read its file."""
    path = absolute(filename)
    text = ""
    if path not in rewritten_files:
        text = "".join(files.source_lines(path)[line - 1 : line]).strip()[:LONGEST_SOURCE]
    described = Frame(UserText(path), line, UserText(function), UserText(text))
    if owner_of_file(filename) not in (TENSORFLOW, KERAS, PYTHON, GENERATED):
        refer_to(filename)
        described.in_string = True
    return described
