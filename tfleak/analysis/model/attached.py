"""Models a job that was already running, as seen by an injected agent or by the supervisor."""

from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from tfleak.analysis.model.block import drop_older_slack, place_older_datasets
from tfleak.analysis.model.devices import Cards, DevicePool
from tfleak.analysis.model.phases import by_the_clock
from tfleak.analysis.model.places import Places
from tfleak.analysis.model.process import Process, was_injected
from tfleak.analysis.model.space import Space
from tfleak.analysis.model.timeline import Timeline
from tfleak.analysis.policy import Policy
from tfleak.recording.events import (
    FORMAT_VERSION,
    GpuSample,
    Launch,
    Opened,
    Pool,
    Sample,
    TreeSample,
)
from tfleak.recording.streams import Recording, Stream


def since_injection(recording: Recording) -> Recording:
    """Return the recording without what the job did before its agent was injected."""
    if not was_injected(recording.launch):
        return recording
    streams = []
    for original in recording.streams:
        stream = replace(original, events=[copy(event) for event in original.events])
        if stream.opened.role == "agent":
            drop_older_slack(stream)
            place_older_datasets(stream)
            _drop_older_rounds(stream.all(Sample))
        streams.append(stream)
    return replace(recording, streams=streams)


def _drop_older_rounds(samples: Sequence[Sample]) -> None:
    """Restart the counts of rounds at 1, since the agent begins them from the loop variables."""
    first = next((sample for sample in samples if sample.rounds), Sample(0))
    outer, inner = max(first.rounds - 1, 0), max(first.inner_rounds - 1, 0)
    for sample in samples:
        sample.rounds = max(sample.rounds - outer, 0)
        sample.inner_rounds = max(sample.inner_rounds - inner, 0)


def spaces(
    launch: Launch | None, tree: Sequence[TreeSample], cards: Cards, policy: Policy
) -> list[Space]:
    """Return the spaces of a job that has no agent, from what the supervisor saw of it."""
    tree = [seen for seen in tree if seen.bytes]
    if not tree:
        return []
    samples = []
    for seen, mapped in zip(tree, _address_space(tree), strict=True):
        anonymous = seen.bytes - (seen.file_bytes or 0)
        samples.append(
            Sample(seen.time, seen.steps, rss=seen.bytes, anonymous=anonymous, mapped=mapped)
        )
    pid = launch.attached if launch and launch.attached else 0
    stream = Stream(Opened(FORMAT_VERSION, "supervisor", pid, 0, samples[0].time), [*samples])
    timeline = Timeline(stream)
    phases = [by_the_clock(timeline, policy)]
    process = Process(stream, timeline, phases, Places(None, []), launch, policy, {})
    found = [Space(process)]
    for gpu in cards.gpus:
        readings = [reading for reading in cards.readings[gpu.index] if reading.process_bytes]
        if readings:
            found.append(Space(process, DevicePool("", gpu, _pool_states(readings, samples))))
    return found


def _pool_states(readings: Sequence[GpuSample], samples: Sequence[Sample]) -> list[Pool]:
    """Return a pool state for each sample, from NVML's next reading or else its last."""
    times = [reading.time for reading in readings]
    states = []
    for sample in samples:
        reading = readings[min(bisect_left(times, sample.time), len(readings) - 1)]
        states.append(Pool("", reading.process_bytes or 0, reading.device_bytes or 0))
    return states


def _address_space(tree: Sequence[TreeSample]) -> list[int | None]:
    """Return the job's writable address space, or all of it where that grew far more.

    A leak in a thread's malloc arena shows only in the writable part, because the arena was
    reserved whole. A leak of shared mappings shows only in the total.
    """
    writable = [seen.writable_bytes for seen in tree]
    total = [seen.mapped_bytes for seen in tree]

    def gain(series: list[int | None]) -> int:
        return (series[-1] or 0) - (series[0] or 0)

    is_total_larger = gain(total) > 2 * max(gain(writable), 0)
    return total if is_total_larger else writable
