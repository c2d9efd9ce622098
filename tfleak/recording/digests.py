"""The files in which a rerun for `tfleak fix` records what the job computed.

They are in a subfolder of the recording and are not events, so no report or bundle ever has them.
Each process writes one file, with a `Record` on each line.
"""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

_FOLDER = "results"
_SUFFIX = ".digests"

# The values of `Record.kind`, each with the meaning of `Record.value`.
BATCH = "batch"  # a digest
STEP_RESULT = "step result"  # a digest
VARIABLES = "variables"  # the fields of a `Snapshot`
PAUSE = "pause"  # the bytes that the job had printed when tfleak paused it, in order to stop it
FAILURE = "failure"  # the name of an error that kept a result from being recorded


class Record(NamedTuple):
    kind: str
    is_main_thread: bool
    value: Any


class Snapshot(NamedTuple):
    """The digests of a process's live variables at one moment."""

    position: int  # the batches and step results of the main thread so far
    occasion: str  # tells apart the snapshots at one position
    created: int  # the variables made so far, including those that are gone
    digests: dict[str, int]  # by the variable's number in the order of creation


def folder_in(recording: str) -> str:
    return os.path.join(recording, _FOLDER)


def stdout_path(recording: str) -> str:
    """Return the file that gets the job's standard output."""
    return os.path.join(folder_in(recording), "stdout")


def new_path(recording: str, time: float, pid: int) -> str:
    """Return a path for a process's records. Paths sort by the time that is given."""
    return os.path.join(folder_in(recording), f"{time:020.6f}-{pid}{_SUFFIX}")


def encode(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def read(recording: str) -> list[list[Record]]:
    """Return each process's records, starting with the process that wrote first."""
    folder = folder_in(recording)
    processes = []
    for name in sorted(os.listdir(folder)):
        if name.endswith(_SUFFIX):
            with open(os.path.join(folder, name), "rb") as file:
                # A kill can cut the last line short.
                lines = [line for line in file if line.endswith(b"\n")]
            processes.append([Record(*json.loads(line)) for line in lines])
    return processes
