"""Reads the ledger's samples of the libraries' lines under which blocks were allocated."""

from __future__ import annotations

import ctypes
import os
from typing import NamedTuple

from tfleak.agent.ledger.layouts import int64_fields

# These mirror library_samples.h.
_LIBRARY_DEPTH = 10
_SLOTS = 2048


class Sample(ctypes.Structure):
    """Mirrors `struct library_sample`. Its path has a file's number and a line for each frame."""

    _fields_ = (
        *int64_fields("holder generation bytes weight"),
        ("path", ctypes.c_int32 * (2 * _LIBRARY_DEPTH)),
    )


_SampleArray = Sample * _SLOTS


class SampledBlock(NamedTuple):
    """A live block that stands for `weight` bytes."""

    generation: int  # how many readings came before it
    weight: int
    path: tuple[int, ...]  # give it to `LibrarySamples.places`


class LibrarySamples:
    def __init__(self, native: ctypes.PyDLL) -> None:
        self._native = native
        native.tfleak_library_file_name.restype = ctypes.c_char_p

    def read(self, account_id: int) -> list[SampledBlock]:
        """Return the samples of a line's live blocks."""
        samples = _SampleArray()
        count = self._native.tfleak_read_library_samples(account_id, samples)
        return [
            SampledBlock(sample.generation, sample.weight, tuple(sample.path[:]))
            for sample in samples[:count]
        ]

    def places(self, path: tuple[int, ...]) -> list[tuple[str, int]]:
        """Return the file and line of each frame of a sample's path, outermost first."""
        places = []
        for file, line in zip(path[::2], path[1::2]):
            if not file:
                break
            places.append((os.fsdecode(self._native.tfleak_library_file_name(file)), line))
        return places
