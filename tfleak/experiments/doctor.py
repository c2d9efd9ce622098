"""What this machine and interpreter allow, found out by watching a tiny job."""

import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfleak import __version__
from tfleak.agent import ranks
from tfleak.agent.trials.changes import ALLOCATORS
from tfleak.analysis.diagnose import diagnose
from tfleak.recording.events import CgroupSample, Interpreter, NoGpu, Note, TensorFlow
from tfleak.recording.streams import Recording
from tfleak.report import Report
from tfleak.report.words import size
from tfleak.session import changes, reports
from tfleak.session.commands import Command
from tfleak.session.run import Options, record
from tfleak.supervisor.gpus import wait_for_nvml

# It makes no op, so it takes no memory on a GPU that others may be using.
_PROBE = (
    "import tensorflow as tf; print('GPUs:',"
    " len(tf.config.experimental.list_physical_devices('GPU')))"
)
_LOG = "output.log"


def examine(python: str) -> Iterator[tuple[str, str]]:
    wait_for_nvml()  # or the probe might end before it has started
    with tempfile.TemporaryDirectory(prefix="tfleak-") as scratch:
        options = Options(Path(scratch, "probe"), max_seconds=300, log=_LOG, directory=scratch)
        folder, _ = record(Command([python, "-c", _PROBE], "probe"), options)
        recording = reports.read(folder)
        output = (folder / _LOG).read_text(errors="replace").splitlines()
    report = diagnose(recording)
    interpreter = recording.last(Interpreter)
    yield "tfleak", f"{__version__} on {platform.platform()}"
    yield (
        "Python",
        (
            f"{interpreter.version}, {python}"
            if interpreter
            else f"{python} cannot be watched: it must be Python 3.7 or later"
        ),
    )
    yield from _tensorflow(recording, report, output)
    yield from _gpus(recording, report)
    installed = [name for name in ALLOCATORS if changes.find_allocator(name)]
    yield "other allocators", ", ".join(installed) or "neither tcmalloc nor jemalloc is installed"
    run = report.run
    yield "memory limit", f"{size(run.limit_bytes or 0)} ({run.limit_source})"
    yield (
        "cgroup",
        "its use can be read" if recording.last(CgroupSample) else "its use cannot be read",
    )
    yield "CPUs", report.environment.get("cpus", "unknown")
    rank = ranks.find(os.environ)
    yield (
        "rank",
        f"{rank.number} of {rank.size}" if rank else "none: no launcher's variables are set",
    )


def _tensorflow(
    recording: Recording, report: Report, output: list[str]
) -> Iterator[tuple[str, str]]:
    found = recording.last(TensorFlow)
    reasons = " ".join(note.text for note in recording.all(Note))
    if found is None:
        yield (
            "TensorFlow",
            f"does not import: {output[-1] if output else 'the job printed nothing'}",
        )
        if reasons:
            yield "note", reasons
        return
    seen = next(
        (line.split()[-1] for line in output if line.startswith("GPUs: ")), "an unknown number of"
    )
    keras = f", Keras {report.environment['keras']}" if "keras" in report.environment else ""
    yield "TensorFlow", f"{found.version}{keras}; it sees {seen} GPUs"
    yield "stages", "measured by the ledger" if found.ledger else f"estimated. {reasons}"
    yield (
        "lines",
        (
            "measured by the ledger"
            if found.lines
            else "not measured" + ("" if not found.ledger else f". {reasons}")
        ),
    )
    yield "malloc", found.malloc


def _gpus(recording: Recording, report: Report) -> Iterator[tuple[str, str]]:
    absent = recording.last(NoGpu)
    yield "NVML", absent.reason if absent else "works"
    for gpu in report.gpus:
        sizes = (
            size(each) if each is not None else "unknown"
            for each in (gpu.peak_device_bytes, gpu.total_bytes)
        )
        hidden = "; hidden by CUDA_VISIBLE_DEVICES" if gpu.visible is False else ""
        yield (
            f"GPU {gpu.index}",
            f"{gpu.name or 'unknown model'}, {' of '.join(sizes)} in use{hidden}",
        )
