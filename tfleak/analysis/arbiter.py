"""Takes the strongest explanation of each account, joins those with one cause, and judges them.

Shape and ceiling give the verdict. A rule gives only the words.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from statistics import median_low

from tfleak.analysis.accounts import segmenter
from tfleak.analysis.accounts.account import Account, Holder, joined
from tfleak.analysis.accounts.books import Books
from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.timeline import minus, total
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Rule, Strength
from tfleak.analysis.rules.unexplained import UNEXPLAINED
from tfleak.report import Kind, Verdict


@dataclass(frozen=True)
class Claim:
    case: Case
    kind: Kind | None
    explanation: Explanation


@dataclass(frozen=True, eq=False)
class Group:
    """Accounts with one cause."""

    claims: Sequence[Claim]  # the largest first
    lead: Claim  # whose words are used

    @cached_property
    def account(self) -> Account:
        return joined([claim.case.account for claim in self.claims])

    @cached_property
    def ends(self) -> bool:
        """Whether that is proven, by a limit that could matter."""
        limit, policy = self.account.space.limit, self.lead.case.policy
        ceiling = self._proven_ceiling or 0
        is_nominal = limit and policy.nominal_ceiling * limit <= ceiling < math.inf
        return self.lead.explanation.ends and not is_nominal

    @cached_property
    def fault(self) -> Fault:
        account, policy = self.account, self.lead.case.policy
        shape, held, ceiling = account.shape, self._held(), self._proven_ceiling
        is_rising = shape.form in (Form.GROWING, Form.FILLING, Form.UNEVEN)
        if account.holder is Holder.STAGE or not account.phases:
            # With no ceiling to go by, one that has been emptied was as full as it gets.
            last = max((phase.indices[-1] for phase in account.phases), default=-1)
            is_rising = segmenter.is_climbing(account.bytes, policy)
            is_rising &= ceiling is not None or account.bytes[last] > policy.minor * held
        if not self.ends:
            ceiling = None if shape.growth or account.holder.is_slack else held + shape.to_come
        known = None if ceiling is None or math.isinf(ceiling) else round(max(ceiling, held))
        is_filling = is_rising and (known is None or held < (1 - policy.minor / 2) * known)
        cases = [claim.case for claim in self.claims]
        return Fault(
            cases, shape, round(held), known, is_filling and (self.ends or not shape.growth)
        )

    @cached_property
    def verdict(self) -> Verdict:
        fault, policy, explanation = self.fault, self.lead.case.policy, self.lead.explanation
        shape = fault.shape
        if explanation.doubt:
            is_much = max(shape.gained, fault.held) >= policy.least_leak
            return Verdict.INCONCLUSIVE if is_much else Verdict.HEALTHY
        if explanation.describe is None:
            return Verdict.HEALTHY
        if self.account.holder.is_slack:
            return Verdict.ALLOCATOR if fault.held else Verdict.HEALTHY
        if shape.growth and not self.ends:
            if shape.grows and shape.gained >= policy.least_leak:
                return Verdict.LEAK
            least = policy.least_noticeable if shape.grows else policy.least_leak
            return Verdict.INCONCLUSIVE if shape.gained >= least else Verdict.HEALTHY
        if explanation.is_intended:
            needed = max(self.lead.case.books.total) + (fault.ceiling or 0) - fault.held
            return (
                Verdict.RETAINED
                if needed > (self.account.space.limit or math.inf)
                else Verdict.HEALTHY
            )
        size = max(fault.held, max(self.account.bytes) if self.account.stage else 0)
        size *= 2 if explanation.is_copied else 1
        if fault.is_filling:
            is_open = self._proven_ceiling == math.inf and size >= policy.least_leak
            size = math.inf if is_open else max(size, fault.ceiling or 0)
        return Verdict.RETAINED if size >= policy.least_retained else Verdict.HEALTHY

    @cached_property
    def _proven_ceiling(self) -> float | None:
        """The most that those of its accounts which exist at one time can hold together."""
        if self.lead.explanation.ceiling is None:
            return None
        accounts = [
            (c.case.account, c.explanation.ceiling or c.case.account.peak) for c in self.claims
        ]
        moments = {account.life[1] for account, _ in accounts}
        at_once = (
            sum(most for a, most in accounts if a.life[0] <= at <= a.life[1]) for at in moments
        )
        return max(at_once)

    def _held(self) -> float:
        account, policy = self.account, self.lead.case.policy
        shape = account.shape
        if account.holder.is_slack:
            return _wasted(account, self.lead.case.books)
        if account.holder is Holder.STAGE:  # their peaks need not have come together
            data = total(
                (
                    c.case.account.on_clock(s.bytes)
                    for c in self.claims
                    if (s := c.case.account.stage)
                ),
                len(account.bytes),
            )
            return max(*data, *(claim.case.account.peak for claim in self.claims))
        is_part = not (account.line or account.library or account.clock)
        if shape.has_risen and (is_part or (shape.growth and not self.ends)):
            return shape.gained
        if shape.form is Form.SAWTOOTH:
            return account.peak
        return max(shape.gained, segmenter.lasting(account.resident, policy), account.resident[-1])


@dataclass(frozen=True)
class Judgement:
    """Of one space, each list with the largest first."""

    books: Books
    findings: list[Group] = field(default_factory=list)
    doubts: list[Group] = field(default_factory=list)  # growth that may turn out to be a leak
    harmless: list[Group] = field(default_factory=list)


def judge(books: Books, rules: Sequence[Rule]) -> Judgement:
    cases = (Case(account, books) for account in books.accounts if account.peak)
    groups = sorted(_groups([_strongest(case, rules) for case in cases]), key=_size, reverse=True)
    groups = _with_the_scattered(_without_old_slack(groups))
    return Judgement(
        books,
        [g for g in groups if g.verdict not in (Verdict.HEALTHY, Verdict.INCONCLUSIVE)],
        [group for group in groups if group.verdict is Verdict.INCONCLUSIVE],
        [group for group in groups if group.verdict is Verdict.HEALTHY],
    )


def _strongest(case: Case, rules: Sequence[Rule]) -> Claim:
    """Of equals, the one that finds fault, and then the first by name."""
    claims = [(r, Claim(case, r.kind, found)) for r in rules if (found := r.explain(case))]
    if not claims:
        return _unexplained(case)
    _, claim = max(claims, key=lambda c: (c[1].explanation.strength, c[0].kind or "", c[0].cause))
    return claim


def _unexplained(case: Case) -> Claim:
    explanation = UNEXPLAINED.explain(case)
    assert explanation
    return Claim(case, UNEXPLAINED.kind, explanation)


def _groups(claims: Sequence[Claim]) -> Iterator[Group]:
    leaders = list(range(len(claims)))
    first_with: dict[Hashable, int] = {}
    workers_paths = {_call_path(claim.case.account) for claim in claims if claim.case.account.clock}

    def leader(n: int) -> int:
        while leaders[n] != n:
            leaders[n] = n = leaders[leaders[n]]
        return n

    for n, claim in enumerate(claims):
        # Ids are one process's own. What workers have in common is their code.
        account, own = claim.case.account, (claim.kind, claim.explanation.ends, claim.case.process)
        causes: list[Hashable] = [
            (claim.case.process, cause) if isinstance(cause, str) else (*own, cause)
            for cause in claim.explanation.cause
        ]
        if account.clock:
            # A forked worker's path goes on into the code that forked it. A worker that replaces
            # it is often forked from a library's thread, and has only the first part of that path.
            path = _call_path(account)
            parts = (path[:length] for length in range(1, len(path) + 1))
            causes.append(next(part for part in parts if part in workers_paths))
        for cause in causes:
            leaders[leader(n)] = leader(first_with.setdefault(cause, n))
    members: dict[int, list[Claim]] = {}
    for n, claim in enumerate(claims):
        members.setdefault(leader(n), []).append(claim)
    return (_group(same) for same in members.values())


def _call_path(account: Account) -> tuple[Hashable, ...]:
    """Return the account's name, and then its lines from the innermost outwards."""
    return (account.name, *map(place_of, account.call.frames if account.call else ()))


