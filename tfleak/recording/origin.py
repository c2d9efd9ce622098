"""Tells a recording that was made in this place, by this user, from a copy of anyone's.

A recording names a command, so only the first kind may be run again. The mark is the inode number
and change time of an empty file: no archive, copy or download can carry those along.
"""

from __future__ import annotations

import os

from tfleak.recording import private_files

_FILE = "origin"


def stamp(folder: str) -> str | None:
    try:
        with open(os.path.join(folder, _FILE), "a", opener=private_files.opener):
            pass
    except OSError:
        return None
    return read(folder)


def read(folder: str) -> str | None:
    try:
        status = os.lstat(os.path.join(folder, _FILE))
    except OSError:
        return None
    if hasattr(os, "getuid") and status.st_uid != os.getuid():
        return None
    return f"{status.st_ino}-{status.st_ctime_ns}"
