"""Growth that no known cause accounts for."""

from collections.abc import Iterator

from tfleak.analysis.causes._copies import piles
from tfleak.analysis.causes._holders import bookkeeping
from tfleak.analysis.process import Process
from tfleak.analysis.report import Finding
from tfleak.analysis.rhythm import Rise
from tfleak.analysis.words import size


def find(process: Process) -> Iterator[Finding]:
    rise = remaining_rise(process)
    if rise is None or not rise.trend.leaks:
        return
    evidence = [
        f"Live memory rose by {size(rise.trend.total)} and was still rising. It is in use, not "
        "just kept back by the allocator."
        if process.timeline.live
        else f"Resident memory rose by {size(rise.trend.total)} and was still rising.",
        "No `tf.data` stage accounts for it.",
    ]
    if rise.phase.phase:
        frame = rise.phase.phase.frame
        evidence.append(f"It grows during `{frame.source}` at {process.places.line(frame)}.")
    yield process.finding(
        None,
        verdict="leak",
        kind="unexplained",
        summary="memory grows outside the input pipeline, for a reason that tfleak cannot name",
        held_bytes=round(rise.trend.total),
        method="measured",
        growth=rise.growth,
        evidence=evidence + _hints(process),
        fix=(
            "Look in that loop for results appended to a list or dict, and for models, "
            "`tf.function`s or graph ops created on every pass. Remove half of the loop's body "
            "and run again to narrow it down."
        ),
    )


def remaining_rise(process: Process) -> Rise | None:
    """Growth beyond the stages, unless it is only what a growing stage drags along."""
    if process.rest_explained:
        return None
    usages = list(process.usages.values())
    rise = process.rise_beyond(process.bytes_of(usages))
    if rise is None:
        return None
    dragged = 0.0
    for usage in usages:
        own = rise.phase.rise(usage.bytes).trend if usage.peak else None
        if own and own.steady:
            share = 1.1 if usage.stage.id in process.growing else 0.1
            dragged += own.total * (share + 2 * bookkeeping(usage) / usage.peak)
    return rise if rise.trend.total > dragged else None


def _hints(process: Process) -> list[str]:
    hints = []
    nodes = [sample.graph_nodes for sample in process.timeline.samples if sample.graph_nodes]
    if len(set(nodes)) > 4:
        hints.append(f"The graph grows too, from {nodes[0]:,} to {max(nodes):,} nodes.")
    pile = next(piles(process), None)
    if pile:
        things = "iterators" if pile.of_iterators else "datasets"
        hints.append(f"{pile.alive:,} {things} made at {process.places.of(pile.call)} still exist.")
    return hints
