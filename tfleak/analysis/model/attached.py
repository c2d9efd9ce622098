"""A job that was already running: as an injected agent sees it, or as the supervisor alone does."""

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
from tfleak.recording.events import FORMAT_VERSION, Launch, Opened, Pool, Sample, TreeSample
from tfleak.recording.streams import Recording, Stream


def since_injection(recording: Recording) -> Recording:
    """Without what the job did before its agent came, so that only the watch is judged."""
    if not was_injected(recording.launch):
        return recording
    streams = [replace(each, events=[*map(copy, each.events)]) for each in recording.streams]
    for stream in (each for each in streams if each.opened.role == "agent"):
        drop_older_slack(stream)
        place_older_datasets(stream)
        _drop_older_rounds(stream.all(Sample))
    return replace(recording, streams=streams)


def _drop_older_rounds(samples: Sequence[Sample]) -> None:
    """The agent begins a loop's count from its variable."""
    first = next((sample for sample in samples if sample.rounds), Sample(0))
    outer, inner = max(first.rounds - 1, 0), max(first.inner_rounds - 1, 0)
    for sample in samples:
        sample.rounds = max(sample.rounds - outer, 0)
        sample.inner_rounds = max(sample.inner_rounds - inner, 0)


def spaces(
    launch: Launch | None, tree: Sequence[TreeSample], cards: Cards, policy: Policy
) -> list[Space]:
    """Return the spaces of a job that has no agent, from what the supervisor saw of it."""
    tree = [look for look in tree if look.bytes]
    if not tree:
        return []
    samples = []
    for look, mapped in zip(tree, _address_space(tree), strict=True):
        anonymous = look.bytes - (look.file_bytes or 0)
        samples.append(
            Sample(look.time, look.steps, rss=look.bytes, anonymous=anonymous, mapped=mapped)
        )
    opened = Opened(
        FORMAT_VERSION, "supervisor", (launch and launch.attached) or 0, 0, samples[0].time
    )
    stream = Stream(opened, [*samples])
    timeline = Timeline(stream)
    phases = [by_the_clock(timeline, policy)]
    process = Process(stream, timeline, phases, Places(None, []), launch, policy, {})
    found = [Space(process)]
    for gpu in cards.gpus:
        if own := [each for each in cards.readings[gpu.index] if each.process_bytes]:
            times = [each.time for each in own]
            nearest = (own[min(bisect_left(times, s.time), len(own) - 1)] for s in samples)
            states = [Pool("", each.process_bytes or 0, each.device_bytes or 0) for each in nearest]
            found.append(Space(process, DevicePool("", gpu, states)))
    return found


def _address_space(tree: Sequence[TreeSample]) -> list[int | None]:
    """Return the job's writable address space, or all of it where that grew far more.

    A leak in a thread's malloc arena shows only in the writable part, because the arena was
    reserved whole. A leak of shared mappings shows only in the total.
    """
    writable = [look.writable_bytes for look in tree]
    total = [look.mapped_bytes for look in tree]

    def gain(series: list[int | None]) -> int:
        return (series[-1] or 0) - (series[0] or 0)

    is_total_larger = gain(total) > 2 * max(gain(writable), 0)
    return total if is_total_larger else writable
