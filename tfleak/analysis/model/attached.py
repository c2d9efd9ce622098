"""A job as the supervisor alone sees it: resident memory, its share of each GPU, and a clock."""

from bisect import bisect_left
from collections.abc import Sequence

from tfleak.analysis.model.devices import Cards, DevicePool
from tfleak.analysis.model.phases import by_the_clock
from tfleak.analysis.model.places import Places
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import Space
from tfleak.analysis.model.timeline import Timeline
from tfleak.analysis.policy import Policy
from tfleak.recording.events import FORMAT_VERSION, Launch, Opened, Pool, Sample, TreeSample
from tfleak.recording.streams import Stream


def spaces(
    launch: Launch | None, tree: Sequence[TreeSample], cards: Cards, policy: Policy
) -> list[Space]:
    samples = [
        Sample(each.time, each.steps, rss=each.bytes, anonymous=each.bytes - (each.file_bytes or 0))
        for each in tree
        if each.bytes
    ]
    if not samples:
        return []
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
