"""Puts the arbiter's groups into a report's findings, the greatest threat first."""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.model.space import Space
from tfleak.recording.events import Call
from tfleak.report import Finding, Growth, Kind, Method, NativeFrame, Run, Verdict
from tfleak.report.words import counted, size


def from_judgements(
    judgements: Sequence[Judgement], project: Callable[[Judgement, Group], Growth | None]
) -> list[Finding]:
    """Return one finding for each fault, even if it is in several processes or on several devices.

    `project` returns a leak's rate, with the forecast of when it reaches the limit.
    """
    alike: dict[Hashable, list[Finding]] = {}
    for judgement in judgements:
        for group in judgement.findings:
            growth = project(judgement, group) if group.verdict is Verdict.LEAK else None
            found = _finding(group, growth)
            place = (found.file, found.line, *found.called_from) if found.line else found.device
            key = (found.kind.removeprefix("gpu-"), place, found.rank)
            alike.setdefault(key, []).append(found)
    return [each for same in alike.values() for each in _merged(same)]


def threat(finding: Finding) -> tuple[int, float]:
    """The sort key: leaks by their share of a limit, holders by ceiling, then the allocator."""
    order = list(Verdict).index(finding.verdict)
    is_endless = finding.still_filling and finding.ceiling_bytes is None
    if (is_endless and finding.kind is Kind.CACHE) or finding.kind is Kind.POOL_EXHAUSTED:
        return order, -math.inf
    amount = finding.ceiling_bytes or finding.held_bytes or 0
    return order, -amount / (finding.limit_bytes or 1) if finding.growth else -amount


def placed(space: Space, call: Call | None, **fields: Any) -> Finding:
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


def _finding(group: Group, growth: Growth | None) -> Finding:
    fault, describe, account = group.fault, group.lead.explanation.describe, group.lead.case.account
    assert describe
    words = describe(fault)
    summary = words.summary
    if group.verdict is Verdict.RETAINED and not re.search(r"\d [KMGT]?i?B\b", summary):
        summary += f", up to {size(fault.ceiling or fault.held)}"
    stage = words.stage
    return placed(
        account.space,
        words.call,
        verdict=group.verdict,
        kind=group.lead.kind,
        summary=summary,
        stage=stage.name if stage and words.call is stage.stage.call else None,
        pipeline=account.space.pipeline_of[stage.stage.id] if stage else None,
        held_bytes=fault.held,
        ceiling_bytes=fault.ceiling,
        still_filling=fault.is_filling,
        method=_method(group),
        growth=growth,
        kept_by=words.kept_by,
        evidence=[*words.evidence, *_circumstances(group)],
        fix=words.fix,
        native_stack=None if words.kept_by else _native_stack(group),
    )


def _native_stack(group: Group) -> list[NativeFrame] | None:
    """Of its largest account that has one, unless that is only a detail."""
    least = group.lead.case.policy.minor * group.fault.held
    cases = (claim.case for claim in group.claims if claim.case.account.peak >= least)
    return next(([*stack] for case in cases if (stack := case.stacks.typical())), None)


def _method(group: Group) -> Method:
    """Where lines are not measured, a holder's part of the whole is inferred."""
    case = group.lead.case
    is_inferred = (
        case.stands_for_lines and group.verdict is Verdict.RETAINED and case.process.has_agent
    )
    return Method.ESTIMATED if is_inferred else case.account.method


def _circumstances(group: Group) -> Iterator[str]:
    account, shape, policy = group.account, group.fault.shape, group.lead.case.policy
    phase = shape.phase
    if shape.grows and phase and shape.onset > max(phase.indices[0], account.life[0]):
        axis = phase.axes[-1]
        passed = round(phase.repetitions_between(axis.unit, 0, shape.onset))
        yield f"It began late, after {counted(passed, axis.unit)}."
    unwritten = account.untouched[shape.end] if account.untouched and not account.clock else 0
    if shape.grows and not account.stage and unwritten > policy.most * shape.gained:
        yield f"{size(unwritten)} of it has never been written, and so takes no RAM yet."
    lives = {c.case.process: c.case.account.life for c in group.claims if c.case.account.clock}
    if not lives or group.lead.kind is Kind.CHILDREN_PILE_UP:
        return
    turns = sorted(turn for first, last in lives.values() for turn in ((first, 1), (last + 1, -1)))
    at_once = max(accumulate(change for _, change in turns))
    if at_once > 1:
        yield (
            f"This happens in each of {at_once} worker processes, not in the main one. Together"
            f" they hold {size(group.fault.held)}."
        )
    else:
        yield "This happens in a worker process, not in the main one."
    if shape.form is Form.SAWTOOTH and len(lives) > at_once:
        yield "The workers are replaced from time to time, which frees it."


def _merged(same: Sequence[Finding]) -> Iterator[Finding]:
    """Those of one process and device are different faults, though they meet at one line."""
    by_space: dict[Hashable, list[Finding]] = {}
    for found in sorted(same, key=lambda f: (not f.kind.startswith("gpu-"), threat(f))):
        by_space.setdefault((found.pid, found.device), []).append(found)
    (first, *own), *others = by_space.values()
    elsewhere = [
        f"It also holds {size(sum(each.held_bytes or 0 for each in found))} "
        + (
            f"on {found[0].place_of_memory}."
            if found[0].pid == first.pid
            else "in another process."
        )
        for found in others[:3]
    ]
    yield replace(first, evidence=[*first.evidence, *elsewhere])
    yield from own
