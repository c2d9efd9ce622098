"""Each GPU's three numbers: the whole device, this job's share, and what is live in its pool."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from tfleak.analysis.model.devices import DevicePool, card_of, visible
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.policy import Policy
from tfleak.recording.events import Gpu, GpuLost, GpuSample
from tfleak.recording.events.holders import POOL_BYTES_PER_INDEX_BYTE
from tfleak.report import GpuPoint, GpuRow
from tfleak.report.words import size

_MOST_POINTS = 200
_MEMORY_GROWTH = "`TF_FORCE_GPU_ALLOW_GROWTH=true` makes it take only what it needs"

Pools = list[tuple[Process, DevicePool]]


def describe(job: Job) -> list[GpuRow]:
    pools = [(space.process, space.pool) for space in job.gpus if space.pool]
    given = job.launch.environment if job.launch else {}
    allowed = visible(job.cards.gpus, job.processes[0].variables if job.processes else given)
    rows = [
        replace(
            _row(gpu, [each for each in pools if each[1].gpu is gpu], job),
            visible=None if allowed is None else gpu in allowed,
        )
        for gpu in job.cards.gpus
    ]
    return rows + [_row(None, [each], job) for each in pools if each[1].gpu is None]


def remarks(job: Job, rows: Sequence[GpuRow]) -> Iterator[str]:
    """Yield the sentences about the GPUs that belong under the headline."""
    is_from_outside = job.is_attached and not job.processes
    full_cards = []
    for row in rows:
        if not row.in_use:
            continue
        name, total = "The GPU" if row.index is None else f"GPU {row.index}", row.total_bytes
        if row.lost_at_step is not None:
            yield (
                f"{name} was lost at step {row.lost_at_step:,}: the driver can no longer reach it."
            )
        if total and (row.others_bytes or 0) >= job.policy.tolerance * total:
            yield f"Other processes take {size(row.others_bytes or 0)} of {name}'s {size(total)}."
        if is_from_outside and row.peak_device_bytes and row.peak_process_bytes is None:
            yield (
                f"{name} had up to {size(row.peak_device_bytes)} in use. NVML does not say whether"
                " that is this job's, as is usual in a container, so it was not judged."
            )
        if _only_looks_full(row, job.policy):
            full_cards.append((name, row.peak_live_bytes))

    index, spare = _pool_index(job)
    is_index_large = spare >= job.policy.least_slack
    for name, live in full_cards:
        held = (
            "how much is in use is unknown" if live is None else f"at most {size(live)} is in use"
        )
        text = f"{name} looks full, but TensorFlow reserves nearly all of it at the start: {held}."
        yield text if is_index_large else f"{text} {_MEMORY_GROWTH}."
    if is_index_large:
        yield (
            f"TensorFlow's index of the GPU memory that it has reserved takes {size(index)} of RAM."
            f" {_MEMORY_GROWTH}, which saves about {size(spare)} of RAM."
        )


def _only_looks_full(row: GpuRow, policy: Policy) -> bool:
    """Return whether the job has reserved most of the card, and is not known to use that much."""
    if not row.total_bytes:
        return False
    taken = row.peak_reserved_bytes or row.peak_process_bytes or 0
    much = 1 - policy.tolerance
    has_most = taken >= much * (row.total_bytes - (row.others_bytes or 0))
    return has_most and (row.peak_live_bytes or 0) < much * taken


def _pool_index(job: Job) -> tuple[int, int]:
    """Return the RAM that the pools' indexes take, and how much of it memory growth would save.

    These are of the process that would save the most.
    """
    index = spare = 0
    for process in job.processes:
        pools = [space.pool for space in job.gpus if space.pool and space.process is process]
        if not pools or any(pool.grows_on_demand for pool in pools):
            continue
        largest = max(process.timeline.samples, key=lambda sample: sample.pool_index or 0)
        # A pool that grows by doubling ends up at about twice its peak.
        needed = sum(2 * (pool.peak + pool.peak_workspace) for pool in pools)
        needed += largest.pinned_size or 0
        own_spare = (largest.pool_index or 0) - needed // POOL_BYTES_PER_INDEX_BYTE
        if own_spare > spare:
            index, spare = largest.pool_index or 0, own_spare
    return index, spare


def _row(gpu: Gpu | None, pools: Pools, job: Job) -> GpuRow:
    readings = job.cards.readings[gpu.index] if gpu else []
    lost = next(
        (each for each in job.recording.all(GpuLost) if gpu and each.index == gpu.index), None
    )
    reserved = [_peak(s.reserved for s in pool.states) for _, pool in pools]
    return GpuRow(
        index=card_of(gpu) if gpu else None,
        name=gpu.name if gpu else None,
        is_mig_instance=bool(gpu and gpu.part_of is not None),
        tensorflow_name=pools[0][1].name if pools else None,
        total_bytes=gpu.total_bytes if gpu else None,
        peak_device_bytes=_peak(each.device_bytes for each in readings),
        peak_process_bytes=_peak(each.process_bytes for each in readings),
        peak_live_bytes=sum(pool.peak for _, pool in pools) if pools else None,
        peak_workspace_bytes=sum(pool.peak_workspace for _, pool in pools) or None,
        peak_reserved_bytes=sum(filter(None, reserved)) or None,
        others_bytes=job.cards.taken_by_others(gpu) if gpu else None,
        lost_at_step=lost.steps if lost else None,
        steps=_points(readings, pools),
    )


def _peak(sizes: Iterable[int | None]) -> int | None:
    return max((each for each in sizes if each is not None), default=None)


def _points(readings: Sequence[GpuSample], pools: Pools) -> list[GpuPoint]:
    """For evenly spread steps, the readings as each began."""
    times: dict[int, float] = {}  # at which each step was first sampled
    if pools:
        process = pools[0][0]
        counter = process.counters.steps
        if not counter.series[-1]:  # a plain loop has iterations, and no steps
            counter = process.counters.outer_iterations
        for count, time in zip(counter.series, process.timeline.times, strict=True):
            times.setdefault(count, time)
    times = times or {each.steps: each.time for each in readings}
    steps = sorted(times)
    chosen = {
        steps[(len(steps) - 1) * n // (_MOST_POINTS - 1)] for n in range(_MOST_POINTS) if steps
    }
    read_at = [each.time for each in readings]
    sampled_at = [process.timeline.times for process, _ in pools]
    points = []
    ordered = sorted(chosen)
    for step, following in zip_longest(ordered, ordered[1:]):
        at = bisect_right(read_at, times[step]) - 1
        # None before the first, and long after the last, as when the GPU was lost.
        reading = readings[at] if at >= 0 and times[step] < read_at[-1] + 1 else None
        until = times.get(following, math.inf)
        spans = [
            pool.states[
                max(bisect_right(moments, times[step]) - 1, 0) : bisect_right(moments, until)
            ]
            for (_, pool), moments in zip(pools, sampled_at, strict=True)
        ]
        spans = [span for span in spans if span]
        peaks = (max([first.live, *(state.peak for state in rest)]) for first, *rest in spans)
        points.append(
            GpuPoint(
                step=step,
                device_bytes=reading.device_bytes if reading else None,
                process_bytes=reading.process_bytes if reading else None,
                live_bytes=sum(span[0].live for span in spans) if spans else None,
                peak_live_bytes=sum(peaks) if spans else None,
            )
        )
    return points
