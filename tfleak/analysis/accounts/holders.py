"""The accounts of a space's stages and lines. An estimate is paid for out of what was measured."""

from dataclasses import replace
from functools import partial
from typing import Any

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.lines import Place, place_of
from tfleak.analysis.model.space import Space
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.model.timeline import Series, minus
from tfleak.recording.events import Reserve
from tfleak.report import Method


def account(space: Space, holder: Holder, series: Series, **more: Any) -> Account:
    return Account(holder=holder, space=space, phases=space.process.phases, bytes=series, **more)


def measured(space: Space) -> list[Account]:
    timeline = space.process.timeline
    stages = [
        account(space, Holder.STAGE, _measured_part(usage), stage=usage, reported=usage.peaks)
        for usage in space.stages.values()
        if usage.peak or usage.peak_overhead
    ]
    lines = [account(space, Holder.LINE, line.bytes, line=line) for line in space.lines]
    if space.pool:
        return stages + lines
    pools: dict[str, list[Series]] = {}
    for reserve in timeline.all(Reserve):
        changes = timeline.holdings_on("host").get(reserve.id, [])
        pools.setdefault(reserve.library, []).append(timeline.spread(changes, lambda h: h.bytes))
    lines += (
        account(space, Holder.RESERVE, timeline.total(parts), library=library)
        for library, parts in pools.items()
    )

    def rest(holder: Holder, whole: Series, named: list[Account]) -> Account:
        return account(space, holder, minus(whole, timeline.total(each.bytes for each in named)))

    return [
        *stages,
        rest(Holder.OTHER_STAGES, [s.stage_bytes or 0 for s in timeline.samples], stages),
        *lines,
        rest(Holder.OTHER_LINES, [s.line_bytes or 0 for s in timeline.samples], lines),
    ]


def with_estimates(accounts: list[Account]) -> list[Account]:
    """What the ledger could not give to a stage, it gave to TensorFlow's lines or to nobody. The
    smallest claims are met first."""
    claims = [each for each in accounts if each.stage and any(_estimated_part(each.stage))]
    built_at = {_place(claim.stage) for claim in claims if claim.stage}
    spare = {each: _share_for_stages(each, built_at) for each in accounts if claims}
    offered = {each: [size * part for size in each.bytes] for each, part in spare.items() if part}
    left = {each: list(series) for each, series in offered.items()}
    settled = {}
    for claim in sorted(claims, key=lambda each: each.peak):
        usage = claim.stage
        assert usage
        wanted, paid = _estimated_part(usage), [0.0] * len(claim.bytes)
        for donor in sorted(left, key=partial(_nearness, usage)):
            if paid == wanted:
                break
            for at, has in enumerate(left[donor]):
                taken = min(wanted[at] - paid[at], has)
                left[donor][at], paid[at] = has - taken, paid[at] + taken
        shares = [got / asked if asked else 1 for got, asked in zip(paid, wanted, strict=True)]
        usage = replace(usage, overhead=_scaled(usage.overhead, shares))
        if usage.method is Method.ESTIMATED:
            usage = replace(
                usage, bytes=_scaled(usage.bytes, shares), peaks=_scaled(usage.peaks, shares)
            )
        held = [own + more for own, more in zip(claim.bytes, paid, strict=True)]
        settled[claim] = replace(claim, bytes=held, reported=usage.peaks, stage=usage)
    for donor, rest in left.items():
        settled[donor] = replace(donor, bytes=minus(donor.bytes, minus(offered[donor], rest)))
    return [settled.get(each, each) for each in accounts]


def _measured_part(usage: Usage) -> Series:
    if usage.method is Method.ESTIMATED:
        return [0] * len(usage.bytes)
    return _with_overhead(usage) if usage.is_overhead_measured else usage.bytes


def _estimated_part(usage: Usage) -> Series:
    if usage.method is Method.ESTIMATED:
        return _with_overhead(usage)
    return [] if usage.is_overhead_measured else usage.overhead


def _with_overhead(usage: Usage) -> Series:
    return [data + overhead for data, overhead in zip(usage.bytes, usage.overhead, strict=True)]


def _scaled(series: Series, shares: Series) -> Series:
    return [size * share for size, share in zip(series, shares, strict=True)]


def _share_for_stages(donor: Account, built_at: set[Place | None]) -> float:
    """What the user's own objects keep is in no stage, unless that line builds one."""
    if not (line := donor.line):
        return donor.holder in (Holder.OTHER_STAGES, Holder.UNEXPLAINED)
    keepers = [] if line.place in built_at else donor.space.process.heap.by_line.get(line.id, [])
    kept = sum(bytes_from(each.keeper, line) for each in keepers if each.is_users)
    return max(min(line.tensor_share + line.framework_share, 1 - kept / line.peak), 0)


def _place(usage: Usage) -> Place | None:
    return next(map(place_of, usage.stage.call.frames), None)


def _nearness(usage: Usage, donor: Account) -> tuple[bool, bool, bool, float]:
    is_own = bool(donor.line and donor.line.place == _place(usage))
    return donor.holder is not Holder.OTHER_STAGES, not is_own, not donor.line, -donor.peak
