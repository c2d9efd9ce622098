"""The state of a job that died, hung or is still running: who held what, and where it was."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tfleak.analysis.accounts.books import Books
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.long_calls import LongCall, describe_work, is_at_work
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import Space
from tfleak.analysis.model.stages import Usage
from tfleak.recording.events import Frame, Frozen, Shortage, Stalled, Thread, UserText
from tfleak.report import HolderRow, Stall, ThreadRow
from tfleak.report.words import MIB, duration

_MOST_HOLDERS, _MOST_THREADS = 5, 12
_LAST_SECONDS = 2


def holders_at_end(job: Job, books: Sequence[Books]) -> list[HolderRow]:
    """Over the processes that lasted to the end."""
    end = max((process.timeline.times[-1] for process in job.processes), default=0)
    stages = {each.space.process: each.stages for each in books if not each.space.pool}
    rows: dict[object, HolderRow] = {}
    for process, space in job.hosts.items():
        if process.stream.progress.surge or process.timeline.times[-1] > end - _LAST_SECONDS:
            for row in _holders(space, stages.get(process, space.stages).values()):
                first = rows.get((row.file, row.line, row.stage), replace(row, bytes=0))
                rows[row.file, row.line, row.stage] = replace(first, bytes=first.bytes + row.bytes)
    large = (row for row in rows.values() if row.bytes >= MIB)
    return sorted(large, key=lambda row: -row.bytes)[:_MOST_HOLDERS]


def _holders(space: Space, stages: Iterable[Usage]) -> Iterator[HolderRow]:
    process = space.process

    def row(frame: Frame, held: float, stage: str | None = None) -> HolderRow:
        file, source = process.places.file(frame), frame.source or None
        return HolderRow(
            file=file,
            line=frame.line,
            source=source,
            stage=stage,
            pid=process.pid,
            bytes=round(held),
        )

    # A job that exits has let go of its functions' variables by its last sample.
    at = -2 if process.has_exited and len(process.timeline.samples) > 1 else -1
    yield from (row(line.frames[0], line.bytes[at]) for line in space.lines)
    if process.stream.progress.surge:
        held, number, file = process.stream.progress.surge
        own = [n for n in space.lines if n.place[1] == number and n.place[0].endswith(file)]
        frame = (
            own[0].frames[0] if own else Frame(UserText(file), number, UserText(""), UserText(""))
        )
        yield row(frame, max(held - sum(line.bytes[at] for line in own), 0))
    for usage in (each for each in stages if each.stage.call.frames):
        yield row(usage.stage.call.frames[0], usage.bytes[at], usage.name)


def find_last_pause(job: Job) -> Stall | LongCall | None:
    """Return the time without progress that had not ended when the recording did, if any."""
    tree, frozen = job.tree, {each.pid: each for each in job.recording.all(Frozen)}
    long_call = None
    for process in sorted(job.leads, key=lambda lead: not lead.phases):
        found = _unended(process, frozen.get(process.pid))
        if found is None:
            continue
        end = max([process.timeline.samples[-1].time, *(whole.time for whole in tree[-1:])])
        seconds, step = round(end - found.since, 1), process.timeline.samples[-1].steps
        if is_at_work(job, process, found):
            description = describe_work(process, found, seconds)
            long_call = long_call or LongCall(seconds=seconds, step=step, description=description)
            continue
        if long_call:
            break  # a launcher, or another rank, is waiting for that process
        threads = [_row(process, thread) for thread in found.threads]
        for worker in (each for each in job.processes if each.lead):
            stuck = _unended(worker, frozen.get(worker.pid))
            threads += (_row(worker, thread) for thread in (stuck.threads[:1] if stuck else ()))
        return Stall(
            seconds=seconds,
            step=step,
            waiting_on=_waited_on(process, found.stages) if isinstance(found, Stalled) else None,
            holds_gil=isinstance(found, Frozen),
            swap_bytes=tree[-1].swap_bytes if tree else None,
            threads=threads[:_MOST_THREADS],
        )
    return long_call


def earlier_stalls(process: Process) -> Iterator[str]:
    samples = process.timeline.samples
    longest = {stalled.since: (at, stalled) for at, stalled in process.timeline.of(Stalled)}
    for at, stalled in sorted(
        longest.values(), key=lambda each: each[1].since - samples[each[0]].time
    )[:1]:
        waited = samples[at].time - stalled.since
        if (
            waited >= process.policy.long_stall
            and 0 < samples[at].steps < samples[-1].steps
            and stalled.threads
            and not (stalled.is_idle and _may_idle(process))
        ):
            stack = ", from ".join(_row(process, stalled.threads[0]).stack)
            yield (
                f"After step {samples[at].steps:,} the job made none for over {duration(waited)},"
                f" in {stack}."
            )


def _unended(process: Process, frozen: Frozen | None) -> Stalled | Frozen | None:
    samples = process.timeline.samples
    if (
        frozen
        and frozen.since >= samples[max(len(samples) - 1 - process.has_exited, 0)].time - 0.01
    ):
        return frozen
    for at, stalled in process.timeline.of(Stalled)[-1:]:
        # A pool waits ten seconds for room before it fails, and the job then ends of that.
        if process.has_exited and any(s >= at for s, _ in process.timeline.of(Shortage)):
            return None
        if stalled.is_idle and _may_idle(process):
            return None
        return None if process.counters.has_advanced(at, len(samples) - 1) else stalled
    return None


def _may_idle(process: Process) -> bool:
    """A loop that trains, or that has an end, is stuck if it waits for ever on a queue."""
    return all(
        last.is_served or not (last.trains or last.epochs or (last.code and last.code.planned))
        for last in process.phases[-1:]
    )


def _row(process: Process, thread: Thread) -> ThreadRow:
    def place(frame: Frame) -> str:
        file = process.places.file(frame).rpartition("-packages/")[2]
        return f"{file.rpartition('/lib/')[2]}:{frame.line} in {frame.function}"

    return ThreadRow(pid=process.pid, name=thread.name, stack=[*map(place, thread.frames)])


def _waited_on(process: Process, holders: Sequence[int]) -> str | None:
    """Each stage waits for the one before, so the first of them is the cause."""
    topology = process.topology
    busy = {topology.holder_nodes[id] for id in holders if id in topology.holder_nodes}
    first = (
        topology.nodes[id]
        for id in sorted(busy)
        if not busy.intersection(n.id for n in topology.upstream(topology.nodes[id]) if n.id != id)
    )
    return " and ".join(dict.fromkeys(map(process.mention, first))) or None
