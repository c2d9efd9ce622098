"""Keeps a job's latest verdict in the file that --verdict-file names."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.report import Report


class VerdictFile:
    """A file that is rewritten in place, since a mount such as /dev/termination-log has to be."""

    def __init__(self, path: Path) -> None:
        """Empty the file, so that an earlier run's verdict is not taken for this one's."""
        self._path = path
        try:
            self._overwrite(b"")
        except OSError as error:
            raise Misuse(f"Cannot write the verdict to {path}: {error.strerror}.") from error

    def update(self, report: "Report", folder: Path) -> None:
        """Write the verdict of a redacted report. A failure is ignored, as the job has begun."""
        from tfleak.render.brief import render_verdict

        with contextlib.suppress(OSError):
            self._overwrite(render_verdict(report, str(folder)))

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
