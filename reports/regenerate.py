"""Rewrites the samples and the README's screenshot from real runs: `make reports`.

Given the names of some samples, it rewrites only those.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from screenshot import screenshot

HERE = Path(__file__).resolve().parent
FAMILIES = ("reinit", "feeding", "tensor-slices")
ON_A_GPU = "tensor-slices-simulated-gpu"
SIMULATED = (
    "The GPU in this report was simulated. TensorFlow's own GPU code placed and pooled the tensors,"
    " on a simulated CUDA driver and NVML whose kernels compute nothing. These figures have not"
    " been compared with real hardware, and the times mean nothing."
)


def read(path):
    return path.read_text(encoding="utf-8").replace(sys.executable, "python")


def run(family, scratch, *launcher):
    command = ["scenario", "run", family, "-o", scratch, "--python", sys.executable]
    subprocess.run([*launcher, sys.executable, "-m", "tfleak", *command], check=True)
    return Path(scratch, family)


def write(name, parts, html):
    (HERE / f"{name}.md").write_text("\n".join(parts), encoding="utf-8")
    (HERE / f"{name}.html").write_text(html, encoding="utf-8")


def on_the_host(family, scratch):
    home = run(family, scratch)
    parts = (
        read(home / "scenario.md"),
        "The report on the first variant:\n",
        read(home / "report.md"),
    )
    write(family, parts, read(home / "report.html"))


def on_the_simulated_gpu(scratch):
    simulator = (sys.executable, HERE.parent / "tests/simulated_gpu", "--mib", "4096")
    home = run("tensor-slices", scratch, *simulator)
    parts = (
        f"> **{SIMULATED}**\n",
        read(home / "scenario.md"),
        "The report on `delete-all`:\n",
        read(home / "delete-all/report.md"),
    )
    top, rest = read(home / "delete-all/report.html").split("<main>")
    write(ON_A_GPU, parts, f"{top}<main>\n<p><strong>{SIMULATED}</strong></p>{rest}")


for sample in sys.argv[1:] or (*FAMILIES, ON_A_GPU):
    with tempfile.TemporaryDirectory() as folder:
        if sample == ON_A_GPU:
            on_the_simulated_gpu(folder)
        else:
            on_the_host(sample, folder)
    if sample == "reinit":
        screenshot(HERE / "reinit.html", HERE / "screenshot.png", height=950)
