"""Runs each variant of a family in a fresh process, as `tfleak run` would any script."""

import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from tfleak.experiments.scenarios.catalogue import Family, Variant
from tfleak.experiments.scenarios.results import Result
from tfleak.session import folders, reports
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse
from tfleak.session.run import Options, record_one_of_several
from tfleak.supervisor.limits import MemoryLimit

LOG = "output.log"


def tensorflow_version(python: str) -> tuple[int, ...]:
    asked = [python, "-c", "import tensorflow; print(tensorflow.__version__)"]
    done = subprocess.run(asked, capture_output=True, text=True, errors="replace")
    found = re.search(r"^(\d+)\.(\d+)", done.stdout, re.MULTILINE)
    if done.returncode or not found:
        last = done.stderr.strip().rpartition("\n")[2]
        raise Misuse(f"{python} cannot import TensorFlow: {last}")
    return tuple(map(int, found.groups()))


def run_family(
    family: Family,
    python: str,
    mib: float,
    output: Path | None,
    starting: Callable[[Variant], None],
) -> Iterator[Result]:
    """The family's folder is the run of its first variant. The others' are inside it."""
    home = None
    for variant in family.variants:
        starting(variant)
        wanted = home / variant.name if home else output or folders.default_folder(family.name)
        result = _run(variant, python, mib, wanted)
        home = home or result.folder
        yield result


def _run(variant: Variant, python: str, mib: float, output: Path) -> Result:
    arguments = [] if mib == variant.default_mib else [f"{mib:g}"]
    command = Command([python, variant.script.name, *arguments], variant.name)
    options = Options(
        output, max_memory=MemoryLimit().free(), directory=str(variant.script.parent), log=LOG
    )
    folder = record_one_of_several(command, options)
    report, shared = reports.own_and_shareable([folder])
    reports.save(folder, shared)
    return Result(variant, folder, report, (folder / LOG).read_text(errors="replace"))
