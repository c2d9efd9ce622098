"""Collects the assumptions behind a projection, and the unknowns that keep it from "fits"."""

import math
from dataclasses import dataclass, field

from tfleak.analysis.forecast import pending
from tfleak.analysis.forecast.assumptions import (
    Assumption,
    General,
    IterationsKeepNothing,
    LoopLength,
    NoKnownEnd,
    PlannedLength,
    RunsInFull,
    Unknown,
    UnknownAboutJob,
    UnknownPerIteration,
    WorkNotCounted,
)
from tfleak.analysis.forecast.pending import EarlyEnd, Pending
from tfleak.analysis.forecast.projection import Projection
from tfleak.analysis.model.phases import CLOCKS
from tfleak.analysis.model.progress import LoopLevel, Progress
from tfleak.report.words import roughly

# The first iteration is warm-up, so a loop must have run for more than this many to show a trend.
_ITERATIONS_TO_COMPARE = 2
# A length that is projected from the job's pace is this close to the plan, if both count the same.
_SAME_LENGTH_SHARE = 0.05

_MAX_LISTED = 5  # of the assumptions about growth, and again of those about pending work
_MIN_LISTED_SHARE = 0.01  # of the peak. Smaller growth is listed only if it is a finding


@dataclass(frozen=True, kw_only=True)
class Basis:
    """What a projection rests on."""

    assumptions: list[Assumption] = field(default_factory=list)
    unknowns: list[Unknown] = field(default_factory=list)
    has_peak: bool  # enough was seen, and growth ends or the job does
    has_seen_all: bool  # apart from the pending work
    pending: list[Pending] = field(default_factory=list)
    early_end: EarlyEnd | None = None
    unit: str = "step"  # in which the job's progress is reported


def find_basis(
    projection: Projection, limit: float | None, allocated: float, leak_unit: str | None
) -> Basis:
    """Return the assumptions and unknowns of a projection that is to be held against `limit`.

    `allocated` is what the job has come to hold since its imports. It is taken as the most that an
    iteration could leave behind, where too few have been seen to measure that. `leak_unit` is that
    of the headline's rate, if there is one. The forecast then counts in it too.
    """
    progress = projection.progress
    unknowns = [item.unknown for item in projection.contributions if item.unknown]
    if progress is None:
        unknowns.append(UnknownAboutJob.NOT_IN_A_LOOP)
        return Basis(unknowns=unknowns, has_peak=False, has_seen_all=False)
    if not progress.phase.long_enough:
        unknowns.append(UnknownAboutJob.TOO_FEW_STEPS)

    peak = projection.final_peak()
    reported_unit = progress.phase.reported_axis.unit
    if leak_unit and progress.pace(leak_unit):
        reported_unit = leak_unit
    assumptions = [
        _assume_length(progress, reported_unit),
        *_main_growth_assumptions(projection, peak.likely),
    ]
    unseen = _find_unseen_iterations(progress)
    has_seen_all = not (unknowns or unseen)

    room = max(limit - projection.at(projection.left).high, 0) if limit else None
    pending_work = pending.find_work(progress, room)
    unknowns += [work.reason for work in pending_work]

    if unseen:
        unit, count = unseen
        assumptions.append(IterationsKeepNothing(unit))
        if limit and peak.high + count * allocated > limit:
            unknowns.append(UnknownPerIteration(unit))

    early_end = pending.find_early_end(progress)
    if early_end and projection.left < math.inf:
        assumptions.append(RunsInFull(early_end.loop))
    assumptions += [WorkNotCounted(work.reason) for work in pending_work[:_MAX_LISTED]]
    return Basis(
        assumptions=assumptions,
        unknowns=unknowns,
        has_peak=peak.likely < math.inf and progress.phase.long_enough,
        has_seen_all=has_seen_all,
        pending=pending_work,
        early_end=early_end,
        unit=reported_unit,
    )


def _assume_length(progress: Progress, unit: str) -> Assumption:
    """Return the assumption about how long the job's loops run."""
    if not progress.levels:
        return NoKnownEnd(None)
    outermost = progress.levels[0].loop
    location = progress.process.locations.line(outermost.frame)
    if progress.left is None:
        return NoKnownEnd(location)
    percent_seen = progress.now / (progress.now + progress.left or 1) * 100
    whole_percent = round(percent_seen) if percent_seen >= 1 else 0
    return PlannedLength(outermost.kind, location, _planned_length(progress, unit), whole_percent)


def _planned_length(progress: Progress, unit: str) -> LoopLength:
    """Return the job's whole length in `unit` or, failing that, in its outermost loop's own."""
    projected = None
    if unit not in CLOCKS:
        projected = progress.count_at(unit, progress.left or 0)
    if not projected:
        outermost = progress.levels[0]
        name = _unit_name(progress, outermost)
        return LoopLength(outermost.planned or 0, name, outermost.is_estimated)

    # If one of the loops makes one iteration for each repetition, the plan gives the exact count.
    planned, is_estimated = 1, False
    for level in progress.levels:
        planned *= level.planned or 0
        is_estimated = is_estimated or level.is_estimated
        if abs(planned - projected) <= _SAME_LENGTH_SHARE * projected:
            return LoopLength(planned, unit, is_estimated)
    return LoopLength(roughly(projected), unit, is_estimated=True)


def _unit_name(progress: Progress, level: LoopLevel) -> str:
    """Return the report's word for one iteration of this loop."""
    if level.loop.kind == "fit":
        return "epoch"
    if level.loop.kind != "loop" or (
        level is progress.levels[-1] and progress.steps_are_iterations
    ):
        return "step"
    if level is progress.levels[0] and progress.phase.unit != "iteration":
        return progress.phase.unit
    return "iteration"


def _main_growth_assumptions(projection: Projection, peak: float) -> list[Assumption]:
    """Return the assumptions about findings and unknowns, and then those that add the most."""
    added: dict[Assumption, float] = {}
    always_listed = set()
    for item in projection.contributions:
        if item.assumption is None:
            continue
        added[item.assumption] = added.get(item.assumption, 0) + item.likely.at(projection.left)
        if item.is_finding or item.unknown:
            always_listed.add(item.assumption)

    # The peak is infinite if the job has no end. Doubling the present size is then enough.
    least = min(_MIN_LISTED_SHARE * peak, projection.recent)
    listed = [item for item in added if item in always_listed or added[item] >= least]
    listed.sort(key=lambda item: (item not in always_listed, -added[item]))
    return listed[:_MAX_LISTED] or [General.NOTHING_GROWS]


def _find_unseen_iterations(progress: Progress) -> tuple[str, float] | None:
    """Find the outermost loop that has run too few times to compare its iterations.

    Return the name of its iterations and how many are left, or None if at most one is.
    """
    for level, period in zip(progress.levels, progress.periods, strict=False):
        if progress.span <= _ITERATIONS_TO_COMPARE * period and level.planned != 1:
            left = math.inf if progress.left is None else progress.left / period
            return (_unit_name(progress, level), left) if left > 1 else None
    if len(progress.levels) > 1 and not progress.counts_iterations:
        outermost = progress.levels[0]
        if outermost.planned != 1:
            return _unit_name(progress, outermost), outermost.planned or math.inf
    return None
