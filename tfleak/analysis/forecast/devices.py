"""Builds the projection of the host and of each GPU, from their accounts and their overhead."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.accounts.shapes import Form
from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.forecast import buffers
from tfleak.analysis.forecast.assumptions import General
from tfleak.analysis.forecast.growth import WorkerTurnover, project_accounts
from tfleak.analysis.forecast.projection import (
    Contribution,
    Curve,
    ProcessGrowth,
    Projection,
    Range,
)
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import Progress, find_progress, progress_in
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.model.timeline import Series, total
from tfleak.analysis.trend import Trend, fit_in_loop
from tfleak.recording.events import Peak
from tfleak.recording.events.pipelines import SOURCES
from tfleak.report import Verdict
from tfleak.report.words import MIB

# The free space that malloc usually keeps, as a share of what grows. It comes in jumps, which a
# short run may miss, so it is assumed in full until the job has grown by enough to show it.
_USUAL_SLACK = Range(0.0, 0.03, 0.15)
_GROWTH_THAT_SHOWS_SLACK = 300 * MIB


def project_host(
    job: Job, judgements: Sequence[Judgement], peak: int, loop: Progress | None = None
) -> Projection | None:
    """Project the RAM of all the job's processes, or return None if no process was judged.

    With `loop`, the job is assumed to stay in that loop, even if it has since left it.
    """
    turnover = WorkerTurnover(judgements)
    in_ram: dict[Breakdown, ProcessGrowth] = {}
    copied_from_gpus = []
    for judgement in judgements:
        growth = _project_process(judgement, turnover, loop)
        if judgement.breakdown.space.pool:
            copied_from_gpus.append(growth.filtered(lambda item: item.is_host_copy))
        else:
            in_ram[judgement.breakdown] = growth
    if not in_ram:
        return None

    def importance(breakdown: Breakdown) -> tuple[bool, bool, float]:
        progress = in_ram[breakdown].progress
        return loop is not None and progress is loop, progress is not None, max(breakdown.total)

    main = max(in_ram, key=importance)
    first, last = _recent_samples(in_ram[main].progress)
    recent_since = main.space.process.timeline.times[first]
    levels = list(main.total[first:][: last - first + 1])
    levels += [sample.peak_bytes for sample in job.tree if sample.time > recent_since]

    processes = [in_ram[main]]
    for breakdown, growth in in_ram.items():
        is_running = breakdown.space.process.timeline.times[-1] >= recent_since
        if breakdown is not main and is_running:
            processes.append(growth)
    recent_peak = min(max(levels), peak)
    return Projection(peak, recent_peak, [*processes, *copied_from_gpus])


def project_gpu(
    judgement: Judgement, judgements: Sequence[Judgement], loop: Progress | None = None
) -> Projection:
    """Project the live bytes in the GPU pool of `judgement`. `loop` is as in `project_host`."""
    pool = judgement.breakdown.space.pool
    assert pool
    growth = _project_process(judgement, WorkerTurnover(judgements), loop)
    first, _ = _recent_samples(growth.progress)
    recent = max(state.peak for state in pool.states[first:])
    return Projection(pool.peak, recent, [growth.filtered(lambda item: not item.is_host_copy)])


def estimate_gpu_from_cpu(host: Projection, job: Job) -> Projection | None:
    """Project what a job that ran on a CPU would hold on a GPU, if its tensors were measured."""
    peak = max(map(_bytes_that_a_gpu_would_hold, job.host_spaces.values()), default=0)
    if not peak:
        return None
    return Projection(peak, peak, [host.processes[0].filtered(lambda item: item.is_tensors)])


def _bytes_that_a_gpu_would_hold(space: MemorySpace) -> int:
    """Return the peak's tensors outside the pipelines, plus the arrays in their sources."""
    peaks = space.process.timeline.all(Peak)
    if not peaks:
        return 0
    held = sum(part.bytes for part in peaks[-1].parts if part.kind != "blocks" and not part.stage)
    for usage in space.stages.values():
        if usage.node.op in SOURCES and usage.node.data_origin in ("array", "list"):
            held += usage.peak
    return held


def _project_process(
    judgement: Judgement, turnover: WorkerTurnover, loop: Progress | None
) -> ProcessGrowth:
    """Return all that one process will add to the device of `judgement`."""
    space = judgement.breakdown.space
    progress = _progress_during(space.process, loop) if loop else find_progress(space.process)
    contributions, rate = project_accounts(judgement, progress, turnover)
    if not space.pool:
        contributions += buffers.project_unread_buffers(judgement.breakdown, progress)
    if progress:
        contributions += _project_overhead(judgement, progress, contributions, rate)
    return ProcessGrowth(progress, contributions)


def _progress_during(process: Process, loop: Progress) -> Progress | None:
    """Return a process's progress in its last phase that ran at the same time as `loop`."""
    if process is loop.process:
        return loop
    began = loop.process.timeline.times[loop.indices[0]]
    ended = loop.process.timeline.times[loop.indices[-1]]
    times = process.timeline.times
    for phase in reversed(process.phases):
        if times[phase.indices[0]] < ended and began < times[phase.indices[-1]]:
            return progress_in(process, phase)
    return None


