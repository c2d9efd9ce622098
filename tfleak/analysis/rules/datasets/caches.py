"""Rules about `cache()` in memory: one that is large, cut short or endless."""

from dataclasses import replace
from itertools import groupby

from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.rules.datasets._stages import (
    bytes_when_moved,
    cheaper_place,
    describe_elements,
    explain_buffer,
    find_randomness,
    is_random,
    library_evidence,
    library_fixes,
    stages_rerun_before,
    stages_up_to_shuffle,
)
from tfleak.analysis.rules.rule import (
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    rule,
    stage_site,
)
from tfleak.analysis.trend import is_climbing
from tfleak.recording.events import ENDLESS, Node
from tfleak.recording.events.pipelines import MAPS
from tfleak.report import Kind
from tfleak.report.fixes import CacheFlaw, Effect, Fix, MoveStage, RemoveCache, SetArgument, either
from tfleak.report.words import roughly

# Caches of a dataset that ends

# The last elements may arrive between samples, so a cache with this share of them counts as full.
_FULL_SHARE = 0.9


@rule(
    Kind.CACHE,
    cause="`cache()` keeps the whole dataset in memory.",
    fix="Cache to a file, or before decoding.",
)
def cache(case: Case) -> Explanation | None:
    if not _is_cache_in_memory(case.account.stage):
        return None
    return explain_buffer(case, ["Cache"], _advise_on_cache)


def _is_cache_in_memory(usage: StageUsage | None) -> bool:
    return (
        usage is not None and usage.node.op == "Cache" and not usage.node.arguments.get("to_file")
    )


