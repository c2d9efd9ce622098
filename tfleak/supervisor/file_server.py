"""Opens files in the private recording for a process of the job that has changed its user.

The folder's mode never changes, and the files stay the owner's. A process proves that it belongs to
the job with a password from its environment. It can write to agents' files, and can read only the
requests for a pause.
"""

import contextlib
import errno
import hmac
import os
import re
import secrets
import signal
import socket
import sys
import threading
from pathlib import Path

from tfleak.recording import private_files, status_file

# These are the names that `tfleak.recording.parts.stem_of` gives, with each suffix.
_WRITABLE = re.compile(rf"agent-\d+-\d+\.(jsonl|board|stacks|\d+\.part)|{status_file.FIRST_AGENT}")
_READABLE = re.compile(r"agent-\d+-\d+\.pause")
_ALLOWED_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL
_REQUEST_TIMEOUT_SECONDS = 1.0


class FileServer:
    """Serves while its `with` block lasts. The job needs `variables` in its environment."""

    def __init__(self, recording: Path) -> None:
        self._recording = str(recording)
        self._password = secrets.token_hex(16)
        self._undo = contextlib.ExitStack()
        self.variables: dict[str, str] = {}

    def __enter__(self) -> "FileServer":
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # a sandbox may forbid sockets
                self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _start(self) -> None:
        """Listen on a new socket, on a thread, and set `variables` to its address."""
        name = f"tfleak-{secrets.token_hex(8)}"
        listener = self._undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind("\0" + name)  # an abstract name, which needs no folder that all can enter
        listener.listen(socket.SOMAXCONN)
        # The thread inherits this mask, and so leaves the signals to the main thread.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=self._serve, args=(listener,), daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        self._undo.callback(listener.shutdown, socket.SHUT_RDWR)  # which ends `accept`
        self.variables[private_files.SERVER_VARIABLE] = f"{name} {os.geteuid()} {self._password}"

    def _serve(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with connection, contextlib.suppress(OSError, ValueError):
                connection.settimeout(_REQUEST_TIMEOUT_SECONDS)
                self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        """Read one request, and reply with an open descriptor or with an errno."""
        password, flags, path = connection.recv(private_files.LONGEST_MESSAGE).split(b" ", 2)
        if not hmac.compare_digest(password, self._password.encode()):
            return
        try:
            descriptor = self._open(os.fsdecode(path), int(flags))
        except OSError as error:
            connection.send(str(error.errno).encode())
            return
        try:
            socket.send_fds(connection, [b"0"], [descriptor])
        finally:
            os.close(descriptor)

    def _open(self, path: str, flags: int) -> int:
        folder, name = os.path.split(path)
        allowed = _WRITABLE if flags & os.O_WRONLY else _READABLE
        if folder != self._recording or not allowed.fullmatch(name):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return os.open(path, flags & _ALLOWED_FLAGS, private_files.FILE_MODE)
