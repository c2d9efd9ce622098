"""Builds the report's `Forecast` from the answers for the host, the GPU and the batch size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.forecast import answer, batch, devices, request, time_to_limit
from tfleak.analysis.forecast.answer import Answer, Limit
from tfleak.analysis.forecast.assumptions import Assumption, General, OnGpu
from tfleak.analysis.forecast.basis import Basis, find_basis
from tfleak.analysis.forecast.projection import Projection, Range
from tfleak.analysis.model.job import Job
from tfleak.recording.events import Resized, Shortage
from tfleak.report import Finding, Forecast, ForecastPoint, Method, PendingWork, Run, Verdict
from tfleak.report.forecast import MemoryRequest
from tfleak.report.words import size

_CHART_INTERVALS = 24
_SETTLED_WIDTH = 0.2  # a range that is at most this share of the peak needs no longer watch
# The largest ratios that were seen on a simulated GPU: to the same job on a CPU, and between the
# size of a pool in which a step still ran out and what that step had live.
_CPU_TO_GPU_ERROR = 1.54
_POOL_FRAGMENTATION = 1.26
# A leak that would multiply the job's size by more than this needs a fix, and not more memory.
_MAX_LEAK_TO_REQUEST = 20
_GPU_LIMIT_NAME = "that TensorFlow can use"
_MEASURED_TO_THE_END = Basis(has_peak=True, has_seen_all=True)


@dataclass(frozen=True)
class _GpuForecast:
    """The answer for a GPU, with the limit and the assumptions that it rests on."""

    answer: Answer
    limit: int | None
    method: Method | None = None
    assumptions: list[Assumption] = field(default_factory=list)


def describe(
    job: Job, judgements: Sequence[Judgement], run: Run, findings: Sequence[Finding]
) -> Forecast:
    """Return the forecast of the job's peak, or the measured peak if it ran to its end."""
    peak = run.peak_host_bytes
    if not peak:
        return _host_forecast(Answer(), run)
    host = devices.project_host(job, judgements, peak)
    if host is None:
        return _host_forecast(_judge_host(job, run, Projection(peak, peak), None), run)

    leak_unit = findings[0].growth.per if findings and findings[0].growth else None
    basis = find_basis(host, run.limit_bytes, host.recent - _size_after_imports(host), leak_unit)
    forecast = _host_forecast(_judge_host(job, run, host, basis), run)
    forecast = replace(forecast, request=_request(job, run, host, forecast, findings))
    assumptions: list[Assumption] = [General.RAN_TO_ITS_END]
    if not _has_finished(run):
        forecast = _add_remaining_course(forecast, job, host, basis)
        assumptions = basis.assumptions

    gpu = _forecast_gpu(job, judgements, run, host, leak_unit)
    if gpu:
        forecast = _add_gpu(forecast, gpu)
        assumptions = _combine_assumptions(assumptions, gpu)
    forecast = replace(forecast, assumptions=[item.sentence() for item in assumptions])

    if _has_finished(run):
        forecast = _add_longer_run(forecast, findings, run)
    main = batch.main_process(job)
    if main:
        forecast = batch.add_largest_batch(forecast, main, job.recording.all(Resized))
    return forecast


def _has_finished(run: Run) -> bool:
    return run.end == "exited" and run.exit_code == 0


def _request(
    job: Job, run: Run, host: Projection, forecast: Forecast, findings: Sequence[Finding]
) -> MemoryRequest | None:
    """Return an amount of RAM in which the forecast would be "Fits", or None if there is none."""
    if forecast.high_bytes is None:
        return None
    has_leak = any(found.verdict is Verdict.LEAK and found.device == "host" for found in findings)
    if has_leak and forecast.high_bytes > _MAX_LEAK_TO_REQUEST * host.peak:
        return None
    candidate = request.for_peak(forecast.high_bytes, has_leak)
    if _has_finished(run):
        is_cut_short = any(stream.progress.write_error for stream in job.recording.streams)
        return None if is_cut_short or job.ran_out else candidate
    if candidate.bytes <= _size_that_ran_out(job, run):  # it wanted more than was ever measured
        return None
    # What was not seen may be harmless under the present limit, and yet matter under this one.
    basis = find_basis(host, candidate.bytes, host.recent - _size_after_imports(host), None)
    return None if basis.unknowns else candidate


