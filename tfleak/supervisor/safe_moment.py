"""Finds a moment at which the job can be stopped: between two steps, and not during a save."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tfleak.recording import pause_requests
from tfleak.supervisor.saves import Saves
from tfleak.supervisor.watcher import Status

_SECONDS_BETWEEN_LOOKS = 0.25  # how often the job's files are checked before a stop is due
_SECONDS_BEFORE_ANNOUNCING_A_SAVE = 3.0
_SECONDS_FOR_UNPAUSED_PROCESSES = 2.0  # they may be waiting for one that has paused


class Patience(NamedTuple):
    """How long to wait for each thing, in seconds, before the job is stopped without it."""

    main_loop: float  # for a step or a round of the main loop. Then any loop will do
    any_loop: float
    log: float  # for a file that has long been open to stop changing
    file_in_a_loop: float  # for a loop to close the file that it was paused in the middle of
    save: float  # for everything together
    steps: int  # if this many steps take longer than `any_loop`, it waits that long instead

    def after_sigterm(self) -> "Patience":
        """Return the patience for a job that has had its grace period, and is to be killed."""
        return Patience(
            main_loop=1, any_loop=1, log=0, file_in_a_loop=self.save, save=self.save, steps=0
        )


# The user has named a time, which should not be overrun by much.
AT_A_DEADLINE = Patience(main_loop=4, any_loop=5, log=2, file_in_a_loop=15, save=30, steps=0)
UNHURRIED = Patience(main_loop=10, any_loop=30, log=10, file_in_a_loop=60, save=300, steps=3)


class SafeMoment:
    """Asks the job's agents to pause at their next step, and waits for its files to be closed.

    The pause protects whatever the job does between steps, even a save to a remote store. Watching
    the files protects a save that runs beside the steps, on a thread or in another process.
    """

    def __init__(self, recording: Path, announce_save: Callable[[str], None]) -> None:
        """`announce_save` is given a file's path, once, if the wait for it becomes long."""
        self._recording = recording
        self._saves = Saves(recording)
        self._announce_save = announce_save
        self._has_announced = False
        self._looked_at = 0.0
        self._looked_at_steps = 0
        self._first_look_at: float | None = None
        self._asked_stems: set[str] = set()
        self._renewals = 0
        self._waiting_since: float | None = None
        self._last_save_at = 0.0
        self._last_step_at = 0.0  # when the number of steps was last seen to change
        self._first_pause_at: float | None = None
        self._last_pause_at = 0.0

    def prepare(self, status: Status, time: float) -> None:
        """Look at the job's files now and then, so that its logs are known when it is to stop."""
        has_begun_steps = status.steps > 0 and self._looked_at_steps == 0
        if has_begun_steps or time - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            self._look(status, time)
            if has_begun_steps or self._first_look_at is None:
                self._first_look_at = time

    def has_come(self, status: Status, time: float, patience: Patience) -> bool:
        """Tell whether to stop the job now. Call it at every poll, since it renews the request."""
        self._look(status, time)
        if self._waiting_since is None:
            self._waiting_since = self._last_save_at = time
            if not self._renewals:  # a file that is opened in answer to SIGTERM is no log
                halfway = ((self._first_look_at or time) + time) / 2
                self._saves.take_for_logs(opened_before=halfway)
        saving = self._saves.in_progress(time)
        if saving:
            self._last_save_at = time
            if (
                time - self._waiting_since >= _SECONDS_BEFORE_ANNOUNCING_A_SAVE
                and not self._has_announced
            ):
                self._has_announced = True
                self._announce_save(saving)
        waited, since_save = time - self._waiting_since, time - self._last_save_at

        # Workers that make no steps are left running, as a step may be waiting for their results.
        progress_by_stream = {
            stem: progress for stem, progress in status.progress_by_stream.items() if progress.steps
        }
        progress_by_stream = progress_by_stream or dict(status.progress_by_stream)
        if any(progress.is_paused for progress in progress_by_stream.values()):
            self._first_pause_at, self._last_pause_at = self._first_pause_at or time, time
        if waited < patience.file_in_a_loop and self._has_paused_a_save(status, time):
            self._withdraw()
            return False
        is_last_chance = waited >= patience.save - patience.any_loop
        self._ask(
            set(progress_by_stream), in_any_loop=since_save >= patience.main_loop or is_last_chance
        )

        if waited >= patience.save:
            return True
        if saving or (waited < patience.log and not self._saves.are_logs_quiet(time)):
            return False
        if all(
            progress.is_paused or progress.needs_no_pause
            for progress in progress_by_stream.values()
        ):
            return True
        if self._first_pause_at is not None:
            return min(time - self._first_pause_at, since_save) >= _SECONDS_FOR_UNPAUSED_PROCESSES
        step_seconds = (status.seconds_of_steps - waited) / max(status.steps, 1)
        return since_save >= max(patience.any_loop, patience.steps * step_seconds)

    def release(self) -> None:
        """Let the paused processes go on, so that they can act on SIGTERM."""
        self._waiting_since = None
        self._withdraw()

    def close(self) -> None:
        pause_requests.remove_all(str(self._recording))

    def _look(self, status: Status, time: float) -> None:
        self._saves.look(status.memory.pids, time)
        if status.steps != self._looked_at_steps:
            self._last_step_at = time
        self._looked_at, self._looked_at_steps = time, status.steps

    def _has_paused_a_save(self, status: Status, time: float) -> bool:
        """Tell whether the job was paused in a loop that writes a file, which is still open.

        A file that stays open from one step to the next is not that loop's, and a job that has
        reached its limit of steps is paused at a step.
        """
        if status.at_step_limit and status.steps:
            return False
        return self._saves.has_open_save_begun_between(
            self._last_step_at, self._last_pause_at, time
        )

    def _withdraw(self) -> None:
        self._first_pause_at = None
        for stem in self._asked_stems:
            pause_requests.write(stem, pause_requests.Request(self._renewals, is_withdrawn=True))

    def _ask(self, stems: set[str], in_any_loop: bool) -> None:
        self._renewals += 1
        self._asked_stems |= stems
        for stem in stems:
            pause_requests.write(stem, pause_requests.Request(self._renewals, in_any_loop))
