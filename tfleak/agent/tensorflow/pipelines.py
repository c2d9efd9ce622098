"""Records each dataset and iterator as the job builds it.

https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/data/ops/dataset_ops.py
"""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, threads, variables
from tfleak.agent.python.calls import CallPath, plain_name
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.agent.tensorflow import dataset_origins, datasets
from tfleak.recording.events import Consumer, Node, Stage, UserText
from tfleak.recording.events.pipelines import FILE_READERS, SOURCES
from tfleak.recording.events.raw import DataFiles

_MAX_PATHS = 1500
_MAX_VARIANTS = 32
_TF_DATA_FOLDER = os.path.join("python", "data", "")
_FILES_SAMPLED = 24  # this many of a list's files stand for them all


@dataclass
class NodeState:
    """What the agent remembers of one node, which stands for every dataset of one call path."""

    id: int
    stage: Stage
    is_named: bool = False  # the ledger can recognize its datasets
    name: bytes | None = None
    # The descriptions that have been written so far.
    variants: list[tuple[Node, DataFiles | None]] = field(default_factory=list)


class Pipelines:
    """Gives ids to the job's stages, nodes and consumers, and writes their events."""

    def __init__(self, journal: Journal, object_counter: ObjectCounter, accounts: Accounts) -> None:
        self._journal = journal
        self._object_counter = object_counter
        self._accounts = accounts
        self._stages: dict[Hashable, Stage] = {}
        self._nodes: dict[Hashable, NodeState] = {}
        self._consumers: dict[Hashable, int] = {}
        self._nodes_by_given_name: dict[bytes, int] = {}
        # The format of the files that each node's function reads. These have no names yet.
        self._file_formats: dict[int | None, DataFiles] = {}
        self._find_data_files = journal.catch_errors(self._data_files)
        self._lock = threads.ReentrantLock()

    def choose_name(self, dataset: Any, given: bytes) -> bytes | None:
        """Return the name by which the ledger will recognize a dataset that is being built.

        The name that the user has `given` is kept, unless it would stand for two nodes.
        """
        with self._lock:
            state = self._identify(dataset, _constructor_frame(dataset, sys._getframe()))
            if state is None:
                return None
            name = given
            if not given or self._nodes_by_given_name.setdefault(given, state.id) != state.id:
                stem = given or datasets.op_of(dataset).encode("ascii", "replace") + b"Dataset"
                name = b"%s:tfleak%d" % (stem, state.id)
            state.is_named = self._accounts.open(state.id, state.stage.id, name)
            state.name = name if state.is_named else None
            return state.name

    def dataset_built(self, dataset: Any) -> None:
        """Count a new dataset under its node, and write that Node if it is new or has changed."""
        tensor = dataset._variant_tensor
        op = datasets.op_of(dataset)
        # A dataset that only wraps another shares its tensor. A Variant is a function's argument.
        is_known = self._object_counter.subject_of(tensor) is not None
        if is_known or op in ("Variant", "DatasetV1Adapter"):
            return
        with self._lock:
            constructor = _constructor_frame(dataset, sys._getframe())
            state = self._identify(dataset, constructor)
            if state is None:
                return
            self._object_counter.add(tensor, state.id)
            dataset_origins.by_dataset[dataset] = dataset_origins.DatasetOrigin(
                state.stage, state.name
            )
            if op in SOURCES:
                self._accounts.claim(state.id, datasets.source_tensors(dataset))
            node = self._describe(dataset, op, state, constructor)
            self._write_variant(dataset, node, state)

    def iterator_made(self, dataset: Any, iterator: Any, start: FrameType) -> None:
        """Count an iterator. `iterator` is any object that lives as long as its state does."""
        path = CallPath(start, "iter")
        node = self._get_or_adopt_node(dataset)
        with self._lock:
            key = (path.stage_key(), node)
            if key not in self._consumers:
                if len(self._consumers) >= _MAX_PATHS:
                    return
                self._consumers[key] = self._journal.new_id()
                graph_mode = _is_in_tf1_graph(dataset._variant_tensor)
                self._journal.define(
                    Consumer(self._consumers[key], node, path.describe(), graph_mode)
                )
            self._object_counter.add(iterator, self._consumers[key])

    def forget_parent(self) -> None:
        """Replace the lock in a forked child, since another thread may have held it."""
        self._lock = threads.ReentrantLock()

    def _get_or_adopt_node(self, dataset: Any) -> int | None:
        """Return the id of a dataset's Node. Only AdoptingPipelines adopts one that has none."""
        return self._object_counter.subject_of(dataset._variant_tensor)

    def _identify(self, dataset: Any, constructor: FrameType) -> NodeState | None:
        """Return the node of a dataset that is being built, or None if there are too many."""
        path = _call_path(dataset, constructor)
        stage_key = path.stage_key()
        key = (stage_key, path.inner_key(), type(dataset).__name__)
        if key not in self._nodes:
            if len(self._nodes) >= _MAX_PATHS:
                self._journal.note(f"Only the job's first {_MAX_PATHS} datasets are listed.")
                return None
            if stage_key not in self._stages:
                stage = Stage(self._journal.new_id(), path.describe(), path.by_tensorflow)
                self._stages[stage_key] = stage
                self._journal.define(stage)
            self._nodes[key] = NodeState(self._journal.new_id(), self._stages[stage_key])
            self._accounts.label(self._nodes[key].id, self._stages[stage_key])
        return self._nodes[key]

    def _describe(self, dataset: Any, op: str, state: NodeState, constructor: FrameType) -> Node:
        """Return the Node for a dataset. `constructor` is the frame that is building it."""
        inputs = [self._get_or_adopt_node(source) for source in dataset._inputs()]
        node = Node(
            id=state.id,
            stage=state.stage.id,
            op=UserText(op),
            inputs=[source for source in inputs if source is not None],
            element=datasets.element_of(dataset),
            arguments=datasets.arguments_of(dataset, op),
            outer=self._enclosing_node(constructor),
            graph_mode=_is_in_tf1_graph(dataset._variant_tensor),
            named=state.is_named,
            stateful_ops=datasets.stateful_ops(dataset),
        )
        buffer_size = node.arguments.get("buffer_size")
        if buffer_size is not None:
            argument = _call_path(dataset, constructor).argument_equal_to(buffer_size)
            if argument:
                node.size_argument = UserText(argument)
        if op in SOURCES and constructor.f_back:
            # The constructor's caller is `from_tensor_slices` or `from_tensors`.
            data = variables.read(constructor.f_back, "tensors")
            node.data_origin = datasets.origin_of(data)
            node.device = datasets.gpu_of(datasets.source_tensors(dataset))
            for array in datasets.arrays_in(data):
                self._object_counter.add(array, -state.id)  # see Census for the negated id
        return node

    def _write_variant(self, dataset: Any, node: Node, state: NodeState) -> None:
        """Write a Node, after the names of the files that it reads, unless both are known."""
        if len(state.variants) >= _MAX_VARIANTS:
            return
        files = self._find_data_files(dataset, node)
        if (node, files) not in state.variants:
            state.variants.append((node, files))
            if files:
                self._journal.define(files)
            self._journal.define(node)

    def _data_files(self, dataset: Any, node: Node) -> DataFiles | None:
        """Return the files that a node reads, if it maps a list of names to a file reader.

        The reader is built first, as that node's function is traced. `TFRecordDataset` and its
        like are themselves such a `flat_map`, so one may be nested in the user's `interleave`.
        https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/data/ops/readers.py
        """
        if node.op in FILE_READERS:
            self._file_formats[node.outer] = _file_format(dataset, node.op)
            return None
        file_format = self._file_formats.get(node.id)
        if file_format is None:
            return None
        if node.outer is not None:
            self._file_formats[node.outer] = file_format
            return None
        names = datasets.file_names(dataset._inputs()[0])
        if not names:
            return None
        count = min(len(names), _FILES_SAMPLED)
        sampled = [os.fsdecode(names[n * len(names) // count]) for n in range(count)]
        files = replace(file_format, node=node.id, names=sampled)
        with contextlib.suppress(OSError):  # the working directory may have been deleted
            files.directory = os.getcwd()
        return files

    def _enclosing_node(self, constructor: FrameType) -> int | None:
        """Return the id of the node, such as an interleave, whose function is being traced."""
        is_tracing = False
        for frame in frames.outward(constructor.f_back):
            code = frame.f_code
            if code.co_name != "__init__" or _TF_DATA_FOLDER not in code.co_filename:
                continue
            being_built = variables.read(frame, "self")
            if is_tracing and hasattr(being_built, "_inputs"):
                state = self._identify(being_built, _constructor_frame(being_built, frame))
                return state.id if state else None
            if type(being_built).__name__ == "StructuredFunctionWrapper":
                is_tracing = True
        return None


def _file_format(reader: Any, op: str) -> DataFiles:
    compression = datasets.constant(vars(reader).get("_compression_type"))
    record_bytes = datasets.constant(vars(reader).get("_record_bytes"))
    is_compressed = compression not in (b"", "", None)
    return DataFiles(0, op, is_compressed, record_bytes)


def _constructor_frame(dataset: Any, start: FrameType) -> FrameType:
    """Return the outermost frame of a dataset's own methods. `start` is in one, or in a hook."""
    outermost = start
    for frame in frames.outward(start):
        if frames.owner(frame) == frames.PYTHON:
            continue
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if not is_method or variables.read(frame, "self") is not dataset:
            break
        outermost = frame
    return outermost


def _call_path(dataset: Any, constructor: FrameType) -> CallPath:
    return CallPath(constructor.f_back, plain_name(type(dataset).__name__))


def _is_in_tf1_graph(tensor: Any) -> bool:
    return not datasets.is_eager(tensor) and not tensor.graph.building_function
