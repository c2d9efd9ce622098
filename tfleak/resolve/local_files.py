"""Completes a recording from this machine's files: native libraries, and the job's data files.

What is found is saved into the recording, since the files may be gone when it is next read. A
recording says which files are opened, so this is done only for one that was made here.
"""

import contextlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path

from tfleak.recording import origin, parts
from tfleak.recording.events import Event
from tfleak.recording.events.kinds import StreamRole
from tfleak.recording.events.raw import DataFiles
from tfleak.recording.streams import Recording
from tfleak.recording.writer import StreamWriter
from tfleak.resolve import data_files, symbols

ROLE: StreamRole = "symbols"  # of the streams that have what was found
_POLL_SECONDS = 0.5
_DATA_FILES_LINE = b'{"event":"DataFiles",'


def look_up_and_save(recording: Recording, folder: str) -> None:
    """Add the function names and file sizes that a recording lacks, if it was made here."""
    launch = recording.launch
    if launch and launch.origin and launch.origin == origin.read(folder):
        found: list[Event] = [*symbols.missing(recording), *data_files.missing(recording)]
        recording.streams[0].events += found
        _save(found, folder)


def _save(events: list[Event], folder: str) -> None:
    if events:
        with contextlib.suppress(OSError):  # on a full or read-only disk, they are found again
            writer = StreamWriter(folder, ROLE)
            writer.write(*events)
            writer.close()


class DataFileWatcher:
    """Measures a job's data files while it runs, since it may delete them before it ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes_read: dict[Path, int] = {}
        self._measured: set[str] = set()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "DataFileWatcher":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join(_POLL_SECONDS)  # it may be stuck on a network mount

    def poll(self) -> None:
        """Measure the files that the agents have named since the last call, and save the sizes."""
        found: list[Event] = []
        for files in self._new_data_files():
            key = data_files.key_of(files)
            if key not in self._measured:
                self._measured.add(key)
                found.append(data_files.measure(files))
        _save(found, str(self._folder))

    def _run(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            # What is missed here is looked up when the recording is read.
            with contextlib.suppress(OSError, TypeError, ValueError):
                self.poll()

    def _new_data_files(self) -> Iterator[DataFiles]:
        for path in self._folder.glob("agent-*"):
            if path.suffix in (parts.STREAM_SUFFIX, ".part"):
                for line in self._new_lines(path):
                    if line.startswith(_DATA_FILES_LINE):
                        fields = json.loads(line)
                        del fields["event"]
                        yield DataFiles(**fields)

    def _new_lines(self, path: Path) -> list[bytes]:
        start = self._bytes_read.get(path, 0)
        if path.stat().st_size <= start:
            return []
        with path.open("rb") as file:
            file.seek(start)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._bytes_read[path] = start + len(whole_lines) + len(newline)
        return whole_lines.split(b"\n")
