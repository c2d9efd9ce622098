"""The events that any stream may have, and the records that many events contain."""

from dataclasses import dataclass
from typing import List, NewType, Optional

from tfleak.recording.events.kinds import StreamRole

# Text that came from the user's code, files or machine. A shared report must be able to drop it.
UserText = NewType("UserText", str)

LONGEST_SOURCE = 200  # characters of a line in a Frame


@dataclass
class Frame:
    """One line of source code, as it stood on a stack."""

    file: UserText
    line: int
    function: UserText
    source: UserText
    in_string: Optional[bool] = None  # true if the line may begin inside a string literal


@dataclass
class Lookups:
    """The raw facts from which `resolve` finds the exact line of a call in a chain of calls."""

    name: UserText  # as the user's source has it
    lines: List[int]  # those on which the frame has looked up that name, if it has done so twice


@dataclass
class Call:
    """A call from the user's code into TensorFlow, directly or through a library."""

    frames: List[Frame]  # the user's own, innermost first
    name: UserText  # what was called in TensorFlow
    library: Optional[UserText] = None  # the library that called it for the user
    library_call: Optional[UserText] = None  # what the user called in that library
    lookups: Optional[Lookups] = None  # `resolve` clears this


@dataclass
class Thread:
    """The stack of one thread."""

    name: UserText
    frames: List[Frame]  # innermost first


@dataclass
class Opened:
    """The first event of every stream."""

    format: int
    role: StreamRole
    pid: int
    parent_pid: int
    time: float
    rank: Optional[int] = None


@dataclass
class Thinned:
    """The second event of a stream whose parts up to this number have been folded into its head."""

    through: int


@dataclass
class Note:
    """Something that could not be measured, and why."""

    text: str
    detail: Optional[UserText] = None
