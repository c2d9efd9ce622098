"""Builds native/ as one library, under the name of each of NVIDIA's."""

import fcntl
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from simulated_gpu.wheels import wheel_of

_HERE = Path(__file__).resolve().parent
_BUILDS = _HERE.parents[1] / "build" / "simulated-gpu"
_LIBRARY = "libsimulated-cuda.so"  # tfleak looks for "cuda" in the names of a job's libraries
_NAMES = (
    *("cuda.so.1", "cudart.so.12", "nvidia-ml.so.1", "cublas.so.12", "cublasLt.so.12"),
    *("cudnn.so.8", "cudnn.so.9", "cufft.so.11", "curand.so.10", "cusolver.so.11"),
    "cusparse.so.12",
)
_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"),
    "-Wl,-Bsymbolic",  # or its calls to itself would go to TensorFlow's stubs
)


@functools.cache
def built_for(wheel):
    """The folder with the libraries. It is kept until the source or a wheel changes."""
    headers = wheel_of(sys.executable)  # 2.15 ships none for NVML or cuDNN
    digest = hashlib.sha256(repr((wheel, headers)).encode())
    for path in sorted([*_HERE.glob("native/*"), *_HERE.glob("*.py")]):
        digest.update(path.read_bytes())
    folder = _BUILDS / digest.hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers may all get here at once
        if not (folder / _LIBRARY).exists():
            _build(folder, wheel, headers)
    return folder


def _build(folder, wheel, headers):
    defaults, unfinished = folder / "defaults.c", folder / "unfinished.so"
    defaults.write_text(_defaults(wheel.calls()))
    includes = [f"-isystem{include}" for include in headers.include_folders]
    sources = [*sorted(_HERE.glob("native/*.c")), defaults]
    command = ["cc", *_FLAGS, f"-DWANTED_CUDNN={wheel.cudnn_major}", *includes, *sources]
    subprocess.run([*command, "-o", unfinished], check=True)
    for link in (folder / f"lib{name}" for name in _NAMES):
        link.unlink(missing_ok=True)
        link.symlink_to(_LIBRARY)
    os.replace(unfinished, folder / _LIBRARY)


def _defaults(calls):
    """A call that native/ does not define succeeds and does nothing. NVML's is not supported."""
    lines = ["long succeed(void) { return 0; }", "long refuse(void) { return 3; }"]
    for name in calls:
        answer = "refuse" if name.startswith("nvml") else "succeed"
        lines.append(f'long {name}(void) __attribute__((weak, alias("{answer}")));')
    return "\n".join(lines) + "\n"
