"""Runs the real command, in real subprocesses."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

MIB = 1 << 20
ROOT = Path(__file__).resolve().parent.parent
JOBS = ROOT / "tests" / "jobs"
TFLEAK = [sys.executable, "-m", "tfleak"]
# So that `python` means the interpreter that runs the tests, activated or not.
ENVIRONMENT = {
    **os.environ,
    "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "COLUMNS": "200",
}


def slow(*values):
    """Mark one variant of a parametrized test, so that only `make test-all` runs it."""
    return pytest.param(*values, marks=pytest.mark.slow)


def on_path(program):
    """Return a program's path. Without it, the test is skipped, or fails in CI."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {program} on PATH")
    return shutil.which(program)


def run(command, *, env=None, **options):
    return subprocess.run(
        [str(word) for word in command],
        env={**ENVIRONMENT, **(env or {})},
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )


def wait_until(condition):
    """Poll until `condition()` is true. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.01)


def tfleak(*arguments, **options):
    return run([*TFLEAK, *arguments], **options)


@dataclass
class Watched:
    done: subprocess.CompletedProcess
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def first(self):
        return self.report["findings"][0]

    def stages(self, file, line):
        return [s for s in self.report["stages"] if (s["file"], s["line"]) == (file, line)]


def watch(folder, *arguments, **options):
    out = Path(folder) / "out"
    return Watched(tfleak("run", "-o", out, *arguments, **options), out)


def watch_job(folder, name, *options, python=None, env=None, arguments=()):
    """Run one of tests/jobs, which must succeed with no error in the agent."""
    chosen = ["--python", python] if python else []
    watched = watch(folder, *chosen, *options, name, *arguments, cwd=JOBS, env=env)
    assert watched.done.returncode == 0, watched.done.stderr
    assert not [note for note in watched.report["notes"] if "tfleak failed" in note]
    return watched


def line_of(name, marker):
    """The line of a job that ends with this comment."""
    lines = (JOBS / name).read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return number


def script(folder, text, name="job.py"):
    path = Path(folder) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
