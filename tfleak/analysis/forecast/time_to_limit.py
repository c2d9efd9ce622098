"""Works out when each leak takes its device to the limit, counting all that grows beside it."""

from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.forecast import devices
from tfleak.analysis.forecast.projection import Projection
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.phases import CLOCKS, Phase
from tfleak.analysis.model.progress import progress_in
from tfleak.report import Finding, Growth, Run, Verdict
from tfleak.report.words import counted, duration, roughly, size


class LeakProjector:
    """Projects the loop in which a leak grew, as if that loop never ended."""

    def __init__(self, job: Job, judgements: Sequence[Judgement], run: Run) -> None:
        self._job = job
        self._judgements = judgements
        self._judgement_of = {judgement.breakdown: judgement for judgement in judgements}
        self._peak_host_bytes = run.peak_host_bytes or 0
        self._projections: dict[tuple[Breakdown, Phase], Projection | None] = {}

    def growth(self, leak: Group) -> Growth | None:
        """Return a leak's rate, that of all leaks in its loop, and when the limit is reached."""
        growth, phase = leak.footprint.shape.growth, leak.footprint.shape.phase
        if growth is None or phase is None:
            return growth
        judgement = self._judgement_of[leak.lead.case.breakdown]
        growth = replace(growth, total_bytes=_rate_of_all_leaks(judgement, phase, growth))

        limit = judgement.breakdown.space.limit
        projection = self._project(judgement, phase)
        if not limit or projection is None or projection.progress is None:
            return growth
        ahead = projection.distance_to(limit)
        if ahead is None:
            return growth

        progress = projection.progress
        if growth.per in CLOCKS:
            count = growth.repetitions + ahead * (progress.pace(growth.per) or 0)
        else:
            count = projection.count_at(growth.per, ahead)
        step = projection.step_at(ahead)
        finest = phase.axes[-1].unit
        if step is None and finest not in CLOCKS:  # the run's steps are this loop's iterations
            step = round(projection.count_at(finest, ahead)) or None
        seconds = ahead * (progress.pace("second") or 0)
        return replace(
            growth,
            limit_reached_at=round(count) or None,
            limit_reached_at_step=step,
            limit_reached_in_seconds=round(seconds, 1) or None,
        )

    def _project(self, judgement: Judgement, phase: Phase) -> Projection | None:
        key = (judgement.breakdown, phase)
        if key not in self._projections:
            space = judgement.breakdown.space
            loop = progress_in(space.process, phase)
            if space.pool:
                self._projections[key] = devices.project_gpu(judgement, self._judgements, loop)
            else:
                self._projections[key] = devices.project_host(
                    self._job, self._judgements, self._peak_host_bytes, loop
                )
        return self._projections[key]


def _rate_of_all_leaks(judgement: Judgement, phase: Phase, growth: Growth) -> int:
    """Return the bytes that all steady growth in a phase adds in one repetition of `growth`."""
    total = 0.0
    for group in (*judgement.findings, *judgement.doubts):
        shape = group.footprint.shape
        is_small_leak = group.verdict is Verdict.INCONCLUSIVE and not group.lead.explanation.doubt
        is_counted = group.verdict is Verdict.LEAK or is_small_leak
        if not (is_counted and shape.grows and shape.growth and shape.phase is phase):
            continue
        other = shape.growth
        if other.per == growth.per:
            total += other.bytes
        elif other.seconds_each and growth.seconds_each:
            total += other.bytes * growth.seconds_each / other.seconds_each
    return round(total)


def soonest_leak(findings: Sequence[Finding]) -> Finding | None:
    """Return the leak whose loop would reach the limit first, if the job is still within it."""
    candidates = []
    for finding in findings:
        has_fitted = (finding.in_use_bytes or 0) < (finding.limit_bytes or 0)
        if has_fitted and finding.growth and finding.growth.limit_reached_at:
            candidates.append((finding.growth.limit_reached_in_seconds or 0, finding))
    if not candidates:
        return None
    _, soonest = min(candidates, key=lambda candidate: candidate[0])
    return soonest


def describe_longer_run(leak: Finding, run: Run) -> str | None:
    """Return the sentence for a leaking job that finished within its limit."""
    growth = leak.growth
    if not (growth and growth.limit_reached_at):
        return None
    lengths = []
    if growth.per not in CLOCKS:
        lengths.append(counted(roughly(growth.limit_reached_at), growth.per))
    if growth.limit_reached_in_seconds:
        lengths.append(duration(roughly((run.seconds or 0) + growth.limit_reached_in_seconds)))
    if not lengths:
        return None
    length = lengths[0] if len(lengths) == 1 else f"{lengths[0]} ({lengths[1]})"
    limit = f"the {size(leak.limit_bytes or 0)} limit"
    return f"This run fitted, but a longer one would reach {limit} after about {length}."
