"""What each account that is rising will add."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.segmenter import Form, over_the_run
from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.forecast import mappings, stages
from tfleak.analysis.forecast.term import Term, growth_of
from tfleak.analysis.forecast.trend import Curve, Trend, lump, measure
from tfleak.analysis.forecast.workers import Turnover
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.progress import Progress
from tfleak.analysis.rules import keepers
from tfleak.recording.events import Keeper
from tfleak.report import Verdict

_DOUBT_OF_A_RATE, _DOUBT_OF_A_BEND = 0.04, 0.25
_RISING = (Form.GROWING, Form.UNEVEN, Form.FILLING)
_REMAINDERS = (Holder.UNEXPLAINED, Holder.OTHER_LINES, Holder.OTHER_STAGES)


def terms(
    judgement: Judgement, progress: Progress | None, turnover: Turnover
) -> tuple[list[Term], float]:
    """Return what each group of accounts will add, and the rate at which they all grow now."""
    found: list[Term] = []
    remainders: list[tuple[Term, Trend]] = []
    rate = 0.0
    for group in (*judgement.findings, *judgement.doubts, *judgement.harmless):
        account = group.account
        if account.holder.is_slack or account.holder in (Holder.FILES, Holder.PEERS):
            continue
        trend = _trend(group, progress)
        own = _terms_of(group, trend, progress, turnover)
        if group.verdict is Verdict.HEALTHY and account.holder in _REMAINDERS and not group.ends:
            remainders += [(term, trend) for term in own[:1]]
            found += own[1:]
            continue
        if group.verdict is Verdict.LEAK or group.fault.is_filling:
            is_finding = group in judgement.findings
            own = [replace(term, is_finding=is_finding) for term in own]
        found += own
        if any(term.likely.rate or term.claim for term in own):
            rate += max(trend.rate, 0)

    named, named_rate = list(found), rate
    for term, trend in remainders:
        if term.likely.rate and trend.rate < named_rate:
            # It is the overhead of the named growth, such as malloc's headers, and ends with it.
            found += _in_proportion(named, trend.rate / named_rate)
        else:
            found.append(term)
        if term.likely.rate:
            rate += max(trend.rate, 0)
    return found, rate


def _in_proportion(named: list[Term], share: float) -> Iterator[Term]:
    for term in named:
        if not term.is_the_hosts:
            low, likely, high = (curve.times(share) for curve in term.curves)
            yield Term(low, likely, high)


def _trend(group: Group, progress: Progress | None) -> Trend:
    """Measure how fast the group's resident bytes rise in the current loop."""
    account = group.account
    shape, series = account.shape, account.resident
    if progress is None or min(series[progress.indices[0] :]) == max(series):
        return Trend()
    if not (shape.growth and shape.phase is progress.phase):
        return measure(series, progress)
    trend = measure(series, progress, shape.onset)
    if group.verdict is not Verdict.LEAK or trend.bend or _is_unwritten(account):
        return trend

    # A leak that comes in lumps, or was seen at few samples, can escape the measurement above.
    # The forecast then goes by the rate that the finding states.
    stated = shape.growth.bytes * (progress.pace(shape.growth.per) or 0)
    is_in_lumps = shape.growth.per != progress.phase.axes[-1].unit and not trend.rounds
    is_missed = trend.rate < (1 - progress.process.policy.tolerance) * stated
    if not (stated and (is_in_lumps or is_missed)):
        return trend
    low, high = min(max(trend.low, 0), stated), max(trend.high, stated)
    return replace(trend, rate=stated, mean=stated, low=low, high=high)


def _is_unwritten(account: Account) -> bool:
    """Return whether most of what the account gained has never been written."""
    shape, policy = account.shape, account.space.process.policy
    if not account.untouched or account.is_worker or account.stage:
        return False
    return account.untouched[shape.end] > policy.most * shape.gained


def _terms_of(
    group: Group, trend: Trend, progress: Progress | None, turnover: Turnover
) -> list[Term]:
    has_own_end = progress and progress.left is not None and not group.account.is_worker
    if not has_own_end and (term := turnover.term(group)):
        return [term]
    term = _up_to_a_ceiling(group, trend, progress) or _without_a_ceiling(group, trend, progress)
    if progress and term.likely.rate and (parts := mappings.split(group, term, progress)):
        return parts
    return [term, *_copies(group, term, progress)]


