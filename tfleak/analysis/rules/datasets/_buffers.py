"""Helpers for the rules that explain a single stage with a bounded buffer."""

import math
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from tfleak.analysis.model.arithmetic import BATCHES, MAPS
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._libraries import library_evidence, library_fix
from tfleak.analysis.rules.deletions import stage_outlives
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words
from tfleak.recording.events import Node
from tfleak.report.words import size

# Batching is worth suggesting once bookkeeping adds this share of the elements' own bytes.
_HIGH_OVERHEAD_SHARE = 0.5

# A function that returns the evidence and the fix for a stage.
Advise = Callable[[Case, Usage], tuple[list[str], str]]

# The ops that a cache or shuffle can be moved past, on its way upstream.
_CROSSABLE_OPS = (*MAPS, *BATCHES, "Cache", "Prefetch", "Shuffle", "Options", "Repeat")


def explain_buffer(
    case: Case,
    ops: Collection[str] | None,
    advise: Advise,
    strength: Strength = Strength.ALONGSIDE,
    cause: Collection[Hashable] = (),
    usage: Usage | None = None,
) -> Explanation | None:
    """Explain the account as a stage's bounded buffer, if the stage's op is one of `ops`.

    The stage is the account's own unless `usage` is given. If `ops` is None, any op matches.
    """
    usage = usage or case.account.stage
    if usage is None or (ops is not None and usage.node.op not in ops):
        return None
    ceiling = math.inf if usage.node.op == "Cache" and usage.ceiling is None else usage.ceiling
    return Explanation(
        strength,
        lambda fault: _describe(case, usage, fault, *advise(case, usage)),
        cause=cause,
        ends=True,
        ceiling=ceiling,
    )


def _describe(case: Case, usage: Usage, fault: Fault, evidence: list[str], fix: str) -> Words:
    where = "that TensorFlow added after" if usage.stage.added_by_tensorflow else "at"
    place = case.process.places.of(usage.stage.call)
    if usage.copies > 1:
        evidence.append(
            f"{usage.copies} copies of this stage run at once, each with its own buffer."
        )
    if not usage.is_graph_constant and usage.peak_overhead > _HIGH_OVERHEAD_SHARE * usage.peak:
        evidence.append(
            f"The elements are so small that TensorFlow's bookkeeping for them adds about "
            f"{size(usage.peak_overhead)} more. Batching them first would remove that."
        )
    fix = library_fix(usage, fault.cases[0].process.api) or fix
    failed_deletion = stage_outlives(case, usage)
    if failed_deletion:
        sentence, referrers = failed_deletion
        evidence.insert(0, sentence)
        if referrers:
            names = " and ".join(f"`{keeper.reference.expression}`" for keeper in referrers)
            fix = f"To free it, delete {names} too. To make it smaller: {fix}"
    return Words(
        summary=f"{usage.name} {where} {place} holds {fault.extent}",
        evidence=evidence + library_evidence(usage),
        fix=fix,
        call=usage.stage.call,
        stage=usage,
    )


def describe_elements(process: Process, usage: Usage) -> str:
    """Describe a buffer, as in "1,200 elements of 300 KiB each (float32 160x160x3, int64)"."""
    batch_size = process.arithmetic.batch_size(usage.node)
    text = f"batches of {batch_size:,} examples" if batch_size else "elements"
    if usage.peak_elements:
        text = f"{usage.peak_elements:,} {text}"
    if usage.element_bytes:
        separator = "," if batch_size else " of"
        text += f"{separator} {size(usage.element_bytes)} each"
    components = []
    for component in usage.node.element:
        shape = "x".join(str(length or "?") for length in component.shape or ())
        components.append(" ".join(word for word in (component.dtype, shape) if word))
    if 0 < len(components) <= 3:
        text += f" ({', '.join(components)})"
    return text


class CheaperPlace(NamedTuple):
    """A place further upstream, where a stage would hold the same elements in fewer bytes."""

    before: Node  # the stage that makes the elements much larger
    factor: float
    crossed: list[Node]  # what a move there would pass, nearest first, ending with `before`


def cheaper_place(process: Process, usage: Usage, ops: Collection[str]) -> CheaperPlace | None:
    """Find the nearest stage upstream, of one of these ops, that at least doubles the elements."""
    crossed = []
    for node in process.topology.straight_upstream(usage.node):
        if node.op not in _CROSSABLE_OPS:
            return None
        crossed.append(node)
        inputs = process.topology.inputs(node)
        before = process.arithmetic.element_bytes(inputs[0]) if inputs else None
        after = process.arithmetic.element_bytes(node)
        if node.op in ops and before and after and after >= 2 * before and usage.element_bytes:
            factor = usage.element_bytes / before
            is_users = process.call_of(node).library is None
            return CheaperPlace(node, factor, crossed) if is_users and factor >= 2 else None
    return None
