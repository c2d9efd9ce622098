import dataclasses
import json
import os
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, ROOT

from tfleak.analysis.diagnose import diagnose
from tfleak.recording import events
from tfleak.recording.reader import RecordingError, read_recording
from tfleak.recording.writer import StreamWriter

RELEASED = ROOT / "tests" / "recordings"


def values(hint):
    hint = getattr(hint, "__supertype__", hint)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Union:
        return st.none() | values(arguments[0])
    if origin is list:
        return st.lists(values(arguments[0]), max_size=2)
    if origin is dict:
        return st.dictionaries(st.text(max_size=3), values(arguments[1]), max_size=2)
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{n: values(h) for n, h in typing.get_type_hints(hint).items()})
    return st.floats(0, 1e10) if hint is float else st.from_type(hint)


any_event = st.one_of([values(k) for k in typing.get_args(events.Event) if k is not events.Opened])


def write(folder, *written):
    writer = StreamWriter(str(folder), "agent")
    writer.write(*written)
    writer.close()
    return folder / (os.path.basename(writer.stem) + ".jsonl")


@given(st.lists(any_event, max_size=6), st.floats(0, 1))
@settings(max_examples=60)
def test_events_come_back_as_written_up_to_wherever_the_file_was_cut(
    tmp_path_factory, written, cut
):
    folder = tmp_path_factory.mktemp("recording")
    path = write(folder, *written)
    assert read_recording(str(folder)).streams[0].events == written

    header, _, body = path.read_bytes().partition(b"\n")
    kept = body[: int(len(body) * cut)]
    path.write_bytes(header + b"\n" + kept)
    [stream] = read_recording(str(folder)).streams
    assert (stream.events, stream.damaged_lines) == (written[: kept.count(b"\n")], 0)


def test_damaged_lines_are_skipped_and_counted_and_later_additions_ignored(tmp_path):
    with write(tmp_path).open("a") as file:
        file.write('\0\0\n[1]\n{"event":"Sample","time":"noon"}\n')
        file.write('{"event":"FromTheFuture"}\n{"event":"Note","text":"kept","novel":1}\n')
    recording = read_recording(str(tmp_path))
    assert recording.streams[0].events == [events.Note("kept")]
    assert "Skipped 3 damaged lines of the recording." in map(str, diagnose(recording).notes)


def test_a_newer_format_is_refused(tmp_path):
    path = write(tmp_path)
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}) + "\n")
    with pytest.raises(RecordingError, match=r"format 99.*Upgrade"):
        read_recording(str(tmp_path))


def test_two_writers_with_one_pid_get_a_stream_each(tmp_path):
    assert write(tmp_path) != write(tmp_path)


def test_the_writer_never_writes_into_a_descriptor_that_the_job_reused(tmp_path):
    writer = StreamWriter(str(tmp_path), "agent")
    with open(tmp_path / "theirs", "w") as theirs:
        os.dup2(theirs.fileno(), number := writer._file.descriptor())
        writer.write(events.Note("after"))
        os.close(number)
    assert (tmp_path / "theirs").read_text() == ""
    assert read_recording(str(tmp_path)).streams[0].events == [events.Note("after")]


def test_there_is_a_real_recording_of_every_format():
    expected = {f"format-{n}" for n in range(1, events.FORMAT_VERSION + 1)}
    assert {folder.name for folder in RELEASED.iterdir()} >= expected


def test_format_1_opens_whole():
    recording = read_recording(str(RELEASED / "format-1"))
    for path, stream in zip(
        sorted((RELEASED / "format-1").glob("*.jsonl")), reversed(recording.streams), strict=True
    ):
        assert 1 + len(stream.events) == path.read_text().count("\n")
    report = diagnose(recording)
    assert [(f.kind, f.file, f.line) for f in report.findings[:2]] == [
        ("cache", "cache_prefetch.py", 19),
        ("prefetch-buffer", "cache_prefetch.py", 21),
    ]
    assert report.findings[0].held_bytes == pytest.approx(300 * MIB, rel=0.01)


def test_format_1_with_lines_and_containers_opens_whole():
    """Format 1 gained these events before format 2 replaced it.

    In each of 100 steps, the job adds 1 MiB to a list and 256 KiB to a deque of 2,000. It reads
    from a shuffle of 800 elements of 128 KiB.
    """
    folder = RELEASED / "format-1-with-lines"
    recording = read_recording(str(folder))
    lines = sum(path.read_text().count("\n") for path in folder.glob("*.jsonl"))
    assert sum(1 + len(stream.events) for stream in recording.streams) == lines
    leak, deque, shuffle = diagnose(recording).findings
    assert (leak.verdict, leak.line) == ("leak", 10)
    assert leak.growth.bytes == pytest.approx(MIB, rel=0.05)
    assert (deque.kind, deque.line) == ("bounded-container", 11)
    assert (deque.held_bytes, deque.ceiling_bytes) == pytest.approx((25 * MIB, 500 * MIB), rel=0.05)
    assert (shuffle.kind, shuffle.line) == ("shuffle-buffer", 9)
    assert shuffle.held_bytes == pytest.approx(100 * MIB, rel=0.05)


def test_format_2_opens_whole():
    folder = RELEASED / "format-2"
    recording = read_recording(str(folder))
    files = [path for path in folder.iterdir() if path.suffix in (".jsonl", ".part")]
    assert recording.all(events.Thinned) and len(files) > len(recording.streams)
    lines = sum(path.read_text().count("\n") for path in files)
    assert sum(1 + len(stream.events) for stream in recording.streams) == lines
    [finding] = diagnose(recording).findings
    assert (finding.kind, finding.line, finding.kept_by) == ("python-retention", 12, "outputs")
