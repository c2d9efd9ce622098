"""Files and lines, as short as they can be while still telling them apart."""

import posixpath
from collections.abc import Iterable, Sequence
from itertools import groupby

from tfleak.recording.events import Call, Frame
from tfleak.report.locations import CELL, at


class Places:
    def __init__(self, directory: str | None, frames: Iterable[Frame]) -> None:
        """Paths are relative to where the job was started, or else to the top of its files."""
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
        """A comprehension or lambda is a frame of its own on its caller's line."""
        own = [*frames[:1], *(frame for frame in frames[1:] if not _is_cell_magic(frame))]
        return [line for line, _ in groupby(map(self.line, own))][1:]

    def of(self, call: Call) -> str:
        return self.line(call.frames[0]) if call.frames else "an unknown line"


def _is_cell_magic(frame: Frame) -> bool:
    """The call that IPython makes of a `%%` line."""
    is_call = not frame.source or frame.source.startswith("get_ipython().run_cell_magic(")
    return is_call and bool(CELL.search(frame.file))
