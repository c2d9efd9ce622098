"""Events about operations that leak if the job repeats them, and about how it frees memory."""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Call, Frame, UserText
from tfleak.recording.events.kinds import ActivityKind, ArgumentKind


@dataclass
class Census:
    """Counts the objects that a Node, Consumer or Activity has made, and those still alive.

    `subject` is the id of that event. A Node's negated id counts the arrays that its datasets
    copied.
    """

    subject: int
    made: int
    alive: int


@dataclass
class Activity:
    """A place where the job does something that leaks if a loop repeats it. A Census counts it."""

    id: int
    kind: ActivityKind
    frames: List[Frame]  # the user's own, innermost first
    name: UserText  # what the innermost of them called
    capacity: Optional[int] = None  # of the queue that it enqueues to
    written: Optional[Frame] = None  # the line itself, if that is in a function being traced


@dataclass
class Argument:
    """An argument, or a part of one, that differed from one trace to the next."""

    name: UserText
    kind: ArgumentKind
    changes: int
    examples: List[UserText]


@dataclass
class Traces:
    """The tf.function traces that an Activity of kind "trace" has made so far."""

    activity: int
    function: UserText
    defined: Optional[Frame] = None  # if it is the user's
    functions: int = 0  # how many tf.functions or datasets were made of it
    for_dataset: bool = False
    relaxed: bool = False  # it has reduce_retracing
    arguments: List[Argument] = field(default_factory=list)
    # These two are set once the function has been traced a few times.
    has_random_ops: Optional[bool] = None  # Stateless ones, which take a seed tensor, do not count.
    varying_dtypes: Optional[List[str]] = None  # of the scalar constants that two traces differ in


@dataclass
class FunctionCreation:
    """The call that created most of the `tf.function`s that an Activity has traced.

    It replaces any earlier one.
    """

    activity: int
    call: Call


@dataclass
class OpCounts:
    """The commonest types of the ops that a graph-op Activity has added since a session ran."""

    activity: int
    types: Dict[str, int]


@dataclass
class RepeatedOps:
    """The same calls have added their ops to one function's graph many times, within one trace."""

    id: int  # one for each graph
    graph_ops: int
    ops: int  # those that were repeated. Counting began when the graph was already large
    repeats: int  # the fewest times that any of those calls ran
    frames: List[Frame]  # the user's lines within the trace, innermost first
    callers: List[Frame]  # the user's lines that started the trace
    loop: Optional[Frame] = None  # `resolve` finds the loop around one of `frames`


@dataclass
class OpenTape:
    """Says where the longest-running gradient tape was opened. None means that none is open."""

    frame: Optional[Frame] = None


@dataclass
class Deleted:
    """The job has run this `del` of a variable, or has set it to None."""

    name: UserText
    frame: Frame
    assigned: List[int]  # the lines of the same file that gave it its value


@dataclass
class LayerTraits:
    """The traits of the job's Keras layers and models that make some advice unsafe.

    It is written once the first layer exists, and again whenever a trait is added.
    """

    # functional (or Sequential), random (such as Dropout), batch-normalization or own-train-step
    traits: List[str]


@dataclass
class Remedy:
    """The job's source has this call: gc.collect or malloc_trim."""

    name: str
    frame: Frame
