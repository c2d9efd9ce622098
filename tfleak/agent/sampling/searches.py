"""Counts the trials of a hyperparameter search by Optuna or KerasTuner, and reads their plan.

A search is recorded as a Handler at the user's line that starts it, with one call for each trial.
Other tuners are counted only by their calls of the user's function, in handlers.py.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from types import FrameType
from typing import Callable, NamedTuple

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, threads, value_table, variables
from tfleak.recording.events import Event, Handled, Handler

_MAX_SEARCHES = 64


def _planned_by_optuna(optimize: FrameType) -> int | None:
    trials = variables.read(optimize, "n_trials")
    has_timeout = variables.read(optimize, "timeout") is not None
    return trials if type(trials) is int and not has_timeout else None


def _planned_by_keras_tuner(search: FrameType) -> int | None:
    """Return the trials that are left, with this one. A search resumes from its folder."""
    oracle = value_table.attribute(variables.read(search, "self"), "oracle")
    most = value_table.attribute(oracle, "max_trials")
    finished = value_table.attribute(oracle, "end_order")
    return most - len(finished) if type(most) is int and type(finished) is list else None


class Tuner(NamedTuple):
    """What the agent needs to know of one library."""

    package: str
    class_name: str
    search_method: str  # runs the whole search
    trial_method: str  # is called as each trial begins
    read_plan: Callable[[FrameType], int | None]  # takes the frame of `search_method`


# https://github.com/optuna/optuna/blob/v4.0.0/optuna/study/_optimize.py
_OPTUNA = Tuner("optuna", "Study", "optimize", "ask", _planned_by_optuna)
# https://github.com/keras-team/keras-tuner/blob/v1.4.7/keras_tuner/engine/base_tuner.py
_KERAS_TUNER = Tuner(
    "keras_tuner", "BaseTuner", "search", "_try_run_and_update_trial", _planned_by_keras_tuner
)
TUNER_MODULES = {
    "optuna.study.study": _OPTUNA,
    "keras_tuner.src.engine.base_tuner": _KERAS_TUNER,
    "keras_tuner.engine.base_tuner": _KERAS_TUNER,
}


class _Search(NamedTuple):
    tuner: Tuner
    thread: int
    counts: Handled


class SearchWatcher:
    """Counts the trials of each line that starts a search."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._counts: dict[tuple[str, int], Handled] = {}  # by file and line
        self._written: dict[int, Handled] = {}  # by handler id
        self._running: _Search | None = None

    def trial_began(self, tuner: Tuner) -> bool:
        """Count a trial. Return False if no search runs, as when the user's loop calls `ask`.

        The collector must be paused, since this may read the main thread's frames.
        """
        thread = threads.get_ident()
        frame = _search_frame(tuner, sys._getframe())
        if frame is None:  # with `n_jobs`, trials run on other threads
            thread = threads.MAIN_THREAD
            frame = _search_frame(tuner, frames.innermost_of(thread))
        counts = self._counts_of(tuner, frame) if frame else None
        if counts is None:
            return False
        if self._running:
            self._running.counts.ended = self._running.counts.begun
        counts.begun += 1
        self._running = _Search(tuner, thread, counts)
        return True

    def around(self, innermost: FrameType) -> list[int]:
        """Return the id of the search that runs around this frame, in a list, if there is one."""
        running = self._running
        if running and running.tuner.package in map(frames.owner, frames.outward(innermost)):
            return [running.counts.handler]
        return []

    def events(self) -> list[Event]:
        """Return the counts that have changed. Call this only during a sample."""
        running = self._running
        if running and not _search_frame(running.tuner, frames.innermost_of(running.thread)):
            running.counts.ended = running.counts.begun
            self._running = None
        events: list[Event] = []
        for counts in list(self._counts.values()):
            if counts != self._written.get(counts.handler):
                self._written[counts.handler] = replace(counts)
                events.append(self._written[counts.handler])
        return events

    def _counts_of(self, tuner: Tuner, search: FrameType) -> Handled | None:
        """Return the counts of the user's line that started a search, and record a new one."""
        caller = frames.nearest_users(search)
        if caller is None:
            return None
        code = caller.f_code
        key = (code.co_filename, caller.f_lineno)
        if key not in self._counts and len(self._counts) < _MAX_SEARCHES:
            place = frames.describe(code.co_filename, caller.f_lineno, code.co_name)
            handler = Handler(self._journal.new_id(), place, "trial")
            handler.planned = tuner.read_plan(search)
            self._journal.define(handler)
            self._counts[key] = Handled(handler.id, begun=0, ended=0, allocated=0, kept=0)
        return self._counts.get(key)


def _search_frame(tuner: Tuner, innermost: FrameType | None) -> FrameType | None:
    for frame in frames.outward(innermost):
        if frame.f_code.co_name == tuner.search_method and frames.owner(frame) == tuner.package:
            return frame
    return None
