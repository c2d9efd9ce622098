"""Describes each GPU by three sizes: the whole device, this job's share, and what is live."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tfleak.analysis.model.devices import DevicePool, physical_index, visible_gpus
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.recording.events import Gpu, GpuLost, GpuSample
from tfleak.recording.events.holders import POOL_BYTES_PER_INDEX_BYTE
from tfleak.report import GpuPoint, GpuRow
from tfleak.report.words import size

_MAX_POINTS = 200
_STALE_READING_SECONDS = 1  # NVML's last reading is not used for longer, as the GPU may be lost
_NOTABLE_OTHERS_SHARE = 0.25  # other processes are mentioned if they take this share of a GPU
# A GPU looks full if the job has reserved this share of it, and is full if that much is live.
_FULL_SHARE = 0.75
_MEMORY_GROWTH = "`TF_FORCE_GPU_ALLOW_GROWTH=true` makes it take only what it needs"


@dataclass(frozen=True)
class _ProcessPool:
    """One process's pool on one GPU."""

    process: Process
    pool: DevicePool

    def live_between(self, start: float, end: float) -> tuple[int, int] | None:
        """Return the pool's live bytes at the time `start`, and its peak from then until `end`.

        The result is None if the process's first sample came after `end`.
        """
        times = self.process.timeline.times
        first = max(bisect_right(times, start) - 1, 0)
        states = self.pool.states[first : bisect_right(times, end)]
        if not states:
            return None
        live = states[0].live
        return live, max([live, *(state.peak for state in states[1:])])


def describe(job: Job) -> list[GpuRow]:
    """Return a row for each of NVML's GPUs, and then one for each pool whose GPU is unknown."""
    pools = [_ProcessPool(space.process, space.pool) for space in job.gpu_spaces if space.pool]
    environment: Mapping[str, str] = {}
    if job.processes:
        environment = job.processes[0].environment
    elif job.launch:
        environment = job.launch.environment
    visible_to_job = visible_gpus(job.nvml.gpus, environment)

    rows = []
    for gpu in job.nvml.gpus:
        row = _gpu_row(job, gpu, [entry for entry in pools if entry.pool.gpu is gpu])
        if visible_to_job is not None:
            row = replace(row, visible=gpu in visible_to_job)
        rows.append(row)
    rows += [_pools_row([entry], readings=[]) for entry in pools if entry.pool.gpu is None]
    return rows


def _gpu_row(job: Job, gpu: Gpu, pools: Sequence[_ProcessPool]) -> GpuRow:
    losses = [lost for lost in job.recording.all(GpuLost) if lost.index == gpu.index]
    return replace(
        _pools_row(pools, job.nvml.readings[gpu.index]),
        index=physical_index(gpu),
        name=gpu.name,
        is_mig_instance=gpu.part_of is not None,
        total_bytes=gpu.total_bytes,
        others_bytes=job.nvml.taken_by_others(gpu),
        lost_at_step=losses[0].steps if losses else None,
    )


def _pools_row(pools: Sequence[_ProcessPool], readings: Sequence[GpuSample]) -> GpuRow:
    """Return a row with the sizes from TensorFlow and NVML, and nothing about the GPU itself."""
    live = workspace = reserved = 0
    for entry in pools:
        live += entry.pool.peak
        workspace += entry.pool.peak_workspace
        reserved += _known_max(state.reserved for state in entry.pool.states) or 0
    return GpuRow(
        index=None,
        name=None,
        is_mig_instance=False,
        tensorflow_name=pools[0].pool.name if pools else None,
        total_bytes=None,
        peak_device_bytes=_known_max(reading.device_bytes for reading in readings),
        peak_process_bytes=_known_max(reading.process_bytes for reading in readings),
        peak_live_bytes=live if pools else None,
        peak_workspace_bytes=workspace or None,
        peak_reserved_bytes=reserved or None,
        others_bytes=None,
        lost_at_step=None,
        steps=_chart_points(readings, pools),
    )


def _known_max(sizes: Iterable[int | None]) -> int | None:
    return max((value for value in sizes if value is not None), default=None)


