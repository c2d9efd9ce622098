"""Writes what each device's peak was made of, whenever the peak has risen enough."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import Ledger
from tfleak.agent.ledger.peaks import Moment, ShortageReading
from tfleak.agent.peaks.found import Found
from tfleak.agent.peaks.layers import Layers, Place
from tfleak.agent.peaks.marks import Marks
from tfleak.agent.peaks.ops import Ops
from tfleak.agent.peaks.parts import Reader
from tfleak.agent.peaks.weights import Variable, Weights
from tfleak.agent.python import frames
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Event, LayerTraits, Part, Peak, Sample, Shortage, UserText

_SMALLEST_PEAK = 1 << 20
# Reading a peak takes milliseconds, and a leak makes a new one at every step.
_LEAST_RISE, _URGENT_RISE = 1.01, 1.5
_SHORTEST_WAIT, _WAIT_PER_AGE = 1.0, 0.1
_WARM_UP_STEPS = 2
_MOST_PARTS, _MOST_SHORTAGES = 250, 20


@dataclass
class _Progress:
    level: int = 0
    step: int = 0  # by which that was reached
    is_new: bool = False  # since the last sample
    written: int = 0
    lowered_to: int = 0
    next_due: float = 0


class PeakWatcher:
    def __init__(self, journal: Journal, ledger: Ledger, accounts: Accounts) -> None:
        self._guard = journal.guard
        self._ledger = ledger
        self._accounts = accounts
        self._marks = Marks(ledger.peaks)
        self._layers = Layers()
        self._weights = Weights(self._layers, self._marks)
        self.ops = Ops(self._layers, self._marks)
        self._layer_types: list[type] = []
        self._progress: dict[int, _Progress] = {}
        self._began = 0.0
        self._shortages = 0
        self._written_traits: frozenset[str] | None = None

    def attach(self) -> None:
        self._marks.mark_tensorflow()
        graph = hooks.find("framework.ops", "Graph")
        hooks.before_call(graph, "_create_op_helper", self._guard(self.ops.added), "op")
        made = self._guard(self._weights.made)
        base = hooks.find("ops.resource_variable_ops", "BaseResourceVariable")
        hooks.after_call(base, "__init__", made)
        for module in ("ops.ref_variable", "ops.variables"):
            if hooks.find(module, "RefVariable"):
                hooks.after_call(hooks.find(module, "RefVariable"), "_init_from_args", made)
                break

    def watch_keras(self, module: ModuleType) -> None:
        layer: Any = vars(module).get("Layer")
        if getattr(layer, "__module__", "") == module.__name__ and layer not in self._layer_types:
            self._layer_types.append(layer)
            self._marks.mark_layer(layer)
            hooks.after_call(layer, "__init__", self._guard(self._layers.made))

    def events(self, sample: Sample, is_last: bool) -> list[Event]:
        registers = (self._layers, self._weights, self.ops)
        events: list[Event] = []
        traits = self._layers.traits
        if traits is not None and traits != self._written_traits:
            self._written_traits = traits
            events.append(LayerTraits(sorted(traits)))
        if self._ledger.hooked and not self._accounts.forked:
            self._began = self._began or sample.time
            sample.live_peak = self._ledger.peaks.recent(0)
            shortage = self._ledger.pools.shortage()
            events += self._shortage(shortage) if shortage else ()
            is_last_chance = is_last or bool(shortage) or any(r.gone() for r in registers)
            for device, name in ((0, "host"), *self._accounts.device_names.items()):
                if self._is_due(device, sample, is_last_chance):
                    events.append(self._peak(device, name))
        for register in registers:
            register.forget_the_gone()
        return events

    def _is_due(self, device: int, sample: Sample, is_last_chance: bool) -> bool:
        progress = self._progress.setdefault(device, _Progress())
        level = self._ledger.peaks.highest(device)
        progress.is_new = level > progress.level
        if progress.is_new:
            progress.level, progress.step = level, sample.steps
        is_time = is_last_chance or sample.time >= progress.next_due
        rise = _LEAST_RISE if is_time else _URGENT_RISE
        has_risen = level >= max(progress.written * rise, _SMALLEST_PEAK)
        if not has_risen and not (is_time and level > progress.lowered_to > 0):
            return False
        age = sample.time - self._began
        progress.next_due = sample.time + max(_SHORTEST_WAIT, _WAIT_PER_AGE * age)
        progress.written, progress.lowered_to = max(level, progress.written), 0
        # A step's moment says more than one of warming up, so one that is as full may replace it.
        if has_risen and sample.steps <= _WARM_UP_STEPS:
            progress.lowered_to = int(level / _LEAST_RISE)
        return True

    def _peak(self, device: int, name: str) -> Peak:
        progress = self._progress[device]
        peak = Peak(name, progress.step, [], [])
        self._fill(peak, self._ledger.peaks.moment(device), progress.is_new)
        if progress.lowered_to:
            self._ledger.peaks.lower(device, progress.level, progress.lowered_to)
            progress.level = progress.lowered_to
        return peak

    def _shortage(self, found: ShortageReading) -> list[Event]:
        self._shortages += 1
        if self._shortages > _MOST_SHORTAGES:
            return []
        request = found.request
        shortage = Shortage(
            self._accounts.device_names.get(request.device, "host"),
            request.size,
            found.live_bytes or found.moment.bytes,
            found.limit or None,
            self._accounts.holder_of(request.holder) if request.holder else None,
            {},
            found.reserved or None,
        )
        live = self._fill(shortage, found.moment, is_new=True)
        asked = Reader(self._ledger, self._layers, self.ops).request(request, live)
        shortage.request = self._parts(asked, shortage)
        return [shortage]

    def _fill(self, event: Peak | Shortage, moment: Moment, is_new: bool) -> list[Found]:
        def here(variables: list[Variable]) -> list[Variable]:
            return [each for each in variables if each.device in (None, event.device)]

        reader = Reader(self._ledger, self._layers, self.ops)
        living, gone = here(self._weights.living()), here(self._weights.gone())
        # Those that have gone since the last sample were there at any moment before it.
        found = reader.parts(moment, *((living, gone) if is_new else (living + gone, [])))
        event.parts = self._parts(found, event)
        return found

    def _parts(self, found: list[Found], event: Peak | Shortage) -> list[Part]:
        """Largest first. The smallest are known only by their role."""
        ranked = _joined(found)
        rest = (Found(each.bytes, each.role, kind="rest") for each in ranked[_MOST_PARTS:])
        return [
            Part(
                each.bytes,
                each.role,
                each.bytes // each.size if each.size else None,
                UserText(each.layer) if each.layer else None,
                UserText(each.op) if each.op else None,
                None if each.shape is None else list(each.shape),
                each.dtype,
                _number_of(each.place, event),
                self._accounts.holder_of(each.stage) if each.stage else None,
                each.kind,
            )
            for each in (*ranked[:_MOST_PARTS], *_joined(list(rest)))
        ]


def _joined(parts: list[Found]) -> list[Found]:
    """Like tensors of one layer and role are one, under the op that made the most of them."""
    alike: dict[Hashable, Found] = {}
    for part in sorted(parts, key=lambda part: -part.bytes):
        line = part.place and (frames.absolute(part.place[0]), part.place[1])
        tensor = (part.size, part.shape, part.dtype, part.kind)
        key = (part.role, part.layer, line, part.stage, tensor)
        alike.setdefault(key, replace(part, bytes=0)).bytes += part.bytes
    return sorted(alike.values(), key=lambda part: -part.bytes)


def _number_of(place: Place | None, event: Peak | Shortage) -> int | None:
    if place is None:
        return None
    line = (frames.absolute(place[0]), place[1])
    known = [(frame.file, frame.line) for frame in event.frames]
    if line not in known:
        event.frames.append(frames.describe(*line, ""))
    return [*known, line].index(line)
