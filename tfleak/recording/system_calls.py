"""The system calls with which a recording is written, without giving up the GIL.

The agent pauses the job's garbage collector while it works, so the job must not run meanwhile. On
other systems than Linux these are the functions of `os`, which do give up the GIL.
"""

from __future__ import annotations

import ctypes
import errno
import os
import sys
from typing import Any

# glibc has had a function of this name only since 2.33.
_FSTAT_NUMBERS = {"x86_64": 5, "aarch64": 80}
_Status = ctypes.c_uint64 * 32  # room for a `struct stat`, which begins with the device and inode
_Room = ctypes.c_char * 256

if sys.platform == "linux" and os.uname().machine in _FSTAT_NUMBERS and sys.maxsize > 1 << 32:
    _libc = ctypes.PyDLL(None, use_errno=True)
    _fstat = ctypes.c_long(_FSTAT_NUMBERS[os.uname().machine])

    def _call(function: Any, *arguments: object) -> int:
        while True:
            result: int = function(*arguments)
            if result >= 0:
                return result
            number = ctypes.get_errno()
            if number != errno.EINTR:
                raise OSError(number, os.strerror(number))

    def open_file(path: str, flags: int, mode: int) -> int:
        try:
            return _call(_libc.open, os.fsencode(path), flags | os.O_CLOEXEC, mode)
        except OSError as error:
            error.filename = path
            raise

    def write(descriptor: int, data: bytes) -> int:
        return _call(_libc.write, descriptor, data, ctypes.c_size_t(len(data)))

    def read(descriptor: int, size: int) -> bytes:
        room = _Room()
        count = _call(_libc.read, descriptor, room, ctypes.c_size_t(min(size, len(room))))
        return ctypes.string_at(room, count)

    def rewind(descriptor: int) -> None:
        _call(_libc.lseek, descriptor, ctypes.c_int64(0), os.SEEK_SET)

    def identity(descriptor: int) -> tuple[int, int]:
        """Return the device and inode of an open file."""
        status = _Status()
        _call(_libc.syscall, _fstat, ctypes.c_long(descriptor), status)
        return status[0], status[1]

else:
    # Taken now, as the job may patch them.
    _open, _write, _lseek, _stat = os.open, os.write, os.lseek, os.fstat

    def open_file(path: str, flags: int, mode: int) -> int:
        return _open(path, flags, mode)

    def write(descriptor: int, data: bytes) -> int:
        return _write(descriptor, data)

    def read(descriptor: int, size: int) -> bytes:
        return os.read(descriptor, size)

    def rewind(descriptor: int) -> None:
        _lseek(descriptor, 0, os.SEEK_SET)

    def identity(descriptor: int) -> tuple[int, int]:
        status = _stat(descriptor)
        return status.st_dev, status.st_ino
