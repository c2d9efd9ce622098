"""Writes a `Finding` for each fault that the arbiter selected. No other code creates one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.accounts.shapes import Form
from tfleak.analysis.arbiter import Candidate, Group, threat
from tfleak.analysis.library_origins import find_library_origin
from tfleak.report import BandKey, Finding, Growth, Kind, Method, NativeFrame, Run, Verdict
from tfleak.report.fix_wording import describe_fixes
from tfleak.report.words import counted, device_name, size

_MAX_OTHER_DEVICES = 3  # that a finding mentions besides its own
# If more than this share of a leak is not resident, the user will not see it in the job's RAM.
_UNWRITTEN_SHARE = 0.5
# Less than this is a few coarse samples, which any line's temporaries can have.
_MIN_COARSE_BYTES = 128 << 10
_MIN_COARSE_SHARE = 0.005  # of a finding. Less would hardly change the size that is printed


def write_findings(
    selected: Sequence[Candidate],
    run: Run,
    project: Callable[[Group], Growth | None],
    charted: Breakdown | None,
) -> list[Finding]:
    """Return the findings, the most serious first.

    `project` returns a leak's rate, with the forecast of when it reaches the limit. `charted` is
    the memory that the report's history shows.
    """
    findings = []
    for candidate in selected:
        growth = None
        if candidate.group and candidate.verdict is Verdict.LEAK:
            growth = project(candidate.group)
        accounts = candidate.accounts_in(charted) if charted else []
        holders = tuple(dict.fromkeys(account.band_key for account in accounts))
        findings.append(_write_finding(candidate, run, growth, holders))
    return sorted(findings, key=threat)


def _write_finding(
    candidate: Candidate, run: Run, growth: Growth | None, holders: tuple[BandKey, ...]
) -> Finding:
    """Return the finding for one candidate. `growth` is its rate, if it is a leak."""
    space, description, location = candidate.space, candidate.description, candidate.location
    origin = find_library_origin(candidate)
    # All of the job's processes share the host's memory.
    limit, in_use = run.limit_bytes, run.peak_host_bytes
    if space.pool:
        limit, in_use = space.limit, space.pool.peak
    return Finding(
        verdict=candidate.verdict,
        kind=candidate.kind,
        summary=_summary(candidate),
        starts_with_name=description.starts_with_name,
        file=location.file,
        line=location.line,
        source=location.source,
        called_from=list(location.called_from),
        library_path=origin.lines,
        stage=location.stage,
        pipeline=space.pipeline_of[description.stage.stage.id] if description.stage else None,
        device=candidate.device,
        pid=space.process.pid,
        rank=space.process.rank,
        limit_bytes=limit,
        in_use_bytes=in_use,
        held_bytes=candidate.held_bytes,
        ceiling_bytes=candidate.ceiling_bytes,
        still_filling=candidate.still_filling,
        method=_method(candidate.group) if candidate.group else Method.MEASURED,
        growth=growth,
        kept_by=description.kept_by,
        evidence=_evidence(candidate, origin.evidence),
        fix=describe_fixes(origin.fixes),
        fixes=tuple(origin.fixes),
        native_stack=_native_stack(candidate),
        holders=holders,
    )


def _summary(candidate: Candidate) -> str:
    """Return the rule's summary. That of a bounded holder must also say how large it gets."""
    description, group = candidate.description, candidate.group
    if group and group.verdict is Verdict.RETAINED and not description.states_size:
        return (
            f"{description.summary}, up to {size(group.footprint.ceiling or group.footprint.held)}"
        )
    return description.summary


def _evidence(candidate: Candidate, on_libraries: list[str]) -> list[str]:
    """Return the rule's evidence, and then that on libraries, other spaces and failed requests."""
    evidence = [*candidate.description.evidence, *on_libraries]
    if candidate.group:
        evidence.extend(_growth_evidence(candidate.group))
        evidence.extend(_coarse_evidence(candidate.group))
        evidence.extend(_worker_evidence(candidate.group))
    evidence.extend(_evidence_of_other_spaces(candidate))
    for shortage in candidate.shortages:
        evidence.extend(shortage.description.evidence)
    return evidence


