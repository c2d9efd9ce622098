"""The notes and details of a report, as values. `str(note)` writes the sentence.

Code that treats some of them differently, such as the one-screen report, goes by their type and
never by their text. report.json has only the sentences.
"""

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tfleak.report.words import counted, size

_MAX_RANKS_LISTED = 8


@dataclass(frozen=True)
class Note:
    """Something that a report says besides its headline and its findings."""

    is_aside: ClassVar[bool] = False  # The one-screen report leaves these out.


@dataclass(frozen=True)
class Remark(Note):
    """A sentence that is only ever shown, and so needs no type of its own."""

    text: str

    def __str__(self) -> str:
        return self.text


# Details: what else the run showed


@dataclass(frozen=True)
class HeadlineNote(Remark):
    """A sentence that completes the headline. Any other detail is shown after the findings."""


@dataclass(frozen=True)
class WhatGrewMost(Note):
    """The holders that gained the most in a run with no finding."""

    holders: tuple[tuple[str, int], ...]  # the name and bytes of each, largest first

    is_aside = True  # The screen names what held the most instead.

    def __str__(self) -> str:
        listed = ", ".join(f"{name} ({size(held)})" for name, held in self.holders)
        return f"What grew most: {listed}."


# Notes: what could not be measured, and why


@dataclass(frozen=True)
class RecordedNote(Note):
    """A note that the agent or the supervisor wrote into the recording as text."""

    text: str
    detail: str | None = None

    def __str__(self) -> str:
        return f"{self.text} ({self.detail})" if self.detail else self.text


@dataclass(frozen=True)
class NoGpuFound(Note):
    """NVML found no GPU, or could not be loaded."""

    reason: str

    is_aside = True

    def __str__(self) -> str:
        return f"No GPU: {self.reason}."


@dataclass(frozen=True)
class NvmlNotStarted(Note):
    """The job ended before NVML had started."""

    def __str__(self) -> str:
        return "NVML had not started yet, so the figures of the whole GPU are unknown."


@dataclass(frozen=True)
class RecordingCutShort(Note):
    """Writing the recording failed while the job ran."""

    error_number: int

    def __str__(self) -> str:
        reason = describe_write_error(self.error_number)
        return f"The recording stops early, as {reason}. The job went on."


def describe_write_error(error_number: int) -> str:
    """Return a clause that says why a file could not be written, given the `errno`."""
    if error_number in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full"
    return f"writing failed ({errno.errorcode.get(error_number, error_number)})"


@dataclass(frozen=True)
class DamagedLines(Note):
    """Some lines of the recording could not be parsed."""

    count: int

    def __str__(self) -> str:
        return f"Skipped {counted(self.count, 'damaged line')} of the recording."


@dataclass(frozen=True)
class MissingRanks(Note):
    """Some of the job's ranks have no recording."""

    ranks: tuple[int, ...]
    expected: int

    def __str__(self) -> str:
        return f"{list_ranks(self.ranks)} of {self.expected} left no recording here."


def list_ranks(ranks: Sequence[int]) -> str:
    """Return a phrase such as "Rank 3" or "Ranks 0, 1"."""
    noun = "Rank" if len(ranks) == 1 else "Ranks"
    text = f"{noun} {', '.join(map(str, ranks[:_MAX_RANKS_LISTED]))}"
    if len(ranks) > _MAX_RANKS_LISTED:
        text += f" and {len(ranks) - _MAX_RANKS_LISTED} more"
    return text


@dataclass(frozen=True)
class WatchedFromOutside(Note):
    """The job was attached to without an agent."""

    def __str__(self) -> str:
        return (
            "The job was watched from outside. `tfleak attach --inject` also measures its stages"
            " and lines."
        )


@dataclass(frozen=True)
class NoPythonProcess(Note):
    """The command started no Python process that the agent could enter."""

    def __str__(self) -> str:
        return (
            "No Python process could be watched. The command must start Python 3.7 or later on "
            "this machine, without -E, -I or -S, and must not replace PYTHONPATH."
        )


@dataclass(frozen=True)
class NoTensorFlow(Note):
    """None of the job's processes imported TensorFlow."""

    is_aside = True

    def __str__(self) -> str:
        return "The job never imported TensorFlow, so there were no pipelines to watch."


@dataclass(frozen=True)
class IndistinctPipelines(Note):
    """The ledger could not tell some pipelines apart."""

    def __str__(self) -> str:
        return (
            "Some stages are estimated, not measured: this TensorFlow gives no way to tell "
            "apart pipelines that have the same kinds of stages."
        )


@dataclass(frozen=True)
class UnsizedElements(Note):
    """The size of some stages' elements could be neither measured nor worked out."""

    stages: tuple[str, ...]  # each with its place, as in "`shuffle` at train.py:10"

    def __str__(self) -> str:
        return f"The size of the elements in {', '.join(self.stages)} is unknown."


@dataclass(frozen=True)
class UnchargedElements(Note):
    """A shuffle was measured at far less than its elements need, and nothing explains that."""

    stage: str  # with its place
    elements: int
    needed_bytes: int
    held_bytes: int

    def __str__(self) -> str:
        return (
            f"The {self.elements:,} elements in {self.stage} need {size(self.needed_bytes)}, but"
            f" only {size(self.held_bytes)} was charged to it. They may share memory, or it may be"
            " keeping what is shown under another stage or line."
        )


@dataclass(frozen=True)
class AllocatorNotLoaded(Note):
    """The allocator that LD_PRELOAD names did not load."""

    requested: str
    actual: str
    ld_preload: str

    def __str__(self) -> str:
        return (
            f"LD_PRELOAD names {self.requested}, but it did not load: {self.actual} served malloc."
            f" Check the path ({self.ld_preload})."
        )


@dataclass(frozen=True)
class UntracedCppObjects(Note):
    """The job's allocator hides C++ objects from the ledger."""

    allocator: str

    def __str__(self) -> str:
        return f"Under {self.allocator}, C++ objects such as graphs cannot be traced to a line."
