"""Defines the changes that `--try` accepts, and parses them from the text that a user types."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

# The calls that the agent can make repeatedly while the job runs.
CALLS = {"gc": "gc.collect()", "clear-session": "clear_session()", "malloc-trim": "malloc_trim(0)"}
# The environment variables that can be set, each with its default value.
VARIABLES = {
    "arena-max": ("MALLOC_ARENA_MAX", 2),
    "mmap-threshold": ("MALLOC_MMAP_THRESHOLD_", 32768),
}
ALLOCATORS = ("tcmalloc", "jemalloc")

# The argument that sets each stage's size. `from_tensor_slices` is cut to that many rows.
SIZE_ARGUMENTS = {
    "shuffle": "buffer_size", "prefetch": "buffer_size", "map": "num_parallel_calls",
    "interleave": "cycle_length", "batch": "batch_size", "padded_batch": "batch_size",
    "window": "size", "group_by_window": "window_size", "from_tensor_slices": "tensors",
    "TFRecordDataset": "buffer_size", "TextLineDataset": "buffer_size",
    "FixedLengthRecordDataset": "buffer_size",
}  # fmt: skip
# The Keras methods whose `batch_size` can be set.
KERAS_CALLS = ("fit", "evaluate", "predict")
# The stages that pass on the same elements that they are given.
CAN_BE_BYPASSED = ("shuffle", "prefetch", "cache")

_CHANGE_TO_A_CALL = re.compile(r"(\w+)@(.+):(\d{1,9})=(\w+)", re.DOTALL)


class CallPosition(NamedTuple):
    """Where a call stands in its statement, which tfleak works out before the job starts.

    The job needs it because Python may give any line of a chained expression for the call.
    """

    first_line: int
    last_line: int
    in_lambda: bool | None  # None if no other statement or lambda on these lines has such a call
    is_chosen: list[bool]  # for each of the statement's calls of that name


class Change(NamedTuple):
    """One change to a job. It has a `file` and `line` only if it alters a single call."""

    name: str
    value: int | None = None  # None bypasses a stage
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        """Return the text that `parse` reads.

        Recordings store a change as this text, so analysis/trials.py and bundle/redaction.py read
        the format too.
        """
        if self.file:
            return f"{self.name}@{self.file}:{self.line}={self.value or 'off'}"
        return f"{self.name}={self.value}" if self.value else self.name

    def is_in(self, file: str, job_directory: str) -> bool:
        """Return whether an absolute path is that of this change's file.

        It is enough that the path ends with that name, which a report may have shortened. A name
        that starts with `..` is no path's end, and is taken from where the job was started.
        """
        name = os.path.normpath(self.file)
        if name.startswith(os.pardir + os.sep):
            return os.path.realpath(os.path.join(job_directory, name)) == os.path.realpath(file)
        return file.endswith(os.sep + name.lstrip(os.sep))

    @property
    def in_words(self) -> str:
        """Describe the change for a report, as in "cache at train.py:12 bypassed"."""
        if self.name in KERAS_CALLS:
            return f"{self.name} at {self.file}:{self.line} with batch_size={self.value}"
        if self.file:
            done = f"capped to {self.value:,}" if self.value else "bypassed"
            return f"{self.name} at {self.file}:{self.line} {done}"
        if self.name in VARIABLES:
            return f"{VARIABLES[self.name][0]}={self.value}"
        return CALLS.get(self.name, self.name)


def parse(text: str) -> Change:
    """Parse one `--try` value. Raise ValueError with a message that says what to type instead."""
    name, has_value, value = text.partition("=")
    name = name.lower().replace("_", "-")
    if name in VARIABLES:
        return Change(name, _parse_count(value) if has_value else VARIABLES[name][1])
    if name in (*CALLS, *ALLOCATORS) and not has_value:
        return Change(name)
    found = _CHANGE_TO_A_CALL.fullmatch(text)
    if not found:
        names = ", ".join((*CALLS, *VARIABLES, *ALLOCATORS))
        raise ValueError(
            f"{text!r} is not a change. Choose from {names}; or name a stage, as in "
            "shuffle@train.py:14=100 or cache@train.py:12=off."
        )
    stage, file, line, value = found.groups()
    supported = CAN_BE_BYPASSED if value == "off" else (*SIZE_ARGUMENTS, *KERAS_CALLS)
    if stage not in supported:
        verb = "bypassed with =off" if value == "off" else "capped"
        raise ValueError(f"{stage} cannot be {verb}. These can: {', '.join(supported)}.")
    return Change(stage, None if value == "off" else _parse_count(value), file, int(line))


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,17}", text):
        raise ValueError(f"{text!r} is not a whole number above zero.")
    return int(text)
