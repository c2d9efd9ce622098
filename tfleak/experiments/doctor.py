"""Finds out what tfleak can measure with this machine and interpreter, by watching a tiny job."""

import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfleak import __version__
from tfleak.agent import ranks
from tfleak.agent.trials.changes import ALLOCATORS
from tfleak.experiments.rerun import rerun
from tfleak.recording.events import CgroupSample, Interpreter, NoGpu, Note, TensorFlow
from tfleak.recording.streams import Recording
from tfleak.report import Report
from tfleak.report.words import size
from tfleak.session import changes
from tfleak.session.commands import Command
from tfleak.session.run import Options
from tfleak.supervisor.gpus import wait_for_nvml

# The probe runs no op, so it takes no memory on a GPU that others may be using.
_PROBE = (
    "import tensorflow as tf; print('GPUs:',"
    " len(tf.config.experimental.list_physical_devices('GPU')))"
)


def examine(python: str) -> Iterator[tuple[str, str]]:
    """Run the probe with the interpreter `python`, and yield (topic, answer) rows."""
    wait_for_nvml()  # otherwise the probe might end before NVML has started
    with tempfile.TemporaryDirectory(prefix="tfleak-") as scratch:
        options = Options(Path(scratch, "probe"), max_seconds=300, directory=scratch)
        probe = rerun(Command([python, "-c", _PROBE], "probe"), options, save_report=False)
        output = probe.read_output().splitlines()
    recording, report = probe.recording, probe.report
    interpreter = recording.last(Interpreter)
    yield "tfleak", f"{__version__} on {platform.platform()}"
    if interpreter:
        yield "Python", f"{interpreter.version}, {python}"
    else:
        yield "Python", f"{python} cannot be watched: it must be Python 3.7 or later"
    yield from _tensorflow_rows(recording, report, output)
    yield from _gpu_rows(recording, report)
    installed = [name for name in ALLOCATORS if changes.find_allocator(name)]
    yield "other allocators", ", ".join(installed) or "neither tcmalloc nor jemalloc is installed"
    run = report.run
    yield "memory limit", f"{size(run.limit_bytes or 0)} ({run.limit_source})"
    if recording.last(CgroupSample):
        yield "cgroup", "its use can be read"
    else:
        yield "cgroup", "its use cannot be read"
    yield "CPUs", report.environment.get("cpus", "unknown")
    rank = ranks.find(os.environ)
    if rank:
        yield "rank", f"{rank.number} of {rank.size}"
    else:
        yield "rank", "none: no launcher's variables are set"


def _tensorflow_rows(
    recording: Recording, report: Report, output: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield the rows on TensorFlow's version, and on what the ledger can measure in it."""
    tensorflow = recording.last(TensorFlow)
    notes = " ".join(note.text for note in recording.all(Note))
    if tensorflow is None:
        last_line = output[-1] if output else "the job printed nothing"
        yield "TensorFlow", f"does not import: {last_line}"
        if notes:
            yield "note", notes
        return

    versions: str = tensorflow.version
    if "keras" in report.environment:
        versions += f", Keras {report.environment['keras']}"
    yield "TensorFlow", f"{versions}; it sees {_gpu_count(output)} GPUs"
    yield "stages", "measured by the ledger" if tensorflow.ledger else f"estimated. {notes}"
    if tensorflow.lines:
        yield "lines", "measured by the ledger"
    elif tensorflow.ledger:
        yield "lines", f"not measured. {notes}"
    else:
        yield "lines", "not measured"  # the row for stages has already given the notes
    yield "malloc", tensorflow.malloc


def _gpu_count(output: list[str]) -> str:
    """Return the number of GPUs that the probe printed, as words for a sentence."""
    for line in output:
        if line.startswith("GPUs: "):
            return line.split()[-1]
    return "an unknown number of"


def _gpu_rows(recording: Recording, report: Report) -> Iterator[tuple[str, str]]:
    no_gpu = recording.last(NoGpu)
    yield "NVML", no_gpu.reason if no_gpu else "works"
    for gpu in report.gpus:
        used = "unknown" if gpu.peak_device_bytes is None else size(gpu.peak_device_bytes)
        total = "unknown" if gpu.total_bytes is None else size(gpu.total_bytes)
        answer = f"{gpu.name or 'unknown model'}, {used} of {total} in use"
        if gpu.visible is False:
            answer += "; hidden by CUDA_VISIBLE_DEVICES"
        yield f"GPU {gpu.index}", answer
