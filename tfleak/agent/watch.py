"""Connects the sampler, the probes and the hooks, once there is something to watch."""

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
from tfleak.agent.python import distributions, frames
from tfleak.agent.sampling.probes import Probes
from tfleak.agent.sampling.sampler import Sampler
from tfleak.agent.sampling.searches import TUNER_MODULES
from tfleak.agent.settings import Settings
from tfleak.agent.tensorflow import configuration
from tfleak.agent.tensorflow.activity_hooks import ActivityHooks
from tfleak.agent.tensorflow.pipelines import Pipelines
from tfleak.agent.tensorflow.step_hooks import StepHooks
from tfleak.agent.trials.apply import Trials
from tfleak.recording.events import VARIABLES, TensorFlow, UserText


class Watch:
    """One period of watching: a whole job, an injection, or a `tfleak.watch()` block."""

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
        self._trials = Trials(journal, settings) if settings.changes else None
        self.sampler = Sampler(journal, probes, settings, self._trials)
        self._activity_hooks = ActivityHooks(journal, probes, self.sampler.sample_here)
        if not (settings.in_block or settings.injected):
            journal.catch_errors(self._activity_hooks.watch_child_processes)()
            if ledger:
                ledger.start_deferring(journal.catch_errors)
        self._step_hooks = StepHooks(journal, self.pipelines, self.sampler, probes)
        self._has_tensorflow = False
        self._peaks: PeakWatcher | None = None

    def attach_to_tensorflow(self) -> None:
        """Hook TensorFlow, which has just been imported, and start sampling."""
        if self._has_tensorflow:
            return
        self._has_tensorflow = True
        version = str(getattr(sys.modules["tensorflow"], "__version__", "unknown"))
        measures_stages = bool(self._journal.catch_errors(self._hook_tensorflow)(version))
        names_datasets = self._step_hooks.attach(name_datasets=measures_stages)
        self._activity_hooks.attach()
        self._peaks = self.probes.peaks if measures_stages else None
        if self._peaks:
            self._journal.catch_errors(self._peaks.attach)()
        if configuration.can_describe_installation():
            # Read its files now, because a sample must not give up the GIL to do so.
            self._journal.catch_errors(configuration.describe_installation)()
        if self._trials:
            self._journal.catch_errors(self._trials.attach_to_tensorflow)()
        sees_lines = bool(self._ledger and self._ledger.sees_lines)
        malloc = UserText(self.probes.counters.malloc)
        self._journal.define(
            TensorFlow(version, measures_stages, malloc, _environment(), sees_lines, names_datasets)
        )
        self.sampler.start()

    def attach_to_keras(self, modules: Iterable[ModuleType | None]) -> None:
        """Hook the Keras modules that are loaded. Each of the others is given as None.

        Keras 3 also runs on JAX and PyTorch, so TensorFlow need not have been imported.
        """
        for module in filter(None, modules):
            self._step_hooks.watch_keras(module)
            self._activity_hooks.watch_keras(module)
            if self._peaks:
                self._journal.catch_errors(self._peaks.watch_keras)(module)
            if self._trials:
                self._journal.catch_errors(self._trials.watch_keras)(module)

    def attach_to_tuners(self) -> None:
        """Hook the libraries for hyperparameter search that are loaded."""
        for name, tuner in TUNER_MODULES.items():
            module = sys.modules.get(name)
            if module:
                self._journal.catch_errors(self._step_hooks.watch_tuner)(module, tuner)

    def finish(self) -> None:
        """Take the last sample."""
        # If a cell deletes a variable and frees nothing, no change in memory triggers a survey.
        if is_notebook_namespace(module_globals(sys.modules.get("__main__"))):
            self.probes.surveyor.wanted_at_end = True
        self.sampler.finish()

    def forget_parent(self) -> None:
        """Start again in a forked child."""
        self.pipelines.forget_parent()
        self.probes.forget_parent()
        self.sampler.forget_parent()

    def prepare_lines(self) -> None:
        """Tell the ledger which files are the user's, and note if it cannot measure lines."""
        if self._ledger is None:
            return
        self._ledger.add_installed(list(distributions.installed))
        for prefix, is_users in frames.exceptional_paths():
            self._ledger.classify_files(prefix, is_users)
        if self._ledger.why_no_lines:
            self._journal.note(f"Memory is not traced to lines: {self._ledger.why_no_lines}.")

    def _hook_tensorflow(self, version: str) -> bool:
        """Install the ledger's native hooks, and return whether stages will be measured."""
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
    """Return the variables that affect memory, as the user set them."""
    values = {name: os.environ.get(name, "") for name in VARIABLES}
    preloads = values["LD_PRELOAD"].replace(":", " ").split()
    ledger_name = os.path.basename(LIBRARY)
    values["LD_PRELOAD"] = ":".join(path for path in preloads if ledger_name not in path)
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # unlike an unset one, this hides every GPU
        values["CUDA_VISIBLE_DEVICES"] = '""'
    return {name: UserText(value) for name, value in values.items() if value}
