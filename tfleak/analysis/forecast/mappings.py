"""Bounds growth of unknown origin by the address space that the job has mapped.

An array that was allocated before tfleak attached takes RAM as its pages are first written. That
looks like a leak, except that the job maps nothing new, so it must stop when its mappings are full.
"""

from dataclasses import replace

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.mapped import newly_mapped_share
from tfleak.analysis.arbiter import Group
from tfleak.analysis.forecast.term import Term, growth_of
from tfleak.analysis.forecast.trend import Curve
from tfleak.analysis.model.progress import Progress
from tfleak.report.words import size


def split(group: Group, term: Term, progress: Progress) -> list[Term] | None:
    """Split a term into growth in new mappings, which goes on, and growth in old ones, which ends.

    Return None if the job maps memory as fast as it grows, or if that cannot be told.
    """
    account, process = group.account, progress.process
    is_in_doubt = bool(group.lead.explanation.doubt)
    if account.holder is Holder.SHARED and is_in_doubt:
        return [_in_shared_memory(account)]
    is_attached = bool(process.launch and process.launch.attached)
    if account.holder is not Holder.UNEXPLAINED or account.space.pool or account.is_worker:
        return None
    if not (is_attached or is_in_doubt):
        return None
    new = newly_mapped_share(account, group.lead.case.books)
    if new is None or new >= 1 - process.policy.tolerance:
        return None
    if is_in_doubt:
        new = 0

    last = process.timeline.samples[progress.indices[-1]]
    room = (last.mapped or 0) - (last.anonymous or 0)
    if room <= 0 and not new:  # it has more resident than its private mappings could hold
        return [_in_shared_memory(account)]
    room = max(room, 0)
    _, likely, high = (curve.times(1 - new) for curve in term.curves)
    unknown = None
    if progress.left is None or high.at(progress.left) > room:
        unknown = "it is filling memory that it mapped earlier, and may map more when that is full"
    in_old = Term(
        Curve(),
        replace(likely, most=min(likely.most, room)),
        replace(high, most=min(high.most, room)),
        f"{growth_of(account)} fills earlier mappings, which have {size(room)} left",
        unknown=unknown,
    )
    if not new:
        return [in_old]
    low, likely, high = (curve.times(new) for curve in term.curves)
    claim = f"{growth_of(account)} is partly in new mappings, and that part goes on"
    return [Term(low, likely, high, claim), in_old]


def _in_shared_memory(account: Account) -> Term:
    claim = f"{growth_of(account)} may fill what was mapped earlier, and is not counted"
    return Term(claim=claim, unknown="shared memory of unknown size is being written")