def _group(claims: Sequence[Claim]) -> Group:
    largest = sorted(claims, key=lambda claim: -_gain(claim.case.account))
    lead = largest[0]
    if lead.case.account.clock:  # not every worker lives long enough to show its cause
        lead = max(largest, key=lambda claim: claim.explanation.strength)
    return Group([lead, *(claim for claim in largest if claim is not lead)], lead)


def _gain(account: Account) -> float:
    return account.shape.gained if account.shape.has_risen and not account.stage else account.peak


def _size(group: Group) -> float:
    return max(group.fault.held, group.fault.shape.gained)


def _with_the_scattered(groups: list[Group]) -> list[Group]:
    """Accounts that each grow too little, or only once, may be a leak together."""
    loose = [
        group
        for group in groups
        if group.verdict in (Verdict.HEALTHY, Verdict.INCONCLUSIVE)
        and not (group.ends or group.lead.explanation.doubt or group.account.holder.is_slack)
        and (group.lead.kind or group.lead.explanation.strength is Strength.PRESUMED)
        and group.fault.shape.gained > 0
    ]
    if len(loose) < 2:
        return groups
    largest = max(loose, key=lambda group: group.fault.shape.gained)
    claims = [c for g in sorted(loose, key=lambda g: -g.fault.shape.gained) for c in g.claims]
    together = Group(claims, _unexplained(largest.lead.case))
    policy, gained = largest.lead.case.policy, together.fault.shape.gained
    if largest.lead.kind and largest.fault.shape.gained >= policy.most * gained:
        together = Group(claims, largest.lead)
    leaked = sum(group.fault.held for group in groups if group.verdict is Verdict.LEAK)
    # Beside a leak, a little scattered growth is only what that drags along.
    if not together.fault.shape.grows or gained <= policy.tolerance * leaked:
        return groups
    if together.verdict is Verdict.HEALTHY:
        return groups
    taken = set(loose)
    return sorted([*(g for g in groups if g not in taken), together], key=_size, reverse=True)


