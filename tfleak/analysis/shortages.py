"""Explains the moments at which a job ran out of memory.

These are events and not accounts, so no rule sees them. Each is offered to the arbiter as a
candidate, which becomes a finding unless a fault in some account already explains it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.arbiter import Candidate, Location, locate
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.lines import call_at
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.rules.rule import Description
from tfleak.analysis.sections import peaks, savings
from tfleak.recording.events import Call, Frame, Line, Shortage
from tfleak.report import HolderRow, Kind, PeakHolder, Role, Saving
from tfleak.report.fix_wording import PADDING, SMALLER_BATCH
from tfleak.report.fixes import Advice, Effect, Fix, SetVariable, either
from tfleak.report.peaks import ROUNDING, roles_in_words
from tfleak.report.words import MIB, counted, size

# The cause and the fix of each kind, for docs/causes.md.
KINDS = {
    Kind.POOL_EXHAUSTED: (
        "TensorFlow's pool was full or fragmented, and a request failed.",
        "Make the change that the report says saves most.",
    ),
    Kind.LARGEST_AT_THE_END: (
        "Memory ran out, and this line or stage held the most.",
        "Work on the data in parts.",
    ),
}

# Other processes that have this share of a GPU may keep the pool from growing to its limit.
_CROWDED_SHARE = 0.1
# A change that saves less than this share of the missing bytes is no answer.
_USEFUL_SAVING_SHARE = 0.1
# The finding must fit on one screen.
_MAX_HOLDERS = 3
_MAX_SAVINGS = 2


def largest_holder(job: Job, holders_at_end: Sequence[HolderRow]) -> Candidate | None:
    """Return the line or stage that had the most memory, if the job ended by running out."""
    if not job.ran_out or not holders_at_end:
        return None
    holder = holders_at_end[0]
    name = f"{holder.stage or 'the line'} at {holder.file}:{holder.line}"
    advice = Advice(
        "Work on this data in parts, keep it on disk, or ask for more memory. Or use a smaller"
        " dtype, which can change results.",
        effect=Effect.POSSIBLE,
    )
    description = Description(
        summary=f"{name} had {size(holder.bytes)} when memory ran out",
        starts_with_name=bool(holder.stage),
        evidence=["No other line or stage had more. It did not grow steadily as the job ran."],
        fixes=[advice],
    )
    return Candidate(
        kind=Kind.LARGEST_AT_THE_END,
        space=next(
            space for process, space in job.host_spaces.items() if process.pid == holder.pid
        ),
        description=description,
        location=Location(holder.file, holder.line, holder.source, stage=holder.stage),
        held_bytes=holder.bytes,
    )


def exhausted_pools(job: Job) -> list[Candidate]:
    """Return the last failed request in each memory space, even if the job caught the error."""
    gpus_of: dict[Process, list[MemorySpace]] = {}
    for space in job.gpu_spaces:
        gpus_of.setdefault(space.process, []).append(space)

    candidates = []
    for process, host in job.host_spaces.items():
        gpus = gpus_of.get(process, [])
        fullest = max(gpus, key=_pool_peak, default=host)
        for space in (host, *gpus):
            failure = _last_failure(job, space, is_fullest=space is fullest)
            if failure:
                candidates.append(_candidate_for(failure))
    return candidates


def _pool_peak(space: MemorySpace) -> int:
    return space.pool.peak if space.pool else 0


@dataclass(frozen=True)
class _Failure:
    """A request for memory that failed, and the state of its pool at that moment."""

    space: MemorySpace
    shortage: Shortage
    times: int  # how many requests failed in all
    raised: RepeatedCall | None  # the job's `ResourceExhaustedError`s
    others_bytes: int  # what other processes had of the GPU

    @property
    def process(self) -> Process:
        return self.space.process

    @cached_property
    def holders(self) -> list[PeakHolder]:
        """What filled the pool, largest first."""
        labelled = peaks.holders_of(self.process, self.shortage.parts, self.shortage.frames)
        if labelled:
            return labelled
        return [
            _unlabelled_holder(self.process, int(holder_id), held)
            for holder_id, held in self.shortage.holders.items()
        ]

    @cached_property
    def notable_holders(self) -> list[PeakHolder]:
        return [
            holder for holder in self.holders if holder.bytes >= MIB and holder.note != ROUNDING
        ]

    @cached_property
    def requested(self) -> list[PeakHolder]:
        """What the request was for: one tensor, or the parts of XLA's block, largest first."""
        return peaks.holders_of(self.process, self.shortage.request, self.shortage.frames)

    @cached_property
    def requesting_call(self) -> Call | None:
        call = _call_of_holder(self.process, self.shortage.line)
        if call is None and self.raised:
            return self.raised.call
        return call

    @property
    def is_crowded(self) -> bool:
        gpu = self.space.pool.gpu if self.space.pool else None
        if gpu is None or not gpu.total_bytes:
            return False
        return self.others_bytes >= _CROWDED_SHARE * gpu.total_bytes

    @property
    def pool_bytes(self) -> int | None:
        """The most that the pool could hold, or None if it has no limit of its own."""
        if self.is_crowded and self.shortage.reserved:
            return self.shortage.reserved
        return self.shortage.limit

    @property
    def needed_bytes(self) -> int:
        return self.shortage.live + self.shortage.requested

    @property
    def is_fragmented(self) -> bool:
        if not self.pool_bytes or not self.shortage.requested:
            return False
        return self.needed_bytes <= self.pool_bytes

    @property
    def is_request_to_blame(self) -> bool:
        """Whether the request was larger than anything in the pool, or its size is unknown."""
        if not self.notable_holders or not self.shortage.requested:
            return True
        return self.shortage.requested > self.notable_holders[0].bytes

    def request_has_part(self, kind: str) -> bool:
        return any(part.kind == kind for part in self.shortage.request)


