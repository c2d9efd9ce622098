"""Parses sizes such as 200M or 2GiB."""

import re

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(?:i?b?)|(b))\s*", re.IGNORECASE)
_UNIT_BYTES = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def parse_size(given: int | str) -> int:
    """Return a size in bytes. Every unit is binary, as in schedulers and container runtimes."""
    size = given if isinstance(given, int) else 0
    match = _SIZE.fullmatch(str(given))
    if match:
        unit = match[2] or match[3]
        size = int(float(match[1]) * _UNIT_BYTES[unit.lower()])
    if size <= 0:
        raise ValueError(
            f"{given!r} is not a size. Write a number and a unit, such as 200M or 2GiB."
        )
    return size
