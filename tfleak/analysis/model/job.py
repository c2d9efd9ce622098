"""Models the whole job: its processes, which of them work for which, and how it ended."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tfleak.analysis.model import searches, serving
from tfleak.analysis.model.counters import Counters
from tfleak.analysis.model.devices import DevicePool, NvmlReadings, find_pools
from tfleak.analysis.model.lines import LocationFormatter
from tfleak.analysis.model.phases import Phase, by_the_clock, find_phases
from tfleak.analysis.model.process import Process, was_injected
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.model.timeline import Timeline
from tfleak.analysis.policy import Policy
from tfleak.recording import events as e
from tfleak.recording.events import (
    FORMAT_VERSION,
    GpuSample,
    Launch,
    Opened,
    Pool,
    Sample,
    Symbol,
    TreeSample,
)
from tfleak.recording.streams import Recording, Stream

# All address space is used in place of its writable part if it gained this many times as much.
_TOTAL_MAPPED_FACTOR = 2


@dataclass(frozen=True, eq=False)
class Job:
    """The root of the model: one recording's processes and memory spaces, built on first use."""

    recording: Recording
    policy: Policy

    @cached_property
    def launch(self) -> Launch | None:
        return self.recording.launch

    @cached_property
    def tree(self) -> list[TreeSample]:
        """Return the supervisor's samples of the job's whole process tree."""
        return self.recording.all(TreeSample)

    @cached_property
    def nvml(self) -> NvmlReadings:
        readings = defaultdict(list)
        for reading in self.recording.all(GpuSample):
            readings[reading.index].append(reading)
        return NvmlReadings(self.recording.all(e.Gpu), readings, self.is_attached)

    @cached_property
    def processes(self) -> list[Process]:
        """Return the processes that an agent sampled, parents first."""
        agents = self.recording.agents
        locations = LocationFormatter(
            self.launch.directory if self.launch else None, _frames(self.recording)
        )
        parents = {stream.opened.pid: stream.opened.parent_pid for stream in agents}
        by_pid: dict[int, Process] = {}
        processes = []
        for stream in agents:
            if not stream.last(Sample):
                continue
            ancestor_pids = _ancestors(stream.opened.pid, parents)
            ancestors = [by_pid[pid] for pid in ancestor_pids if pid in by_pid]
            process = self._build_process(stream, ancestors, locations)
            processes.append(process)
            by_pid[stream.opened.pid] = process
        return processes

    @cached_property
    def leads(self) -> list[Process]:
        """Return the processes that are not workers of another."""
        return [process for process in self.processes if not process.lead]

    @cached_property
    def host_spaces(self) -> dict[Process, MemorySpace]:
        """Map each process to its RAM."""
        return {process: MemorySpace(process) for process in self.processes}

    @cached_property
    def gpu_spaces(self) -> list[MemorySpace]:
        """Return a space for each pool that any process has on a GPU."""
        return [
            MemorySpace(process, pool)
            for process in self.processes
            for pool in find_pools(process.timeline, self.nvml, process.environment)
        ]

    @cached_property
    def from_outside(self) -> list[MemorySpace]:
        """Return the host and GPU spaces that the supervisor saw, if the job had no agent."""
        if self.processes:
            return []
        return _spaces_without_agent(self.launch, self.tree, self.nvml, self.policy)

    @property
    def is_attached(self) -> bool:
        return bool(self.launch and self.launch.attached)

    @cached_property
    def phase_policy(self) -> Policy:
        """Return the policy for phases, in which late growth counts if memory then ran out.

        A job can be healthy for hours, and then leak until it dies.
        """
        died = self.ran_out or bool(self.recording.all(e.Shortage))
        return replace(self.policy, shortest_onset=0) if died else self.policy

    @cached_property
    def ran_out(self) -> bool:
        """Return whether the job certainly or probably ran out of host memory."""
        ended = self.recording.last(e.Ended)
        if any(event.exception == "MemoryError" for event in self.recording.all(e.Exit)):
            return True
        if ended and (ended.end == "oom-killed" or ended.limit == "memory"):
            return True
        if ended and ended.oom_kill and ended.exit_code:  # one of its workers was killed
            return True
        if self.recording.is_growing or (ended and ended.end != "signal"):
            return False
        # A scheduler's kill looks like any other, so go by how near the job was to its limit.
        limit = self.launch.limit_bytes if self.launch else None
        if not limit or not self.tree:
            return False
        unreclaimable = self.tree[-1].peak_bytes - (self.tree[-1].file_bytes or 0)
        return unreclaimable >= self.policy.at_the_limit * limit

    @cached_property
    def _symbols(self) -> list[Symbol]:
        return self.recording.all(Symbol)

    def _build_process(
        self, stream: Stream, ancestors: Sequence[Process], locations: LocationFormatter
    ) -> Process:
        """Build the model of one process. `ancestors` has the nearest first."""
        timeline = Timeline(stream, () if ancestors else self.tree)
        counters = Counters(timeline)
        phases = find_phases(counters, self.phase_policy)
        lead = _find_lead(counters, phases, ancestors)
        is_injected = was_injected(self.launch)
        searched = searches.with_searches_as_phases(counters, phases, is_injected)
        has_search = searched is not timeline
        if has_search:
            timeline, counters = searched, Counters(searched)
            phases = find_phases(counters, self.phase_policy)
            lead = None
        if not (lead or has_search) or serving.has_requests(timeline):
            served = serving.with_handlers_as_steps(counters, phases, self.policy, is_injected)
            if served is not timeline:
                timeline, counters = served, Counters(served)
                phases = find_phases(counters, self.phase_policy)
                lead = None
        return Process(
            stream=stream,
            timeline=timeline,
            counters=counters,
            phases=phases,
            locations=locations,
            launch=self.launch,
            policy=self.policy,
            inherited=_inherited_bytes(stream, timeline, ancestors[0]) if ancestors else {},
            lead=lead,
            symbols=self._symbols,
        )


