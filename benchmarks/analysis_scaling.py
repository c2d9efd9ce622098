"""The analysis of a job, and of one ten times its size: python benchmarks/analysis_scaling.py

The recordings are made up, since no real job can be made to differ in just one way. Linear is 10.
"""

import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import madeup

from tfleak.analysis.diagnose import diagnose
from tfleak.recording import events as e
from tfleak.recording.streams import Recording, Stream

STEPS = 100


def with_stages(pipelines: int, length: int) -> Recording:
    """Each pipeline's dataset is deleted in vain, half-way through the run."""
    job, buffers = madeup.Job(), []
    for pipeline in range(pipelines):
        node = job.source()
        for position in range(length):
            line = 100 + pipeline * length + position
            node = job.stage("shuffle", "Shuffle", node, line=line, buffer_size=16)
            buffers.append(node)
        job.consumer(node, line=line)
    for step in range(STEPS):
        job.step(holding={node: 100 if n % length == 0 else 1 for n, node in enumerate(buffers)})
        for pipeline in range(pipelines if step == STEPS // 2 else 0):
            job.events.append(e.Deleted("data", madeup.frame(9), [100 + pipeline * length]))
    return job.recording()


def with_lines(count: int) -> Recording:
    """A third leak, a third are level, and a third fall."""
    job = madeup.Job()
    lines = [job.line(100 + 10 * n) for n in range(count)]
    for step in range(STEPS):
        sizes = (step / 2, 5, (STEPS - step) / 20)
        job.step(holding={line: sizes[n % 3] for n, line in enumerate(lines)})
    return job.recording()


def with_workers(count: int) -> Recording:
    """All are alive at once, and leak on the same line."""
    lead, worker = madeup.Job(), madeup.Job()
    line = worker.line(20)
    for step in range(STEPS):
        lead.step()
        worker.sample(0, {line: step / 2}, at_step=False)
        whole = round((300 + count * (100 + step / 2)) * madeup.MIB)
        lead.outside.append(e.TreeSample(lead.time, step, whole, whole, count + 1))
    workers = [
        Stream(e.Opened(1, "agent", 10 + n, 2, 0.0), [*map(dataclasses.replace, worker.events)])
        for n in range(count)
    ]
    return Recording([*lead.recording().streams, *workers])


def seconds(make: Callable[[int], Recording], size: int) -> float:
    def once() -> float:
        recording, began = make(size), time.process_time()
        assert diagnose(recording).findings
        return time.process_time() - began

    return min(once() for _ in range(3))


print("| what grows | from | to | seconds at the larger | ratio |")
print("| --- " * 5 + "|")
for name, make, size in (
    ("stages in one pipeline", lambda count: with_stages(1, count), 40),
    ("pipelines of four stages", lambda count: with_stages(count, 4), 30),
    ("lines", with_lines, 150),
    ("workers", with_workers, 30),
):
    usual, large = seconds(make, size), seconds(make, 10 * size)
    print(f"| {name} | {size:,} | {10 * size:,} | {large:.1f} | {large / usual:.1f} |")
