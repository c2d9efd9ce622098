"""Turns the arbiter's groups into the findings of a report."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.model.space import Space
from tfleak.recording.events import Call
from tfleak.report import Finding, Growth, Kind, Method, NativeFrame, Run, Verdict
from tfleak.report.fix_wording import describe_fixes
from tfleak.report.words import counted, size

_MOST_OTHER_SPACES = 3  # processes and devices that a finding mentions besides its own


def from_judgements(
    judgements: Sequence[Judgement], project: Callable[[Judgement, Group], Growth | None]
) -> list[Finding]:
    """Return one finding for each fault, even if it is in several processes or on several devices.

    `project` returns a leak's rate, with the forecast of when it reaches the limit.
    """
    by_fault: dict[Hashable, list[Finding]] = {}
    for judgement in judgements:
        for group in judgement.findings:
            growth = project(judgement, group) if group.verdict is Verdict.LEAK else None
            finding = _make_finding(group, growth)
            by_fault.setdefault(_fault_key(finding), []).append(finding)
    findings = []
    for duplicates in by_fault.values():
        findings += _merge_across_spaces(duplicates)
    return findings


def threat(finding: Finding) -> tuple[int, float]:
    """Return a sort key that puts the most serious finding first.

    Leaks come first, by their share of the limit, then holders by ceiling, then the allocator.
    """
    order = list(Verdict).index(finding.verdict)
    is_endless = finding.still_filling and finding.ceiling_bytes is None
    if (is_endless and finding.kind is Kind.CACHE) or finding.kind is Kind.POOL_EXHAUSTED:
        return order, -math.inf
    amount = finding.ceiling_bytes or finding.held_bytes or 0
    if finding.growth:
        return order, -amount / (finding.limit_bytes or 1)
    return order, -amount


def placed(space: Space, call: Call | None, **fields: Any) -> Finding:
    """Return a finding with `fields`, plus the process and device of `space` and line of `call`."""
    process, pool = space.process, space.pool
    if pool:
        fields.update(device=pool.label, in_use_bytes=pool.peak)
    if call and call.frames:
        here = call.frames[0]
        fields.update(file=process.places.file(here), line=here.line, source=here.source or None)
        fields.update(called_from=process.places.callers(call.frames))
    return Finding(pid=process.pid, rank=process.rank, limit_bytes=space.limit, **fields)


def with_host_limit(finding: Finding, run: Run) -> Finding:
    """Give a finding in RAM the limit and the peak of the whole job."""
    if finding.device != "host":
        return finding
    return replace(finding, limit_bytes=run.limit_bytes, in_use_bytes=run.peak_host_bytes)


def _fault_key(finding: Finding) -> Hashable:
    """Return a key that is equal for the same fault in different processes or on other devices."""
    place = (finding.file, finding.line, *finding.called_from) if finding.line else finding.device
    return finding.kind.removeprefix("gpu-"), place, finding.rank


def _make_finding(group: Group, growth: Growth | None) -> Finding:
    fault, account = group.fault, group.lead.case.account
    describe = group.lead.explanation.describe
    assert describe
    description = describe(fault)
    summary = description.summary
    if group.verdict is Verdict.RETAINED and not description.states_size:
        summary += f", up to {size(fault.ceiling or fault.held)}"
    stage = description.stage
    return placed(
        account.space,
        description.call,
        verdict=group.verdict,
        kind=group.lead.kind,
        summary=summary,
        stage=stage.name if stage and description.call is stage.stage.call else None,
        pipeline=account.space.pipeline_of[stage.stage.id] if stage else None,
        held_bytes=fault.held,
        ceiling_bytes=fault.ceiling,
        still_filling=fault.is_filling,
        method=_method(group),
        growth=growth,
        kept_by=description.kept_by,
        evidence=[*description.evidence, *_growth_evidence(group), *_worker_evidence(group)],
        fix=describe_fixes(description.fixes),
        fixes=tuple(description.fixes),
        native_stack=None if description.kept_by else _native_stack(group),
    )


def _native_stack(group: Group) -> list[NativeFrame] | None:
    """Return the native stack of the largest account that has one, ignoring very small accounts."""
    least_bytes = group.lead.case.policy.minor * group.fault.held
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
    account, shape, policy = group.account, group.fault.shape, group.lead.case.policy
    if not shape.grows:
        return
    phase = shape.phase
    if phase and shape.onset > max(phase.indices[0], account.life[0]):
        unit = phase.axes[-1].unit
        passed = round(phase.repetitions_between(unit, 0, shape.onset))
        yield f"It began late, after {counted(passed, unit)}."
    if account.untouched and not account.is_worker and not account.stage:
        unwritten = account.untouched[shape.end]
        if unwritten > policy.most * shape.gained:
            yield f"{size(unwritten)} of it has never been written, and so takes no RAM yet."


def _worker_evidence(group: Group) -> Iterator[str]:
    """Yield sentences about the worker processes that the fault is in, if any."""
    cases = [claim.case for claim in group.claims]
    lives = {case.process: case.account.life for case in cases if case.account.is_worker}
    if not lives or group.lead.kind is Kind.CHILDREN_PILE_UP:
        return
    at_once = _most_at_once(lives.values())
    if at_once > 1:
        yield (
            f"This happens in each of {at_once} worker processes, not in the main one. Together"
            f" they hold {size(group.fault.held)}."
        )
    else:
        yield "This happens in a worker process, not in the main one."
    if group.fault.shape.form is Form.SAWTOOTH and len(lives) > at_once:
        yield "The workers are replaced from time to time, which frees it."


def _most_at_once(lives: Iterable[tuple[int, int]]) -> int:
    """Return the largest number of inclusive (first, last) ranges that overlap at one sample."""
    changes = []
    for first, last in lives:
        changes.append((first, 1))
        changes.append((last + 1, -1))
    return max(accumulate(change for _, change in sorted(changes)))


def _merge_across_spaces(duplicates: Sequence[Finding]) -> list[Finding]:
    """Keep the findings of one process and device, and mention the others in the evidence.

    Several findings in the same process and device are different faults that share a line, so all
    of those are kept.
    """

    def gpu_kinds_first(finding: Finding) -> tuple[bool, tuple[int, float]]:
        return not finding.kind.startswith("gpu-"), threat(finding)

    by_space: dict[Hashable, list[Finding]] = {}
    for finding in sorted(duplicates, key=gpu_kinds_first):
        by_space.setdefault((finding.pid, finding.device), []).append(finding)
    kept, *other_spaces = by_space.values()

    first = kept[0]
    evidence = list(first.evidence)
    for findings in other_spaces[:_MOST_OTHER_SPACES]:
        held = size(sum(finding.held_bytes or 0 for finding in findings))
        if findings[0].pid == first.pid:
            evidence.append(f"It also holds {held} on {findings[0].place_of_memory}.")
        else:
            evidence.append(f"It also holds {held} in another process.")
    return [replace(first, evidence=evidence), *kept[1:]]
