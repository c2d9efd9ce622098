"""What the rules about one bounded stage have in common."""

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

Advise = Callable[[Case, Usage], tuple[list[str], str]]  # gives the evidence and the fix


def bounded(
    case: Case,
    ops: Collection[str] | None,
    advise: Advise,
    strength: Strength = Strength.ALONGSIDE,
    cause: Collection[Hashable] = (),
    usage: Usage | None = None,
) -> Explanation | None:
    """For a stage of one of these ops: the account's own, unless another is given."""
    usage = usage or case.account.stage
    if usage is None or (ops is not None and usage.node.op not in ops):
        return None
    ceiling = math.inf if usage.node.op == "Cache" and usage.ceiling is None else usage.ceiling
    return Explanation(
        strength,
        lambda fault: _words(case, usage, fault, *advise(case, usage)),
        cause=cause,
        ends=True,
        ceiling=ceiling,
    )


def _words(case: Case, usage: Usage, fault: Fault, evidence: list[str], fix: str) -> Words:
    where = "that TensorFlow added after" if usage.stage.added_by_tensorflow else "at"
    place = case.process.places.of(usage.stage.call)
    if usage.copies > 1:
        evidence.append(
            f"{usage.copies} copies of this stage run at once, each with its own buffer."
        )
    if usage.peak_overhead > case.policy.most * usage.peak:
        evidence.append(
            f"The elements are so small that TensorFlow's bookkeeping for them adds about "
            f"{size(usage.peak_overhead)} more. Batching them first would remove that."
        )
    fix = library_fix(usage, fault.cases[0].process.api) or fix
    if outlives := stage_outlives(case, usage):
        evidence.insert(0, outlives[0])
        names = " and ".join(f"`{keeper.reference.expression}`" for keeper in outlives[1])
        fix = f"To free it, delete {names} too. To make it smaller: {fix}" if names else fix
    return Words(
        summary=f"{usage.name} {where} {place} holds {fault.extent}",
        evidence=evidence + library_evidence(usage),
        fix=fix,
        call=usage.stage.call,
        stage=usage,
    )


def contents(process: Process, usage: Usage) -> str:
    """Such as "1,200 elements of 300 KiB each (float32 160x160x3, int64)"."""
    batch = process.arithmetic.batch_size(usage.node)
    noun = f"batches of {batch:,} examples" if batch else "elements"
    text = f"{usage.peak_elements:,} {noun}" if usage.peak_elements else noun
    if usage.element_bytes:
        text += f"{',' if batch else ' of'} {size(usage.element_bytes)} each"
    parts = [
        " ".join(filter(None, (part.dtype, "x".join(str(n or "?") for n in part.shape or ()))))
        for part in usage.node.element
    ]
    return f"{text} ({', '.join(parts)})" if 0 < len(parts) <= 3 else text


class CheaperPlace(NamedTuple):
    """A place further upstream, where a stage would hold the same elements in fewer bytes."""

    before: Node  # the stage that makes the elements much larger
    factor: float
    crossed: list[Node]  # what a move there would pass, nearest first, ending with `before`


def cheaper_place(process: Process, usage: Usage, ops: Collection[str]) -> CheaperPlace | None:
    """Find the nearest stage upstream, of one of these ops, that at least doubles the elements."""
    crossed = []
    for node in process.topology.straight_upstream(usage.node):
        if node.op not in (*MAPS, *BATCHES, "Cache", "Prefetch", "Shuffle", "Options", "Repeat"):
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
