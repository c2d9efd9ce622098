"""Caps the growth in workers that are replaced, as with gunicorn's `--max-requests`."""

from collections import defaultdict
from collections.abc import Sequence

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.forecast.term import Term, growth_of
from tfleak.analysis.forecast.trend import lump
from tfleak.analysis.model.process import Process
from tfleak.report import Verdict
from tfleak.report.words import size

_SILENT_FOR = 1.0  # seconds. A process that is alive is sampled at least twice as often


class Turnover:
    """Knows how much each line or stage held in the workers that have been replaced."""

    def __init__(self, judgements: Sequence[Judgement]) -> None:
        self._accounts: dict[tuple[str, str], list[Account]] = defaultdict(list)
        for judgement in judgements:
            for account in judgement.books.accounts:
                process = account.space.process
                if _is_worker(process) and account.peak >= process.policy.least_noticeable:
                    self._accounts[_holder(account)].append(account)

    def term(self, group: Group) -> Term | None:
        """Return the term of growth that ends when its worker is replaced, or None for any other.

        The workers have already been seen at their largest, so the likely peak does not rise. At
        worst they all reach that size at the same moment.
        """
        accounts = [claim.case.account for claim in group.claims]
        policy, name = group.lead.case.policy, group.account.name
        if not all(_is_worker(account.space.process) for account in accounts):
            return None
        replaced = self._replaced(group.account)
        if not replaced:
            return None

        room = 0.0
        for account in accounts:
            earlier = self._replaced(account)
            if not earlier or account in earlier:
                continue
            most = (1 + policy.tolerance) * max(other.peak for other in earlier)
            now = (account.own or account.bytes)[-1]
            if now > most + policy.least_leak:
                return None  # this worker has outlived the others, and may never be replaced
            room += max(most - now, 0)

        largest = size(max(account.peak for account in replaced))
        claim = f"{growth_of(group.account)} ends when its worker is replaced, at about {largest}"
        unknown = None
        if len({account.space.process for account in replaced}) == 1:
            unknown = f"{name} grows in workers, and only one was seen to be replaced"
        is_finding = group.verdict is not Verdict.HEALTHY
        return Term(high=lump(room), claim=claim, unknown=unknown, is_finding=is_finding)

    def _replaced(self, account: Account) -> list[Account]:
        """Return the same holder's accounts in the workers that ended before another began."""
        alike = self._accounts.get(_holder(account), [])
        processes = [other.space.process for other in alike]
        newest = max((process.stream.opened.time for process in processes), default=0)
        last_seen = max((process.timeline.times[-1] for process in processes), default=0)
        ended_by = min(newest, last_seen - _SILENT_FOR)
        return [other for other in alike if other.space.process.timeline.times[-1] < ended_by]


def _holder(account: Account) -> tuple[str, str]:
    return account.space.device, account.name


def _is_worker(process: Process) -> bool:
    return process.lead is not None or any(phase.is_served for phase in process.phases)
