"""A job that makes no steps is at work if its own thread computes and its memory changes."""

import pytest
from madeup import Job, frame
from support import MIB

from tfleak.recording import events as e

IN_TENSORFLOW = frame(53, file="/env/site-packages/tensorflow/python/eager/execute.py")
IN_A_LOCK = frame(327, file="/usr/lib/python3.11/threading.py")


def paused(innermost, memory_changes=True, **facts):
    job = Job()
    for _ in range(30):
        job.step(line_bytes=0)
    threads = [e.Thread("MainThread", [innermost, frame(12)])]
    stalled = e.Stalled(job.time, threads, facts.pop("stages", []), **facts)
    for tick in range(100):
        job.counts += [stalled] if tick == 60 else []
        job.sample(0, at_step=False, line_bytes=tick % 2 * MIB if memory_changes else 0)
    return job.report(end="signal", exit_code=143)


@pytest.mark.parametrize(
    ("innermost", "facts", "words"),
    [
        (IN_TENSORFLOW, {"is_tracing": True}, "tracing a function into a graph, at train.py:12"),
        (IN_TENSORFLOW, {"cpu_share": 1}, "such as an XLA compilation, at train.py:12"),
        (frame(7), {"cpu_share": 1, "moves": 50}, "computing, at train.py:7"),
    ],
)
def test_work_is_not_called_stuck_nor_healthy(innermost, facts, words):
    report = paused(innermost, **facts)
    assert (report.verdict, report.stall) == ("inconclusive", None)
    assert "stopped making progress" not in report.headline
    assert words in " ".join(map(str, report.details))


@pytest.mark.parametrize(
    ("innermost", "facts"),
    [
        pytest.param(IN_TENSORFLOW, {"cpu_share": 1, "memory_changes": False}, id="spinning"),
        pytest.param(IN_TENSORFLOW, {"cpu_share": 0.02}, id="beside a light thread"),
        pytest.param(IN_A_LOCK, {"cpu_share": 1}, id="beside a busy thread"),
        pytest.param(IN_A_LOCK, {"is_tracing": True, "memory_changes": False}, id="in a trace"),
        pytest.param(IN_TENSORFLOW, {"cpu_share": 1, "stages": [99]}, id="on a pipeline"),
    ],
)
def test_a_wait_is_called_stuck(innermost, facts):
    report = paused(innermost, **facts)
    assert report.stall.step == 30
    assert "stopped making progress" in report.headline
