"""Builds the report's tables of holders: the stages, the lines, and the largest at the end."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.libraries import innermost_location
from tfleak.analysis.model.lines import Place, find_spikes, place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.model.stages import Pipeline, StageUsage, feeding_stages
from tfleak.recording.events import Frame, UserText
from tfleak.report import HolderRow, LineRow, StageRow, Verdict
from tfleak.report.words import MIB

_MAX_LINES = 20  # for each process
_MAX_LAST_HOLDERS = 5
_MIN_LISTED_BYTES = MIB
# A process lasted to the end if its last sample is within this many seconds of the job's.
_LAST_SECONDS = 2


def leaking_accounts(judgements: Sequence[Judgement]) -> set[Account]:
    """Return the accounts that are part of a leak, and have themselves risen."""
    leaking: set[Account] = set()
    for judgement in judgements:
        for group in judgement.findings:
            if group.verdict is Verdict.LEAK:
                accounts = [claim.case.account for claim in group.claims]
                leaking.update(account for account in accounts if account.shape.has_risen)
    return leaking


def stage_rows(host: Judgement, judgements: Sequence[Judgement]) -> Iterator[StageRow]:
    """Yield a row for each stage of `host`'s process, on the device where it holds the most."""
    process = host.breakdown.space.process
    own = [judgement for judgement in judgements if judgement.breakdown.space.process is process]
    leaking_stages = set()
    for account in leaking_accounts(own):
        if account.stage and not account.is_worker:
            leaking_stages.add(account.stage.stage.id)

    devices = [judgement.breakdown for judgement in own]
    for pipeline in host.breakdown.space.pipelines:
        for position, usage in enumerate(pipeline.usages):
            row = _stage_row(pipeline, position, devices)
            if usage.stage.id in leaking_stages:
                # It has outgrown whatever bound its arguments seem to give it.
                row = replace(
                    row, grows=True, bound="none", capacity_elements=None, ceiling_bytes=None
                )
            yield row


def _stage_row(pipeline: Pipeline, position: int, devices: Sequence[Breakdown]) -> StageRow:
    """Return the row of a pipeline's stage, from the device where it is largest."""
    stage_id = pipeline.usages[position].stage.id
    fullest = max(devices, key=lambda breakdown: breakdown.stages[stage_id].peak)
    usage, process, pool = fullest.stages[stage_id], fullest.space.process, fullest.space.pool
    frame = usage.frame

    if usage.stage.added_by_tensorflow and position:  # it comes after the stages that it merged
        inputs = [pipeline.usages[position - 1].stage.id]
    else:
        inputs = feeding_stages(process.topology, stage_id)
    outer = process.topology.outer(usage.node)
    return StageRow(
        pipeline=pipeline.label,
        name=usage.name,
        file=process.locations.file(frame) if frame else None,
        line=frame.line if frame else None,
        source=frame.source if frame else None,
        pid=process.pid,
        added_by=usage.added_by,
        library_line=innermost_location(usage.stage.call) if frame else None,
        peak_bytes=usage.peak if usage.known else None,
        peak_elements=usage.peak_elements,
        capacity_elements=usage.capacity.elements if usage.capacity else None,
        ceiling_bytes=usage.ceiling,
        bound=usage.bound,
        method=usage.method,
        grows=False,
        id=stage_id,
        inputs=inputs,
        inside=outer.stage if outer and outer.stage != stage_id else None,
        device=pool.label if pool else "host",
    )


def line_rows(job: Job, judgements: Sequence[Judgement]) -> list[LineRow]:
    """Return each process's largest lines. A line's row sums all the call paths that reach it."""
    by_line: dict[Process, dict[Place, list[Account]]] = {process: {} for process in job.processes}
    for judgement in judgements:
        for account in judgement.breakdown.accounts:
            if account.line:
                by_line[account.space.process].setdefault(account.line.place, []).append(account)

    leaking = leaking_accounts(judgements)
    # A spike may be an array that was never written, and so took less RAM than its size.
    job_peak = max((sample.peak_bytes for sample in job.tree), default=math.inf)
    table = []
    for process, lines in by_line.items():
        rows: dict[Place, LineRow] = {}
        for place, accounts in lines.items():
            peak = max(process.timeline.total(account.bytes_at_own_samples for account in accounts))
            largest_path = max(accounts, key=lambda account: account.peak).line
            assert largest_path
            grows = not leaking.isdisjoint(accounts)
            rows[place] = _line_row(process, largest_path.frames, peak, grows)
        for frames, spike in find_spikes(process.timeline, process.inherited):
            place = place_of(frames[0])
            row = rows.get(place) or _line_row(process, frames, 0, grows=False)
            rows[place] = replace(row, peak_bytes=max(row.peak_bytes, round(min(spike, job_peak))))
        listed = [row for row in rows.values() if row.peak_bytes >= _MIN_LISTED_BYTES]
        listed.sort(key=lambda row: -row.peak_bytes)
        table += listed[:_MAX_LINES]
    return table


