"""Events about why memory stays alive.

A survey finds the Python objects that keep it. Where there are none, the agent records the native
call stacks that allocated it.
"""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Frame, UserText
from tfleak.recording.events.kinds import ContainerKind, KeeperUse, ReferenceScope

XLA = r"DeviceCompiler|XlaCompilationCache|xla::"  # matches the names of XLA's functions


@dataclass
class Survey:
    """The agent has looked at Python's heap. The Keepers and Containers after it are its result."""

    complete: bool  # it saw all that the job's own variables lead to
    searched: List[int] = field(default_factory=list)  # the lines looked for in the whole heap
    # Without the ledger: what Python and NumPy allocated since `traced_since`, and have not freed.
    traced_bytes: Optional[int] = None
    traced_since: Optional[float] = None
    # The search also followed all pointers from extension objects into native memory.
    scanned_native: bool = False
    # The searched lines of whose memory it found most, even if in objects too small to be Keepers.
    reached: List[int] = field(default_factory=list)
    seconds: float = 0.0  # for which the job stood still


@dataclass
class Reference:
    """An expression by which code reaches an object."""

    expression: UserText
    scope: ReferenceScope
    owner: Optional[UserText] = None  # the module or function that has the variable
    instance: Optional[UserText] = None  # the class of the last of the user's objects on the way
    role: Optional[str] = None  # what that class or function is, such as a Keras callback


@dataclass
class Keeper:
    """An object that keeps memory alive. The same expression has the same id in every survey."""

    id: int
    reference: Reference
    type: UserText
    bytes: int  # that the survey could see: native objects may hold more
    lines: Dict[str, int] = field(default_factory=dict)  # those bytes, by the id of their Line
    inside: bool = False  # they are in the private parts of a library's object
    items: Optional[int] = None
    item_type: Optional[UserText] = None
    # How an item keeps the bytes: exception, closure, library, key, chain or own.
    link: Optional[str] = None
    payload: Optional[Reference] = None  # where an item has them, if not in itself
    payload_type: Optional[UserText] = None
    pinned_bytes: int = 0  # in arrays and tensors that only views of them keep
    shown_bytes: int = 0  # the part of those that the views cover
    subjects: List[int] = field(default_factory=list)  # the Census subjects that it keeps things of
    stores: List[Frame] = field(default_factory=list)  # the lines that add to it
    use: Optional[KeeperUse] = None
    libraries: List[UserText] = field(default_factory=list)  # the libraries whose objects it keeps
    native_bytes: int = 0  # the part of `bytes` in native blocks. Only a search finds these
    native_type: Optional[UserText] = None  # the class of the objects that point to most of them


@dataclass
class Container:
    """How full a bounded Python container is. Its id may be a Keeper's."""

    id: int
    kind: ContainerKind
    items: int
    capacity: Optional[int]
    item_bytes: int
    trimmed_at: Optional[Frame] = None


@dataclass
class NativeFunction:
    """A function on a native stack, known by its place in a library."""

    library: int  # an index into the event's libraries
    offset: int  # of its first instruction, from the library's start


@dataclass
class NativeStacks:
    """A sample of a line's surviving blocks, which replaces that line's previous sample."""

    line: int
    blocks: int
    libraries: List[UserText]
    functions: List[NativeFunction]
    stacks: List[List[int]]  # indexes into `functions`, innermost first
    votes: List[int]  # for each stack, in proportion to its bytes
    sizes: List[int] = field(default_factory=list)  # of the blocks
    size_votes: List[int] = field(default_factory=list)  # for each size, like `votes`


@dataclass
class Symbol:
    """The name of a NativeFunction, looked up outside the job. It is empty if it has none."""

    library: UserText
    offset: int
    name: UserText
