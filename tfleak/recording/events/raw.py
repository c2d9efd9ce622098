"""Raw facts, which the agent records for `tfleak.resolve` to interpret.

They hold the user's source text and values. `resolve` replaces them with ordinary events, so they
never reach the analysis, a report or a bundle.

To add one, subclass `RawFact`, list it in `Event` in this package's `__init__.py`, and add the step
that interprets it to resolve/pipeline.py. If each sample has one, also add it to `_LATEST_WINS` in
recording/thinning.py, or thinning cannot drop it.
"""

import re
import zlib
from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Frame
from tfleak.recording.events.holders import LargeAllocation
from tfleak.recording.events.kinds import ValueKind


class RawFact:
    """The base class of every event that must not leave the run's folder."""


@dataclass
class SourceText(RawFact):
    """A copy of a source file or notebook cell, made when the agent first refers to it."""

    file: str
    text: str


@dataclass
class LoadedCode(RawFact):
    """The names that the job's code uses on each line of a file that has since been written."""

    file: str
    lines: List[int]
    names: List[str]  # one for each of `lines`


@dataclass
class RunningFunction(RawFact):
    """One of the user's functions or modules has been seen on the stack."""

    file: str
    line: int  # `co_firstlineno`


@dataclass
class ClearedVariable(RawFact):
    """A frame has passed a line that deletes a variable or sets it to None, and it has no value."""

    name: str
    file: str
    line: int
    function: str


@dataclass
class AdoptedStage(RawFact):
    """A dataset was built before the agent began, so its line is inferred from the source."""

    stage: int
    methods: List[str]  # the one that builds such a dataset, and then those of its inputs
    downstream: Optional[int]  # the nearest adopted Stage that it feeds


@dataclass
class DataFiles(RawFact):
    """A sample of the files that a node reads. It precedes the Node that it belongs to."""

    node: int
    reader: str  # TFRecord, TextLine or FixedLengthRecord
    is_compressed: bool
    record_bytes: Optional[int] = None  # if all records have the same size
    names: List[str] = field(default_factory=list)
    directory: str = ""  # the job's working directory, for relative names


@dataclass
class DataFileSizes(RawFact):
    """The mean sizes that tfleak measured for a DataFiles event, outside the job."""

    key: str  # a digest of that event
    file_bytes: Optional[int] = None  # once decompressed
    record_bytes: Optional[int] = None


@dataclass
class AllocationPath(RawFact):
    """The user's call path of one of the ledger's accounts."""

    account_id: int
    files: List[str]
    lines: List[int]


@dataclass
class HandlerAllocations(RawFact):
    """The bytes that a Handler has allocated so far, by account. It follows each Handled."""

    handler: int
    bytes: Dict[str, int]


@dataclass
class Value:
    """What one of the job's objects is, without the objects that it refers to.

    `kind` says which of the other fields are set:

    missing                        none, since the variable, attribute or item does not exist
    none                           none
    bool, int, float               `number`, which is None for NaN and infinity
    str                            `length` and `digest`, since the text itself may be a secret
    range                          `length` and `bounds`
    list, tuple, dict, set, deque  `length`; also `package` and `name` for a subclass
    array                          `shape`, `length`, `package` and `name`
    clock                          `number`, which is what the function returned
    function                       `package` and `name`; also `file` and `line` if it is the user's
    class                          `package`, `name` and `bases`
    module, object                 `package` and `name`, which for an object are those of its class
    """

    kind: ValueKind
    number: Optional[float] = None
    length: Optional[int] = None
    digest: Optional[int] = None
    bounds: Optional[List[int]] = None  # start, stop and step
    shape: Optional[List[int]] = None
    package: Optional[str] = None
    name: Optional[str] = None
    bases: Optional[List[str]] = None  # the names in its method resolution order
    file: Optional[str] = None
    line: Optional[int] = None  # `co_firstlineno`, which is that of its first decorator


@dataclass
class Entry:
    """One way to reach an object from the object of an earlier entry."""

    parent: int  # the index of that entry, or ROOT
    # variable   of the frame, or a function's global, closure variable or parameter's default
    # attribute  of an instance, class or module
    # key        a dict's item with a string key
    # index      a sequence's or a dict's item with an integer key
    # class      an instance's class, which has its methods
    access: str
    name: str
    value: Value
    same_as: Optional[int] = None  # an earlier entry of this object, which has its children
    # Of a set, a dict's keys, or a longer list. A test such as `step in EVAL_STEPS` needs them.
    smallest_integers: Optional[List[int]] = None


ROOT = -1
MAX_ITEMS = 24  # a list or tuple up to this length is recorded with all of its items


@dataclass
class Values:
    """A table, which is a snapshot of the objects that a frame's variables lead to.

    It follows only the attribute names and keys that the frame's code mentions.
    """

    entries: List[Entry]
    is_complete: bool = True  # otherwise the table reached its size limit


@dataclass
class ChangedValue:
    """An entry of a Values table whose value is no longer the one in the table."""

    entry: int
    value: Value


@dataclass
class FrameValues(RawFact):
    """A table of one frame's variables. The frame runs a loop, or is a caller of one that does."""

    id: int  # unique among processes, since a forked one refers to the tables of its parent
    values: Values


