"""The whole job: its processes, which of them work for which, and how it ended."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tfleak.analysis.model import attached, serving
from tfleak.analysis.model.devices import Cards, find_pools
from tfleak.analysis.model.phases import find_phases
from tfleak.analysis.model.places import Places
from tfleak.analysis.model.process import Process, was_injected
from tfleak.analysis.model.space import Space
from tfleak.analysis.model.timeline import Timeline
from tfleak.analysis.policy import Policy
from tfleak.recording import events as e
from tfleak.recording.events import Symbol
from tfleak.recording.streams import Recording, Stream


@dataclass(frozen=True, eq=False)
class Job:
    recording: Recording
    policy: Policy

    @cached_property
    def launch(self) -> e.Launch | None:
        return self.recording.launch

    @cached_property
    def tree(self) -> list[e.TreeSample]:
        return self.recording.all(e.TreeSample)

    @cached_property
    def cards(self) -> Cards:
        readings = defaultdict(list)
        for reading in self.recording.all(e.GpuSample):
            readings[reading.index].append(reading)
        return Cards(self.recording.all(e.Gpu), readings, self.is_attached)

    @cached_property
    def processes(self) -> list[Process]:
        """Those that an agent watched, parents first."""
        places = Places(self.launch.directory if self.launch else None, _frames(self.recording))
        parents = {each.opened.pid: each.opened.parent_pid for each in self.recording.agents}
        found: dict[int, Process] = {}
        processes = []
        for stream in (each for each in self.recording.agents if each.last(e.Sample)):
            above = [found[pid] for pid in _ancestors(stream.opened.pid, parents) if pid in found]
            processes.append(self._process(stream, above, places))
            found[stream.opened.pid] = processes[-1]
        return processes

    @cached_property
    def leads(self) -> list[Process]:
        return [process for process in self.processes if not process.lead]

    @cached_property
    def hosts(self) -> dict[Process, Space]:
        return {process: Space(process) for process in self.processes}

    @cached_property
    def gpus(self) -> list[Space]:
        return [
            Space(process, pool)
            for process in self.processes
            for pool in find_pools(process.timeline, self.cards, process.variables)
        ]

    @cached_property
    def from_outside(self) -> list[Space]:
        """The host's and the GPUs', where no agent was inside the job."""
        if self.processes:
            return []
        return attached.spaces(self.launch, self.tree, self.cards, self.policy)

    @property
    def is_attached(self) -> bool:
        return bool(self.launch and self.launch.attached)

    @cached_property
    def phase_policy(self) -> Policy:
        """A job can be well for hours, and then leak until it dies."""
        died = self.ran_out or bool(self.recording.all(e.Shortage))
        return replace(self.policy, shortest_onset=0) if died else self.policy

    @cached_property
    def ran_out(self) -> bool:
        """Of host memory: for certain or, as a scheduler's kill looks like any other, likely."""
        ended = self.recording.last(e.Ended)
        if any(each.exception == "MemoryError" for each in self.recording.all(e.Exit)):
            return True
        if ended and (ended.end == "oom-killed" or ended.limit == "memory"):
            return True
        if ended and ended.oom_kill and ended.exit_code:  # one of its workers was killed
            return True
        limit = self.launch.limit_bytes if self.launch else None
        if (
            self.recording.is_growing
            or (ended and ended.end != "signal")
            or not (limit and self.tree)
        ):
            return False
        lasting = self.tree[-1].peak_bytes - (self.tree[-1].file_bytes or 0)
        return lasting >= self.policy.at_the_limit * limit

    @cached_property
    def _symbols(self) -> list[Symbol]:
        return self.recording.all(Symbol)

    def _process(self, stream: Stream, above: Sequence[Process], places: Places) -> Process:
        """A child with no steps of its own is a worker, unless it has the better rhythm."""
        timeline = Timeline(stream, () if above else self.tree)
        phases = find_phases(timeline, self.phase_policy)
        paced = (p for p in above if not p.lead and any(each.long_enough for each in p.phases))
        lead = None if timeline.samples[-1].steps else next(paced, None)
        if lead and not lead.timeline.samples[-1].steps and _runs_alone(timeline, lead):
            lead = None if any(phase.long_enough for phase in phases) else lead
        if not lead or serving.has_requests(timeline):
            is_injected = was_injected(self.launch)
            served = serving.with_handlers_as_steps(timeline, phases, self.policy, is_injected)
            if served is not timeline:
                timeline, phases, lead = served, find_phases(served, self.phase_policy), None
        inherited = _inherited(stream, timeline, above[0]) if above else {}
        return Process(
            stream,
            timeline,
            phases,
            places,
            self.launch,
            self.policy,
            inherited,
            lead,
            self._symbols,
        )


def _runs_alone(child: Timeline, lead: Process) -> bool:
    """Its parent only waits or polls, and counts no rounds while it lives."""
    ends = (bisect_right(lead.timeline.times, child.times[end]) - 1 for end in (0, -1))
    first, last = (lead.timeline.samples[max(at, 0)] for at in ends)
    polls = any(phase.axes[-1].unit == "second" for phase in lead.phases)
    return polls or last.rounds - first.rounds + last.inner_rounds - first.inner_rounds <= 1


def _inherited(stream: Stream, timeline: Timeline, parent: Process) -> dict[int, float]:
    """A fork carries its parent's lines over under the same ids, ahead of its first sample."""
    born = bisect_right(parent.timeline.times, stream.opened.time) - 1
    theirs = parent.timeline.holdings_on("host")
    early = stream.events[: stream.events.index(timeline.samples[0])]
    return {
        line.id: theirs[line.id][at - 1][1].bytes
        for line in early
        if isinstance(line, e.Line) and line.id in theirs
        if (at := bisect_right(theirs[line.id], born, key=lambda change: change[0]))
    }


def _frames(recording: Recording) -> Iterator[e.Frame]:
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
    seen = {pid}
    while (pid := parents.get(pid, pid)) not in seen:
        seen.add(pid)
        yield pid
