"""Records runs for the corpus: `PYTHONPATH=tests python tests/corpus/record.py NAME...`.

A run with `extras=True` needs a virtual environment of your own in `.envs/extras`, with TensorFlow,
jax, torch, optuna, keras-tuner and tensorboard. The tests do not need it.
"""

import contextlib
import json
import platform
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import archives
import simulated_gpu
from runs import RUNS
from support import ENVIRONMENT, ROOT, tfleak

from tfleak.bundle import packing
from tfleak.bundle.redaction import Redactor
from tfleak.session import folders, reports

_NEUTRAL = {str(ROOT): "/project", sys.base_prefix: "/python", platform.platform(): "Linux"}


class WithOwnCode(Redactor):
    """The jobs are this project's, and their goldens show what a terminal would."""

    def source(self, text, _):
        return text

    file = directory = command = expression = environment = source


def shareable_streams(folder):
    recording = reports.read(folder)
    recording = WithOwnCode({None: recording.launch}).recording(recording)
    streams = {}
    for stream in packing.encode_streams("", recording, ()):
        text = (stream.lines + stream.snapshot).decode()
        for own, neutral in _NEUTRAL.items():
            text = text.replace(own, neutral)
        streams[Path(stream.name).name] = text.encode()
    return streams


def watch(run, out, env=None):
    python = ROOT / f".envs/tf-{run.tensorflow}/bin/python" if run.tensorflow else sys.executable
    if run.extras:
        python = ROOT / ".envs/extras/bin/python"
    other = ["--python", python] if run.tensorflow or run.extras else []
    gpu = {} if run.gpu is None else simulated_gpu.environment(python, **run.gpu)
    env = {**gpu, **run.environment, **(env or {})}
    tfleak("run", "-o", out, *other, *run.words.split(), cwd=ROOT, env=env)


def watch_ranks(run, out):
    """Run one tfleak for each rank at once, as the workers of a cluster on the loopback address."""
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(run.ranks)
        ]
        workers = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]

    def watch_rank(rank):
        config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}}
        watch(run, out, {"TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"})

    with ThreadPoolExecutor(run.ranks) as threads:
        list(threads.map(watch_rank, range(run.ranks)))


def attach(run, out):
    with subprocess.Popen([sys.executable, *run.words.split()], cwd=ROOT) as job:
        tfleak("attach", job.pid, "-o", out, "--max-seconds", "12", cwd=ROOT)


def inject(run, out):
    """Inject into a job that prints a line when it is under way, and ends when its input closes."""
    command = [sys.executable, *run.words.split()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, **pipes) as job:
        job.stdout.readline()
        tfleak("attach", "--inject", job.pid, "-o", out, "--max-seconds", "12", cwd=ROOT)
        job.communicate()


def verify(run, out):
    changes = [f"--try={change}" for change in run.verify.split()]
    tfleak("verify", "--yes", *changes, out, cwd=ROOT, env=run.environment, check=True)


def record(name):
    run = RUNS[name]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        if run.ranks:
            watch_ranks(run, out)
            for rank, folder in folders.ranks_in(out).items():
                archives.store(f"{name}{archives.RANK}{rank}", shareable_streams(folder))
            return
        if run.inject:
            inject(run, out)
        elif run.attach:
            attach(run, out)
        else:
            watch(run, out)
        if run.verify:
            verify(run, out)
        archives.store(name, shareable_streams(out))


if __name__ == "__main__":
    for run_name in sys.argv[1:]:
        record(run_name)
