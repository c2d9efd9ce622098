"""Formats sizes, counts, durations, devices and source locations for people, and parses sizes."""

import re

MIB = 1 << 20

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(?:i?b?)|(b))\s*", re.IGNORECASE)
_UNIT_BYTES = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}

# Matches what stands for a file name in a notebook: "cell 3" or "train.ipynb, cell 3".
CELL = re.compile(r"(^|\.(?i:ipynb), )cell \d+$")


def size(count: float) -> str:
    """Format a number of bytes in at most three digits, such as "1.5 MiB" or "640 KiB"."""
    # From 999.5 a number would round to four digits, and from 9.95 to "10.0".
    for unit in _UNITS:
        if abs(count) < 999.5 or unit == _UNITS[-1]:
            break
        count /= 1024
    if abs(count) < 9.95 and unit != "B":
        digits = f"{count:.1f}".removesuffix(".0")
    else:
        digits = f"{count:.0f}"
    return f"{digits} {unit}"


def counted(count: int, noun: str) -> str:
    """Return the count with the noun in the right number, such as "1 step" or "2,000 batches"."""
    if count != 1:
        noun += "es" if noun.endswith(("s", "x", "tch")) else "s"
    return f"{count:,} {noun}"


def with_article(noun: str) -> str:
    """Return the noun with its indefinite article, such as "a list" or "an `lru_cache`"."""
    takes_an = noun.lstrip("`").lower().startswith(("a", "e", "i", "o", "lru"))
    return f"an {noun}" if takes_an else f"a {noun}"


def upper_first(phrase: str) -> str:
    """Capitalize a phrase that is about to start a sentence."""
    return phrase[:1].upper() + phrase[1:]


def device_name(device: str) -> str:
    """Turn "host", "gpu" or "gpu:N" into "the host", "a GPU" or "GPU N"."""
    if device == "host":
        return "the host"
    if device == "gpu":
        return "a GPU"
    index = device[len("gpu:") :]
    return f"GPU {index}"


def round_down(count: float) -> int:
    """Round down to one significant digit, but not below 1, to get a size to suggest."""
    whole = max(int(count), 1)
    scale: int = 10 ** (len(str(whole)) - 1)
    return whole // scale * scale


def roughly(count: float) -> int:
    """Round to two significant digits."""
    whole = int(count)
    digits_to_drop = max(len(str(whole)) - 2, 0)
    return round(whole, -digits_to_drop)


def duration(seconds: float) -> str:
    """Format a duration in the largest unit that it spans at least twice, such as "90 seconds"."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(max(round(seconds), 1), "second")


def parse_size(given: int | str) -> int:
    """Return a size in bytes. Every unit is binary, as in schedulers and container runtimes."""
    byte_count = given if isinstance(given, int) else 0
    match = _SIZE.fullmatch(str(given))
    if match:
        unit = match[2] or match[3]
        byte_count = int(float(match[1]) * _UNIT_BYTES[unit.lower()])
    if byte_count <= 0:
        raise ValueError(
            f"{given!r} is not a size. Write a number and a unit, such as 200M or 2GiB."
        )
    return byte_count


def format_location(file: str, line: int | None) -> str:
    """Return a location such as "train.py:7" or, in a notebook, "cell 3, line 7"."""
    return f"{file}, line {line}" if CELL.search(file) else f"{file}:{line}"
