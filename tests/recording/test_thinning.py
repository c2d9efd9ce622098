import os

import long_recording
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from madeup import GIB

from tfleak.analysis.diagnose import diagnose
from tfleak.recording import events as e
from tfleak.recording import parts, thinning, writer
from tfleak.recording.events.raw import KeeperFacts
from tfleak.recording.reader import read_recording
from tfleak.supervisor.housekeeping import Housekeeper


def test_a_long_run_stays_small_and_keeps_its_leak_its_spike_and_its_end(tmp_path):
    assert long_recording.write(tmp_path, steps=10**7, samples=12_000) < 8_000_000  # of 25 written
    report = diagnose(read_recording(str(tmp_path)))
    [finding] = report.findings
    assert (finding.line, finding.held_bytes) == (20, pytest.approx(2 * GIB, rel=0.05))
    assert report.run.steps == 10**7 and report.memory.peak.total > long_recording.SPIKE


def written(folder, levels, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 2000)
    stream = writer.StreamWriter(str(folder), "agent")
    for time, (holder, level) in enumerate(levels):
        sample = e.Sample(time, time, rss=level + 1, heap_used=level + 1)
        stream.write(sample, e.Holding(holder, "host", "measured", level, level), e.Note(str(time)))
    stream.close()
    return stream.stem, parts.list_streams(str(folder))[stream.stem]


def summary(folder):
    [stream] = read_recording(str(folder)).streams
    samples, holdings = stream.all(e.Sample), stream.all(e.Holding)
    assert [sample.time for sample in samples] == sorted({sample.time for sample in samples})
    peaks = {
        h.holder: max(o.peak_bytes for o in holdings if o.holder == h.holder) for h in holdings
    }
    extremes = min(s.heap_used for s in samples), max(s.rss for s in samples)
    return extremes, peaks, {h.holder: h.bytes for h in holdings}, stream.all(e.Note), samples[-1]


@given(st.randoms(use_true_random=False, note_method_calls=False), st.integers(1, 3))
@settings(max_examples=15)
def test_thinning_keeps_extremes_last_levels_and_all_else(tmp_path_factory, chance, rounds):
    folder = tmp_path_factory.mktemp("thinning")
    levels = [(chance.randrange(4), chance.randrange(1000)) for _ in range(300)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        stem, numbers = written(folder, levels, monkeypatch)
    before = summary(folder)
    for round in range(rounds):
        thinning.thin(
            stem, numbers[:-1][round * 8 : None if round == rounds - 1 else round * 8 + 8], 1
        )
    assert summary(folder) == before
    assert len(read_recording(str(folder)).all(e.Sample)) < 150


def test_a_kill_between_replacing_and_removing_repeats_nothing(tmp_path, monkeypatch):
    stem, numbers = written(tmp_path, [(1, level) for level in range(300)], monkeypatch)
    before = summary(tmp_path)
    monkeypatch.setattr(os, "remove", lambda _: None)
    thinning.thin(stem, numbers[:-1], 1)
    assert summary(tmp_path) == before


def test_large_raw_facts_cost_no_samples_and_are_not_thinned_again(tmp_path, monkeypatch):
    stream = writer.StreamWriter(str(tmp_path), "agent")
    name = "x" * 7_000_000
    stream.write(KeeperFacts(1, name, [], None, 1, 1, False, False, False, False))
    for time in range(400):
        stream.write(e.Sample(time, time, rss=1))
    stream.write(e.SourceText("job.py", "\n" * writer.PART_BYTES))
    stream.write(e.Sample(400, 400, rss=1))
    stream.close()
    thinning.thin(stream.stem, [1], 1_000_000)
    assert len(read_recording(str(tmp_path)).all(e.Sample)) == 401

    calls = []
    monkeypatch.setattr(thinning, "thin", lambda *arguments: calls.append(arguments))
    housekeeper = Housekeeper(tmp_path)
    housekeeper.tidy()
    housekeeper.tidy()
    assert len(calls) == 1


def test_only_the_first_and_latest_of_many_ended_workers_are_kept(tmp_path):
    pids = range(5_000_000, 5_000_100)
    for pid in pids:
        path = tmp_path / f"agent-{pid}-0.jsonl"
        path.touch()
        os.utime(path, (pid, pid))
    housekeeper = Housekeeper(tmp_path)
    housekeeper.running_pids = [pids[30]]
    housekeeper.tidy()
    left = sorted(int(path.name.split("-")[1]) for path in tmp_path.iterdir())
    assert left == [*pids[:8], pids[30], *pids[-40:]]
