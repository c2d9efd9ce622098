"""A file of ours in a process that may close every descriptor, and reuse its number."""

from __future__ import annotations

import os
from os import close, dup2, fstat  # taken now, as the job may patch them
from os import open as open_file

_FLAGS = os.O_WRONLY | getattr(os, "O_BINARY", 0)


class OwnFile:
    def __init__(self, path: str, flags: int) -> None:
        self._path, self._appending = path, flags & os.O_APPEND
        self._number = open_file(path, _FLAGS | flags, 0o666)
        self._identity = _identity(self._number)

    def descriptor(self) -> int:
        if not self._is_open():
            self._number = open_file(self._path, _FLAGS | self._appending)
            self._identity = _identity(self._number)
        return self._number

    def move_to(self, path: str) -> None:
        """Another thread may be about to write, so the descriptor keeps its number."""
        new = open_file(path, _FLAGS | self._appending | os.O_CREAT, 0o666)
        was_open, self._path, self._identity = self._is_open(), path, _identity(new)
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
            return _identity(self._number) == self._identity
        except OSError:
            return False


def _identity(descriptor: int) -> tuple[int, int]:
    status = fstat(descriptor)
    return status.st_dev, status.st_ino
