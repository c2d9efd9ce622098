"""Keeps a job's latest verdict in the file that --verdict-file names."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tfleak.session.commands import refuse_to_overwrite_script
from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.report import Report

_STDOUT_AND_STDERR = (1, 2)
# Ranks that share the file keep the worst verdict. One that is unknown may hide a leak.
_WORST_FIRST = (b"LEAK", b"RETAINED", b"ALLOCATOR", b"INCONCLUSIVE", b"HEALTHY")


class VerdictFile:
    """A file that is rewritten in place, since a mount such as /dev/termination-log has to be.

    If it is the job's stdout or stderr, each verdict is added to that, and nothing is erased.
    """

    def __init__(self, path: Path, output: Path | None = None) -> None:
        """Empty the file, so that an earlier run's verdict is not taken for this one's.

        `output` is the folder of -o. No file is created there yet, as it has to be new or empty.
        """
        refuse_to_overwrite_script("--verdict-file", path)
        self._path = path
        self._stream = _standard_stream_at(path)
        self._written = b""
        is_in_output = output and os.path.realpath(path.parent) == os.path.realpath(output)
        if self._stream or (is_in_output and not os.path.exists(path)):
            return
        try:
            self._overwrite(b"")
        except OSError as error:
            raise Misuse(f"Cannot write the verdict to {path}: {error.strerror}.") from error

    def update(self, report: "Report", folder: Path) -> None:
        """Write the verdict of a redacted report. A failure is ignored, as the job has begun."""
        from tfleak.render.brief import render_verdict

        data = render_verdict(report, str(folder))
        with contextlib.suppress(OSError):
            if self._stream:
                os.write(self._stream, data)
            elif report.run.rank is None or self._may_replace_with(data):
                self._overwrite(data)

    def _may_replace_with(self, data: bytes) -> bool:
        """Return False if the file has another rank's verdict, and that is at least as bad."""
        present = b""
        with contextlib.suppress(OSError):
            if self._path.is_file():
                present = self._path.read_bytes()
        return present == self._written or _position(data) < _position(present)

    def _overwrite(self, data: bytes) -> None:
        # Without O_NONBLOCK, a pipe that nobody reads would hold tfleak up for ever.
        flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)
        descriptor = os.open(self._path, flags, 0o666)
        try:
            # Truncating comes last, so that no kill finds the file empty.
            os.write(descriptor, data)
            with contextlib.suppress(OSError):  # it is a device or a pipe
                os.ftruncate(descriptor, len(data))
        finally:
            os.close(descriptor)
        self._written = data


def _standard_stream_at(path: Path) -> int | None:
    """Return the descriptor of stdout or stderr, if it writes to this file."""
    for descriptor in _STDOUT_AND_STDERR:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
    return None


def _position(text: bytes) -> int:
    """Return the place of a text's verdict in `_WORST_FIRST`. A text without one comes last."""
    word = text.partition(b" ")[0]
    return _WORST_FIRST.index(word) if word in _WORST_FIRST else len(_WORST_FIRST)
