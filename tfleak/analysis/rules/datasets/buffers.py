"""Rules about stages with a bounded buffer: shuffles, prefetches, readers, maps and batches."""

from collections.abc import Collection, Hashable
from dataclasses import replace

from tfleak.analysis import trend
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.rules.datasets._stages import (
    Advise,
    CheaperPlace,
    bytes_when_moved,
    cheaper_place,
    describe_elements,
    explain_buffer,
    fused_repeat,
    is_random,
    may_be_random,
)
from tfleak.analysis.rules.rule import (
    AcrossRules,
    Case,
    Explanation,
    Strength,
    rule,
    stage_site,
)
from tfleak.recording.events.pipelines import BATCHES, FILE_READERS, INTERLEAVES, MAPS, SHUFFLES
from tfleak.report import Kind
from tfleak.report.fix_wording import SMALLER_BATCH, SMALLER_BATCH_OR_DTYPE
from tfleak.report.fixes import (
    Advice,
    AppendPrefetch,
    CopyViews,
    Effect,
    Fix,
    LowerArgument,
    MoveStage,
    RemoveArgument,
    SetArgument,
    Slicer,
    either,
)
from tfleak.report.words import MIB, round_down, size

# Shuffles


@rule(
    Kind.SHUFFLE_BUFFER,
    cause="A shuffle buffer holds large or many elements.",
    fix="Shuffle before decoding.",
)
def shuffle_buffer(case: Case) -> Explanation | None:
    return explain_buffer(case, SHUFFLES, _advise_on_shuffle)