def _recent_samples(progress: Progress | None) -> tuple[int, int]:
    """Return the first and last sample of a loop's second half, or else the process's last."""
    if progress is None:
        return -1, -1
    halfway = bisect_left(progress.positions, progress.now - progress.span / 2)
    return progress.indices[halfway], progress.indices[-1]


def _project_overhead(
    judgement: Judgement, progress: Progress, growth: Sequence[Contribution], rate: float
) -> list[Contribution]:
    """Project the allocator's free space and the temporaries within a step.

    `growth` is what the accounts will add, and `rate` is how fast they grow together. Overhead that
    grows beside them is assumed to stay in proportion, and so to stop when they do.
    """
    breakdown = judgement.breakdown
    slack = Trend()
    usual_slack_weight = 0.0
    if not breakdown.space.pool:
        free_space = (account.resident for account in breakdown.accounts if account.holder.is_slack)
        slack = _lasting_trend(total(free_space, len(breakdown.total)), progress)
        usual_slack_weight = min(_GROWTH_THAT_SHOWS_SLACK / (rate * progress.span or 1), 1)
    step_peaks = _lasting_trend(_highest_step_peaks(breakdown, progress), progress)
    measured = _overhead_rates(breakdown, progress, rate, slack, step_peaks)

    def share(item: Contribution, measured_rate: float, usual: float) -> float:
        is_gradual = rate and item.likely.rate < math.inf
        return max(measured_rate / rate if is_gradual else 0, usual * usual_slack_weight)

    overhead = []
    for item in growth:
        if item.likely.rate:
            low = item.low.scaled(share(item, measured.low, _USUAL_SLACK.low))
            likely = item.likely.scaled(share(item, measured.likely, _USUAL_SLACK.likely))
            high = item.high.scaled(share(item, measured.high, _USUAL_SLACK.high))
            overhead.append(Contribution(low, likely, high, General.OVERHEAD_GROWS))
    if rate:
        return overhead

    # No account grows, but the overhead may grow by itself.
    least_leak = progress.process.policy.least_leak
    if step_peaks.rise - _rise_of_filled_accounts(breakdown, progress) >= least_leak:
        likely, high = Curve(step_peaks.rate), Curve(step_peaks.high)
        overhead.append(Contribution(Curve(), likely, high, General.STEP_PEAKS_RISE))
    elif slack.rise >= least_leak:
        is_finding = any(group.verdict is Verdict.ALLOCATOR for group in judgement.findings)
        likely = Curve(slack.rate) if is_finding else Curve()
        overhead.append(Contribution(Curve(), likely, Curve(slack.high), General.SLACK_GROWS))
    return overhead


def _rise_of_filled_accounts(breakdown: Breakdown, progress: Progress) -> float:
    """Return how much the accounts that have since stopped growing raised the steps' peaks."""
    filled = [account.bytes for account in breakdown.accounts if account.shape.form is Form.FILLED]
    return max(fit_in_loop(total(filled, len(breakdown.total)), progress).rise, 0)


def _overhead_rates(
    breakdown: Breakdown, progress: Progress, rate: float, slack: Trend, step_peaks: Trend
) -> Range:
    """Return how fast memory grows beyond `rate`, which is that of the accounts."""
    # Free space also rises when a buffer drains, which adds nothing to the job's size.
    unexplained = max(fit_in_loop(breakdown.total, progress).rate - rate, 0)
    low_slack, likely_slack = min(slack.low, unexplained), min(slack.rate, unexplained)
    # Temporaries take up free space while they last, so the two do not add.
    return Range(
        max(low_slack, step_peaks.low - rate),
        max(likely_slack, step_peaks.rate - rate),
        max(slack.high, step_peaks.high - rate),
    )


def _lasting_trend(series: Series, progress: Progress) -> Trend:
    """Return a series' trend if it rises noticeably throughout, or else a level one."""
    trend, policy = fit_in_loop(series, progress), progress.process.policy
    is_noticeable = trend.rise >= policy.least_noticeable
    has_paused = trend.low <= 0 or trend.has_paused(trend.rate, policy)
    if is_noticeable and not has_paused and math.isinf(trend.to_come):
        return trend
    return Trend()


def _highest_step_peaks(breakdown: Breakdown, progress: Progress) -> Series:
    """Return, for each sample, the most that has been live within any step since warm-up."""
    space = breakdown.space
    if space.pool:
        peaks = [state.peak for state in space.pool.states]
    else:
        peaks = [sample.live_peak or 0 for sample in space.process.timeline.samples]
    end_of_warm_up = progress.positions[0] + progress.process.policy.warm_up * progress.span
    first = progress.indices[max(bisect_right(progress.positions, end_of_warm_up) - 1, 0)]
    return [*peaks[:first], *accumulate(peaks[first:], max)]
