"""An in-memory cache of a dataset that ends."""

from itertools import groupby

from tfleak.analysis.accounts.segmenter import is_climbing
from tfleak.analysis.model.arithmetic import MAPS
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets import _randomness
from tfleak.analysis.rules.datasets._buffers import cheaper_place, describe_elements, explain_buffer
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule
from tfleak.recording.events import ENDLESS, Node
from tfleak.report import Kind
from tfleak.report.words import roughly, size

# The last elements may arrive between samples, so a cache with this share of them counts as full.
_FULL_SHARE = 0.9

# A later run reads an existing file, and never runs the stages before the cache.
_TO_DISK = 'to disk with `cache("/path/to/file")`, and delete its files when the data changes'


@rule(
    Kind.CACHE,
    "An in-memory cache.",
    "Cache to a file, or before enlarging. Moving it past a random stage changes results.",
)
def cache(case: Case) -> Explanation | None:
    return explain_buffer(case, ["Cache"], _advise)


@rule(
    Kind.UNFINISHED_CACHE,
    "`take` cuts a cache short, so it is thrown away and refilled.",
    "Remove the cache. If nothing is random, `take` before `cache`.",
)
def unfinished_cache(case: Case) -> Explanation | None:
    usage = case.account.stage
    if not usage or usage.node.op != "Cache":
        return None
    take = _find_truncating_take(case.process, usage)
    if take is None:
        return None

    def advise(case: Case, usage: Usage) -> tuple[list[str], str]:
        never = (
            f"It can never finish: {case.process.mention(take)} stops reading before the end, and "
            "TensorFlow then throws a partial cache away and fills it again."
        )
        return [_keeps_everything_evidence(case, usage), never], _unfinished_fix(
            case.process, usage.node, take
        )

    return explain_buffer(case, ["Cache"], advise, Strength.COUNTED)


def _keeps_everything_evidence(case: Case, usage: Usage) -> str:
    elements = describe_elements(case.process, usage)
    return f"With no file name, cache keeps every element in memory: {elements}."


def _advise(case: Case, usage: Usage) -> tuple[list[str], str]:
    evidence = [_keeps_everything_evidence(case, usage)]
    length = case.process.arithmetic.cardinality(usage.node)
    if length is None and is_climbing(usage.bytes, case.policy):
        estimate = case.process.lengths.cardinality(usage.node)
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
    return evidence, _fix(case.process, usage)


def _find_truncating_take(process: Process, usage: Usage) -> Node | None:
    """Return a `take` that leaves part of the cache unread, if nothing else reads all of it."""
    node, seen = usage.node, {usage.node.id}
    length = process.arithmetic.cardinality(node)
    read_directly = {consumer.node for consumer in process.topology.consumers}
    while length is not None and node.id not in read_directly:
        outputs = process.topology.outputs[node.id]
        if len(outputs) != 1 or outputs[0].id in seen or outputs[0].op in ("Repeat", "Shuffle"):
            break
        before, node = process.arithmetic.cardinality(node), outputs[0]
        seen.add(node.id)
        after = process.arithmetic.cardinality(node)
        if node.op == "Take" and before is not None and after != before:
            # If the cache was read only once, this was a trial run, and a full run would fill it.
            return node if _was_refilled(usage) else None
    return None


def _was_refilled(usage: Usage) -> bool:
    """Return whether the stage rose above half of its peak more than once."""
    is_over_half = [level > usage.peak / 2 for level in usage.bytes]
    runs = [is_over for is_over, _ in groupby(is_over_half)]
    return runs.count(True) > 1


def _unfinished_fix(process: Process, cache: Node, take: Node) -> str:
    remove = "Remove the cache, which is never read back."
    stages = [*_randomness.run_before(process, take), *_randomness.run_before(process, cache)]
    if any(map(_randomness.is_random, stages)):
        return f"{remove} After `take`, it would freeze the first epoch's random choices."
    doubt = _randomness.doubt_about_caching(process, stages)
    return f"{remove} Or move it after {process.mention(take)}, so that it is complete.{doubt}"


def _fix(process: Process, usage: Usage) -> str:
    for node in process.topology.straight_upstream(usage.node):
        if node.op == "Repeat":
            return _fix_for_cache_after_repeat(process, usage.node, node)
    cheaper = cheaper_place(process, usage, MAPS)
    if not cheaper:
        stages = _randomness.run_before(process, usage.node)
        effect = _randomness.effect_of_rerunning(process, stages)
        return f"Cache {_TO_DISK}. Or remove the cache{effect}."
    move = (
        f"`cache()` before {process.mention(cheaper.before)}, where the same data takes"
        f" {size((usage.ceiling or usage.peak) / cheaper.factor)}"
    )
    if effect := _randomness.effect_of_rerunning(process, cheaper.crossed):
        return f"Cache {_TO_DISK}. Or move {move}{effect}."
    return f"Move {move}. Or cache {_TO_DISK}."


def _fix_for_cache_after_repeat(process: Process, cache: Node, repeat: Node) -> str:
    fix = _randomness.cache_before_repeat(process, repeat)
    if any(map(_randomness.is_random, _randomness.run_before(process, cache))):
        fix += " If the dataset is read more than once, that changes results: each read differs."
    return fix
