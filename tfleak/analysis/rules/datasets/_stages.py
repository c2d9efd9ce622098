"""Helpers for the rules about a single tf.data stage."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from tfleak.analysis.model import libraries
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.model.topology import reach
from tfleak.analysis.rules.deletions import stage_outlives
from tfleak.analysis.rules.rule import (
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    stage_site,
)
from tfleak.recording.events import ENDLESS, Node
from tfleak.recording.events.pipelines import BATCHES, INTERLEAVES, MAPS, SHUFFLES
from tfleak.report.fix_wording import SMALLER_BATCH
from tfleak.report.fixes import (
    Advice,
    DeleteReferrers,
    Effect,
    Fix,
    LowerArgument,
    SetArgument,
    Site,
    either,
)
from tfleak.report.words import size

# An element with more parts than this takes too long to describe.
_MAX_COMPONENTS = 3
# Moving a stage is worth the trouble only if its elements would be this many times smaller.
_MIN_ENLARGEMENT = 2

# Bounded buffers

# Batching is worth suggesting once bookkeeping adds this share of the elements' own bytes.
_HIGH_OVERHEAD_SHARE = 0.5

# A function that returns the evidence and the fixes for a stage.
Advise = Callable[[Case, StageUsage], tuple[list[str], list[Fix]]]

# These choose and order elements by their positions alone. If they all move before a `map`
# together, the same elements come out.
_BY_POSITION = ("Cache", "Shuffle", "Repeat", "Take", "Skip", "Shard")
# The ops that a cache or shuffle can be moved past, on its way upstream.
_CROSSABLE_OPS = (*MAPS, *BATCHES, "Prefetch", "Options", *_BY_POSITION)


def explain_buffer(
    case: Case,
    ops: Collection[str] | None,
    advise: Advise,
    strength: Strength = Strength.ALONGSIDE,
    group_keys: Collection[Hashable] = (),
    usage: StageUsage | None = None,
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
        lambda footprint: _describe_buffer(case, usage, footprint, *advise(case, usage)),
        group_keys=group_keys,
        ends=True,
        ceiling=ceiling,
    )


def stage_location(process: Process, usage: StageUsage) -> str:
    """Return where a stage was built, for use in mid-sentence. A library's line comes first."""
    location = process.locations.of_call(usage.stage.call)
    if in_library := libraries.innermost_location(usage.stage.call):
        return f"{in_library}, under {location},"
    return location


def _describe_buffer(
    case: Case, usage: StageUsage, footprint: Footprint, evidence: list[str], fixes: list[Fix]
) -> Description:
    where = "that TensorFlow added after" if usage.stage.added_by_tensorflow else "at"
    location = stage_location(case.process, usage)
    if usage.copies > 1:
        evidence.append(
            f"{usage.copies} copies of this stage run at once, each with its own buffer."
        )
    if not usage.is_graph_constant and usage.peak_overhead > _HIGH_OVERHEAD_SHARE * usage.peak:
        evidence.append(
            f"The elements are so small that TensorFlow's bookkeeping for them adds about "
            f"{size(usage.peak_overhead)} more. Batching them first would remove that."
        )
    fixes = library_fixes(case.process, usage) or fixes
    failed_deletion = stage_outlives(case, usage)
    if failed_deletion:
        sentence, referrers = failed_deletion
        evidence.insert(0, sentence)
        if referrers:
            variables = tuple(keeper.reference.expression for keeper in referrers)
            fixes = [DeleteReferrers(variables=variables, of_dataset=True), *fixes]
    name = usage.name
    if _is_keras_copy(usage):
        name = "Keras's copy of the arrays"
    return Description(
        summary=f"{name} {where} {location} holds {footprint.describe_size()}",
        starts_with_name=True,
        evidence=evidence + library_evidence(usage),
        fixes=fixes,
        states_size=True,
        call=usage.stage.call,
        stage=usage,
    )


def _is_keras_copy(usage: StageUsage) -> bool:
    """Return whether the stage is the one in which Keras keeps the arrays that it was given."""
    return usage.stage.call.library == "keras" and usage.node.op in ("Tensor", "TensorSlice")


def describe_elements(process: Process, usage: StageUsage) -> str:
    """Describe a buffer, as in "1,200 elements of 300 KiB each (float32 160x160x3, int64)"."""
    batch_size = process.exact_sizes.batch_size(usage.node)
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
    if 0 < len(components) <= _MAX_COMPONENTS:
        text += f" ({', '.join(components)})"
    return text


