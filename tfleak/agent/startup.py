"""Starts the agent as the interpreter starts.

At first it only loads the ledger. The full watch begins when the process imports TensorFlow, makes
a step or a trial, or has run or grown enough to be worth watching.
"""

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
from tfleak.agent.python import collector, dispatchers, files, frames, gil, threads
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.sampling.searches import TUNER_MODULES
from tfleak.agent.trials import patched_files, seeding, source_hooks
from tfleak.agent.trials.results import ResultRecorder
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
HOOKED_MODULES = ("tensorflow", *KERAS_MODULES, *TUNER_MODULES)
MAX_LABEL_LENGTH = 40  # of the label given to `tfleak.step()`

_POLL_SECONDS = 0.05
_POLLS_BEFORE_WATCHING_THE_JOB = 3
_GROWTH_WORTH_WATCHING = 6 << 20

L = TypeVar("L", bound=Ledger)

# `tfleak.step()` calls these. The package owns the list, because the job may import it first.
step_listeners: list[Callable[[str], None]] = sys.modules["tfleak"]._step_listeners


def load_ledger(kind: type[L], journal: Journal, given: settings.Settings | None) -> L | None:
    """Return a new ledger, or else write a note that says why there is none and what to do.

    `given` is None unless the process was started by `tfleak run`.
    """
    reason = NOT_LOADED
    error = given.ledger_error if given else None
    if given and not given.ledger:
        reason = "--no-ledger was given"
    elif not error:
        try:
            ledger = kind()
            # Install its GIL hook now, because a thread that is already waiting escapes it.
            with gil.pause_other_threads():
                return ledger
        except LedgerUnavailable as refusal:
            reason = str(refusal)
        except Exception as failure:  # it does not load, or is a stale build that lacks a function
            error = f"{type(failure).__name__}: {failure}"
    journal.note(f"Sizes are estimated, not measured: {reason}.", error)
    return None


class _Agent:
    """The agent of a process that `tfleak run` started, or of one of its descendants."""

    def __init__(self, given: settings.Settings) -> None:
        self._settings = given
        is_the_job = _is_first_agent(given.recording)
        self._journal = journal = Journal(given.recording)
        # Load it now, so that data which is read before TensorFlow is imported gets its lines too.
        self._ledger = load_ledger(Ledger, journal, given)
        self._watch: Watch | None = None
        self._forked = False
        self._exiting = False
        self._starting = threads.ReentrantLock()
        self.mark_step = hide_from_tracers(journal.catch_errors(self._mark_step))
        ImportWatcher(
            HOOKED_MODULES,
            hide_from_tracers(journal.catch_errors(self._module_imported)),
            hide_from_tracers(journal.catch_errors(self._find_installed_packages)),
        )
        atexit.register(journal.catch_errors(self._exit))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._wait_for_start,
                after_in_child=journal.catch_errors(self._forget_parent),
            )
        if given.records_results:
            seeding.seed_on_import(journal)
            ResultRecorder(journal, given.recording, KERAS_MODULES)
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            self._prepare_for_change_of_user()
        self._watch_when_due(is_the_job)

    def _prepare_for_change_of_user(self) -> None:
        """Keep copies of the source, which a process that drops root may be unable to read."""
        for script in getattr(sys, "argv", [])[:1]:  # Python 3.7 has not set it yet
            files.keep_copy(frames.absolute(script))
        os.register_at_fork(before=self._journal.catch_errors(_copy_users_source))

    def _started_watch(self) -> Watch:
        if self._watch is None:
            with self._starting, collector.paused(is_long=True):
                if self._watch is None:  # another thread may have made it during the wait
                    self._watch = Watch(self._journal, self._ledger, self._settings)
        return self._watch

    def _watch_when_due(self, is_the_job: bool) -> None:
        start = self._journal.catch_errors(self._watch_without_tensorflow)
        if self._ledger and self._ledger.sees_lines:
            _DelayedStart(self._ledger, is_the_job, start)
        elif is_the_job:
            _DelayedStart(None, is_the_job, start)

    def _watch_without_tensorflow(self) -> None:
        with self._starting, gil.pause_other_threads(), collector.paused(is_long=True):
            has_started = self._watch is not None and self._watch.sampler.has_started
            if not (self._exiting or has_started):
                self._started_watch().prepare_lines()
                self._started_watch().sampler.start()
        self._journal.write()  # the events that were queued while other threads were paused

    def _wait_for_start(self) -> None:
        """Wait for a thread that is starting the watch, so that no child inherits half of one."""
        self._starting.wait_until_free()

    def _find_installed_packages(self) -> None:
        frames.find_installed_packages(self._ledger)

    def _module_imported(self, module: ModuleType) -> None:
        with collector.paused(is_long=True):
            if module.__name__ == "tensorflow":
                self._started_watch().attach_to_tensorflow()
            elif self._watch is None and sys.modules.get("tensorflow") is not None:
                return  # it is still being imported, and this is called again when that ends
            elif self._watch is None:
                self._started_watch().prepare_lines()
            self._started_watch().attach_to_keras(map(sys.modules.get, KERAS_MODULES))
            self._started_watch().attach_to_tuners()

    def _mark_step(self, label: str) -> None:
        self._started_watch().sampler.marked_step(str(label)[:MAX_LABEL_LENGTH])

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
        if self._watch is not None and self._watch.sampler.has_started:
            self._journal.catch_errors(self._watch.finish)()
        elif self._forked:
            return
        uncaught = getattr(sys, "last_type", None)
        self._journal.write(Exit(UserText(uncaught.__name__) if uncaught else None))


