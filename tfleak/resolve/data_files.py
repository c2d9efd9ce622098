"""Measures the files that a pipeline reads. Their sizes say how long a pass over them is."""

import dataclasses
import hashlib
import os
import stat
import threading
import zlib
from typing import BinaryIO

from tfleak.recording.events import Event, Node
from tfleak.recording.events.raw import DataFiles, DataFileSizes
from tfleak.recording.streams import Recording, Stream

_TIMEOUT_SECONDS = 3  # for all of a recording's files. A lost network mount blocks for ever.
_HEAD_BYTES = 64 << 10  # of one file, from which the size of a record is estimated

# A TFRecord has an 8-byte length and a 4-byte checksum before its data, and a checksum after it.
# https://github.com/tensorflow/tensorflow/blob/v2.4.4/tensorflow/core/lib/io/record_writer.h
_LENGTH_BYTES = 8
_FRAMING_BYTES = 16
_LARGEST_RECORD = 1 << 32  # a larger length means that the file is in another format

# A gzip file ends with its uncompressed size, modulo 4 GiB (RFC 1952). That figure is not trusted
# if the file is so large that it may have wrapped around, or if it is well below the file's size.
_GZIP_MAGIC = b"\x1f\x8b\x08"
_LARGEST_GZIP = 1 << 30
_MIN_EXPANSION = 0.9


def missing(recording: Recording) -> list[DataFileSizes]:
    """Measure the lists of files that the recording has no sizes for.

    Call this only for a recording that was made here, since it says which files are opened.
    """
    known = {sizes.key for sizes in recording.all(DataFileSizes)}
    wanted = {key_of(files): files for files in recording.all(DataFiles)}
    results = {key: DataFileSizes(key) for key in wanted if key not in known}
    if not results:
        return []

    def measure_all() -> None:
        for key in list(results):
            results[key] = measure(wanted[key])

    thread = threading.Thread(target=measure_all, daemon=True)
    thread.start()
    thread.join(_TIMEOUT_SECONDS)
    return list(results.values())


def add_sizes_to_nodes(recording: Recording) -> None:
    """Give each Node that reads files the arguments `file_bytes` and `record_bytes`, if known."""
    known = {sizes.key: sizes for sizes in recording.all(DataFileSizes) if sizes.file_bytes}
    for stream in recording.agents:
        if stream.last(DataFiles):
            stream.events = _events_with_sizes(stream, known)


def _events_with_sizes(stream: Stream, known: dict[str, DataFileSizes]) -> list[Event]:
    """Return a stream's events, with each list's sizes added to the Node that follows it."""
    events: list[Event] = []
    next_sizes: dict[int, DataFileSizes | None] = {}  # for the next Node that has each id
    file_readers: list[Node] = []
    for event in stream.events:
        if isinstance(event, DataFiles):
            next_sizes[event.node] = known.get(key_of(event))
        elif isinstance(event, Node) and event.id in next_sizes:
            sizes = next_sizes.pop(event.id)
            if sizes:
                event.arguments["file_bytes"] = sizes.file_bytes
                event.arguments["record_bytes"] = sizes.record_bytes
            if event in file_readers:
                continue  # it was written again only because the files' names had changed
            file_readers.append(event)
        events.append(event)
    return events


def key_of(files: DataFiles) -> str:
    """Return a digest that joins a list of files to its sizes, in whichever stream those are."""
    return hashlib.sha256(ascii(dataclasses.astuple(files)).encode()).hexdigest()[:16]


def measure(files: DataFiles) -> DataFileSizes:
    """Return the mean uncompressed size of these files, and that of the first one's records.

    Both are None unless every name is that of a regular file on this machine.
    """
    unknown = DataFileSizes(key_of(files))
    if not files.names or any("://" in name for name in files.names):
        return unknown
    paths = [os.path.join(files.directory, name) for name in files.names]
    try:
        total = sum(_uncompressed_size(path, files.is_compressed) for path in paths)
        record_bytes = files.record_bytes or _mean_record_size(paths[0], files)
    except (OSError, ValueError, zlib.error):
        return unknown
    return DataFileSizes(key_of(files), total // len(paths), record_bytes)


def _uncompressed_size(path: str, is_compressed: bool) -> int:
    size = _size_of_regular_file(path)
    if not is_compressed:
        return size
    with _open_regular_file(path) as file:
        is_gzip = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        file.seek(-4, os.SEEK_END)
        uncompressed = int.from_bytes(file.read(4), "little")
    if not is_gzip or size > _LARGEST_GZIP or uncompressed < _MIN_EXPANSION * size:
        raise ValueError("The uncompressed size is unknown.")
    return uncompressed


def _mean_record_size(path: str, files: DataFiles) -> int | None:
    with _open_regular_file(path) as file:
        head = file.read(_HEAD_BYTES)
    if files.is_compressed:
        head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, _HEAD_BYTES)
    if files.reader == "TFRecord":
        count, size = _count_tfrecords(head)
    else:
        count, size = head.count(b"\n"), len(head)
    if count == 0 or size >= _LARGEST_RECORD:
        return None
    return round(size / count)


def _count_tfrecords(head: bytes) -> tuple[int, int]:
    """Return the number of records that begin in these bytes, and their total size."""
    count = end = 0
    while end + _LENGTH_BYTES <= len(head):
        length = int.from_bytes(head[end : end + _LENGTH_BYTES], "little")
        end += length + _FRAMING_BYTES
        count += 1
    return count, end


def _size_of_regular_file(path: str) -> int:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("It is not a regular file.")
    return status.st_size


def _open_regular_file(path: str) -> BinaryIO:
    # Even opening a FIFO would affect the job, by waking the process that waits to write to it.
    _size_of_regular_file(path)
    return open(path, "rb", buffering=0)
