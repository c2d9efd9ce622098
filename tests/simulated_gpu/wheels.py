"""What the simulated GPU takes from installed wheels: headers, names of calls, and a compiler."""

import functools
import re
import subprocess
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

_FIND = """
from importlib.metadata import distribution
found = distribution("tensorflow")
print(found.version, found.locate_file("tensorflow"))
"""
_CALL = re.compile(r" T ((?:__cuda|cu[A-Z]|cu(?:da|blas|dnn|fft|solver|sparse)[A-Z]|nvml)\w*)")


@dataclass(frozen=True)
class Wheel:
    version: tuple
    folder: Path

    @property
    def include_folders(self):
        gpus = self.folder / "include/third_party/gpus"
        parts = ("cuda", "cuda/libcudacxx", "cuda/nvml", "cudnn")
        return [gpus / part / "include" for part in parts]

    @property
    def cudnn_major(self):
        facts = (self.folder / "include/third_party/gpus/cuda/cuda_config.h").read_text()
        return int(re.search(r"TF_CUDNN_VERSION\W+(\d+)", facts)[1])

    def calls(self):
        """TensorFlow has a stub for each one, which looks it up in NVIDIA's libraries."""
        library = self.folder / "libtensorflow_framework.so.2"
        listing = ["nm", "--dynamic", "--defined-only", "--no-sort", library]
        return sorted(set(_CALL.findall(subprocess.check_output(listing, text=True))))


@functools.cache
def wheel_of(python):
    found = subprocess.run([python, "-c", _FIND], capture_output=True, text=True)
    if found.returncode:
        raise LookupError(f"{python} has no `tensorflow`; `tensorflow-cpu` has no GPU code.")
    version, folder = found.stdout.strip().split(" ", 1)
    return Wheel(tuple(map(int, version.split(".")[:2])), Path(folder).resolve())


def compiler_folder():
    """XLA needs ptxas and libdevice."""
    return distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc")
