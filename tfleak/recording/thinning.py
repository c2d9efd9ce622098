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

_SAMPLES = ("Sample", "TreeSample")
# Each of these stands until the next with the same values of these fields.
_LATEST_WINS = {
    "Holding": ("holder", "device"), "Census": ("subject",), "Pool": ("device",),
    "Traces": ("activity",), "OpCounts": ("activity",), "GpuSample": ("index",),
    "CgroupSample": (), "OpenTape": (), "Stalled": (), "Flow": (), "NativeStacks": ("line",),
    "Handled": ("handler",),
}  # fmt: skip
_PEAKS = (
    "peak_bytes", "peak_elements", "peak_iterators", "stage_peak_bytes", "pool_peak", "peak",
    "device_bytes", "process_bytes", "live_peak", "workspace",
)  # fmt: skip
_OF_A_SURVEY = ("Survey", "Keeper", "Container")
_FIRST_KEPT, _MOST_BINS, _FEWEST_BINS = 64, 512, 32
_FIRST_STEPS, _FIRST_SURVEYS, _LAST_SURVEYS = 16, 3, 9


def thin(stem: str, closed: list[int], budget: int) -> None:
    """Fold these parts into the head, in about `budget` bytes. A reader sees the old or the new."""
    groups = _groups(parts.read_lines(stem, closed))
    if not groups[0]:
        return
    before = next((e for e in groups[0] if e["event"] == "Thinned"), {})
    opened, _, rest = _fitted(groups, budget).partition(b"\n")
    mark = {"event": "Thinned", "through": max([before.get("through", 0), *closed])}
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
    """The same for a whole stream in memory."""
    return _fitted(_groups(lines), budget)


def _fitted(groups: list[Group], budget: int) -> bytes:
    _drop_middle_surveys(groups)
    _drop_lower_peaks(groups)
    bins = _MOST_BINS
    text = _encode(_merge(groups, _choose(groups, bins)))
    while len(text) > budget and bins > _FEWEST_BINS:
        bins = max(min(bins // 2, bins * budget // len(text)), _FEWEST_BINS)
        text = _encode(_merge(groups, _choose(groups, bins)))
    return text


def _groups(lines: list[bytes]) -> list[Group]:
    """The first has no sample."""
    groups: list[Group] = [[]]
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            event = json.loads(line)
            if event["event"] in _SAMPLES:
                groups.append([])
            groups[-1].append(event)
    return groups


def _drop_middle_surveys(groups: list[Group]) -> None:
    surveys = [group for group in groups if any(event["event"] == "Survey" for event in group)]
    for group in surveys[_FIRST_SURVEYS:-_LAST_SURVEYS]:
        group[:] = [event for event in group if event["event"] not in _OF_A_SURVEY]


def _drop_lower_peaks(groups: list[Group]) -> None:
    last = {e.get("device"): e for group in groups for e in group if e["event"] == "Peak"}
    for group in groups:
        group[:] = [e for e in group if e["event"] != "Peak" or last[e.get("device")] is e]


def _choose(groups: list[Group], bins: int) -> set[int]:
    """The first ones, those at which something happened, and each bin's lowest and highest."""
    samples = [group[0] for group in groups[1:]]
    kept = {0, len(samples), *range(min(_FIRST_KEPT, bins, len(samples)) + 1)}
    # A quick loop after a long start-up would otherwise fall into one bin.
    kept.update([at for at, s in enumerate(samples, start=1) if s.get("at_step")][:_FIRST_STEPS])
    moments = ("Survey", "Deleted", "Shortage", "TensorFlow")
    kept.update(at for at, group in enumerate(groups) if any(e["event"] in moments for e in group))
    turns = [
        at
        for at in range(1, len(samples))
        if samples[at].get("phase") != samples[at - 1].get("phase")
    ]
    kept.update(at + side for at in turns[: bins // 4] for side in (0, 1))
    start, end = (samples[0]["time"], samples[-1]["time"]) if samples else (0, 0)
    members: dict[int, list[int]] = {}
    for at, sample in enumerate(samples, start=1):
        members.setdefault(int((sample["time"] - start) * bins / (end - start or 1)), []).append(at)
    for bin in members.values():
        kept.add(min(bin, key=lambda at: _size(samples[at - 1], "heap_used")))
        kept.add(max(bin, key=lambda at: _size(samples[at - 1], "rss")))
    return kept


def _size(sample: Json, field: str) -> int:
    return int(sample.get(field) or sample.get("anonymous") or sample.get("bytes") or 0)


def _merge(groups: list[Group], kept: set[int]) -> list[Json]:
    """What a dropped sample was followed by moves on to the next that is kept."""
    merged = [event for event in groups[0] if event["event"] != "Thinned"]
    waiting: dict[object, Json] = {}
    for at, group in enumerate(groups[1:], start=1):
        for event in group:
            fields = () if event is group[0] else _LATEST_WINS.get(event["event"])
            key = id(event) if fields is None else (event["event"], *map(event.get, fields))
            earlier = waiting.get(key, {})
            peaks = {
                name: max(earlier[name], event.get(name, 0)) for name in _PEAKS if name in earlier
            }
            waiting[key] = {**event, **peaks} if peaks else event
        if at in kept:
            merged += waiting.values()
            waiting = {}
    return merged


def _encode(events: list[Json]) -> bytes:
    return "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events).encode()
