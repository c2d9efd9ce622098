"""The supervisor's request that a process pause between two steps, so that it can be stopped there.

The request is a small file beside the process's stream. The supervisor renews it as long as it
wants the pause, and then marks it as withdrawn. The answer comes back on the status file.
"""

from __future__ import annotations

import contextlib
import os
import struct
from typing import NamedTuple

from tfleak.recording import private_files

SUFFIX = ".pause"
_LAYOUT = struct.Struct("<q??")


class Request(NamedTuple):
    renewals: int  # stops rising if the supervisor dies, and the process then goes on
    in_any_loop: bool = False  # the next round of an inner loop will do, not only of the main loop
    is_withdrawn: bool = False


def write(stem: str, request: Request) -> None:
    """Make or renew a request. On a full disk there is none, and the supervisor waits in vain."""
    with contextlib.suppress(OSError):
        # Truncating it would let the agent read an empty file.
        descriptor = os.open(stem + SUFFIX, os.O_WRONLY | os.O_CREAT, private_files.FILE_MODE)
        try:
            os.write(descriptor, _LAYOUT.pack(*request))
        finally:
            os.close(descriptor)


def remove(stem: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(stem + SUFFIX)


def decode(contents: bytes) -> Request | None:
    if len(contents) != _LAYOUT.size:
        return None
    return Request(*_LAYOUT.unpack(contents))
