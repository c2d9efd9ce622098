"""The sizes of a job's data files, which are measured outside the job."""

import gzip
import os
import shutil
import threading

import pytest
from support import script, watch

from tfleak.recording import origin
from tfleak.recording.events import Launch, Node
from tfleak.recording.events.raw import DataFiles, RawFact
from tfleak.recording.reader import read_recording
from tfleak.recording.writer import StreamWriter
from tfleak.resolve import data_files, local_files
from tfleak.session import folders, reports


def tfrecords(count, size):
    return (size.to_bytes(8, "little") + bytes(4 + size + 4)) * count


def listed(folder, *names, reader="TFRecord", is_compressed=False, record_bytes=None):
    return DataFiles(1, reader, is_compressed, record_bytes, list(names), str(folder))


def record(run, *lists):
    """Write a recording in which one node reads each of these lists of files in turn."""
    folder = run / folders.RECORDING
    folder.mkdir(parents=True)
    launch = Launch(["python"], "", "0", "Linux", 1, None, None, 0)
    launch.origin = origin.stamp(str(folder))
    supervisor, agent = StreamWriter(str(folder), "supervisor"), StreamWriter(str(folder), "agent")
    supervisor.write(launch)
    for files in lists:
        agent.write(files, Node(1, 1, "FlatMap", [], []))
    supervisor.close()
    agent.close()
    return folder


def arguments_of_nodes(run):
    return [node.arguments for node in reports.read(run).all(Node)]


@pytest.mark.parametrize(
    ("contents", "options", "expected"),
    [
        (tfrecords(10, 84), {}, (1000, 100)),
        (gzip.compress(tfrecords(10, 84)), {"is_compressed": True}, (1000, 100)),
        (b"123456789\n" * 30, {"reader": "TextLine"}, (300, 10)),
        (bytes(600), {"reader": "FixedLengthRecord", "record_bytes": 6}, (600, 6)),
        (b"not a TFRecord file", {}, (19, None)),
        (b"not a gzip file", {"is_compressed": True}, (None, None)),
        (b"", {"is_compressed": True}, (None, None)),
    ],
    ids=["tfrecord", "gzip", "lines", "fixed", "other format", "other compression", "empty"],
)
def test_files_and_their_records_are_measured(tmp_path, contents, options, expected):
    (tmp_path / "a").write_bytes(contents)
    sizes = data_files.measure(listed(tmp_path, "a", **options))
    assert (sizes.file_bytes, sizes.record_bytes) == expected


@pytest.mark.parametrize("name", ["fifo", "gone", ".", "gs://bucket/a", "nul\0"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_only_regular_files_are_measured(tmp_path, name, is_compressed):
    os.mkfifo(tmp_path / "fifo")
    files = listed(tmp_path, name, is_compressed=is_compressed)
    assert data_files.measure(files).file_bytes is None


def test_a_file_system_that_hangs_does_not_hold_up_the_report(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(data_files, "measure", lambda _: released.wait())
    monkeypatch.setattr(data_files, "_TIMEOUT_SECONDS", 0.01)
    record(tmp_path / "run", listed(tmp_path, "a"))
    assert arguments_of_nodes(tmp_path / "run") == [{}]
    released.set()


def test_sizes_are_saved_and_names_are_dropped(tmp_path):
    for name, count in (("a", 10), ("b", 30), ("c", 20)):
        (tmp_path / name).write_bytes(tfrecords(count, 84))
    record(tmp_path / "run", *(listed(tmp_path, *names) for names in ("ab", "c", "a")))
    expected = [{"file_bytes": size, "record_bytes": 100} for size in (2000, 1000)]
    assert arguments_of_nodes(tmp_path / "run") == expected
    (tmp_path / "a").unlink()
    assert arguments_of_nodes(tmp_path / "run") == expected
    assert not reports.read(tmp_path / "run").all(RawFact)


def test_a_copied_recording_opens_no_file(tmp_path):
    (tmp_path / "a").write_bytes(tfrecords(10, 84))
    record(tmp_path / "run", listed(tmp_path, "a"))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert arguments_of_nodes(tmp_path / "copy") == [{}]


def test_files_are_measured_before_the_job_deletes_them(tmp_path):
    (tmp_path / "a").write_bytes(tfrecords(10, 84))
    watcher = local_files.DataFileWatcher(record(tmp_path / "run", listed(tmp_path, "a")))
    watcher.poll()
    (tmp_path / "a").unlink()
    assert arguments_of_nodes(tmp_path / "run") == [{"file_bytes": 1000, "record_bytes": 100}]


READS_SHARDS = """
import tensorflow as tf

names = [f"shard-{number}" for number in range(100)]
for name in names:
    with tf.io.TFRecordWriter(name, "GZIP") as writer:
        for _ in range(10):
            writer.write(bytes(84))
files = tf.data.Dataset.from_tensor_slices(names).shuffle(100)
files.interleave(lambda name: tf.data.TFRecordDataset(name, "GZIP"))
"""


@pytest.mark.tensorflow
def test_the_agent_names_a_sample_of_the_files_that_an_interleave_reads(tmp_path):
    watch(tmp_path, script(tmp_path, READS_SHARDS), cwd=tmp_path)
    run = folders.latest_attempt(tmp_path / "out")
    [files] = read_recording(str(run / folders.RECORDING)).all(DataFiles)
    assert len(files.names) == 24
    [node] = [node for node in reports.read(run).all(Node) if "file_bytes" in node.arguments]
    assert node.op == "Interleave"
    assert (node.arguments["file_bytes"], node.arguments["record_bytes"]) == (1000, 100)
