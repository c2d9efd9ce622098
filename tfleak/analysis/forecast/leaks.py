"""Works out when each leak takes its device to the limit, counting all that grows beside it."""

from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.forecast import answer, devices
from tfleak.analysis.forecast.outlook import Outlook
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.phases import CLOCKS, Phase
from tfleak.analysis.model.progress import progress_in
from tfleak.report import Finding, Growth, Run, Verdict
from tfleak.report.words import counted, duration, roughly, size


class Projector:
    """Projects the loop in which a leak grew, as if that loop never ended."""

    def __init__(self, job: Job, judgements: Sequence[Judgement], run: Run) -> None:
        self._job, self._judgements, self._run = job, judgements, run
        self._outlooks: dict[tuple[object, Phase], Outlook | None] = {}

    def growth(self, judgement: Judgement, leak: Group) -> Growth | None:
        """Return a leak's rate, that of all leaks in its loop, and when the limit is reached."""
        space, shape = judgement.books.space, leak.fault.shape
        growth = shape.growth
        if growth is None or shape.phase is None:
            return growth
        growth = replace(growth, total_bytes=_rate_of_all(judgement, shape.phase, growth))
        outlook = self._outlook(judgement, shape.phase)
        ahead = outlook.reaches(space.limit) if outlook and space.limit else None
        if outlook is None or outlook.progress is None or ahead is None:
            return growth

        progress = outlook.progress
        seconds = ahead * (progress.pace("second") or 0)
        if growth.per in CLOCKS:
            count = growth.repetitions + ahead * (progress.pace(growth.per) or 0)
        else:
            count = outlook.count_at(progress, growth.per, ahead) or 0
        step = answer.step_at(outlook, ahead)
        finest = shape.phase.axes[-1].unit
        if step is None and finest not in CLOCKS:  # the run's steps are this loop's rounds
            step = round(outlook.count_at(progress, finest, ahead) or 0) or None
        return replace(
            growth,
            limit_reached_at=round(count) or None,
            limit_reached_at_step=step,
            limit_reached_in_seconds=round(seconds, 1) or None,
        )

    def _outlook(self, judgement: Judgement, phase: Phase) -> Outlook | None:
        key = (judgement.books, phase)
        if key not in self._outlooks:
            space = judgement.books.space
            loop = progress_in(space.process, phase)
            if space.pool:
                self._outlooks[key] = devices.of_gpu(judgement, self._judgements, loop)
            else:
                peak = self._run.peak_host_bytes or 0
                self._outlooks[key] = devices.of_host(self._job, self._judgements, peak, loop)
        return self._outlooks[key]


def _rate_of_all(judgement: Judgement, phase: Phase, growth: Growth) -> int:
    """Return the bytes that all steady growth in a phase adds in one repetition of `growth`."""
    total = 0.0
    for group in (*judgement.findings, *judgement.doubts):
        shape = group.fault.shape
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


def soonest(findings: Sequence[Finding]) -> Finding | None:
    """Return the leak whose loop would reach the limit first, if the job is still within it."""
    seconds = {}
    for place, finding in enumerate(findings):
        has_fitted = (finding.in_use_bytes or 0) < (finding.limit_bytes or 0)
        if has_fitted and finding.growth and finding.growth.limit_reached_at:
            seconds[place] = finding.growth.limit_reached_in_seconds or 0
    return findings[min(seconds, key=seconds.__getitem__)] if seconds else None


def if_it_ran_longer(leak: Finding, run: Run) -> str | None:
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
    limit = f"the {size(leak.limit_bytes or 0)} limit"
    return f"This run fitted, but {limit} is reached after about {', or '.join(lengths)}."