class CheaperPlace(NamedTuple):
    """A place further upstream, where a stage would hold the same elements in fewer bytes."""

    before: Node  # the stage that makes the elements much larger
    factor: float
    crossed: list[Node]  # what a move there would pass, nearest first, ending with `before`

    @property
    def crosses_batch(self) -> bool:
        return any(node.op in BATCHES for node in self.crossed)

    @property
    def companions(self) -> list[Node]:
        """Return the crossed stages that must move too to keep the order, the earliest first."""
        return [node for node in reversed(self.crossed) if node.op in _BY_POSITION]


def cheaper_place(process: Process, usage: StageUsage, ops: Collection[str]) -> CheaperPlace | None:
    """Find the nearest stage upstream, of one of these ops, that at least doubles the elements."""
    crossed = []
    for node in process.topology.straight_upstream(usage.node):
        if node.op not in _CROSSABLE_OPS:
            return None
        crossed.append(node)
        inputs = process.topology.inputs(node)
        before = process.exact_sizes.element_bytes(inputs[0]) if inputs else None
        after = process.exact_sizes.element_bytes(node)
        if not (before and after and usage.element_bytes):
            continue  # a size is unknown
        if node.op in ops and after >= _MIN_ENLARGEMENT * before:
            factor = usage.element_bytes / before
            is_users = process.call_of(node).library is None
            place = CheaperPlace(node, factor, crossed)
            if place.companions and place.crosses_batch:
                return None  # They may count batches, and would then count examples.
            if any(process.call_of(other).library for other in place.companions):
                return None
            return place if is_users and factor >= _MIN_ENLARGEMENT else None
    return None


def fused_repeat(process: Process, shuffle: Node) -> list[Node]:
    """Return a finite `repeat` that directly follows a shuffle, and so has to move with it.

    TensorFlow fuses the two, and the fused stage shuffles differently from its second pass on.
    """
    repeat = _only_output(process, shuffle)
    if repeat is None or repeat.op != "Repeat" or repeat.arguments.get("count") == ENDLESS:
        return []
    return [repeat]


def stages_up_to_shuffle(process: Process, cache: Node) -> list[Node]:
    """Return a shuffle that shares a cache's tensors, with the stages that must move with it.

    If it stayed behind, it would fill with elements as large as those that the cache gave up.
    """
    stages: list[Node] = []
    node = _only_output(process, cache)
    while node and node.op in _BY_POSITION and node not in stages:
        stages.append(node)
        if node.op == "Shuffle":
            return stages + fused_repeat(process, node)
        node = _only_output(process, node)
    return []


def _only_output(process: Process, node: Node) -> Node | None:
    """Return the stage that follows this one, if there is just one and the user built it."""
    outputs = process.topology.outputs[node.id]
    if len(outputs) != 1 or process.call_of(outputs[0]).library:
        return None
    return outputs[0]


def bytes_when_moved(usage: StageUsage, cheaper: CheaperPlace) -> tuple[int, int]:
    """Return the stage's bytes at the cheaper place, and the bytes that the move would save."""
    now = usage.ceiling or usage.peak
    after = now / cheaper.factor
    return round(after), round(now - after)


# Stages that a library built, whose source the user cannot edit

_SIZE_ARGUMENTS = ("buffer_size", "batch_size", "cycle_length", "num_parallel_calls", "size")
_OPTIONAL_OPS = ("Cache", "Prefetch")

# The argument that controls a library's stage, by library and op.
_CONTROLS = {
    ("tensorflow_datasets", "Cache"): "read_config",
    ("tensorflow_datasets", "Prefetch"): "read_config",
    ("tensorflow_datasets", "TFRecord"): "read_config",
    ("keras", "Shuffle"): "batch_size",
}


def library_evidence(usage: StageUsage) -> list[str]:
    """Return a sentence that names the library call that built the stage, if a library did."""
    call = usage.stage.call
    if call.library is None:
        return []
    if _is_keras_copy(usage):
        return [f"`{call.library_call}` makes the copy with `{usage.name}`."]
    argument = usage.node.size_argument or _CONTROLS.get((call.library, usage.node.op))
    if call.library_path and not argument:
        return []  # every finding has a sentence on its library's line
    control = f", and its `{argument}` argument controls it" if argument else ""
    return [f"`{call.library_call}` in {call.library} built this `{usage.name}`{control}."]


def library_fixes(process: Process, usage: StageUsage) -> list[Fix]:
    """Return the ways to shrink a stage through the library that built it, if a library did."""
    site = stage_site(process, usage.node)
    if site.library is None:
        return []
    effect, warning = _effect_of_shrinking(site.op)
    argument = usage.node.size_argument
    if argument:
        return [LowerArgument(site=site, argument=argument, effect=effect, remark=warning)]
    known_fixes = _known_library_fixes(process, site)
    if known_fixes:
        return known_fixes
    change_setting = Advice(_describe_setting(usage, site), effect=effect, remark=warning)
    otherwise = "If no setting does that, build this part of the pipeline yourself."
    return [change_setting, Advice(otherwise)]


