"""Any other stage that holds a lot: readers, parallel stages, windows, batches."""

from collections.abc import Collection, Hashable

from tfleak.analysis.model import effects
from tfleak.analysis.model.arithmetic import BATCHES, INTERLEAVES, MAPS, READERS
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._buffers import explain_buffer
from tfleak.analysis.rules.rule import Case, Explanation, Rule, Strength
from tfleak.report import Kind
from tfleak.report.words import size

# A fused map holds a few batches at most. If one is this share of its bytes, the batch size is the
# cause.
_FUSED_BATCH_SHARE = 0.25
# If one element is this share of a stage's peak, the stage buffers nothing else.
_ONE_ELEMENT_SHARE = 0.9


def _buffer_rule(kind: Kind, ops: Collection[str] | None, keeps: str, fix: str) -> Rule:
    """Build the rule for stages with one of these ops. With no ops, it is the fallback for any."""
    strength = Strength.ALONGSIDE if ops else Strength.PRESUMED

    def advise(_: Case, usage: Usage) -> tuple[list[str], str]:
        evidence = [keeps]
        if usage.node.op in READERS:
            buffer_size = usage.node.arguments.get("buffer_size")
            if buffer_size:
                evidence.append(f"`buffer_size` is {size(buffer_size)}.")
        return evidence, fix

    def explain(case: Case) -> Explanation | None:
        usage = case.account.stage
        if usage is None:
            return None
        cause = _large_element_keys(case, usage)
        return explain_buffer(case, ops, advise, strength, cause, _responsible_stage(case, usage))

    return Rule(kind, keeps, fix, explain)


def _responsible_stage(case: Case, usage: Usage) -> Usage:
    """Return the stage to report for this stage's memory.

    TensorFlow fuses a plain `map` with the `batch` after it, so the map holds the batch's elements.
    """
    outputs = case.process.topology.outputs[usage.node.id]
    is_fused = usage.node.op == "Map" and [node.op for node in outputs] == ["Batch"]
    if not is_fused or case.account.is_worker:
        return usage
    batch_bytes = case.process.arithmetic.element_bytes(outputs[0]) or 0
    if batch_bytes >= _FUSED_BATCH_SHARE * usage.peak:
        return case.books.stages.get(outputs[0].stage, usage)
    return usage


def _large_element_keys(case: Case, usage: Usage) -> list[Hashable]:
    """Return keys that group adjacent stages which hold the same huge element in turn."""
    arithmetic, topology = case.process.arithmetic, case.process.topology
    pipeline = case.account.space.pipeline_of[usage.stage.id]
    keys: list[Hashable] = []
    for node in (usage.node, *topology.inputs(usage.node), *topology.outputs[usage.node.id]):
        element_bytes = arithmetic.element_bytes(node)
        if element_bytes and element_bytes >= _ONE_ELEMENT_SHARE * usage.peak:
            keys.append(f"{pipeline} {element_bytes}")
    return keys


read_buffer = _buffer_rule(
    Kind.READ_BUFFER,
    READERS,
    "Each open file is read through a buffer of its own.",
    "Pass a smaller `buffer_size` (it is in bytes; `1 << 20` is enough for a local disk). Or "
    "read fewer files at once, which changes results: the records come in another order.",
)
parallel_buffer = _buffer_rule(
    Kind.PARALLEL_BUFFER,
    MAPS,
    "A `map` keeps an input and a result for each call that runs in parallel.",
    "Pass a small fixed `num_parallel_calls`. Or map before `batch`, which changes results if the"
    " function works across examples.",
)
interleave_buffer = _buffer_rule(
    Kind.INTERLEAVE_BUFFER,
    (*INTERLEAVES, "FlatMap"),
    "The stage keeps each input that it has open, and the elements read ahead from it.",
    "Make each input smaller, or remove `num_parallel_calls`, since even 1 reads ahead. Or lower"
    " `cycle_length`, which changes results: fewer inputs are mixed at a time.",
)
window_buffer = _buffer_rule(
    Kind.WINDOW_BUFFER,
    ("Window", "GroupByWindow"),
    "The stage keeps the elements of every window or bucket until that has been filled and read.",
    "Group before the elements get large. Or use smaller windows, or fewer keys or buckets, which"
    " changes results.",
)
batch_buffer = _buffer_rule(
    Kind.BATCH_BUFFER,
    BATCHES,
    "The stage collects a whole batch of elements before it joins them.",
    f"Batch while the elements are still small, or use a smaller batch. {effects.SMALLER_BATCH}",
)
stage_buffer = _buffer_rule(
    Kind.STAGE_BUFFER,
    None,
    "The stage keeps the elements that it has taken in.",
    "Place this stage where the elements are smaller, or lower its size arguments. That changes"
    " results if it alters which elements come out, or their order.",
)
