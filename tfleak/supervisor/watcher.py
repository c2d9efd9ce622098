"""Samples a process tree from outside, with its GPUs and its cgroup."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from tfleak.recording import parts, status_file
from tfleak.recording.events import CgroupSample, Event, GpuSample, TreeSample
from tfleak.recording.writer import StreamWriter, now, pace
from tfleak.supervisor.gpus import Gpus
from tfleak.supervisor.limits import ADDRESS_SPACE, MemoryLimit
from tfleak.supervisor.tree import ProcessTree, TreeMemory
from tfleak.supervisor.watchdog import Watchdog

POLL_SECONDS = 0.05
WARNING_PERCENTS = (80, 90, 95)
# A job that has less than this share of the limit is not warned about others' use of it.
_MIN_SHARE_TO_WARN = 0.2
_MAX_HOLDERS = 5
_MAX_STREAMS_PER_PID = 3  # a process starts another stream each time that it calls exec
# The cgroup is read when the job's size has changed by this share, or after this many seconds.
_CGROUP_MIN_CHANGE = 0.01
_CGROUP_MAX_SECONDS = 1


@dataclass(frozen=True)
class Status:
    """The state of the job at one poll."""

    steps: int
    seconds_of_steps: float  # since the first step
    memory: TreeMemory
    holders: list[tuple[int, str]]  # bytes and label, the largest first
    at_step_limit: bool
    in_use: int  # the bytes that count against the limit, including those of whatever shares it
    limit: int
    percent_reached: int | None  # a warning threshold that has just been passed
    kills_all: bool = False  # at the limit, tfleak dies with the job
    progress_by_stream: Mapping[str, status_file.AgentProgress] = field(default_factory=dict)
    python_pids: frozenset[int] = frozenset()  # the processes that have a status file
    gpus: Sequence[GpuSample | None] = ()  # in the order of the recording's Gpu events


class _Agent(NamedTuple):
    """An agent in the job, with what its status file says."""

    pid: int
    stem: str
    progress: status_file.AgentProgress


class Watcher:
    """Polls a running job, and writes the supervisor's samples."""

    def __init__(
        self,
        job: psutil.Process,
        recording: Path,
        writer: StreamWriter,
        gpus: Gpus,
        limit: MemoryLimit,
    ) -> None:
        self.tree = ProcessTree(job)
        self.began = now()
        self._recording = recording
        self._writer = writer
        self._gpus = gpus
        self._limit = limit
        self._watchdog = Watchdog()
        self._steps_by_pid: dict[int, int] = {}  # of every Python process that has been seen
        self._last_poll_without_steps = 0.0
        self._warned_percent = 0
        self._written_at = 0.0
        self._polled_peak = 0  # the highest reading since the last sample was written
        self._written_kernel_peak = 0
        self._cgroup_due_at = 0.0
        self._bytes_at_cgroup_reading = 0

    def poll(self) -> Status:
        """Measure the job, write a sample if one is due, and return the job's state."""
        memory = self.tree.memory()
        time = round(now(), 4)
        agents = self._find_agents(memory.pids)
        self._steps_by_pid.update((agent.pid, agent.progress.steps) for agent in agents)
        steps = max((agent.progress.steps for agent in agents), default=0)
        if not steps or not self._last_poll_without_steps:
            self._last_poll_without_steps = time

        self._polled_peak = max(self._polled_peak, memory.bytes)
        if memory.bytes and time - self._written_at >= pace(time - self.began, POLL_SECONDS):
            self._write_sample(time, steps, memory, has_agent=bool(agents))
        for agent in agents:
            self._writer.write(*self._watchdog.check(agent.pid, agent.stem, agent.progress, time))

        in_use = self._bytes_against_limit(memory)
        return Status(
            steps=steps,
            seconds_of_steps=time - self._last_poll_without_steps,
            memory=memory,
            holders=_largest_holders(agents),
            at_step_limit=any(agent.progress.at_step_limit for agent in agents),
            in_use=in_use,
            limit=self._limit.bytes,
            percent_reached=self._newly_passed_percent(in_use),
            kills_all=self._limit.kills_all,
            progress_by_stream={agent.stem: agent.progress for agent in agents},
            python_pids=frozenset(agent.pid for agent in agents),
            gpus=self._gpus.latest(time),
        )

    def is_work_left_running(self) -> bool:
        """Tell whether the job's work goes on in the background, now that its command has ended.

        A helper that is left behind, such as TensorBoard, is not the work. The work is the process
        with the most steps or, if none has made any, all the Python processes together.
        """
        if not self._steps_by_pid:
            return False
        living = set(self.tree.memory().pids)
        most_steps = max(self._steps_by_pid.values())
        working = {pid for pid, steps in self._steps_by_pid.items() if steps == most_steps}
        if most_steps:
            return bool(working & living)
        return working <= living

    def _find_agents(self, pids: Sequence[int]) -> list[_Agent]:
        agents = []
        for pid in pids:
            for number in range(_MAX_STREAMS_PER_PID):
                stem = parts.stem_of(str(self._recording), "agent", pid, number)
                if progress := status_file.read(stem + status_file.SUFFIX):
                    agents.append(_Agent(pid, stem, progress))
        return agents

    def _bytes_against_limit(self, memory: TreeMemory) -> int:
        """Return how much of the limit is in use, or 0 if the job's own part of it is small."""
        own = memory.mapped if self._limit.source == ADDRESS_SPACE else memory.lasting
        if own < _MIN_SHARE_TO_WARN * self._limit.bytes:
            return 0
        return self._limit.in_use(own)

    def _newly_passed_percent(self, in_use: int) -> int | None:
        """Return the highest warning threshold that has been passed for the first time."""
        percent = 100 * in_use / self._limit.bytes
        for threshold in reversed(WARNING_PERCENTS):
            if self._warned_percent < threshold <= percent:
                self._warned_percent = threshold
                return threshold
        return None

    def _write_sample(self, time: float, steps: int, memory: TreeMemory, has_agent: bool) -> None:
        """Write a TreeSample, with the readings of the cgroup and the GPUs that are ready."""
        peak = self._polled_peak
        if memory.highest > self._written_kernel_peak:  # it may have come between two polls
            peak = max(peak, memory.highest)
        sample = TreeSample(
            time,
            steps,
            memory.bytes,
            peak,
            len(memory.pids),
            memory.files,
            memory.swapped or None,
            memory.mapped if self._limit.source == ADDRESS_SPACE else None,
        )
        if not has_agent:
            sample.mapped_bytes = memory.all_mapped or None
            sample.writable_bytes = memory.writable or None
        events: list[Event] = [sample]
        if cgroup := self._read_cgroup_if_due(time, memory):
            events.append(cgroup)
        events += self._gpus.sample(time, steps, memory.pids)
        self._writer.write(*events)
        self._written_at = time
        self._polled_peak = 0
        self._written_kernel_peak = memory.highest

    def _read_cgroup_if_due(self, time: float, memory: TreeMemory) -> CgroupSample | None:
        """Read the cgroup, unless the job has kept its size and is far from its limit.

        This costs as much as the rest of a poll. Near the limit, any reading may be the last.
        """
        change = abs(memory.bytes - self._bytes_at_cgroup_reading)
        has_changed = change >= memory.bytes * _CGROUP_MIN_CHANGE
        if not (has_changed or self._warned_percent or time >= self._cgroup_due_at):
            return None
        cgroup = self._limit.sample()
        if cgroup:
            self._bytes_at_cgroup_reading = memory.bytes
            self._cgroup_due_at = time + _CGROUP_MAX_SECONDS
        return cgroup


def _largest_holders(agents: Sequence[_Agent]) -> list[tuple[int, str]]:
    """Return the largest holders over all processes. Workers share lines, so those are summed."""
    totals: dict[str, int] = {}
    for agent in agents:
        for label, size in _holder_sizes(agent.progress).items():
            totals[label] = totals.get(label, 0) + size
    return sorted(((size, label) for label, size in totals.items()), reverse=True)[:_MAX_HOLDERS]


def _holder_sizes(progress: status_file.AgentProgress) -> dict[str, int]:
    """Map one process's labels to their bytes. A surge is newer, so it replaces its line's size."""
    sizes = {label: size for size, label in progress.holders}
    if progress.surge:
        size, line, file = progress.surge
        place = f"{os.path.basename(file)}:{line}"
        label = next((label for label in sizes if label.split()[0] == place), place)
        sizes[label] = size
    return sizes
