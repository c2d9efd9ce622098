"""What the job does that leaks if it is repeated, and what it does to free memory."""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Frame, UserText


@dataclass
class Census:
    """How many things a Node, Consumer or Activity has made, and how many still exist.

    Under a Node's negated id, the arrays that its datasets copied.
    """

    subject: int
    made: int
    alive: int


@dataclass
class Activity:
    """A place where the job does something that leaks if a loop repeats it. A Census counts it."""

    id: int
    # trace, graph-op, session, partial-run, model, saved-model, fit, evaluate, predict, compile,
    # gradient, py_function, table, enqueue, insert, process, out-of-memory or clear_session
    kind: str
    frames: List[Frame]  # the user's own, innermost first
    name: UserText  # what the innermost of them called
    capacity: Optional[int] = None  # of the queue that it enqueues to
    written: Optional[Frame] = None  # the line itself, if that is in a function being traced


@dataclass
class Argument:
    """An argument, or a part of one, that differed from one trace to the next."""

    name: UserText
    kind: str  # what differed: number, string, shape, dtype, length or object
    changes: int
    examples: List[UserText]


@dataclass
class Traces:
    """What a trace Activity has traced so far."""

    activity: int
    function: UserText
    defined: Optional[Frame] = None  # if it is the user's
    functions: int = 0  # how many tf.functions or datasets were made of it
    for_dataset: bool = False
    relaxed: bool = False  # it has reduce_retracing
    arguments: List[Argument] = field(default_factory=list)


@dataclass
class OpCounts:
    """The commonest types of the ops that a graph-op Activity has added since a session ran."""

    activity: int
    types: Dict[str, int]


@dataclass
class OpenTape:
    """Where the gradient tape that has been recording for longest was opened, or None."""

    frame: Optional[Frame] = None


@dataclass
class Deleted:
    """The job has run this `del` of a variable, or has set it to None."""

    name: UserText
    frame: Frame
    assigned: List[int]  # the lines of the same file that gave it its value


@dataclass
class LayerTraits:
    """What the Keras layers and models made so far have that makes some advice unsafe.

    It is written once the first layer exists, and again whenever a trait is added.
    """

    # functional (or Sequential), random (such as Dropout), batch-normalization or own-train-step
    traits: List[str]


@dataclass
class Remedy:
    """The job's source has this call: gc.collect or malloc_trim."""

    name: str
    frame: Frame
