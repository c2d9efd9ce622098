"""One line of progress on the terminal's bottom row.

The job writes straight to the terminal, so tfleak cannot know where the cursor is. It takes the
bottom row out of the scrolling region instead, and puts the cursor back after every update. The
job's output, carriage returns and all, never meets that row.
"""

import contextlib
import os
import signal
import time
from types import FrameType
from typing import Any, TextIO, TypeVar

from rich.cells import set_cell_size

from tfleak.render.cells import printable
from tfleak.report.words import size

_SAVE, _RESTORE, _CLEAR_LINE = "\x1b7", "\x1b8", "\x1b[2K"
_DOWN_SCROLLING, _UP, _SCROLL_ALL, _CLEAR_BELOW = "\x1bD", "\x1b[A", "\x1b[r", "\x1b[J"
_SECONDS_BETWEEN_UPDATES = 0.5
_FEWEST_ROWS = 5

Line = TypeVar("Line", bound="ProgressLine")


class ProgressLine:
    """Does nothing unless `stream` is a terminal that this process has in the foreground."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        capable = os.name == "posix" and os.environ.get("TERM", "dumb") != "dumb"
        self._enabled = capable and stream.isatty()
        self._rows: int | None = None  # the terminal's height, while a row is taken
        self._due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        self._on_suspend: Any = None

    def __enter__(self: Line) -> Line:
        if self._enabled and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            self._on_suspend = signal.signal(signal.SIGTSTP, self._suspend)
        return self

    def __exit__(self, *_: object) -> None:
        self._release()
        if self._on_suspend is not None:
            signal.signal(signal.SIGTSTP, self._on_suspend)

    def update(self, steps: int, memory: int, holder: str, held: int) -> None:
        if not self._enabled or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        with contextlib.suppress(OSError):
            descriptor = self.stream.fileno()
            columns, rows = os.get_terminal_size(descriptor)
            if os.tcgetpgrp(descriptor) != os.getpgrp() or rows < _FEWEST_ROWS:
                return
            text = f"tfleak  step {steps:,}  memory {size(memory)}"
            if held:
                text += f"  largest: {printable(holder)}, {size(held)}"
            taking = ""
            if rows != self._rows:
                # Scroll first if the cursor is on the bottom row. Setting a region homes it.
                taking = f"{_SAVE}{_SCROLL_ALL}{_RESTORE}{_CLEAR_BELOW}{_DOWN_SCROLLING}{_UP}"
                taking += f"{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}"
                self._rows = rows
            line = set_cell_size(text, columns - 1).rstrip()
            self._write(
                f"{taking}{_SAVE}\x1b[{rows};1H\x1b[0;2m{_CLEAR_LINE}{line}\x1b[0m{_RESTORE}"
            )

    def _release(self) -> None:
        if self._rows is not None:
            rows, self._rows = self._rows, None
            self._write(f"{_SAVE}{_SCROLL_ALL}\x1b[{rows};1H{_CLEAR_LINE}{_RESTORE}")

    def _write(self, text: str) -> None:
        """In one write, so that none of the job's output lands while the cursor is away."""
        with contextlib.suppress(OSError):
            os.write(self.stream.fileno(), text.encode(self.stream.encoding, "replace"))

    def _suspend(self, number: int, _: FrameType | None) -> None:
        self._release()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.signal(number, self._suspend)
