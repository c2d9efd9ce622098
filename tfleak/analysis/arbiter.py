"""Picks the strongest explanation of each account, groups accounts by cause, and judges each group.

The verdict follows from a group's shape and ceiling. The text of a finding comes from its rule.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from statistics import median_low

from tfleak.analysis.accounts import segmenter
from tfleak.analysis.accounts.account import Account, Holder, joined
from tfleak.analysis.accounts.books import Books
from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.timeline import Series, minus, total
from tfleak.analysis.policy import Policy
from tfleak.analysis.rules.rule import AcrossRules, Case, Explanation, Footprint, Rule, Strength
from tfleak.analysis.rules.unexplained import UNEXPLAINED
from tfleak.report import Kind, Verdict

# Ceilings are estimates, so a holder with this share of its ceiling counts as full.
_FULL_SHARE = 0.95
# A holder that ends with no more than this share of its peak has been emptied.
_EMPTIED_SHARE = 0.1
# A leak brings headers, padding and small objects with it, up to this share of its own bytes.
_SIDE_EFFECT_SHARE = 0.25
# Slack is normal after a peak. It is a fault if it lasts for more than this share of the run.
_WASTEFUL_TIME_SHARE = 0.5

_CallPath = tuple[Hashable, ...]


@dataclass(frozen=True)
class Claim:
    """One rule's explanation of one account."""

    case: Case
    kind: Kind | None
    explanation: Explanation


