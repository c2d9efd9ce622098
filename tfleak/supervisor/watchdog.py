"""Gets the stacks of a process whose agent has fallen silent, because one call keeps the GIL."""

import contextlib
import ctypes
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from tfleak.recording import board
from tfleak.recording.events import Frame, Frozen, Thread, UserText

_SILENCE = 4.0
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}  # glibc has a wrapper only from 2.30
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_MOST_THREADS, _MOST_FRAMES = 12, 10


@dataclass
class _Silence:
    since: float  # the agent's last sample
    seconds: float = 0.0  # for which the supervisor has seen it go on
    offset: int | None = None  # where the dump will begin, once it has been asked for
    answered: bool = False


class Watchdog:
    def __init__(self) -> None:
        self._silences: dict[str, tuple[float, _Silence]] = {}

    def check(self, pid: int, stem: str, progress: board.Progress, time: float) -> list[Frozen]:
        if not progress.watchdog_thread:
            return []
        looked_at, silence = self._silences.get(stem, (time, _Silence(0)))
        if silence.since != progress.sampled_at:
            silence = _Silence(progress.sampled_at)
        self._silences[stem] = time, silence
        # After Ctrl-Z, both have been stopped, and the job is about to go on.
        silence.seconds += min(time - looked_at, 0.5)
        if silence.seconds < _SILENCE or silence.answered:
            return []
        path = Path(stem + board.STACKS_SUFFIX)
        with contextlib.suppress(OSError, AttributeError, psutil.Error):
            if silence.offset is None:
                silence.offset = _ask(pid, progress, path)
            elif dump := path.read_bytes()[silence.offset :]:
                silence.answered = True
                return [Frozen(pid, silence.since, _threads(dump.decode("ascii", "replace")))]
        return []


def _ask(pid: int, progress: board.Progress, path: Path) -> int | None:
    # The job may have closed the descriptor, and have opened a file of its own since.
    is_ours = os.path.samefile(f"/proc/{pid}/fd/{progress.watchdog_descriptor}", path)
    # Were it no longer caught, the signal would end the job.
    caught = re.search(rb"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
    is_caught = caught and int(caught[1], 16) & 1 << (board.STACKS_SIGNAL - 1)
    if not (is_ours and is_caught) or "stop" in psutil.Process(pid).status():
        return None
    offset = path.stat().st_size
    # To the agent's own thread, so that none of the job's calls is interrupted.
    if tgkill := _TGKILL.get(platform.machine()):
        numbers = (tgkill, pid, progress.watchdog_thread, board.STACKS_SIGNAL)
        ctypes.CDLL(None).syscall(*map(ctypes.c_long, numbers))
    return offset


def _threads(dump: str) -> list[Thread]:
    """faulthandler calls the signalled thread the current one, and lists the oldest last."""
    stacks = [block for block in dump.split("\n\n") if not block.startswith("Current thread")]
    threads = []
    for number, block in enumerate(reversed(stacks)):
        found = _FRAME.findall(block)[:_MOST_FRAMES]
        frames = [Frame(file, int(line), function, UserText("")) for file, line, function in found]
        threads.append(Thread(UserText(f"thread {number}" if number else "MainThread"), frames))
    return [thread for thread in threads if thread.frames][:_MOST_THREADS]
