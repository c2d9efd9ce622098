"""Decides when the recording of a running job is worth analysing, and whether there is room to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tfleak.report.words import MIB
from tfleak.session.background import Cost
from tfleak.supervisor.limits import ADDRESS_SPACE, SLURM, SLURM_TASK, MemoryLimit
from tfleak.supervisor.watcher import Status

# Memory is level while it reaches no new high by this much. Allocators wander by less.
_MIN_RISE_BYTES = 16 * MIB
# An analysis is urgent once the job has used up this share of the room that it had at the last one.
_URGENT_SHARE_OF_ROOM = 0.2
_URGENT_CPU_SHARE = 0.2
_MAX_START_UP_SECONDS = 10  # what a job without steps gains until then is taken for its imports
# Any job may grow in this share of the wait for the first analysis, and in its first steps.
_WARM_UP_SHARE = 0.75
_WARM_UP_SECONDS_OF_STEPS = 10
_FIRST_ANALYSIS_BYTES = 64 * MIB  # about 50 MiB were measured, half of them shared with tfleak
_ROOM_FACTOR = 2  # an analysis begins only with room for this many of its size


@dataclass(frozen=True)
class Pace:
    """How often to analyse. The shares are of one core, by the CPU time of the last analysis."""

    first_seconds: float
    first_seconds_while_level: float
    min_pause_seconds: float
    cpu_share: float
    cpu_share_while_level: float


THRIFTY = Pace(
    first_seconds=20,
    first_seconds_while_level=60,
    min_pause_seconds=30,
    cpu_share=0.01,
    cpu_share_while_level=0.0025,
)
# For metrics, which someone is watching.
EAGER = Pace(
    first_seconds=3,
    first_seconds_while_level=3,
    min_pause_seconds=5,
    cpu_share=0.06,
    cpu_share_while_level=0.02,
)


class Schedule:
    """Says when an analysis is due: at the given pace, and sooner if the job races to a limit.

    Urgent analyses are few, because each needs a new high that takes a share of the room left.
    """

    def __init__(self, pace: Pace, began: float, limits: Sequence[int]) -> None:
        """`limits` are the sizes at which the job would be in trouble."""
        self._pace = pace
        self._began = began
        self._limits = limits
        self._peak = 0
        self._peak_at_last_analysis: int | None = None  # or at the end of the job's start-up
        self._peak_after_warm_up = 0

    def is_due(self, status: Status, now: float, last: Cost | None, is_leaking: bool) -> bool:
        """Return whether to analyse now. `is_leaking` is what the last analysis found."""
        self._peak = max(self._peak, status.memory.bytes)
        has_started = status.steps or now - self._began >= _MAX_START_UP_SECONDS
        if has_started and self._peak_at_last_analysis is None:
            self._peak_at_last_analysis = self._peak
        if last is None:
            return self._is_urgent() or self._is_first_due(status, now - self._began)

        pause = now - last.ended_at
        if self._is_urgent():
            return pause >= last.cpu_seconds / _URGENT_CPU_SHARE
        share = self._pace.cpu_share_while_level
        if is_leaking or self._rise() >= _MIN_RISE_BYTES:
            share = self._pace.cpu_share
        return pause >= max(self._pace.min_pause_seconds, last.cpu_seconds / share)

    def note_analysis(self) -> None:
        """Note that an analysis has begun."""
        self._peak_at_last_analysis = self._peak

    def _is_first_due(self, status: Status, elapsed: float) -> bool:
        """Return whether to make the first analysis, which waits longer if memory is level."""
        is_in_first_steps = status.steps and status.seconds_of_steps <= _WARM_UP_SECONDS_OF_STEPS
        if is_in_first_steps or elapsed <= _WARM_UP_SHARE * self._pace.first_seconds:
            self._peak_after_warm_up = self._peak
        if self._peak - self._peak_after_warm_up >= _MIN_RISE_BYTES:
            return elapsed >= self._pace.first_seconds
        return elapsed >= self._pace.first_seconds_while_level

    def _rise(self) -> int:
        if self._peak_at_last_analysis is None:
            return 0
        return self._peak - self._peak_at_last_analysis

    def _is_urgent(self) -> bool:
        rise = self._rise()
        before = self._peak - rise
        room = min((limit - before for limit in self._limits if limit > before), default=math.inf)
        return rise >= max(_URGENT_SHARE_OF_ROOM * room, _MIN_RISE_BYTES)


class Headroom:
    """Tells whether an analysis fits beside the job, under the limit that tfleak lives under."""

    def __init__(self, limit: MemoryLimit, ranks_on_node: int) -> None:
        self._limit = limit
        self._ranks = ranks_on_node  # they may all analyse, or peak, at the same moment
        self._analysis_bytes = _FIRST_ANALYSIS_BYTES
        self._job_bytes = 0
        self._job_peak = 0

    def update(self, status: Status, last: Cost | None) -> None:
        memory = status.memory
        # The kernel drops mapped files before it kills, but Slurm's polling counts them.
        droppable = 0 if self._limit.source in (SLURM, SLURM_TASK) else memory.files or 0
        self._job_bytes = memory.bytes - droppable
        self._job_peak = max(self._job_peak, self._job_bytes, memory.highest - droppable)
        if last:
            self._analysis_bytes = max(_FIRST_ANALYSIS_BYTES, last.peak_bytes)

    def allows_an_analysis(self) -> bool:
        return self._room_for_each_rank() >= _ROOM_FACTOR * self._analysis_bytes

    def is_running_out(self) -> bool:
        """Return whether an analysis that has begun must give its memory back."""
        return self._room_for_each_rank() < _FIRST_ANALYSIS_BYTES

    def _room_for_each_rank(self) -> float:
        """Return the bytes that would be free if the job went back to its peak."""
        if self._limit.source == ADDRESS_SPACE:  # each process has its own
            return math.inf
        free = self._limit.bytes - self._limit.in_use(self._job_bytes * self._ranks)
        return free / self._ranks - (self._job_peak - self._job_bytes)