@dataclass(frozen=True, eq=False)
class Group:
    """Accounts that have the same cause, and are judged as one."""

    claims: Sequence[Claim]  # the largest first
    lead: Claim  # the claim whose explanation describes the group

    @cached_property
    def account(self) -> Account:
        """Return the sum of the group's accounts."""
        return joined([claim.case.account for claim in self.claims])

    @cached_property
    def ends(self) -> bool:
        """Return whether a rule has proven that the group cannot grow for ever.

        A ceiling far beyond the memory limit does not count, as the job would be killed first.
        """
        limit = self.account.space.limit
        ceiling = self._proven_ceiling or 0
        if limit and self._policy.nominal_ceiling * limit <= ceiling < math.inf:
            return False
        return self.lead.explanation.ends

    @cached_property
    def fault(self) -> Footprint:
        """Return the figures that the verdict and the finding's text are based on."""
        held = self._held_bytes()
        ceiling = self._ceiling_bytes(held)
        return Footprint(
            cases=[claim.case for claim in self.claims],
            shape=self.account.shape,
            held=round(held),
            ceiling=ceiling,
            is_filling=self._is_filling(held, ceiling),
        )

    @cached_property
    def verdict(self) -> Verdict:
        fault, explanation = self.fault, self.lead.explanation
        if explanation.doubt:
            is_large = max(fault.shape.gained, fault.held) >= self._policy.least_leak
            return Verdict.INCONCLUSIVE if is_large else Verdict.HEALTHY
        if explanation.describe is None:
            return Verdict.HEALTHY
        if self.account.holder.is_slack:
            return Verdict.ALLOCATOR if fault.held else Verdict.HEALTHY
        if self._grows_without_bound:
            return self._judge_unbounded_growth()
        if explanation.is_intended:
            return Verdict.RETAINED if self._would_exceed_limit() else Verdict.HEALTHY
        is_large = self._bytes_at_stake() >= self._policy.least_retained
        return Verdict.RETAINED if is_large else Verdict.HEALTHY

    @property
    def _policy(self) -> Policy:
        return self.lead.case.policy

    @property
    def _grows_without_bound(self) -> bool:
        return self.account.shape.growth is not None and not self.ends

    @cached_property
    def _proven_ceiling(self) -> float | None:
        """Return the largest sum of the ceilings of accounts that exist at the same time."""
        if self.lead.explanation.ceiling is None:
            return None
        last_samples = {claim.case.account.life[1] for claim in self.claims}
        return max(self._sum_ceilings_at(sample) for sample in last_samples)

    def _sum_ceilings_at(self, sample: int) -> float:
        ceilings = []
        for claim in self.claims:
            first, last = claim.case.account.life
            if first <= sample <= last:
                ceilings.append(claim.explanation.ceiling or claim.case.account.peak)
        return sum(ceilings)

    def _held_bytes(self) -> float:
        """Return the size to report for the group, leaving out temporaries."""
        account = self.account
        shape = account.shape
        if account.holder.is_slack:
            return _wasted_slack(account, self.lead.case.books)
        if account.holder is Holder.STAGE:
            return self._peak_of_stages()
        # A catch-all account has a baseline that is no part of the fault.
        is_catch_all = not (account.line or account.library or account.is_worker)
        if shape.has_risen and (is_catch_all or self._grows_without_bound):
            return shape.gained
        if shape.form is Form.SAWTOOTH:
            return account.peak
        sustained = segmenter.lasting(account.resident, self._policy)
        return max(shape.gained, sustained, account.resident[-1])

    def _peak_of_stages(self) -> float:
        """Return the most that the stages held at once. They may peak at different times."""
        accounts = [claim.case.account for claim in self.claims]
        buffers = [account.on_clock(account.stage.bytes) for account in accounts if account.stage]
        combined = total(buffers, len(self.account.bytes))
        return max(*combined, *(account.peak for account in accounts))

    def _ceiling_bytes(self, held: float) -> int | None:
        """Return the most that the group can come to hold, or None if no bound is known."""
        shape = self.account.shape
        if self.ends:
            ceiling = self._proven_ceiling
        elif shape.growth or self.account.holder.is_slack:
            ceiling = None
        else:
            ceiling = held + shape.to_come
        if ceiling is None or math.isinf(ceiling):
            return None
        return round(max(ceiling, held))

    def _is_filling(self, held: float, ceiling: int | None) -> bool:
        """Return whether the group is still rising towards a ceiling, known or not."""
        if self._grows_without_bound or not self._is_rising(held):
            return False
        return ceiling is None or held < _FULL_SHARE * ceiling

    def _is_rising(self, held: float) -> bool:
        account = self.account
        if account.holder is not Holder.STAGE and account.phases:
            return account.shape.form in (Form.GROWING, Form.FILLING, Form.UNEVEN)
        if not segmenter.is_climbing(account.bytes, self._policy):
            return False
        if self._proven_ceiling is not None:
            return True
        # With no ceiling to go by, assume that a holder was full if it has been emptied since.
        last_sample = max((phase.indices[-1] for phase in account.phases), default=-1)
        return account.bytes[last_sample] > _EMPTIED_SHARE * held

    def _judge_unbounded_growth(self) -> Verdict:
        shape, policy = self.fault.shape, self._policy
        if shape.grows and shape.gained >= policy.least_leak:
            return Verdict.LEAK
        threshold = policy.least_noticeable if shape.grows else policy.least_leak
        return Verdict.INCONCLUSIVE if shape.gained >= threshold else Verdict.HEALTHY

    def _would_exceed_limit(self) -> bool:
        """Return whether the job would pass its memory limit with the group at its ceiling."""
        needed = max(self.lead.case.books.total) + (self.fault.ceiling or 0) - self.fault.held
        return needed > (self.account.space.limit or math.inf)

    def _bytes_at_stake(self) -> float:
        """Return how much memory a bounded group costs the job, now or once it is full."""
        fault = self.fault
        size: float = fault.held
        if self.account.stage:
            size = max(size, max(self.account.bytes))
        if not fault.is_filling:
            return size
        if self._proven_ceiling == math.inf and size >= self._policy.least_leak:
            return math.inf
        return max(size, fault.ceiling or 0)


@dataclass(frozen=True)
class Judgement:
    """The groups of one memory space, by verdict. Each list has the largest first."""

    books: Books
    findings: list[Group] = field(default_factory=list)
    doubts: list[Group] = field(default_factory=list)  # growth that may turn out to be a leak
    harmless: list[Group] = field(default_factory=list)


