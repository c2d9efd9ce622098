"""Where the job sets its batch size, and the largest that fits, from reruns at other sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import StatisticsError, linear_regression

from tfleak.analysis.model.arithmetic import BATCHES
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import dataset_of
from tfleak.recording.events import ENDLESS, Frame, Loop, Node, Resized

_AIM = 0.92  # of the limit, since two runs of one job differ
_AIM_FROM_AFAR, _NEAR = 0.85, 1.5  # beyond that many times the largest size that was tried
_CLOSE_ENOUGH = (0.87, 0.96)
_NOISE, _LITTLE = 0.04, 0.15
_STRAIGHT = 0.001  # a bend that is only noise costs a smaller batch, and a missed one the job
_LONGEST_STRIDE, MOST_TRIED, _LARGEST = 16, 4, 1 << 24
_CAN_BE_CHANGED = ("batch", "padded_batch")

Point = tuple[int, float]  # a batch size, and bytes


@dataclass(frozen=True)
class Batch:
    size: int
    places: list[tuple[str, Frame]]  # each call that has this size, the main loop's first
    examples: int | None


@dataclass(frozen=True)
class Need:
    """What one device needed at each size."""

    points: Sequence[Point]
    limit: float
    fixed: float  # what it is known to need whatever the batch
    here: float = math.inf  # what it can have on this machine


def find_batch(process: Process) -> Batch | None:
    loops = {loop.id: loop for loop in process.timeline.all(Loop)}
    turns = [turn[0] for sample in process.timeline.samples for turn in sample.loops or () if turn]
    for id in sorted({*turns} & {*loops}, key=lambda id: (-turns.count(id), id)):
        loop = loops[id or 0]
        if loop.batch_size:
            return Batch(loop.batch_size, [(loop.kind, loop.frame)], loop.examples)
        node = dataset_of(process, loop)
        if node and (found := _in_pipeline(process, node)):
            return found
    read = (process.topology.nodes.get(each.node or 0) for each in process.topology.consumers)
    return next(filter(None, (_in_pipeline(process, node) for node in read if node)), None)


def _in_pipeline(process: Process, last: Node) -> Batch | None:
    def size_of(node: Node) -> int | None:
        call = process.call_of(node)
        is_own = call.name in _CAN_BE_CHANGED and call.library_call not in (
            "fit",
            "evaluate",
            "predict",
        )
        return (
            node.arguments.get("batch_size")
            if node.op in BATCHES and is_own and call.frames
            else None
        )

    main = next(filter(size_of, process.topology.upstream(last)), None)
    if main is None:
        return None
    alike = (n for n in (main, *process.topology.nodes.values()) if size_of(n) == size_of(main))
    places = {(c.name, c.frames[0].file, c.frames[0].line): c for c in map(process.call_of, alike)}
    lengths = [process.lengths.cardinality(each) for each in process.topology.inputs(main)]
    examples = lengths[0] if lengths and lengths[0] != ENDLESS else None
    return Batch(size_of(main) or 1, [(c.name, c.frames[0]) for c in places.values()], examples)


def next_size(batch: Batch, needs: Sequence[Need], reruns: Sequence[Resized]) -> int | None:
    """To try. It would fit here even if all that is not fixed grew with the square of the batch."""
    if len(reruns) >= MOST_TRIED or any(not (r.host_bytes or r.ran_out) for r in reruns):
        return None
    tried = {batch.size, *(rerun.batch_size for rerun in reruns)}
    sizes = [size for size, _ in needs[0].points]
    if not sizes:  # every one so far ran out of memory
        return min(tried) // 4 or (None if 1 in tried else 1)
    fullest = (max(need.points[n][1] / need.limit for need in needs) for n in range(len(sizes)))
    if len(sizes) > 1 and any(_CLOSE_ENOUGH[0] <= share <= _CLOSE_ENOUGH[1] for share in fullest):
        return None
    failed = min(tried - {*sizes}, default=math.inf)
    safe = min(*map(_safe_size, needs), _LONGEST_STRIDE * max(sizes), (max(sizes) + failed) / 2)
    wanted = int(min(safe, batch.examples or _LARGEST, *(_size_at(n, _AIM) for n in needs)))
    is_new = all(abs(max(wanted, 1) - size) > _NOISE * size for size in tried)
    half = min(sizes) // 2
    return (
        max(wanted, 1)
        if is_new
        else half
        if len(sizes) < 3 and half and half not in tried
        else None
    )


def largest(needs: Sequence[Need], reruns: Sequence[Resized]) -> int:
    """0 if none fits."""
    sizes = [size for size, _ in needs[0].points]
    shares = {size: max(n.points[at][1] / n.limit for n in needs) for at, size in enumerate(sizes)}
    found = min(_size_at(need, _AIM) for need in needs)
    if found > _NEAR * max(sizes):
        found = max(min(_size_at(need, _AIM_FROM_AFAR) for need in needs), _NEAR * max(sizes))
    too_large = [size for size, share in shares.items() if share > 1]
    too_large += (
        rerun.batch_size for rerun in reruns if rerun.ran_out and rerun.batch_size > max(sizes)
    )
    whole = int(min([found, _LARGEST, *(_AIM * size for size in too_large)]))
    whole -= whole % (1 << max(whole.bit_length() - 6, 0))
    return max([whole, *(size for size, share in shares.items() if share <= _CLOSE_ENOUGH[1])])


def matters(need: Need) -> bool:
    """Unless sizes far apart showed that little depends on it."""
    least, most = min(need.points)[0], max(need.points)[0]
    return most < 2 * least or bytes_at(need, 0) < (1 - _LITTLE) * bytes_at(need, most)


def bytes_at(need: Need, size: float) -> float:
    fixed, each, square = _parabola(need)
    return fixed + each * size + square * size**2


def _safe_size(need: Need) -> float:
    size, bytes = max(need.points)
    return size * math.sqrt(max((need.here - need.fixed) / max(bytes - need.fixed, 1), 1))


def _size_at(need: Need, share: float) -> float:
    fixed, each, square = _parabola(need)
    room = share * need.limit - fixed
    if room <= 0 or not (each or square):
        return 0 if room <= 0 else math.inf
    return 2 * room / (each + math.sqrt(each**2 + 4 * square * room))


def _parabola(need: Need) -> tuple[float, float, float]:
    """The fixed part, and the factors of the size and its square. A line, unless it bends."""
    points = sorted(need.points)
    sizes, each = [size for size, _ in points], [bytes for _, bytes in points]
    try:
        slope, fixed = linear_regression(sizes, each)
    except StatisticsError:  # one point
        return need.fixed, max(each[0] - need.fixed, 0) / sizes[0], 0
    errors = [abs(fixed + slope * size - bytes) / bytes for size, bytes in points]
    if slope <= 0 or max(errors) <= _STRAIGHT:
        return (fixed, slope, 0) if slope > 0 else (max(each), 0, 0)
    (x0, y0), (x2, y2) = points[0], points[-1]
    x1, y1 = max(points[1:-1], key=lambda point: min(point[0] - x0, x2 - point[0]))
    square = ((y2 - y1) / (x2 - x1) - (y1 - y0) / (x1 - x0)) / (x2 - x0)
    square = min(max(square, 0), max(y2 - y0, 0) / (x2**2 - x0**2))
    slope = max((y2 - y0) / (x2 - x0) - square * (x0 + x2), 0)
    return y2 - slope * x2 - square * x2**2, slope, square
