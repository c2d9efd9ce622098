"""Copies the ledger's tallies of one moment, with the facts that `resolve` needs to name them."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import Iterable

from tfleak.agent.ledger import peaks
from tfleak.agent.ledger.library import FIRST_LINE, OTHER_STAGES, POOL_BOOKKEEPING, Ledger
from tfleak.agent.peaks.layers import Layers, Variable
from tfleak.agent.peaks.ops import Graph, Ops, Origin
from tfleak.agent.peaks.tracking import Place
from tfleak.agent.python import frames
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.tensorflow.hooks import find
from tfleak.recording.events import Frame, LargeAllocation, UserText, raw

_PURPOSES = {
    peaks.LAYER: "layer", peaks.GRADIENT: "gradient", peaks.OPTIMIZER: "optimizer",
    peaks.INITIAL_VALUE: "initial-value", peaks.OPTIMIZER_STATE: "optimizer-state",
    peaks.ELEMENT: "element", peaks.NOT_A_TENSOR: "not-a-tensor",
}  # fmt: skip
# Smaller variables than the largest this many lose their layer's name, so that they can be counted
# together. A job that builds models in a loop has tens of thousands.
_MAX_NAMED_VARIABLES = 1000
# A tally with less than this share of its moment is not worth the frames of its origin.
_LEAST_SHARE_WITH_ORIGIN = 0.05


class TallyRecorder:
    """Builds one Tallies event."""

    def __init__(self, ledger: Ledger, accounts: Accounts, layers: Layers, ops: Ops) -> None:
        self._ledger = ledger
        self._accounts = accounts
        self._layers = layers
        self._ops = ops
        self._places: dict[Place, int] = {}  # the index of each in the event's `places`
        self._callers: dict[int, Place | None] = {}  # by account

    def record(
        self,
        device: str,
        moment: peaks.Moment,
        request: peaks.Label | None,
        present: list[Variable],
        doubtful: list[Variable],
    ) -> raw.Tallies:
        """Return the event. The `doubtful` variables may have died before the moment."""
        tallies = [self._tally(part.label, part.bytes) for part in moment.parts[: moment.count]]
        self._add_largest_allocations(tallies, moment)
        event = raw.Tallies(device, moment.bytes, tallies, self._ops.uses_xla)
        if request:
            event.request = self._tally(request, request.size)
            tallies = [*tallies, event.request]
        event.variables = self._variables(present, False) + self._variables(doubtful, True)
        event.xla_plans = self._xla_plans(tallies)
        self._add_graphs(event, [*(tally.op or "" for tally in tallies), *event.xla_plans])
        event.places = [frames.describe(file, line, "") for file, line in self._places]
        return event

    def _add_largest_allocations(self, tallies: list[raw.Tally], moment: peaks.Moment) -> None:
        """Give each large tally the libraries' frames under which it was allocated."""
        least_bytes = max(_LEAST_SHARE_WITH_ORIGIN * moment.bytes, peaks.LEAST_WITH_ORIGIN)
        for position, tally in enumerate(tallies):
            if tally.bytes < least_bytes:
                continue
            origin = self._ledger.peaks.origin(moment.parts[position].label)
            # A block that is larger than the whole tally was part of an earlier peak.
            if origin is None or origin.label.size > tally.bytes:
                continue
            path = [
                Frame(UserText(frame.file), frame.line, UserText(frame.function), UserText(""))
                for frame in origin.frames[: origin.depth]
                if frames.installed_package(frame.file)
            ]
            tally.largest = LargeAllocation(origin.label.size, path)

    def _index(self, place: Place | None) -> int | None:
        if place is None:
            return None
        return self._places.setdefault(place, len(self._places))

    def _tally(self, label: peaks.Label, held: int) -> raw.Tally:
        if label.holder == POOL_BOOKKEEPING:
            return raw.Tally(held, 0, purpose="rounding")
        tally = raw.Tally(held, label.size, dtype=_dtype_name(label.dtype))
        tally.op = label.op.decode("utf-8", "replace") or None
        if label.rank >= 0:
            tally.shape = label.dimensions[: label.rank]
        if OTHER_STAGES <= label.holder < FIRST_LINE:
            tally.stage = self._accounts.holder_id_of(label.holder)
            return tally
        tally.purpose = _PURPOSES.get(label.purpose)
        tally.caller = self._index(self._caller(label.holder))
        if label.shaped_later:
            tally.shaped_later = True
        layer = self._layers.get_by_address(label.layer)
        if layer:
            tally.layer = layer.name
            if label.layer_is_inner:
                tally.place = self._index(layer.place)
        return tally

    def _caller(self, account_id: int) -> Place | None:
        """Return the innermost line of an account."""
        if account_id not in self._callers:
            path = self._ledger.path_of(account_id) if account_id >= FIRST_LINE else []
            self._callers[account_id] = (frames.absolute(path[0][0]), path[0][1]) if path else None
        return self._callers[account_id]

    def _variables(self, variables: list[Variable], is_doubtful: bool) -> list[raw.VariableTally]:
        counts: Counter[Variable] = Counter()
        for rank, variable in enumerate(sorted(variables, key=lambda variable: -variable.size)):
            if rank >= _MAX_NAMED_VARIABLES:
                variable = variable._replace(layer=None)
            counts[variable] += 1
        return [
            raw.VariableTally(
                count=count,
                role="optimizer" if variable.is_optimizers else "weights",
                size=variable.size,
                shape=list(variable.shape),
                dtype=_dtype_name(variable.dtype),
                layer=variable.layer,
                place=self._index(variable.place),
                made_at=self._index(variable.made_at),
                is_doubtful=is_doubtful or None,
            )
            for variable, count in counts.items()
        ]

    def _xla_plans(self, tallies: list[raw.Tally]) -> list[str]:
        """Return XLA's latest plan for each size of block among the tallies."""
        sizes = {tally.size for tally in tallies if tally.shape is None}
        plans = []
        for age in itertools.count():
            plan = self._ledger.peaks.xla_plan(age)
            if not plan:
                break
            planned = {size for size in sizes if raw.is_plan_for(plan, size)}
            if planned:
                plans.append(plan)
                sizes -= planned
        return plans

    def _add_graphs(self, event: raw.Tallies, texts: list[str]) -> None:
        """Add the traced ops that these op names and plans may refer to, and who runs them."""
        vocabulary = _Vocabulary(texts)
        run_from = {place: self._ops.graphs_run_from(place) for place in self._callers.values()}
        graphs = itertools.chain(self._ops.recent_graphs(), *run_from.values())
        numbers: dict[Graph, int] = {}
        by_contents: dict[tuple[tuple[str, Origin], ...], int] = {}  # retraces are all alike
        for graph in dict.fromkeys(graphs):
            origins = list(graph.origins.items())
            contents = tuple(entry for entry in origins if vocabulary.covers(entry[0]))
            if not contents:
                continue
            if contents not in by_contents:
                by_contents[contents] = len(event.graphs)
                event.graphs.append(self._group_by_origin(contents))
            numbers[graph] = by_contents[contents]
        for place, own in run_from.items():
            recorded = sorted({numbers[graph] for graph in own if graph in numbers})
            if recorded:
                event.callers.append(raw.GraphCaller(self._index(place), recorded))

    def _group_by_origin(self, origins: Iterable[tuple[str, Origin]]) -> list[raw.TracedOps]:
        names: dict[Origin, list[str]] = {}
        for name, origin in origins:
            names.setdefault(origin, []).append(name)
        return [
            raw.TracedOps(ops, _PURPOSES.get(purpose), layer, self._index(place))
            for (purpose, layer, place), ops in names.items()
        ]


class _Vocabulary:
    """Says whether an op's traced name can be part of any name under which an op has run.

    TensorFlow adds prefixes and suffixes to a name, but keeps the words between its slashes.
    """

    def __init__(self, texts: list[str]) -> None:
        self._text = " ".join(set(re.split(r'[/"\s]', " ".join(texts))))
        self._has_word: dict[str, bool] = {}

    def covers(self, name: str) -> bool:
        for word in name.split("/"):
            if word not in self._has_word:
                self._has_word[word] = word in self._text
            if not self._has_word[word]:
                return False
        return True


def _dtype_name(number: int) -> str | None:
    name: str | None = find("framework.dtypes", "_TYPE_TO_STRING").get(number)
    return name
