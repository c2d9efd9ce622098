"""Events about tf.data pipelines."""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Call, UserText
from tfleak.recording.events.kinds import AdoptionKind, DataOrigin

# Values of a cardinality or a buffer size, as tf.data writes them.
ENDLESS = AUTOTUNE = -1

# The values of `Node.op`, by what the datasets do.
SHUFFLES = ("Shuffle", "ShuffleAndRepeat")
SOURCES = ("TensorSlice", "Tensor")  # these have their data in memory
FILE_READERS = ("TFRecord", "TextLine", "FixedLengthRecord")
BATCHES = ("Batch", "ParallelBatch", "PaddedBatch", "MapAndBatch", "DenseToSparseBatch")
MAPS = ("Map", "ParallelMap")
INTERLEAVES = ("Interleave", "ParallelInterleave")


@dataclass
class Stage:
    """One call of a tf.data method or class, identified by its whole call path."""

    id: int
    call: Call
    added_by_tensorflow: bool = False


@dataclass
class Component:
    """One tensor of an element."""

    dtype: str
    item_bytes: Optional[int]
    shape: Optional[List[Optional[int]]]
    layout: str = "dense"  # dense, ragged, sparse or other


@dataclass
class Node:
    """One of the datasets that a stage builds. Its id is a holder.

    A node is written again, under the same id, when its call path builds something different.
    """

    id: int
    stage: int
    op: UserText  # its class, without decoration: Shuffle, ParallelMap
    inputs: List[int]
    element: List[Component]
    arguments: Dict[str, Optional[int]] = field(default_factory=dict)
    outer: Optional[int] = None  # the node in whose function it was built
    graph_mode: bool = False  # built into a TF1 graph
    named: bool = False  # the ledger can recognize it
    size_argument: Optional[UserText] = None  # the caller's argument that set buffer_size
    data_origin: Optional[DataOrigin] = None  # of a source's data
    device: Optional[str] = None  # the GPU that has a source's data
    adopted: Optional[AdoptionKind] = None  # set if the dataset was built before the watch began
    # The types of the ops that have state, run Python or read files, in its functions and in all
    # that those call. It is None if some of them could not be read.
    stateful_ops: Optional[List[UserText]] = None


@dataclass
class RuntimeNode:
    """A dataset that only the ledger saw, identified by a neighbour. Its id is negative."""

    id: int
    op: str
    input: Optional[int] = None
    output: Optional[int] = None


@dataclass
class Consumer:
    """A place that makes iterators over a node."""

    id: int
    node: Optional[int]
    call: Call
    graph_mode: bool = False


@dataclass
class Flow:
    """How many elements each holder has taken in so far."""

    received: Dict[str, int]
