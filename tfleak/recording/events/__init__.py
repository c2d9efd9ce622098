"""The events that a recording is made of.

    common.py      the start of a stream, notes, and `Frame`, which is a line of source
    process.py     `Sample`, the counters of one process, and that process's software
    supervisor.py  the job as it is seen from outside
    holders.py     who holds how much memory
    pipelines.py   tf.data's stages, datasets and iterators
    progress.py    loops, phases, handlers, and work that has yet to run
    activities.py  calls that leak if a loop repeats them
    surveys.py     why memory stays alive
    reruns.py      the results of `verify`, `forecast` and `--try`
    patches.py     the results of `fix`
    raw.py         raw facts, which `tfleak.resolve` turns into the events above
    kinds.py       the values that a field such as `kind` can have

Fields may be added, with a default. Sizes are bytes, times are seconds since the Unix epoch, and
None means unknown. A `round` in a field's name is an iteration of a loop. Annotations use `typing`
because the reader evaluates them on Python 3.7.
"""

from typing import Union

from tfleak.recording.events import raw
from tfleak.recording.events.activities import (
    Activity,
    Argument,
    Census,
    Deleted,
    FunctionCreation,
    LayerTraits,
    OpCounts,
    OpenTape,
    Remedy,
    RepeatedOps,
    Traces,
)
from tfleak.recording.events.common import (
    Call,
    Frame,
    Guard,
    LibraryFrame,
    LibraryPath,
    LibraryStore,
    NamedValue,
    Note,
    Opened,
    Thinned,
    Thread,
    UserText,
)
from tfleak.recording.events.holders import (
    Device,
    Holding,
    LargeAllocation,
    Line,
    Part,
    Peak,
    Pool,
    Reserve,
    Shortage,
)
from tfleak.recording.events.patches import PatchEffect, PatchOutcome, PatchTrial
from tfleak.recording.events.pipelines import (
    AUTOTUNE,
    ENDLESS,
    Component,
    Consumer,
    Flow,
    Node,
    RuntimeNode,
    Stage,
)
from tfleak.recording.events.process import Exit, Interpreter, Sample, Setting, Stalled, TensorFlow
from tfleak.recording.events.progress import (
    Branch,
    Condition,
    Handled,
    Handler,
    Listening,
    Loop,
    Phase,
    StepLabel,
    Work,
)
from tfleak.recording.events.raw import SourceText
from tfleak.recording.events.reruns import Resized, Trial, Tried
from tfleak.recording.events.supervisor import (
    VARIABLES,
    CgroupSample,
    Ended,
    Frozen,
    Gpu,
    GpuLost,
    GpuSample,
    Launch,
    NoGpu,
    TreeSample,
)
from tfleak.recording.events.surveys import (
    Container,
    Keeper,
    NativeFunction,
    NativeStacks,
    Reference,
    Survey,
    Symbol,
)

FORMAT_VERSION = 2

Event = Union[
    Opened, Note, Launch, TreeSample, Gpu, GpuSample, NoGpu, Ended, Interpreter, TensorFlow, Stage,
    Node, RuntimeNode, Line, Consumer, Phase, StepLabel, Sample, Holding, Census,
    Activity, Traces, OpCounts, OpenTape, Deleted, Remedy, Survey, Keeper, Container, Exit,
    Setting, Tried, Trial, Thinned, CgroupSample, GpuLost, Frozen, Device, Pool, Shortage, Stalled,
    Reserve, Peak, Loop, Flow, Resized, NativeStacks, Symbol,
    Handler, Handled, Listening, Branch, LayerTraits, RepeatedOps,
    LibraryPath, LibraryStore, FunctionCreation, PatchOutcome,
    # Raw facts, one on each line.
    SourceText,
    raw.LoadedCode,
    raw.RunningFunction,
    raw.ClearedVariable,
    raw.AdoptedStage,
    raw.AllocationPath,
    raw.HandlerAllocations,
    raw.KeeperFacts,
    raw.Tallies,
    raw.FrameValues,
    raw.LoopContext,
    raw.LoopStates,
    raw.DataFiles,
    raw.DataFileSizes,
]  # fmt: skip
