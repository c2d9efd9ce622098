"""Tells from outside whether the job is in the middle of writing a file, such as a checkpoint.

It does not wait for a log that is stdout, stderr or opened to append. It cannot see a save to a
remote store, nor files that are each open for only an instant and are small or on a tmpfs.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

# A file that is still open counts as being written for this long after it last changed.
_QUIET_SECONDS = 5.0
_QUIET_SECONDS_OF_A_LOG = 1.0
# A checkpoint often has several files, so the next one gets this long to be opened.
_SECONDS_BETWEEN_FILES = 1.0
# Between two polls, this much is more than a few lines of logs or the agent's own recording.
_MIN_BYTES_OF_AN_UNSEEN_SAVE = 128 << 10
_UNSEEN_FILES = "its files"  # in place of a path
_NOT_STORAGE = ("/dev/", "/proc/", "/sys/")
_FIRST_OWN_DESCRIPTOR = 3  # after stdin, stdout and stderr


@dataclass
class _OpenFile:
    first_seen: float
    changed_at: float
    size: int
    modified_ns: int
    is_stream: bool  # it is stdout or stderr, or was opened to append


@dataclass(frozen=True)
class _WriteCounts:
    """The kernel's two counts of a process's writes. Each can exceed what it wrote to files."""

    dirtied: int  # in whole folios of the page cache, which can be megabytes for one byte
    passed: int  # to `write` and its like, for pipes and sockets too


class Saves:
    """Follows the regular files that the job's processes have open for writing.

    A log is open for most of the run, and would never be finished. A save is opened, written and
    closed. One that is closed again before the next poll shows in the kernel's count of the bytes
    that a process has written. This needs Linux's /proc. Elsewhere it sees no file.
    """

    def __init__(self, recording: Path) -> None:
        self._ignored = (*_NOT_STORAGE, os.path.join(os.path.realpath(recording), ""))
        self._own_output = _own_output()
        self._open: dict[tuple[str, int], _OpenFile] = {}  # by path and inode
        self._logs: set[tuple[str, int]] = set()
        self._last_closed: tuple[float, str] | None = None
        self._bytes_written: dict[int, _WriteCounts] = {}  # by pid

    def poll(self, pids: Iterable[int], time: float) -> None:
        """Note which files the processes have opened, changed and closed since the last poll."""
        pids = list(pids)
        unexplained = self._newly_written_by(pids)
        found: dict[tuple[str, int], _OpenFile] = {}
        for pid in pids:
            for path, status, is_stream in self._files_being_written(pid):
                key = (path, status.st_ino)
                if key in found:
                    continue
                file = self._open.get(key)
                if file is None or status.st_size < file.size:  # new, or being written anew
                    file = _OpenFile(time, time, status.st_size, status.st_mtime_ns, is_stream)
                    self._logs.discard(key)
                    if (status.st_dev, status.st_ino) in self._own_output:
                        self._logs.add(key)
                elif (status.st_size, status.st_mtime_ns) != (file.size, file.modified_ns):
                    unexplained -= status.st_size - file.size
                    file.changed_at = time
                    file.size, file.modified_ns = status.st_size, status.st_mtime_ns
                found[key] = file
        if unexplained >= _MIN_BYTES_OF_AN_UNSEEN_SAVE:
            self._last_closed = (time, _UNSEEN_FILES)
        for path, _ in self._open.keys() - found.keys():
            self._last_closed = (time, path)
        self._logs.intersection_update(found)
        self._open = found

    def treat_as_logs(self, opened_before: float) -> None:
        """Treat as logs the files that have been open without a break since before this time."""
        self._logs.update(k for k, file in self._open.items() if file.first_seen <= opened_before)

    def in_progress(self, time: float) -> str | None:
        """Return the path of a file, other than a log, that the job seems to be saving."""
        for path, _ in self._open_saves(time):
            return path
        if self._last_closed and time - self._last_closed[0] < _SECONDS_BETWEEN_FILES:
            return self._last_closed[1]
        return None

    def has_open_save_begun_between(self, earliest: float, latest: float, time: float) -> bool:
        """Tell whether a save that was first seen between these two times is still open.

        Streams are left out, since a loop that writes to one is most often logging.
        """
        files = [file for _, file in self._open_saves(time) if not file.is_stream]
        return any(earliest <= file.first_seen <= latest for file in files)

    def are_logs_quiet(self, time: float) -> bool:
        """Tell whether no log has just changed. One that goes on changing may be a long save.

        A stream that has long been open is certain to be a log, and is left out.
        """
        logs = [self._open[key] for key in self._logs if not self._open[key].is_stream]
        return all(time - log.changed_at >= _QUIET_SECONDS_OF_A_LOG for log in logs)

    def _open_saves(self, time: float) -> Iterator[tuple[str, _OpenFile]]:
        for key, file in self._open.items():
            if key not in self._logs and time - file.changed_at < _QUIET_SECONDS:
                yield key[0], file

    def _newly_written_by(self, pids: Iterable[int]) -> int:
        """Return how many bytes these processes have written to storage since the last poll."""
        before = self._bytes_written
        self._bytes_written = {pid: _bytes_written_by(pid) for pid in pids}
        total = 0
        for pid, counts in self._bytes_written.items():
            earlier = before.get(pid, counts)
            total += min(counts.dirtied - earlier.dirtied, counts.passed - earlier.passed)
        return total

    def _files_being_written(self, pid: int) -> Iterator[tuple[str, os.stat_result, bool]]:
        """Yield each file's path and status, and whether it is a stream."""
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:  # it has ended, or belongs to another user now
            return
        for descriptor in descriptors:
            link = f"/proc/{pid}/fd/{descriptor}"
            with contextlib.suppress(OSError):  # it has just been closed
                path = os.readlink(link)
                if not path.startswith("/") or path.startswith(self._ignored):
                    continue
                flags = _number_in(f"/proc/{pid}/fdinfo/{descriptor}", b"flags:", base=8)
                if not flags & (os.O_WRONLY | os.O_RDWR):
                    continue
                status = os.stat(link)
                is_stream = int(descriptor) < _FIRST_OWN_DESCRIPTOR or bool(flags & os.O_APPEND)
                if stat.S_ISREG(status.st_mode) and status.st_nlink > 0:
                    yield path, status, is_stream


def _own_output() -> set[tuple[int, int]]:
    """Return the devices and inodes of tfleak's stdout and stderr, which the job inherits."""
    found = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            found.add((status.st_dev, status.st_ino))
    return found


def _bytes_written_by(pid: int) -> _WriteCounts:
    path = f"/proc/{pid}/io"
    try:
        return _WriteCounts(_number_in(path, b"write_bytes:"), _number_in(path, b"wchar:"))
    except OSError:  # it has ended, or the kernel does not count
        return _WriteCounts(0, 0)


def _number_in(path: str, name: bytes, base: int = 10) -> int:
    """Return the value of a field in a file of /proc, or 0 if it has no such field."""
    for line in Path(path).read_bytes().splitlines():
        if line.startswith(name):
            return int(line.split()[1], base)
    return 0
