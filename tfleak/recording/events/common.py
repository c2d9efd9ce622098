"""The events that any stream may have, and the records that many events contain."""

from dataclasses import dataclass, field
from typing import Dict, List, NewType, Optional

from tfleak.recording.events.kinds import StreamRole

# Text that came from the user's code, files or machine. A shared report must be able to drop it.
UserText = NewType("UserText", str)

LONGEST_SOURCE = 200  # characters of a line in a Frame
UNRECORDED_STRING = '"..."'  # as the value of a NamedValue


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
class NamedValue:
    """An expression in a library's source, and its value as source text."""

    name: UserText
    value: UserText


@dataclass
class Guard:
    """A condition that decides whether a library's line runs."""

    line: int
    condition: UserText
    outcome: bool  # the one for which the line runs
    values: List[NamedValue]


@dataclass
class LibraryFrame:
    """A line of a library, other than TensorFlow, Keras or NumPy, below the user's line.

    A list of these is a library path, and is innermost first.
    """

    package: UserText
    frame: Frame
    guards: List[Guard] = field(default_factory=list)  # within its function, the nearest first
    arguments: List[NamedValue] = field(default_factory=list)  # of the calls on the line
    parameters: List[NamedValue] = field(default_factory=list)  # of its function
    # The line of a loop around it in its function, unless one of the user's loops leads here too.
    loop_line: Optional[int] = None
    # The raw facts from which `resolve` fills in the guards and values, keyed as "params.cache".
    recorded_values: Optional[Dict[str, UserText]] = None


@dataclass
class Call:
    """A call from the user's code into TensorFlow, directly or through a library."""

    frames: List[Frame]  # the user's own, innermost first
    name: UserText  # what was called in TensorFlow
    library: Optional[UserText] = None  # the library that called it for the user
    library_call: Optional[UserText] = None  # what the user called in that library
    lookups: Optional[Lookups] = None  # `resolve` clears this
    library_path: Optional[List[LibraryFrame]] = None


@dataclass
class LibraryPath:
    """The commonest library path of an Activity or a Line. It replaces any earlier one."""

    subject: int
    path: List[LibraryFrame]
    # A Line has one path for most of its bytes, and another for most of its latest growth.
    is_of_growth: bool = False


@dataclass
class LibraryStore:
    """The line of a library that adds to a Keeper, when none of the user's does."""

    keeper: int
    line: LibraryFrame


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
