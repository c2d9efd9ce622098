"""Leads the name under which an op ran back to the layer and the line that it was traced from."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfleak.recording.events import raw

# Grappler's memory optimizer gives these prefixes to an activation that it swaps or recomputes:
# https://github.com/tensorflow/tensorflow/blob/v2.15.0/tensorflow/core/grappler/optimizers/memory_optimizer.cc
_MOVED_ACTIVATION = re.compile(r"swap_(in|out)_|Recomputed/")
# A traced name may begin after one of these, which inlining and Grappler put in front.
_ADDED_SCOPE = re.compile(r"\w*PartitionedCall\w*|_\d+|ArithmeticOptimizer|ConstantFolding")
# A gradient op has the name of its forward op with these added. See `_GradientsHelper` in
# https://github.com/tensorflow/tensorflow/blob/v2.15.0/tensorflow/python/ops/gradients_util.py
_GRADIENT_MARKS = re.compile(
    r"(?:^|(?<=/))(?:gradient_tape|gradients)(?:_\d+)?/|_grad(?:_\d+)?(?=/)"
)


class OpOrigin(NamedTuple):
    purpose: str | None = None  # as in `raw.Tally`
    layer: str | None = None
    place: int | None = None  # an index into `Tallies.places`


_Graph = dict[str, OpOrigin]


class OpOrigins:
    """Looks up op names in the graphs of one Tallies event."""

    def __init__(self, tallies: raw.Tallies) -> None:
        self._graphs = [_by_name(graph) for graph in tallies.graphs]
        self._graphs_by_caller = {
            caller.place: [self._graphs[number] for number in caller.graphs]
            for caller in tallies.callers
        }

    def find(self, name: str, caller: int | None) -> OpOrigin | None:
        """Return the origin of an op that ran while the user's code was at the line `caller`."""
        moved = _MOVED_ACTIVATION.match(name)
        if moved:  # it is named after the op that will want it back
            origin = self.find(name[moved.end() :], caller)
            return origin._replace(purpose=None) if origin else None
        origin = self._look_up(name, caller)
        if origin and origin.purpose != "gradient":
            return origin
        forward_name = _GRADIENT_MARKS.sub("", name)
        if forward_name == name:
            return origin
        # Its own last part is the op that computes the gradient, which may be a forward op's name.
        forward = self._look_up(forward_name.rpartition("/")[0], caller)
        return (forward or origin or OpOrigin())._replace(purpose="gradient")

    def _look_up(self, name: str, caller: int | None) -> OpOrigin | None:
        """Return the origin of the longest traced name that this one can have come from.

        Two graphs can have ops of the same name, and an eager op is called by its type. So a graph
        that the caller does not run counts only for a name that has a scope.
        """
        own_graphs = self._graphs_by_caller.get(caller, [])
        for candidate in _traced_names(name):
            origin = _agreed_origin(own_graphs, candidate)
            if origin is None and "/" in candidate:
                origin = _agreed_origin(self._graphs, candidate)
            if origin:
                return origin
        return None


def _by_name(graph: list[raw.TracedOps]) -> _Graph:
    origins = {}
    for ops in graph:
        origins.update(dict.fromkeys(ops.names, OpOrigin(ops.purpose, ops.layer, ops.place)))
    return origins


def _traced_names(name: str) -> Iterator[str]:
    """Yield the names that an op may have had when it was traced, longest first.

    Inlining puts the caller's name in front, and Grappler adds to the end.
    """
    yield name
    words = [word.partition("-")[0] or word for word in name.split("/")]
    starts = [0]
    for position, word in enumerate(words):
        if _ADDED_SCOPE.fullmatch(word):
            starts.append(position + 1)
    for end in range(len(words), 0, -1):
        for start in starts:
            if start < end:
                yield "/".join(words[start:end])


def _agreed_origin(graphs: Sequence[_Graph], name: str) -> OpOrigin | None:
    """Return as much of an op's origin as these graphs agree on, or None if none has the op."""
    origins = [graph[name] for graph in graphs if name in graph]
    if not origins:
        return None
    purposes, layers, places = map(set, zip(*origins, strict=True))
    return OpOrigin(
        purposes.pop() if len(purposes) == 1 else None,
        layers.pop() if len(layers) == 1 else None,
        places.pop() if len(places) == 1 else None,
    )
