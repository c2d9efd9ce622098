"""Connects the stages in the source with those in the recording, and says what those depend on."""

import re
from collections.abc import Iterable
from enum import Enum

from tfleak.patches.candidate import Problem
from tfleak.patches.pipelines import dependencies, flow
from tfleak.patches.pipelines.flow import Link
from tfleak.patches.program import Program
from tfleak.recording.events import ENDLESS, Frame, Node, Stage
from tfleak.recording.events.pipelines import BATCHES, FILE_READERS, INTERLEAVES, MAPS, SOURCES
from tfleak.report.fixes import Site
from tfleak.source import uses
from tfleak.source.document import CannotEdit, Document


class State(Enum):
    """What a stage's elements can depend on, besides its input. Each value completes a sentence."""

    FILES = "reads files, which may change"
    RANDOM = "is random"
    VARIABLES = "uses a variable or a table that can change"
    PYTHON = "runs Python code, which may have state"
    PURE_PYTHON = "runs Python code, which may change its input in place"
    UNKNOWN_STAGE = "is not known to give the same elements in each pass"
    OTHER = "has state that tfleak does not understand"
    UNRECORDED = "was not recorded in enough detail to tell whether it has state"


# TensorFlow marks these ops as stateful, though they have no state of their own. What a call or a
# branch runs is listed beside it, and each dataset that a function builds is a node by itself.
_HARMLESS_OP = re.compile(
    r"StatefulPartitionedCall|If|While|Case|Assert|DeepCopy|Dummy\w+|\w+Dataset(V\d)?"
)
_STATE_OF_OP = (
    (re.compile(r"ReadFile|MatchingFiles"), State.FILES),
    # The state of these is in the op. A `tf.random.Generator` has its own in a variable.
    (re.compile(r"Random\w+|Multinomial|TruncatedNormal|SampleDistorted\w+"), State.RANDOM),
    (re.compile(r"\w*PyFunc\w*"), State.PYTHON),
    (re.compile(r"\w*Variable\w*|Resource\w+|Rng\w+|Stateful\w+|LookupTable\w+"), State.VARIABLES),
)
_TABLE_READ = re.compile(r"LookupTable(Find|Size)(V2)?")
_MUTABLE_TABLES = ("MutableHashTable", "DenseHashTable", "DynamicEmbedding")

_WITH_FUNCTIONS = (
    *MAPS, *INTERLEAVES, "FlatMap", "Filter", "MapAndBatch", "Scan", "TakeWhile", "GroupByWindow",
    "Generator",
)  # fmt: skip
# These give the same elements whenever their inputs do.
_PLAIN_OPS = (
    *SOURCES, *BATCHES, "Range", "Repeat", "Take", "Skip", "Shard", "Zip", "Concatenate", "Unbatch",
    "Prefetch", "Options", "Cache", "Window", "AssertCardinality", "Restructured", "CopyToDevice",
)  # fmt: skip
_RANDOM_OPS = ("Shuffle", "ShuffleAndRepeat", "GlobalShuffle", "Random", "DirectedInterleave")
_PLAIN_METHODS = ("batch", "padded_batch", "prefetch", "repeat", "take", "skip", "shard", "unbatch")


