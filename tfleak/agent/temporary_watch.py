"""Watches a process that is already running, for a limited time, and then undoes every hook.

`tfleak.watch()`, the pytest fixture and `tfleak attach --inject` each start a block.
"""

from __future__ import annotations

import contextlib
import os
import sys
from types import ModuleType

from tfleak.agent import settings, startup
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import TemporaryLedger
from tfleak.agent.python import collector, files, frames, threads
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.tensorflow import hooks
from tfleak.agent.tensorflow.adoption import AdoptingPipelines
from tfleak.agent.watch import Watch
from tfleak.recording.events import Exit, Sample

_MIN_LINE_CHANGE = 16 << 10  # a block is short, so it records smaller changes than a job does
_BYTES_PER_SMALL_OBJECT = 48  # an estimate, as Python counts its small blocks and not their bytes

_running: list[TemporaryWatch] = []
_lock = threads.ReentrantLock()  # held while a block starts or ends


class TemporaryWatch:
    """Watches the process from its construction until `end`. Blocks may nest.

    With `own_steps`, only the `step` method counts as a step, and `tfleak.step()` does not.
    """

    def __init__(self, given: settings.Settings, own_steps: bool = False) -> None:
        self._thread = None if given.injected else threads.get_ident()
        self._undo = contextlib.ExitStack()
        with _lock, collector.paused(is_long=True):
            other_threads = {block._thread for block in _running} - {self._thread, None}
            if self._thread and other_threads:
                raise RuntimeError(
                    "tfleak is already watching a block on another thread. Memory belongs to the "
                    "whole process, so put one block around all the threads."
                )
            _running.append(self)
            self._undo.callback(_running.remove, self)
            try:
                self._start(given)
                if not own_steps:
                    startup.step_listeners.append(self.step)
                    self._undo.callback(startup.step_listeners.remove, self.step)
            except BaseException:
                self._undo.close()
                raise

    def step(self, label: str) -> None:
        self._mark_step(str(label)[: startup.MAX_LABEL_LENGTH])

    def survey_at_end(self) -> None:
        self._watch.probes.surveyor.wanted_at_end = True

    def bytes_in_use(self) -> int:
        """Return what the whole process has allocated, by the allocators' own counts.

        The figure has an arbitrary offset, so only the difference between two is meaningful.
        """
        sample = Sample(0)
        self._watch.probes.counters.fill(sample)
        if sample.heap_used is None:
            return sample.anonymous or 0
        total = sample.heap_used
        if self._ledger and self._ledger.hooked:
            for pool in self._ledger.pools.read(ask_pools=True):
                if b"cpu" in pool.name and pool.reserved:
                    total -= pool.reserved - pool.in_use  # malloc counts the pool's free space too
                if pool.device:
                    total += pool.in_use or pool.live_bytes
        return total + sys.getallocatedblocks() * _BYTES_PER_SMALL_OBJECT

    def adopt_older_datasets(self) -> bool:
        """Find the datasets built before the block began. Return whether any seems to exist."""
        if self._watch.probes.accounts.has_unknown_sources:
            self.journal.catch_errors(self._pipelines.adopt_the_rest)()
        return self._watch.probes.accounts.has_unknown_sources

    def end(self, last: Exit | None = None) -> None:
        """Take the last sample, write `last` if it is given, and undo the hooks."""
        with _lock, self._undo:
            self.journal.catch_errors(self._watch.finish)()
            self.adopt_older_datasets()
            if last is None:
                self.journal.write()
            else:
                self.journal.write(last)

    def _start(self, given: settings.Settings) -> None:
        """Load the ledger and install the hooks, registering how to undo each."""
        files.forget()  # a notebook's user edits files while the process lives
        self.journal = journal = Journal(given.recording)
        self._undo.callback(journal.close)
        self._ledger = startup.load_ledger(TemporaryLedger, journal, settings.from_environment())
        if self._ledger:
            self._undo.callback(self._ledger.close)
        self._watch = watch = Watch(journal, self._ledger, given, AdoptingPipelines)
        assert isinstance(watch.pipelines, AdoptingPipelines)
        self._pipelines = watch.pipelines
        self._mark_step = journal.catch_errors(watch.sampler.marked_step)
        self._undo.callback(watch.probes.surveyor.close)
        watch.probes.accounts.smallest_change = _MIN_LINE_CHANGE
        journal.catch_errors(watch.probes.loops.ignore_loops_around)(sys._getframe())
        find_packages = journal.catch_errors(self._find_installed_packages)
        find_packages()
        journal.catch_errors(watch.prepare_lines)()
        journal.catch_errors(self._pipelines.adopt_named)()
        attach = journal.catch_errors(self._attach)
        self._undo.callback(ImportWatcher(startup.HOOKED_MODULES, attach, find_packages).close)
        attach(sys.modules.get("tensorflow"))
        if not watch.sampler.has_started:
            journal.catch_errors(watch.sampler.start)()

    def _find_installed_packages(self) -> None:
        frames.find_installed_packages(self._ledger)

    def _attach(self, module: ModuleType | None) -> None:
        with collector.paused(is_long=True), hooks.undone_by(self._undo):
            if module and module.__name__ == "tensorflow":
                self._watch.attach_to_tensorflow()
            self._watch.attach_to_keras(map(sys.modules.get, startup.KERAS_MODULES))
            self._watch.attach_to_tuners()


def _forget_blocks_in_child() -> None:
    """Undo the hooks of the parent's blocks, which do not continue in a forked child."""
    global _lock
    _lock = threads.ReentrantLock()
    for block in _running[::-1]:
        block._undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_blocks_in_child)
