"""Any other stage that holds a lot: readers, parallel stages, windows, batches."""

from collections.abc import Collection, Hashable

from tfleak.analysis.model import effects
from tfleak.analysis.model.arithmetic import BATCHES, INTERLEAVES, MAPS, READERS
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._buffers import bounded
from tfleak.analysis.rules.rule import Case, Explanation, Rule, Strength
from tfleak.report import Kind
from tfleak.report.words import size


def _buffer(kind: Kind, ops: Collection[str] | None, keeps: str, fix: str) -> Rule:
    def advise(_: Case, usage: Usage) -> tuple[list[str], str]:
        given = usage.node.arguments.get("buffer_size") if usage.node.op in READERS else None
        return [keeps, *([f"`buffer_size` is {size(given)}."] if given else [])], fix

    def explain(case: Case) -> Explanation | None:
        own, strength = case.account.stage, Strength.ALONGSIDE if ops else Strength.PRESUMED
        if own is None:
            return None
        return bounded(case, ops, advise, strength, _one_element(case, own), _at_work(case, own))

    return Rule(kind, keeps, fix, explain)


def _at_work(case: Case, usage: Usage) -> Usage:
    """TensorFlow merges a plain `map` with the batch after it, whose elements it then holds."""
    after = case.process.topology.outputs[usage.node.id]
    if usage.node.op == "Map" and [node.op for node in after] == ["Batch"]:
        batch = case.process.arithmetic.element_bytes(after[0]) or 0
        if batch >= case.policy.tolerance * usage.peak:
            return case.books.stages.get(after[0].stage, usage) if not case.account.clock else usage
    return usage


def _one_element(case: Case, usage: Usage) -> list[Hashable]:
    """One huge element is in several stages in turn."""
    arithmetic, topology = case.process.arithmetic, case.process.topology
    nodes = (usage.node, *topology.inputs(usage.node), *topology.outputs[usage.node.id])
    sizes = filter(None, map(arithmetic.element_bytes, nodes))
    pipeline = case.account.space.pipeline_of[usage.stage.id]
    return [f"{pipeline} {each}" for each in sizes if each >= case.policy.nearly_all * usage.peak]


read_buffer = _buffer(
    Kind.READ_BUFFER,
    READERS,
    "Each open file is read through a buffer of its own.",
    "Pass a smaller `buffer_size` (it is in bytes; `1 << 20` is enough for a local disk). Or "
    "read fewer files at once, which changes results: the records come in another order.",
)
parallel_buffer = _buffer(
    Kind.PARALLEL_BUFFER,
    MAPS,
    "A `map` keeps an input and a result for each call that runs in parallel.",
    "Pass a small fixed `num_parallel_calls`. Or map before `batch`, which changes results if the"
    " function works across examples.",
)
interleave_buffer = _buffer(
    Kind.INTERLEAVE_BUFFER,
    (*INTERLEAVES, "FlatMap"),
    "The stage keeps each input that it has open, and the elements read ahead from it.",
    "Make each input smaller, or remove `num_parallel_calls`, since even 1 reads ahead. Or lower"
    " `cycle_length`, which changes results: fewer inputs are mixed at a time.",
)
window_buffer = _buffer(
    Kind.WINDOW_BUFFER,
    ("Window", "GroupByWindow"),
    "The stage keeps the elements of every window or bucket until that has been filled and read.",
    "Group before the elements get large. Or use smaller windows, or fewer keys or buckets, which"
    " changes results.",
)
batch_buffer = _buffer(
    Kind.BATCH_BUFFER,
    BATCHES,
    "The stage collects a whole batch of elements before it joins them.",
    f"Batch while the elements are still small, or use a smaller batch. {effects.SMALLER_BATCH}",
)
stage_buffer = _buffer(
    Kind.STAGE_BUFFER,
    None,
    "The stage keeps the elements that it has taken in.",
    "Place this stage where the elements are smaller, or lower its size arguments. That changes"
    " results if it alters which elements come out, or their order.",
)