def _size_that_ran_out(job: Job, run: Run) -> float:
    """Return this job's or rank's share of the limit at which it failed, or 0 if it did not."""
    if not (job.ran_out and job.launch and job.launch.limit_bytes) or run.end == "limit":
        return 0
    ranks = (run.ranks_on_node or run.ranks or 1) if run.shared_limit else 1
    return job.launch.limit_bytes / ranks


def _size_after_imports(host: Projection) -> int:
    if host.progress is None:
        return 0
    timeline = host.progress.process.timeline
    return timeline.samples[timeline.start].rss or 0


def _judge_host(job: Job, run: Run, host: Projection, basis: Basis | None) -> Answer:
    """Decide whether the job fits in RAM. `basis` is None if no process could be projected."""
    is_other_machine = bool(job.launch and job.launch.given_limit_bytes)
    limit = _host_limit(job, run, host.peak, is_other_machine)
    if _has_finished(run):
        # It has fitted a limit that the kernel enforces. Slurm's may only be checked now and then.
        is_enforced = not is_other_machine and not (run.limit_source or "").startswith("Slurm")
        if is_enforced:
            limit = _raise_to_peak(limit, host.peak)
        return answer.judge_finished_job(host.peak, limit)

    projected = Answer()
    if basis:
        projected = answer.judge_projection(host, host.final_peak(), basis, limit)
    had_shortage = any(shortage.device == "host" for shortage in job.recording.all(Shortage))
    if (job.ran_out or had_shortage) and run.end != "limit" and not run.is_running:
        known_need = max(host.peak, _size_that_ran_out(job, run))
        return answer.judge_job_that_ran_out(projected, known_need, is_other_machine, limit.where)
    is_growth_explained = host.at(host.left).low > host.peak
    if job.ran_out and projected.fits is not False and not is_growth_explained:
        summary = f"Can't tell if it fits{limit.where}, as it was stopped while it grew."
        return Answer(None, summary)
    return projected


def _host_limit(job: Job, run: Run, peak: float, is_other_machine: bool) -> Limit:
    has_gpu = job.gpu_spaces or (job.launch and job.launch.given_gpu_limit_bytes)
    where = " in RAM" if has_gpu else ""
    address_space = max((sample.address_bytes or 0 for sample in job.tree), default=0)
    if run.limit_bytes and address_space and not is_other_machine:
        # `ulimit -v` also counts the address space that is never touched.
        untouched = max(address_space - round(peak), 0)
        return Limit(max(run.limit_bytes - untouched, 1), "that `ulimit -v` leaves it", where)
    return Limit(run.limit_bytes, "limit", where)


def _raise_to_peak(limit: Limit, peak: float) -> Limit:
    """Return a limit that the job has survived, raised to its peak if that was measured above."""
    if not limit.bytes:
        return limit
    return replace(limit, bytes=max(limit.bytes, round(peak)))


def _whole_bytes(peak: Range | None) -> tuple[int | None, int | None, int | None]:
    if peak is None:
        return None, None, None
    return round(peak.low), round(peak.likely), round(peak.high)


def _host_forecast(host: Answer, run: Run) -> Forecast:
    """Return a `Forecast` that has only the answer for the host."""
    low, likely, high = _whole_bytes(host.peak)
    forecast = Forecast(
        summary=host.summary,
        fits=host.fits,
        peak_host_bytes=likely,
        low_bytes=low,
        high_bytes=high,
        limit_bytes=run.limit_bytes,
    )
    if not _has_finished(run):
        return forecast
    return replace(
        forecast,
        planned_steps=run.steps or None,
        assumptions=[General.RAN_TO_ITS_END.sentence()],
        is_settled=True,
    )


