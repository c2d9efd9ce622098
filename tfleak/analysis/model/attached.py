"""Prepares a recording that began after the job did, so that only what was watched is judged.

That is the case for an injected agent, and for a block of `tfleak.watch()`.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from tfleak.analysis.model.process import was_injected
from tfleak.analysis.model.topology import Topology, match_by_type, reach
from tfleak.recording.events import (
    Consumer,
    Holding,
    Node,
    Note,
    RuntimeNode,
    Sample,
)
from tfleak.recording.streams import Recording, Stream

_OLDER_DATASET = (
    "A dataset is older than the watch. Its stages are shown at the calls that have their names,"
    " or else at a line that uses them."
)


def since_injection(recording: Recording) -> Recording:
    """Return the recording without what the job did before its agent was injected."""
    if not was_injected(recording.launch):
        return recording
    streams = []
    for original in recording.streams:
        stream = replace(original, events=[copy(event) for event in original.events])
        if stream.opened.role == "agent":
            keep_only_the_block(stream)
            _drop_older_iterations(stream.all(Sample))
        streams.append(stream)
    return replace(recording, streams=streams)


def keep_only_the_block(stream: Stream) -> None:
    """Remove from an agent's stream what its process did before the agent started."""
    _drop_older_slack(stream)
    _place_older_datasets(stream)


def _drop_older_iterations(samples: Sequence[Sample]) -> None:
    """Restart the counts of iterations at 1. The agent begins them from the loop variables."""
    first = next((sample for sample in samples if sample.rounds), Sample(0))
    outer, inner = max(first.rounds - 1, 0), max(first.inner_rounds - 1, 0)
    for sample in samples:
        sample.rounds = max(sample.rounds - outer, 0)
        sample.inner_rounds = max(sample.inner_rounds - inner, 0)


def _drop_older_slack(stream: Stream) -> None:
    """Subtract from the samples what the allocators had free throughout the recording."""
    samples = stream.all(Sample)
    if not samples:
        return
    always_free = min(sample.heap_free or 0 for sample in samples)
    always_idle = min(
        max((sample.pool_resident or 0) - (sample.pool_peak or 0), 0) for sample in samples
    )
    for sample in samples:
        if sample.heap_free:
            sample.heap_free -= always_free
        if sample.pool_resident:
            sample.pool_resident -= always_idle


def _place_older_datasets(stream: Stream) -> None:
    """Match datasets from before the recording to their holders, and drop the unused ones.

    The agent "adopts" such a dataset: it records a node for it without having seen it built.
    """
    topology = Topology(stream)
    adopted = {node.id: node.adopted for node in topology.nodes.values() if node.adopted}
    used: set[int | None] = {consumer.node for consumer in stream.all(Consumer)}
    used.update(holding.holder for holding in stream.all(Holding))
    used.update(topology.nodes.keys() - adopted.keys())
    used.update(_match_unnamed_holders(stream, topology, _with_inputs(topology, used)))

    unused = adopted.keys() - _with_inputs(topology, used)
    stream.events = [
        event for event in stream.events if not (isinstance(event, Node) and event.id in unused)
    ]
    # "sought" is recorded for a dataset whose line was inferred from the source.
    if any(how == "sought" for node_id, how in adopted.items() if node_id not in unused):
        stream.events.append(Note(_OLDER_DATASET))


def _match_unnamed_holders(stream: Stream, topology: Topology, iterated: set[int]) -> set[int]:
    """Link the holders that have no node to older datasets, and return those datasets' ids.

    Where several datasets match, one that is known to be `iterated` is preferred.
    """
    unnamed = {node.id: node for node in topology.nodes.values() if node.adopted and not node.named}
    runtimes = sorted(stream.all(RuntimeNode), key=lambda runtime: -runtime.id)
    unplaced = [runtime for runtime in runtimes if runtime.id not in topology.holder_nodes]
    # Any of the datasets may have been iterated unseen, and TensorFlow may have added a prefetch.
    without_last_prefetch = [
        runtime for runtime in unplaced if runtime.output or runtime.op != "Prefetch"
    ]
    attempts = [
        match_by_type(holders, unnamed, topology.outputs, unnamed.keys())
        for holders in (unplaced, without_last_prefetch)
    ]
    matched = set()
    for runtime in unplaced:
        ids = [node_id for matches in attempts for node_id in matches.get(runtime.id, ())]
        if ids:
            node = unnamed[min(ids, key=lambda node_id: (node_id not in iterated, node_id))]
            runtime.input, runtime.output = None, node.id
            node.named = True
            matched.add(node.id)
    return matched


def _with_inputs(topology: Topology, ids: set[int | None]) -> set[int]:
    """Return the ids of these nodes and of all that feed them."""
    starts = [node for node in topology.nodes.values() if node.id in ids]
    upstream = reach(starts, lambda node: topology.inputs(node) + topology.inner(node))
    return {node.id for node in upstream}
