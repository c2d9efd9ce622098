"""Finds what reading ahead leaves behind for a pipeline's next iterator.

An iterator that is dropped early has still read ahead. A repeated shuffle has then used up the
orders of passes that nobody saw, and a cache may have been completed. Later iterators notice both.
"""

from collections.abc import Sequence

import libcst as cst

from tfleak.patches.pipelines.recorded import Run, State
from tfleak.recording.events import Frame, Node
from tfleak.source.document import CannotEdit

_ALL_BUT_RANDOM = [state for state in State if state is not State.RANDOM]


def why_restart_may_differ(run: Run, buffers: Sequence[Node]) -> str | None:
    """Return a clause on why a later iterator may depend on how far these stages read ahead."""
    topology = run.topology
    readers = [later for node in buffers for later in topology.downstream(node)]
    is_cut_short = any(node.op == "Take" for node in readers)
    for node in run.feeders(buffers):
        if node.op in ("Repeat", "ShuffleAndRepeat"):
            is_unfinished = is_cut_short or node.arguments.get("count", -1) in (-1, None)
            earlier = topology.upstream(node)
            has_memory = any(one.op in ("Shuffle", "ShuffleAndRepeat") for one in earlier)
        elif node.op == "Cache":
            is_unfinished = is_cut_short
            has_memory = bool(run.state_in_nodes(run.feeders([node]), _ALL_BUT_RANDOM))
        else:
            continue
        if is_unfinished and has_memory and _may_restart(run, node, readers, is_cut_short):
            return (
                f"what {run.mention(node)} gives to a later iterator depends on how far an earlier"
                " one read"
            )
    return None


def _may_restart(run: Run, source: Node, readers: Sequence[Node], is_cut_short: bool) -> bool:
    """Return whether the job may make several iterators that reach one `source` through these."""
    ids = {node.id for node in readers}
    calls = [consumer.call for consumer in run.topology.consumers if consumer.node in ids]
    places = {tuple((frame.file, frame.line) for frame in call.frames) for call in calls}
    if len(places) > 1 or (is_cut_short and any(node.op == "Repeat" for node in readers)):
        return True
    try:
        rebuilding = _loops_around(run, run.topology.stages[source.stage].call.frames)
        for call in calls:
            # Keras starts a finite dataset again in each epoch.
            is_fit = any(_calls_fit(run, frame) for frame in call.frames)
            if (is_fit and is_cut_short) or _loops_around(run, call.frames) - rebuilding:
                return True
    except CannotEdit:
        return True
    return False


def _calls_fit(run: Run, frame: Frame) -> bool:
    document, line = run.locate(frame)
    return bool(document.calls_at(line, "fit"))


def _loops_around(run: Run, frames: Sequence[Frame]) -> set[cst.CSTNode]:
    """Return the loops whose bodies have one of these lines. The head of a `for` runs only once."""
    found: set[cst.CSTNode] = set()
    for document, line in map(run.locate, frames):
        loops: list[cst.For | cst.While] = document.nodes_at(line, (cst.For, cst.While))
        found |= {loop for loop in loops if document.line_of(loop.body) <= line}
    return found