def _add_remaining_course(forecast: Forecast, job: Job, host: Projection, basis: Basis) -> Forecast:
    """Add the planned end, the time to the limit, the pending work and the chart's points."""
    progress, limit = host.progress, forecast.limit_bytes
    if progress is None:
        return forecast

    to_limit = host.distance_to(limit) if limit and host.peak < limit else None
    if to_limit is not None:
        seconds = to_limit * (progress.pace("second") or 0)
        forecast = replace(
            forecast,
            limit_reached_at_step=host.step_at(to_limit),
            limit_reached_in_seconds=round(seconds, 1) or None,
        )

    furthest = host.left if host.left < math.inf else to_limit
    if furthest and progress.phase.long_enough:
        forecast = replace(forecast, ahead=_chart_points(job, host, furthest))

    pending = [
        PendingWork(
            reason=work.reason.clause(),
            file=progress.process.locations.file(work.frame),
            line=work.frame.line,
            due_in_seconds=work.seconds,
        )
        for work in basis.pending
    ]
    return replace(
        forecast,
        planned_steps=host.step_at(host.left),
        is_settled=basis.has_seen_all and _has_narrow_range(forecast),
        pending=pending,
        can_end_early=basis.early_end is not None,
    )


def _has_narrow_range(forecast: Forecast) -> bool:
    if not forecast.peak_host_bytes:
        return False
    width = (forecast.high_bytes or 0) - (forecast.low_bytes or 0)
    return width <= _SETTLED_WIDTH * forecast.peak_host_bytes


def _chart_points(job: Job, host: Projection, furthest: float) -> list[ForecastPoint]:
    """Return the host's projected memory at even intervals, up to `furthest` ahead."""
    progress = host.progress
    assert progress
    pace = progress.pace("second") or 0
    last_sample_time = progress.process.timeline.times[progress.indices[-1]]
    elapsed = last_sample_time - job.recording.streams[0].opened.time
    points = []
    for number in range(_CHART_INTERVALS + 1):
        ahead = furthest * number / _CHART_INTERVALS
        memory = host.at(ahead)
        points.append(
            ForecastPoint(
                step=host.step_at(ahead),
                seconds=round(elapsed + ahead * pace, 3),
                bytes=round(memory.likely),
                low_bytes=max(round(memory.low), 0),
                high_bytes=round(memory.high),
            )
        )
    return points


def _add_longer_run(forecast: Forecast, findings: Sequence[Finding], run: Run) -> Forecast:
    """Say how long a job that leaked, and finished all the same, could have gone on."""
    leak = time_to_limit.soonest_leak([found for found in findings if found.device == "host"])
    if leak and leak.growth:
        forecast = replace(
            forecast,
            summary=time_to_limit.describe_longer_run(leak, run) or forecast.summary,
            limit_reached_at_step=leak.growth.limit_reached_at_step,
            limit_reached_in_seconds=leak.growth.limit_reached_in_seconds,
        )
    leak = time_to_limit.soonest_leak([found for found in findings if found.device != "host"])
    if leak:
        summary = time_to_limit.describe_longer_run(leak, run) or forecast.gpu_summary
        forecast = replace(forecast, gpu_summary=summary)
    return forecast


def _forecast_gpu(
    job: Job, judgements: Sequence[Judgement], run: Run, host: Projection, leak_unit: str | None
) -> _GpuForecast | None:
    """Forecast the fullest GPU. If the job used none, estimate one where a limit was given."""
    given_limit = job.launch.given_gpu_limit_bytes if job.launch else None
    fullest = _project_fullest_gpu(judgements)
    if fullest:
        projection, own_limit = fullest
        limit = Limit(given_limit or own_limit, _GPU_LIMIT_NAME, " on the GPU")
        return _judge_gpu(job, run, projection, limit, Method.MEASURED, leak_unit)
    if not given_limit:
        return None
    estimate = devices.estimate_gpu_from_cpu(host, job)
    if estimate is None:
        summary = "There is no estimate for a GPU, as no tensors of the job were measured."
        return _GpuForecast(Answer(None, summary), given_limit)
    limit = Limit(given_limit, _GPU_LIMIT_NAME, " on a GPU (estimated from a CPU)")
    return _judge_gpu(job, run, estimate, limit, Method.ESTIMATED, leak_unit)


