"""An agent for one block of a running process. It leaves the process as it found it."""

from __future__ import annotations

import contextlib
import os
import sys
from types import ModuleType

from tfleak.agent import settings, startup
from tfleak.agent.heap import trims, uses
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.visitor import VisitingLedger
from tfleak.agent.python import collector, plans, source, threads
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.tensorflow import hooks
from tfleak.agent.tensorflow.adoption import AdoptingPipelines
from tfleak.agent.watch import Watch
from tfleak.recording.events import Exit, Sample

_SMALLEST_CHANGE_OF_LINE = 16 << 10
_BYTES_OF_A_SMALL_OBJECT = 48

_running: list[Block] = []
_changing = threads.ReentrantLock()


class Block:
    """Blocks may nest. With `own_steps`, only `step` makes one."""

    def __init__(self, given: settings.Settings, own_steps: bool = False) -> None:
        self._thread = None if given.injected else threads.get_ident()
        self._undo = contextlib.ExitStack()
        with _changing, collector.paused(is_long=True):
            if self._thread and {block._thread for block in _running} - {self._thread, None}:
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
        self._mark_step(str(label)[:40])

    def survey_at_end(self) -> None:
        self._watch.probes.surveyor.wanted_at_end = True

    def bytes_in_use(self) -> int:
        """By the whole process, from the allocators' own counts. Only its changes mean anything."""
        sample = Sample(0)
        self._watch.probes.counters.fill(sample)
        if sample.heap_used is None:
            return sample.anonymous or 0
        pools = self._ledger.pools.read(True) if self._ledger and self._ledger.hooked else []
        idle = sum(p.reserved - p.in_use for p in pools if b"cpu" in p.name and p.reserved)
        on_devices = sum(p.in_use or p.live_bytes for p in pools if p.device)
        small: int = sys.getallocatedblocks() * _BYTES_OF_A_SMALL_OBJECT
        return int(sample.heap_used - idle + on_devices + small)

    def adopt_older_datasets(self) -> bool:
        """Returns whether there was any sign of one."""
        if self._watch.probes.accounts.has_unknown_sources:
            self.journal.guard(self._pipelines.adopt_the_rest)()
        return self._watch.probes.accounts.has_unknown_sources

    def end(self, last: Exit | None = None) -> None:
        with _changing, self._undo:
            self.journal.guard(self._watch.finish)()
            self.adopt_older_datasets()
            self.journal.write(*filter(None, [last]))

    def _start(self, given: settings.Settings) -> None:
        source.forget()
        plans.forget()
        uses.uses_of.cache_clear()
        uses.is_made_afresh.cache_clear()
        trims.source_of.cache_clear()
        self.journal = journal = Journal(given.recording)
        self._undo.callback(journal.close)
        self._ledger = startup.load_ledger(VisitingLedger, journal, settings.from_environment())
        if self._ledger:
            self._undo.callback(self._ledger.leave)
        self._watch = watch = Watch(journal, self._ledger, given, AdoptingPipelines)
        assert isinstance(watch.pipelines, AdoptingPipelines)
        self._pipelines = watch.pipelines
        self._mark_step = journal.guard(watch.sampler.marked_step)
        self._undo.callback(watch.probes.surveyor.close)
        watch.probes.accounts.smallest_change = _SMALLEST_CHANGE_OF_LINE
        journal.guard(watch.probes.loops.ignore_loops_around)(sys._getframe())
        journal.guard(watch.prepare_lines)()
        journal.guard(self._pipelines.adopt_named)()
        attach = journal.guard(self._attach)
        watched = ("tensorflow", *startup.KERAS_MODULES)
        self._undo.callback(ImportWatcher(watched, attach).close)
        if "tensorflow" in sys.modules:
            attach(sys.modules["tensorflow"])
        if not watch.sampler.active:
            journal.guard(watch.sampler.start)()

    def _attach(self, module: ModuleType) -> None:
        with collector.paused(is_long=True), hooks.undone_by(self._undo):
            if module.__name__ == "tensorflow":
                self._watch.attach_to_tensorflow()
            self._watch.attach_to_keras(map(sys.modules.get, startup.KERAS_MODULES))


def _leave_to_parent() -> None:
    """A forked child has none of its parent's blocks."""
    global _changing
    _changing = threads.ReentrantLock()
    for block in _running[::-1]:
        block._undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
