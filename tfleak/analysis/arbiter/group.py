"""Measures and judges a group of accounts that have one cause.

The verdict follows from the shape of the group's sum, and from the ceiling that its rule gives.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

from tfleak.analysis import trend
from tfleak.analysis.accounts.account import Account, Holder, sum_accounts
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.accounts.shapes import Form
from tfleak.analysis.model.timeline import total
from tfleak.analysis.policy import Policy
from tfleak.analysis.rules.rule import Case, Explanation, Footprint
from tfleak.report import Kind, Verdict

# Ceilings are estimates, so a holder with this share of its ceiling counts as full.
_FULL_SHARE = 0.95
# A holder that ends with no more than this share of its peak has been emptied.
_EMPTIED_SHARE = 0.1
# Slack is normal after a peak. It is a fault if it lasts for more than this share of the run.
_WASTEFUL_TIME_SHARE = 0.5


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
        return sum_accounts([claim.case.account for claim in self.claims])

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
    def footprint(self) -> Footprint:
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
        """Judge the group: first by what its rule says, and then by its growth and its size."""
        footprint, explanation = self.footprint, self.lead.explanation
        if explanation.doubt:
            is_large = max(footprint.shape.gained, footprint.held) >= self._policy.least_leak
            return Verdict.INCONCLUSIVE if is_large else Verdict.HEALTHY
        if explanation.describe is None:
            return Verdict.HEALTHY
        if self.account.holder.is_slack:
            return Verdict.ALLOCATOR if footprint.held else Verdict.HEALTHY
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
        last_samples = {claim.case.account.lifetime[1] for claim in self.claims}
        return max(self._sum_ceilings_at(sample) for sample in last_samples)

    def _sum_ceilings_at(self, sample: int) -> float:
        ceilings = []
        for claim in self.claims:
            first, last = claim.case.account.lifetime
            if first <= sample <= last:
                ceilings.append(claim.explanation.ceiling or claim.case.account.peak)
        return sum(ceilings)

    def _held_bytes(self) -> float:
        """Return the size to report for the group, leaving out temporaries."""
        account = self.account
        shape = account.shape
        if account.holder.is_slack:
            return _wasted_slack(account, self.lead.case.breakdown)
        if account.holder is Holder.STAGE:
            return self._peak_of_stages()
        # A catch-all account has a baseline that is no part of the fault.
        is_catch_all = not (account.line or account.library or account.is_worker)
        if shape.has_risen and (is_catch_all or self._grows_without_bound):
            return shape.gained
        if shape.form is Form.SAWTOOTH:
            return account.peak
        sustained = trend.sustained_level(account.resident, self._policy)
        return max(shape.gained, sustained, account.resident[-1])

    def _peak_of_stages(self) -> float:
        """Return the most that the stages held at once. They may peak at different times."""
        accounts = [claim.case.account for claim in self.claims]
        buffers = [account.resample(account.stage.bytes) for account in accounts if account.stage]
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
        if not trend.is_climbing(account.bytes, self._policy):
            return False
        if self._proven_ceiling is not None:
            return True
        # With no ceiling to go by, assume that a holder was full if it has been emptied since.
        last_sample = max((phase.indices[-1] for phase in account.phases), default=-1)
        return account.bytes[last_sample] > _EMPTIED_SHARE * held

    def _judge_unbounded_growth(self) -> Verdict:
        shape, policy = self.footprint.shape, self._policy
        if shape.grows and shape.gained >= policy.least_leak:
            return Verdict.LEAK
        threshold = policy.least_noticeable if shape.grows else policy.least_leak
        return Verdict.INCONCLUSIVE if shape.gained >= threshold else Verdict.HEALTHY

    def _would_exceed_limit(self) -> bool:
        """Return whether the job would pass its memory limit with the group at its ceiling."""
        needed = (
            max(self.lead.case.breakdown.total)
            + (self.footprint.ceiling or 0)
            - self.footprint.held
        )
        return needed > (self.account.space.limit or math.inf)

    def _bytes_at_stake(self) -> float:
        """Return how much memory a bounded group costs the job, now or once it is full."""
        footprint = self.footprint
        size: float = footprint.held
        if self.account.stage:
            size = max(size, max(self.account.bytes))
        if not footprint.is_filling:
            return size
        if self._proven_ceiling == math.inf and size >= self._policy.least_leak:
            return math.inf
        return max(size, footprint.ceiling or 0)


def _wasted_slack(account: Account, breakdown: Breakdown) -> float:
    """Return the typical slack if it is large for most of the run or is growing, or else 0."""
    process = account.space.process
    policy, times, start = process.policy, process.timeline.times, process.timeline.start
    if account.space.pool:
        share, totals = policy.idle_gpu_share, breakdown.total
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
