"""The process's growth beyond what its stages hold."""

from collections.abc import Sequence

from tfleak.analysis.causes._copies import piles
from tfleak.analysis.lines import LineUsage
from tfleak.analysis.process import Process
from tfleak.analysis.rhythm import Rise
from tfleak.analysis.timeline import total


def remaining_rise(process: Process, named: Sequence[LineUsage] = ()) -> Rise | None:
    """None if a cause has accounted for it, or it is only what a growing stage drags along."""
    if process.rest_explained:
        return None
    usages = list(process.usages.values())
    accounted = [process.footprint_of(usages), *process.bounded, *(line.bytes for line in named)]
    rise = process.rise_beyond(total(accounted, len(process.timeline.samples)))
    if rise is None:
        return None
    dragged = 0.0
    for usage in usages:
        own = rise.phase.rise(usage.bytes).trend if usage.peak else None
        if own and own.steady:
            share = 1.1 if usage.stage.id in process.growing else 0.1
            dragged += own.total * (share + 2 * usage.peak_overhead / usage.peak)
    return rise if rise.trend.total > dragged else None


def hints(process: Process) -> list[str]:
    """Other things that grow with it."""
    found = []
    nodes = process.timeline.graph_nodes
    if len(set(nodes)) > 4:
        found.append(f"The graph grows too, from {nodes[0]:,} to {max(nodes):,} nodes.")
    pile = next(piles(process), None)
    if pile:
        things = "iterators" if pile.of_iterators else "datasets"
        found.append(f"{pile.alive:,} {things} made at {process.places.of(pile.call)} still exist.")
    return found
