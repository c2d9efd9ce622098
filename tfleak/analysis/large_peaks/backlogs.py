"""Finds the lines whose memory built up while a loop ran, and drained before the loop ended.

That is the shape of a queue in front of a slower consumer. It ends where it began, so no rule sees
any growth in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.arbiter.peaks import LargePeak
from tfleak.analysis.large_peaks.moment import Moment, keeper_evidence
from tfleak.analysis.model.phases import CLOCKS, Phase
from tfleak.analysis.rules.rule import Description
from tfleak.report import Kind
from tfleak.report.fixes import Advice
from tfleak.report.words import counted, size

# A line that has under this share of its peak has drained.
_EMPTY_SHARE = 0.25
# A fast producer is far ahead by the loop's first sample, so only this share must come later.
_LEAST_RISE_SHARE = 0.25
# A consumer frees items one by one. A fall of this share between two samples is a release.
_RELEASE_SHARE = 0.5
# A line that has this share of its peak for half of the loop has met a limit, as a buffer does.
_LEVEL_SHARE = 0.9


@dataclass(frozen=True)
class _Backlog:
    account: Account
    phase: Phase
    fullest: int  # the index of a sample
    repetitions_to_drain: int

    @property
    def bytes(self) -> float:
        return self.account.resident[self.fullest]


def find(moment: Moment) -> Iterator[LargePeak]:
    """Yield a candidate for each line whose backlog was a large share of the peak."""
    for account in moment.lines:
        if not moment.is_large(max(account.resident, default=0)):
            continue
        for phase in moment.process.phases:
            backlog = _backlog_in(moment, account, phase)
            if backlog:
                yield moment.candidate(Kind.BACKLOG, _describe(moment, backlog), backlog.bytes)
                break


def _backlog_in(moment: Moment, account: Account, phase: Phase) -> _Backlog | None:
    """Return the line's backlog, if its highest point is in this phase and has that shape."""
    held = account.resident
    peak = max(held)
    fullest = held.index(peak)
    first, last = _start_of_producing(moment, phase), phase.indices[-1]
    empty = _EMPTY_SHARE * peak
    # What was there before the loop is its data, even if the loop uses it up.
    if not first <= fullest <= last or peak - held[first] < _LEAST_RISE_SHARE * peak:
        return None
    if median_low(held[index] for index in phase.indices) >= _LEVEL_SHARE * peak:
        return None
    drained = next((index for index in range(fullest, last + 1) if held[index] <= empty), None)
    if drained is None:
        return None
    falls = [earlier - later for earlier, later in pairwise(held[fullest : drained + 1])]
    unit = phase.axes[-1].unit
    repetitions = round(phase.repetitions_between(unit, fullest, drained))
    if max(falls) >= _RELEASE_SHARE * peak:
        return None
    if unit in CLOCKS:
        # With no count, the fall may be one slow backward pass, unless a pool made the memory.
        if first == phase.indices[0]:
            return None
    elif repetitions < moment.process.policy.fewest_repetitions:
        return None
    return _Backlog(account, phase, fullest, max(repetitions, 1))


def _start_of_producing(moment: Moment, phase: Phase) -> int:
    """Return a loop's first sample, or that of a pool's tasks which came just before it.

    While a pool's tasks are the busier, they count as the job's phase, in place of the loop.
    """
    first = phase.indices[0]
    earlier = [other for other in moment.process.phases if other.indices[0] < first]
    previous = max(earlier, key=lambda other: other.indices[0], default=None)
    if previous and previous.kind == "task":
        return previous.indices[0]
    return first


def _describe(moment: Moment, backlog: _Backlog) -> Description:
    line, phase = backlog.account.line, backlog.phase
    assert line
    loop = "the loop"
    if phase.code:
        loop += f" at {moment.process.locations.line(phase.code.frame)}"
    repetitions = counted(backlog.repetitions_to_drain, phase.axes[-1].unit)
    evidence = [
        f"{moment.describe_share(backlog.bytes)} It built up ahead of {loop}, and then most of it"
        f" was freed little by little, over {repetitions}.",
    ]
    keeper = moment.main_keeper([backlog.account])
    if keeper:
        evidence.append(keeper_evidence(keeper))
    evidence.append(
        "That is how a queue behaves when its producer is faster than its consumer. Unless"
        " something limits it, a longer input makes it larger."
    )
    advice = Advice(
        "Limit how far this line runs ahead of the loop: give its queue a `maxsize`, or hand out"
        " the work a few items at a time. A pool's `imap` and an executor's `map` take their whole"
        " input without waiting for the loop."
    )
    return Description(
        summary=f"a backlog of results takes {size(backlog.bytes)}",
        evidence=evidence,
        fixes=[advice],
        call=line.call,
        kept_by=keeper.reference.expression if keeper else None,
    )
