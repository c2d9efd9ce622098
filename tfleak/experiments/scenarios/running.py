"""Chooses how much data a family gets, and runs each of its variants in a fresh process."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tfleak.experiments.rerun import rerun
from tfleak.experiments.scenarios.catalogue import Family, Variant
from tfleak.experiments.scenarios.results import Result
from tfleak.report.words import MIB, size
from tfleak.session import folders
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse
from tfleak.session.run import Options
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
    size_mib = scale.bytes / MIB if scale.bytes else default * scale.factor
    if size_mib < default / _MAX_REDUCTION:
        raise Misuse(
            f"{family.name} needs a --size of at least {size(default * MIB / _MAX_REDUCTION)}."
        )
    free_disk = shutil.disk_usage(tempfile.gettempdir()).free
    free_memory = MemoryLimit().free()
    _check_room(family, size_mib, "memory", family.memory_factor, _TENSORFLOW_BYTES, free_memory)
    _check_room(
        family, size_mib, f"space in {tempfile.gettempdir()}", family.disk_factor, 0, free_disk
    )
    return size_mib


def _check_room(
    family: Family, size_mib: float, resource: str, factor: int, fixed_bytes: int, free_bytes: int
) -> None:
    """Raise Misuse unless `fixed_bytes` and `factor` times the data fit in `free_bytes`."""
    needed = fixed_bytes + factor * size_mib * MIB
    if needed <= free_bytes:
        return
    message = (
        f"With {size(size_mib * MIB)} of data, {family.name} needs about {size(needed)} of"
        f" {resource}, and {size(free_bytes)} is free."
    )
    largest = (free_bytes - fixed_bytes) / factor
    if largest > 0:
        message += f" The largest --size that fits is {size(0.95 * largest)}."
    raise Misuse(message)


def tensorflow_version(python: str) -> tuple[int, ...]:
    """Return the major and minor version of the TensorFlow that `python` imports."""
    command = [python, "-c", "import tensorflow; print(tensorflow.__version__)"]
    completed = subprocess.run(command, capture_output=True, text=True, errors="replace")
    match = re.search(r"^(\d+)\.(\d+)", completed.stdout, re.MULTILINE)
    if completed.returncode or not match:
        last_line = completed.stderr.strip().rpartition("\n")[2]
        raise Misuse(f"{python} cannot import TensorFlow: {last_line}")
    return tuple(map(int, match.groups()))


def run_family(
    family: Family,
    python: str,
    size_mib: float,
    output: Path | None,
    on_start: Callable[[Variant], None],
) -> Iterator[Result]:
    """Run each variant with `size_mib` MiB of data, and yield its result.

    The first variant's folder is the family's folder, and the others' folders are inside it.
    """
    family_folder: Path | None = None
    for variant in family.variants:
        on_start(variant)
        if family_folder is None:
            result = _run_variant(
                variant, python, size_mib, output or folders.default_folder(family.name)
            )
            family_folder = result.folder
        else:
            result = _run_variant(variant, python, size_mib, family_folder / variant.name)
        yield result


def _run_variant(variant: Variant, python: str, size_mib: float, output: Path) -> Result:
    arguments = [] if size_mib == variant.default_mib else [f"{size_mib:g}"]
    command = Command([python, variant.script.name, *arguments], variant.name)
    options = Options(output, max_memory=MemoryLimit().free(), directory=str(variant.script.parent))
    run = rerun(command, options)
    return Result(variant, run.folder, run.report, run.read_output())
