"""Tells a job that is tracing, compiling or computing from one that is stuck."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.policy import Policy
from tfleak.recording.events import Frame, Frozen, Sample, Stalled
from tfleak.report.words import duration

_LONGEST_WINDOW = 10  # seconds for which a compiler may allocate nothing
_MIN_CPU_SHARE = 0.1  # of one core. A process that uses less is waiting
_TENSORFLOW_FILE = re.compile(r"/tensorflow(_core)?/python/")
_LIBRARY_FILE = re.compile(r"^<(?!ipython|string|stdin)|-packages/|/lib/python3|__autograph_")


@dataclass(frozen=True, kw_only=True)
class LongCall:
    """The job ended with no step made, but was busy, for example with tracing or compiling."""

    seconds: float
    step: int
    description: str


def is_at_work(job: Job, process: Process, pause: Stalled | Frozen) -> bool:
    """Return whether a process that makes no steps is computing, and not stuck.

    CPU time alone proves nothing, because a wait for a GPU or for another rank spins.
    """
    policy = process.policy
    if isinstance(pause, Frozen):  # the agent cannot sample, so only the supervisor saw memory
        memory = [(sample.time, sample.bytes) for sample in job.tree if sample.bytes]
        return _is_in_tensorflow(pause) and _keeps_changing(memory, pause.since, policy)
    memory = [(sample.time, _allocated(sample)) for sample in process.timeline.samples]
    if not _keeps_changing(memory, pause.since, policy):
        return False
    if pause.is_tracing:
        return True
    if pause.stages or pause.cpu_share < _MIN_CPU_SHARE:
        return False
    # Otherwise the work may be another thread's.
    return _is_in_tensorflow(pause) or pause.moves >= policy.fewest_rises


def _allocated(sample: Sample) -> int:
    if sample.line_bytes is None:
        return sample.heap_used or sample.anonymous or 0
    return sample.line_bytes + (sample.import_bytes or 0)


def _keeps_changing(memory: Sequence[tuple[float, int]], since: float, policy: Policy) -> bool:
    """Return whether memory changed in each of two windows at the end of a pause.

    One window would not do, since a job frees memory as it is being stopped.
    """
    if not memory:
        return False
    end = memory[-1][0]
    window = min((end - since) / 3, _LONGEST_WINDOW)
    for start in (end - 2 * window, end - window):
        sizes = [size for time, size in memory if start <= time <= start + window]
        if not sizes or max(sizes) - min(sizes) < policy.least_work:
            return False
    return True


def _first_thread_frames(pause: Stalled | Frozen) -> list[Frame]:
    return pause.threads[0].frames if pause.threads else []


def _is_in_tensorflow(pause: Stalled | Frozen) -> bool:
    frames = _first_thread_frames(pause)
    return bool(frames and _TENSORFLOW_FILE.search(frames[0].file))


def describe_work(process: Process, pause: Stalled | Frozen, seconds: float) -> str:
    """Return sentences on what a job that made no steps was busy with, and where."""
    if isinstance(pause, Stalled) and pause.is_tracing:
        work = "tracing a function into a graph"
    elif _is_in_tensorflow(pause):
        work = "inside one TensorFlow call, such as an XLA compilation"
    else:
        work = "computing"
    stack = _first_thread_frames(pause)
    own = [frame for frame in stack if not _LIBRARY_FILE.search(frame.file)]
    where = f", at {process.locations.line(own[0])}" if own else ""
    return (
        f"The job made no step in its last {duration(seconds)}, but it was at work. It was last"
        f" seen {work}{where}."
    )