def _chart_points(readings: Sequence[GpuSample], pools: Sequence[_ProcessPool]) -> list[GpuPoint]:
    """Return the sizes at the start of some evenly spread steps."""
    times = _step_times(readings, pools)
    if not times:
        return []
    steps = sorted(times)
    last = len(steps) - 1
    chosen = sorted({steps[last * number // (_MAX_POINTS - 1)] for number in range(_MAX_POINTS)})
    intervals = pairwise([*(times[step] for step in chosen), math.inf])

    points = []
    for step, (start, end) in zip(chosen, intervals, strict=True):
        reading = _reading_at(readings, start)
        levels = list(filter(None, (entry.live_between(start, end) for entry in pools)))
        points.append(
            GpuPoint(
                step=step,
                device_bytes=reading.device_bytes if reading else None,
                process_bytes=reading.process_bytes if reading else None,
                live_bytes=sum(live for live, _ in levels) if levels else None,
                peak_live_bytes=sum(peak for _, peak in levels) if levels else None,
            )
        )
    return points


def _step_times(readings: Sequence[GpuSample], pools: Sequence[_ProcessPool]) -> dict[int, float]:
    """Map each step to the time of the agent's first sample in it, or else of NVML's first."""
    if pools:
        process = pools[0].process
        counter = process.counters.steps
        if not counter.series[-1]:  # a plain loop has iterations, and no steps
            counter = process.counters.outer_iterations
        moments = list(zip(counter.series, process.timeline.times, strict=True))
    else:
        moments = [(reading.steps, reading.time) for reading in readings]
    times: dict[int, float] = {}
    for step, time in moments:
        times.setdefault(step, time)
    return times


def _reading_at(readings: Sequence[GpuSample], time: float) -> GpuSample | None:
    """Return the last reading by this time. There is none long after NVML fell silent."""
    earlier = bisect_right(readings, time, key=lambda reading: reading.time)
    if not earlier or time >= readings[-1].time + _STALE_READING_SECONDS:
        return None
    return readings[earlier - 1]


def remarks(job: Job, rows: Sequence[GpuRow]) -> Iterator[str]:
    """Yield the sentences about the GPUs that belong under the headline."""
    in_use = [row for row in rows if row.in_use]
    for row in in_use:
        yield from _remark_on_gpu(job, row)

    index_bytes, saving = _pool_index_saving(job)
    is_index_large = saving >= job.policy.least_slack
    for row in in_use:
        if not _only_looks_full(row):
            continue
        if row.peak_live_bytes is None:
            held = "how much is in use is unknown"
        else:
            held = f"at most {size(row.peak_live_bytes)} is in use"
        text = (
            f"{_name(row)} looks full, but TensorFlow reserves nearly all of it at the start:"
            f" {held}."
        )
        yield text if is_index_large else f"{text} {_MEMORY_GROWTH}."
    if is_index_large:
        yield (
            "TensorFlow's bookkeeping for the GPU memory that it has reserved takes"
            f" {size(index_bytes)} of RAM. {_MEMORY_GROWTH}, which saves about {size(saving)} of"
            " RAM."
        )


def _remark_on_gpu(job: Job, row: GpuRow) -> Iterator[str]:
    name, others = _name(row), row.others_bytes or 0
    if row.lost_at_step is not None:
        yield f"{name} was lost at step {row.lost_at_step:,}: the driver can no longer reach it."
    if row.total_bytes and others >= _NOTABLE_OTHERS_SHARE * row.total_bytes:
        yield f"Other processes take {size(others)} of {name}'s {size(row.total_bytes)}."
    is_from_outside = job.is_attached and not job.processes
    if is_from_outside and row.peak_device_bytes and row.peak_process_bytes is None:
        yield (
            f"{name} had up to {size(row.peak_device_bytes)} in use. NVML does not say whether"
            " that is this job's, as is usual in a container, so it was not judged."
        )


def _name(row: GpuRow) -> str:
    return "The GPU" if row.index is None else f"GPU {row.index}"


def _only_looks_full(row: GpuRow) -> bool:
    """Return whether the job has reserved most of the GPU, and is not known to use that much."""
    if not row.total_bytes:
        return False
    reserved = row.peak_reserved_bytes or row.peak_process_bytes or 0
    available = row.total_bytes - (row.others_bytes or 0)
    looks_full = reserved >= _FULL_SHARE * available
    return looks_full and (row.peak_live_bytes or 0) < _FULL_SHARE * reserved


def _pool_index_saving(job: Job) -> tuple[int, int]:
    """Return the RAM that the pools' indexes take, and how much of it memory growth would save.

    Both figures are for the process that would save the most.
    """
    index_bytes = best_saving = 0
    for process in job.processes:
        pools = [space.pool for space in job.gpu_spaces if space.pool and space.process is process]
        if not pools or any(pool.grows_on_demand for pool in pools):
            continue
        largest = max(process.timeline.samples, key=lambda sample: sample.pool_index or 0)
        # A pool that grows by doubling ends up at about twice its peak.
        needed = sum(2 * (pool.peak + pool.peak_workspace) for pool in pools)
        needed += largest.pinned_size or 0
        saving = (largest.pool_index or 0) - needed // POOL_BYTES_PER_INDEX_BYTE
        if saving > best_saving:
            index_bytes, best_saving = largest.pool_index or 0, saving
    return index_bytes, best_saving
