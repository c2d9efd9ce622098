"""Finds where the job sets its batch size, and the largest that fits, from reruns at others."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import StatisticsError, linear_regression

from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import dataset_of
from tfleak.recording.events import ENDLESS, Frame, Node, Pool, Resized
from tfleak.recording.events.pipelines import BATCHES
from tfleak.report import BatchRow, Forecast
from tfleak.report.fix_wording import SMALLER_BATCH
from tfleak.report.words import size

# After running out of memory, shrink the batch by this factor, as there are only a few reruns.
_SHRINK_FACTOR = 4
# Batch sizes that are closer than this factor cannot show that memory does not depend on them.
_FAR_APART_FACTOR = 2

MAX_TRIED = 4  # reruns

# The share of the limit that the largest batch may use, since two runs of one job differ.
_TARGET_SHARE = 0.92
# That share for a batch which is more than `_FAR_FACTOR` times the largest that was tried.
_FAR_TARGET_SHARE = 0.85
_FAR_FACTOR = 1.5
# A rerun that used between these shares of the limit ends the search.
_CLOSE_ENOUGH_SHARE = 0.87
_FULLEST_SAFE_SHARE = 0.96
_SAME_SIZE_SHARE = 0.04  # a batch size this close to one that was tried would show nothing new
_UNTRIED_FACTOR = 1.1  # the summary says so if its answer is this far above any size that was tried
_MIN_BATCH_SHARE = 0.15  # the batch matters if it accounts for more than this share of memory
# Needs count as linear within this relative error. It is small, because a curve that is only noise
# costs a smaller batch, and a missed one costs the job.
_LINEAR_ERROR = 0.001
_LARGEST_STEP_FACTOR = 16  # from the largest size that has run to the next one to try
_LARGEST_SIZE = 1 << 24
_SIGNIFICANT_BITS = 6  # the answer is rounded down to this many binary digits
_SIZES_FOR_A_CURVE = 3

_RESIZABLE_CALLS = ("batch", "padded_batch")
_KERAS_CALLS = ("fit", "evaluate", "predict")


@dataclass(frozen=True)
class Batch:
    """The job's batch size, and the calls that set it."""

    size: int
    calls: list[tuple[str, Frame]]  # each call that has this size, the main loop's first
    examples: int | None


@dataclass(frozen=True)
class _Parabola:
    """Bytes as a function of the batch size."""

    fixed: float
    linear: float = 0
    square: float = 0

    def at(self, batch_size: float) -> float:
        return self.fixed + self.linear * batch_size + self.square * batch_size**2

    def solve(self, bytes: float) -> float:
        """Return the batch size that needs this many bytes, which may be 0 or infinite."""
        room = bytes - self.fixed
        if room <= 0:
            return 0
        if not (self.linear or self.square):
            return math.inf
        return 2 * room / (self.linear + math.sqrt(self.linear**2 + 4 * self.square * room))


@dataclass(frozen=True)
class Need:
    """The memory that one device needed at each batch size that ran."""

    points: Sequence[tuple[int, float]]  # (batch size, bytes)
    limit: float
    fixed: float  # what it is known to need whatever the batch
    available_here: float = math.inf  # what a rerun can have on this machine

    @property
    def sizes(self) -> list[int]:
        return [batch_size for batch_size, _ in self.points]

    @cached_property
    def curve(self) -> _Parabola:
        """Return a line through the points, or a parabola if they do not lie on a line."""
        points = sorted(self.points)
        sizes = [batch_size for batch_size, _ in points]
        needed = [bytes for _, bytes in points]
        try:
            slope, intercept = linear_regression(sizes, needed)
        except StatisticsError:  # there is only one point
            return _Parabola(self.fixed, max(needed[0] - self.fixed, 0) / sizes[0])
        if slope <= 0:
            return _Parabola(max(needed))
        line = _Parabola(intercept, slope)
        errors = [abs(line.at(batch_size) - bytes) / bytes for batch_size, bytes in points]
        return line if max(errors) <= _LINEAR_ERROR else _fit_parabola(points)

    @property
    def depends_on_batch(self) -> bool:
        """Return True unless sizes far apart have shown that little depends on the batch."""
        smallest, largest = min(self.sizes), max(self.sizes)
        if largest < _FAR_APART_FACTOR * smallest:
            return True
        return self.curve.fixed < (1 - _MIN_BATCH_SHARE) * self.curve.at(largest)

    @property
    def safe_size(self) -> float:
        """Return a size that fits here even if all that is not fixed grows with its square."""
        batch_size, bytes = max(self.points)
        factor = (self.available_here - self.fixed) / max(bytes - self.fixed, 1)
        return batch_size * math.sqrt(max(factor, 1))


