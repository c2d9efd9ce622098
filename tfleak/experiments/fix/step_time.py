"""Estimates how much a patch slows a job's steps, from the times of the two runs' samples."""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tfleak.experiments.rerun import Rerun, exited_normally
from tfleak.recording.events import Sample, Survey
from tfleak.recording.streams import Stream
from tfleak.session import folders
from tfleak.supervisor import contention

_WARM_UP = 3  # repetitions. The first ones trace functions, and create an optimizer's variables
_BLOCKS = 8
_MAX_LOST_SHARE = 0.9  # of a run's time, so that the interval stays finite
# For a two-sided 95% interval. Successive differences of 8 blocks have about 5 degrees of freedom.
_STUDENTS_T = 2.57


@dataclass(frozen=True)
class TimeRatio:
    """The patched job's time for a step, divided by the original's, and an interval around that."""

    ratio: float
    low: float
    high: float


@dataclass(frozen=True)
class Progress:
    """When a run reached each sampled number of repetitions."""

    counts: list[int]
    times: list[float]
    began: float  # the last time at which it had neither started an epoch nor repeated anything
    lost_share: float = 0  # the most of its time that other programs can have cost it

    def time_at(self, count: float) -> float:
        after = min(max(bisect.bisect_left(self.counts, count), 1), len(self.counts) - 1)
        before = after - 1
        share = (count - self.counts[before]) / (self.counts[after] - self.counts[before])
        return self.times[before] + share * (self.times[after] - self.times[before])


def step_time_ratio(original: Rerun, patched: Rerun) -> TimeRatio | None:
    """Compare the wall time of the steps that both runs made, or else of their loop iterations.

    The ratio is of total times after a short warm-up, so work that moved into later epochs counts,
    if the reruns reached them. Return None if there are too few repetitions.

    The interval is a 95% one from eight consecutive blocks of steps, so it covers how the ratio
    varies within the runs. It is widened to include the ratio with the warm-up, because a buffer
    that fills before the first step does some of the steps' work. It is widened again by the
    time for which other programs kept either run waiting for a CPU.

    It does not cover a disk, network or GPU that was busier during one run. Both times include
    tfleak's samples and digests, which brings the ratio nearer to 1 where steps are very short.
    """
    both_finished = exited_normally(original.report) and exited_normally(patched.report)
    for count_of in (_steps, _iterations):
        before = _progress(original, count_of)
        after = _progress(patched, count_of)
        ratio = estimate(before, after, both_finished=both_finished) if before and after else None
        if ratio:
            return ratio
    return None


def estimate(before: Progress, after: Progress, *, both_finished: bool) -> TimeRatio | None:
    """Return the ratio that `step_time_ratio` describes, given the progress of the two runs."""
    first = max(_WARM_UP, before.counts[0], after.counts[0])
    last = min(before.counts[-1], after.counts[-1])
    if last - first < _BLOCKS:
        return None
    # Two finished runs did the same work, even if a patch changed what is counted as a step.
    old = _block_times(before, first, before.counts[-1] if both_finished else last)
    new = _block_times(after, first, after.counts[-1] if both_finished else last)
    if min(sum(old), sum(new)) <= 0:
        return None
    ratio = sum(new) / sum(old)
    factor = math.exp(_STUDENTS_T * _relative_error(old, new))
    old_with_warm_up = sum(old) + before.time_at(first) - before.began
    new_with_warm_up = sum(new) + after.time_at(first) - after.began
    with_warm_up = new_with_warm_up / old_with_warm_up
    low = min(ratio / factor, with_warm_up) * (1 - after.lost_share)
    high = max(ratio * factor, with_warm_up) / (1 - before.lost_share)
    return TimeRatio(ratio, low, high)


def _relative_error(old: list[float], new: list[float]) -> float:
    """Return the standard error of the ratio of two total times, as a share of that ratio.

    Noise is judged by the differences between neighbouring blocks. A lasting change, as when a
    cache is full, then adds to it only once.
    """
    gaps = []
    for old_time, new_time in zip(old, new, strict=True):
        gaps.append(new_time / sum(new) - old_time / sum(old))
    variance = statistics.mean((b - a) ** 2 for a, b in itertools.pairwise(gaps)) / 2
    return math.sqrt(variance * len(gaps))


def _block_times(progress: Progress, first: int, last: int) -> list[float]:
    length = (last - first) / _BLOCKS
    edges = [progress.time_at(first + block * length) for block in range(_BLOCKS + 1)]
    return [end - start for start, end in itertools.pairwise(edges)]


def _steps(sample: Sample) -> int:
    return sample.steps


def _iterations(sample: Sample) -> int:
    return sample.rounds + sample.inner_rounds


def _progress(run: Rerun, count_of: Callable[[Sample], int]) -> Progress | None:
    """Return the progress of the process that repeated most, or None if none repeated."""
    recording = run.folder / folders.RECORDING
    found = [_progress_of_process(stream, count_of, recording) for stream in run.recording.agents]
    repeating = [progress for progress in found if len(progress.counts) > 1]
    return max(repeating, key=lambda progress: progress.counts[-1], default=None)


def _progress_of_process(
    stream: Stream, count_of: Callable[[Sample], int], recording: Path
) -> Progress:
    """Read a process's samples. The time of surveys is left out, since a leak causes them."""
    counts: list[int] = []
    times: list[float] = []
    began = None
    surveying = 0.0
    for event in stream.events:
        if isinstance(event, Survey):
            surveying += event.seconds
        elif isinstance(event, Sample):
            time = event.time - surveying
            if began is None or not (count_of(event) or event.epochs):
                began = time
            if count_of(event) > (counts[-1] if counts else 0):
                counts.append(count_of(event))
                times.append(time)
    lost_share = contention.lost_share(recording, times[0], times[-1] + surveying) if times else 0
    return Progress(counts, times, began or 0.0, min(lost_share, _MAX_LOST_SHARE))
