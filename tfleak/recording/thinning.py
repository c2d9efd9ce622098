"""Drops old samples from a stream, and keeps their extremes.

It works on the JSON and not on events, so what it does not know passes through unchanged.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, Dict, List

from tfleak.recording import parts, private_files

Json = Dict[str, Any]
Group = List[Json]  # a sample, and the events that follow it

_SAMPLE_EVENTS = ("Sample", "TreeSample")
# An event of these types is superseded by the next one that has the same values in these fields.
_LATEST_WINS = {
    "Holding": ("holder", "device"), "Census": ("subject",), "Pool": ("device",),
    "Traces": ("activity",), "OpCounts": ("activity",), "GpuSample": ("index",),
    "CgroupSample": (), "OpenTape": (), "Stalled": (), "Flow": (), "NativeStacks": ("line",),
    "Handled": ("handler",), "HandlerAllocations": ("handler",), "LoopStates": (),
    "RepeatedOps": ("id",),
}  # fmt: skip
# When an event is superseded, these fields keep the higher of the two values.
_PEAK_FIELDS = (
    "peak_bytes", "peak_elements", "peak_iterators", "stage_peak_bytes", "pool_peak", "peak",
    "device_bytes", "process_bytes", "live_peak", "workspace",
)  # fmt: skip
# These are large, and fewer bins do not shrink them, so they must not take the samples' room.
_COPIES = ("SourceText", "FrameValues", "KeeperFacts")
_SURVEY_EVENTS = ("Survey", "Keeper", "KeeperFacts", "Container")
# The samples of these events are always kept.
_PEAK_EVENTS = ("Peak", "Tallies")
_MILESTONES = ("Survey", "ClearedVariable", "Deleted", "Shortage", "TensorFlow")
_MAX_BINS, _MIN_BINS = 512, 32
# How many of the first samples, the first samples taken at a step, and the surveys are kept.
_FIRST_SAMPLES, _FIRST_STEPS = 64, 16
_FIRST_SURVEYS, _LAST_SURVEYS = 3, 9


def thin(stem: str, closed: list[int], budget: int) -> None:
    """Merge the `closed` parts into the stream's head, and thin that to about `budget` bytes.

    The head is replaced atomically, so a reader sees either the old stream or the new one.
    """
    groups = _parse_groups(parts.read_lines(stem, closed))
    if not groups[0]:
        return
    old_mark = next((event for event in groups[0] if event["event"] == "Thinned"), {})
    opened, _, rest = _encode_within_budget(groups, budget).partition(b"\n")
    mark = {"event": "Thinned", "through": max([old_mark.get("through", 0), *closed])}
    partial = stem + ".partial"
    try:
        with open(partial, "wb", opener=private_files.opener) as file:
            file.write(opened + b"\n" + _encode([mark]) + rest)
        os.replace(partial, parts.part_path(stem, 0))
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)
    for number in closed:
        os.remove(parts.part_path(stem, number))


def thinned(lines: list[bytes], budget: int) -> bytes:
    """Return a whole stream's lines, thinned to about `budget` bytes."""
    return _encode_within_budget(_parse_groups(lines), budget)


