"""Starts the agent with the interpreter. It does little until TensorFlow is imported."""

from __future__ import annotations

import atexit
import os
import sys
from types import ModuleType
from typing import Callable, TypeVar

from tfleak.agent import settings
from tfleak.agent.heap.classes import is_users_module, module_globals
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import NOT_LOADED, Ledger, LedgerUnavailable, hide_from_tracers
from tfleak.agent.python import collector, files, frames, gil, threads
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.sampling import sleeper
from tfleak.agent.watch import Watch
from tfleak.recording import private_files, status_file
from tfleak.recording.events import Exit, UserText

KERAS_MODULES = (
    "keras.src.callbacks.callback_list",
    "keras.src.callbacks",
    "keras.callbacks",
    "tf_keras.src.callbacks",
    "tensorflow.python.keras.callbacks",
    "keras.src.models.model",
    "keras.src.engine.training",
    "keras.engine.training",
    "tf_keras.src.engine.training",
    "tensorflow.python.keras.engine.training",
    "keras.src.layers.layer",
    *(
        f"{package}.engine.base_layer{version}"
        for package in ("keras.src", "keras", "tf_keras.src", "tensorflow.python.keras")
        for version in ("", "_v1")
    ),
)
L = TypeVar("L", bound=Ledger)

# What `tfleak.step()` calls. The package has the list, as the job may have imported that first.
step_listeners: list[Callable[[str], None]] = sys.modules["tfleak"]._step_listeners


def load_ledger(kind: type[L], journal: Journal, of_job: settings.Settings | None) -> L | None:
    """If there is none, a note says why and what to do."""
    reason, error = NOT_LOADED, of_job.ledger_error if of_job else None
    if of_job and not of_job.ledger:
        reason = "--no-ledger was given"
    elif not error:
        try:
            ledger = kind()
            # Install its GIL hook now, because a thread that is already waiting escapes it.
            with gil.pause_other_threads():
                return ledger
        except LedgerUnavailable as refusal:
            reason = str(refusal)
        except Exception as failure:  # the loader's, or a function that an older build lacks
            error = f"{type(failure).__name__}: {failure}"
    journal.note(f"Sizes are estimated, not measured: {reason}.", error)
    return None


class _Agent:
    def __init__(self, given: settings.Settings) -> None:
        self._settings = given
        is_the_job = _is_first_agent(given.recording)
        self._journal = journal = Journal(given.recording)
        # Now, so that data which is loaded before TensorFlow has its lines too.
        self._ledger = load_ledger(Ledger, journal, given)
        self._watch: Watch | None = None
        self._forked = self._exiting = False
        self._starting = threads.ReentrantLock()
        self.mark_step = hide_from_tracers(journal.guard(self._mark_step))
        watched = ("tensorflow", *KERAS_MODULES)
        ImportWatcher(watched, hide_from_tracers(journal.guard(self._module_imported)))
        atexit.register(journal.guard(self._exit))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._wait_for_start, after_in_child=journal.guard(self._forget_parent)
            )
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            self._prepare_for_change_of_user()
        self._watch_when_due(is_the_job)

    def _prepare_for_change_of_user(self) -> None:
        """A process that drops its privileges may no longer be able to read its own source."""
        for script in getattr(sys, "argv", [])[:1]:  # Python 3.7 has not set it yet
            files.keep_copy(frames.absolute(script))
        os.register_at_fork(before=self._journal.guard(_copy_users_source))

    def _started_watch(self) -> Watch:
        if self._watch is None:
            with self._starting, collector.paused(is_long=True):
                self._watch = self._watch or Watch(self._journal, self._ledger, self._settings)
        return self._watch

    def _watch_when_due(self, is_the_job: bool) -> None:
        wake = self._journal.guard(self._wake)
        if self._ledger and self._ledger.sees_lines:
            sleeper.wake_when_due(self._ledger, is_the_job, wake)
        elif is_the_job:
            sleeper.wake_when_due(None, is_the_job, wake)

    def _wake(self) -> None:
        with self._starting, gil.pause_other_threads(), collector.paused(is_long=True):
            if not self._exiting and self._watch is None:
                self._started_watch().prepare_lines()
                self._started_watch().sampler.start()
        self._journal.write()  # what had to wait for the end of the hold

    def _wait_for_start(self) -> None:
        """A child must not inherit a watch that another thread has half started."""
        self._starting.wait_until_free()

    def _module_imported(self, module: ModuleType) -> None:
        with collector.paused(is_long=True):
            if module.__name__ == "tensorflow":
                self._started_watch().attach_to_tensorflow()
            if self._watch is not None:
                self._watch.attach_to_keras(map(sys.modules.get, KERAS_MODULES))

    def _mark_step(self, label: str) -> None:
        self._started_watch().sampler.marked_step(str(label)[:40])

    def _forget_parent(self) -> None:
        self._forked = True
        self._starting = threads.ReentrantLock()
        with collector.paused():
            self._journal.forget_parent()
            if self._watch is not None:
                self._watch.forget_parent()
            else:
                self._watch_when_due(is_the_job=False)

    def _exit(self) -> None:
        self._exiting = True
        self._wait_for_start()
        if self._ledger:
            self._ledger.stop_reading_frames()
        if self._watch is not None and self._watch.sampler.active:
            self._journal.guard(self._watch.finish)()
        elif self._forked:
            return
        uncaught = getattr(sys, "last_type", None)
        self._journal.write(Exit(UserText(uncaught.__name__) if uncaught else None))


def _copy_users_source() -> None:
    if os.geteuid() != 0:
        return
    with collector.paused():
        for name, module in list(sys.modules.items()):
            if type(name) is str and is_users_module(name):
                file = module_globals(module).get("__file__")
                if type(file) is str:
                    files.keep_copy(frames.absolute(file))


def _is_first_agent(recording: str) -> bool:
    """Leave a mark, and return whether no other process had left it."""
    path = os.path.join(recording, status_file.FIRST_AGENT)
    try:
        os.close(private_files.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def start(pythons_objects: list[object], collector_count: int) -> None:
    """Start the agent. The arguments are what the collector had before the agent was imported."""
    collector.hide_objects(pythons_objects)
    collector.set_count(collector_count)
    with collector.paused(is_long=True):
        given = settings.from_environment()
        if given is not None:
            step_listeners.append(_Agent(given).mark_step)
