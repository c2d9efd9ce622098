"""Shows progress and memory warnings while the job runs."""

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
        """Return the warning that memory is near its limit, with the largest holders.

        A container's OOM kill also ends tfleak and discards its disk, so this text in the log may
        be all that the user gets.
        """
        usage = (
            f"{status.percent_reached}% of the memory limit is in use at step {status.steps:,}: "
            f"{size(status.in_use)} of {size(status.limit)}."
        )
        heading = "The largest holders:" if status.holders else "No holder is known."
        lines = [f"{usage} {heading}"]
        for held, label in status.holders:
            lines.append(f"{size(held):>10}  {printable(label)}")
        if status.kills_all and self.folder:
            command = f"tfleak report {printable(shlex.quote(str(self.folder)))}"
            lines.append(f"A kill here takes tfleak too. If its disk is left, run: {command}")
        prefix = "tfleak" if self.rank is None else f"tfleak (rank {self.rank})"
        return "\n".join(f"{prefix}: {line}" for line in lines)
