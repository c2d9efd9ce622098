"""A stage that holds more on every repetition, though its arguments promise no such thing."""

from collections.abc import Iterator

from tfleak.analysis.causes._libraries import library_evidence
from tfleak.analysis.process import Process, stage_name
from tfleak.analysis.report import Finding
from tfleak.analysis.rhythm import Rise
from tfleak.analysis.thresholds import MIN_LEAK
from tfleak.analysis.usage import Usage
from tfleak.analysis.words import size


def find(process: Process) -> Iterator[Finding]:
    for usage in process.unexplained_stages():
        if usage.peak < MIN_LEAK:
            continue
        multiplying = process.rise(usage.iterators)
        if multiplying and multiplying.trend.steady and (rise := process.leak(usage.bytes)):
            evidence = f"{int(max(usage.iterators)):,} iterators over it exist, and ever more."
            fix = "Make the iterator once, or drop each one when you have finished with it."
        elif rise := _larger_each_time(process, usage):
            evidence = f"It is filled afresh in every {rise.growth.per}, each time with more."
            fix = (
                "The data or the buffer size behind it grows with each repetition. Cap it, for "
                "example by keeping only the most recent examples."
            )
        else:
            continue
        yield _finding(process, usage, rise, evidence, fix)


def _larger_each_time(process: Process, usage: Usage) -> Rise | None:
    """Not a buffer that fills once, over many epochs, or that autotuning enlarges."""
    if usage.capacity and usage.capacity.bound == "autotuned":
        return None
    census = process.timeline.censuses.get(usage.node.id, [])
    holdings = process.timeline.holdings.get(usage.node.id, [])
    made = census[-1][1].made if census else 0
    if holdings and usage.node.op != "Cache":
        made = max(made, holdings[-1][1].iterators_made // usage.copies)
    for stretch in process.judged:
        rise = stretch.peak_rise(usage.peaks)
        if rise and rise.trend.leaks and made >= 0.8 * rise.growth.repetitions:
            return rise
    return None


def _finding(process: Process, usage: Usage, rise: Rise, evidence: str, fix: str) -> Finding:
    process.explain([usage], growing=True)
    return process.leak_finding(
        rise,
        usage.stage.call,
        usage,
        kind="growing-stage",
        summary=f"{stage_name(usage)} holds more in every {rise.growth.per}",
        held_bytes=usage.peak,
        method=usage.method,
        evidence=[evidence, f"It has reached {size(usage.peak)}.", *library_evidence(usage)],
        fix=fix,
    )