def _without_old_slack(groups: list[Group]) -> list[Group]:
    """What a finding held and has since freed is that finding's, not the allocator's fault."""
    holders = [g for g in groups if g.verdict is Verdict.RETAINED and not g.account.clock]
    result = []
    for group in groups:
        if group.verdict is Verdict.ALLOCATOR and holders:
            account = group.account
            freed = (minus([*_highs(h.account)], h.account.bytes) for h in holders)
            left = minus(account.reported or account.bytes, total(freed, len(account.bytes)))
            case = Case(replace(account, reported=left), group.lead.case.books)
            group = _group([replace(group.lead, case=case)])
        result.append(group)
    return result


def _highs(account: Account) -> Iterator[float]:
    return accumulate(account.reported or account.bytes, max)


def _wasted(account: Account, books: Books) -> float:
    """The usual slack, if it is much for most of the run or is growing; otherwise 0."""
    process, pool = account.space.process, account.space.pool
    policy, times, start = process.policy, process.timeline.times, process.timeline.start
    share = policy.idle_gpu_share if pool else policy.slack_share
    wholes = books.total if pool else [sample.rss or 0 for sample in process.timeline.samples]
    idle = [*map(min, account.reported or account.bytes, account.resident)]
    much = [
        i
        for i in range(start + 1, len(idle))
        if idle[i] >= max(policy.least_slack, share * wholes[i])
    ]
    seconds = sum(times[index] - times[index - 1] for index in much)
    if much and seconds > policy.most * (times[-1] - times[start]):
        return median_low(idle[index] for index in much)
    shape = account.shape
    return idle[shape.end] if shape.grows and shape.end in much else 0
