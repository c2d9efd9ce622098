"""Reads the list of the files that a job wrote, which native/written_files.c has made.

The list has absolute paths, each ended by a zero byte. It is not an event, so it never reaches a
report or a bundle.
"""

from __future__ import annotations

import os
import re

_LIST = "written-files"
_NOT_STORAGE = ("/dev/", "/proc/", "/sys/")
# Python's bytecode, and AutoGraph's temporary modules, which a job that is stopped leaves behind.
_BY_PRODUCT = re.compile(r".*\.pyc|__autograph_generated_file\w+\.py")


def read(recording: str) -> list[str]:
    """Return the files that the job opened for writing or renamed, and that still exist, sorted.

    A path that ends with a slash is a folder. It was renamed, or had too many files to list. The
    result is empty for a run without the ledger.
    """
    try:
        with open(os.path.join(recording, _LIST), "rb") as file:
            listed = file.read().split(b"\0")[:-1]
    except OSError:
        return []
    found = set()
    for entry in set(listed):
        path = os.path.realpath(os.fsdecode(entry))
        if path.startswith(_NOT_STORAGE) or _BY_PRODUCT.fullmatch(os.path.basename(path)):
            continue
        if os.path.isdir(path):
            found.add(os.path.join(path, ""))
        elif os.path.isfile(path):
            found.add(path)
    return sorted(found)
