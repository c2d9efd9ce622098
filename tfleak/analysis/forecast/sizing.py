"""Puts what the reruns at other batch sizes have shown into the forecast."""

from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis.forecast import batch as sizes
from tfleak.analysis.forecast.batch import Batch, Need
from tfleak.analysis.model import effects
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.recording.events import Resized
from tfleak.report import BatchRow, Forecast
from tfleak.report.words import size


def main_process(job: Job) -> Process | None:
    return max(job.leads, key=lambda lead: lead.timeline.samples[-1].steps, default=None)


def needs(process: Process, forecast: Forecast, reruns: Sequence[Resized]) -> list[Need]:
    """The host's, and the GPU's if it has a limit. The first rerun is the run itself."""
    ran = [each for each in reruns if each.host_bytes]
    imports = process.timeline.samples[process.timeline.start].rss or 0
    found = [
        Need([(r.batch_size, r.host_bytes or 0) for r in ran], forecast.limit_bytes or 1, imports)
    ]
    if forecast.gpu_limit_bytes and all(each.gpu_bytes for each in ran):
        points = [(each.batch_size, each.gpu_bytes or 0) for each in ran]
        found.append(Need(points, forecast.gpu_limit_bytes, 0))
    return found


def with_batch(forecast: Forecast, process: Process, reruns: Sequence[Resized]) -> Forecast:
    batch = sizes.find_batch(process) if len(reruns) > 1 else None
    if batch is None:
        return forecast
    largest, summary = _answer(batch, needs(process, forecast, reruns), reruns, process)
    if largest and largest < batch.size and any(phase.trains for phase in process.phases):
        summary += f" {effects.SMALLER_BATCH}"
    rows = [
        BatchRow(batch_size=r.batch_size, peak_host_bytes=r.host_bytes, peak_gpu_bytes=r.gpu_bytes)
        for r in sorted(reruns, key=lambda rerun: rerun.batch_size)
    ]
    return replace(forecast, largest_batch=largest, batch_summary=summary, batches=rows)


def _answer(
    batch: Batch, all_needs: list[Need], reruns: Sequence[Resized], process: Process
) -> tuple[int | None, str]:
    name, frame = batch.places[0]
    where = f"`{name}` at {process.places.line(frame)}"
    tried = sorted(size for size, _ in all_needs[0].points)
    if len(tried) < 2:
        failed = next((r for r in reruns[1:] if not r.host_bytes), reruns[-1])
        how = "ran out of memory" if failed.ran_out else "failed, or made no step,"
        return None, f"No largest batch: the job {how} with {failed.batch_size:,} in {where}."
    found = sizes.largest(all_needs, reruns)
    fullest = max(all_needs, key=lambda need: sizes.bytes_at(need, max(found, 1)) / need.limit)
    device = "" if fullest is all_needs[0] else " on the GPU"
    limit, (least, most) = size(fullest.limit), (tried[0], tried[-1])
    if not found:
        needed = size(sizes.bytes_at(fullest, 1))
        return None, (
            f"The batch is not what matters: with 1 in {where}, the job would still need about"
            f" {needed}{device}, and the limit is {limit}."
        )
    if not any(map(sizes.matters, all_needs)):
        each = dict(fullest.points)
        return None, (
            f"The batch is not what matters: the job needs {size(each[least])}{device} with"
            f" {least:,} in {where}, and {size(each[most])} with {most:,}."
        )
    if batch.examples and found >= batch.examples:
        return batch.examples, f"Any batch fits in {where}, up to all {batch.examples:,} examples."
    beyond = f" The largest that was tried is {most:,}." if found > 1.1 * most else ""
    return found, (
        f"The largest batch that fits is {found:,}, in {where}, which now has {batch.size:,}. It"
        f" needs about {size(sizes.bytes_at(fullest, found))}{device} of {limit}.{beyond}"
    )
