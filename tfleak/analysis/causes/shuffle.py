"""A shuffle buffer of large or many elements."""

from collections.abc import Iterator

from tfleak.analysis.arithmetic import BATCHES, MAPS, SHUFFLES
from tfleak.analysis.causes._holders import cheaper_place, contents, large, retained
from tfleak.analysis.process import Process
from tfleak.analysis.report import Finding
from tfleak.analysis.usage import Usage
from tfleak.analysis.words import round_down, size


def find(process: Process) -> Iterator[Finding]:
    for usage in large(process, SHUFFLES):
        evidence = [f"A shuffle keeps its whole buffer in memory: {contents(process, usage)}."]
        yield retained(process, usage, "shuffle-buffer", evidence, _fix(process, usage))


def _fix(process: Process, usage: Usage) -> str:
    smaller = "a smaller buffer"
    if usage.element_bytes:
        count = round_down(process.min_retained / 2 / usage.element_bytes / usage.copies)
        name = usage.stage.call.name
        call = (
            f"shuffle({count})"
            if name == "shuffle"
            else f"{usage.node.size_argument or 'buffer_size'}={count}"
        )
        smaller = f"`{call}`, which takes {size(count * usage.element_bytes * usage.copies)}"
    cheaper = cheaper_place(process, usage, (*MAPS, *BATCHES))
    if cheaper:
        node, factor = cheaper
        return (
            f"Move the shuffle before {process.mention(node)}, where the elements are small: the "
            f"same buffer takes {size((usage.ceiling or usage.peak) / factor)} there. "
            f"Or use {smaller}."
        )
    return f"Use {smaller}. To keep the mixing good, shuffle the file names or indices first."
