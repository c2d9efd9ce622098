"""Tells a recording that this user made in this folder from a copy of anyone's recording.

A recording names a command, so only an original may be run again. Its mark is the inode number and
change time of an empty file, which no archive, copy or download can preserve.
"""

from __future__ import annotations

import os

from tfleak.recording import private_files

_FILE = "origin"


def stamp(folder: str) -> str | None:
    """Create the marker file and return its mark, or None if it cannot be created."""
    try:
        with open(os.path.join(folder, _FILE), "a", opener=private_files.opener):
            pass
    except OSError:
        return None
    return read(folder)


def read(folder: str) -> str | None:
    """Return the folder's mark, or None if the marker file is missing or another user's."""
    try:
        status = os.lstat(os.path.join(folder, _FILE))
    except OSError:
        return None
    if hasattr(os, "getuid") and status.st_uid != os.getuid():
        return None
    return f"{status.st_ino}-{status.st_ctime_ns}"