def _evidence_of_other_spaces(candidate: Candidate) -> Iterator[str]:
    """Yield a sentence on the other devices that the fault fills, and one on other processes."""
    on_other_devices, in_other_processes = [], []
    for space, held in candidate.elsewhere:
        if space.process.pid == candidate.space.process.pid:
            device = space.pool.label if space.pool else "host"
            on_other_devices.append(f"{size(held)} on {device_name(device)}")
        else:
            in_other_processes.append(held)
    if on_other_devices:
        yield f"It also holds {', '.join(on_other_devices[:_MAX_OTHER_DEVICES])}."
    if len(in_other_processes) == 1:
        yield f"It also holds {size(in_other_processes[0])} in another process."
    elif in_other_processes:
        yield f"It also holds up to {size(max(in_other_processes))} each in other processes."


def _native_stack(candidate: Candidate) -> list[NativeFrame] | None:
    """Return the native stack of the largest account that has one, unless a keeper is known."""
    group = candidate.group
    if group is None or candidate.description.kept_by:
        return None
    least_bytes = group.lead.case.policy.mention_share * group.footprint.held
    for claim in group.claims:
        if claim.case.account.peak >= least_bytes:
            stack = claim.case.stacks.typical()
            if stack:
                return list(stack)
    return None


def _method(group: Group) -> Method:
    """Return whether the group's size was measured or estimated."""
    case = group.lead.case
    if case.covers_all_lines and group.verdict is Verdict.RETAINED and case.process.has_agent:
        # Lines were not measured, so the holder's part of the total is inferred.
        return Method.ESTIMATED
    return case.account.method


def _growth_evidence(group: Group) -> Iterator[str]:
    """Yield a sentence if steady growth began late, and one if most of it is not resident."""
    account, shape = group.account, group.footprint.shape
    if not shape.grows:
        return
    phase = shape.phase
    if phase and shape.onset > max(phase.indices[0], account.lifetime[0]):
        unit = phase.axes[-1].unit
        passed = round(phase.repetitions_between(unit, 0, shape.onset))
        yield f"It began late, after {counted(passed, unit)}."
    if account.untouched and not account.is_worker and not account.stage:
        unwritten = account.untouched[shape.end]
        if unwritten > _UNWRITTEN_SHARE * shape.gained:
            yield f"{size(unwritten)} of it has never been written, and so takes no RAM yet."


def _coarse_evidence(group: Group) -> Iterator[str]:
    """Yield a sentence if some of the memory is from before the ledger's detail was switched on."""
    lines = [claim.case.account.line for claim in group.claims]
    coarse = sum(line.coarse for line in lines if line)
    if coarse >= max(_MIN_COARSE_BYTES, _MIN_COARSE_SHARE * group.footprint.held):
        yield (
            f"About {size(coarse)} of it is a rough estimate. That part was allocated while memory"
            " seemed level, before tfleak switched on detailed tracking."
        )


def _worker_evidence(group: Group) -> Iterator[str]:
    """Yield sentences about the worker processes that the fault is in, if any."""
    cases = [claim.case for claim in group.claims]
    lives = {case.process: case.account.lifetime for case in cases if case.account.is_worker}
    if not lives or group.lead.kind is Kind.CHILDREN_PILE_UP:
        return
    at_once = _most_at_once(lives.values())
    if at_once > 1:
        yield (
            f"This happens in each of {at_once} worker processes, not in the main one. Together"
            f" they hold {size(group.footprint.held)}."
        )
    else:
        yield "This happens in a worker process, not in the main one."
    if group.footprint.shape.form is Form.SAWTOOTH and len(lives) > at_once:
        yield "The workers are replaced from time to time, which frees it."


def _most_at_once(lives: Iterable[tuple[int, int]]) -> int:
    """Return the largest number of inclusive (first, last) ranges that overlap at one sample."""
    changes = []
    for first, last in lives:
        changes.append((first, 1))
        changes.append((last + 1, -1))
    return max(accumulate(change for _, change in sorted(changes)))
