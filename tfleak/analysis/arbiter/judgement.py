"""Picks the strongest explanation of each account, and groups the accounts by cause."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.arbiter.contradictions import is_contradicted
from tfleak.analysis.arbiter.group import Claim, Group
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.timeline import Series, minus, total
from tfleak.analysis.rules.rule import AcrossRules, Case, Rule, Strength
from tfleak.analysis.rules.unexplained import UNEXPLAINED
from tfleak.report import Kind, Verdict

# A leak brings headers, padding and small objects with it, up to this share of its own bytes.
_SIDE_EFFECT_SHARE = 0.25

_CallPath = tuple[Hashable, ...]


@dataclass(frozen=True)
class Judgement:
    """The groups of one memory space, by verdict. Each list has the largest first."""

    breakdown: Breakdown
    findings: list[Group] = field(default_factory=list)
    doubts: list[Group] = field(default_factory=list)  # growth that may turn out to be a leak
    harmless: list[Group] = field(default_factory=list)


def judge(breakdown: Breakdown, rules: Sequence[Rule]) -> Judgement:
    """Explain, group and judge all the accounts of one memory space."""
    cases = [Case(account, breakdown) for account in breakdown.accounts if account.peak]
    claims = [_strongest_claim(case, rules) for case in cases]
    groups = _largest_first(_group_by_cause(claims))
    groups = _discount_freed_slack(groups)
    groups = _merge_scattered_growth(groups)

    judgement = Judgement(breakdown)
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

    Claims that the measurements contradict are dropped first, and then those that another claim
    supersedes. Of equally strong claims, a fault beats data in use, which beats a doubt. Any tie
    that remains is settled by name, so that neither the order of the rules nor their wording
    matters.
    """
    answers = []
    superseded: set[Kind] = set()
    for rule in rules:
        explanation = rule.explain(case)
        if explanation and not is_contradicted(Claim(case, rule.kind, explanation)):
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
    return group.footprint.shape.gained


def _largest_first(groups: Sequence[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: max(group.footprint.held, _gained(group)), reverse=True)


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
    leaked = sum(group.footprint.held for group in groups if group.verdict is Verdict.LEAK)
    if not merged.footprint.shape.grows or gained <= _SIDE_EFFECT_SHARE * leaked:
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
            case = Case(replace(slack, reported=remaining), group.lead.case.breakdown)
            group = _make_group([replace(group.lead, case=case)])
        result.append(group)
    return result


def _freed_since_peak(account: Account) -> Series:
    """Return, for each sample, how far the account is below its highest value so far."""
    running_peak = list(accumulate(account.reported or account.bytes, max))
    return minus(running_peak, account.bytes)
