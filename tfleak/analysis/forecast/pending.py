"""Finds the work that a job has yet to do, and whose memory is therefore unknown."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tfleak.analysis.model.branches import History, find_histories, is_inside
from tfleak.analysis.model.lines import find_lines
from tfleak.analysis.model.progress import Progress
from tfleak.analysis.model.rounds import Rounds
from tfleak.recording.events import Frame, Loop
from tfleak.report.words import MIB, size

# A branch that seems due this much beyond the planned end may still come before it.
_DOUBT_OF_A_DISTANCE = 0.25
# From this many runs on, what a branch keeps shows in the trend of its lines.
_RUNS_FOR_A_TREND = 4
_LEAST_KEPT = MIB
_NAMES = {
    "fit": "`fit`",
    "evaluate": "`evaluate`",
    "predict": "`predict`",
    "validation": "validation in `fit`",
    "checkpoint": "the checkpoint",
    "callback": "a callback of `fit`",
    "loop": "the loop",
}


@dataclass(frozen=True)
class Pending:
    kind: str
    frame: Frame
    reason: str  # a clause, such as "the checkpoint at train.py:20 has not run yet"
    seconds: float | None  # until it has run


def find(progress: Progress, room: float | None) -> list[Pending]:
    """Return the pending work, in the order in which it is due.

    `room` is what the limit leaves above the forecast. It decides whether work that has run only a
    few times could need too much in its remaining runs.
    """
    found = [*_in_this_round(progress), *_in_branches(progress, room), *after_the_loop(progress)]
    distinct: dict[tuple[str, int, str], Pending] = {}
    for work in found:
        distinct.setdefault((work.frame.file, work.frame.line, work.kind), work)
    return sorted(distinct.values(), key=lambda w: math.inf if w.seconds is None else w.seconds)


def after_the_loop(progress: Progress) -> Iterator[Pending]:
    for work in progress.levels[0].loop.followed_by if progress.levels else ():
        yield _not_run(progress, work.kind, work.frame, progress.left)


def _in_this_round(progress: Progress) -> Iterator[Pending]:
    """Yield what follows an inner loop, until the loop around it has finished a round."""
    timeline, rounds = progress.process.timeline, Rounds(progress)
    loops = {loop.id: loop for loop in timeline.all(Loop)}
    latest = {}
    for index in progress.indices:
        for depth, turn in enumerate(timeline.samples[index].loops or ()):
            latest[depth] = loops.get(turn[0] or 0) if turn else None
    for depth, loop in latest.items():
        if depth > 0 and loop and not rounds.has_turned(depth - 1):
            for work in loop.followed_by:
                yield _not_run(progress, work.kind, work.frame, progress.left_of_round(depth - 1))


def _in_branches(progress: Progress, room: float | None) -> Iterator[Pending]:
    histories = find_histories(progress)
    # The same branch is seen from each loop around it, and one view may tell more than another.
    done = {_place(history) for history in histories if history.has_run and history.branch.lines}
    for history in histories:
        branch = history.branch
        if not _is_before_the_end(history.next_in, progress):
            continue
        if history.has_run:
            yield from _if_it_may_need_too_much(history, progress, room)
        elif _place(history) not in done or history.next_in is not None:
            yield _not_run(progress, branch.kind, branch.frame, history.next_in)


def _place(history: History) -> tuple[str, int]:
    return history.branch.frame.file, history.branch.frame.line


def _is_before_the_end(ahead: float | None, progress: Progress) -> bool:
    if ahead is None:
        return True
    left = math.inf if progress.left is None else progress.left
    return ahead < math.inf and ahead <= left * (1 + _DOUBT_OF_A_DISTANCE) + 1


def _if_it_may_need_too_much(
    history: History, progress: Progress, room: float | None
) -> Iterator[Pending]:
    """Yield a branch that has run too rarely for the forecast to count it, if it may not fit."""
    runs, branch = history.runs, history.branch
    if room is None or not 0 < len(runs) < _RUNS_FOR_A_TREND:
        return
    kept, spike = _kept_by_each_run(history, progress), _uncounted_spike(history, progress)
    to_keep = 0.0
    if kept and history.spacing:
        to_keep = math.inf if progress.left is None else kept * progress.left / history.spacing
    if to_keep + spike <= room:
        return
    often = "once" if len(runs) == 1 else f"{len(runs)} times"
    risk = f"keep {size(kept)} more each time"
    if spike > to_keep:
        risk = f"need {size(spike)} again on top of the growth"
    reason = f"{_name(progress, branch.kind, branch.frame)} has run only {often}, and may {risk}"
    yield Pending(branch.kind, branch.frame, reason, _seconds(progress, history.next_in))


def _kept_by_each_run(history: History, progress: Progress) -> float:
    timeline, runs = progress.process.timeline, history.runs
    lines = find_lines(timeline, "host", progress.process.inherited)
    own = [line for line in lines if any(is_inside(f, history.branch) for f in line.frames)]
    kept = timeline.total(line.bytes for line in own)
    each = kept[progress.indices[-1]]
    if len(runs) > 1:  # the first run may also have set up what the others reuse
        each = (each - kept[runs[0]]) / (len(runs) - 1)
    return each if each >= _LEAST_KEPT else 0


def _uncounted_spike(history: History, progress: Progress) -> float:
    """Return what a branch took for a moment, if it last ran in the first half of what was seen.

    The forecast adds growth to the highest level of the second half. So it leaves out an evaluation
    that ran only at step 0.
    """
    end = history.runs[-1]
    if progress.positions[progress.indices.index(end)] > progress.now - progress.span / 2:
        return 0
    samples = progress.process.timeline.samples
    during, after = samples[progress.indices[0] : end + 1], samples[end + 1 :] or samples[end:]
    resident = max(sample.rss or 0 for sample in during) - (after[0].rss or 0)
    live = max(sample.live_peak or 0 for sample in during) - (after[0].live_peak or 0)
    return max(resident, live, 0)


def _not_run(progress: Progress, kind: str, frame: Frame, ahead: float | None) -> Pending:
    reason = f"{_name(progress, kind, frame)} has not run yet"
    return Pending(kind, frame, reason, _seconds(progress, ahead))


def _name(progress: Progress, kind: str, frame: Frame) -> str:
    return f"{_NAMES.get(kind, 'the call')} at {progress.process.places.line(frame)}"


def _seconds(progress: Progress, ahead: float | None) -> float | None:
    pace = progress.pace("second")
    return None if ahead is None or pace is None else round(ahead * pace, 1)
