"""Tells from outside whether the job is in the middle of writing a file, such as a checkpoint."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

# A file that is still open counts as being written for this long after it last changed.
_QUIET_SECONDS, _QUIET_SECONDS_OF_A_LOG = 5.0, 1.0
# A checkpoint often has several files, so the next one gets this long to be opened.
_SECONDS_BETWEEN_FILES = 1.0
_NOT_STORAGE = ("/dev/", "/proc/", "/sys/")
_FIRST_OWN_DESCRIPTOR = 3  # after stdin, stdout and stderr


@dataclass
class _OpenFile:
    first_seen: float
    changed_at: float
    size: int
    modified_ns: int


class Saves:
    """Follows the regular files that the job's processes have open for writing.

    A log is open for most of the run, and would never be finished. A save is opened, written and
    closed. This needs Linux's /proc. Elsewhere it sees no file.
    """

    def __init__(self, recording: Path) -> None:
        self._ignored = (*_NOT_STORAGE, os.path.join(os.path.realpath(recording), ""))
        self._open: dict[tuple[str, int], _OpenFile] = {}  # by path and inode
        self._logs: set[tuple[str, int]] = set()
        self._last_closed: tuple[float, str] | None = None

    def look(self, pids: Iterable[int], time: float) -> None:
        found = {}
        for pid in pids:
            for path, status in self._files_being_written(pid):
                key = (path, status.st_ino)
                file = self._open.get(key)
                if file is None or status.st_size < file.size:  # new, or being written anew
                    file = _OpenFile(time, time, status.st_size, status.st_mtime_ns)
                    self._logs.discard(key)
                elif (status.st_size, status.st_mtime_ns) != (file.size, file.modified_ns):
                    file = _OpenFile(file.first_seen, time, status.st_size, status.st_mtime_ns)
                found[key] = file
        for path, _ in self._open.keys() - found.keys():
            self._last_closed = (time, path)
        self._logs.intersection_update(found)
        self._open = found

    def take_for_logs(self, opened_before: float) -> None:
        """Treat as logs the files that have been open without a break since before this time."""
        self._logs.update(k for k, file in self._open.items() if file.first_seen <= opened_before)

    def in_progress(self, time: float) -> str | None:
        """Return the path of a file, other than a log, that the job seems to be saving."""
        for key, file in self._open.items():
            if key not in self._logs and time - file.changed_at < _QUIET_SECONDS:
                return key[0]
        if self._last_closed and time - self._last_closed[0] < _SECONDS_BETWEEN_FILES:
            return self._last_closed[1]
        return None

    def are_logs_quiet(self, time: float) -> bool:
        """Tell whether no log has just changed. One that goes on changing may be a long save."""
        changes = (self._open[key].changed_at for key in self._logs)
        return all(time - changed_at >= _QUIET_SECONDS_OF_A_LOG for changed_at in changes)

    def _files_being_written(self, pid: int) -> Iterator[tuple[str, os.stat_result]]:
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:  # it has ended, or belongs to another user now
            return
        for descriptor in descriptors:
            if int(descriptor) < _FIRST_OWN_DESCRIPTOR:
                continue
            link = f"/proc/{pid}/fd/{descriptor}"
            with contextlib.suppress(OSError):  # it has just been closed
                path = os.readlink(link)
                if not path.startswith("/") or path.startswith(self._ignored):
                    continue
                if not _is_open_to_overwrite(pid, descriptor):
                    continue
                status = os.stat(link)
                if stat.S_ISREG(status.st_mode) and status.st_nlink > 0:
                    yield path, status


def _is_open_to_overwrite(pid: int, descriptor: str) -> bool:
    """Tell whether a descriptor can write, and not only append, which spoils nothing if cut off."""
    for line in Path(f"/proc/{pid}/fdinfo/{descriptor}").read_bytes().splitlines():
        if line.startswith(b"flags:"):
            flags = int(line.split()[1], 8)
            return bool(flags & (os.O_WRONLY | os.O_RDWR)) and not flags & os.O_APPEND
    return False
