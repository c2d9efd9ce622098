"""The patched text that a rerun executes in place of the user's files and notebook cells.

It is kept in a folder inside the private recording, where every process of the job can find it:

    patched/names.json   the absolute path or cell name of each text, in order
    patched/N            the bytes of text N
    patched/N.ran        created by a process that has executed text N
    patched/failed       created by a process that may have executed an original
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Mapping, NamedTuple

from tfleak.recording import private_files, status_file

_FOLDER = "patched"
_NAMES = "names.json"
_RAN_SUFFIX = ".ran"
_FAILED = "failed"


class PatchedFile(NamedTuple):
    """The new text of one file or cell."""

    name: str
    copy: str  # the path of the file that holds `source`
    source: bytes  # in the encoding that the file declares, or in UTF-8 for a cell

    def mark_as_run(self) -> None:
        _create_marker(self.copy + _RAN_SUFFIX)

    def mark_as_failed(self) -> None:
        _create_marker(os.path.join(os.path.dirname(self.copy), _FAILED))


def write(recording: str, sources: Mapping[str, bytes]) -> None:
    """Store the patched sources in a recording, before its job starts."""
    folder = os.path.join(recording, _FOLDER)
    os.mkdir(folder, private_files.FOLDER_MODE)
    contents = {str(number): source for number, source in enumerate(sources.values())}
    contents[_NAMES] = json.dumps(list(sources)).encode()
    for name, content in contents.items():
        with open(os.path.join(folder, name), "wb", opener=private_files.opener) as file:
            file.write(content)


def read(recording: str) -> list[PatchedFile]:
    """Return what `write` has stored in a recording."""
    folder = os.path.join(recording, _FOLDER)
    with open(os.path.join(folder, _NAMES), "rb") as file:
        names = json.loads(file.read())
    found = []
    for number, name in enumerate(names):
        copy = os.path.join(folder, str(number))
        with open(copy, "rb") as file:
            found.append(PatchedFile(name, copy, file.read()))
    return found


def names_run(recording: str) -> set[str]:
    """Return the names of the patched texts that the job executed.

    The set is empty if the hook failed in any process, which may then have executed the originals.
    """
    folder = os.path.join(recording, _FOLDER)
    failures = (os.path.join(recording, status_file.START_FAILED), os.path.join(folder, _FAILED))
    if not os.path.isdir(folder) or any(map(os.path.exists, failures)):
        return set()
    return {file.name for file in read(recording) if os.path.exists(file.copy + _RAN_SUFFIX)}


def _create_marker(path: str) -> None:
    with contextlib.suppress(OSError):  # a process that has changed its user cannot
        os.close(private_files.opener(path, os.O_WRONLY | os.O_CREAT))
