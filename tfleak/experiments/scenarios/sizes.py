"""Decides how much data a family gets, and checks that this machine has room for it."""

import shutil
import tempfile
from dataclasses import dataclass

from tfleak.experiments.scenarios.catalogue import Family
from tfleak.report.words import MIB, size
from tfleak.session.errors import Misuse
from tfleak.supervisor.limits import MemoryLimit

_TENSORFLOW_BYTES = 700 * MIB
_MAX_REDUCTION = 20  # below 1/20 of the default size, some scripts have no whole batch


@dataclass(frozen=True)
class Scale:
    """The value of --size: a multiple of each family's default, or a number of bytes."""

    factor: float = 1
    bytes: int | None = None


def data_mib(family: Family, scale: Scale) -> float:
    """Return a family's data size in MiB. Raise Misuse if it is too small or would not fit."""
    default = family.default_mib
    mib = scale.bytes / MIB if scale.bytes else default * scale.factor
    if mib < default / _MAX_REDUCTION:
        raise Misuse(
            f"{family.name} needs a --size of at least {size(default * MIB / _MAX_REDUCTION)}."
        )
    free_disk = shutil.disk_usage(tempfile.gettempdir()).free
    for resource, factor, fixed, free in (
        ("memory", family.memory_factor, _TENSORFLOW_BYTES, MemoryLimit().free()),
        (f"space in {tempfile.gettempdir()}", family.disk_factor, 0, free_disk),
    ):
        needed = fixed + factor * mib * MIB
        if needed > free:
            largest = (free - fixed) / factor
            advice = (
                f" The largest --size that fits is {size(0.95 * largest)}." if largest > 0 else ""
            )
            raise Misuse(
                f"With {size(mib * MIB)} of data, {family.name} needs about {size(needed)} of"
                f" {resource}, and {size(free)} is free.{advice}"
            )
    return mib