def _describe_setting(usage: StageUsage, site: Site) -> str:
    """Say which of a library's settings to change, from what its line and its guards have read."""
    call = usage.stage.call
    if not call.library_path:
        return (
            f"Find the option of {site.library}'s `{site.name}` that turns off or shrinks its"
            f" `{usage.name}`."
        )
    record = call.library_path[0]
    location = libraries.library_location(record)
    sizes = {str(usage.node.arguments.get(name)) for name in _SIZE_ARGUMENTS} - {"None", "-1"}
    for argument in record.arguments:
        if argument.value in sizes:
            return (
                f"Lower the setting from which {record.package} takes `{argument.name}`, which is"
                f" {argument.value} at {location}."
            )
    # Without any other stage, the job would be given different data.
    deciding = libraries.deciding_guard(call) if usage.node.op in _OPTIONAL_OPS else None
    if deciding:
        guarded, guard = deciding
        return (
            f"Change the setting that makes `{guard.condition}` {str(guard.outcome).lower()}, so"
            f" that {guarded.package} builds no `{usage.name}` there."
        )
    return f"Read {location} for a setting that turns off or shrinks this `{usage.name}`."


def _known_library_fixes(process: Process, site: Site) -> list[Fix]:
    """Return the fixes for a stage of tensorflow_datasets or Keras, or none for another stage."""

    def read_config(setting: str) -> Fix:
        return SetArgument(site=site, argument="read_config", value=f"tfds.ReadConfig({setting})")

    match site.library, site.op:
        case "tensorflow_datasets", "Cache":
            return [read_config("try_autocache=False")]
        case "tensorflow_datasets", "Prefetch":
            return [read_config("skip_prefetch=True"), Advice("Then prefetch a few batches last.")]
        case "tensorflow_datasets", "TFRecord":
            fewer_files = Advice(
                "lower its `interleave_cycle_length`, which changes results: fewer files are mixed"
                " at a time.",
                effect=Effect.MIXING,
            )
            return either(read_config("override_buffer_size=1 << 20"), fewer_files)
        case "keras", "Shuffle":
            text = (
                "Keras shuffles 8 batches at a time. Pass `shuffle=False` and shuffle the file"
                " names or indices in each epoch yourself, or lower `batch_size`. Either changes"
                " results."
            )
            return [Advice(text, effect=Effect.BATCHES)]
        case "keras", "Tensor" | "TensorSlice":
            text = (
                f"Give Keras a `{process.api.batches}` that slices one batch at a time, or a"
                " `tf.data` pipeline that reads from disk. For `fit`, that changes results unless"
                " you shuffle the rows in each epoch, as Keras does for arrays."
            )
            return [Advice(text, effect=Effect.POSSIBLE)]
    return []


def _effect_of_shrinking(op: str) -> tuple[Effect, str]:
    """Return the effect on results of a lower size argument, and a sentence that says so."""
    if op in SHUFFLES:
        return Effect.MIXING, "That changes results, since the examples are less well mixed."
    if op in INTERLEAVES:
        return Effect.MIXING, "That changes results, since fewer inputs are mixed at a time."
    if op in BATCHES:
        return Effect.BATCHES, SMALLER_BATCH
    if op in ("Window", "GroupByWindow"):
        return Effect.BATCHES, "That changes results, since the elements are grouped differently."
    return Effect.NONE, ""


# Stages that give something new in each pass, which a cache after them would freeze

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


def stages_rerun_before(process: Process, node: Node) -> list[Node]:
    """Return the stages that feed this one and run again in each pass, nearest first."""
    topology = process.topology

    def feeders(stage: Node) -> list[Node]:
        if stage.op == "Cache":
            return []
        return topology.inputs(stage) + topology.inner(stage)

    return list(reach(topology.inputs(node), feeders))


def find_randomness(process: Process, stages: Sequence[Node]) -> tuple[Effect, Site | None]:
    """Return how results change if these stages start, or cease, to run in every epoch.

    Also return the stage that is responsible, unless all give the same elements each time.
    """
    for stage in stages:
        if is_random(stage):
            return Effect.RANDOMNESS, stage_site(process, stage)
    for stage in stages:
        if may_be_random(stage):
            return Effect.POSSIBLE, stage_site(process, stage)
    return Effect.NONE, None