def judge(books: Books, rules: Sequence[Rule]) -> Judgement:
    """Explain, group and judge all the accounts of one memory space."""
    cases = [Case(account, books) for account in books.accounts if account.peak]
    claims = [_strongest_claim(case, rules) for case in cases]
    groups = _largest_first(_group_by_cause(claims))
    groups = _discount_freed_slack(groups)
    groups = _merge_scattered_growth(groups)

    judgement = Judgement(books)
    for group in groups:
        if group.verdict is Verdict.HEALTHY:
            judgement.harmless.append(group)
        elif group.verdict is Verdict.INCONCLUSIVE:
            judgement.doubts.append(group)
        else:
            judgement.findings.append(group)
    return judgement


def _strongest_claim(case: Case, rules: Sequence[Rule]) -> Claim:
    """Return the claim with the strongest evidence.

    Claims that another claim supersedes are dropped first. Of equally strong claims, a fault
    beats data in use, which beats a doubt. Any tie that remains is settled by name, so that neither
    the order of the rules nor their wording matters.
    """
    answers = []
    superseded: set[Kind] = set()
    for rule in rules:
        explanation = rule.explain(case)
        if explanation:
            answers.append((rule, explanation))
            superseded.update(rule.supersedes)

    ranked = []
    for rule, explanation in answers:
        if rule.kind not in superseded:
            rank = (explanation.strength, rule.kind or "", not explanation.doubt, rule.name)
            ranked.append((rank, Claim(case, rule.kind, explanation)))
    if not ranked:
        return _unexplained_claim(case)
    _, claim = max(ranked, key=lambda entry: entry[0])
    return claim


def _unexplained_claim(case: Case) -> Claim:
    explanation = UNEXPLAINED.explain(case)
    assert explanation
    return Claim(case, UNEXPLAINED.kind, explanation)


