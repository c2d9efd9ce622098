"""Records what each device's peak was made of, whenever the peak has risen enough."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import Ledger
from tfleak.agent.ledger.peaks import Label, Moment, ShortageReading
from tfleak.agent.peaks.layers import Layers, VariableGroup
from tfleak.agent.peaks.ops import Ops
from tfleak.agent.peaks.repeated_ops import RepeatedOpCounter
from tfleak.agent.peaks.tallies import TallyRecorder
from tfleak.agent.peaks.tracking import MarkedFunctions
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Event, LayerTraits, Peak, Sample, Shortage

_HOST = 0  # the ledger's number for it
_SMALLEST_PEAK = 1 << 20
# Reading a peak takes milliseconds, and a leak makes a new one at every step. So a small rise is
# recorded only after a wait, which grows with the run.
_SMALL_RISE, _URGENT_RISE = 1.01, 1.5
_SHORTEST_WAIT, _WAIT_PER_SECOND_RUN = 1.0, 0.1
_WARM_UP_STEPS = 2
_MAX_SHORTAGES = 20


@dataclass
class _DevicePeak:
    level: int = 0
    step: int = 0  # by which that level was reached
    is_new: bool = False  # it was reached since the last sample
    recorded_level: int = 0
    lowered_to: int = 0  # if not 0, the ledger takes a moment above this for a new peak
    next_due: float = 0


class PeakWatcher:
    """Writes each Peak and Shortage without its parts, followed by the Tallies that give them."""

    def __init__(self, journal: Journal, ledger: Ledger, accounts: Accounts) -> None:
        self._catch_errors = journal.catch_errors
        self._ledger = ledger
        self._accounts = accounts
        self._marked = MarkedFunctions(ledger.peaks)
        self._layers = Layers()
        self._variables = VariableGroup(self._layers, self._marked)
        self.ops = Ops(self._layers, self._marked)
        self._repeated_ops = RepeatedOpCounter(journal)
        self._registries = (self._layers, self._variables, self.ops)
        self._hooked_layer_classes: list[type] = []
        self._peaks: dict[int, _DevicePeak] = {}
        self._began = 0.0
        self._shortages = 0
        self._recorded_traits: frozenset[str] | None = None

    def attach(self) -> None:
        """Hook the creation of TensorFlow's ops and variables."""
        self._marked.mark_tensorflow()
        graph = hooks.find("framework.ops", "Graph")
        for listener in (self.ops.on_op_added, self._repeated_ops.on_op_added):
            hooks.before_call(graph, "_create_op_helper", self._catch_errors(listener), "op")
        on_variable = self._catch_errors(self._variable_constructed)
        resource_variable = hooks.find("ops.resource_variable_ops", "BaseResourceVariable")
        hooks.after_call(resource_variable, "__init__", on_variable)
        for module in ("ops.ref_variable", "ops.variables"):
            ref_variable = hooks.find(module, "RefVariable")
            if ref_variable:
                hooks.after_call(ref_variable, "_init_from_args", on_variable)
                break

    def _variable_constructed(self, variable: Any) -> None:
        if type(variable).__name__ == "_UnreadVariable":  # every assignment returns one
            self._ledger.deferred_calls.defer_repeats(lambda _: None)
        else:
            self._variables.on_constructed(variable)

    def watch_keras(self, module: ModuleType) -> None:
        """Hook the creation of layers, if this module defines a Keras `Layer` class."""
        layer: Any = vars(module).get("Layer")
        is_defined_here = getattr(layer, "__module__", "") == module.__name__
        if is_defined_here and layer not in self._hooked_layer_classes:
            self._hooked_layer_classes.append(layer)
            self._marked.mark_layer(layer)
            hooks.after_call(layer, "__init__", self._catch_errors(self._layers.on_constructed))

    def events(self, sample: Sample, is_last: bool) -> list[Event]:
        """Fill in the sample's `live_peak`, and return the events that are due."""
        events = self._repeated_ops.events()
        traits = self._layers.traits
        if traits is not None and traits != self._recorded_traits:
            self._recorded_traits = traits
            events.append(LayerTraits(sorted(traits)))
        if self._ledger.hooked and not self._accounts.forked:
            events += self._peaks_and_shortage(sample, is_last)
        for registry in self._registries:
            registry.forget_dead()
        return events

    def _peaks_and_shortage(self, sample: Sample, is_last: bool) -> list[Event]:
        events: list[Event] = []
        self._began = self._began or sample.time
        sample.live_peak = self._ledger.peaks.recent(_HOST)
        shortage = self._ledger.pools.shortage()
        if shortage:
            events += self._shortage_events(shortage)
        will_forget = any(registry.dead() for registry in self._registries)
        is_last_chance = is_last or bool(shortage) or will_forget
        for device, name in ((_HOST, "host"), *self._accounts.device_names.items()):
            if self._check_due(device, sample, is_last_chance):
                events += self._peak_events(device, name)
        return events

    def _check_due(self, device: int, sample: Sample, is_last_chance: bool) -> bool:
        """Bring a device's peak up to date, and return whether it must be recorded now."""
        peak = self._peaks.setdefault(device, _DevicePeak())
        level = self._ledger.peaks.highest(device)
        peak.is_new = level > peak.level
        if peak.is_new:
            peak.level, peak.step = level, sample.steps
        has_waited = is_last_chance or sample.time >= peak.next_due
        least_rise = _SMALL_RISE if has_waited else _URGENT_RISE
        has_risen = level >= max(peak.recorded_level * least_rise, _SMALLEST_PEAK)
        replaces_warm_up = has_waited and level > peak.lowered_to > 0
        if not (has_risen or replaces_warm_up):
            return False
        wait = max(_SHORTEST_WAIT, _WAIT_PER_SECOND_RUN * (sample.time - self._began))
        peak.next_due = sample.time + wait
        peak.recorded_level = max(level, peak.recorded_level)
        # A step's moment says more than one of warming up, so one that is as full may replace it.
        is_warming_up = has_risen and sample.steps <= _WARM_UP_STEPS
        peak.lowered_to = int(level / _SMALL_RISE) if is_warming_up else 0
        return True

    def _peak_events(self, device: int, name: str) -> list[Event]:
        peak = self._peaks[device]
        tallies = self._tallies(name, self._ledger.peaks.moment(device), None, peak.is_new)
        if peak.lowered_to:
            self._ledger.peaks.lower(device, peak.level, peak.lowered_to)
            peak.level = peak.lowered_to
        return [Peak(name, peak.step, [], []), tallies]

    def _shortage_events(self, reading: ShortageReading) -> list[Event]:
        self._shortages += 1
        if self._shortages > _MAX_SHORTAGES:
            return []
        request = reading.request
        shortage = Shortage(
            device=self._accounts.device_names.get(request.device, "host"),
            requested=request.size,
            live=reading.live_bytes or reading.moment.bytes,
            limit=reading.limit or None,
            line=self._accounts.holder_id_of(request.holder) if request.holder else None,
            holders={},
            reserved=reading.reserved or None,
        )
        return [shortage, self._tallies(shortage.device, reading.moment, request, is_new=True)]

    def _tallies(self, device: str, moment: Moment, request: Label | None, is_new: bool) -> Event:
        """Return the Tallies of a moment, which `is_new` if it came since the last sample."""
        present = [found for found in self._variables.living() if found.device in (None, device)]
        dead = [found for found in self._variables.dead() if found.device in (None, device)]
        if not is_new:  # those that have died since the last sample were there at that moment
            present, dead = present + dead, []
        recorder = TallyRecorder(self._ledger, self._accounts, self._layers, self.ops)
        return recorder.record(device, moment, request, present, dead)
