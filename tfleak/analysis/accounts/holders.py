"""Builds the accounts of a memory space's stages, lines and library pools.

Bytes that are only estimated for a stage are taken out of other accounts, so the total stays as it
was measured.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.lines import Place, place_of
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.model.timeline import Series, minus
from tfleak.recording.events import Reserve
from tfleak.report import Method


def new_account(space: MemorySpace, holder: Holder, series: Series, **fields: Any) -> Account:
    return Account(holder=holder, space=space, phases=space.process.phases, bytes=series, **fields)


def measured_accounts(space: MemorySpace) -> list[Account]:
    """Return the accounts of stages, lines and library pools, with their measured bytes only."""
    stages = [
        new_account(space, Holder.STAGE, _measured_part(usage), stage=usage, reported=usage.peaks)
        for usage in space.stages.values()
        if usage.peak or usage.peak_overhead
    ]
    lines = [new_account(space, Holder.LINE, line.bytes, line=line) for line in space.lines]
    if space.pool:
        return stages + lines
    lines += _library_pool_accounts(space)
    samples = space.process.timeline.samples
    all_stages = [sample.stage_bytes or 0 for sample in samples]
    all_lines = [sample.line_bytes or 0 for sample in samples]
    return [
        *stages,
        _remainder_account(space, Holder.OTHER_STAGES, all_stages, stages),
        *lines,
        _remainder_account(space, Holder.OTHER_LINES, all_lines, lines),
    ]


def _library_pool_accounts(space: MemorySpace) -> list[Account]:
    timeline = space.process.timeline
    by_library: dict[str, list[Series]] = {}
    for reserve in timeline.all(Reserve):
        changes = timeline.holdings_on("host").get(reserve.id, [])
        series = timeline.to_series(changes, lambda holding: holding.bytes)
        by_library.setdefault(reserve.library, []).append(series)
    return [
        new_account(space, Holder.RESERVE, timeline.total(pools), library=library)
        for library, pools in by_library.items()
    ]


def _remainder_account(
    space: MemorySpace, holder: Holder, whole: Series, named: list[Account]
) -> Account:
    """Return an account for the part of `whole` that is in none of the `named` accounts."""
    named_bytes = space.process.timeline.total(account.bytes for account in named)
    return new_account(space, holder, minus(whole, named_bytes))


def apply_estimates(accounts: list[Account]) -> list[Account]:
    """Move each stage's estimated bytes into its account, out of the accounts that may have them.

    The ledger charges a stage's memory to TensorFlow's lines, or to nobody, when it cannot tell
    the stage. Those accounts are the donors. The smallest stages are served first.
    """
    estimated = [
        account for account in accounts if account.stage and any(_estimated_part(account.stage))
    ]
    if not estimated:
        return list(accounts)
    stage_places = {_built_at(account.stage) for account in estimated if account.stage}
    offered: dict[Account, Series] = {}
    for donor in accounts:
        share = _share_for_stages(donor, stage_places)
        if share:
            offered[donor] = [size * share for size in donor.bytes]
    available = {donor: list(series) for donor, series in offered.items()}

    updated = {}
    for account in sorted(estimated, key=lambda account: account.peak):
        updated[account] = _fill_estimate(account, available)
    for donor, remaining in available.items():
        given = minus(offered[donor], remaining)
        updated[donor] = replace(donor, bytes=minus(donor.bytes, given))
    return [updated.get(account, account) for account in accounts]


def _fill_estimate(account: Account, available: dict[Account, list[float]]) -> Account:
    """Return a stage's account with as much of its estimate as the donors can cover.

    The bytes that it takes are subtracted from `available`.
    """
    usage = account.stage
    assert usage
    wanted = _estimated_part(usage)
    received = [0.0] * len(account.bytes)
    stage_grows = replace(account, bytes=wanted).shape.grows
    for donor in sorted(available, key=partial(_donor_order, usage, stage_grows)):
        if received == wanted:
            break
        for index, spare in enumerate(available[donor]):
            taken = min(wanted[index] - received[index], spare)
            available[donor][index] = spare - taken
            received[index] += taken

    shares = [got / asked if asked else 1 for got, asked in zip(received, wanted, strict=True)]
    usage = replace(usage, overhead=_scaled(usage.overhead, shares))
    if usage.method is Method.ESTIMATED:
        usage = replace(
            usage, bytes=_scaled(usage.bytes, shares), peaks=_scaled(usage.peaks, shares)
        )
    held = [measured + got for measured, got in zip(account.bytes, received, strict=True)]
    return replace(account, bytes=held, reported=usage.peaks, stage=usage)


def _measured_part(usage: StageUsage) -> Series:
    if usage.method is Method.ESTIMATED:
        return [0] * len(usage.bytes)
    return _with_overhead(usage) if usage.is_overhead_measured else usage.bytes


def _estimated_part(usage: StageUsage) -> Series:
    if usage.method is Method.ESTIMATED:
        return _with_overhead(usage)
    return [] if usage.is_overhead_measured else usage.overhead


def _with_overhead(usage: StageUsage) -> Series:
    return [data + overhead for data, overhead in zip(usage.bytes, usage.overhead, strict=True)]


def _scaled(series: Series, shares: Series) -> Series:
    return [size * share for size, share in zip(series, shares, strict=True)]


def _share_for_stages(donor: Account, stage_places: set[Place | None]) -> float:
    """Return the fraction of an account that may really belong to stages."""
    line = donor.line
    if not line:
        return 1 if donor.holder in (Holder.OTHER_STAGES, Holder.UNEXPLAINED) else 0
    # What the user's own objects keep is in no stage, unless this line builds a stage.
    kept_by_user: float = 0
    if line.place not in stage_places:
        keepers = donor.space.process.heap.by_line.get(line.id, [])
        kept_by_user = sum(
            bytes_from(history.keeper, line) for history in keepers if history.is_user_owned
        )
    tensorflow_share = line.tensor_share + line.framework_share
    return max(min(tensorflow_share, 1 - kept_by_user / line.peak), 0)


def _built_at(usage: StageUsage) -> Place | None:
    frames = usage.stage.call.frames
    return place_of(frames[0]) if frames else None


def _donor_order(usage: StageUsage, stage_grows: bool, donor: Account) -> tuple[float, ...]:
    """Return a sort key that puts first the donors most likely to have a stage's bytes.

    The order is: unnamed stages, the line that built the stage, other lines, and the rest. A
    stage that does not grow takes from growing lines last, or it could hide a leak.
    """
    built_the_stage = bool(donor.line and donor.line.place == _built_at(usage))
    may_be_a_leak = bool(donor.line) and not stage_grows and donor.shape.grows
    return (
        donor.holder is not Holder.OTHER_STAGES,
        not built_the_stage,
        not donor.line,
        may_be_a_leak,
        -donor.peak,
    )