def _group_by_cause(claims: Sequence[Claim]) -> list[Group]:
    """Group the claims that share a cause, directly or through other claims (union-find)."""
    parents = list(range(len(claims)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            grandparent = parents[parents[index]]
            parents[index] = grandparent
            index = grandparent
        return index

    accounts = [claim.case.account for claim in claims]
    worker_paths = {_call_path(account) for account in accounts if account.is_worker}
    first_claim_with: dict[Hashable, int] = {}
    for index, claim in enumerate(claims):
        for key in _cause_keys(claim, worker_paths):
            first = first_claim_with.setdefault(key, index)
            parents[find_root(index)] = find_root(first)

    members: dict[int, list[Claim]] = {}
    for index, claim in enumerate(claims):
        members.setdefault(find_root(index), []).append(claim)
    return [_make_group(related) for related in members.values()]


def _cause_keys(claim: Claim, worker_paths: Collection[_CallPath]) -> list[Hashable]:
    """Return keys for a claim's causes. Claims that have a key in common belong together."""
    # A key may contain ids, which mean something only within one process.
    process = claim.case.process
    keys: list[Hashable] = []
    for key in claim.explanation.group_keys:
        if isinstance(key, AcrossRules):
            keys.append((process, key))
        else:
            keys.append((claim.kind, claim.explanation.ends, process, key))
    if claim.case.account.is_worker:
        # Workers are matched by their code. A forked worker's call path continues into the code
        # that forked it. Its replacement is often forked from a library's thread, and so has only
        # a prefix of that path. The shortest prefix that some worker has is common to both.
        path = _call_path(claim.case.account)
        prefixes = (path[:length] for length in range(1, len(path) + 1))
        keys.append(next(prefix for prefix in prefixes if prefix in worker_paths))
    return keys


def _call_path(account: Account) -> _CallPath:
    """Return the account's name, and then its lines from the innermost outwards."""
    frames = account.call.frames if account.call else ()
    return (account.name, *map(place_of, frames))


def _make_group(claims: Sequence[Claim]) -> Group:
    by_size = sorted(claims, key=lambda claim: -_account_size(claim.case.account))
    lead = by_size[0]
    if lead.case.account.is_worker:
        # Not every worker lives long enough to show its cause.
        lead = max(by_size, key=lambda claim: claim.explanation.strength)
    others = [claim for claim in by_size if claim is not lead]
    return Group([lead, *others], lead)


def _account_size(account: Account) -> float:
    if account.shape.has_risen and not account.stage:
        return account.shape.gained
    return account.peak


def _gained(group: Group) -> float:
    return group.fault.shape.gained


def _largest_first(groups: Sequence[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: max(group.fault.held, _gained(group)), reverse=True)


def _merge_scattered_growth(groups: list[Group]) -> list[Group]:
    """Merge the groups that grow too little, or only once, if their sum grows like a leak."""
    scattered = [group for group in groups if _may_be_part_of_a_leak(group)]
    if len(scattered) < 2:
        return groups
    scattered.sort(key=_gained, reverse=True)
    largest = scattered[0]
    policy = largest.lead.case.policy
    claims = [claim for group in scattered for claim in group.claims]

    merged = Group(claims, _unexplained_claim(largest.lead.case))
    gained = _gained(merged)
    if largest.lead.kind and _gained(largest) >= policy.cause_share * gained:
        merged = Group(claims, largest.lead)

    # A little scattered growth beside a leak is only a side effect of that leak.
    leaked = sum(group.fault.held for group in groups if group.verdict is Verdict.LEAK)
    if not merged.fault.shape.grows or gained <= _SIDE_EFFECT_SHARE * leaked:
        return groups
    if merged.verdict is Verdict.HEALTHY:
        return groups
    replaced = set(scattered)
    remaining = [group for group in groups if group not in replaced]
    return _largest_first([*remaining, merged])


def _may_be_part_of_a_leak(group: Group) -> bool:
    """Return whether a group gained memory that is neither a finding nor known to be harmless."""
    explanation = group.lead.explanation
    if group.verdict not in (Verdict.HEALTHY, Verdict.INCONCLUSIVE):
        return False
    if group.ends or explanation.doubt or group.account.holder.is_slack:
        return False
    if not group.lead.kind and explanation.strength is not Strength.PRESUMED:
        return False
    return _gained(group) > 0


def _discount_freed_slack(groups: list[Group]) -> list[Group]:
    """Subtract from the allocator's slack what a `retained` finding held and has since freed.

    That memory is the finding's fault, not the allocator's.
    """
    retained = [
        group.account
        for group in groups
        if group.verdict is Verdict.RETAINED and not group.account.is_worker
    ]
    result = []
    for group in groups:
        if group.verdict is Verdict.ALLOCATOR and retained:
            slack = group.account
            freed = total(map(_freed_since_peak, retained), len(slack.bytes))
            remaining = minus(slack.reported or slack.bytes, freed)
            case = Case(replace(slack, reported=remaining), group.lead.case.books)
            group = _make_group([replace(group.lead, case=case)])
        result.append(group)
    return result


def _freed_since_peak(account: Account) -> Series:
    """Return, for each sample, how far the account is below its highest value so far."""
    running_peak = list(accumulate(account.reported or account.bytes, max))
    return minus(running_peak, account.bytes)


def _wasted_slack(account: Account, books: Books) -> float:
    """Return the typical slack if it is large for most of the run or is growing, or else 0."""
    process = account.space.process
    policy, times, start = process.policy, process.timeline.times, process.timeline.start
    if account.space.pool:
        share, totals = policy.idle_gpu_share, books.total
    else:
        share, totals = policy.slack_share, [sample.rss or 0 for sample in process.timeline.samples]
    idle = list(map(min, account.reported or account.bytes, account.resident))

    wasteful_samples = []
    for index in range(start + 1, len(idle)):
        if idle[index] >= max(policy.least_slack, share * totals[index]):
            wasteful_samples.append(index)
    seconds = sum(times[index] - times[index - 1] for index in wasteful_samples)
    if wasteful_samples and seconds > _WASTEFUL_TIME_SHARE * (times[-1] - times[start]):
        return median_low(idle[index] for index in wasteful_samples)
    if account.shape.grows and account.shape.end in wasteful_samples:
        return idle[account.shape.end]
    return 0