def _fit_parabola(points: Sequence[tuple[int, float]]) -> _Parabola:
    """Fit the first, the last and the most central of sorted points, with no negative factor."""
    (x0, y0), (x2, y2) = points[0], points[-1]
    x1, y1 = max(points[1:-1], key=lambda point: min(point[0] - x0, x2 - point[0]))
    square = ((y2 - y1) / (x2 - x1) - (y1 - y0) / (x1 - x0)) / (x2 - x0)
    # With a larger factor than this, the linear one would have to be negative.
    max_square = max(y2 - y0, 0) / (x2**2 - x0**2)
    square = min(max(square, 0), max_square)
    linear = max((y2 - y0) / (x2 - x0) - square * (x0 + x2), 0)
    return _Parabola(y2 - linear * x2 - square * x2**2, linear, square)


@dataclass(frozen=True)
class BatchSizing:
    """Chooses the batch sizes at which to run a job again."""

    process: Process
    batch: Batch
    forecast: Forecast  # of the run at the job's own batch size
    max_reruns: int = MAX_TRIED

    @property
    def where(self) -> str:
        """The call that sets the batch size, and its file and line."""
        name, frame = self.batch.calls[0]
        return f"`{name}` at {self.process.locations.line(frame)}"

    def next_size(
        self, results: Sequence[Resized], host_bytes: int, gpu_share: float
    ) -> int | None:
        """Return the next batch size to try, or None when done. `results[0]` is the first run.

        A rerun must need no more than `host_bytes` of RAM, and `gpu_share` of a GPU's pool.
        """
        host, *gpus = needs(self.process, self.forecast, results)
        pool_limits = [state.limit for state in self.process.timeline.all(Pool) if state.limit]
        gpu_bytes = gpu_share * min(pool_limits, default=math.inf)
        limited = [
            replace(host, available_here=host_bytes),
            *(replace(gpu, available_here=gpu_bytes) for gpu in gpus),
        ]
        return next_size(self.batch, limited, results[1:])


def main_process(job: Job) -> Process | None:
    """Return the lead process that made the most steps."""
    return max(job.leads, key=lambda lead: lead.timeline.samples[-1].steps, default=None)


def find_batch(process: Process) -> Batch | None:
    """Return the batch of the loop that was sampled most often, or else of any pipeline read."""
    loops = {}
    times_sampled: Counter[int] = Counter()
    for index in range(len(process.timeline.samples)):
        for counter in process.counters.running_at(index):
            loops[counter.loop.id] = counter.loop
            times_sampled[counter.loop.id] += 1

    for loop_id in sorted(times_sampled, key=lambda loop_id: (-times_sampled[loop_id], loop_id)):
        loop = loops[loop_id]
        if loop.batch_size:
            return Batch(loop.batch_size, [(loop.kind, loop.frame)], loop.examples)
        batch = _find_batch_stage(process, dataset_of(process, loop))
        if batch:
            return batch
    for consumer in process.topology.consumers:
        batch = _find_batch_stage(process, process.topology.find_node(consumer.node))
        if batch:
            return batch
    return None


