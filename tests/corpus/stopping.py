"""Cuts a recording short, as if tfleak had stopped the job part of the way through."""

from dataclasses import replace

from tfleak.recording.events import Ended, Sample


def stopped_at(recording, share):
    """Return the recording up to this share of the samples that were taken inside a loop."""
    cut = running_at(recording, share)
    if cut is recording:
        return recording
    end = max(sample.time for sample in cut.all(Sample))
    cut.streams[0].events.append(Ended(end, "limit", 143, limit="seconds"))
    return replace(cut, is_growing=False)


def running_at(recording, share):
    """Return the same part of the recording, as it was read while the job ran."""
    times = sorted(sample.time for sample in recording.all(Sample) if sample.phase is not None)
    if not times:
        return recording
    end = times[int(share * (len(times) - 1))]
    streams = [_until(stream, end) for stream in recording.streams if stream.opened.time <= end]
    return replace(recording, streams=streams, is_growing=True)


def _until(stream, end):
    events = []
    for event in stream.events:
        if getattr(event, "time", 0) > end:
            break
        events.append(event)
    return replace(stream, events=events, progress=stream.progress._replace(steps=0))
