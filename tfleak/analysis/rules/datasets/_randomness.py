"""Finds the stages that give something new in each pass. A cache after them would freeze that."""

from collections.abc import Iterable

from tfleak.analysis.model.arithmetic import MAPS, SHUFFLES
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.topology import reach
from tfleak.recording.events import Node

_ALWAYS_RANDOM = (*SHUFFLES, "GlobalShuffle", "Random")
# Older recordings do not say whether these stages' functions are random.
_RUN_A_FUNCTION = (*MAPS, "MapAndBatch", "Filter", "Scan", "Generator")


def is_random(node: Node) -> bool:
    """Return whether the stage is known to shuffle or to draw random numbers."""
    return node.op in _ALWAYS_RANDOM or node.arguments.get("is_random") == 1


def may_be_random(node: Node) -> bool:
    """Return whether the stage runs code that tfleak could not look into, such as Python."""
    if "is_random" in node.arguments:
        return node.arguments["is_random"] is None
    return node.op in _RUN_A_FUNCTION


def run_before(process: Process, node: Node) -> list[Node]:
    """Return the stages that feed this one and run again in each pass, nearest first."""
    topology = process.topology

    def feeders(stage: Node) -> list[Node]:
        if stage.op == "Cache":
            return []
        return topology.inputs(stage) + topology.inner(stage)

    return list(reach(topology.inputs(node), feeders))


def effect_of_rerunning(process: Process, stages: Iterable[Node]) -> str:
    """Return a clause about running these stages in every epoch, where a cache replayed them.

    The clause is empty if they are known to give the same elements each time.
    """
    stages = list(stages)
    if random := next(filter(is_random, stages), None):
        return f", which changes results: {process.mention(random)} then varies in each epoch"
    if unknown := next(filter(may_be_random, stages), None):
        return f", which changes results if {process.mention(unknown)} is random"
    return ""


def cache_before_repeat(process: Process, repeat: Node) -> str:
    """Return advice on where to put a cache that now follows `repeat`, so as to freeze nothing."""
    earlier = run_before(process, repeat)
    random = [stage for stage in earlier if is_random(stage)]
    if not random:
        doubt = doubt_about_caching(process, earlier)
        return f"Move `cache()` before {process.mention(repeat)}.{doubt}"
    first = random[-1]
    straight = list(process.topology.straight_upstream(repeat))
    if not all(stage in straight for stage in random) or not _can_cache_before(process, first):
        return f"Remove `cache()`. Before `repeat`, it would freeze {process.mention(first)}."
    doubt = doubt_about_caching(process, run_before(process, first))
    return (
        f"Remove `cache()`, or move it before {process.mention(first)}.{doubt} Any later, and every"
        " pass would be the same."
    )


def _can_cache_before(process: Process, node: Node) -> bool:
    """Return False for a stage that is part of one call, such as the shuffle in `list_files`."""
    inputs = process.topology.inputs(node)
    is_users = process.call_of(node).library is None
    return is_users and len(inputs) == 1 and inputs[0].stage != node.stage


def doubt_about_caching(process: Process, cached: Iterable[Node]) -> str:
    """Return a sentence, after a space, if one of these stages may be random. Otherwise ""."""
    if unknown := next(filter(may_be_random, cached), None):
        return f" That changes results if {process.mention(unknown)} is random."
    return ""
