"""Finds and reads the files of a stream.

A stream starts in its head, STEM.jsonl, and continues in numbered parts, STEM.N.part. Thinning
merges the older parts into the head.
"""

from __future__ import annotations

import json
import os
import re

STREAM_SUFFIX = ".jsonl"
_PART = re.compile(r"(.*)\.(\d{1,9})\.part")
_THINNED = b'{"event":"Thinned"'


def stem_of(folder: str, role: str, pid: int, repeat: int) -> str:
    """Return a stream's path without its suffix. `repeat` tells apart the streams of one pid."""
    return os.path.join(folder, f"{role}-{pid}-{repeat}")


def agent_pid(stem: str) -> int | None:
    """Return the pid in the stem of an agent's stream, or None for any other stream."""
    role, _, rest = os.path.basename(stem).partition("-")
    pid = rest.partition("-")[0]
    return int(pid) if role == "agent" and pid.isdecimal() else None


def part_path(stem: str, number: int) -> str:
    """Return the path of one of a stream's parts. Number 0 is the head."""
    return f"{stem}.{number}.part" if number else stem + STREAM_SUFFIX


def list_streams(folder: str) -> dict[str, list[int]]:
    """Map the stem (path without suffix) of each stream to the sorted numbers of its parts."""
    names = os.listdir(folder)
    streams: dict[str, list[int]] = {}
    for name in sorted(names):
        if name.endswith(STREAM_SUFFIX):
            streams[name[: -len(STREAM_SUFFIX)]] = []
    for name in names:
        part = _PART.fullmatch(name)
        if part and part[1] in streams:
            streams[part[1]].append(int(part[2]))
    return {os.path.join(folder, stem): sorted(numbers) for stem, numbers in streams.items()}


def read_lines(stem: str, numbers: list[int]) -> list[bytes]:
    """Return the head's lines, and then the lines of each given part not yet merged into it.

    Raise FileNotFoundError if a part has been merged into the head in the meantime.
    """
    lines = _whole_lines(part_path(stem, 0))
    last_merged = _last_merged_part(lines)
    for number in numbers:
        if number > last_merged:
            lines += _whole_lines(part_path(stem, number))
    return lines


def _last_merged_part(head: list[bytes]) -> int:
    """Return the number of the last part that has been merged into the head, or 0."""
    if len(head) < 2 or not head[1].startswith(_THINNED):
        return 0
    try:
        return int(json.loads(head[1])["through"])
    except (ValueError, KeyError, TypeError):
        return 0


def _whole_lines(path: str) -> list[bytes]:
    with open(path, "rb") as file:
        return file.read().split(b"\n")[:-1]  # the last is empty, or torn by a kill
