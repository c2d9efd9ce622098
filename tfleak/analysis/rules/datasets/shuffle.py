"""A shuffle buffer of large or many elements."""

from tfleak.analysis.model.arithmetic import BATCHES, MAPS, SHUFFLES
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._buffers import bounded, cheaper_place, contents
from tfleak.analysis.rules.rule import Case, Explanation, rule
from tfleak.report import Kind
from tfleak.report.words import round_down, size


@rule(
    Kind.SHUFFLE_BUFFER,
    "A shuffle of large or many elements.",
    "Shuffle before decoding, or use a smaller buffer.",
)
def shuffle_buffer(case: Case) -> Explanation | None:
    return bounded(case, SHUFFLES, _advise)


def _advise(case: Case, usage: Usage) -> tuple[list[str], str]:
    evidence = f"A shuffle keeps its whole buffer in memory: {contents(case.process, usage)}."
    return [evidence], _fix(case.process, usage)


def _fix(process: Process, usage: Usage) -> str:
    smaller = "a smaller buffer"
    if usage.element_bytes:
        count = round_down(process.policy.least_retained / 2 / usage.element_bytes / usage.copies)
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