def _up_to_a_ceiling(group: Group, trend: Trend, progress: Progress | None) -> Term | None:
    """Return the term of growth that is known to end, or None if it must be extrapolated."""
    account, fault, policy = group.account, group.fault, group.lead.case.policy
    is_cache = account.stage is not None and account.stage.node.op == "Cache"
    if is_cache and len(group.claims) == 1:
        term = stages.cache_term(account, trend, progress)
        if term:
            return term
    if not group.ends:
        return None
    if fault.ceiling is not None:
        more = fault.ceiling - fault.held if fault.is_filling else 0
        curve = Curve(trend.rate, most=more) if trend.rate > 0 and not account.stage else lump(more)
        high = replace(curve, rate=curve.rate * (1 + policy.minor))
        claim = f"{growth_of(account)} stops at its ceiling"
        return Term(curve, curve, high, claim, _is_tensors(group))
    if is_cache:
        return None  # it fills for as long as its first pass lasts
    if fault.is_filling and fault.held >= policy.least_noticeable:
        return _of_unknown_size(account, trend, progress)
    return Term()


def _of_unknown_size(account: Account, trend: Trend, progress: Progress | None) -> Term:
    """Return the term of a holder that is filling towards a ceiling that is not known."""
    if progress and progress.left is not None and trend.rate > 0:
        claim = f"{growth_of(account)} stops at an unknown ceiling, or at worst goes on to the end"
        return Term(high=Curve(max(trend.high, trend.rate)), claim=claim)
    return Term(
        claim=f"{growth_of(account)} goes on, by an amount that is unknown and is not counted",
        unknown=f"{account.name} is still growing, and its final size is unknown",
    )


def _without_a_ceiling(group: Group, trend: Trend, progress: Progress | None) -> Term:
    account, fault, policy = group.account, group.fault, group.lead.case.policy
    if progress is None:
        return Term(unknown=f"{account.name} was still growing") if fault.is_filling else Term()

    shape = fault.shape
    if shape.phase is not progress.phase and (shape.grows or fault.is_filling):
        # It gained the most in an earlier loop, and may or may not go on in this one.
        shape = over_the_run(account.bytes, [progress.phase], *account.life)
    is_current = shape.phase is progress.phase
    rate = trend.mean if shape.form is Form.UNEVEN and is_current else trend.rate
    by_rounds = trend.rounds and trend.low > 0 and trend.rise >= policy.least_noticeable
    # Less than `least_noticeable` may be caches that warm up.
    is_rising = is_current and shape.form in _RISING and shape.gained >= policy.least_noticeable
    if rate <= 0 or not (is_rising or by_rounds):
        return _not_rising(group, trend, progress)

    low = Curve(max(min(trend.low, rate * (1 - _DOUBT_OF_A_RATE)), 0), trend.bend / 2, trend.fading)
    likely = Curve(rate, trend.bend, math.inf if shape.grows else trend.fading)
    high_bend = (trend.bend or trend.possible_bend) * (1 + _DOUBT_OF_A_BEND)
    high = Curve(max(trend.high, rate * (1 + _DOUBT_OF_A_RATE)), high_bend)
    is_sure = (shape.grows and shape.gained >= policy.least_leak) or trend.rounds > 2
    if not is_sure or group.lead.explanation.doubt or group.ends:
        low = Curve()
    if group.verdict is Verdict.RETAINED and fault.ceiling is not None:
        # The finding's ceiling is estimated from how the growth slows, so only `high` passes it.
        to_come = fault.ceiling - fault.held
        low, likely = replace(low, most=min(low.most, to_come)), replace(likely, most=to_come)

    how = "goes on at the same rate"
    if likely.most < math.inf:
        how = "slows down"
    elif trend.bend:
        how = "gets ever faster"
    term = Term(low, likely, high, f"{growth_of(account)} {how}", _is_tensors(group))
    return term if trend.rounds else _within_a_round(group, term, progress)


