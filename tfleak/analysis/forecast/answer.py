"""Holds an outlook against its limit, and says so in a sentence."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tfleak.analysis.forecast.grounds import Grounds
from tfleak.analysis.forecast.outlook import Outlook, Range
from tfleak.analysis.model.phases import CLOCKS, HANDLED
from tfleak.report.words import counted, duration, roughly, size


@dataclass(frozen=True)
class Answer:
    fits: bool | None
    summary: str
    range: Range | None = None


class Room(NamedTuple):
    limit: int | None
    name: str  # as in "the 8 GiB limit"
    where: str  # as in "Fits on the GPU"


def of_a_finished_job(peak: float, room: Room) -> Answer:
    whole, (limit, name, where) = (peak, peak, peak), room
    if not limit:
        return Answer(None, "", whole)
    if peak > limit:
        summary = (
            f"Will not fit{where}: the job peaked at {size(peak)}, above the {size(limit)} {name}."
        )
        return Answer(False, summary, whole)
    return Answer(
        True, f"Fits{where}: the job peaked at {size(peak)} of the {size(limit)} {name}.", whole
    )


def of_one_cut_short(outlook: Outlook, whole: Range, grounds: Grounds, room: Room) -> Answer:
    limit, name, where = room
    low, likely, high = whole
    known = whole if grounds.is_bounded else None
    about = f"about {size(likely)} ({size(low)} to {size(high)})" if known else ""
    if not limit:
        return Answer(None, f"It will peak at {about}{where}." if known else "", known)
    of_limit, when = f"the {size(limit)} {name}", _when(outlook, limit)
    at_least = low if known else _for_certain(outlook)
    if at_least > limit:
        needs = about or f"at least {size(at_least)}"
        reached = f" That is reached {when}." if when else ""
        if grounds.early_end:
            in_any_case = max(outlook.at(grounds.early_end.soonest)[0], outlook.peak)
            if in_any_case <= limit:
                summary = (
                    f"May not fit{where}: {grounds.early_end.subject} can end early. If it does"
                    f" not, it needs {needs}, above {of_limit}.{reached}"
                )
                return Answer(None, summary, known)
            needs = f"at least {size(min(in_any_case, at_least))}"
        return Answer(
            False, f"Will not fit{where}: it needs {needs}, above {of_limit}.{reached}", known
        )
    if not known and when:
        summary = f"The job has no known end. At this rate, {of_limit}{where} is reached {when}."
        return Answer(None, summary)
    if not known:
        summary = f"Can't tell if it fits{where}, as {grounds.gaps[0]}." if grounds.gaps else ""
        return Answer(None, summary)
    if high > limit:
        summary = f"May not fit{where}: it will peak at {about}, against {of_limit}."
        if grounds.early_end and when:
            summary += f" Unless it ends early, that is reached {when}."
        if grounds.pending:
            summary += f" Besides, {grounds.pending[0].reason}."
        return Answer(None, summary, known)
    if grounds.gaps:
        summary = f"Can't tell if it fits{where}, as {grounds.gaps[0]}. That aside, it will peak at"
        return Answer(None, f"{summary} {about} of {of_limit}.", known)
    return Answer(True, f"Fits{where}: it will peak at {about} of {of_limit}.", known)


def of_one_that_ran_out(
    projected: Answer, outlook: Outlook, is_elsewhere: bool, where: str
) -> Answer:
    """Unless growth explains its end, there is no telling how much more it wanted."""
    whole = projected.range
    is_explained = whole is not None and whole[0] > outlook.peak
    if is_elsewhere and (is_explained or projected.fits is False):
        return projected
    if is_elsewhere:
        return Answer(None, "Can't tell if it fits there, as it ran out of memory here first.")
    if whole and is_explained:
        needs = f"about {size(whole[1])} ({size(whole[0])} to {size(whole[2])})"
        return Answer(False, f"It did not fit{where}. To finish, it needs {needs}.", whole)
    return Answer(False, f"It did not fit{where}.")


def step_at(outlook: Outlook, ahead: float) -> int | None:
    if outlook.progress is None or math.isinf(ahead):
        return None
    return round(outlook.count_at(outlook.progress, "step", ahead) or 0) or None


def _for_certain(outlook: Outlook) -> float:
    """With only what has an end of its own."""
    shares = [
        replace(s, terms=[t for t in s.terms if t.low.most < math.inf]) for s in outlook.shares
    ]
    return max(replace(outlook, shares=shares).at(outlook.left)[0], outlook.peak)


def _when(outlook: Outlook, limit: int) -> str:
    """Such as "near epoch 40, in about 3 hours"."""
    ahead, progress = outlook.reaches(limit), outlook.progress
    if ahead is None or progress is None or outlook.peak >= limit:
        return ""
    step, seconds, when = step_at(outlook, ahead), progress.pace("second"), []
    first = progress.levels[0] if progress.is_placed else None
    unit = "epoch" if first and first.loop.kind == "fit" else progress.phase.unit
    if first and unit not in ("iteration", "step") and progress.now + ahead >= 2:
        when.append(f"near {unit} {roughly(progress.now + ahead + 1):,}")
    elif step:
        when.append(f"near {unit if unit in HANDLED else 'step'} {roughly(step):,}")
    elif first and progress.phase.axes[-1].unit not in CLOCKS:  # or its rounds go uncounted
        when.append(f"after about {counted(roughly(progress.now + ahead), 'round')}")
    if seconds:
        when.append(f"in about {duration(ahead * seconds)}")
    return ", ".join(when)
