"""Puts the agent's parts together, once there is something to watch."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Iterable

from tfleak.agent.heap.classes import module_globals
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import LIBRARY, Ledger, LedgerUnavailable
from tfleak.agent.notebook.namespace import is_notebook_namespace
from tfleak.agent.peaks.watcher import PeakWatcher
from tfleak.agent.python import frames
from tfleak.agent.sampling.probes import Probes
from tfleak.agent.sampling.sampler import Sampler
from tfleak.agent.settings import Settings
from tfleak.agent.tensorflow import installation
from tfleak.agent.tensorflow.instrument import Instruments
from tfleak.agent.tensorflow.pipelines import Pipelines
from tfleak.agent.tensorflow.repeat_hooks import RepeatHooks
from tfleak.agent.trials.apply import Trials
from tfleak.recording.events import VARIABLES, TensorFlow, UserText


class Watch:
    def __init__(
        self,
        journal: Journal,
        ledger: Ledger | None,
        settings: Settings,
        pipelines: type[Pipelines] = Pipelines,
    ) -> None:
        self._journal = journal
        self._ledger = ledger
        self.probes = probes = Probes(journal, self._ledger, settings.min_retained)
        self.pipelines = pipelines(journal, probes.object_counter, probes.accounts)
        self._trials = Trials(journal, settings.changes) if settings.changes else None
        self.sampler = Sampler(journal, probes, settings, self._trials)
        self._repeats = RepeatHooks(journal, probes, self.sampler.sample_here)
        if not (settings.in_block or settings.injected):
            journal.guard(self._repeats.watch_children)()
        self._instruments: Instruments | None = None
        self._peaks: PeakWatcher | None = None

    def attach_to_tensorflow(self) -> None:
        if self._instruments is not None:
            return
        version = str(getattr(sys.modules["tensorflow"], "__version__", "unknown"))
        stages = bool(self._journal.guard(self._hook)(version))
        self._instruments = Instruments(self._journal, self.pipelines, self.sampler, self.probes)
        named = self._instruments.attach(name_datasets=stages)
        self._repeats.attach()
        self._peaks = self.probes.peaks if stages else None
        if self._peaks:
            self._journal.guard(self._peaks.attach)()
        if installation.is_imported():  # now, as a sample must not give up the GIL for files
            self._journal.guard(installation.describe)()
        if self._trials:
            self._journal.guard(self._trials.attach_to_tensorflow)()
        lines = bool(self._ledger and self._ledger.sees_lines)
        malloc = UserText(self.probes.counters.malloc)
        self._journal.define(TensorFlow(version, stages, malloc, _environment(), lines, named))
        self.sampler.start()

    def attach_to_keras(self, modules: Iterable[ModuleType | None]) -> None:
        if self._instruments is not None:
            for module in filter(None, modules):
                self._instruments.watch_keras(module)
                self._repeats.watch_keras(module)
                if self._peaks:
                    self._journal.guard(self._peaks.watch_keras)(module)
                if self._trials:
                    self._journal.guard(self._trials.watch_keras)(module)

    def finish(self) -> None:
        # A cell can drop a variable in vain, and nothing then changes that would bring a survey.
        if is_notebook_namespace(module_globals(sys.modules.get("__main__"))):
            self.probes.surveyor.wanted_at_end = True
        self.sampler.finish()

    def forget_parent(self) -> None:
        self.pipelines.forget_parent()
        self.probes.forget_parent()
        self.sampler.forget_parent()

    def prepare_lines(self) -> None:
        if self._ledger is None:
            return
        for start, is_users in frames.exceptional_paths():
            self._ledger.classify_files(start, is_users)
        if self._ledger.why_no_lines:
            self._journal.note(f"Memory is not traced to lines: {self._ledger.why_no_lines}.")

    def _hook(self, version: str) -> bool:
        """Returns whether stages will be measured."""
        self.prepare_lines()
        if self._ledger is None:
            return False
        try:
            self._ledger.hook_tensorflow(version)
        except LedgerUnavailable as reason:
            self._journal.note(f"Stage sizes are estimated, not measured: {reason}.")
            return False
        return True


def _environment() -> dict[str, UserText]:
    values = {name: os.environ.get(name, "") for name in VARIABLES}
    preloads = values["LD_PRELOAD"].replace(":", " ").split()
    values["LD_PRELOAD"] = ":".join(p for p in preloads if os.path.basename(LIBRARY) not in p)
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # empty hides every GPU
        values["CUDA_VISIBLE_DEVICES"] = values["CUDA_VISIBLE_DEVICES"] or '""'
    return {name: UserText(value) for name, value in values.items() if value}
