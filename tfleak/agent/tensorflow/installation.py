"""What TensorFlow's bug form asks about the machine and the build. Nothing is imported or run."""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any

from tfleak.agent.heap.classes import module_globals

_DISTRIBUTION = re.compile(
    r"(?:tensorflow|tf_nightly|intel_tensorflow)(?:_(?:cpu|gpu|rocm|aws|aarch64|macos|intel))*"
    r"-[^-]+\.dist-info"
)


def is_imported() -> bool:
    """Far enough for `describe`."""
    return "__compiler_version__" in _module("framework.versions") and "is_cuda_build" in _build()


@functools.lru_cache(maxsize=None)  # so that forked workers read no files
def describe() -> dict[str, str | None]:
    versions, build = _module("framework.versions"), _build()
    return {
        "OS": _find(r'^PRETTY_NAME="?([^"\n]+)', "/etc/os-release"),
        "GPU driver": _find(r"^NVRM version:.*? (\d+\.[\d.]+)", "/proc/driver/nvidia/version"),
        "tensorflow commit": versions.get("__git_version__"),
        "tensorflow installed from": installed_from(versions.get("__file__") or ""),
        "tensorflow compiler": versions.get("__compiler_version__"),
        "CUDA build": build.get("cuda_version") or build.get("cuda_version_number"),
        "cuDNN build": build.get("cudnn_version") or build.get("cudnn_version_number"),
    }


def installed_from(versions_file: str) -> str | None:
    """Published wheels are tagged manylinux; one that was built on the spot is plain linux."""
    packages = os.path.normpath(os.path.join(versions_file, *[os.pardir] * 4))
    try:
        names = [name for name in os.listdir(packages) if _DISTRIBUTION.fullmatch(name)]
    except OSError:
        return None
    for folder in (os.path.join(packages, name) for name in sorted(names)):
        if _find("^(conda)", os.path.join(folder, "INSTALLER")):
            return "binary"
        kind = _find(r"^Tag: .*-(manylinux|linux)", os.path.join(folder, "WHEEL"))
        if kind:
            return "binary" if kind == "manylinux" else "source"
    return None


def _module(name: str) -> dict[str, Any]:
    return module_globals(sys.modules.get(f"tensorflow.python.{name}"))


def _build() -> dict[str, Any]:
    """Before TensorFlow 2.3, its items were the module's own variables."""
    module = _module("platform.build_info")
    return module.get("build_info") or module


def _find(pattern: str, path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            found = re.search(pattern, file.read(4096).decode("utf-8", "replace"), re.MULTILINE)
    except OSError:
        return None
    return found.group(1) if found else None
