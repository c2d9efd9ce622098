"""Lines whose allocations are never freed."""

from collections.abc import Iterator

from tfleak.analysis.causes._remainder import hints, remaining_rise
from tfleak.analysis.lines import LineUsage
from tfleak.analysis.process import Process
from tfleak.analysis.report import Finding
from tfleak.analysis.thresholds import MIN_LEAK
from tfleak.analysis.timeline import total
from tfleak.analysis.words import size

_NEARBY_LINES = 3


def find(process: Process) -> Iterator[Finding]:
    # One line can grow while another shrinks, as when a replay buffer is overwritten. So the
    # process decides whether there is a leak, and the lines only say where.
    whole = remaining_rise(process)
    if whole is None or not whole.trend.leaks:
        return
    trends = (
        (line, whole.phase.rise(line.bytes).trend)
        for line in process.lines
        if line not in process.bounded_lines
    )
    growing = {line: trend.total for line, trend in trends if trend.steady}
    named = 0.0
    for group in _neighbours(sorted(growing, key=lambda line: -growing[line])):
        rise = whole.phase.rise(total([line.bytes for line in group], len(group[0].bytes)))
        share = rise.trend.total / whole.trend.total
        if not rise.trend.steady or share < (0.1 if rise.trend.total >= MIN_LEAK else 0.5):
            continue
        named += share
        process.growing_lines += group
        evidence = [
            f"Of what it allocated over the run, {size(growing[group[0]])} has never been freed.",
            *(
                f"So has {size(growing[line])} from `{line.frames[0].source}` at "
                f"{process.places.line(line.frames[0])}."
                for line in group[1:3]
                if growing[line] > rise.trend.total / 10
            ),
        ]
        yield process.leak_finding(
            rise,
            group[0].call,
            kind="line-growth",
            summary="what this line allocates is kept",
            evidence=evidence + hints(process),
            fix=(
                "Follow this line's result to whatever stores it, such as a list, dict, cache or "
                "callback, and keep only what you need of it. If the line builds a model, ops or "
                "a `tf.function`, do that once, before the loop. If it calls a `tf.function`, pass "
                "tensors of a fixed shape, not Python numbers."
            ),
        )
    process.rest_explained = named >= 0.6 or (
        named > 0 and (1 - named) * whole.trend.total < MIN_LEAK
    )


def _neighbours(lines: list[LineUsage]) -> list[list[LineUsage]]:
    """Lines that stand together and grow together are taken for one fault."""
    groups: list[list[LineUsage]] = []
    for line in lines:
        here = line.frames[0]
        for group in groups:
            near = (other.frames[0] for other in group if other.frames[0].file == here.file)
            if any(abs(other.line - here.line) <= _NEARBY_LINES for other in near):
                group.append(line)
                break
        else:
            groups.append([line])
    return groups
