"""What the user is told while the job runs."""

import contextlib
import shlex
from pathlib import Path

from tfleak.render.progress import ProgressLine
from tfleak.render.wording import printable
from tfleak.report.words import size
from tfleak.supervisor.watcher import Status


class StatusLine(ProgressLine):
    rank: int | None = None
    folder: Path | None = None

    def show(self, status: Status) -> None:
        held, holder = status.holders[0] if status.holders else (0, "")
        self.update(status.steps, status.memory.bytes, holder.partition("  ")[0], held)
        if status.percent_reached:
            with contextlib.suppress(OSError):
                print(self._warning(status), file=self.stream, flush=True)

    def announce_save(self, path: str) -> None:
        text = f"tfleak: waiting for the job to finish writing {printable(path)} before it stops."
        with contextlib.suppress(OSError):
            print(text, file=self.stream, flush=True)

    def _warning(self, status: Status) -> str:
        """A container's OOM kill takes tfleak and its disk too. Only the log is left."""
        name = "tfleak" if self.rank is None else f"tfleak (rank {self.rank})"
        lines = [
            f"{status.percent_reached}% of the memory limit is in use at step {status.steps:,}: "
            f"{size(status.in_use)} of {size(status.limit)}. "
            + ("The largest holders:" if status.holders else "No holder is known."),
            *(f"{size(held):>10}  {printable(label)}" for held, label in status.holders),
        ]
        if status.kills_all and self.folder:
            command = f"tfleak report {printable(shlex.quote(str(self.folder)))}"
            lines.append(f"A kill here takes tfleak too. If its disk is left, run: {command}")
        return "\n".join(f"{name}: {line}" for line in lines)
