"""Puts the agent's parts together, once there is something to watch."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Iterable

from tfleak.agent import frames
from tfleak.agent.census import CensusTaker
from tfleak.agent.counters import Counters
from tfleak.agent.holdings import Holdings
from tfleak.agent.instrument import Instruments
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import LIBRARY, Ledger, LedgerUnavailable
from tfleak.agent.pipelines import Pipelines
from tfleak.agent.sampler import Sampler
from tfleak.recording.events import TensorFlow, UserText

# Those that change how memory is allocated or where it goes.
_VARIABLES = (
    "LD_PRELOAD", "MALLOC_ARENA_MAX", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_",
    "TF_ENABLE_ONEDNN_OPTS", "TF_CPU_ALLOCATOR_USE_BFC", "TF_GPU_ALLOCATOR",
    "TF_FORCE_GPU_ALLOW_GROWTH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER",
)  # fmt: skip


class Watch:
    def __init__(
        self, journal: Journal, ledger: Ledger | LedgerUnavailable | None, max_steps: int | None
    ) -> None:
        self._journal = journal
        self._ledger = ledger if isinstance(ledger, Ledger) else None
        self._why_no_ledger = ledger or "the ledger failed to load"
        self._counters = Counters(self._ledger.real_allocator() if self._ledger else None)
        self._census = CensusTaker()
        self._holdings = Holdings(journal, self._ledger)
        self._pipelines = Pipelines(journal, self._census, self._holdings)
        self.sampler = Sampler(journal, self._counters, self._holdings, self._census, max_steps)
        self._instruments: Instruments | None = None

    def attach_to_tensorflow(self) -> None:
        if self._instruments is not None:
            return
        version = str(getattr(sys.modules["tensorflow"], "__version__", "unknown"))
        stages = bool(self._journal.guard(self._hook)(version))
        self._instruments = Instruments(self._journal, self._pipelines, self.sampler)
        named = self._instruments.attach(name_datasets=stages)
        lines = bool(self._ledger and self._ledger.sees_lines)
        malloc = UserText(self._counters.malloc)
        self._journal.define(TensorFlow(version, stages, malloc, _environment(), lines, named))
        self.sampler.start()

    def attach_to_keras(self, modules: Iterable[ModuleType | None]) -> None:
        if self._instruments is not None:
            for module in filter(None, modules):
                self._instruments.watch_keras(module)

    def forget_parent(self) -> None:
        self._pipelines.forget_parent()
        self._census.report_all_again()
        self.sampler.forget_parent()

    def _hook(self, version: str) -> bool:
        """Returns whether stages will be measured."""
        if self._ledger is None:
            self._journal.note(f"Sizes are estimated, not measured: {self._why_no_ledger}.")
            return False
        for start, is_users in frames.exceptional_paths():
            self._ledger.classify_files(start, is_users)
        if self._ledger.why_no_lines:
            self._journal.note(f"Memory is not traced to lines: {self._ledger.why_no_lines}.")
        try:
            self._ledger.hook_tensorflow(version)
        except LedgerUnavailable as reason:
            self._journal.note(f"Stage sizes are estimated, not measured: {reason}.")
            return False
        return True


def _environment() -> dict[str, UserText]:
    values = {name: os.environ.get(name, "") for name in _VARIABLES}
    preloads = values["LD_PRELOAD"].replace(":", " ").split()
    values["LD_PRELOAD"] = ":".join(p for p in preloads if os.path.basename(LIBRARY) not in p)
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # empty hides every GPU
        values["CUDA_VISIBLE_DEVICES"] = values["CUDA_VISIBLE_DEVICES"] or '""'
    return {name: UserText(value) for name, value in values.items() if value}
