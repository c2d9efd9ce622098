"""The versions, build, thread counts and rank that the job ends up with."""

from __future__ import annotations

import os
import sys

from tfleak.agent import ranks
from tfleak.agent.heap.classes import module_globals
from tfleak.agent.tensorflow import installation
from tfleak.recording.events import Event, Sample, Setting, UserText

_LIBRARIES = ("keras", "tf_keras", "numpy")
_THREADS = {
    "intra-op threads": "_intra_op_parallelism_threads",
    "inter-op threads": "_inter_op_parallelism_threads",
}


class Configuration:
    def __init__(self, malloc: str) -> None:
        self._malloc = malloc
        self._written: dict[str, object] = {}
        self._knows_installation = False
        self._cluster: str | None = "not read yet"

    def events(self, _: Sample) -> list[Event]:
        values = {n: module_globals(sys.modules.get(n)).get("__version__") for n in _LIBRARIES}
        values["malloc"] = self._malloc
        context = module_globals(sys.modules.get("tensorflow.python.eager.context")).get("_context")
        values.update((name, getattr(context, field, None)) for name, field in _THREADS.items())
        if not self._knows_installation and installation.is_imported():
            self._knows_installation = True
            values.update(installation.describe())
        if os.environ.get("TF_CONFIG") != self._cluster:  # a script may set it for itself
            self._cluster = os.environ.get("TF_CONFIG")
            rank = ranks.find(os.environ)
            values["rank"] = rank and str(rank.number)
        new = {
            name: value
            for name, value in values.items()
            if value and value != self._written.get(name)
        }
        self._written.update(new)
        return [Setting(name, UserText(str(value))) for name, value in new.items()]
