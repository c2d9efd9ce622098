"""Samples a process tree from outside, with its GPUs and its cgroup."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tfleak.recording import status_file
from tfleak.recording.events import TreeSample
from tfleak.recording.writer import StreamWriter, now, pace
from tfleak.supervisor.gpus import Gpus
from tfleak.supervisor.limits import ADDRESS_SPACE, MemoryLimit
from tfleak.supervisor.tree import ProcessTree, TreeMemory
from tfleak.supervisor.watchdog import Watchdog

POLL_SECONDS = 0.05
_THRESHOLDS = (80, 90, 95)
_LEAST_SHARE_TO_WARN = 0.2
_MOST_HOLDERS = 5
_SMALLEST_CHANGE = 0.01


@dataclass(frozen=True)
class Status:
    steps: int
    seconds_of_steps: float  # since the first
    memory: TreeMemory
    holders: list[tuple[int, str]]  # the largest first
    at_step_limit: bool
    in_use: int  # of the limit, by whatever shares it
    limit: int
    percent_reached: int | None  # a threshold that has just been passed
    kills_all: bool = False  # at the limit, tfleak dies with the job
    progress_by_stream: Mapping[str, status_file.Progress] = field(default_factory=dict)
    python_pids: frozenset[int] = frozenset()  # the processes that have a status file


class Watcher:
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
        self._written = self._before_steps = self._cgroup_due = 0.0
        self._peak = self._highest = self._warned = self._bytes_at_cgroup = 0

    def poll(self) -> Status:
        memory, time = self.tree.memory(), round(now(), 4)
        statuses = self._read_status_files(memory.pids)
        self._steps_by_pid.update((pid, progress.steps) for pid, _, progress in statuses)
        steps = max((progress.steps for _, _, progress in statuses), default=0)
        self._before_steps = (steps and self._before_steps) or time
        self._record(time, steps, memory, has_agent=bool(statuses))
        for found in statuses:
            self._writer.write(*self._watchdog.check(*found, time))
        own = memory.mapped if self._limit.source == ADDRESS_SPACE else memory.lasting
        in_use = self._limit.in_use(own) if own >= _LEAST_SHARE_TO_WARN * self._limit.bytes else 0
        passed = [p for p in _THRESHOLDS if self._warned < p <= 100 * in_use / self._limit.bytes]
        self._warned = max([self._warned, *passed])
        return Status(
            steps=steps,
            seconds_of_steps=time - self._before_steps,
            memory=memory,
            holders=_holders([progress for _, _, progress in statuses]),
            at_step_limit=any(progress.at_step_limit for _, _, progress in statuses),
            in_use=in_use,
            limit=self._limit.bytes,
            percent_reached=max(passed, default=None),
            kills_all=self._limit.kills_all,
            progress_by_stream={stem: progress for _, stem, progress in statuses},
            python_pids=frozenset(pid for pid, _, _ in statuses),
        )

    def is_work_left_running(self) -> bool:
        """Tell whether the job's work goes on in the background, now that its command has ended.

        A helper that is left behind, such as TensorBoard, is not the work. The work is the process
        with the most steps or, if none has made any, all the Python processes together.
        """
        if not self._steps_by_pid:
            return False
        living = set(self.tree.memory().pids)
        most = max(self._steps_by_pid.values())
        working = {pid for pid, steps in self._steps_by_pid.items() if steps == most}
        return bool(working & living) if most else working <= living

    def _read_status_files(
        self, pids: Sequence[int]
    ) -> list[tuple[int, str, status_file.Progress]]:
        # A pid has a second stream only after an exec.
        stems = [(p, f"{self._recording}{os.sep}agent-{p}-{n}") for p in pids for n in range(3)]
        return [
            (p, stem, found)
            for p, stem in stems
            if (found := status_file.read(stem + status_file.SUFFIX))
        ]

    def _record(self, time: float, steps: int, memory: TreeMemory, has_agent: bool) -> None:
        self._peak = max(self._peak, memory.bytes)
        if memory.bytes and time - self._written >= pace(time - self.began, POLL_SECONDS):
            peak = max(self._peak, memory.highest if memory.highest > self._highest else 0)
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
            # It costs as much as all the rest, and says little new of a job that keeps its size,
            # unless the job is so near its limit that any reading may be the last.
            has_moved = abs(memory.bytes - self._bytes_at_cgroup) >= memory.bytes * _SMALLEST_CHANGE
            is_due = has_moved or self._warned or time >= self._cgroup_due
            cgroup = self._limit.sample() if is_due else None
            if cgroup:
                self._bytes_at_cgroup, self._cgroup_due = memory.bytes, time + 1
            self._writer.write(
                sample, *filter(None, [cgroup]), *self._gpus.sample(time, steps, memory.pids)
            )
            self._written, self._peak, self._highest = time, 0, memory.highest


def _holders(statuses: Sequence[status_file.Progress]) -> list[tuple[int, str]]:
    """Workers hold their memory at the same lines, so those are added up."""
    sizes: dict[str, int] = {}
    for progress in statuses:
        own = {label: size for size, label in progress.holders}
        if progress.surge:
            size, line, file = progress.surge
            place = f"{os.path.basename(file)}:{line}"
            own[next((label for label in own if label.split()[0] == place), place)] = size
        for label, size in own.items():
            sizes[label] = sizes.get(label, 0) + size
    return sorted(((size, label) for label, size in sizes.items()), reverse=True)[:_MOST_HOLDERS]
