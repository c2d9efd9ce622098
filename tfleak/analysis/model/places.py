"""Formats files and lines for the report, with paths as short as can still be told apart."""

import posixpath
from collections.abc import Iterable, Sequence
from itertools import groupby

from tfleak.recording.events import Call, Frame
from tfleak.report.locations import CELL, at


class Places:
    def __init__(self, directory: str | None, frames: Iterable[Frame]) -> None:
        """Make paths relative to the job's `directory`, or else to the frames' common folder."""
        self._roots = [directory] if directory else []
        outside = [
            posixpath.dirname(frame.file)
            for frame in frames
            if frame.file.startswith("/") and self.file(frame) == frame.file
        ]
        if outside:
            self._roots.append(posixpath.commonpath(outside))

    def file(self, frame: Frame) -> str:
        for root in self._roots:
            if root != "/" and frame.file.startswith(root + "/"):
                return frame.file[len(root) + 1 :]
        return frame.file

    def line(self, frame: Frame) -> str:
        return at(self.file(frame), frame.line)

    def quoted(self, frame: Frame) -> str:
        return f"`{frame.source}` at {self.line(frame)}"

    def callers(self, frames: Sequence[Frame]) -> list[str]:
        """Return the lines that called the first frame, innermost first."""
        shown = [*frames[:1], *(frame for frame in frames[1:] if not _is_cell_magic(frame))]
        # A comprehension or lambda has a frame of its own on its caller's line, so drop repeats.
        lines = [line for line, _ in groupby(map(self.line, shown))]
        return lines[1:]

    def of(self, call: Call) -> str:
        """Return the file and line of a call."""
        return self.line(call.frames[0]) if call.frames else "an unknown line"


def _is_cell_magic(frame: Frame) -> bool:
    """Return whether a frame is the call that IPython generates for a `%%` line."""
    is_call = not frame.source or frame.source.startswith("get_ipython().run_cell_magic(")
    return is_call and bool(CELL.search(frame.file))
