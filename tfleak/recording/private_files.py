"""Opens the files of a recording, which is not redacted, and so is readable only by its owner.

A process of the job's that has changed its user cannot enter the folder. It asks the supervisor to
open the file and pass it the descriptor: see `tfleak.supervisor.file_server`.
"""

from __future__ import annotations

import _socket
import contextlib
import errno
import os
import struct
from os import close, dup2  # taken now, as the job may patch them

from tfleak.recording import system_calls

FOLDER_MODE = 0o700
FILE_MODE = 0o600
SERVER_VARIABLE = "_TFLEAK_FILE_SERVER"  # its socket's name, its user's id and a password
LONGEST_MESSAGE = 8192
SECONDS_TO_ANSWER = 5.0
_BINARY = getattr(os, "O_BINARY", 0)

_server = os.environ.get(SERVER_VARIABLE)  # read now, as the job may clear its environment


def open_file(path: str, flags: int) -> int:
    """Return a descriptor, as `os.open` does."""
    try:
        descriptor = system_calls.open_file(path, flags, FILE_MODE)
    except PermissionError:
        if _server is None:
            raise
        return _ask_supervisor(_server, path, flags)
    if _server is not None and os.geteuid() == 0 and _owner(_server) != 0:
        _give_new_file(descriptor, _owner(_server))
    return descriptor


def opener(path: str, flags: int) -> int:
    """Open a file so that only its owner can read it. Pass this as `opener` to `open`."""
    return os.open(path, flags, FILE_MODE)


def _owner(server: str) -> int:
    return int(server.split()[1])


def _give_new_file(descriptor: int, owner: int) -> None:
    """Give a new file to the recording's owner, who could not read what `sudo` had made."""
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_size == 0:
            os.fchown(descriptor, owner, -1)


def _ask_supervisor(server: str, path: str, flags: int) -> int:
    """Have the supervisor open a file, and return the descriptor that it sends."""
    name, user, password = server.split()
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(SECONDS_TO_ANSWER)
        connection.connect("\0" + name)
        # Anyone can take the name once the supervisor has gone.
        credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        _, server_user, _ = struct.unpack("iII", credentials)  # pid, uid and gid
        if server_user != int(user):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        connection.send(os.fsencode(f"{password} {flags} {path}"), _socket.MSG_NOSIGNAL)
        answer, attached, _, _ = connection.recvmsg(
            LONGEST_MESSAGE, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC
        )
    finally:
        connection.close()
    if not attached:
        number = int(answer or errno.EACCES)
        raise OSError(number, os.strerror(number), path)
    _, _, payload = attached[0]
    (received_descriptor,) = struct.unpack("i", payload)
    return int(received_descriptor)


class OwnFile:
    """A file that stays open inside a job that may close any descriptor and reuse its number.

    It is reopened if its descriptor no longer refers to it.
    """

    def __init__(self, path: str, flags: int, access: int = os.O_WRONLY) -> None:
        self._path = path
        self._flags = access | _BINARY | (flags & os.O_APPEND)  # for opening it again
        self._number = open_file(path, self._flags | flags)
        self._identity = system_calls.identity(self._number)

    def descriptor(self) -> int:
        """Return a descriptor of the file, and reopen it first if the job has closed it."""
        if not self._is_open():
            self._number = open_file(self._path, self._flags)
            self._identity = system_calls.identity(self._number)
        return self._number

    def move_to(self, path: str) -> None:
        """Switch to another file, and create it if necessary.

        Another thread may be about to write, so the descriptor keeps its number.
        """
        new = open_file(path, self._flags | os.O_CREAT)
        was_open = self._is_open()
        self._identity = system_calls.identity(new)
        self._path = path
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
            return system_calls.identity(self._number) == self._identity
        except OSError:
            return False
