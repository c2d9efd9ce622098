"""Finds the times when a job made no progress, and where its threads were then."""

from collections.abc import Mapping, Sequence

from tfleak.analysis.model.job import Job
from tfleak.analysis.model.long_calls import LongCall, describe_work, is_at_work
from tfleak.analysis.model.process import Process
from tfleak.recording.events import Frozen, Shortage, Stalled, Thread
from tfleak.report import Stall, ThreadRow
from tfleak.report.words import duration

_MAX_THREADS = 12
_CLOCK_TOLERANCE = 0.01  # seconds, between the supervisor's times and the agent's


def find_last_pause(job: Job) -> Stall | LongCall | None:
    """Return the time without progress that had not ended when the recording did, if any."""
    frozen = {event.pid: event for event in job.recording.all(Frozen)}
    long_call = None
    for process in sorted(job.leads, key=lambda lead: not lead.phases):
        pause = _find_unended_pause(process, frozen.get(process.pid))
        if pause is None:
            continue
        last_sample = process.timeline.samples[-1]
        end_time = max(last_sample.time, job.tree[-1].time) if job.tree else last_sample.time
        seconds = round(end_time - pause.since, 1)

        if is_at_work(job, process, pause):
            if long_call is None:
                description = describe_work(process, pause, seconds)
                long_call = LongCall(
                    seconds=seconds, step=last_sample.steps, description=description
                )
            continue
        if long_call:
            break  # a launcher, or another rank, is waiting for that process

        threads = [_thread_row(process, thread) for thread in pause.threads]
        threads += _threads_of_stuck_workers(job, frozen)
        waiting_on = None
        if isinstance(pause, Stalled):
            waiting_on = _name_blocking_stages(process, pause.stages)
        return Stall(
            seconds=seconds,
            step=last_sample.steps,
            waiting_on=waiting_on,
            holds_gil=isinstance(pause, Frozen),
            swap_bytes=job.tree[-1].swap_bytes if job.tree else None,
            threads=threads[:_MAX_THREADS],
        )
    return long_call


def describe_earlier_stall(process: Process) -> str | None:
    """Return a sentence on the longest stall, if it was long and the job then made more steps."""
    samples = process.timeline.samples
    # A stall is recorded again as it goes on, so keep the last event of each.
    latest = {
        stalled.since: (index, stalled) for index, stalled in process.timeline.indexed(Stalled)
    }
    if not latest:
        return None

    def seconds_waited(event: tuple[int, Stalled]) -> float:
        index, stalled = event
        return samples[index].time - stalled.since

    longest = max(latest.values(), key=seconds_waited)
    index, stalled = longest
    step = samples[index].steps
    is_long = seconds_waited(longest) >= process.policy.long_stall
    was_between_steps = 0 < step < samples[-1].steps
    if not (is_long and was_between_steps and stalled.threads):
        return None
    if _is_harmless_wait(process, stalled):
        return None
    waited = duration(seconds_waited(longest))
    stack = ", from ".join(_thread_row(process, stalled.threads[0]).stack)
    return f"After step {step:,} the job made none for over {waited}, in {stack}."


def _find_unended_pause(process: Process, frozen: Frozen | None) -> Stalled | Frozen | None:
    """Return the pause that a process was still in at its last sample, if any.

    `frozen` is the supervisor's report that the agent could not get the GIL.
    """
    samples = process.timeline.samples
    last_running = samples[-2] if process.has_exited and len(samples) > 1 else samples[-1]
    if frozen and frozen.since >= last_running.time - _CLOCK_TOLERANCE:
        return frozen

    stalls = process.timeline.indexed(Stalled)
    if not stalls:
        return None
    index, stalled = stalls[-1]
    # A pool waits ten seconds for room before it fails, and the job then ends of that.
    ran_out = any(later >= index for later, _ in process.timeline.indexed(Shortage))
    if (process.has_exited and ran_out) or _is_harmless_wait(process, stalled):
        return None
    if process.counters.has_advanced(index, len(samples) - 1):
        return None
    return stalled


def _is_harmless_wait(process: Process, stalled: Stalled) -> bool:
    """Return whether the process was waiting for work, as a server or a queue's consumer may.

    A loop that trains, or that has an end, is stuck if it waits for ever.
    """
    if not stalled.is_idle:
        return False
    if not process.phases or process.phases[-1].is_served:
        return True
    phase = process.phases[-1]
    has_planned_end = phase.code and phase.code.planned
    return not (phase.trains or phase.epochs or has_planned_end)


def _threads_of_stuck_workers(job: Job, frozen: Mapping[int, Frozen]) -> list[ThreadRow]:
    """Return the first thread of each worker process that makes no progress either."""
    rows = []
    for worker in job.processes:
        if worker.lead:
            pause = _find_unended_pause(worker, frozen.get(worker.pid))
            if pause and pause.threads:
                rows.append(_thread_row(worker, pause.threads[0]))
    return rows


def _thread_row(process: Process, thread: Thread) -> ThreadRow:
    stack = []
    for frame in thread.frames:
        # Leave out the folder in which a library is installed.
        file = process.locations.file(frame).rpartition("-packages/")[2].rpartition("/lib/")[2]
        stack.append(f"{file}:{frame.line} in {frame.function}")
    return ThreadRow(pid=process.pid, name=thread.name, stack=stack)


def _name_blocking_stages(process: Process, busy_holders: Sequence[int]) -> str | None:
    """Name the busy stages that have no busy stage before them. The others only wait for those."""
    topology = process.topology
    busy = set()
    for holder in busy_holders:
        if holder in topology.holder_nodes:
            busy.add(topology.holder_nodes[holder])
    names = []
    for node_id in sorted(busy):
        node = topology.nodes[node_id]
        earlier = {other.id for other in topology.upstream(node)} - {node_id}
        if busy.isdisjoint(earlier):
            names.append(process.mention(node))
    return " and ".join(dict.fromkeys(names)) or None
