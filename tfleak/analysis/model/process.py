"""Collects everything that is known about one watched process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.model.activities import RepeatedCall, find_repeated_calls
from tfleak.analysis.model.api import ApiNames
from tfleak.analysis.model.counters import Counters
from tfleak.analysis.model.dataset_sizes import ExactSizes, LikelySizes
from tfleak.analysis.model.keepers import Heap
from tfleak.analysis.model.libraries import innermost_location
from tfleak.analysis.model.lines import AllocationStacks, LocationFormatter, find_stacks
from tfleak.analysis.model.phases import Phase
from tfleak.analysis.model.stages import measured_inputs
from tfleak.analysis.model.timeline import Timeline
from tfleak.analysis.model.topology import Topology
from tfleak.analysis.policy import Policy
from tfleak.recording.events import (
    Call,
    Exit,
    Flow,
    Keeper,
    Launch,
    NativeStacks,
    Node,
    Pool,
    Setting,
    Symbol,
    TensorFlow,
)
from tfleak.recording.streams import Stream

# A graph may be extended once after its first run, as for a saver. With this many sizes, it grows.
_MIN_GRAPH_SIZES = 3
# A pair, such as a model and its best copy, is not a collection that accumulates.
_MIN_ITEMS = 3


def was_injected(launch: Launch | None) -> bool:
    return bool(launch and launch.injected_after)


@dataclass(frozen=True, eq=False)
class Process:
    """One watched process: its timeline, phases, datasets, keepers and environment.

    A process is either a lead, which is judged by its own steps, or a worker of a lead, such as a
    data loader.
    """

    stream: Stream
    timeline: Timeline
    counters: Counters
    phases: Sequence[Phase]
    locations: LocationFormatter
    launch: Launch | None
    policy: Policy
    inherited: Mapping[int, float]  # by line id, the bytes that it was forked with
    lead: "Process | None" = None  # for a worker, the process whose steps it is judged by
    symbols: Sequence[Symbol] = ()

    @property
    def pid(self) -> int:
        return self.stream.opened.pid

    @property
    def has_agent(self) -> bool:
        return self.stream.opened.role == "agent"

    @property
    def is_injected(self) -> bool:
        """Return whether the agent was injected late, and so knows nothing of older memory."""
        return was_injected(self.launch)

    @property
    def has_exited(self) -> bool:
        return bool(self.timeline.indexed(Exit))

    @cached_property
    def settings(self) -> dict[str, str]:
        return {setting.name: setting.value for setting in self.timeline.all(Setting)}

    @cached_property
    def rank(self) -> int | None:
        own = self.settings.get("rank", "")
        if own.isdecimal():
            return int(own)
        return self.launch.rank if self.launch else None

    @cached_property
    def tensorflow(self) -> TensorFlow | None:
        return next(reversed(self.timeline.all(TensorFlow)), None)

    @property
    def has_keras_3(self) -> bool:
        versions = self.settings
        return "tf_keras" not in versions and not versions.get("keras", "2.").startswith("2.")

    @property
    def api(self) -> ApiNames:
        return ApiNames(self.tensorflow.version if self.tensorflow else None, self.has_keras_3)

    @property
    def malloc(self) -> str:
        """Return the name of the library that provides the process's malloc."""
        return self.tensorflow.malloc if self.tensorflow else self.settings.get("malloc", "")

    @cached_property
    def environment(self) -> dict[str, str]:
        """Return the recorded environment variables. Those at TensorFlow's import win."""
        environment: dict[str, str] = {}
        for event in (self.launch, self.tensorflow):
            if event:
                environment.update(event.environment.items())
        return environment

    @cached_property
    def gpu_count(self) -> int:
        """Return the number of GPUs that the process uses."""
        return len({pool.device for pool in self.timeline.all(Pool) if pool.live})

    @property
    def has_ledger(self) -> bool:
        """Return whether the ledger measures the process's stages."""
        return bool(self.tensorflow and self.tensorflow.ledger)

    @cached_property
    def graph_grows(self) -> bool:
        """Return whether the TF1 graph kept changing size after a Session first ran it."""
        return len(set(self.timeline.graph_nodes)) >= _MIN_GRAPH_SIZES

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.stream)

    @cached_property
    def input_sizes(self) -> dict[int, int]:
        """Map each dataset's node id to the mean size of the elements that it received."""
        return measured_inputs(self.topology, self.timeline)

    @cached_property
    def exact_sizes(self) -> ExactSizes:
        """Return the sizes of datasets that follow from their shapes and arguments."""
        return ExactSizes(self.topology, self.input_sizes)

    @cached_property
    def likely_sizes(self) -> LikelySizes:
        """Return `exact_sizes`, with estimates for the lengths that are unknown there."""
        flow = next(reversed(self.timeline.all(Flow)), Flow({}))
        return LikelySizes(self.topology, self.input_sizes, flow)

    @cached_property
    def repeated_calls(self) -> list[RepeatedCall]:
        return find_repeated_calls(self.timeline)

    @cached_property
    def heap(self) -> Heap:
        return Heap(self.timeline)

    def keeper_of(self, subjects: set[int]) -> Keeper | None:
        """Return the user's collection that keeps several of these objects alive, if any does.

        `subjects` has the ids of activities, datasets or iterators, whose instances the agent
        counts.
        """
        found = self.heap.keeper_of(subjects)
        return found if found and (found.items or 0) >= _MIN_ITEMS else None

    @cached_property
    def stacks(self) -> dict[int, AllocationStacks]:
        """Map each line id to the native stacks under which its memory was allocated."""
        return find_stacks(self.timeline.all(NativeStacks), self.symbols)

    def call_of(self, node: Node) -> Call:
        return self.topology.stages[node.stage].call

    def mention(self, node: Node) -> str:
        """Return a node's name and place for use in a sentence: "`map` at train.py:12"."""
        call = self.call_of(node)
        if in_library := innermost_location(call):
            return f"`{call.name}` at {in_library}"
        return f"`{call.library_call or call.name}` at {self.locations.of_call(call)}"