def _find_batch_stage(process: Process, dataset: Node | None) -> Batch | None:
    """Return the last batch stage of a pipeline, with all other stages of the same size."""
    if dataset is None:
        return None
    topology = process.topology
    for main in topology.upstream(dataset):
        batch_size = _resizable_batch_size(process, main)
        if batch_size:
            break
    else:
        return None

    calls = {}
    for node in (main, *topology.nodes.values()):
        if _resizable_batch_size(process, node) == batch_size:
            call = process.call_of(node)
            frame = call.frames[0]
            calls[call.name, frame.file, frame.line] = (call.name, frame)
    inputs = topology.inputs(main)
    examples = process.likely_sizes.cardinality(inputs[0]) if inputs else None
    return Batch(batch_size, list(calls.values()), None if examples == ENDLESS else examples)


def _resizable_batch_size(process: Process, node: Node) -> int | None:
    """Return a stage's batch size, if a rerun can change it at the user's line."""
    call = process.call_of(node)
    is_users = call.frames and call.library_call not in _KERAS_CALLS
    if node.op in BATCHES and call.name in _RESIZABLE_CALLS and is_users:
        return node.arguments.get("batch_size")
    return None


def needs(process: Process, forecast: Forecast, reruns: Sequence[Resized]) -> list[Need]:
    """Return the host's need, and the GPU's if it has a limit. `reruns[0]` is the run itself."""
    ran = [rerun for rerun in reruns if rerun.host_bytes]
    after_imports = process.timeline.samples[process.timeline.start].rss or 0
    host_points = [(rerun.batch_size, rerun.host_bytes or 0) for rerun in ran]
    found = [Need(host_points, forecast.limit_bytes or 1, after_imports)]
    if forecast.gpu_limit_bytes and all(rerun.gpu_bytes for rerun in ran):
        gpu_points = [(rerun.batch_size, rerun.gpu_bytes or 0) for rerun in ran]
        found.append(Need(gpu_points, forecast.gpu_limit_bytes, 0))
    return found