def _project_fullest_gpu(judgements: Sequence[Judgement]) -> tuple[Projection, int | None] | None:
    """Return the projection and the limit of the pool that will come nearest to its limit."""
    pools = []
    for judgement in judgements:
        space = judgement.breakdown.space
        if space.pool and space.pool.peak:
            pools.append((devices.project_gpu(judgement, judgements), space.limit))

    def fullness(pool: tuple[Projection, int | None]) -> float:
        projection, limit = pool
        return projection.final_peak().likely / (limit or math.inf)

    return max(pools, key=fullness, default=None)


def _judge_gpu(
    job: Job, run: Run, projection: Projection, limit: Limit, method: Method, leak_unit: str | None
) -> _GpuForecast:
    """Decide whether the job fits on a GPU, with a wider range if it did not run on that one."""
    is_other_gpu = bool(job.launch and job.launch.given_gpu_limit_bytes)
    is_estimate = method is Method.ESTIMATED
    if _has_finished(run) and not is_other_gpu:
        measured = answer.judge_finished_job(
            projection.peak, _raise_to_peak(limit, projection.peak)
        )
        return _GpuForecast(measured, limit.bytes, method)

    if _has_finished(run):
        projection, basis = Projection(projection.peak, projection.peak), _MEASURED_TO_THE_END
        low = likely = high = projection.peak
    else:
        basis = find_basis(
            projection, limit.bytes, projection.peak if is_estimate else 0, leak_unit
        )
        low, likely, high = projection.final_peak()

    peak = Range(low, likely, high)
    if is_estimate:
        peak = Range(low / _CPU_TO_GPU_ERROR, likely, high * _CPU_TO_GPU_ERROR)
    elif is_other_gpu:
        peak = Range(low, likely, high * _POOL_FRAGMENTATION)
    result = answer.judge_projection(projection, peak, basis, limit)

    workspace = _possible_workspace(job)
    fits_without_workspace = workspace and low - workspace <= (limit.bytes or 0)
    if is_other_gpu and result.fits is False and fits_without_workspace:
        summary = (
            f"Can't tell if it fits{limit.where}. It peaked at {size(projection.peak)}, but without"
            " the ledger that figure includes cuDNN's optional workspace."
        )
        result = Answer(None, summary)
    had_shortage = any(shortage.device != "host" for shortage in job.recording.all(Shortage))
    if had_shortage and not _has_finished(run):
        result = answer.judge_job_that_ran_out(result, projection.peak, is_other_gpu, limit.where)
    return _GpuForecast(result, limit.bytes, method, basis.assumptions)


def _possible_workspace(job: Job) -> int:
    """Return how much of a GPU's peak may be optional workspace that could not be told apart.

    Without the ledger, that is all that came and went between two samples.
    """
    most = 0
    for space in job.gpu_spaces:
        if space.pool and not space.pool.states[-1].by_holder:
            at_samples = max(state.live for state in space.pool.states)
            most = max(most, space.pool.peak - at_samples)
    return most


def _add_gpu(forecast: Forecast, gpu: _GpuForecast) -> Forecast:
    """Return the forecast with the GPU's figures, and with `fits` for both devices together."""
    fits = forecast.fits
    if gpu.limit and fits is not False and gpu.answer.fits is not True:
        fits = gpu.answer.fits  # the job fits only if it does on both devices
    low, likely, high = _whole_bytes(gpu.answer.peak)
    return replace(
        forecast,
        fits=fits,
        peak_gpu_bytes=likely,
        gpu_low_bytes=low,
        gpu_high_bytes=high,
        gpu_limit_bytes=gpu.limit,
        gpu_method=gpu.method,
        gpu_summary=gpu.answer.summary,
    )


def _combine_assumptions(host: Sequence[Assumption], gpu: _GpuForecast) -> list[Assumption]:
    """Return the host's assumptions, followed by those that only the GPU's forecast makes."""
    combined = list(host)
    gpu_grows = gpu.assumptions and General.NOTHING_GROWS not in gpu.assumptions
    if gpu_grows and General.NOTHING_GROWS in combined:
        combined[combined.index(General.NOTHING_GROWS)] = General.NOTHING_GROWS_IN_RAM
    combined += [OnGpu(assumption) for assumption in gpu.assumptions if assumption not in host]
    if gpu.method is Method.ESTIMATED:
        combined.append(General.GPU_ESTIMATED_FROM_CPU)
    return combined
