"""A cache over a source that never ends, so that it can never finish."""

from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._buffers import describe_elements
from tfleak.analysis.rules.datasets._libraries import library_evidence, library_fix
from tfleak.analysis.rules.datasets._randomness import cache_before_repeat
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.recording.events import ENDLESS, Node
from tfleak.report import Kind


@rule(
    Kind.ENDLESS_CACHE,
    "`cache()` over data that never ends.",
    "Cache before `repeat()`, and before any shuffle or random `map`.",
)
def endless_cache(case: Case) -> Explanation | None:
    usage, process = case.account.stage, case.process
    if not (usage and usage.node.op == "Cache" and usage.bound == "none" and case.shape.grows):
        return None

    def describe(_: Fault) -> Words:
        start = _find_endless_source(process, usage)
        return Words(
            summary="a cache that can never finish",
            evidence=[
                f"The data never ends, because of {process.mention(start)}, so this cache can never"
                " finish. It keeps every element drawn and reuses none.",
                f"So far: {describe_elements(process, usage)}.",
                *library_evidence(usage),
            ],
            fix=library_fix(usage, process.api) or _fix(process, start),
            call=usage.stage.call,
            stage=usage,
        )

    return Explanation(Strength.OWN_CALL, describe)


def _find_endless_source(process: Process, usage: Usage) -> Node:
    """Return the upstream stage at which the data becomes endless, preferring a `repeat`."""

    def is_endless(node: Node) -> bool:
        return process.arithmetic.cardinality(node) == ENDLESS

    sources = []
    for node in process.topology.upstream(usage.node):
        if is_endless(node) and not any(map(is_endless, process.topology.inputs(node))):
            sources.append(node)
    return max(sources, key=lambda node: "Repeat" in node.op, default=usage.node)


def _fix(process: Process, start: Node) -> str:
    if "Repeat" not in start.op:
        return "Remove `cache()`: no element of an endless source comes round again."
    return cache_before_repeat(process, start)
