"""Records each dataset and iterator as the job builds it."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, threads, variables
from tfleak.agent.python.calls import CallPath, plain_name
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.agent.tensorflow import births, datasets, shards
from tfleak.recording.events import Consumer, Node, Stage, UserText

_MAX_PATHS = 1500
_MAX_VARIANTS = 32
_DATA = os.path.join("python", "data", "")


@dataclass
class _Known:
    """What is remembered of a node between the datasets that it builds."""

    id: int
    stage: Stage
    named: bool = False
    name: bytes | None = None
    variants: list[Node] = field(default_factory=list)


class Pipelines:
    def __init__(self, journal: Journal, object_counter: ObjectCounter, accounts: Accounts) -> None:
        self._journal = journal
        self._object_counter = object_counter
        self._accounts = accounts
        self._stages: dict[Hashable, Stage] = {}
        self._nodes: dict[Hashable, _Known] = {}
        self._consumers: dict[Hashable, int] = {}
        self._names: dict[bytes, int] = {}
        self._readers: dict[int | None, shards.Reader] = {}  # by the node whose function has it
        self._file_sizes = journal.guard(shards.sizes)
        self._lock = threads.ReentrantLock()

    def name(self, dataset: Any, given: bytes) -> bytes | None:
        """The name under which the ledger will know this dataset, which is being built."""
        with self._lock:
            known, _ = self._identify(dataset, sys._getframe())
            if known is None:
                return None
            # The user's own name stays as it is, unless it would stand for two stages.
            name = given
            if not given or self._names.setdefault(given, known.id) != known.id:
                stem = given or datasets.op_of(dataset).encode("ascii", "replace") + b"Dataset"
                name = b"%s:tfleak%d" % (stem, known.id)
            known.named = self._accounts.open(known.id, known.stage.id, name)
            known.name = name if known.named else None
            return known.name

    def dataset_built(self, dataset: Any) -> None:
        variant = dataset._variant_tensor
        op = datasets.op_of(dataset)
        # A wrapper shares its variant with what it wraps. A Variant is a function's argument.
        if self._object_counter.subject_of(variant) is not None or op in (
            "Variant",
            "DatasetV1Adapter",
        ):
            return
        with self._lock:
            known, constructor = self._identify(dataset, sys._getframe())
            if known is None:
                return
            self._object_counter.add(variant, known.id)
            births.known[dataset] = births.Birth(known.stage, known.name)
            if op in ("TensorSlice", "Tensor"):
                self._accounts.claim(known.id, datasets.source_tensors(dataset))
            node = self._describe(dataset, op, known, constructor)
            if node not in known.variants and len(known.variants) < _MAX_VARIANTS:
                known.variants.append(node)
                self._journal.define(node)

    def iterator_made(self, dataset: Any, iterator: Any, start: FrameType) -> None:
        """`iterator` is whatever lives as long as the iterator's state does."""
        path = CallPath(start, "iter")
        node = self._node_of(dataset)
        with self._lock:
            key = (path.stage_key(), node)
            if key not in self._consumers:
                if len(self._consumers) >= _MAX_PATHS:
                    return
                self._consumers[key] = self._journal.new_id()
                graph_mode = _in_tf1_graph(dataset._variant_tensor)
                self._journal.define(
                    Consumer(self._consumers[key], node, path.describe(), graph_mode)
                )
            self._object_counter.add(iterator, self._consumers[key])

    def forget_parent(self) -> None:
        self._lock = threads.ReentrantLock()

    def _node_of(self, dataset: Any) -> int | None:
        return self._object_counter.subject_of(dataset._variant_tensor)

    def _identify(self, dataset: Any, start: FrameType) -> tuple[_Known | None, FrameType]:
        constructor = _constructor(dataset, start)
        path = _path_to(dataset, constructor)
        stage_key = path.stage_key()
        key = (stage_key, path.inner_key(), type(dataset).__name__)
        if key not in self._nodes:
            if len(self._nodes) >= _MAX_PATHS:
                self._journal.note(f"Only the job's first {_MAX_PATHS} datasets are listed.")
                return None, constructor
            if stage_key not in self._stages:
                stage = Stage(self._journal.new_id(), path.describe(), path.by_tensorflow)
                self._stages[stage_key] = stage
                self._journal.define(stage)
            self._nodes[key] = _Known(self._journal.new_id(), self._stages[stage_key])
            self._accounts.label(self._nodes[key].id, self._stages[stage_key])
        return self._nodes[key], constructor

    def _describe(self, dataset: Any, op: str, known: _Known, constructor: FrameType) -> Node:
        inputs = (self._node_of(source) for source in dataset._inputs())
        node = Node(
            id=known.id,
            stage=known.stage.id,
            op=UserText(op),
            inputs=[source for source in inputs if source is not None],
            element=datasets.element_of(dataset),
            arguments=datasets.arguments_of(dataset, op),
            outer=self._enclosing_node(constructor),
            graph_mode=_in_tf1_graph(dataset._variant_tensor),
            named=known.named,
        )
        if op in shards.READERS:
            self._readers[node.outer] = shards.reader_of(dataset, op)
        elif node.id in self._readers and node.outer is not None:
            self._readers[node.outer] = self._readers[node.id]
        elif node.id in self._readers and len(known.variants) < _MAX_VARIANTS:
            node.arguments.update(self._file_sizes(dataset, self._readers[node.id]) or {})
        size = node.arguments.get("buffer_size")
        if size is not None:
            argument = _path_to(dataset, constructor).argument_equal_to(size)
            node.size_argument = UserText(argument) if argument else None
        if op in ("TensorSlice", "Tensor") and constructor.f_back:
            data = variables.read(constructor.f_back, "tensors")
            node.data_origin = datasets.origin_of(data)
            node.device = datasets.device_of(datasets.source_tensors(dataset))
            for array in datasets.arrays_in(data):
                self._object_counter.add(array, -known.id)
        return node

    def _enclosing_node(self, constructor: FrameType) -> int | None:
        """The dataset, such as an interleave, whose function is being traced."""
        tracing = False
        for frame in frames.outward(constructor.f_back):
            if frame.f_code.co_name == "__init__" and _DATA in frame.f_code.co_filename:
                building = variables.read(frame, "self")
                if tracing and hasattr(building, "_inputs"):
                    known, _ = self._identify(building, frame)
                    return known.id if known else None
                tracing = tracing or type(building).__name__ == "StructuredFunctionWrapper"
        return None


def _constructor(dataset: Any, start: FrameType) -> FrameType:
    """The outermost frame of the dataset's own methods, from a frame within them or in a hook."""
    found = start
    for frame in frames.outward(start):
        if frames.owner(frame) == frames.PYTHON:
            continue
        if (
            frame.f_code.co_varnames[:1] != ("self",)
            or variables.read(frame, "self") is not dataset
        ):
            break
        found = frame
    return found


def _path_to(dataset: Any, constructor: FrameType) -> CallPath:
    return CallPath(constructor.f_back, plain_name(type(dataset).__name__))


def _in_tf1_graph(tensor: Any) -> bool:
    return not datasets.is_eager(tensor) and not tensor.graph.building_function