class Run:
    """The pipelines that the job built in the run in which a finding was made."""

    def __init__(self, problem: Problem) -> None:
        evidence = problem.analysis.evidence_for(problem.finding)
        if evidence is None:
            raise CannotEdit("the job's pipelines were not recorded")
        self.program: Program = problem.program
        self._process = evidence.process
        self.topology = evidence.process.topology

    @property
    def tensorflow_version(self) -> tuple[int, ...]:
        """Return the major and minor version, or () if they are unknown."""
        version = self._process.tensorflow.version if self._process.tensorflow else ""
        return tuple(map(int, re.findall(r"\d+", version)[:2]))

    def program_mentions(self, word: str) -> bool:
        return any(word in text for text in self.program.texts.values())

    def mention(self, node: Node) -> str:
        return self._process.mention(node)

    def locate(self, frame: Frame) -> tuple[Document, int]:
        return self.program.locate(Site(self._process.locations.file(frame), frame.line))

    def node_at(self, site: Site | None) -> Node:
        node = self.topology.find_node(site.node) if site else None
        if node is None:
            raise CannotEdit("the stage to change is not known")
        return node

    def link_at(self, site: Site | None) -> Link:
        """Return the call that built a stage, even if its line has several with the same name."""
        document, line = self.program.locate(site)
        assert site
        calls = document.calls_at(line, site.name)
        stage = self.topology.stages[self.node_at(site).stage]
        alike = []
        for other in self.topology.stages.values():
            is_same_call = (other.call.frames, other.call.name) == (stage.call.frames, site.name)
            if is_same_call and not other.added_by_tensorflow:
                alike.append(other)
        if len(calls) > 1 and len(calls) == len(alike) and stage in alike:
            # The calls ran in the order in which they end, and the stages are in that order too.
            ends = {call: document.position(call).end for call in calls}
            calls.sort(key=lambda call: (ends[call].line, ends[call].column))
            return Link(document, calls[alike.index(stage)])
        return Link(*self.program.call_at(site))

    def nodes_of(self, link: Link) -> list[Node]:
        """Return every dataset that a call was seen to build, through any of its callers."""
        nodes = []
        for stage in self.topology.stages.values():
            members = self.topology.members[stage.id]
            if members and not stage.added_by_tensorflow and self._is_built_by(stage, link):
                for member in members:
                    nodes += self.topology.variants[member.id]
        return nodes

    def _is_built_by(self, stage: Stage, link: Link) -> bool:
        site = self.site_of(self.topology.members[stage.id][0])
        if site.library or site.name != link.name:
            return False
        if self.program.path_of(site.file) != link.document.path:
            return False
        document, line = self.program.locate(site)
        if link.call not in document.calls_at(line, link.name):
            return False
        try:
            return self.link_at(site) == link
        except CannotEdit:
            return True  # It is one of several on the line, and may be this one.

    def site_of(self, node: Node) -> Site:
        call = self._process.call_of(node)
        name = call.library_call or call.name
        if not call.frames:
            return Site(None, None, name)
        file = self._process.locations.file(call.frames[0])
        return Site(file, call.frames[0].line, name, node.op, call.library, node.id)

    def length_of(self, node: Node) -> int | None:
        """Return a dataset's number of elements, if that is known and finite."""
        length = self._process.exact_sizes.cardinality(node)
        return None if length == ENDLESS else length

    def element_bytes(self, node: Node) -> int | None:
        return self._process.exact_sizes.element_bytes(node)

    def feeders(self, nodes: Iterable[Node]) -> list[Node]:
        """Return all the datasets from which these get their elements."""
        found: dict[int, Node] = {}
        for node in nodes:
            for source in self.topology.inputs(node):
                found.update((other.id, other) for other in self.topology.upstream(source))
        return [variant for node_id in found for variant in self.topology.variants[node_id]]

    def state_in_nodes(self, nodes: Iterable[Node], allowed: Iterable[State] = ()) -> str | None:
        """Return a clause on the first of these datasets that has state of another kind."""
        for node in nodes:
            states = self._states_of(node).difference(allowed)
            for state in State:
                if state in states:
                    return f"{self.mention(node)} {state.value}"
        return None

    def state_in_link(self, link: Link, allowed: Iterable[State] = ()) -> str | None:
        """Return a clause on a stage's state, in this run or in any other."""
        nodes = self.nodes_of(link)
        if not nodes and link.name not in _PLAIN_METHODS:
            return f"the recorded run did not build {link.mention(self.program)}"
        inner = [other for node in nodes for other in self.topology.inner(node)]
        state = self.state_in_nodes([*nodes, *inner], allowed)
        if state or not link.is_method or State.RANDOM in allowed:
            return state
        call = dependencies.state_in_other_runs(self.program, link)
        if call:
            place = uses.where(self.program, call)
            return f"{link.mention(self.program)} may use `{call.code}` at {place} in another run"
        return None

    def why_passes_may_differ(self, link: Link) -> str | None:
        """Return a clause on why a stage's input may differ from one pass to the next."""
        try:
            _, *steps = flow.upstream(self.program, link)
        except CannotEdit as error:
            return self.state_in_nodes(self.feeders(self.nodes_of(link))) or str(error)
        for step in steps:
            if isinstance(step, Link) and (state := self.state_in_link(step)):
                return state
        return self.state_in_nodes(self.feeders(self.nodes_of(link)))

    def _states_of(self, node: Node) -> set[State]:
        if node.op in _RANDOM_OPS:
            return {State.RANDOM}
        if node.op in FILE_READERS or node.arguments.get("to_file", 0) != 0:
            return {State.FILES}
        if node.data_origin in ("fed", "variable") and node.outer is None:
            return {State.UNKNOWN_STAGE}
        if node.op in _PLAIN_OPS and not node.stateful_ops:
            return set()
        if node.stateful_ops is None:
            return {State.UNRECORDED}
        has_mutable_tables = any(map(self.program_mentions, _MUTABLE_TABLES))
        states = set() if node.op in _WITH_FUNCTIONS else {State.UNKNOWN_STAGE}
        for op in node.stateful_ops:
            if _HARMLESS_OP.fullmatch(op) or (_TABLE_READ.fullmatch(op) and not has_mutable_tables):
                continue
            matches = (state for pattern, state in _STATE_OF_OP if pattern.fullmatch(op))
            states.add(next(matches, State.OTHER))
        if State.PYTHON in states and self._runs_only_pure_python(node):
            states = states - {State.PYTHON} | {State.PURE_PYTHON}
        return states

    def _runs_only_pure_python(self, node: Node) -> bool:
        try:
            return dependencies.has_pure_function(self.program, self.link_at(self.site_of(node)))
        except CannotEdit:
            return False
