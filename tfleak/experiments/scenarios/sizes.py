"""How much data a family gets, and whether this machine has room for that."""

import shutil
import tempfile
from dataclasses import dataclass

from tfleak.experiments.scenarios.catalogue import Family
from tfleak.report.words import MIB, size
from tfleak.session.errors import Misuse
from tfleak.supervisor.limits import MemoryLimit

_TENSORFLOW = 700 * MIB
_SMALLEST_SHARE = 20  # of the default. With less, some scripts have no whole batch


@dataclass(frozen=True)
class Scale:
    """A multiple of each family's default, or else an amount."""

    factor: float = 1
    bytes: int | None = None


def data_mib(family: Family, scale: Scale) -> float:
    """Refuses a size that is too small to run, or would not fit."""
    default = family.default_mib
    mib = scale.bytes / MIB if scale.bytes else default * scale.factor
    if mib < default / _SMALLEST_SHARE:
        raise Misuse(
            f"{family.name} needs a --size of at least {size(default * MIB / _SMALLEST_SHARE)}."
        )
    free_disk = shutil.disk_usage(tempfile.gettempdir()).free
    for what, factor, fixed, free in (
        ("memory", family.memory_factor, _TENSORFLOW, MemoryLimit().free()),
        (f"space in {tempfile.gettempdir()}", family.disk_factor, 0, free_disk),
    ):
        needed = fixed + factor * mib * MIB
        if needed > free:
            most = (free - fixed) / factor
            advice = f" The largest --size that fits is {size(0.95 * most)}." if most > 0 else ""
            raise Misuse(
                f"With {size(mib * MIB)} of data, {family.name} needs about {size(needed)} of"
                f" {what}, and {size(free)} is free.{advice}"
            )
    return mib
