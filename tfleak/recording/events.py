"""The events that a recording is made of.

Fields may be added, with a default. Sizes are bytes, times are seconds since the Unix epoch, and
None means unknown. Annotations use `typing` because the reader evaluates them on Python 3.7.
"""

from dataclasses import dataclass, field
from typing import Dict, List, NewType, Optional, Union

FORMAT_VERSION = 1

# Text that came from the user's code, files or machine. A shared report must be able to drop it.
UserText = NewType("UserText", str)

# Values of a cardinality or a buffer size, as tf.data writes them.
ENDLESS = AUTOTUNE = -1


@dataclass
class Frame:
    file: UserText
    line: int
    function: UserText
    source: UserText


@dataclass
class Opened:
    """The first event of every stream."""

    format: int
    role: str  # supervisor or agent
    pid: int
    parent_pid: int
    time: float
    rank: Optional[int] = None


@dataclass
class Note:
    """Something that could not be measured, and why."""

    text: str
    detail: Optional[UserText] = None


# Written by the supervisor.


@dataclass
class Launch:
    command: List[UserText]
    directory: UserText
    tfleak_version: str
    platform: str
    cpus: Optional[int]
    limit_bytes: Optional[int]
    limit_source: Optional[str]  # cgroup or RAM
    min_retained_bytes: int


@dataclass
class TreeSample:
    """The memory of the job's whole process tree, and its highest since the last sample."""

    time: float
    steps: int
    bytes: int
    peak_bytes: int
    processes: int


@dataclass
class Gpu:
    index: int
    name: Optional[str]
    uuid: Optional[UserText]
    total_bytes: Optional[int]


@dataclass
class GpuSample:
    time: float
    steps: int
    index: int
    device_bytes: Optional[int]
    process_bytes: Optional[int]


@dataclass
class NoGpu:
    reason: str


@dataclass
class Ended:
    time: float
    end: str  # exited, signal, oom-killed, interrupted or limit
    exit_code: int
    signal: Optional[str] = None


# Written by an agent.


@dataclass
class Interpreter:
    version: str
    executable: UserText


@dataclass
class TensorFlow:
    """The job has finished importing TensorFlow."""

    version: str
    ledger: bool  # stages are measured
    malloc: UserText  # the file name of the library that serves malloc
    environment: Dict[str, UserText] = field(default_factory=dict)
    lines: bool = False  # so are lines, and the stages' own buffers and bookkeeping
    stages_named: bool = True  # otherwise the ledger knows a stage only by its path of types


@dataclass
class Call:
    """Where something was asked of TensorFlow."""

    frames: List[Frame]  # the user's own, innermost first
    name: UserText  # what was called in TensorFlow
    library: Optional[UserText] = None  # the library that called it for the user
    library_call: Optional[UserText] = None  # what the user called in that library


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
    data_origin: Optional[str] = None  # of a source's data: array, list, tensor or fed


@dataclass
class RuntimeNode:
    """A holder that only the ledger saw, known by its neighbour. Its id is negative."""

    id: int
    op: str
    input: Optional[int] = None
    output: Optional[int] = None


@dataclass
class Line:
    """A holder that is a line of the user's code, reached by one call path."""

    id: int
    frames: List[Frame]  # innermost first


@dataclass
class Consumer:
    """A place that makes iterators over a node."""

    id: int
    node: Optional[int]
    call: Call
    graph_mode: bool = False


@dataclass
class Phase:
    """A part of the job that repeats: its outermost loop, or a Keras call outside any loop."""

    id: int
    kind: str  # loop, fit, evaluate or predict
    frame: Frame
    variable: Optional[UserText] = None


@dataclass
class StepLabel:
    """The job marks its own steps from here on."""

    label: UserText


@dataclass
class Sample:
    """One process's counters. The events that follow it share its time."""

    time: float
    steps: int = 0
    epochs: int = 0
    rounds: int = 0  # of the user's outermost loops
    inner_rounds: int = 0  # of the loops directly inside those
    drawn: Optional[int] = None  # elements that left a pipeline
    phase: Optional[int] = None
    at_step: bool = False  # and not on the timer, in the middle of one
    rss: Optional[int] = None
    anonymous: Optional[int] = None  # the part of rss that no file backs
    mapped: Optional[int] = None  # private writable address space
    heap_used: Optional[int] = None
    heap_free: Optional[int] = None
    pool_size: Optional[int] = None  # of TensorFlow's pools inside heap_used
    pool_used: Optional[int] = None
    pool_peak: Optional[int] = None  # the most used since the previous sample
    pool_resident: Optional[int] = None  # the touched part of pool_size, and the pools' own tables
    # The ledger's totals, with the holders that are too small for a Holding.
    stage_bytes: Optional[int] = None
    line_bytes: Optional[int] = None
    import_bytes: Optional[int] = None
    device_used: Dict[str, int] = field(default_factory=dict)
    graph_nodes: Optional[int] = None


@dataclass
class Holding:
    """What a holder has, until its next Holding. Peaks are since the previous sample."""

    holder: int
    device: str
    method: str  # measured or estimated
    bytes: int
    peak_bytes: int
    elements: Optional[int] = None
    peak_elements: Optional[int] = None
    element_bytes: Optional[int] = None  # mean size of what it has taken in
    foreign_share: float = 0.0  # of that, the part that the ledger did not see and `bytes` lacks
    stage_peak_bytes: Optional[int] = None  # of all its stage's nodes at once, on the first of them
    overhead: Optional[int] = None  # a stage's bookkeeping, beside `bytes`
    iterators: int = 0
    peak_iterators: int = 0
    iterators_made: int = 0


@dataclass
class Census:
    """How many datasets a Node, or iterators a Consumer, has made, and how many still exist."""

    subject: int
    made: int
    alive: int


@dataclass
class Container:
    """How full a bounded Python container is."""

    id: int
    kind: str  # deque or lru_cache
    items: int
    capacity: int
    item_bytes: int


@dataclass
class Exit:
    exception: Optional[UserText] = None  # the type of an uncaught exception


Event = Union[
    Opened, Note, Launch, TreeSample, Gpu, GpuSample, NoGpu, Ended, Interpreter, TensorFlow, Stage,
    Node, RuntimeNode, Line, Consumer, Phase, StepLabel, Sample, Holding, Census,
    Container, Exit,
]  # fmt: skip
