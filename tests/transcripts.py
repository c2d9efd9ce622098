"""Runs the commands in the manual's `console` blocks, in a copy of docs/examples/.

As a script (`make manual`), it rewrites the output that the pages quote. It takes pages to rewrite.

To quote only the start of an output, end it with a line `[...]`. The output is then cut after as
many paragraphs as the page shows.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import simulated_gpu
from support import ENVIRONMENT, ROOT

from tfleak.cli.messages import wrap_line

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HEADLINE = re.compile(r"^(LEAK|RETAINED|ALLOCATOR|HEALTHY|INCONCLUSIVE)  ", re.MULTILINE)
_DIFF = re.compile(r"^--- a/", re.MULTILINE)
_OMITTED = "[...]\n"
_BLOCK = re.compile(r"^```console\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ (.*)\n", re.MULTILINE)
_ON_A_GPU = "<!-- These commands run on the simulated GPU. -->"
_AS_A_READER = "unset CI BUILD_NUMBER PYTEST_ADDOPTS\n"  # these change what pytest prints
# Marks the end of a command's output, and leaves `$?` as it was.
_AFTER_EACH = '_code=$?; printf "\\0%d\\0" $_code; (exit $_code)'


@dataclass
class Step:
    command: str
    output: str
    exit_code: int | None = None  # a page does not say


def quoted(page):
    pieces = (_COMMAND.split(block)[1:] for block in _BLOCK.findall(page.read_text()))
    return [Step(*pair) for piece in pieces for pair in zip(piece[::2], piece[1::2], strict=True)]


def replayed(page, folder):
    """One shell runs them all, so that `$?` and `$!` work as they do for a reader."""
    shutil.copytree(ROOT / "docs/examples", folder)
    steps = quoted(page)
    gpu = {}
    if _ON_A_GPU in page.read_text():  # its examples fill a small card, outside a container
        gpu = {**simulated_gpu.environment(mib=4096), "SIMULATED_GPU_CONTAINER": "0"}
    script = _AS_A_READER + "".join(f"{step.command}\n{_AFTER_EACH}\n" for step in steps)
    pieces = _shell(script, folder, {**ENVIRONMENT, **gpu, "COLUMNS": "80"}).split("\0")
    return [
        Step(step.command, _cut_like(step, _as_quoted(step.command, output, folder)), int(code))
        for step, output, code in zip(steps, pieces[:-1:2], pieces[1::2], strict=True)
    ]


def _cut_like(step, output):
    """Return as many paragraphs of an output as the page quotes."""
    if not step.output.endswith(_OMITTED):
        return output
    shown = step.output.count("\n\n") + 1
    return "\n\n".join(output.split("\n\n")[:shown]).rstrip("\n") + "\n" + _OMITTED


def _shell(script, folder, environment):
    with tempfile.TemporaryFile("a+") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            shell.wait(timeout=900)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # what a page left in the background
        output.seek(0)
        return output.read()


def _as_quoted(command, output, folder):
    """Without this machine's paths, and with `[...]` for what comes before tfleak's answer."""
    answer = HEADLINE.search(output) or _DIFF.search(output)
    if answer and output[: answer.start()].strip():
        output = _OMITTED + output[answer.start() :]
    output = re.sub(rf"{re.escape(os.path.dirname(sys.executable))}/python[\d.]*", "python", output)
    output = output.replace(str(folder), "~/examples").replace(f"{ROOT}/", "")
    lines = output.expandtabs().strip("\n").splitlines()
    if command.startswith("tfleak"):  # as on a terminal
        lines = [wrap_line(line, 80) for line in lines]
    return "".join(f"{line.rstrip()}\n" for line in lines)


def rewrite(page):
    with tempfile.TemporaryDirectory() as scratch:
        steps = iter(replayed(page, Path(scratch).resolve() / "examples"))

    def block(match):
        own = (next(steps) for _ in _COMMAND.finditer(match[1]))
        return "```console\n" + "".join(f"$ {s.command}\n{s.output}" for s in own) + "```"

    page.write_text(_BLOCK.sub(block, page.read_text()))


if __name__ == "__main__":
    for page in [*map(Path, sys.argv[1:])] or filter(quoted, PAGES):
        print(page.name, flush=True)
        rewrite(page)
