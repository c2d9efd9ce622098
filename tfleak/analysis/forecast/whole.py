"""The report's forecast."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.forecast import answer, devices, grounds, leaks, sizing
from tfleak.analysis.forecast.answer import Answer, Room
from tfleak.analysis.forecast.grounds import Grounds
from tfleak.analysis.forecast.outlook import Outlook
from tfleak.analysis.model.job import Job
from tfleak.recording.events import Resized, Shortage
from tfleak.report import Finding, Forecast, ForecastPoint, Method, PendingWork, Run
from tfleak.report.words import size

_POINTS = 24
# The widest gaps that were seen on a simulated GPU: to the same job on a CPU, and between what a
# step had live and the size of a pool in which it still ran out.
_FROM_A_CPU, _IN_ANOTHER_POOL = 1.54, 1.26
_FROM_A_CPU_SAID = (
    "The GPU's figure is an estimate from a run on a CPU: the tensors outside the pipelines. Its"
    " range is as wide as the largest gap to a simulated GPU. It has not been compared with"
    " a real one."
)


def describe(
    job: Job, judgements: Sequence[Judgement], run: Run, findings: Sequence[Finding]
) -> Forecast:
    host = devices.of_host(job, judgements, run.peak_host_bytes or 0)
    if host is None or not run.peak_host_bytes:
        peak = run.peak_host_bytes
        said = _judged(job, run, Outlook(peak, peak, []), None) if peak else Answer(None, "")
        return _of_host(said, run)
    basis = grounds.find(host, run.limit_bytes, host.recent - _imports(host))
    forecast = _of_host(_judged(job, run, host, basis), run)
    if not _has_finished(run):
        forecast = _with_the_way_there(forecast, job, host, basis)
    forecast = _with_gpu(forecast, job, judgements, run, host)
    if _has_finished(run):
        forecast = _with_longer_run(forecast, findings, run)
    main = sizing.main_process(job)
    return sizing.with_batch(forecast, main, job.recording.all(Resized)) if main else forecast


def _with_longer_run(forecast: Forecast, findings: Sequence[Finding], run: Run) -> Forecast:
    """Say how long a job that leaked, and finished all the same, could have gone on."""
    on_host = [finding for finding in findings if finding.device == "host"]
    leak = leaks.soonest(on_host)
    if leak and leak.growth:
        forecast = replace(
            forecast,
            summary=leaks.if_it_ran_longer(leak, run) or forecast.summary,
            limit_reached_at_step=leak.growth.limit_reached_at_step,
            limit_reached_in_seconds=leak.growth.limit_reached_in_seconds,
        )
    leak = leaks.soonest([finding for finding in findings if finding not in on_host])
    if leak:
        summary = leaks.if_it_ran_longer(leak, run) or forecast.gpu_summary
        forecast = replace(forecast, gpu_summary=summary)
    return forecast


def _has_finished(run: Run) -> bool:
    return (run.end, run.exit_code) == ("exited", 0)


def _imports(host: Outlook) -> int:
    timeline = host.progress.process.timeline if host.progress else None
    return (timeline and timeline.samples[timeline.start].rss) or 0


def _judged(job: Job, run: Run, host: Outlook, basis: Grounds | None) -> Answer:
    launch, limit, name = job.launch, run.limit_bytes, "limit"
    is_elsewhere = bool(launch and launch.given_limit_bytes)
    where = " in RAM" if job.gpus or (launch and launch.given_gpu_limit_bytes) else ""
    mapped = max((sample.address_bytes or 0 for sample in job.tree), default=0)
    if limit and mapped and not is_elsewhere:  # it counts address space that is never touched too
        limit, name = (
            max(limit - max(mapped - round(host.peak), 0), 1),
            "that `ulimit -v` leaves it",
        )
    if _has_finished(run):
        # It has fitted a limit that the kernel enforces. Slurm's may only be checked now and then.
        is_enforced = not is_elsewhere and not (run.limit_source or "").startswith("Slurm")
        if limit and is_enforced:
            limit = max(limit, round(host.peak))
        return answer.of_a_finished_job(host.peak, Room(limit, name, where))
    said = Answer(None, "")
    if basis:
        said = answer.of_one_cut_short(host, host.at_the_end(), basis, Room(limit, name, where))
    is_short = any(each.device == "host" for each in job.recording.all(Shortage))
    if run.end != "limit" and (job.ran_out or is_short) and not run.is_running:
        return answer.of_one_that_ran_out(said, host, is_elsewhere, where)
    if job.ran_out and said.fits is not False and not host.at(host.left)[0] > host.peak:
        return Answer(None, f"Can't tell if it fits{where}, as it was stopped while it grew.")
    return said


def _of_host(said: Answer, run: Run) -> Forecast:
    low, likely, high = map(round, said.range) if said.range else (None, None, None)
    return Forecast(
        summary=said.summary,
        fits=said.fits,
        peak_host_bytes=likely,
        low_bytes=low,
        high_bytes=high,
        limit_bytes=run.limit_bytes,
        planned_steps=(run.steps or None) if _has_finished(run) else None,
        assumptions=["The job ran to its end, so its peak was measured."] * _has_finished(run),
        is_settled=_has_finished(run),
    )


def _with_the_way_there(forecast: Forecast, job: Job, host: Outlook, basis: Grounds) -> Forecast:
    progress, limit = host.progress, forecast.limit_bytes
    if progress is None:
        return forecast
    reached = host.reaches(limit) if limit and host.peak < limit else None
    seconds = progress.pace("second") or 0
    began = (
        progress.process.timeline.times[progress.indices[-1]] - job.recording.streams[0].opened.time
    )
    furthest = host.left if host.left < math.inf else reached
    ahead = []
    for way in (furthest * n / _POINTS for n in range(_POINTS + 1)) if furthest else ():
        low, likely, high = map(round, host.at(way))
        step, time = answer.step_at(host, way), round(began + way * seconds, 3)
        ahead.append(
            ForecastPoint(
                step=step, seconds=time, bytes=likely, low_bytes=max(low, 0), high_bytes=high
            )
        )
    peak, low_end, high_end = forecast.peak_host_bytes, forecast.low_bytes, forecast.high_bytes
    is_tight = bool(peak and (high_end or 0) - (low_end or 0) <= 2 * job.policy.minor * peak)
    return replace(
        forecast,
        planned_steps=answer.step_at(host, host.left),
        limit_reached_at_step=None if reached is None else answer.step_at(host, reached),
        limit_reached_in_seconds=None if reached is None else round(reached * seconds, 1) or None,
        assumptions=basis.assumptions,
        is_settled=is_tight and basis.has_seen_all,
        pending=[
            PendingWork(
                reason=work.reason,
                file=progress.process.places.file(work.frame),
                line=work.frame.line,
                due_in_seconds=work.seconds,
            )
            for work in basis.pending
        ],
        can_end_early=basis.early_end is not None,
        ahead=ahead if progress.phase.long_enough else [],
    )


def _possibly_optional(job: Job) -> int:
    """Return how much of a GPU's peak may be optional workspace that could not be told apart.

    Without the ledger, that is all that came and went between two samples.
    """
    most = 0
    for space in job.gpus:
        if space.pool and not space.pool.states[-1].by_holder:
            lasting = max(state.live for state in space.pool.states)
            most = max(most, space.pool.peak - lasting)
    return most


def _with_gpu(
    forecast: Forecast, job: Job, judgements: Sequence[Judgement], run: Run, host: Outlook
) -> Forecast:
    given = job.launch.given_gpu_limit_bytes if job.launch else None
    gpus = [judgement for judgement in judgements if judgement.books.space.pool]
    pools = [(devices.of_gpu(gpu, judgements), gpu.books.space.limit) for gpu in gpus]
    pools = [(outlook, limit) for outlook, limit in pools if outlook.peak]
    if pools:
        outlook, limit = max(pools, key=lambda p: p[0].at_the_end()[1] / (p[1] or math.inf))
        widths = (1.0, _IN_ANOTHER_POOL if given else 1)
    elif given and (estimate := devices.as_if_on_a_gpu(host, job)):
        outlook, limit, widths = estimate, given, (1 / _FROM_A_CPU, _FROM_A_CPU)
    elif given:
        unknown = "There is no estimate for a GPU, as no tensors of the job were measured."
        return replace(
            forecast, fits=forecast.fits and None, gpu_limit_bytes=given, gpu_summary=unknown
        )
    else:
        return forecast
    limit = given or limit
    basis = grounds.find(outlook, limit, 0 if pools else outlook.peak)
    if _has_finished(run):
        outlook, basis = Outlook(outlook.peak, outlook.peak, []), Grounds([], [], True, True)
    low, likely, high = (outlook.peak,) * 3 if _has_finished(run) else outlook.at_the_end()
    whole = (low * widths[0], likely, high * widths[1])
    where = " on the GPU" if pools else " on a GPU (estimated from a CPU)"
    room = Room(limit, "that TensorFlow can use", where)
    said = answer.of_one_cut_short(outlook, whole, basis, room)
    unsure = _possibly_optional(job)
    if given and unsure and said.fits is False and low - unsure <= given:
        summary = (
            f"Can't tell if it fits{where}. It peaked at {size(outlook.peak)}, but without the"
            " ledger that figure includes cuDNN's optional workspace."
        )
        said = Answer(None, summary)
    if _has_finished(run) and pools and not given:
        room = room._replace(limit=limit and max(limit, round(outlook.peak)))
        said = answer.of_a_finished_job(outlook.peak, room)
    elif not _has_finished(run) and any(s.device != "host" for s in job.recording.all(Shortage)):
        said = answer.of_one_that_ran_out(said, outlook, bool(given), where)
    both = (forecast.fits, said.fits) if limit else (forecast.fits,)
    low_end, peak, high_end = map(round, said.range) if said.range else (None, None, None)
    more = [f"On the GPU: {each}" for each in basis.assumptions if each not in forecast.assumptions]
    assumptions = forecast.assumptions
    if basis.assumptions and grounds.NOTHING_GROWS not in basis.assumptions:
        assumptions = [
            "Nothing grows in RAM." if text == grounds.NOTHING_GROWS else text
            for text in assumptions
        ]
    return replace(
        forecast,
        fits=False if False in both else None if None in both else True,
        peak_gpu_bytes=peak,
        gpu_low_bytes=low_end,
        gpu_high_bytes=high_end,
        gpu_limit_bytes=limit,
        gpu_method=Method.MEASURED if pools else Method.ESTIMATED,
        gpu_summary=said.summary,
        assumptions=[*assumptions, *more, *[_FROM_A_CPU_SAID] * (not pools)],
    )