def _not_rising(group: Group, trend: Trend, progress: Progress) -> Term:
    """Return the term of a group that takes no more RAM in this loop, and explain any finding."""
    account, shape = group.account, group.fault.shape
    if group.verdict is Verdict.LEAK and _is_unwritten(account):
        return Term(
            claim=f"{growth_of(account)} has not been written to, and takes no RAM",
            unknown=f"what {account.name} keeps has not been written to yet",
        )
    if group.verdict is Verdict.LEAK and shape.phase is not progress.phase:
        return Term(claim=f"{growth_of(account)} ended with its loop")
    if group.verdict is Verdict.LEAK or (
        group.verdict is Verdict.RETAINED and group.fault.is_filling
    ):
        return _of_unknown_size(account, Trend(), progress)
    return Term(high=Curve(trend.rate, most=trend.fading) if trend.low > 0 else Curve())


def _within_a_round(group: Group, term: Term, progress: Progress) -> Term:
    """Until two rounds can be compared, growth may be of the sort that each round lets go of."""
    account, keeper, policy = group.account, _keeper(group), group.lead.case.policy
    own = [account.resident[at] for at in progress.indices]
    name = keeper.reference.expression.rpartition(".")[2] if keeper else None
    for depth, level in reversed([*enumerate(progress.levels[: len(progress.periods)])]):
        left = progress.left_of_round(depth) or 0
        is_reset = name in level.loop.resets or _is_prediction(group, progress) or group.ends
        has_fallen = own[-1] < policy.nearly_all * max(own)
        if is_reset or has_fallen:
            # The next round may not fit into all that this one frees.
            ways = left, left, left + policy.minor * progress.periods[depth]
            low, likely, high = (
                replace(c, most=c.at(way)) for c, way in zip(term.curves, ways, strict=True)
            )
            where = progress.process.places.line(level.loop.frame)
            claim = f"{growth_of(account)} ends with each round of the loop at {where}"
            return Term(low, likely, term.high if group.ends else high, claim, term.is_tensors)
    if (
        progress.periods
        and progress.span < 1
        and not (keeper and keeper.reference.scope == "global")
    ):
        return replace(
            term, low=replace(term.low, most=term.low.at(progress.left_of_round(0) or 0))
        )
    return term


def _copies(group: Group, term: Term, progress: Progress | None) -> Iterator[Term]:
    """To join many arrays into one takes as much again, while they are still there."""
    account, keeper = group.account, _keeper(group)
    left = progress.left if progress else None
    if not (progress and term.likely.rate and left is not None):
        return
    if _is_prediction(group, progress):
        left = min(left, progress.left_of_round(len(progress.levels) - 2) or left)
    elif not (keeper and keeper.use == "joined"):
        return
    now = account.resident[progress.indices[-1]]
    low, likely, high = (lump(now + curve.at(left), left) for curve in term.curves)
    if keeper and not _is_prediction(group, progress):
        claim = f"`{keeper.reference.expression}` is joined into one array, which copies it"
        yield Term(low, likely, high, claim, term.is_tensors)
        return
    claim = "`predict` ends by joining its results, and copies those into an array"
    yield Term(low, likely, high, claim, is_tensors=True)
    if not _gives_parts_back(account, progress):
        yield Term(low if account.space.pool else Curve(), likely, high, claim, is_the_hosts=True)


def _gives_parts_back(account: Account, progress: Progress) -> bool:
    """Keras 3 frees the parts before that copy. Only those that glibc mapped apart then leave.
    With oneDNN they are in a pool, which keeps them."""
    process, (first, *_, last) = progress.process, progress.indices
    samples = process.timeline.samples[first : last + 1]
    apart = [s.heap_apart - (s.pool_size or 0) for s in samples if s.heap_apart is not None]
    gained = account.resident[last] - account.resident[first]
    is_apart = bool(apart) and apart[-1] - apart[0] >= process.policy.most * gained
    return is_apart and process.has_keras_3 and not account.space.pool


def _keeper(group: Group) -> Keeper | None:
    return next((kept.keeper for kept in keepers.shares(group.lead.case) if kept.is_users), None)


def _is_prediction(group: Group, progress: Progress) -> bool:
    loop, line = progress.levels[-1].loop if progress.levels else None, group.account.line
    is_own = group.lead.case.stands_for_lines or (
        line and loop and line.place == place_of(loop.frame)
    )
    return bool(loop and loop.kind == "predict" and is_own and not group.lead.kind)


def _is_tensors(group: Group) -> bool:
    return group.lead.case.has_tensors