def _find_lead(
    counters: Counters, phases: Sequence[Phase], ancestors: Sequence[Process]
) -> Process | None:
    """Return the ancestor that a process is a worker of, or None if it is judged by itself.

    A child that makes no steps is a worker, unless it has a loop and its lead only waits for it.
    """
    if counters.steps.series[-1]:
        return None
    for ancestor in ancestors:
        if ancestor.lead or not _has_long_phase(ancestor.phases):
            continue
        has_steps = ancestor.counters.steps.series[-1] > 0
        is_idle = not has_steps and _only_waits(ancestor, counters.timeline)
        if is_idle and _has_long_phase(phases):
            return None
        return ancestor
    return None


def _has_long_phase(phases: Sequence[Phase]) -> bool:
    return any(phase.long_enough for phase in phases)


def _only_waits(parent: Process, child: Timeline) -> bool:
    """Return whether a parent only polls, or makes at most one iteration, while a child lives."""
    if any(phase.axes[-1].unit == "second" for phase in parent.phases):
        return True

    def iterations_by(time: float) -> int:
        index = max(bisect_right(parent.timeline.times, time) - 1, 0)
        counters = parent.counters
        return counters.outer_iterations.counts[index] + counters.inner_iterations.counts[index]

    return iterations_by(child.times[-1]) - iterations_by(child.times[0]) <= 1


def _inherited_bytes(stream: Stream, timeline: Timeline, parent: Process) -> dict[int, float]:
    """Map each line that a forked child inherited to the bytes that it held in the parent.

    The child records those lines under their old ids, before its first sample.
    """
    fork_sample = bisect_right(parent.timeline.times, stream.opened.time) - 1
    parent_holdings = parent.timeline.holdings_on("host")
    inherited: dict[int, float] = {}
    for event in stream.events[: stream.events.index(timeline.samples[0])]:
        if isinstance(event, e.Line) and event.id in parent_holdings:
            changes = parent_holdings[event.id]
            before_fork = bisect_right(changes, fork_sample, key=lambda change: change[0])
            if before_fork:
                _, holding = changes[before_fork - 1]
                inherited[event.id] = holding.bytes
    return inherited


def _frames(recording: Recording) -> Iterator[e.Frame]:
    """Yield the frames of the user's code that a report may show."""
    for event in (event for stream in recording.agents for event in stream.events):
        if isinstance(event, (e.Stage, e.Consumer)):
            yield from event.call.frames
        elif isinstance(event, e.Line):
            yield from event.frames
        elif isinstance(event, e.Activity):
            yield from filter(None, [event.written, *event.frames])
        elif isinstance(event, (e.Phase, e.Handler)):
            yield event.frame


def _ancestors(pid: int, parents: dict[int, int]) -> Iterator[int]:
    """Yield the pids of a process's ancestors, nearest first."""
    seen = {pid}
    while pid in parents and parents[pid] not in seen:
        pid = parents[pid]
        seen.add(pid)
        yield pid


def _spaces_without_agent(
    launch: Launch | None, tree: Sequence[TreeSample], nvml: NvmlReadings, policy: Policy
) -> list[MemorySpace]:
    """Return the spaces of a job that has no agent, from what the supervisor saw of it."""
    tree = [reading for reading in tree if reading.bytes]
    if not tree:
        return []
    samples = []
    for reading, mapped in zip(tree, _address_space(tree), strict=True):
        anonymous = reading.bytes - (reading.file_bytes or 0)
        samples.append(
            Sample(
                reading.time, reading.steps, rss=reading.bytes, anonymous=anonymous, mapped=mapped
            )
        )
    pid = launch.attached if launch and launch.attached else 0
    stream = Stream(Opened(FORMAT_VERSION, "supervisor", pid, 0, samples[0].time), [*samples])
    timeline = Timeline(stream)
    phases = [by_the_clock(timeline, policy)]
    process = Process(
        stream,
        timeline,
        Counters(timeline),
        phases,
        LocationFormatter(None, []),
        launch,
        policy,
        {},
    )
    found = [MemorySpace(process)]
    for gpu in nvml.gpus:
        readings = [sample for sample in nvml.readings[gpu.index] if sample.process_bytes]
        if readings:
            found.append(MemorySpace(process, DevicePool("", gpu, _pool_states(readings, samples))))
    return found


def _pool_states(readings: Sequence[GpuSample], samples: Sequence[Sample]) -> list[Pool]:
    """Return a pool state for each sample, from NVML's next reading or else its last."""
    times = [reading.time for reading in readings]
    states = []
    for sample in samples:
        reading = readings[min(bisect_left(times, sample.time), len(readings) - 1)]
        states.append(Pool("", reading.process_bytes or 0, reading.device_bytes or 0))
    return states


def _address_space(tree: Sequence[TreeSample]) -> list[int | None]:
    """Return the job's writable address space, or all of it where that grew far more.

    A leak in a thread's malloc arena shows only in the writable part, because the arena was
    reserved whole. A leak of shared mappings shows only in the total.
    """
    writable = [reading.writable_bytes for reading in tree]
    total = [reading.mapped_bytes for reading in tree]

    def gain(series: list[int | None]) -> int:
        return (series[-1] or 0) - (series[0] or 0)

    is_total_larger = gain(total) > _TOTAL_MAPPED_FACTOR * max(gain(writable), 0)
    return total if is_total_larger else writable
