"""Runs each variant of a family in a fresh process, as `tfleak run` would any script."""

import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from tfleak.experiments.rerun import rerun
from tfleak.experiments.scenarios.catalogue import Family, Variant
from tfleak.experiments.scenarios.results import Result
from tfleak.session import folders
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse
from tfleak.session.run import Options
from tfleak.supervisor.limits import MemoryLimit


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
    mib: float,
    output: Path | None,
    on_start: Callable[[Variant], None],
) -> Iterator[Result]:
    """Run each variant with `mib` MiB of data, and yield its result.

    The first variant's folder is the family's folder, and the others' folders are inside it.
    """
    family_folder: Path | None = None
    for variant in family.variants:
        on_start(variant)
        if family_folder is None:
            result = _run_variant(
                variant, python, mib, output or folders.default_folder(family.name)
            )
            family_folder = result.folder
        else:
            result = _run_variant(variant, python, mib, family_folder / variant.name)
        yield result


def _run_variant(variant: Variant, python: str, mib: float, output: Path) -> Result:
    arguments = [] if mib == variant.default_mib else [f"{mib:g}"]
    command = Command([python, variant.script.name, *arguments], variant.name)
    options = Options(output, max_memory=MemoryLimit().free(), directory=str(variant.script.parent))
    run = rerun(command, options)
    return Result(variant, run.folder, run.report, run.read_output())
