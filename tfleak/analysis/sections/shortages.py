"""The moments at which memory ran out. Each is a finding, unless another is the same fault."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfleak.analysis.findings import placed
from tfleak.analysis.model import effects
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.devices import Cards
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.lines import call_at
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import Space
from tfleak.analysis.policy import Policy
from tfleak.analysis.sections import peaks, savings
from tfleak.recording.events import Call, Frame, Line, Shortage
from tfleak.report import Finding, HolderRow, Kind, Method, PeakHolder, Role, Saving, Verdict
from tfleak.report.peaks import ROUNDING, roles_in_words
from tfleak.report.words import MIB, counted, size

_MOST_HOLDERS = 3
# The cause and the fix, for docs/causes.md.
KINDS = {
    Kind.POOL_EXHAUSTED: (
        "A `ResourceExhaustedError`, on a GPU or on the host: the pool was full, or fragmented.",
        "The change that would save the most, with its bytes.",
    ),
    Kind.LARGEST_AT_THE_END: (
        "Memory ran out, and this holder had more than any cause explains.",
        "Work on the data in parts.",
    ),
}


def with_shortages(findings: list[Finding], job: Job, at_end: Sequence[HolderRow]) -> list[Finding]:
    gpus: dict[Process, list[Space]] = {}
    for space in job.gpus:
        gpus.setdefault(space.process, []).append(space)
    for process, host in job.hosts.items():
        # An error that the ledger did not see is taken to be the fullest pool's.
        fullest = max(
            gpus.get(process, [host]), key=lambda each: each.pool.peak if each.pool else 0
        )
        for space in (host, *gpus.get(process, ())):
            if own := _exhausted(space, space is fullest, job.cards):
                findings = _added(own, findings)
    return findings + (_largest(at_end[0], findings, job.policy) if job.ran_out and at_end else [])


def _added(own: Finding, findings: list[Finding]) -> list[Finding]:
    for at, other in enumerate(findings):
        same_line = own.line and (other.file, other.line) == (own.file, own.line)
        if (other.pid, other.device) == (own.pid, own.device) and (other.growth or same_line):
            both = replace(other, evidence=other.evidence + own.evidence)
            return [*findings[:at], both, *findings[at + 1 :]]
    return [*findings, own]


def _largest(largest: HolderRow, others: Sequence[Finding], policy: Policy) -> list[Finding]:
    explained = sum(f.held_bytes or 0 for f in others if f.device == "host")
    named = any((f.file, f.line) == (largest.file, largest.line) for f in others)
    if named or largest.bytes < max(policy.least_retained, explained):
        return []
    holder = f"{largest.stage or 'the line'} at {largest.file}:{largest.line}"
    finding = Finding(
        verdict=Verdict.RETAINED,
        kind=Kind.LARGEST_AT_THE_END,
        summary=f"{holder} had {size(largest.bytes)} when memory ran out",
        file=largest.file,
        line=largest.line,
        source=largest.source,
        stage=largest.stage,
        pid=largest.pid,
        held_bytes=largest.bytes,
        method=Method.MEASURED,
        evidence=["No line or stage had more. It did not grow steadily with the job's steps."],
        fix=(
            "Work on this data in parts, keep it on disk, or ask for more memory. Or use a smaller"
            " dtype, which can change results."
        ),
    )
    return [finding]


def _exhausted(space: Space, is_fullest: bool, cards: Cards) -> Finding | None:
    """Whether or not the job caught the error."""
    process = space.process
    raised = next((r for r in process.repeats if r.kind == "out-of-memory"), None)
    shortages = _shortages(space, raised if is_fullest else None)
    if not shortages:
        return None
    shortage, gpu = shortages[-1], space.pool.gpu if space.pool else None
    holders = peaks.holders_of(process, shortage.parts, shortage.frames) or [
        _holder(process, int(id), held) for id, held in shortage.holders.items()
    ]
    asked = peaks.holders_of(process, shortage.request, shortage.frames)
    asker = _call_of(process, shortage.line) or (raised.call if raised else None)
    others = (gpu and cards.taken_by_others(gpu)) or 0
    crowded = bool(gpu and others >= process.policy.minor * (gpu.total_bytes or 0) > 0)
    # Beside other processes, a pool may be unable to grow to its limit.
    room = (shortage.reserved if crowded else None) or shortage.limit
    is_fragmented = bool(room and shortage.requested and shortage.live + shortage.requested <= room)
    times = max(len(shortages), raised.count if raised else 0)
    named = [each for each in holders if each.bytes >= MIB and each.note != ROUNDING]
    evidence = [
        *_what_failed(asked, shortage),
        _what_happened(process, shortage, asker, room, is_fragmented, times),
        *_what_filled(holders, named),
    ]
    if crowded:
        evidence.append(
            f"Other processes had {size(others)} of the card, which the pool could not use."
        )
    summary = "the GPU ran out of memory" if space.pool else "TensorFlow ran out of host memory"
    if shortage.requested and (room or space.pool):
        summary += f": its pool was {'fragmented' if is_fragmented else 'full'}"
    too_large = not named or not 0 < shortage.requested <= named[0].bytes
    blamed = asked if too_large or is_fragmented else named
    lines = {process.places.line(frame): frame for frame in _frames(process, shortage)}
    frame = next((lines[each.place] for each in blamed[:1] if each.place in lines), None)
    # CUDA's own pool has no limit but the card's.
    room = room or (space.limit and space.limit - others if space.pool else None)
    is_whole = any(part.kind == "in-xla" for part in shortage.request)
    step = sorted([*asked, *holders], key=lambda each: -each.bytes)
    changes = savings.possible(space, step, room, is_whole)
    # One that hardly touches what was missing is no answer.
    missing = shortage.live + shortage.requested - (room or shortage.live)
    changes = [each for each in changes if each.bytes >= process.policy.minor * missing]
    return placed(
        space,
        call_at([frame]) if frame else asker,
        verdict=Verdict.RETAINED,
        kind=Kind.POOL_EXHAUSTED,
        summary=summary,
        held_bytes=shortage.live or None,
        ceiling_bytes=shortage.live + shortage.requested or None,
        method=Method.MEASURED,
        evidence=evidence,
        fix=_fix(
            space, changes, asked[0].role if asked else None, is_fragmented, too_large, crowded
        ),
    )


def _shortages(space: Space, raised: Repeat | None) -> list[Shortage]:
    """Where the ledger saw none, what is known from the sample that followed the error."""
    recorded = space.process.timeline.all(Shortage)
    if recorded or raised is None:
        return [each for each in recorded if each.device == space.device]
    at = raised.made.index(raised.count)
    if space.pool:
        return [Shortage(space.device, 0, space.pool.states[at].live, None, None, {})]
    lines = sorted(space.lines, key=lambda line: -line.bytes[at])
    held = {str(line.id): round(line.bytes[at]) for line in lines}
    return [Shortage("host", 0, sum(held.values()), None, None, held)]


def _call_of(process: Process, id: int | None) -> Call | None:
    node = process.topology.nodes.get(process.topology.holder_nodes.get(id or 0, 0))
    if node:
        return process.call_of(node)
    lines = (line for line in process.timeline.all(Line) if line.id == id)
    return next((call_at(line.frames[:1]) for line in lines), None)


def _holder(process: Process, id: int, held: int) -> PeakHolder:
    """Without labels, only its line or stage is known."""
    call = _call_of(process, id)
    if not call or not call.frames:
        return PeakHolder(bytes=held, role=Role.OTHER, note="TensorFlow's own")
    frame = call.frames[0]
    file, note = process.places.file(frame), f"`{frame.source}`"
    return PeakHolder(bytes=held, role=Role.OTHER, file=file, line=frame.line, note=note)


def _frames(process: Process, shortage: Shortage) -> Iterator[Frame]:
    ids = (*map(int, shortage.holders), *(part.stage for part in shortage.parts if part.stage))
    yield from (f for id in ids if (call := _call_of(process, id)) for f in call.frames[:1])
    yield from shortage.frames


def _what_failed(asked: Sequence[PeakHolder], shortage: Shortage) -> Iterator[str]:
    if any(part.kind == "xla" for part in shortage.request):
        yield (
            f"XLA asked for one block of {size(shortage.requested)} for the step, and it could not"
            " be split. Run once without XLA to see its layers."
        )
    elif any(part.kind == "in-xla" for part in shortage.request):
        yield (
            f"XLA asked for one block of {size(shortage.requested)} for the step:"
            f" {roles_in_words(list(asked))}. The largest part is {asked[0].phrase}."
        )
    elif asked and asked[0].shape is not None:
        op = f", from the op `{asked[0].op}`" if asked[0].op else ""
        yield (
            f"The tensor that did not fit is {asked[0].phrase}{op}. The step stopped there, and"
            " may need more."
        )


def _what_filled(holders: list[PeakHolder], named: Sequence[PeakHolder]) -> Iterator[str]:
    if named:
        if any(each.role is not Role.OTHER for each in named):
            yield f"In use: {roles_in_words(holders)}."
        yield f"Largest at that moment: {'; '.join(each.phrase for each in named[:_MOST_HOLDERS])}."


def _what_happened(
    process: Process,
    shortage: Shortage,
    asker: Call | None,
    limit: int | None,
    is_fragmented: bool,
    times: int,
) -> str:
    where = f" at {process.places.of(asker)}" if asker else ""
    again = f" ({counted(times, 'time')})" if times > 1 else ""
    if not shortage.requested:
        return (
            f"A `ResourceExhaustedError` was raised{where}{again}. The size of the request is"
            " unknown."
        )
    text = (
        f"A request for {size(shortage.requested)} failed{where}{again}, with {size(shortage.live)}"
        " in use"
    )
    if limit is None:
        return f"{text}."
    reason = "There was room, but not in one piece" if is_fragmented else "It was simply full"
    return f"{text} of the {size(limit)} in TensorFlow's pool. {reason}."


def _fix(
    space: Space,
    changes: Sequence[Saving],
    role: Role | None,
    is_fragmented: bool,
    too_large: bool,
    crowded: bool,
) -> str:
    if is_fragmented:
        fix = "Use a few fixed shapes, so that freed blocks fit the next request."
        other = space.pool and space.process.api.name("cuda_malloc_async")
        if other and space.process.variables.get("TF_GPU_ALLOCATOR") != other:
            fix += f" Or set `TF_GPU_ALLOCATOR={other}`."
        fix += f" {effects.PADDING}"
    elif changes:
        others = (f"Or {each.text[:1].lower()}{each.text[1:]}" for each in changes[1:2])
        fix = " ".join((changes[0].text, *others))
    elif role is Role.WEIGHTS:
        fix = (
            "Make this weight smaller, which changes results. A random initializer takes up to"
            " three times its size while it runs, so you could draw the values in NumPy instead."
        )
    elif not too_large and not space.pool:
        fix = (
            "Keep less from this line: `del` it sooner, or use a smaller batch or dtype, which can"
            " change results."
        )
    elif too_large:
        fix = (
            "Make this line's tensors smaller: do the work in parts, or use a smaller batch."
            f" {effects.SMALLER_BATCH}"
        )
    else:
        fix = (
            "Keep less from this line on the GPU: `.numpy()` for what you store, or"
            ' `tf.device("CPU")`. Or use a smaller batch or dtype, which can change results.'
        )
    return f"{fix} Or choose a free GPU with `CUDA_VISIBLE_DEVICES`." if crowded else fix
