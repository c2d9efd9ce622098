"""A cache over a source that never ends, so that it can never finish."""

from collections.abc import Iterator
from itertools import accumulate

from tfleak.analysis.arithmetic import MAPS
from tfleak.analysis.causes._holders import contents
from tfleak.analysis.causes._libraries import library_evidence, library_fix
from tfleak.analysis.process import Process
from tfleak.analysis.report import Finding
from tfleak.analysis.rhythm import Rise
from tfleak.analysis.usage import Usage
from tfleak.recording.events import ENDLESS, Node


def find(process: Process) -> Iterator[Finding]:
    for usage in process.unexplained_stages():
        if usage.node.op != "Cache" or not usage.capacity or usage.capacity.bound != "none":
            continue
        rise = _leak(process, usage.bytes) or _leak(process, process.footprint_of([usage]))
        if rise is None:
            continue
        process.explain([usage], growing=True)
        start = _where_it_becomes_endless(process, usage)
        evidence = [
            f"The data never ends, because of {process.mention(start)}, so this cache can never "
            "finish. It keeps every element drawn and reuses none.",
            f"So far: {contents(process, usage)}.",
        ]
        yield process.leak_finding(
            rise,
            usage.stage.call,
            usage,
            kind="endless-cache",
            summary="a cache that can never finish",
            held_bytes=usage.peak,
            method=usage.method,
            evidence=evidence + library_evidence(usage),
            fix=library_fix(usage) or _fix(process, usage, start),
        )


def _leak(process: Process, held: list[float]) -> Rise | None:
    """A `take` that ends the run drops the cache while steps still draw on what was prefetched.
    So a cache that is never filled again is judged up to its peak."""
    peak_at = held.index(max(held))
    later = held[peak_at:]
    refilled = any(
        level > low + held[peak_at] / 20
        for level, low in zip(later, accumulate(later, min), strict=True)
    )
    rises = (
        (stretch if refilled else stretch.until(peak_at)).rise(held) for stretch in process.judged
    )
    return next((rise for rise in rises if rise.trend.leaks), None)


def _where_it_becomes_endless(process: Process, usage: Usage) -> Node:
    def endless(node: Node) -> bool:
        return process.arithmetic.cardinality(node) == ENDLESS

    starts = [
        node
        for node in process.topology.upstream(usage.node)
        if endless(node) and not any(map(endless, process.topology.inputs(node)))
    ]
    return max(starts, key=lambda node: "Repeat" in node.op, default=usage.node)


def _fix(process: Process, usage: Usage, start: Node) -> str:
    if "Repeat" not in start.op:
        return "Remove `cache()`: no element of an endless source comes round again."
    fix = f"Move `cache()` before {process.mention(start)}."
    if any(
        node.op in (*MAPS, "Shuffle") for node in process.topology.straight_upstream(usage.node)
    ):
        fix += " Shuffle and augment after the cache, or every pass will be the same."
    return fix
