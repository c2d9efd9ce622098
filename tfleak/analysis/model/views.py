"""Works out what the views in a tf.data stage keep alive, now and once the stage is full.

A view is a slice that shares the buffer of a larger tensor, its parent. A parent is freed only
when its last view is.

A parent is charged to one stage, however many have its views: a cache, or else the longest queue.
A window or a batch takes it from a `prefetch`, but not from a shuffle.

The plateau goes by one typical number of views for each parent. In a simulation with half of the
frames from episodes of 10, and half from episodes of 300, it was 19% too high.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfleak.analysis.model.dataset_sizes import Capacity, ExactSizes
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.recording.events import ENDLESS, Holding, Node
from tfleak.recording.events.holders import Views
from tfleak.recording.events.pipelines import SHUFFLES

# Parents are worth modelling once they have been this share of a stage's peak.
_NOTABLE_SHARE = 0.25
# After ln(views) turnovers and this many more, all but e**-10 of the parents have been freed.
_SETTLING_TURNOVERS = 10
_INTEGRATION_STEPS = 200


@dataclass(frozen=True)
class ViewUsage:
    """The views that one stage has kept, and their parents."""

    totals: Views  # the latest
    at_peak: Views  # from the sample at which the parents took the most memory
    bytes_at_peak: int  # all that the stage held at that sample
    makers: Sequence[int]  # the holders that made the views, the most recent first
    element_bytes: int  # the mean size of an element, with only the views' own bytes
    elements_received: Series
    elements_held: Series

    @property
    def parent_size(self) -> float:
        """Return the mean size of the parents that were pinned at the peak."""
        return self.at_peak.pinned_bytes / self.at_peak.pinned

    @property
    def bytes_per_element(self) -> float:
        """Return what an element costs while all the views of its parents are kept together."""
        return self._parent_bytes_per_element + self._copied_bytes_per_element

    @property
    def _parent_bytes_per_element(self) -> float:
        return self.totals.parent_bytes / self.totals.elements

    @property
    def _copied_bytes_per_element(self) -> float:
        """Return the part of an element that is not views, such as its scalars."""
        return max(self.element_bytes - self.totals.view_bytes / self.totals.elements, 0)

    @property
    def views_per_parent(self) -> float:
        """Return how many elements share a parent, giving more weight to larger parents."""
        return max(self.totals.parent_bytes_by_view / self.totals.parent_bytes, 1)

    def bytes_in_shuffle(self, buffer_size: int, drawn: float = math.inf) -> float:
        """Return what a full shuffle holds after it has handed on `drawn` elements."""
        # If a parent's views fill much of the buffer, some leave before the last one arrives.
        together = buffer_size * -math.expm1(-self.views_per_parent / buffer_size)
        factor = _pinning_factor(max(together, 1), drawn / buffer_size)
        parents = factor * self._parent_bytes_per_element
        return buffer_size * (parents + self._copied_bytes_per_element)

    def with_parents(
        self, capacity: Capacity | None, node: Node, sizes: ExactSizes
    ) -> Capacity | None:
        """Return a buffer's capacity, with the parents that its elements will keep."""
        if capacity is None or not capacity.elements:
            return capacity
        if node.op not in SHUFFLES:
            return replace(capacity, bytes=round(capacity.elements * self.bytes_per_element))
        drawn = draws_while_full(node, capacity.elements, sizes)
        return replace(capacity, bytes=round(self.bytes_in_shuffle(capacity.elements, drawn)))


def find_views(changes: Sequence[tuple[int, Holding]], timeline: Timeline) -> ViewUsage | None:
    """Return the views of one holder, or None unless their parents were much of its memory."""
    readings = [(holding.views, holding.bytes) for _, holding in changes if holding.views]
    if not readings:
        return None
    at_peak, bytes_at_peak = max(readings, key=lambda reading: reading[0].pinned_bytes)
    peak = max(holding.bytes for _, holding in changes)
    totals, _ = readings[-1]
    if not (at_peak.pinned and totals.elements and totals.parent_bytes):
        return None
    if at_peak.pinned_bytes < _NOTABLE_SHARE * peak:
        return None
    _, latest = changes[-1]
    return ViewUsage(
        totals=totals,
        at_peak=at_peak,
        bytes_at_peak=bytes_at_peak,
        makers=list(dict.fromkeys(views.maker for views, _ in reversed(readings))),
        element_bytes=latest.element_bytes or 0,
        elements_received=timeline.to_series(changes, _elements_received),
        elements_held=timeline.to_series(changes, lambda holding: holding.elements or 0),
    )


def _elements_received(holding: Holding) -> int:
    return holding.views.elements if holding.views else 0


def draws_while_full(shuffle: Node, buffer_size: int, sizes: ExactSizes) -> float:
    """Return how many elements a shuffle hands on before its input ends, or infinity if unknown."""
    inputs = sizes.topology.inputs(shuffle)
    length = sizes.cardinality(inputs[0]) if inputs else None
    if length is None or length == ENDLESS:
        return math.inf
    return max(length - buffer_size, 0)


def _pinning_factor(views: float, turnovers: float) -> float:
    """Return how many times more parents a shuffle keeps than it did when it had just filled.

    A turnover is as many draws as the buffer has elements. An element is still there after t of
    them with probability e**-t, and a parent is if any of its `views` is. The result counts the
    parents left from the first filling, and those of every later moment. It rises from 1 to
    1 + 1/2 + ... + 1/views.
    """

    def survival(age: float) -> float:
        return 1 - math.pow(-math.expm1(-age), views)

    turnovers = min(turnovers, math.log(views) + _SETTLING_TURNOVERS)
    step = turnovers / _INTEGRATION_STEPS
    later = sum(survival((index + 0.5) * step) for index in range(_INTEGRATION_STEPS)) * step
    return survival(turnovers) + later
