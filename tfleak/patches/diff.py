"""Writes the changes to a program as a unified diff, and applies them to its files."""

import contextlib
import difflib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tfleak.patches import notebooks
from tfleak.patches.loading import SourceChanged, encoding_of
from tfleak.patches.program import Program

_NO_NEWLINE = b"\n\\ No newline at end of file\n"


@dataclass(frozen=True)
class FileChange:
    """The bytes of one file before and after a patch."""

    path: Path  # with symbolic links resolved, because `git apply` does not follow them
    before: bytes
    after: bytes


def file_changes(original: Program, patched: Program) -> list[FileChange]:
    """Return the changed files, each in its own encoding. Notebooks are left out.

    Raise SourceChanged if a file on disk no longer has the original text.
    """
    changes = []
    for path, text in sorted(patched.changes_from(original).items()):
        if notebooks.is_notebook(path):
            continue
        try:
            before = Path(path).read_bytes()
            encoding = encoding_of(before)
            is_unchanged = before == original.texts[path].encode(encoding)
        except (OSError, SyntaxError, UnicodeError) as error:
            raise SourceChanged(path) from error
        if not is_unchanged:
            raise SourceChanged(path)
        changes.append(FileChange(Path(path).resolve(), before, text.encode(encoding)))
    return changes


def changed_cells(original: Program, patched: Program) -> dict[str, str]:
    """Return the new source of each changed notebook cell, by the cell's name."""
    cells = {}
    for path, text in patched.changes_from(original).items():
        if notebooks.is_notebook(path):
            before = notebooks.split_cells(original.texts[path])
            for number, source in notebooks.split_cells(text).items():
                if source != before[number]:
                    cells[notebooks.cell_name(path, number)] = source
    return cells


def texts_to_run(original: Program, patched: Program) -> dict[str, str]:
    """Return the changed files and cells, by the names under which the job loads them."""
    files = patched.changes_from(original)
    scripts = {path: files[path] for path in files if not notebooks.is_notebook(path)}
    return {**scripts, **changed_cells(original, patched)}


def folder_to_apply_in(changes: Sequence[FileChange], directory: str) -> Path:
    """Return the job's folder or, if a changed file is outside it, the nearest that has both."""
    return Path(os.path.commonpath([Path(directory).resolve(), *(one.path for one in changes)]))


def unified_diff(changes: Sequence[FileChange], directory: str) -> bytes:
    """Return a diff for `git apply` or `patch -p1`.

    It has no "diff --git" line. With one, git takes the paths from the top of the repository, and
    in a subfolder silently skips the whole patch.
    """
    root = folder_to_apply_in(changes, directory)
    output = []
    for change in changes:
        name = os.fsencode(change.path.relative_to(root))
        lines = difflib.diff_bytes(
            difflib.unified_diff,
            io.BytesIO(change.before).readlines(),
            io.BytesIO(change.after).readlines(),
            _header_name(b"a/" + name),
            _header_name(b"b/" + name),
        )
        for line in lines:
            output.append(line if line.endswith(b"\n") else line + _NO_NEWLINE)
    return b"".join(output)


def _header_name(name: bytes) -> bytes:
    """Return a file name as git writes it in a diff's header."""
    special = {byte for byte in name if byte < ord(" ") or byte in b'"\\'}
    if special:
        escaped = (b"\\%03o" % byte if byte in special else bytes([byte]) for byte in name)
        return b'"' + b"".join(escaped) + b'"'
    return name + b"\t" if b" " in name else name


def write_atomically(changes: Sequence[FileChange]) -> None:
    """Change all of the files or none of them, keeping their owners and permissions.

    Raise SourceChanged if one is not as the patch expects, and OSError if one cannot be written.
    """
    with contextlib.ExitStack() as stack:
        # Both versions are written out first, so that undoing a change needs no more disk space.
        staged = []
        for change in changes:
            with open(change.path, "r+b") as file:  # a read-only file must not be replaced
                if file.read() != change.before:
                    raise SourceChanged(str(change.path))
            new = stack.enter_context(_staged_copy(change.path, change.after))
            old = stack.enter_context(_staged_copy(change.path, change.before))
            staged.append((change.path, new, old))
        try:
            for path, new, _ in staged:
                new.replace(path)
        except BaseException:
            for path, new, old in staged:
                if not new.exists():
                    old.replace(path)
            raise


@contextlib.contextmanager
def _staged_copy(path: Path, contents: bytes) -> Iterator[Path]:
    """Yield a temporary file beside `path` that can take its place."""
    descriptor, name = tempfile.mkstemp(prefix=".tfleak-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(descriptor)
        status = path.stat()
        with contextlib.suppress(PermissionError):  # only root can give a file to another user
            os.chown(name, status.st_uid, status.st_gid)
        shutil.copymode(path, name)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
