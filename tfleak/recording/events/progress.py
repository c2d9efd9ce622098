"""Events about how far the job has come, and what it has yet to do."""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Frame, UserText
from tfleak.recording.events.kinds import HandlerUnit, KerasRunKind, LoopKind, PhaseKind, WorkKind

# The kind of Phase or Loop that each of these methods of a Keras model makes.
KERAS_RUNS: Dict[str, KerasRunKind] = {
    "fit": "fit", "evaluate": "evaluate", "predict": "predict",
    "fit_generator": "fit", "evaluate_generator": "evaluate", "predict_generator": "predict",
}  # fmt: skip
# The first variable of a `for` over one of these calls goes up by one, unless the call has more
# positional arguments than this.
COUNTING_CALLS = {"enumerate": 2, "range": 2, "trange": 2, "count": 1}


@dataclass
class Phase:
    """A part of the job that repeats: its outermost loop, or a Keras call outside any loop."""

    id: int
    kind: PhaseKind
    frame: Frame
    variable: Optional[UserText] = None
    planned: Optional[int] = None  # rounds of the loop, or epochs of the fit
    handlers: List[int] = field(default_factory=list)  # the ids of the Handlers that it runs inside


@dataclass
class Work:
    """A statement that has not run yet."""

    kind: WorkKind
    frame: Frame


@dataclass
class Condition:
    """The test `counter SIGN limit`, or `counter % period SIGN limit`. Samples have its numbers."""

    id: int
    sign: str  # a comparison such as ">=", or "unknown" for some other test of a counter
    is_periodic: bool = False
    is_certain: bool = True  # otherwise it is a counter only if it is seen to move
    # These two are known if only the variables of `for` loops change the counter.
    first: Optional[float] = None  # its value in the first round
    loop_depth: Optional[int] = None  # of the outermost of those loops, as in `Sample.loops`


@dataclass
class Branch:
    """Costly work in a loop that runs only at some points of the loop's progress."""

    kind: WorkKind
    frame: Frame
    depth: int  # of the loop whose body has it, as in `Sample.loops`
    alternatives: List[List[Condition]]  # it runs when all the conditions of any one hold
    lines: Optional[List[int]] = None  # its first and last, in the frame's file


@dataclass
class Loop:
    """One of the user's loops, or of Keras's. A Sample says how far through it the job is."""

    id: int
    kind: LoopKind
    frame: Frame
    dataset: Optional[int] = None  # the Consumer or Node that it goes through
    validation: Optional[int] = None  # the Node that `fit` will validate on
    may_stop_early: bool = False
    resets: List[UserText] = field(default_factory=list)  # the variables that each round resets
    batch_size: Optional[int] = None  # this and `examples` are set if Keras was given arrays
    examples: Optional[int] = None
    # The first work of each kind after it in the source, up to the end of the enclosing loop.
    followed_by: List[Work] = field(default_factory=list)
    fewest_rounds: int = 0  # the rounds that it makes even if it stops early


@dataclass
class Handler:
    """A user's function that is called by a library other than TensorFlow or Keras.

    For Optuna and KerasTuner, it is the line that starts a search, and a call is one trial.
    """

    id: int
    frame: Frame
    unit: HandlerUnit
    within: Optional[int] = None  # the Handler that was running then, which may go unrecorded
    planned: Optional[int] = None  # the trials of a search


@dataclass
class Handled:
    """Counts a Handler's calls so far, and its lines' bytes without nested Handlers'."""

    handler: int
    begun: int
    ended: int
    allocated: int
    kept: int
    allocated_in_loop: int = 0  # the bytes allocated inside a loop of the user's own
    is_counted: bool = True  # otherwise its calls are so quick that most go unseen


@dataclass
class Listening:
    """A server's own code has been seen running, whether or not a request came."""


@dataclass
class StepLabel:
    """The job marks its own steps from here on."""

    label: UserText