def next_size(batch: Batch, needs: Sequence[Need], reruns: Sequence[Resized]) -> int | None:
    """Return the next batch size to try, which is safe on this machine, or None to stop."""
    has_failed = any(not rerun.host_bytes and not rerun.ran_out for rerun in reruns)
    if has_failed or len(reruns) >= MAX_TRIED:
        return None
    tried = {batch.size, *(rerun.batch_size for rerun in reruns)}
    ran = needs[0].sizes
    if not ran:  # every size so far ran out of memory
        return None if 1 in tried else max(min(tried) // _SHRINK_FACTOR, 1)
    shares = _shares_of_limit(needs).values()
    is_close = any(_CLOSE_ENOUGH_SHARE <= share <= _FULLEST_SAFE_SHARE for share in shares)
    if is_close and len(ran) > 1:
        return None

    smallest_too_large = min(tried - set(ran), default=math.inf)
    wanted = min(
        _size_that_uses(needs, _TARGET_SHARE),
        min(need.safe_size for need in needs),
        _LARGEST_STEP_FACTOR * max(ran),
        (max(ran) + smallest_too_large) / 2,
        batch.examples or _LARGEST_SIZE,
    )
    candidate = max(int(wanted), 1)
    if all(abs(candidate - other) > _SAME_SIZE_SHARE * other for other in tried):
        return candidate
    # No larger size can be tried, but a smaller one can still show how the need curves.
    half = min(ran) // 2
    if len(ran) < _SIZES_FOR_A_CURVE and half and half not in tried:
        return half
    return None


def largest(needs: Sequence[Need], reruns: Sequence[Resized]) -> int:
    """Return the largest batch size that fits on every device, or 0 if none does."""
    largest_run = max(needs[0].sizes)
    estimate = _size_that_uses(needs, _TARGET_SHARE)
    if estimate > _FAR_FACTOR * largest_run:
        estimate = max(_size_that_uses(needs, _FAR_TARGET_SHARE), _FAR_FACTOR * largest_run)

    # What was measured overrides the estimate, in both directions.
    shares = _shares_of_limit(needs)
    too_large = [batch_size for batch_size, share in shares.items() if share > 1]
    for rerun in reruns:
        if rerun.ran_out and rerun.batch_size > largest_run:
            too_large.append(rerun.batch_size)
    estimate = min(estimate, _LARGEST_SIZE, _TARGET_SHARE * min(too_large, default=math.inf))
    rounded = int(estimate)
    rounded -= rounded % (1 << max(rounded.bit_length() - _SIGNIFICANT_BITS, 0))
    fitted = [batch_size for batch_size, share in shares.items() if share <= _FULLEST_SAFE_SHARE]
    return max([rounded, *fitted])


def _shares_of_limit(needs: Sequence[Need]) -> dict[int, float]:
    """Map each batch size that ran to the share of its limit that the fullest device used."""
    shares = {}
    for index, batch_size in enumerate(needs[0].sizes):
        shares[batch_size] = max(need.points[index][1] / need.limit for need in needs)
    return shares


def _size_that_uses(needs: Sequence[Need], share: float) -> float:
    """Return the batch size at which the fullest device uses this share of its limit."""
    return min(need.curve.solve(share * need.limit) for need in needs)


def add_largest_batch(forecast: Forecast, process: Process, reruns: Sequence[Resized]) -> Forecast:
    """Add what the reruns at other batch sizes have shown, if there were any."""
    batch = find_batch(process) if len(reruns) > 1 else None
    if batch is None:
        return forecast
    name, frame = batch.calls[0]
    call = f"`{name}` at {process.locations.line(frame)}"
    found, summary = _judge_reruns(batch, call, needs(process, forecast, reruns), reruns)
    if found and found < batch.size and any(phase.trains for phase in process.phases):
        summary += f" {SMALLER_BATCH}"
    rows = [
        BatchRow(
            batch_size=rerun.batch_size,
            peak_host_bytes=rerun.host_bytes,
            peak_gpu_bytes=rerun.gpu_bytes,
        )
        for rerun in sorted(reruns, key=lambda rerun: rerun.batch_size)
    ]
    return replace(forecast, largest_batch=found, batch_summary=summary, batches=rows)


def _judge_reruns(
    batch: Batch, call: str, needs: Sequence[Need], reruns: Sequence[Resized]
) -> tuple[int | None, str]:
    """Return the largest batch size that fits, if there is one, and the sentence that says so."""
    ran = needs[0].sizes
    if len(ran) < 2:
        failed = next((rerun for rerun in reruns[1:] if not rerun.host_bytes), reruns[-1])
        how = "ran out of memory" if failed.ran_out else "failed, or made no step,"
        return None, f"No largest batch: the job {how} with {failed.batch_size:,} in {call}."

    found = largest(needs, reruns)
    fullest = max(needs, key=lambda need: need.curve.at(max(found, 1)) / need.limit)
    device = "" if fullest is needs[0] else " on the GPU"
    least, most = min(ran), max(ran)
    if not found:
        return None, (
            f"The batch is not what matters: with 1 in {call}, the job would still need about"
            f" {size(fullest.curve.at(1))}{device}, and the limit is {size(fullest.limit)}."
        )
    if not any(need.depends_on_batch for need in needs):
        needed = dict(fullest.points)
        return None, (
            f"The batch is not what matters: the job needs {size(needed[least])}{device} with"
            f" {least:,} in {call}, and {size(needed[most])} with {most:,}."
        )
    if batch.examples and found >= batch.examples:
        return batch.examples, f"Any batch fits in {call}, up to all {batch.examples:,} examples."
    summary = (
        f"The largest batch that fits is {found:,}, in {call}, which now has {batch.size:,}. It"
        f" needs about {size(fullest.curve.at(found))}{device} of {size(fullest.limit)}."
    )
    if found > _UNTRIED_FACTOR * most:
        summary += f" The largest that was tried is {most:,}."
    return found, summary