def _encode_within_budget(groups: list[Group], budget: int) -> bytes:
    """Encode the groups, with ever fewer time bins until the result fits the budget."""
    _drop_middle_surveys(groups)
    _drop_lower_peaks(groups)
    copies = [event for group in groups for event in group if event["event"] in _COPIES]
    budget += len(_encode(copies))
    bins = _MAX_BINS
    text = _encode(_merge(groups, _groups_to_keep(groups, bins)))
    while len(text) > budget and bins > _MIN_BINS:
        bins = max(min(bins // 2, bins * budget // len(text)), _MIN_BINS)
        text = _encode(_merge(groups, _groups_to_keep(groups, bins)))
    return text


def _parse_groups(lines: list[bytes]) -> list[Group]:
    """Parse the lines, and start a group at each sample. Group 0 precedes the first sample."""
    groups: list[Group] = [[]]
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            event = json.loads(line)
            if event["event"] in _SAMPLE_EVENTS:
                groups.append([])
            groups[-1].append(event)
    return groups


def _drop_middle_surveys(groups: list[Group]) -> None:
    surveys = [group for group in groups if any(event["event"] == "Survey" for event in group)]
    for group in surveys[_FIRST_SURVEYS:-_LAST_SURVEYS]:
        group[:] = [event for event in group if event["event"] not in _SURVEY_EVENTS]


def _drop_lower_peaks(groups: list[Group]) -> None:
    """Keep only each device's last Peak, which is its highest, and its last Tallies of each kind.

    An earlier Shortage loses its parts with its Tallies. The analysis only counts those.
    """
    latest = {}
    for group in groups:
        for event in group:
            if event["event"] in _PEAK_EVENTS:
                latest[event["event"], event.get("device"), "request" in event] = id(event)
    kept = set(latest.values())
    for group in groups:
        group[:] = [
            event for event in group if event["event"] not in _PEAK_EVENTS or id(event) in kept
        ]


def _groups_to_keep(groups: list[Group], bins: int) -> set[int]:
    """Return the indexes of the groups whose samples survive."""
    samples = {index: groups[index][0] for index in range(1, len(groups))}
    kept = set(range(min(_FIRST_SAMPLES, bins, len(samples)) + 1))
    kept.add(len(samples))  # the last one
    # A quick loop after a long start-up would otherwise fall into one bin.
    at_steps = [index for index, sample in samples.items() if sample.get("at_step")]
    kept.update(at_steps[:_FIRST_STEPS])
    for index, group in enumerate(groups):
        if any(event["event"] in _MILESTONES for event in group):
            kept.add(index)
    for index in _phase_ends(samples)[: bins // 4]:
        kept.update((index, index + 1))
    for members in _split_by_time(samples, bins):
        kept.add(min(members, key=lambda index: _size(samples[index], "heap_used")))
        kept.add(max(members, key=lambda index: _size(samples[index], "rss")))
    return kept


def _phase_ends(samples: dict[int, Json]) -> list[int]:
    """Return the indexes of the samples that are followed by a sample of another phase."""
    return [
        index
        for index in range(1, len(samples))
        if samples[index].get("phase") != samples[index + 1].get("phase")
    ]


def _split_by_time(samples: dict[int, Json], bins: int) -> list[list[int]]:
    """Return the samples' indexes, divided into bins of equal duration."""
    if not samples:
        return []
    start = samples[1]["time"]
    duration = (samples[len(samples)]["time"] - start) or 1
    members: dict[int, list[int]] = {}
    for index, sample in samples.items():
        bin_number = int((sample["time"] - start) * bins / duration)
        members.setdefault(bin_number, []).append(index)
    return list(members.values())


def _size(sample: Json, field: str) -> int:
    """Return a sample's size by this field, or by a fallback if the sample lacks it."""
    return int(sample.get(field) or sample.get("anonymous") or sample.get("bytes") or 0)


def _merge(groups: list[Group], kept: set[int]) -> list[Json]:
    """Return the events, with those of each dropped sample moved to the next kept sample."""
    merged = [event for event in groups[0] if event["event"] != "Thinned"]
    pending: dict[object, Json] = {}
    for index, group in enumerate(groups[1:], start=1):
        for event in group:
            key = _merge_key(event, is_sample=event is group[0])
            pending[key] = _with_higher_peaks(event, pending.get(key, {}))
        if index in kept:
            merged += pending.values()
            pending = {}
    return merged


def _merge_key(event: Json, is_sample: bool) -> object:
    """Return a key that an event shares only with the events that it supersedes."""
    kind = event["event"]
    if is_sample:
        return (kind,)
    fields = _LATEST_WINS.get(kind)
    if fields is None:
        return id(event)
    return (kind, *map(event.get, fields))


def _with_higher_peaks(event: Json, superseded: Json) -> Json:
    peaks = {}
    for name in _PEAK_FIELDS:
        if name in superseded:
            peaks[name] = max(superseded[name], event.get(name, 0))
    return {**event, **peaks} if peaks else event


def _encode(events: list[Json]) -> bytes:
    return "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events).encode()
