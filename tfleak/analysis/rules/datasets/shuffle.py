"""A shuffle buffer of large or many elements."""

from tfleak.analysis.model.arithmetic import BATCHES, MAPS, SHUFFLES
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._buffers import (
    CheaperPlace,
    cheaper_place,
    describe_elements,
    explain_buffer,
)
from tfleak.analysis.rules.datasets._randomness import is_random, may_be_random
from tfleak.analysis.rules.rule import Case, Explanation, rule
from tfleak.report import Kind
from tfleak.report.words import round_down, size


@rule(
    Kind.SHUFFLE_BUFFER,
    "A shuffle of large or many elements.",
    "Shuffle before decoding, but never before a cache. A smaller buffer changes results.",
)
def shuffle_buffer(case: Case) -> Explanation | None:
    return explain_buffer(case, SHUFFLES, _advise)


def _advise(case: Case, usage: Usage) -> tuple[list[str], str]:
    evidence = (
        f"A shuffle keeps its whole buffer in memory: {describe_elements(case.process, usage)}."
    )
    return [evidence], _fix(case.process, usage)


def _fix(process: Process, usage: Usage) -> str:
    smaller = _smaller_buffer(process, usage)
    cheaper = cheaper_place(process, usage, (*MAPS, *BATCHES))
    move = _move(process, usage, cheaper) if cheaper else None
    if move:
        return f"{move} Or use {smaller}."
    if any(node.op == "Cache" for node in process.topology.upstream(usage.node)):
        return f"Use {smaller}. Keep the shuffle after the cache, which would freeze its order."
    return f"Use {smaller}. To make up for that, shuffle the file names or indices first."


def _move(process: Process, usage: Usage, cheaper: CheaperPlace) -> str | None:
    """Return advice to shuffle before the elements are enlarged, unless that would do harm."""
    place = (
        f"before {process.mention(cheaper.before)}, where the elements are small: the same buffer"
        f" takes {size((usage.ceiling or usage.peak) / cheaper.factor)} there."
    )
    ops = {node.op for node in cheaper.crossed}
    effect = ""
    if ops.intersection(BATCHES):
        effect = " That changes results: it then mixes examples, and not whole batches."
    elif ops.intersection(("Repeat", "Shuffle")):
        effect = " That changes results: the examples come in another order."
    if "Cache" not in ops:
        return f"Move the shuffle {place}{effect}"
    # A cache replays the order of its first pass, so it has to stay ahead of the shuffle.
    maps = [node for node in cheaper.crossed if node.op in MAPS]
    if effect or any(is_random(node) or may_be_random(node) for node in maps):
        return None
    return f"Move `cache` and then the shuffle, in that order, {place}"


def _smaller_buffer(process: Process, usage: Usage) -> str:
    if not usage.element_bytes:
        return "a smaller buffer, which changes results: the examples are less well mixed"
    element_bytes = usage.element_bytes * usage.copies
    count = round_down(process.policy.least_retained / 2 / element_bytes)
    if usage.stage.call.name == "shuffle":
        call = f"shuffle({count})"
    else:
        call = f"{usage.node.size_argument or 'buffer_size'}={count}"
    return (
        f"`{call}`, which takes {size(count * element_bytes)} but changes results: the examples"
        " are less well mixed"
    )