def _line_row(process: Process, frames: list[Frame], peak: float, grows: bool) -> LineRow:
    return LineRow(
        file=process.locations.file(frames[0]),
        line=frames[0].line,
        source=frames[0].source,
        called_from=process.locations.callers(frames),
        pid=process.pid,
        peak_bytes=round(peak),
        grows=grows,
    )


def holders_at_end(job: Job, breakdowns: Sequence[Breakdown]) -> list[HolderRow]:
    """Return the largest holders in RAM, summed over the processes that lasted to the end."""
    end_time = max((process.timeline.times[-1] for process in job.processes), default=0)
    host_breakdowns = {
        breakdown.space.process: breakdown for breakdown in breakdowns if not breakdown.space.pool
    }
    replaced = _replaced_processes(job)
    merged: dict[object, HolderRow] = {}
    for process, space in job.host_spaces.items():
        has_lasted = process.timeline.times[-1] > end_time - _LAST_SECONDS
        if process in replaced or not (has_lasted or process.stream.progress.surge):
            continue
        stages = host_breakdowns[process].stages if process in host_breakdowns else space.stages
        for row in _last_holders_in(space, stages.values()):
            key = (row.file, row.line, row.stage)
            if key in merged:
                merged[key] = replace(merged[key], bytes=merged[key].bytes + row.bytes)
            else:
                merged[key] = row
    rows = [row for row in merged.values() if row.bytes >= _MIN_LISTED_BYTES]
    rows.sort(key=lambda row: -row.bytes)
    return rows[:_MAX_LAST_HOLDERS]


def _replaced_processes(job: Job) -> set[Process]:
    """Return the processes whose parent started another after their last sample, as a pool does."""
    latest_start: dict[int, float] = {}  # by the parent's pid
    for process in job.processes:
        opened = process.stream.opened
        latest_start[opened.parent_pid] = max(opened.time, latest_start.get(opened.parent_pid, 0))
    return {
        process
        for process in job.processes
        if process.timeline.times[-1] < latest_start[process.stream.opened.parent_pid]
    }


def _last_holders_in(space: MemorySpace, stages: Iterable[StageUsage]) -> Iterator[HolderRow]:
    process = space.process
    # A job that exits has let go of its functions' variables by its last sample.
    last = -2 if process.has_exited and len(process.timeline.samples) > 1 else -1
    for line in space.lines:
        yield _holder_row(process, line.frames[0], line.bytes[last])
    surge = _surge_row(space, last)
    if surge:
        yield surge
    for usage in stages:
        if usage.stage.call.frames:
            yield _holder_row(process, usage.stage.call.frames[0], usage.bytes[last], usage.name)


def _surge_row(space: MemorySpace, last: int) -> HolderRow | None:
    """Return a row for a line that grew after sample `last`, as only the status file records."""
    surge = space.process.stream.progress.surge
    if not surge:
        return None
    held, line_number, file = surge
    frame = Frame(UserText(file), line_number, UserText(""), UserText(""))
    paths = [
        line
        for line in space.lines
        if line.place[1] == line_number and line.place[0].endswith(file)
    ]
    if paths:
        frame = paths[0].frames[0]
    sampled = sum(line.bytes[last] for line in paths)
    return _holder_row(space.process, frame, max(held - sampled, 0))


def _holder_row(process: Process, frame: Frame, held: float, stage: str | None = None) -> HolderRow:
    return HolderRow(
        file=process.locations.file(frame),
        line=frame.line,
        source=frame.source or None,
        stage=stage,
        pid=process.pid,
        bytes=round(held),
    )
