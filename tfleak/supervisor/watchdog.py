"""Gets the stacks of a process whose agent has fallen silent, because one call keeps the GIL."""

import contextlib
import ctypes
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from tfleak.recording import status_file
from tfleak.recording.events import Frame, Frozen, Thread, UserText

_SILENCE_SECONDS = 4.0
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}  # glibc has a wrapper only from 2.30
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_MAX_THREADS = 12
_MAX_FRAMES = 10


@dataclass
class _Silence:
    """A period in which an agent has taken no sample."""

    since: float  # the time of the agent's last sample
    seconds: float = 0.0  # how long the supervisor has seen it last
    offset: int | None = None  # where the dump will begin, once it has been asked for
    answered: bool = False


class Watchdog:
    """Notices an agent that has stopped sampling, and has its process dump every stack."""

    def __init__(self) -> None:
        # Maps each stream's stem to the time of its last check, and its current silence.
        self._silences: dict[str, tuple[float, _Silence]] = {}

    def check(
        self, pid: int, stem: str, progress: status_file.AgentProgress, time: float
    ) -> list[Frozen]:
        """Request the stacks of a silent process. Return them from a later call, once."""
        if not progress.watchdog_thread:
            return []
        checked_at, silence = self._silences.get(stem, (time, _Silence(0)))
        if silence.since != progress.sampled_at:
            silence = _Silence(progress.sampled_at)
        self._silences[stem] = time, silence
        # A long gap means that Ctrl-Z stopped the supervisor too, and the job is about to go on.
        silence.seconds += min(time - checked_at, 0.5)
        if silence.seconds < _SILENCE_SECONDS or silence.answered:
            return []
        path = Path(stem + status_file.STACKS_SUFFIX)
        with contextlib.suppress(OSError, AttributeError, psutil.Error):
            if silence.offset is None:
                silence.offset = _request_dump(pid, progress, path)
            elif dump := path.read_bytes()[silence.offset :]:
                silence.answered = True
                return [Frozen(pid, silence.since, _parse_dump(dump.decode("ascii", "replace")))]
        return []


def _request_dump(pid: int, progress: status_file.AgentProgress, path: Path) -> int | None:
    """Signal the agent to append all stacks to `path`, and return the offset where they begin.

    Return None, and send nothing, if the process is stopped or the signal could harm it.
    """
    # The job may have closed the descriptor, and have opened a file of its own since.
    is_ours = os.path.samefile(f"/proc/{pid}/fd/{progress.watchdog_descriptor}", path)
    # If the signal were no longer caught, it would end the job.
    is_caught = _catches_signal(pid, status_file.STACKS_SIGNAL)
    if not is_ours or not is_caught or "stop" in psutil.Process(pid).status():
        return None
    offset = path.stat().st_size
    # Signal the agent's own thread, so that none of the job's calls is interrupted.
    if tgkill := _TGKILL.get(platform.machine()):
        numbers = (tgkill, pid, progress.watchdog_thread, status_file.STACKS_SIGNAL)
        ctypes.CDLL(None).syscall(*map(ctypes.c_long, numbers))
    return offset


def _catches_signal(pid: int, number: int) -> bool:
    found = re.search(rb"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
    if not found:
        return False
    caught_mask = int(found[1], 16)
    return bool(caught_mask & (1 << (number - 1)))


def _parse_dump(dump: str) -> list[Thread]:
    """Return the job's threads in a faulthandler dump, oldest first.

    faulthandler lists the oldest thread last, and calls the signalled one the current thread.
    """
    stacks = [block for block in dump.split("\n\n") if not block.startswith("Current thread")]
    threads = []
    for number, block in enumerate(reversed(stacks)):
        found = _FRAME.findall(block)[:_MAX_FRAMES]
        frames = [Frame(file, int(line), function, UserText("")) for file, line, function in found]
        if frames:
            name = f"thread {number}" if number else "MainThread"
            threads.append(Thread(UserText(name), frames))
    return threads[:_MAX_THREADS]
