"""What a forecast takes for granted, and what keeps it from saying that the job fits."""

import math
from dataclasses import dataclass, field

from tfleak.analysis.forecast import early_end, pending
from tfleak.analysis.forecast.early_end import EarlyEnd
from tfleak.analysis.forecast.outlook import Outlook
from tfleak.analysis.forecast.pending import Pending
from tfleak.analysis.model.progress import Level, Progress
from tfleak.report.words import counted

NOTHING_GROWS = "Nothing grows."
_MOST_CLAIMS = 5


@dataclass(frozen=True)
class Grounds:
    assumptions: list[str]
    gaps: list[str]  # each a clause, for why the peak may be anything higher
    is_bounded: bool  # a peak can be given
    has_seen_all: bool  # apart from the pending work
    pending: list[Pending] = field(default_factory=list)
    early_end: EarlyEnd | None = None


def find(outlook: Outlook, limit: float | None, taken: float) -> Grounds:
    """`taken` is what the job has come to hold since its imports."""
    progress = outlook.progress
    gaps = [term.unknown for term in outlook.terms if term.unknown]
    if progress is None:
        return Grounds([], [*gaps, "it was not in a loop when it was last seen"], False, False)
    _, likely, high = outlook.at_the_end()
    if not progress.phase.long_enough:
        gaps.append("too few of its steps were seen")
    assumptions = [_plan(progress), *_claims(outlook, likely)]
    unseen = _unseen_rounds(progress)
    has_seen_all = not (gaps or unseen)
    room = max(limit - outlook.at(outlook.left)[2], 0) if limit else None
    works = pending.find(progress, room)
    gaps += [work.reason for work in works]
    if unseen:
        unit, count = unseen
        assumptions.append(
            f"Too few {unit}s were seen to compare them. One is taken to leave nothing else behind."
        )
        # It is safe if each could leave behind as much as the job has taken so far.
        if limit and high + count * taken > limit:
            gaps.append(f"too few {unit}s were seen to know what each leaves behind")
    early = early_end.find(progress)
    if early and outlook.left < math.inf:
        assumptions.append(f"It can end early, in {early.subject}. This is for its full length.")
    for work in works[:_MOST_CLAIMS]:
        assumptions.append(f"{work.reason[0].upper()}{work.reason[1:]}. It is not counted.")
    is_bounded = likely < math.inf and progress.phase.long_enough
    return Grounds(assumptions, gaps, is_bounded, has_seen_all, works, early)


def _plan(progress: Progress) -> str:
    if progress.left is None:
        where = f" at {_place(progress, progress.levels[0])}" if progress.levels else ""
        return f"The job's loop{where} has no known end."
    counts = [
        ("about " if level.is_estimated else "") + counted(level.rounds, _unit(progress, level))
        for level in progress.levels
        if level.rounds
    ]
    kind = progress.levels[0].loop.kind
    subject = "The loop" if kind == "loop" else f"`{kind}`"
    share = progress.now / (progress.now + progress.left or 1)
    seen = f"{share:.0%}" if share >= 0.01 else "Under 1%"
    place = _place(progress, progress.levels[0])
    return f"{subject} at {place} runs for {' of '.join(counts)}. {seen} of that was seen."


def _unit(progress: Progress, level: Level) -> str:
    if level.loop.kind != "loop":
        return "epoch" if level.loop.kind == "fit" else "step"
    if level is progress.levels[-1] and progress.steps_are_rounds:
        return "step"
    is_named = level is progress.levels[0] and progress.phase.unit != "iteration"
    return progress.phase.unit if is_named else "round"


def _place(progress: Progress, level: Level) -> str:
    return progress.process.places.line(level.loop.frame)


def _claims(outlook: Outlook, peak: float) -> list[str]:
    sizes: dict[str, float] = {}
    for term in outlook.terms:
        sizes[term.claim] = sizes.get(term.claim, 0) + term.likely.at(outlook.left)
    least = 0.01 * min(peak, 100 * outlook.recent)
    of_findings = {term.claim for term in outlook.terms if term.is_finding or term.unknown}
    listed = [claim for claim in sizes if claim in of_findings or sizes[claim] >= least]
    listed.sort(key=lambda claim: (claim not in of_findings, -sizes[claim]))
    return [f"{claim}." for claim in listed if claim][:_MOST_CLAIMS] or [NOTHING_GROWS]


def _unseen_rounds(progress: Progress) -> tuple[str, float] | None:
    """Of the outermost loop that has more rounds to go than could be compared, and how many."""
    for level, period in zip(progress.levels, progress.periods, strict=False):
        if progress.span <= 2 * period and level.rounds != 1:
            left = math.inf if progress.left is None else progress.left / period
            return (_unit(progress, level), left) if left > 1 else None
    if len(progress.levels) > 1 and not progress.is_placed:
        first = progress.levels[0]
        return (_unit(progress, first), first.rounds or math.inf) if first.rounds != 1 else None
    return None
