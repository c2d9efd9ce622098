"""Reads a job's own source files, and checks that they are as its recorded run saw them."""

import ast
import functools
import io
import re
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

from tfleak.agent.notebook.cells import UnreadableNotebook, read_cells
from tfleak.agent.python.distributions import INSTALL_FOLDERS
from tfleak.patches import notebooks
from tfleak.patches.program import Program
from tfleak.recording.events import Launch
from tfleak.recording.streams import Recording

_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python\d\.\d+t?/")  # the job's may not be tfleak's
# The errors of a file that is missing, or is no longer text in the encoding that it declares.
_UNREADABLE = (OSError, SyntaxError, UnicodeError, UnreadableNotebook)


class SourceChanged(Exception):
    """A file is not what the recorded run executed. The message is its path."""


def load_program(recording: Recording, launch: Launch) -> Program:
    """Return the files that a run referred to, and the local modules that those import.

    Raise SourceChanged if any of them has changed since the run.
    """
    texts = {}
    for name, recorded in recording.source_texts.items():
        cell = notebooks.parse_cell_name(name)
        path = cell[0] if cell else name
        if recorded and path not in texts and _is_users(Path(path)):
            texts[path] = _read_unchanged(path, recorded, recording)

    directory = Path(launch.directory)
    scripts = [directory / word for word in launch.command if word.endswith(".py")]
    roots = list(dict.fromkeys([directory, *(_import_root(Path(path)) for path in texts)]))
    pending = [script for script in scripts if script.is_file()]
    for path, text in texts.items():
        pending += _imported_files(Path(path), text, roots)
    known = {Path(path).resolve() for path in texts}
    while pending:
        file = pending.pop()
        if file.resolve() not in known and _is_users(file):
            known.add(file.resolve())
            text = _read_unchanged(str(file), None, recording)
            texts[str(file)] = text
            pending += _imported_files(file, text, roots)
    return Program(launch.directory, texts)


def read_text(path: str) -> str:
    """Return a source file with its own line endings, or a notebook as one module."""
    if notebooks.is_notebook(path):
        return notebooks.join_cells([cell.source for cell in read_cells(path)])
    data = Path(path).read_bytes()
    return data.decode(encoding_of(data))


def encoding_of(source: bytes) -> str:
    """Return the encoding in which Python reads a file. It is utf-8-sig if the file has a BOM."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
    return encoding


def _read_unchanged(path: str, recorded: str | None, recording: Recording) -> str:
    """Read a file, and compare it with the recording's copy or else with the time of the run."""
    try:
        text = read_text(path)
        modified = Path(path).stat().st_mtime
    except _UNREADABLE as error:
        raise SourceChanged(path) from error
    if recorded is None:
        is_unchanged = modified <= recording.streams[0].opened.time
    elif notebooks.is_notebook(path):
        is_unchanged = _has_recorded_cells(path, text, recording)
    else:
        is_unchanged = io.StringIO(text, newline=None).read() == recorded
    if not is_unchanged:
        raise SourceChanged(path)
    return text


def _has_recorded_cells(notebook: str, text: str, recording: Recording) -> bool:
    """Return whether a notebook still has the code of each cell that the recording copied.

    A notebook's file changes whenever an output is saved, so its time says nothing. The copies are
    what IPython compiled, which differs in blank lines and in magics.
    """
    cells = notebooks.split_cells(text)
    for name, recorded in recording.source_texts.items():
        cell = notebooks.parse_cell_name(name)
        if cell is None or cell[0] != notebook:
            continue
        current = cells.get(cell[1], "").rstrip().splitlines()
        copied = recorded.rstrip().splitlines()
        if "run_cell_magic" in recorded:
            continue
        if len(current) != len(copied):
            return False
        for line, copy in zip(current, copied, strict=True):
            if copy.strip() and "get_ipython()" not in copy and line.strip() != copy.strip():
                return False
    return True


def _is_users(path: Path) -> bool:
    """Return whether a file is one that tfleak may edit: no installer has put it there."""
    if not path.is_absolute() or path.suffix.lower() not in (".py", notebooks.SUFFIX, ""):
        return False
    if path.name.startswith("__autograph_generated_file"):
        return False
    for spelling in (path, path.resolve()):
        is_in_standard_library = _STANDARD_LIBRARY.search(str(spelling))
        if is_in_standard_library or not set(INSTALL_FOLDERS).isdisjoint(spelling.parts):
            return False
        if any(spelling in _files_installed_in(folder) for folder in spelling.parents):
            return False
    return True


@functools.cache
def _files_installed_in(folder: Path) -> frozenset[Path]:
    """Return the files that an installer lists in a folder, as after `pip install --target`."""
    installed = set()
    for record in folder.glob("*.dist-info/RECORD"):
        for row in record.read_text(errors="replace").splitlines():
            installed.add(folder / row.partition(",")[0])
    return frozenset(installed)


def _import_root(file: Path) -> Path:
    """Return the folder that must be on `sys.path` for a file to be imported."""
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def _imported_files(file: Path, text: str, roots: list[Path]) -> Iterator[Path]:
    """Yield each file under these roots that an import statement anywhere in a file can load."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those about the user's escape sequences
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        folders = [*roots, file.parent]
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            # A name that is imported from a package may be one of its modules.
            modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            if node.level:
                folders = list(file.parents)[node.level - 1 : node.level]
        else:
            continue
        for folder in folders:
            for module in modules:
                yield from _files_of_module(folder, module)


def _files_of_module(root: Path, module: str) -> Iterator[Path]:
    """Yield the files that importing a dotted name from `root` runs, with those of its packages."""
    path = root
    for part in filter(None, module.split(".")):
        path = path / part
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                yield file
