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
SIZE = _LAYOUT.size


class PauseRequest(NamedTuple):
    """The contents of a request file."""

    renewals: int  # stops rising if the supervisor dies, and the process then goes on
    in_any_loop: bool = False  # an inner loop's next iteration will do, not only the main loop's
    is_withdrawn: bool = False


def write(stem: str, request: PauseRequest) -> None:
    """Make or renew a request. On a full disk there is none, and the supervisor waits in vain."""
    with contextlib.suppress(OSError):
        # Truncating it would let the agent read an empty file.
        descriptor = os.open(stem + SUFFIX, os.O_WRONLY | os.O_CREAT, private_files.FILE_MODE)
        try:
            os.write(descriptor, _LAYOUT.pack(*request))
        finally:
            os.close(descriptor)


def remove_all(folder: str) -> None:
    """Remove a recording's request files, and the empty ones that its agents made to wait on."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(SUFFIX):
                os.remove(os.path.join(folder, name))


def decode(contents: bytes) -> PauseRequest | None:
    if len(contents) != SIZE:
        return None
    return PauseRequest(*_LAYOUT.unpack(contents))
