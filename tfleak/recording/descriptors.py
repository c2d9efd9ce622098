"""Keeps a file open inside a job that may close any descriptor and reuse its number."""

from __future__ import annotations

import os
from os import close, dup2  # taken now, as the job may patch them

from tfleak.recording.private_files import open_file
from tfleak.recording.system_calls import identity

_BINARY = getattr(os, "O_BINARY", 0)


class OwnFile:
    """An open file that is reopened if its descriptor no longer refers to it."""

    def __init__(self, path: str, flags: int, access: int = os.O_WRONLY) -> None:
        self._path = path
        self._flags = access | _BINARY | flags & os.O_APPEND  # to open it again
        self._number = open_file(path, self._flags | flags)
        self._identity = identity(self._number)

    def descriptor(self) -> int:
        """Return a descriptor of the file, and reopen it first if the job has closed it."""
        if not self._is_open():
            self._number = open_file(self._path, self._flags)
            self._identity = identity(self._number)
        return self._number

    def move_to(self, path: str) -> None:
        """Switch to another file, and create it if necessary.

        Another thread may be about to write, so the descriptor keeps its number.
        """
        new = open_file(path, self._flags | os.O_CREAT)
        was_open, self._path, self._identity = self._is_open(), path, identity(new)
        if was_open:
            dup2(new, self._number, inheritable=False)
            close(new)
        else:
            self._number = new

    def close(self) -> None:
        if self._is_open():
            close(self._number)

    def _is_open(self) -> bool:
        try:
            return identity(self._number) == self._identity
        except OSError:
            return False
