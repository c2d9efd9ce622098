"""Shows one line of progress on the terminal's bottom row.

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

from tfleak.render.wording import printable
from tfleak.report.words import size

_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"
_CURSOR_UP = "\x1b[A"
_CURSOR_DOWN_OR_SCROLL = "\x1bD"
_RESET_SCROLL_REGION = "\x1b[r"
_CLEAR_LINE = "\x1b[2K"
_CLEAR_BELOW = "\x1b[J"
_DIM = "\x1b[0;2m"
_RESET_STYLE = "\x1b[0m"

_SECONDS_BETWEEN_UPDATES = 0.5
_MIN_TERMINAL_ROWS = 5

Line = TypeVar("Line", bound="ProgressLine")


class ProgressLine:
    """A context manager that keeps a progress line on the bottom row of a terminal.

    It does nothing unless `stream` is a terminal that this process has in the foreground.
    """

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        capable = os.name == "posix" and os.environ.get("TERM", "dumb") != "dumb"
        self._enabled = capable and stream.isatty()
        self._rows: int | None = None  # the terminal's height, while a row is reserved
        self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        self._previous_handler: Any = None

    def __enter__(self: Line) -> Line:
        if self._enabled and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            self._previous_handler = signal.signal(signal.SIGTSTP, self._suspend)
        return self

    def __exit__(self, *_: object) -> None:
        self._release()
        if self._previous_handler is not None:
            signal.signal(signal.SIGTSTP, self._previous_handler)

    def update(self, steps: int, memory: int, holder: str, held: int) -> None:
        """Show the job's steps, its memory, and its largest holder with the bytes that it holds."""
        if not self._enabled or time.monotonic() < self._next_update:
            return
        self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        with contextlib.suppress(OSError):
            descriptor = self.stream.fileno()
            columns, rows = os.get_terminal_size(descriptor)
            if os.tcgetpgrp(descriptor) != os.getpgrp() or rows < _MIN_TERMINAL_ROWS:
                return
            text = f"tfleak  step {steps:,}  memory {size(memory)}"
            if held:
                text += f"  largest: {printable(holder)}, {size(held)}"
            output = ""
            if rows != self._rows:
                output = _reserve_bottom_row(rows)
                self._rows = rows
            line = set_cell_size(text, columns - 1).rstrip()
            output += _keep_cursor(f"{_move_to_row(rows)}{_DIM}{_CLEAR_LINE}{line}{_RESET_STYLE}")
            self._write(output)

    def _release(self) -> None:
        """Clear the bottom row and give it back to the scrolling region."""
        if self._rows is not None:
            rows, self._rows = self._rows, None
            self._write(_keep_cursor(_RESET_SCROLL_REGION + _move_to_row(rows) + _CLEAR_LINE))

    def _write(self, text: str) -> None:
        # A single write keeps the job's output from landing while the cursor is on the bottom row.
        with contextlib.suppress(OSError):
            os.write(self.stream.fileno(), text.encode(self.stream.encoding, "replace"))

    def _suspend(self, number: int, _: FrameType | None) -> None:
        """Handle Ctrl-Z: restore the terminal, stop, and handle it again once resumed."""
        self._release()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.signal(number, self._suspend)


def _reserve_bottom_row(rows: int) -> str:
    """Return the escape codes that take the bottom row out of the scrolling region."""
    # Setting a region moves the cursor to the top left, so the cursor is saved around it.
    reset_region = _keep_cursor(_RESET_SCROLL_REGION)
    # Going down and up again scrolls only if the cursor is on the bottom row.
    leave_bottom_row = _CLEAR_BELOW + _CURSOR_DOWN_OR_SCROLL + _CURSOR_UP
    set_region = _keep_cursor(f"\x1b[1;{rows - 1}r")
    return reset_region + leave_bottom_row + set_region


def _keep_cursor(output: str) -> str:
    """Wrap output in the codes that save and restore the cursor's position."""
    return _SAVE_CURSOR + output + _RESTORE_CURSOR


def _move_to_row(row: int) -> str:
    return f"\x1b[{row};1H"
