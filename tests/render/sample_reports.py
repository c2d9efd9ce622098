"""Reports of every shape that a renderer must cope with, from made-up recordings."""

import functools
from dataclasses import replace

from madeup import GIB, Job, frame
from support import MIB

from tfleak.analysis import Analysis, report_for_ranks
from tfleak.analysis.diagnose import diagnose
from tfleak.recording import events as e
from tfleak.report import Stall, ThreadRow, TrialRow


def leaking(steps=120, limit=16 * GIB, rate=2, on_gpu=False, ledger=True):
    """Two branches meet in a zip, a shuffle is full, and a line leaks."""
    job = Job(limit=limit, ledger=ledger)
    shuffle = job.stage("shuffle", "Shuffle", job.source(), line=11, buffer_size=1600)
    labels = job.stage("from_generator", "Generator", line=12, kib=1)
    both = job.stage("zip", "Zip", [shuffle, labels], line=13)
    job.consumer(job.stage("batch", "Batch", both, line=14, batch_size=32))
    line = job.line(30)
    if on_gpu:
        job.outside.append(e.Gpu(0, "Test card", "GPU-0", 16 * GIB))
        job.counts.append(e.Device("GPU:0", 0))
    for step in range(steps):
        job.epochs = step * 6 // steps + 1
        leaked = int(step * rate * MIB)
        job.counts.append(e.Holding(line, "host", "measured", leaked, leaked))
        if on_gpu:
            live = GIB + step * 50 * MIB
            job.counts.append(e.Pool("GPU:0", live, live, 14 * GIB, 14 * GIB))
        totals = {"stage_bytes": 100 * MIB, "line_bytes": leaked} if ledger else {}
        job.step(step * rate, {shuffle: 100}, **totals)
        if on_gpu:
            job.outside.append(e.GpuSample(job.time, job.steps, 0, 15 * GIB, 14 * GIB))
    return job


def steady(steps=40):
    job = Job()
    for _ in range(steps):
        job.step(10)
    return job


def with_a_peak(job, layer="dense"):
    parts = [
        e.Part((30 - n) * MIB, role, 1, f"{layer}{n}", f"{layer}/MatMul", [64, 8192], "float32", 0)
        for n in range(20)
        for role in ("activations", "weights", "optimizer")
    ]
    job.counts.append(e.Peak("host", 3, parts, [frame(7, "Dense(8192)")]))
    job.step(10)
    return job


def without_steps():
    job = Job()
    for number in range(30):
        job.sample(min(number, 20) * 3, at_step=False)
    return job


def attached():
    job = Job()
    job.outside += [
        e.TreeSample(t, 0, GIB + t * MIB, GIB + t * MIB, 1, 90 * MIB) for t in range(900)
    ]
    job.time = 900
    recording = job.recording()
    recording.launch.attached = 2
    return diagnose(replace(recording, streams=recording.streams[:1]))


def nothing_watched():
    recording = Job().recording()
    return diagnose(replace(recording, streams=recording.streams[:1]))


def many_stages(pipelines=100, length=4):
    job, held = Job(), {}
    for number in range(pipelines):
        stage = job.stage("range", "Range", line=10 * number + 1, start=0, stop=9, step=1)
        for place in range(length):
            stage = job.stage("map", "Map", stage, line=10 * number + place + 2)
        held[stage] = number / 10
    for _ in range(10):
        job.step(holding=held)
    return job


def stalled():
    report = leaking().report(end="signal", exit_code=143)
    threads = [
        ThreadRow(pid=2, name="MainThread", stack=["train.py:40 queue.get()", "train.py:90"])
    ]
    stall = Stall(
        seconds=300, step=120, waiting_on=None, holds_gil=False, swap_bytes=None, threads=threads
    )
    trial = TrialRow(
        change="gc",
        outcome="no effect",
        measure=None,
        before_bytes=None,
        after_bytes=None,
        text="`gc.collect()` had no effect.",
    )
    return replace(report, stall=stall, trials=[trial])


def with_text(text):
    """It is in every file name and source line, a layer, the command and the environment."""
    job = with_a_peak(leaking(), text)
    for event in job.events:
        frames = event.call.frames if hasattr(event, "call") else getattr(event, "frames", [])
        frames[:] = [frame(old.line, f"x = {text}", f"/project/{text}.py") for old in frames]
    job.events.append(e.Setting("keras", text))
    recording = job.recording(exit_code=1)
    recording.launch.command.append(text)
    return diagnose(recording)


SAMPLES = {
    "leak": lambda: leaking().report(),
    "near the limit": lambda: leaking(limit=700 * MIB).report(end="oom-killed", exit_code=137),
    "healthy": lambda: steady().report(),
    "a peak": lambda: with_a_peak(steady()).report(),
    "no steps": lambda: without_steps().report(),
    "one sample": lambda: Job().report(),
    "no ledger": lambda: leaking(ledger=False).report(),
    "gpu": lambda: leaking(on_gpu=True).report(),
    "attached": attached,
    "nothing watched": nothing_watched,
    "ranks": lambda: report_for_ranks(
        {
            n: Analysis(leaking(rate=2 * (n == 1), on_gpu=True).recording()).diagnosis
            for n in range(3)
        }
    ),
    "many stages": lambda: many_stages().report(),
    "stalled": stalled,
}


@functools.cache
def sample(name):
    return SAMPLES[name]()