def _advise_on_shuffle(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    evidence = (
        f"A shuffle keeps its whole buffer in memory: {describe_elements(case.process, usage)}."
    )
    return [evidence], _fixes_for_shuffle(case.process, usage)


def _fixes_for_shuffle(process: Process, usage: StageUsage) -> list[Fix]:
    smaller = _shrink_shuffle(process, usage)
    cheaper = cheaper_place(process, usage, (*MAPS, *BATCHES))
    move = _move_shuffle(process, usage, cheaper) if cheaper else None
    if move:
        return either(move, smaller)
    if any(node.op == "Cache" for node in process.topology.upstream(usage.node)):
        remark = "Keep the shuffle after the cache, which would freeze its order."
    else:
        remark = "To make up for that, shuffle the file names or indices first."
    return [replace(smaller, remark=remark)]


def _move_shuffle(process: Process, usage: StageUsage, cheaper: CheaperPlace) -> MoveStage | None:
    """Return the fix that shuffles before the elements are enlarged, unless that would do harm."""
    effect = Effect.BATCHES if cheaper.crosses_batch else Effect.NONE
    remark = ""
    maps = [node for node in cheaper.crossed if node.op in MAPS]
    if effect is Effect.NONE and any(map(is_random, maps)):
        effect = Effect.RANDOMNESS
        remark = "That changes results, since each example then gets other random numbers."
    caches = [node for node in cheaper.companions if node.op == "Cache"]
    if caches and any(is_random(node) or may_be_random(node) for node in maps):
        return None  # The cache would no longer keep what these functions return.
    if any(cache.arguments.get("to_file") for cache in caches):
        effect = Effect.POSSIBLE
        remark = (
            "Delete the cache's files first. They have the enlarged elements, so reading them"
            " fails or changes results."
        )

    together = [*cheaper.companions, usage.node, *fused_repeat(process, usage.node)]
    bytes_after, saving = bytes_when_moved(usage, cheaper)
    return MoveStage(
        site=stage_site(process, usage.node),
        anchor=stage_site(process, cheaper.before),
        together=tuple(stage_site(process, node) for node in together if len(together) > 1),
        bytes_after=bytes_after,
        saving=saving,
        effect=effect,
        remark=remark,
    )


def _shrink_shuffle(process: Process, usage: StageUsage) -> Fix:
    """Return the fix that makes the buffer small enough to be well short of a finding."""
    site = stage_site(process, usage.node)
    if not usage.bytes_per_element:
        return LowerArgument(site=site, argument="buffer_size", effect=Effect.MIXING)
    element_bytes = usage.bytes_per_element * usage.copies
    count = round_down(process.policy.least_retained / 2 / element_bytes)
    bytes_after = round(count * element_bytes)
    return SetArgument(
        site=site,
        argument=usage.node.size_argument or "buffer_size",
        value=count,
        bytes_after=bytes_after,
        saving=round((usage.ceiling or usage.peak) - bytes_after),
        effect=Effect.MIXING,
    )


# Prefetches, the user's own or the one that TensorFlow adds

_ENOUGH_PREFETCHED = 2  # elements: the one in use and the next


@rule(
    Kind.PREFETCH_BUFFER,
    cause="A long prefetch buffer holds many elements or batches.",
    fix="Use `prefetch(2)`.",
)
def prefetch_buffer(case: Case) -> Explanation | None:
    return explain_buffer(case, ["Prefetch", "CopyToDevice"], _advise_on_prefetch)


def _advise_on_prefetch(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    evidence = [
        f"It reads ahead until its buffer is full: {describe_elements(case.process, usage)}."
    ]
    if case.on_gpu:
        evidence.append("Its buffer is in GPU memory.")
    if case.process.exact_sizes.batch_size(usage.node):
        evidence.append("It comes after `batch`, so its length counts whole batches, not examples.")
    if usage.bound == "autotuned":
        evidence.append("With AUTOTUNE, TensorFlow chooses its length, and may enlarge it.")
    return evidence, [_fix_for_prefetch(case.process, usage)]


def _fix_for_prefetch(process: Process, usage: StageUsage) -> Fix:
    """Return the fix that shortens a prefetch or, if it is short already, shrinks its elements."""
    site = stage_site(process, usage.node)
    enough = _ENOUGH_PREFETCHED * usage.copies
    # An unknown count is assumed to be too high.
    elements = usage.peak_elements or _ENOUGH_PREFETCHED + 1
    if elements <= enough:
        text = (
            "The buffer is short but its elements are large. Prefetch while they are still small,"
            f" or make them smaller. {SMALLER_BATCH_OR_DTYPE}"
        )
        return Advice(text, site=site, effect=Effect.POSSIBLE)

    bytes_after = saving = None
    if usage.element_bytes:
        bytes_after = round(enough * usage.element_bytes)
        saving = round(usage.peak - bytes_after)
    if usage.stage.added_by_tensorflow and site.name != "prefetch_to_device":
        return AppendPrefetch(
            site=site, buffer_size=_ENOUGH_PREFETCHED, bytes_after=bytes_after, saving=saving
        )
    return SetArgument(
        site=site,
        argument="buffer_size",
        value=_ENOUGH_PREFETCHED,
        bytes_after=bytes_after,
        saving=saving,
    )


# Readers, parallel stages, windows, batches and any other stage

# A fused map holds a few batches at most. If one is this share of its bytes, the batch size is the
# cause.
_FUSED_BATCH_SHARE = 0.25
# If one element is this share of a stage's peak, the stage buffers nothing else.
_ONE_ELEMENT_SHARE = 0.9


_ENOUGH_READ_BUFFER = MIB  # for a local disk
# A later buffer lacks its elements' memory if it holds less than this share of their size.
_MISSING_SHARE = 0.5

# Each is both a finding's evidence and the cause in docs/causes.md.
_READER_KEEPS = "Each open file is read through a buffer of its own."
_MAP_KEEPS = "A `map` keeps an input and a result for each call that runs in parallel."
_INTERLEAVE_KEEPS = "The stage keeps each input that it has open."
_WINDOW_KEEPS = "Each window or bucket keeps its elements until it is full and has been read."
_BATCH_KEEPS = "The stage collects a whole batch of elements before it joins them."


@rule(
    Kind.READ_BUFFER,
    cause=_READER_KEEPS,
    fix="Lower `buffer_size`.",
)
def read_buffer(case: Case) -> Explanation | None:
    return _explain_other_buffer(case, FILE_READERS, _advise_on_reader)


def _advise_on_reader(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    evidence = [_READER_KEEPS]
    buffer_size = usage.node.arguments.get("buffer_size")
    if buffer_size:
        evidence.append(f"`buffer_size` is {size(buffer_size)}.")
    if buffer_size and buffer_size <= _ENOUGH_READ_BUFFER:
        text = (
            "The buffer is small already. Write smaller records, or read fewer files at once if"
            " several are open. That changes results if the records come in another order."
        )
        return evidence, [Advice(text, effect=Effect.POSSIBLE)]
    site = stage_site(case.process, usage.node)
    smaller = SetArgument(site=site, argument="buffer_size", value=_ENOUGH_READ_BUFFER)
    if buffer_size and usage.peak < 2 * buffer_size:  # only one file was open
        return evidence, [smaller]
    fewer_files = Advice(
        "read fewer files at once, which changes results: the records come in another order.",
        effect=Effect.ORDER,
    )
    return evidence, either(smaller, fewer_files)


@rule(Kind.PARALLEL_BUFFER, cause=_MAP_KEEPS, fix="Lower `num_parallel_calls`.")
def parallel_buffer(case: Case) -> Explanation | None:
    return _explain_other_buffer(case, MAPS, _advise_on_map)


def _advise_on_map(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    site = stage_site(case.process, usage.node)
    fixes: list[Fix] = []
    # TensorFlow may run a plain `map` in parallel. Only then does the ledger count its elements.
    is_parallel = usage.node.op == "ParallelMap" or usage.counted_elements
    if is_parallel and usage.node.arguments.get("num_parallel_calls") != 1:
        evidence = _MAP_KEEPS
        fixes.append(LowerArgument(site=site, argument="num_parallel_calls"))
    else:
        evidence = "This is memory that its function allocated or was given."
        text = (
            "Give the function less data in each call. That changes results if it works across"
            " the whole of its input."
        )
        fixes.append(Advice(text, site=site, effect=Effect.POSSIBLE))
    if case.process.exact_sizes.batch_size(usage.node):
        text = "map before `batch`, which changes results if the function works across examples."
        fixes.append(Advice(text, effect=Effect.POSSIBLE))
    return [evidence], either(*fixes)


@rule(
    Kind.INTERLEAVE_BUFFER,
    cause="`flat_map` or `interleave` keeps its open inputs, and reads ahead.",
    fix="Make the inputs smaller, or lower `cycle_length`.",
)
def interleave_buffer(case: Case) -> Explanation | None:
    return _explain_other_buffer(case, (*INTERLEAVES, "FlatMap"), _advise_on_interleave)


def _advise_on_interleave(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    process, node = case.process, usage.node
    site = stage_site(process, node)
    slicers = [inner for inner in process.topology.inner(node) if inner.op == "TensorSlice"]
    keeper = _later_buffer_without_its_bytes(case, usage) if slicers else None
    if keeper:
        # The ledger does not follow small parents, and older recordings have no views at all.
        evidence = (
            f"{process.mention(keeper.node)} has held {keeper.counted_elements:,} elements, but"
            f" only {size(keeper.peak)} of its own. They are probably views that"
            f" {process.mention(slicers[0])} made, each of which keeps a whole input of this stage."
        )
        copy = CopyViews(site=stage_site(process, slicers[0]), slicer=Slicer.FROM_TENSOR_SLICES)
        return [evidence], [copy]
    if node.op == "FlatMap":
        evidence = "`flat_map` keeps the whole of the one input that it has open."
        return [evidence], [Advice("Make each input smaller.", site=site)]

    sentences = [_INTERLEAVE_KEEPS]
    fixes: list[Fix] = [Advice("Make each input smaller.")]
    if node.op == "ParallelInterleave":
        sentences.append("As it runs in parallel, it also opens further inputs and reads ahead.")
        fixes.append(RemoveArgument(site=site, argument="num_parallel_calls"))
    if node.arguments.get("cycle_length") != 1:
        fixes.append(LowerArgument(site=site, argument="cycle_length", effect=Effect.MIXING))
    return sentences, either(*fixes)


def _later_buffer_without_its_bytes(case: Case, usage: StageUsage) -> StageUsage | None:
    """Return a later shuffle whose elements' memory may be in this stage, and is not in its own."""
    for node in case.process.topology.downstream(usage.node):
        later = case.account.space.stages.get(node.stage)
        if node.op == "Cache":
            return None  # it keeps the memory of the buffers after it
        if node.op in SHUFFLES and later and later.counted_elements and later.element_bytes:
            needed = later.counted_elements * later.element_bytes
            is_missing = later.peak < _MISSING_SHARE * needed
            # Its own open inputs explain this stage unless it holds more than they could.
            if is_missing and needed <= usage.peak and usage.peak > _open_input_bytes(case, usage):
                return later
    return None


def _open_input_bytes(case: Case, usage: StageUsage) -> float:
    """Return the most that a stage's open inputs can take, or 0 if their size is unknown."""
    process, stages = case.process, case.account.space.stages
    inner = [stages[node.stage] for node in process.topology.inner(usage.node)]
    open_inputs = max((max(stage.iterators, default=0) for stage in inner), default=0)
    sizes = map(process.exact_sizes.element_bytes, process.topology.inputs(usage.node))
    # The next input is read before the last one is freed.
    return (open_inputs + 1) * max(filter(None, sizes), default=0)


@rule(
    Kind.WINDOW_BUFFER,
    cause=_WINDOW_KEEPS,
    fix="Group before decoding.",
)
def window_buffer(case: Case) -> Explanation | None:
    return _explain_other_buffer(case, ("Window", "GroupByWindow"), _advise_on_window)


def _advise_on_window(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    site = stage_site(case.process, usage.node)
    group_earlier = Advice("Group before the elements get large.", site=site)
    fewer_keys = ", or fewer keys or buckets" if usage.node.op == "GroupByWindow" else ""
    smaller = Advice(
        f"use smaller windows{fewer_keys}, which changes results.", site=site, effect=Effect.BATCHES
    )
    return [_WINDOW_KEEPS], either(group_earlier, smaller)


@rule(
    Kind.BATCH_BUFFER,
    cause=_BATCH_KEEPS,
    fix="Batch before decoding.",
)
def batch_buffer(case: Case) -> Explanation | None:
    return _explain_other_buffer(case, BATCHES, _advise_on_batch)


def _advise_on_batch(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    text = f"Batch while the elements are still small, or use a smaller batch. {SMALLER_BATCH}"
    site = stage_site(case.process, usage.node)
    return [_BATCH_KEEPS], [Advice(text, site=site, effect=Effect.BATCHES)]


@rule(
    Kind.STAGE_BUFFER,
    cause="A stage with no kind of its own buffers its elements.",
    fix="Move it before decoding.",
)
def stage_buffer(case: Case) -> Explanation | None:
    return _explain_other_buffer(case, None, _advise_on_other_stage)


def _advise_on_other_stage(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    evidence = (
        "The stage allocated or received this memory, and tfleak does not know why it keeps it."
    )
    text = (
        "Move this stage to where the elements are smaller, or lower any size argument that it"
        " has. That changes results if it alters which elements come out, or their order."
    )
    site = stage_site(case.process, usage.node)
    return [evidence], [Advice(text, site=site, effect=Effect.POSSIBLE)]


def _explain_other_buffer(
    case: Case, ops: Collection[str] | None, advise: Advise
) -> Explanation | None:
    """Explain a stage with one of these ops. With no ops, give the weakest claim on any stage."""
    usage = case.account.stage
    if usage is None:
        return None
    strength = Strength.ALONGSIDE if ops else Strength.PRESUMED
    keys = _large_element_keys(case, usage)
    return explain_buffer(case, ops, advise, strength, keys, _responsible_stage(case, usage))


def _responsible_stage(case: Case, usage: StageUsage) -> StageUsage:
    """Return the stage to report for this stage's memory.

    TensorFlow fuses a plain `map` with the `batch` after it, so the map holds the batch's elements.
    """
    outputs = case.process.topology.outputs[usage.node.id]
    is_fused = usage.node.op == "Map" and [node.op for node in outputs] == ["Batch"]
    if not is_fused or case.account.is_worker:
        return usage
    batch_bytes = case.process.exact_sizes.element_bytes(outputs[0]) or 0
    if batch_bytes >= _FUSED_BATCH_SHARE * usage.peak:
        return case.breakdown.stages.get(outputs[0].stage, usage)
    return usage


def _large_element_keys(case: Case, usage: StageUsage) -> list[Hashable]:
    """Return keys that group adjacent stages which hold the same huge element in turn."""
    exact_sizes, topology = case.process.exact_sizes, case.process.topology
    pipeline = case.account.space.pipeline_of[usage.stage.id]
    keys: list[Hashable] = []
    for node in (usage.node, *topology.inputs(usage.node), *topology.outputs[usage.node.id]):
        element_bytes = exact_sizes.element_bytes(node)
        if element_bytes and element_bytes >= _ONE_ELEMENT_SHARE * usage.peak:
            keys.append(AcrossRules(f"{pipeline} {element_bytes}"))
    return keys


# Buffers whose elements have an unknown size


@rule(
    None,
    cause="Without the ledger, a buffer of strings or ragged elements may hold what came with it.",
)
def unsized_buffer(case: Case) -> Explanation | None:
    if not case.covers_all_lines or case.shape.growth:
        return None
    rises, names = [], []
    for usage in case.account.space.stages.values():
        has_fixed_buffer = usage.node.op in (*SHUFFLES, "Prefetch") and usage.bound == "fixed"
        if not has_fixed_buffer or usage.known:
            continue
        rise = _rise_after_first_read(case, usage)
        if rise is not None and rise >= case.policy.least_retained:
            rises.append(rise)
            names.append(case.process.mention(usage.node))
    if not rises:
        return None
    suspects = " or ".join(dict.fromkeys(names))
    return Explanation(
        Strength.BY_ELIMINATION,
        doubt=(
            f"Memory rose by {size(max(rises))} once the pipeline was read, and may be in"
            f" {suspects}. Without the ledger, the size of those elements is unknown."
        ),
    )


def _rise_after_first_read(case: Case, usage: StageUsage) -> float | None:
    """Return the account's lasting rise from the sample at which the stage was first read.

    Return None if the stage was never read, or was already being read at the first sample.
    """
    first_read = next((sample for sample, count in enumerate(usage.iterators) if count), None)
    if not first_read:
        return None
    resident = case.account.resident
    baseline = min(resident[first_read - 1 : first_read + 1])
    return trend.sustained_level(resident[first_read:], case.policy) - baseline
