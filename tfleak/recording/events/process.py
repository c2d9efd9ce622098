"""Events about a watched process: its software, its counters and its exit."""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Thread, UserText


@dataclass
class Interpreter:
    """The Python that runs the process."""

    version: str
    executable: UserText


@dataclass
class TensorFlow:
    """The job has finished importing TensorFlow."""

    version: str
    ledger: bool  # whether the ledger measures stages
    malloc: UserText  # the file name of the library that serves malloc
    environment: Dict[str, UserText] = field(default_factory=dict)
    lines: bool = False  # whether it also measures lines, and stages' buffers and bookkeeping
    stages_named: bool = True  # otherwise the ledger knows a stage only by its path of types


@dataclass
class Setting:
    """A library's version, a thread count that the job has set, or its rank."""

    name: str
    value: UserText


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
    at_step: bool = False  # taken between two steps, and not by the timer during one
    rss: Optional[int] = None
    anonymous: Optional[int] = None  # the part of rss that no file backs
    mapped: Optional[int] = None  # private writable address space
    heap_used: Optional[int] = None
    heap_free: Optional[int] = None
    heap_apart: Optional[int] = None  # of heap_used: blocks that go back to the kernel when freed
    pool_size: Optional[int] = None  # of TensorFlow's pools inside heap_used
    pool_used: Optional[int] = None
    pool_peak: Optional[int] = None  # the most used since the previous sample
    pool_resident: Optional[int] = None  # the touched part of pool_size, and the pools' own tables
    # The ledger's totals, with the holders that are too small for a Holding.
    stage_bytes: Optional[int] = None
    line_bytes: Optional[int] = None
    import_bytes: Optional[int] = None
    device_used: Optional[Dict[str, int]] = None  # format 1 only: see Pool
    pinned_used: Optional[int] = None  # of the pool of host memory that GPUs copy through
    pinned_size: Optional[int] = None
    graph_nodes: Optional[int] = None
    full_collections: Optional[int] = None  # by Python's garbage collector
    updates: Optional[int] = None  # rises whenever the job changes a variable
    shared: Optional[int] = None  # the part of rss that is shared memory, and no file on disk
    # Of line_bytes: shared memory that is mapped, and segments that were closed but not unlinked.
    line_shared: Optional[int] = None
    line_detached: Optional[int] = None
    live_peak: Optional[int] = None  # the most of what a host's Peak counts, since the last sample
    # The Loops that it is in, outermost first: each one's id, rounds done and rounds in all.
    loops: Optional[List[List[Optional[int]]]] = None
    calls: Optional[int] = None  # the finished calls of all Handlers
    pool_index: Optional[int] = None  # of pool_size: the GPU pools' and the pinned pool's indexes
    # For each Condition of those loops' Branches: its id, counter, limit and period.
    counters: Optional[List[List[Optional[float]]]] = None


@dataclass
class Stalled:
    """The job has made no progress since the time `since`."""

    since: float
    threads: List[Thread]
    stages: List[int]  # the holders that some thread is inside
    is_idle: bool = False  # it only waits for a request or a message
    is_tracing: bool = False  # it is turning a Python function into a graph
    # These two are measured since the Stalled before, if that has the same `since`.
    cpu_share: float = 0.0  # the cores that the process used, on average
    moves: int = 0  # the samples that found the job's thread at another instruction


@dataclass
class Exit:
    """The process has begun to exit by itself, and has not been killed."""

    exception: Optional[UserText] = None  # the type of an uncaught exception
