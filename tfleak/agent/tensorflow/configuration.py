"""Records the job's library versions, thread counts and rank, and how TensorFlow was built.

These are what TensorFlow's bug form asks for. Nothing is imported or run to find them.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any

from tfleak.agent import ranks
from tfleak.agent.heap.classes import module_globals
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Event, Sample, Setting, UserText

_LIBRARIES = ("keras", "tf_keras", "numpy")
# Each setting, and the attribute of the eager context that has it.
_THREAD_COUNTS = {
    "intra-op threads": "_intra_op_parallelism_threads",
    "inter-op threads": "_inter_op_parallelism_threads",
}
_DISTRIBUTION = re.compile(
    r"(?:tensorflow|tf_nightly|intel_tensorflow)(?:_(?:cpu|gpu|rocm|aws|aarch64|macos|intel))*"
    r"-[^-]+\.dist-info"
)


class Configuration:
    """Gives a Setting event for each setting when it is first known, and whenever it changes."""

    def __init__(self, malloc: str) -> None:
        self._malloc = malloc
        self._written: dict[str, object] = {}
        self._knows_installation = False
        self._tf_config: str | None = "not read yet"

    def events(self, _: Sample) -> list[Event]:
        events: list[Event] = []
        for name, value in self._read_settings().items():
            if value and value != self._written.get(name):
                self._written[name] = value
                events.append(Setting(name, UserText(str(value))))
        return events

    def _read_settings(self) -> dict[str, object]:
        """Return the settings by name. Those that are costly to read are given only when new."""
        settings: dict[str, object] = {}
        for library in _LIBRARIES:
            settings[library] = module_globals(sys.modules.get(library)).get("__version__")
        settings["keras backend"] = other_keras_backend()
        settings["malloc"] = self._malloc
        context = hooks.eager_context()
        for name, attribute in _THREAD_COUNTS.items():
            settings[name] = getattr(context, attribute, None)
        if not self._knows_installation and can_describe_installation():
            self._knows_installation = True
            settings.update(describe_installation())
        if os.environ.get("TF_CONFIG") != self._tf_config:  # a script may set it for itself
            self._tf_config = os.environ.get("TF_CONFIG")
            rank = ranks.find(os.environ)
            if rank:
                settings["rank"] = str(rank.number)
        return settings


def other_keras_backend() -> str | None:
    """Return the name of Keras 3's backend, such as "jax", unless that is TensorFlow."""
    # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/config.py
    backend = module_globals(sys.modules.get("keras.src.backend.config")).get("_BACKEND")
    return backend if type(backend) is str and backend != "tensorflow" else None


def can_describe_installation() -> bool:
    """Return whether enough of TensorFlow has been imported for `describe_installation`."""
    return "__compiler_version__" in _versions() and "is_cuda_build" in _build_info()


@functools.lru_cache(maxsize=None)  # so that forked workers read no files
def describe_installation() -> dict[str, str | None]:
    """Return the settings that describe the machine and TensorFlow's build."""
    versions, build = _versions(), _build_info()
    driver = _search_file(r"^NVRM version:.*? (\d+\.[\d.]+)", "/proc/driver/nvidia/version")
    return {
        "OS": _search_file(r'^PRETTY_NAME="?([^"\n]+)', "/etc/os-release"),
        "GPU driver": driver,
        "tensorflow commit": versions.get("__git_version__"),
        "tensorflow installed from": installed_from(versions.get("__file__") or ""),
        "tensorflow compiler": versions.get("__compiler_version__"),
        "CUDA build": build.get("cuda_version") or build.get("cuda_version_number"),
        "cuDNN build": build.get("cudnn_version") or build.get("cudnn_version_number"),
    }


def installed_from(versions_file: str) -> str | None:
    """Return "binary" or "source" for the TensorFlow that has this `framework/versions.py`.

    Published wheels are tagged manylinux, and one that was built locally is tagged linux.
    """
    site_packages = os.path.normpath(os.path.join(versions_file, *[os.pardir] * 4))
    try:
        names = [name for name in os.listdir(site_packages) if _DISTRIBUTION.fullmatch(name)]
    except OSError:
        return None
    for name in sorted(names):
        folder = os.path.join(site_packages, name)
        if _search_file("^(conda)", os.path.join(folder, "INSTALLER")):
            return "binary"
        tag = _search_file(r"^Tag: .*-(manylinux|linux)", os.path.join(folder, "WHEEL"))
        if tag:
            return "binary" if tag == "manylinux" else "source"
    return None


def _versions() -> dict[str, Any]:
    # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/framework/versions.py
    return module_globals(sys.modules.get("tensorflow.python.framework.versions"))


def _build_info() -> dict[str, Any]:
    module = module_globals(sys.modules.get("tensorflow.python.platform.build_info"))
    # Before TensorFlow 2.3, the items were the module's own variables.
    return module.get("build_info") or module


def _search_file(pattern: str, path: str) -> str | None:
    """Return the first group of a pattern's first match in a file's first 4 KiB."""
    try:
        with open(path, "rb") as file:
            text = file.read(4096).decode("utf-8", "replace")
    except OSError:
        return None
    match = re.search(pattern, text, re.MULTILINE)
    return match[1] if match else None