def _last_failure(job: Job, space: MemorySpace, is_fullest: bool) -> _Failure | None:
    """Return the last request that failed in a space, or None if none did."""
    process = space.process
    raised = next(
        (repeated for repeated in process.repeated_calls if repeated.kind == "out-of-memory"), None
    )
    recorded = process.timeline.all(Shortage)
    shortages = [shortage for shortage in recorded if shortage.device == space.device]
    # An error that the ledger did not see is taken to be the fullest pool's.
    if raised and not recorded and is_fullest:
        shortages = [_shortage_from_sample(space, raised)]
    if not shortages:
        return None

    others_bytes = 0
    if space.pool and space.pool.gpu:
        others_bytes = job.nvml.taken_by_others(space.pool.gpu) or 0
    times = max(len(shortages), raised.count if raised else 0)
    return _Failure(space, shortages[-1], times, raised, others_bytes)


def _shortage_from_sample(space: MemorySpace, raised: RepeatedCall) -> Shortage:
    """Reconstruct a shortage from the sample after its error. The request's size is unknown."""
    sample = raised.made.index(raised.count)
    if space.pool:
        return Shortage(space.device, 0, space.pool.states[sample].live, None, None, {})
    lines = sorted(space.lines, key=lambda line: -line.bytes[sample])
    held = {str(line.id): round(line.bytes[sample]) for line in lines}
    return Shortage("host", 0, sum(held.values()), None, None, held)


def _call_of_holder(process: Process, holder_id: int | None) -> Call | None:
    """Return the user's call for a holder id, which may be that of a stage or of a line."""
    topology = process.topology
    node = topology.nodes.get(topology.holder_nodes.get(holder_id or 0, 0))
    if node:
        return process.call_of(node)
    for line in process.timeline.all(Line):
        if line.id == holder_id:
            return call_at(line.frames[:1])
    return None


def _unlabelled_holder(process: Process, holder_id: int, held: int) -> PeakHolder:
    """Describe a holder whose tensors have no labels, so that only its line or stage is known."""
    call = _call_of_holder(process, holder_id)
    if not call or not call.frames:
        return PeakHolder(bytes=held, role=Role.OTHER, note="TensorFlow's own")
    frame = call.frames[0]
    file, note = process.locations.file(frame), f"`{frame.source}`"
    return PeakHolder(bytes=held, role=Role.OTHER, file=file, line=frame.line, note=note)


def _candidate_for(failure: _Failure) -> Candidate:
    description = Description(
        summary=_summary(failure),
        evidence=list(_evidence(failure)),
        fixes=_fixes(failure),
        call=_call_to_blame(failure),
    )
    return Candidate(
        kind=Kind.POOL_EXHAUSTED,
        space=failure.space,
        description=description,
        location=locate(failure.process, description),
        held_bytes=failure.shortage.live or None,
        ceiling_bytes=failure.needed_bytes or None,
    )


def _call_to_blame(failure: _Failure) -> Call | None:
    """Return the line of the pool's largest holder or, if that is not at fault, of the request."""
    suspects = failure.notable_holders
    if failure.is_request_to_blame or failure.is_fragmented:
        suspects = failure.requested
    locations = failure.process.locations
    frames = {locations.line(frame): frame for frame in _known_frames(failure)}
    if suspects and suspects[0].place in frames:
        return call_at([frames[suspects[0].place]])
    return failure.requesting_call


def _known_frames(failure: _Failure) -> Iterator[Frame]:
    shortage = failure.shortage
    holder_ids = [int(holder_id) for holder_id in shortage.holders]
    holder_ids += [part.stage for part in shortage.parts if part.stage]
    for holder_id in holder_ids:
        call = _call_of_holder(failure.process, holder_id)
        if call and call.frames:
            yield call.frames[0]
    yield from shortage.frames


def _summary(failure: _Failure) -> str:
    on_gpu = failure.space.pool is not None
    summary = "the GPU ran out of memory" if on_gpu else "TensorFlow ran out of host memory"
    if failure.shortage.requested and (failure.pool_bytes or on_gpu):
        state = "fragmented" if failure.is_fragmented else "full"
        return f"{summary}: its pool was {state}"
    return summary