class _DelayedStart:
    """Polls a process that has not imported TensorFlow, and calls `start` when it is due.

    The job's own process is watched once it has run for a moment. Any process is watched once it
    has grown or has served a request.
    """

    def __init__(self, ledger: Ledger | None, is_the_job: bool, start: Callable[[], None]) -> None:
        self._ledger = ledger
        self._is_the_job = is_the_job
        self._start = start
        self._first_bytes = self._line_bytes()
        self._polls = 0
        threads.TimerThread(self._poll, _POLL_SECONDS)

    def _poll(self) -> float | None:
        if sys.modules.get("tensorflow") is not None:
            return None  # the end of that import starts the watch
        self._polls += 1
        if not self._is_due():
            return _POLL_SECONDS
        self._start()
        return None

    def _is_due(self) -> bool:
        has_grown = self._line_bytes() - self._first_bytes >= _GROWTH_WORTH_WATCHING
        if has_grown and self._is_the_job:
            return True
        has_run = self._is_the_job and self._polls >= _POLLS_BEFORE_WATCHING_THE_JOB
        if not (has_grown or has_run or self._has_served_a_request()):
            return False
        # An import that is under way may lead to TensorFlow, which then starts the watch.
        return not getattr(sys.modules.get("_frozen_importlib"), "_module_locks", None)

    def _line_bytes(self) -> int:
        return self._ledger.line_bytes() if self._ledger else 0

    def _has_served_a_request(self) -> bool:
        return self._ledger is not None and dispatchers.has_requests(self._ledger.handlers)


def _copy_users_source() -> None:
    """Keep a copy of each of the user's modules, before a fork whose child may drop root."""
    if os.geteuid() != 0:
        return
    with collector.paused():
        for name, module in list(sys.modules.items()):
            if type(name) is str and is_users_module(name):
                file = module_globals(module).get("__file__")
                if type(file) is str:
                    files.keep_copy(frames.absolute(file))


def _is_first_agent(recording: str) -> bool:
    """Create the marker file, and return whether this is the first process to do so."""
    path = os.path.join(recording, status_file.FIRST_AGENT)
    try:
        os.close(private_files.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def start(existing_objects: list[object], collector_count: int) -> None:
    """Start the agent. The arguments are what the collector had before the agent was imported."""
    collector.hide_objects(existing_objects)
    collector.set_count(collector_count)
    with collector.paused(is_long=True):
        given = settings.from_environment()
        if given is not None:
            if given.is_patched:
                source_hooks.install(patched_files.read(given.recording))
            step_listeners.append(_Agent(given).mark_step)
