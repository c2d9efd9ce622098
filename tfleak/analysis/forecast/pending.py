"""Finds what may change the rest of the job: work that has not run yet, and an early stop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tfleak.analysis.forecast.assumptions import NotRunYet, RunTooRarely, Unknown
from tfleak.analysis.model.branches import BranchHistory, find_histories, is_inside
from tfleak.analysis.model.lines import find_lines
from tfleak.analysis.model.progress import Progress
from tfleak.recording.events import Frame
from tfleak.recording.events.kinds import WorkKind
from tfleak.report.words import MIB

# A branch that seems due this much beyond the planned end may still come before it.
_DISTANCE_ERROR = 0.25
# Near the end that share is next to nothing, so one whole iteration is allowed as well.
_SPARE_ITERATIONS = 1
# From this many runs on, what a branch keeps shows in the trend of its lines.
_RUNS_FOR_A_TREND = 4
_MIN_KEPT_BY_A_RUN = MIB
# Once this many iterations of the outermost loop were seen, their rate allows for inner loops that
# stop early.
_ITERATIONS_FOR_A_RATE = 2


@dataclass(frozen=True)
class Pending:
    """Work that the job has yet to do, and whose memory the forecast does not count."""

    kind: WorkKind
    frame: Frame
    reason: Unknown
    seconds: float | None  # until it has run


@dataclass(frozen=True)
class EarlyEnd:
    """A loop that can stop before its planned end."""

    loop: str  # such as "`fit` at train.py:20"
    soonest: float  # how far ahead the job goes in any case


def find_early_end(progress: Progress) -> EarlyEnd | None:
    """Return the outermost loop that can stop before its planned end, if that matters."""
    depths = [depth for depth, level in enumerate(progress.levels) if level.loop.may_stop_early]
    if not depths:
        return None
    outermost, innermost = depths[0], depths[-1]
    only_inner_loops_stop = outermost > 0
    if only_inner_loops_stop and progress.span >= _ITERATIONS_FOR_A_RATE:
        return None  # the measured rate already includes their early stops
    loop = progress.levels[outermost].loop

    # The first chance to stop comes when the innermost of these loops ends its iteration.
    soonest = progress.left_of_iteration(innermost) or 0
    if innermost == 0 and progress.counts_iterations:
        # A Keras callback may be sure to allow some epochs first. Their number can be compared
        # with a position only for the loop at depth 0.
        soonest = max(soonest, loop.fewest_rounds - progress.now)
    if progress.left is not None and soonest >= progress.left:
        return None
    name = "the loop" if loop.kind == "loop" else "`fit`"
    return EarlyEnd(f"{name} at {progress.process.locations.line(loop.frame)}", soonest)


def find_work(progress: Progress, room: float | None) -> list[Pending]:
    """Return the pending work, in the order in which it is due.

    `room` is what the limit leaves above the forecast. It decides whether work that has run only a
    few times could need too much in its remaining runs.
    """
    found = [
        *_work_after_inner_loops(progress),
        *_work_in_branches(progress, room),
        *_work_after_the_loop(progress),
    ]
    distinct: dict[tuple[str, int, str], Pending] = {}
    for work in found:
        distinct.setdefault((work.frame.file, work.frame.line, work.kind), work)

    def due(work: Pending) -> float:
        return math.inf if work.seconds is None else work.seconds

    return sorted(distinct.values(), key=due)


def _work_after_the_loop(progress: Progress) -> Iterator[Pending]:
    """Yield the work that follows the outermost loop."""
    if progress.levels:
        for work in progress.levels[0].loop.followed_by:
            yield _not_run_yet(progress, work.kind, work.frame, progress.left)


def _work_after_inner_loops(progress: Progress) -> Iterator[Pending]:
    """Yield the work after an inner loop, until the loop around it has finished an iteration."""
    latest_at_depth = {}
    for index in progress.indices:
        for counter in progress.process.counters.running_at(index):
            latest_at_depth[counter.depth] = counter.loop
    for depth, loop in latest_at_depth.items():
        if depth > 0 and not progress.has_finished_iteration(depth - 1):
            ahead = progress.left_of_iteration(depth - 1)
            for work in loop.followed_by:
                yield _not_run_yet(progress, work.kind, work.frame, ahead)


def _work_in_branches(progress: Progress, room: float | None) -> Iterator[Pending]:
    """Yield the branches that have not run yet, or too rarely for their memory to be known."""
    histories = find_histories(progress)
    # The same branch is seen from each loop around it, and one view may tell more than another.
    done = {_place(history) for history in histories if history.has_run and history.branch.lines}
    for history in histories:
        if not _may_come_before_the_end(history.next_in, progress):
            continue
        if history.has_run:
            risky = _check_rare_branch(history, progress, room)
            if risky:
                yield risky
            continue
        # If another view saw it run, it is pending only where this view knows of a run to come.
        has_run_in_other_view = _place(history) in done
        if not has_run_in_other_view or history.next_in is not None:
            yield _not_run_yet(progress, history.branch.kind, history.branch.frame, history.next_in)


def _place(history: BranchHistory) -> tuple[str, int]:
    return history.branch.frame.file, history.branch.frame.line


def _may_come_before_the_end(ahead: float | None, progress: Progress) -> bool:
    """Return whether work that is this far ahead, or at an unknown distance, may still run."""
    if ahead is None:
        return True
    left = math.inf if progress.left is None else progress.left
    return ahead < math.inf and ahead <= left * (1 + _DISTANCE_ERROR) + _SPARE_ITERATIONS


def _check_rare_branch(
    history: BranchHistory, progress: Progress, room: float | None
) -> Pending | None:
    """Return a branch as pending if it has run too rarely to be counted, and may not fit."""
    runs, branch = len(history.runs), history.branch
    if room is None or not 0 < runs < _RUNS_FOR_A_TREND:
        return None
    kept, spike = _kept_by_each_run(history, progress), _uncounted_transient_peak(history, progress)
    kept_by_the_end = 0.0
    if kept and history.spacing:
        left = math.inf if progress.left is None else progress.left
        kept_by_the_end = kept * left / history.spacing
    if kept_by_the_end + spike <= room:
        return None
    location = progress.process.locations.line(branch.frame)
    if spike > kept_by_the_end:
        reason = RunTooRarely(branch.kind, location, runs, spike, is_kept=False)
    else:
        reason = RunTooRarely(branch.kind, location, runs, kept, is_kept=True)
    return Pending(branch.kind, branch.frame, reason, _to_seconds(progress, history.next_in))


def _kept_by_each_run(history: BranchHistory, progress: Progress) -> float:
    """Return the bytes that one run of a branch leaves on its lines, or 0 if that is little."""
    timeline, runs = progress.process.timeline, history.runs
    in_branch = []
    for line in find_lines(timeline, "host", progress.process.inherited):
        if any(is_inside(frame, history.branch) for frame in line.frames):
            in_branch.append(line.bytes)
    kept = timeline.total(in_branch)
    per_run = kept[progress.indices[-1]]
    if len(runs) > 1:  # the first run may also have set up what the others reuse
        per_run = (per_run - kept[runs[0]]) / (len(runs) - 1)
    return per_run if per_run >= _MIN_KEPT_BY_A_RUN else 0


def _uncounted_transient_peak(history: BranchHistory, progress: Progress) -> float:
    """Return the bytes that a branch needed only while it ran, if the forecast leaves them out.

    The forecast adds growth to the highest level of the second half of what was seen. So it leaves
    out a branch that last ran in the first half, such as an evaluation at step 0.
    """
    end = history.runs[-1]
    if progress.positions[progress.indices.index(end)] > progress.now - progress.span / 2:
        return 0
    samples = progress.process.timeline.samples
    during = samples[progress.indices[0] : end + 1]
    after = samples[min(end + 1, len(samples) - 1)]
    resident = max(sample.rss or 0 for sample in during) - (after.rss or 0)
    live = max(sample.live_peak or 0 for sample in during) - (after.live_peak or 0)
    return max(resident, live, 0)


def _not_run_yet(progress: Progress, kind: WorkKind, frame: Frame, ahead: float | None) -> Pending:
    reason = NotRunYet(kind, progress.process.locations.line(frame))
    return Pending(kind, frame, reason, _to_seconds(progress, ahead))


def _to_seconds(progress: Progress, ahead: float | None) -> float | None:
    pace = progress.pace("second")
    if ahead is None or pace is None:
        return None
    return round(ahead * pace, 1)


def prepares_for_later_work(progress: Progress, horizon: float) -> bool:
    """Return whether a loop seems to load data for work that comes after it.

    A later call or checkpoint does not count if it is more than `horizon` seconds away.
    """
    if progress.phase.trains or progress.phase.unit in ("epoch", "episode", "step"):
        return False
    for work in _work_after_the_loop(progress):
        is_far = work.seconds is not None and work.seconds > horizon
        if work.kind not in ("call", "checkpoint") or not is_far:
            return True
    return False
