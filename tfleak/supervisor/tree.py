"""The memory of the job's process tree."""

import contextlib
import time

import psutil

_TIME_PER_COST = 100


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._members = [self._root]
        self._shared_bytes = 0
        self._next_survey = 0.0

    def members(self) -> list[psutil.Process]:
        self._find_members()
        return self._members

    def memory(self) -> tuple[int, list[int]]:
        """Resident bytes, with pages that members share counted once, and the members' pids."""
        if time.monotonic() >= self._next_survey:
            self._survey()
        resident = {}
        for process in self._members:
            with contextlib.suppress(psutil.Error):
                resident[process.pid] = process.memory_info().rss
        largest = max(resident.values(), default=0)
        return max(sum(resident.values()) - self._shared_bytes, largest), list(resident)

    def highest_resident(self) -> int:
        """The kernel's own record of any one member's peak, which no sampling can miss."""
        return max(map(_high_water_mark, self._members))

    def _survey(self) -> None:
        """Listing children reads all of /proc, and PSS walks page tables, so both are rationed."""
        began = time.monotonic()
        self._find_members()
        self._shared_bytes = 0
        if len(self._members) > 1:
            for process in self._members:
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_full_info()
                    self._shared_bytes += memory.rss - getattr(memory, "pss", memory.rss)
        self._next_survey = began + min((time.monotonic() - began) * _TIME_PER_COST, 5)

    def _find_members(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._members = [self._root, *self._root.children(recursive=True)]


def _high_water_mark(process: psutil.Process) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0
