"""Puts the agent's parts together, once there is something to watch."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Iterable

from tfleak.agent.census import CensusTaker
from tfleak.agent.counters import Counters
from tfleak.agent.holdings import Holdings
from tfleak.agent.instrument import Instruments
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import Ledger, LedgerUnavailable
from tfleak.agent.pipelines import Pipelines
from tfleak.agent.sampler import Sampler
from tfleak.agent.settings import Settings
from tfleak.recording.events import TensorFlow, UserText

# Those that change how memory is allocated or where it goes.
_VARIABLES = (
    "LD_PRELOAD", "MALLOC_ARENA_MAX", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_",
    "TF_ENABLE_ONEDNN_OPTS", "TF_CPU_ALLOCATOR_USE_BFC", "TF_GPU_ALLOCATOR",
    "TF_FORCE_GPU_ALLOW_GROWTH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER",
)  # fmt: skip


class Watch:
    def __init__(self, journal: Journal, settings: Settings) -> None:
        self._journal = journal
        self._settings = settings
        self._counters = Counters()
        self._census = CensusTaker()
        self._holdings = Holdings(journal)
        self._pipelines = Pipelines(journal, self._census, self._holdings)
        self.sampler = Sampler(
            journal, self._counters, self._holdings, self._census, settings.max_steps
        )
        self._instruments: Instruments | None = None

    def attach_to_tensorflow(self) -> None:
        if self._instruments is not None:
            return
        version = str(getattr(sys.modules["tensorflow"], "__version__", "unknown"))
        ledger = self._holdings.ledger = self._journal.guard(self._load_ledger)(version)
        environment = {
            name: UserText(os.environ[name]) for name in _VARIABLES if name in os.environ
        }
        malloc = UserText(self._counters.malloc)
        self._journal.define(TensorFlow(version, ledger is not None, malloc, environment))
        self._instruments = Instruments(self._journal, self._pipelines, self.sampler)
        self._instruments.attach(name_datasets=ledger is not None)
        self.sampler.start()

    def attach_to_keras(self, modules: Iterable[ModuleType | None]) -> None:
        if self._instruments is not None:
            for module in filter(None, modules):
                self._instruments.watch_keras(module)

    def forget_parent(self) -> None:
        self._pipelines.forget_parent()
        self._census.report_all_again()
        self.sampler.forget_parent()

    def _load_ledger(self, version: str) -> Ledger | None:
        try:
            if not self._settings.ledger:
                raise LedgerUnavailable("--no-ledger was given")
            return Ledger(version)
        except LedgerUnavailable as reason:
            self._journal.note(f"Stage sizes are estimated, not measured: {reason}.")
            return None