@dataclass
class LoopState:
    """The state of one running Loop at one moment, from which its progress is worked out."""

    loop: int
    table: Optional[int] = None  # the FrameValues of its frame, or of Keras's
    # The entries that differ from that table. Nested loops in one frame share a table, so only
    # the innermost loop's state lists the changes.
    changes: Optional[List[ChangedValue]] = None
    item: Optional[Value] = None  # the first variable of a `for`
    # For each container that its header mentions and that has the item: its entry, and the index.
    positions: Optional[List[List[int]]] = None
    drawn: Optional[int] = None  # the elements that it drew from a dataset before the current one


@dataclass
class LoopStates(RawFact):
    """The state of each running loop, outermost first, at the Sample that has this time."""

    time: float
    states: List[LoopState]


@dataclass
class Caller:
    """A user's frame that will go on when a loop has ended."""

    file: str
    line: int
    table: Optional[int] = None  # the FrameValues with what the rest of its code mentions


@dataclass
class LoopContext(RawFact):
    """The surroundings of a Loop when it was first seen."""

    state: LoopState  # with the changes of its table, even if it is not the innermost
    # The loop's own frame, and the user's frames outward as far as that of the enclosing loop.
    callers: List[Caller]
    enclosing: Optional[int] = None  # the Loop around it
    is_while: bool = False
    last_line: int = 0
    has_begun: bool = True  # otherwise it is a `fit` that has yet to start its first epoch
    first_input: Optional[Value] = None  # of Keras: `x`, or the first thing in it


@dataclass
class KeeperFacts(RawFact):
    """What is needed to find a keeper in the user's source. It follows its Keeper."""

    keeper: int
    name: str  # the last variable or attribute in its expression
    files: List[str]  # those that can refer to it by that name, the likeliest first
    all_files: Optional[List[str]]  # all the user's source, or None if that is not known
    items: int
    item_bytes: int
    is_inside: bool  # its memory is in the private parts of a library's object
    is_array: bool  # or a tensor
    is_lru_cache: bool
    has_reusable_keys: bool  # it is a dict or a cache whose keys are integers or strings
    # The variables around it, with `self` for the object that has it. They are recorded only for a
    # container that has no built-in limit.
    values: Optional[Values] = None


@dataclass
class Tally:
    """The live bytes of like tensors, as the ledger labelled them."""

    bytes: int
    size: int  # of each
    op: Optional[str] = None
    shape: Optional[List[int]] = None
    dtype: Optional[str] = None
    # What was on the stack: layer, gradient, optimizer, initial-value or optimizer-state. Or else
    # what it is: element (of a dataset), not-a-tensor or rounding (a pool's).
    purpose: Optional[str] = None
    layer: Optional[str] = None
    place: Optional[int] = None  # where that layer was made, if no line of the user's ran inside it
    caller: Optional[int] = None  # the user's line that was running
    stage: Optional[int] = None  # a holder's id, if a dataset's stage has it
    shaped_later: Optional[bool] = None  # it became a tensor after it was allocated
    largest: Optional[LargeAllocation] = None


@dataclass
class VariableTally:
    """Variables that are alike in every field."""

    count: int
    role: str  # weights or optimizer
    size: int
    shape: List[int]
    dtype: Optional[str]
    layer: Optional[str]
    place: Optional[int]  # where that layer was made, or else the weight
    made_at: Optional[int]  # the user's line that was running
    is_doubtful: Optional[bool]  # they have died, perhaps before the moment


@dataclass
class TracedOps:
    """The ops of one graph that were traced from the same layer and line."""

    names: List[str]
    purpose: Optional[str]  # as in a Tally
    layer: Optional[str]
    place: Optional[int]


@dataclass
class GraphCaller:
    """The graphs that one line of the user's may run."""

    place: Optional[int]
    graphs: List[int]  # indexes into `Tallies.graphs`


@dataclass
class Tallies(RawFact):
    """The tensors that were live at the moment of the Peak or Shortage that this follows.

    It needs no other event, so that thinning can drop all but the last. Each place or caller in it
    is an index into `places`.
    """

    device: str
    bytes: int
    tallies: List[Tally]
    uses_xla: bool
    request: Optional[Tally] = None  # what a Shortage could not allocate
    variables: List[VariableTally] = field(default_factory=list)
    graphs: List[List[TracedOps]] = field(default_factory=list)  # only ops that may have a tally
    callers: List[GraphCaller] = field(default_factory=list)
    xla_plans: List[str] = field(default_factory=list)  # XLA's own listings of its blocks
    places: List[Frame] = field(default_factory=list)


_XLA_BLOCK = re.compile(r"preallocated temp allocation:\s*([\d.]+)([MGT])iB")


def is_plan_for(xla_plan: str, size: int) -> bool:
    """Return whether one of XLA's listings is of a block of this size. It gives two decimals."""
    block = _XLA_BLOCK.search(xla_plan)
    if block is None:
        return False
    unit: int = 1024 ** "BKMGT".index(block[2])
    return abs(size / unit - float(block[1])) <= 0.0051  # just over half of the last digit


def digest(text: str) -> int:
    """Return 16 bits of a checksum: enough to tell settings apart, too few to recover a secret."""
    return zlib.crc32(text[:200].encode("utf-8", "replace")) & 0xFFFF