@rule(
    Kind.UNFINISHED_CACHE,
    cause="`take` cuts a cache short, so it is discarded and filled again.",
    fix="Remove the cache.",
)
def unfinished_cache(case: Case) -> Explanation | None:
    usage = case.account.stage
    if not (usage and _is_cache_in_memory(usage)):
        return None
    take = _find_truncating_take(case.process, usage)
    if take is None:
        return None

    def advise(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
        never = (
            f"It can never finish: {case.process.mention(take)} stops reading before the end, and "
            "TensorFlow then throws a partial cache away and fills it again."
        )
        evidence = [_keeps_everything_evidence(case, usage), never]
        return evidence, _fixes_for_unfinished_cache(case.process, usage, take)

    return explain_buffer(case, ["Cache"], advise, Strength.COUNTED)


def _keeps_everything_evidence(case: Case, usage: StageUsage) -> str:
    elements = describe_elements(case.process, usage)
    return f"With no file name, `cache()` keeps every element in memory: {elements}."


def _advise_on_cache(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    """Return the evidence and the fixes for a cache, with where it will stop growing."""
    evidence = [_keeps_everything_evidence(case, usage)]
    length = case.process.exact_sizes.cardinality(usage.node)
    if length is None and is_climbing(usage.bytes, case.policy):
        estimate = case.process.likely_sizes.cardinality(usage.node)
        if estimate and estimate != ENDLESS:
            evidence.append(
                f"It is likely to stop growing after about {roughly(estimate):,} elements."
            )
        else:
            evidence.append(
                "The dataset's length is unknown, so there is no telling where it stops."
            )
    elif length and length != ENDLESS:
        is_partly_filled = (usage.peak_elements or 0) < _FULL_SHARE * length
        if is_partly_filled:
            evidence.append(f"It stops growing after one whole pass of {length:,} elements.")
    return evidence, _fixes_for_large_cache(case.process, usage)


def _find_truncating_take(process: Process, usage: StageUsage) -> Node | None:
    """Return a `take` that leaves part of the cache unread, if nothing else reads all of it."""
    node, seen = usage.node, {usage.node.id}
    length = process.exact_sizes.cardinality(node)
    read_directly = {consumer.node for consumer in process.topology.consumers}
    while length is not None and node.id not in read_directly:
        outputs = process.topology.outputs[node.id]
        if len(outputs) != 1 or outputs[0].id in seen or outputs[0].op in ("Repeat", "Shuffle"):
            break
        before, node = process.exact_sizes.cardinality(node), outputs[0]
        seen.add(node.id)
        after = process.exact_sizes.cardinality(node)
        if node.op == "Take" and before is not None and after != before:
            # If the cache was read only once, this was a trial run, and a full run would fill it.
            return node if _was_refilled(usage) else None
    return None


def _was_refilled(usage: StageUsage) -> bool:
    """Return whether the stage rose above half of its peak more than once."""
    is_over_half = [level > usage.peak / 2 for level in usage.bytes]
    runs = [is_over for is_over, _ in groupby(is_over_half)]
    return runs.count(True) > 1


def _fixes_for_unfinished_cache(process: Process, usage: StageUsage, take: Node) -> list[Fix]:
    """Offer to remove the cache, or to move it after `take` unless that freezes randomness."""
    site = stage_site(process, usage.node)
    remove = RemoveCache(site=site, flaw=CacheFlaw.NEVER_READ, saving=round(usage.peak))
    stages = [*stages_rerun_before(process, take), *stages_rerun_before(process, usage.node)]
    effect, random_stage = find_randomness(process, stages)
    if effect is Effect.RANDOMNESS:
        warning = "A cache after `take` would repeat the first epoch's random choices."
        return [replace(remove, remark=warning)]
    move = MoveStage(
        site=site,
        anchor=stage_site(process, take),
        goes_after=True,
        effect=effect,
        random_stage=random_stage,
    )
    return either(remove, move)


def _fixes_for_large_cache(process: Process, usage: StageUsage) -> list[Fix]:
    """Offer a cache on disk, and either a cheaper place for it or none at all."""
    for node in process.topology.straight_upstream(usage.node):
        if node.op == "Repeat":
            return _fixes_for_cache_after_finite_repeat(process, usage.node, node)

    site = stage_site(process, usage.node)
    held = round(usage.ceiling or usage.peak)
    to_disk = SetArgument(site=site, argument="filename", value='"/path/to/file"', saving=held)
    cheaper = cheaper_place(process, usage, MAPS)
    if not cheaper:
        effect, random_stage = find_randomness(process, stages_rerun_before(process, usage.node))
        remove = RemoveCache(
            site=site,
            flaw=CacheFlaw.TOO_LARGE,
            saving=held,
            effect=effect,
            random_stage=random_stage,
        )
        return either(to_disk, remove)

    left_behind = [node for node in cheaper.crossed if node not in cheaper.companions]
    effect, random_stage = find_randomness(process, left_behind)
    together = [*cheaper.companions, usage.node]
    if not cheaper.crosses_batch:
        together += stages_up_to_shuffle(process, usage.node)
    bytes_after, saving = bytes_when_moved(usage, cheaper)
    move = MoveStage(
        site=site,
        anchor=stage_site(process, cheaper.before),
        together=tuple(stage_site(process, node) for node in together if len(together) > 1),
        bytes_after=bytes_after,
        saving=saving,
        effect=effect,
        random_stage=random_stage,
    )
    if effect is Effect.NONE:
        return either(move, to_disk)
    return either(to_disk, move)


def _fixes_for_cache_after_finite_repeat(process: Process, cache: Node, repeat: Node) -> list[Fix]:
    fixes = _fixes_for_cache_after_repeat(process, cache, repeat)
    if not any(map(is_random, stages_rerun_before(process, cache))):
        return fixes
    # Unlike an endless cache, this one is complete, and replays its random choices in a later read.
    *others, last = (replace(fix, effect=Effect.POSSIBLE) for fix in fixes)
    warning = "If the dataset is read more than once, that changes results: each read differs."
    if last.remark:
        warning = f"{last.remark} {warning}"
    return [*others, replace(last, remark=warning)]


def _fixes_for_cache_after_repeat(process: Process, cache: Node, repeat: Node) -> list[Fix]:
    """Return the ways to get a cache out from behind `repeat` without freezing a random stage."""
    site = stage_site(process, cache)

    def move_before(anchor: Node, remark: str = "") -> Fix:
        effect, random_stage = find_randomness(process, stages_rerun_before(process, anchor))
        return MoveStage(
            site=site,
            anchor=stage_site(process, anchor),
            effect=effect,
            random_stage=random_stage,
            remark=remark,
        )

    random = [stage for stage in stages_rerun_before(process, repeat) if is_random(stage)]
    remove = RemoveCache(site=site, flaw=CacheFlaw.FOLLOWS_REPEAT)
    if not random:
        is_endless = process.exact_sizes.cardinality(cache) == ENDLESS
        return either(move_before(repeat), remove) if is_endless else [move_before(repeat)]
    earliest = random[-1]
    straight = list(process.topology.straight_upstream(repeat))
    if all(stage in straight for stage in random) and _can_cache_before(process, earliest):
        return either(
            remove,
            move_before(earliest, "If the cache came any later, every pass would be the same."),
        )
    warning = f"A cache before `repeat` would replay the first pass of {process.mention(earliest)}."
    return [replace(remove, remark=warning)]


def _can_cache_before(process: Process, node: Node) -> bool:
    """Return False for a stage that is part of one call, such as the shuffle in `list_files`."""
    inputs = process.topology.inputs(node)
    is_users = process.call_of(node).library is None
    return is_users and len(inputs) == 1 and inputs[0].stage != node.stage


# Caches of a source that never ends


@rule(
    Kind.ENDLESS_CACHE,
    cause="`cache()` is applied to data that never ends.",
    fix="Cache before `repeat()`.",
)
def endless_cache(case: Case) -> Explanation | None:
    usage, process = case.account.stage, case.process
    if not (usage and usage.node.op == "Cache" and usage.bound == "none" and case.shape.grows):
        return None

    def describe(_: Footprint) -> Description:
        start = _find_endless_source(process, usage)
        return Description(
            summary="this cache can never finish",
            evidence=[
                (
                    f"The data never ends, because of {process.mention(start)}. The cache keeps"
                    " every element that is read, and reuses none."
                ),
                f"So far it has {describe_elements(process, usage)}.",
                *library_evidence(usage),
            ],
            fixes=library_fixes(process, usage) or _fixes_for_endless_cache(process, usage, start),
            call=usage.stage.call,
            stage=usage,
        )

    return Explanation(Strength.OWN_CALL, describe)


def _find_endless_source(process: Process, usage: StageUsage) -> Node:
    """Return the upstream stage at which the data becomes endless, preferring a `repeat`."""

    def is_endless(node: Node) -> bool:
        return process.exact_sizes.cardinality(node) == ENDLESS

    sources = []
    for node in process.topology.upstream(usage.node):
        if is_endless(node) and not any(map(is_endless, process.topology.inputs(node))):
            sources.append(node)
    return max(sources, key=lambda node: "Repeat" in node.op, default=usage.node)


def _fixes_for_endless_cache(process: Process, usage: StageUsage, start: Node) -> list[Fix]:
    if "Repeat" in start.op:
        return _fixes_for_cache_after_repeat(process, usage.node, start)
    return [RemoveCache(site=stage_site(process, usage.node), flaw=CacheFlaw.ENDLESS_SOURCE)]
