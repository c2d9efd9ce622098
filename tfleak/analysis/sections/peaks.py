"""Describes what the peak of live tensors on each device was made of."""

from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.sections import savings
from tfleak.recording import events
from tfleak.report import Finding, Peak, PeakHolder, Role, Verdict
from tfleak.report.peaks import BLOCKS, ROUNDING, XLA_BLOCK

# Blocks that are not tensors are listed apart if they are under this share of the peak. The peak is
# then TensorFlow's own figure, and can be checked against `get_memory_info`.
_SEPARATE_BLOCKS_SHARE = 0.25
# The level of later steps is mentioned if it is under this share of the peak.
_LOWER_LEVEL_SHARE = 0.75
_WORTHWHILE_SAVING_SHARE = 0.1  # of the peak
# Tensors are a leak's if they are on its line, and their size is within this factor of the leak's.
_SAME_SIZE_FACTOR = 2

_NOTES = {
    "rounding": ROUNDING,
    "blocks": BLOCKS,
    "xla": XLA_BLOCK,
    "xla-gaps": "the rest of XLA's block",
    "rest": "smaller ones",
}
_ROLES = {role.value: role for role in Role}


def describe(job: Job, findings: Sequence[Finding]) -> list[Peak]:
    """Return the peaks, the fullest first: as a share of its limit, if every device has one."""
    leaks = [finding for finding in findings if finding.verdict is Verdict.LEAK]
    peaks: list[tuple[Peak, int | None]] = []
    for space in (*job.host_spaces.values(), *job.gpu_spaces):
        peak = _describe_peak(space, leaks)
        if peak:
            peaks.append((peak, space.limit))
    has_limits = all(limit for _, limit in peaks)

    def fullness(entry: tuple[Peak, int | None]) -> float:
        peak, limit = entry
        return peak.live_bytes / limit if has_limits and limit else peak.live_bytes

    return [peak for peak, _ in sorted(peaks, key=fullness, reverse=True)]


def holders_of(
    process: Process, parts: Sequence[events.Part], frames: Sequence[events.Frame]
) -> list[PeakHolder]:
    """Return the holders of recorded parts, largest first. The parts of one stage are merged."""
    holders: dict[object, PeakHolder] = {}
    for number, part in enumerate(parts):
        holder = describe_part(process, part, frames)
        key = (holder.stage, holder.place, holder.note) if part.stage else number
        if key in holders:
            holder = replace(holder, bytes=holder.bytes + holders[key].bytes)
        holders[key] = holder
    return sorted(holders.values(), key=lambda holder: -holder.bytes)


def _describe_peak(space: MemorySpace, leaks: Sequence[Finding]) -> Peak | None:
    """Return a space's highest recorded peak, with its holders and savings, if it has one."""
    process = space.process
    recorded = [peak for peak in process.timeline.all(events.Peak) if peak.device == space.device]
    if not recorded:
        return None
    peak = recorded[-1]
    total = sum(part.bytes for part in peak.parts)

    parts, separate_bytes = peak.parts, 0
    block_bytes = sum(part.bytes for part in parts if part.kind == "blocks")
    if 0 < block_bytes < _SEPARATE_BLOCKS_SHARE * total:
        parts = [part for part in parts if part.kind != "blocks"]
        separate_bytes = block_bytes

    device = space.pool.label if space.pool else "host"
    own_leaks = [leak for leak in leaks if leak.pid == process.pid and leak.device == device]
    holders = []
    for holder in holders_of(process, parts, peak.frames):
        # Outputs that pile up are not a step's activations, and a smaller batch is no cure.
        is_result = holder.role in (Role.ACTIVATIONS, Role.INTERMEDIATES)
        has_leaked = is_result and _is_a_leak(holder, own_leaks)
        holders.append(replace(holder, role=Role.OTHER) if has_leaked else holder)

    later = _peak_of_later_steps(space, peak.step)
    if later is not None and later >= _LOWER_LEVEL_SHARE * total:
        later = None
    step = None
    if process.timeline.samples[-1].steps:
        # A peak from before the first step is put down to that step, unless the steps stay lower.
        step = max(peak.step, 1) if later is None else peak.step

    least_saving = max(_WORTHWHILE_SAVING_SHARE * total, process.policy.least_retained)
    possible = savings.possible(space, holders)
    return Peak(
        device=device,
        pid=process.pid,
        rank=process.rank,
        live_bytes=total - separate_bytes,
        step=step,
        holders=holders,
        beside_bytes=separate_bytes or None,
        later_bytes=later,
        savings=[saving for saving in possible if saving.bytes >= least_saving],
    )


def _is_a_leak(holder: PeakHolder, leaks: Sequence[Finding]) -> bool:
    smallest, largest = holder.bytes / _SAME_SIZE_FACTOR, holder.bytes * _SAME_SIZE_FACTOR
    for leak in leaks:
        is_same_line = leak.file == holder.file and leak.line == holder.line
        if is_same_line and smallest <= (leak.held_bytes or 0) <= largest:
            return True
    return False


def _peak_of_later_steps(space: MemorySpace, peak_step: int) -> int | None:
    """Return the most that was live from two steps after the peak, if enough steps followed."""
    samples = space.process.timeline.samples
    if samples[-1].steps < peak_step + space.process.policy.fewest_repetitions:
        return None
    levels = []
    # A sample has the peak since the previous one, so that one must be late enough too.
    for index in range(1, len(samples)):
        level = space.pool.states[index].peak if space.pool else samples[index].live_peak
        if level and samples[index - 1].steps > peak_step + 1:
            levels.append(level)
    return max(levels, default=None)


def role_of(part: events.Part) -> Role:
    """Return a part's role. A recording has the result of any op under "activations"."""
    role = _ROLES.get(part.role, Role.OTHER)
    return Role.INTERMEDIATES if role is Role.ACTIVATIONS and not part.layer else role


def describe_part(
    process: Process, part: events.Part, frames: Sequence[events.Frame]
) -> PeakHolder:
    """Return the holder for one recorded part of a peak, with its line or stage."""
    frame = None
    if part.frame is not None and part.frame < len(frames):
        frame = frames[part.frame]

    stage = None
    topology = process.topology
    node = topology.nodes.get(topology.holder_nodes.get(part.stage or 0, 0))
    if node and not topology.stages[node.stage].added_by_tensorflow:
        call = process.call_of(node)
        stage = call.library_call or call.name
        frame = call.frames[0] if call.frames else None

    note = _NOTES.get(part.kind or "")
    if part.stage and not stage:
        note = "in a stage that TensorFlow added"
    return PeakHolder(
        bytes=part.bytes,
        role=role_of(part),
        layer=part.layer,
        op=part.op,
        shape=part.shape,
        dtype=part.dtype,
        count=part.count,
        file=process.locations.file(frame) if frame else None,
        line=frame.line if frame else None,
        stage=stage,
        note=note,
    )
