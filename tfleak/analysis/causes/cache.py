"""An in-memory cache of a dataset that ends."""

from collections.abc import Iterator
from itertools import groupby

from tfleak.analysis.arithmetic import MAPS
from tfleak.analysis.causes._holders import cheaper_place, contents, large, retained
from tfleak.analysis.process import Process
from tfleak.analysis.report import Finding
from tfleak.analysis.usage import Usage
from tfleak.analysis.words import size
from tfleak.recording.events import ENDLESS, Node

_TO_DISK = 'cache to disk with `cache("/path/to/file")`'


def find(process: Process) -> Iterator[Finding]:
    for usage in large(process, ["Cache"]):
        evidence = [
            f"With no file name, cache keeps every element in memory: {contents(process, usage)}."
        ]
        length = process.arithmetic.cardinality(usage.node)
        if usage.still_filling and length is None:
            evidence.append(
                "The dataset's length is unknown, so there is no telling where it stops."
            )
        elif usage.still_filling and length != ENDLESS:
            evidence.append(f"It stops growing after one whole pass of {length:,} elements.")
        cut = _cut_short_by(process, usage, length)
        if cut:
            evidence.append(
                f"It can never finish: {process.mention(cut)} stops reading before the end, and "
                "TensorFlow then throws a partial cache away and fills it again."
            )
            fix = "Put `take` before `cache`, so that the cache is complete, or remove the cache."
        else:
            fix = _fix(process, usage)
        yield retained(process, usage, "unfinished-cache" if cut else "cache", evidence, fix)


def _cut_short_by(process: Process, usage: Usage, length: int | None) -> Node | None:
    """A take that leaves part of the cache unread, when nothing else reads it all."""
    node, seen = usage.node, {usage.node.id}
    read_directly = {consumer.node for consumer in process.topology.consumers}
    while length is not None and node.id not in read_directly:
        outputs = process.topology.outputs[node.id]
        if len(outputs) != 1 or outputs[0].id in seen or outputs[0].op in ("Repeat", "Shuffle"):
            break
        before, node = process.arithmetic.cardinality(node), outputs[0]
        seen.add(node.id)
        after = process.arithmetic.cardinality(node)
        if node.op == "Take" and before is not None and after != before:
            # Read only once, it is a trial run of a cache that would otherwise fill.
            return node if _refilled(usage) else None
    return None


def _refilled(usage: Usage) -> bool:
    over_half = [full for full, _ in groupby(level > usage.peak / 2 for level in usage.bytes)]
    return over_half.count(True) > 1


def _fix(process: Process, usage: Usage) -> str:
    upstream = process.topology.straight_upstream(usage.node)
    repeat = next((node for node in upstream if node.op == "Repeat"), None)
    if repeat:
        return (
            f"Move `cache()` before {process.mention(repeat)}, so that it keeps each element once."
        )
    cheaper = cheaper_place(process, usage, MAPS)
    if cheaper:
        node, factor = cheaper
        return (
            f"Move `cache()` before {process.mention(node)}, where the same data takes "
            f"{size((usage.ceiling or usage.peak) / factor)}, or {_TO_DISK}."
        )
    return f"Remove the cache, or {_TO_DISK}."