def _evidence(failure: _Failure) -> Iterator[str]:
    """Yield sentences on the request that failed, and on what filled the pool."""
    purpose = _describe_purpose(failure)
    if purpose:
        yield purpose
    yield _describe_request(failure)
    notable = failure.notable_holders
    if any(holder.role is not Role.OTHER for holder in notable):
        yield f"In use: {roles_in_words(failure.holders)}."
    if notable:
        largest = "; ".join(holder.phrase for holder in notable[:_MAX_HOLDERS])
        yield f"Largest at that moment: {largest}."
    if failure.is_crowded:
        others = size(failure.others_bytes)
        yield f"Other processes had {others} of the card, which the pool could not use."


def _describe_purpose(failure: _Failure) -> str | None:
    """Say what the failed request was for, if that is known."""
    requested, amount = failure.requested, size(failure.shortage.requested)
    if failure.request_has_part("xla"):
        return (
            f"XLA asked for one block of {amount} for the step, and it could not be split. Run once"
            " without XLA to see its layers."
        )
    if failure.request_has_part("in-xla"):
        return (
            f"XLA asked for one block of {amount} for the step: {roles_in_words(requested)}. The"
            f" largest part is {requested[0].phrase}."
        )
    if requested and requested[0].shape is not None:
        tensor = requested[0]
        op = f", from the op `{tensor.op}`" if tensor.op else ""
        return (
            f"The tensor that did not fit is {tensor.phrase}{op}. The step stopped there, and may"
            " need more."
        )
    return None


def _describe_request(failure: _Failure) -> str:
    """Say how large the failed request was, and whether the pool was full or fragmented."""
    shortage, call = failure.shortage, failure.requesting_call
    where = f" at {failure.process.locations.of_call(call)}" if call else ""
    how_often = f" ({counted(failure.times, 'time')})" if failure.times > 1 else ""
    if not shortage.requested:
        return (
            f"A `ResourceExhaustedError` was raised{where}{how_often}. The size of the request is"
            " unknown."
        )
    text = (
        f"A request for {size(shortage.requested)} failed{where}{how_often}, with"
        f" {size(shortage.live)} in use"
    )
    if failure.pool_bytes is None:
        return f"{text}."
    text += f" of the {size(failure.pool_bytes)} in TensorFlow's pool."
    if failure.is_fragmented:
        text += " There was room, but not in one piece."
    return text


def _fixes(failure: _Failure) -> list[Fix]:
    options: list[Fix] = []
    if failure.is_fragmented:
        options.extend(_fixes_for_fragmentation(failure))
    else:
        for saving in _useful_savings(failure)[:_MAX_SAVINGS]:
            assert saving.fix
            options.append(saving.fix)
    if not options:
        options.append(Advice(_general_advice(failure), effect=Effect.POSSIBLE))
    if failure.is_crowded:
        options.append(Advice("choose a free GPU with `CUDA_VISIBLE_DEVICES`."))
    return either(*options)


def _fixes_for_fragmentation(failure: _Failure) -> Iterator[Fix]:
    yield Advice(
        f"Use a few fixed shapes, so that freed blocks fit the next request. {PADDING}",
        effect=Effect.POSSIBLE,
    )
    process = failure.process
    allocator = process.api.name("cuda_malloc_async")
    if (
        failure.space.pool
        and allocator
        and process.environment.get("TF_GPU_ALLOCATOR") != allocator
    ):
        yield SetVariable(name="TF_GPU_ALLOCATOR", value=allocator, tunes_allocator=True)


def _useful_savings(failure: _Failure) -> list[Saving]:
    """Return the changes to the model that would free a fair part of what was missing."""
    space, room = failure.space, failure.pool_bytes
    if not room and space.pool and space.limit:
        room = space.limit - failure.others_bytes  # CUDA's own pool has no limit but the card's.
    step = sorted([*failure.requested, *failure.holders], key=lambda holder: -holder.bytes)
    possible = savings.possible(space, step, room, failure.request_has_part("in-xla"))
    missing = failure.needed_bytes - (room or failure.shortage.live)
    return [saving for saving in possible if saving.bytes >= _USEFUL_SAVING_SHARE * missing]


def _general_advice(failure: _Failure) -> str:
    """Return the advice for a failure that no particular saving would have prevented."""
    if failure.requested and failure.requested[0].role is Role.WEIGHTS:
        return (
            "Make this weight smaller, which changes results. A random initializer takes up to"
            " three times its size while it runs, so you could draw the values in NumPy instead."
        )
    if failure.is_request_to_blame:
        return (
            "Make this line's tensors smaller: do the work in parts, or use a smaller batch."
            f" {SMALLER_BATCH}"
        )
    if failure.space.pool:
        return (
            "Keep this line's results off the GPU: store `.numpy()` copies, or run it under"
            ' `tf.device("CPU")`. Or use a smaller batch or dtype, which can change results.'
        )
    return (
        "Keep less from this line: `del` it sooner, or use a smaller batch or dtype, which can"
        " change results."
    )
