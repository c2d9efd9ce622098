"""What a forecast assumes and what it does not know, as values that can be compared.

An `Assumption` is printed as a sentence. An `Unknown` is a reason why the peak could be higher than
forecast, and is printed as a clause after "Can't tell if it fits, as".
"""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Protocol

from tfleak.analysis.accounts.account import Account
from tfleak.recording.events.kinds import LoopKind, WorkKind
from tfleak.report.words import counted, roughly, size, upper_first

_WORK_NAMES: dict[WorkKind, str] = {
    "fit": "`fit`",
    "evaluate": "`evaluate`",
    "predict": "`predict`",
    "validation": "validation in `fit`",
    "checkpoint": "the checkpoint",
    "callback": "a callback of `fit`",
    "loop": "the loop",
}


class Assumption(Protocol):
    """Something that a forecast takes for granted."""

    def sentence(self) -> str: ...


class Unknown(Protocol):
    """A reason why the peak could be higher than forecast."""

    def clause(self) -> str: ...


class UnknownAboutJob(Enum):
    """The unknowns that need no particulars."""

    NOT_IN_A_LOOP = "it was not in a loop when it was last seen"
    TOO_FEW_STEPS = "too few of its steps were seen"
    LATER_MAPPINGS = "it is filling memory that it reserved earlier, and may reserve more"
    SHARED_MEMORY = "shared memory of unknown size is being written"

    def clause(self) -> str:
        return self.value


class Missing(Enum):
    """What is not known about one holder."""

    FINAL_SIZE = "{holder} is still growing, and its final size is unknown"
    END_OF_GROWTH = "{holder} was still growing"
    RESIDENT_SIZE = "what {holder} keeps has not been written to yet"
    UNREAD_SIZE = "{holder} has not been read yet, and its size is unknown"
    WORKER_LIFETIME = "{holder} grows in workers, and only one was seen to be replaced"


@dataclass(frozen=True)
class UnknownAboutHolder:
    """One holder's future size cannot be worked out."""

    holder: str
    missing: Missing

    def clause(self) -> str:
        return self.missing.value.format(holder=self.holder)


@dataclass(frozen=True)
class UnknownPerIteration:
    """The outer loop has run too few times to show what each iteration keeps."""

    unit: str

    def clause(self) -> str:
        return f"too few {self.unit}s were seen to know what each leaves behind"


@dataclass(frozen=True)
class NotRunYet:
    """Work, such as validation, whose memory has never been measured."""

    kind: WorkKind
    location: str

    def clause(self) -> str:
        return f"{_name_work(self.kind, self.location)} has not run yet"


@dataclass(frozen=True)
class RunTooRarely:
    """Work that has run too few times to show in a trend, and that may need too much."""

    kind: WorkKind
    location: str
    runs: int
    bytes: float
    is_kept: bool  # each run keeps `bytes`. Otherwise it needs them only while it runs

    def clause(self) -> str:
        how_often = "once" if self.runs == 1 else f"{self.runs} times"
        if self.is_kept:
            risk = f"keep {size(self.bytes)} more each time"
        else:
            risk = f"need {size(self.bytes)} again on top of the growth"
        return f"{_name_work(self.kind, self.location)} has run only {how_often}, and may {risk}"


def _name_work(kind: WorkKind, location: str) -> str:
    return f"{_WORK_NAMES.get(kind, 'the call')} at {location}"


class General(Enum):
    """The assumptions that need no particulars."""

    RAN_TO_ITS_END = "The job ran to its end, so its peak was measured."
    NOTHING_GROWS = "Nothing grows."
    NOTHING_GROWS_IN_RAM = "Nothing grows in RAM."
    OVERHEAD_GROWS = "Overhead grows too: temporary copies, or freed memory that is kept for reuse."
    STEP_PEAKS_RISE = "Each step's peak goes on rising."
    SLACK_GROWS = "Memory that is freed but kept for reuse goes on growing."
    PREDICT_COPIES_RESULTS = "`predict` ends by joining its results and copying them into an array."
    GPU_ESTIMATED_FROM_CPU = (
        "The GPU's figure is an estimate from a run on a CPU: the tensors outside the pipelines."
        " Its range is as wide as the largest gap to a simulated GPU. It has not been compared with"
        " a real one."
    )

    def sentence(self) -> str:
        return self.value


class Course(Enum):
    """How one holder's growth is assumed to continue."""

    STEADY = "goes on at the same rate"
    SLOWS = "slows down"
    ACCELERATES = "keeps speeding up"
    STOPS_AT_CEILING = "stops at its ceiling"
    STOPS_AT_UNKNOWN_CEILING = "stops at an unknown ceiling, or at worst goes on to the end"
    NOT_COUNTED = "goes on, by an amount that is unknown and is not counted"
    NOT_RESIDENT = "has not been written to, and takes no RAM"
    ENDED_WITH_LOOP = "ended with its loop"
    ENDS_WITH_ITERATION = "ends with each pass of the loop at {loop}"
    ENDS_WITH_WORKER = "ends when its worker is replaced, at about {size}"
    FILLS_OLD_MAPPINGS = "fills memory that was reserved earlier, of which {size} is left"
    MAY_FILL_OLD_MAPPINGS = "may fill memory that was reserved earlier, and is not counted"
    PARTLY_IN_NEW_MAPPINGS = "is partly in new mappings, and that part goes on"


@dataclass(frozen=True)
class HolderGrowth:
    """One holder's growth continues in a given way."""

    holder: str
    is_line: bool
    course: Course
    # The particulars, for the courses that have one.
    loop: str = ""
    bytes: float = 0

    def sentence(self) -> str:
        preposition = "at" if self.is_line else "of"
        course = self.course.value.format(loop=self.loop, size=size(self.bytes))
        return f"The growth {preposition} {self.holder} {course}."


def assume_growth(
    account: Account, course: Course, loop: str = "", bytes: float = 0
) -> HolderGrowth:
    return HolderGrowth(account.name, bool(account.line), course, loop, bytes)


@dataclass(frozen=True)
class JoinCopies:
    """A container of arrays is concatenated after the loop."""

    container: str

    def sentence(self) -> str:
        return f"`{self.container}` is joined into one array, which copies it."


@dataclass(frozen=True)
class CacheFills:
    """A cache that is being filled takes in its whole dataset."""

    cache: str
    elements: int
    is_exact: bool
    bytes_with_overhead: float | None  # only if it is well above the elements' own size

    def sentence(self) -> str:
        count = f"{self.elements:,}" if self.is_exact else f"about {roughly(self.elements):,}"
        text = f"{self.cache} fills up with {count} elements"
        if self.bytes_with_overhead is not None:
            text += f", which take {size(self.bytes_with_overhead)} with TensorFlow's bookkeeping"
        return f"{text}."


@dataclass(frozen=True)
class ViewsPinMore:
    """A shuffle of views keeps ever more of their parents, until it levels off."""

    shuffle: str
    bytes: float
    is_length_known: bool

    def sentence(self) -> str:
        condition = "" if self.is_length_known else ", if its input lasts long enough"
        return (
            f"{self.shuffle} reaches {size(self.bytes)} with the tensors that its slices keep"
            f" alive{condition}."
        )


@dataclass(frozen=True)
class UnreadBufferFills:
    """A buffer that has been built but not read, as for validation, will be filled."""

    stage: str

    def sentence(self) -> str:
        return f"{self.stage}, which has not been read yet, fills up."


@dataclass(frozen=True)
class NoKnownEnd:
    """The job's outermost loop has no planned number of iterations."""

    location: str | None  # of the outermost loop

    def sentence(self) -> str:
        where = f" at {self.location}" if self.location else ""
        return f"The job's loop{where} has no known end."


class LoopLength(NamedTuple):
    """The planned length of a loop, with those inside it."""

    repetitions: int
    unit: str
    is_estimated: bool


@dataclass(frozen=True)
class PlannedLength:
    """The job ends when its outermost loop has made its planned iterations."""

    kind: LoopKind
    location: str
    length: LoopLength
    percent_seen: int  # 0 for under 1%

    def sentence(self) -> str:
        count = counted(self.length.repetitions, self.length.unit)
        if self.length.is_estimated:
            count = f"about {count}"
        subject = "The loop" if self.kind == "loop" else f"`{self.kind}`"
        seen = f"{self.percent_seen}%" if self.percent_seen else "under 1%"
        return f"{subject} at {self.location} runs for {count}, of which {seen} was watched."


@dataclass(frozen=True)
class IterationsKeepNothing:
    """Too few iterations of an outer loop were seen to measure what each one keeps."""

    unit: str

    def sentence(self) -> str:
        return f"Nothing else leaks from one {self.unit} to the next. Too few were seen to check."


@dataclass(frozen=True)
class RunsInFull:
    """A loop that can stop early does not do so."""

    loop: str  # such as "`fit` at train.py:20"

    def sentence(self) -> str:
        return f"{upper_first(self.loop)} runs in full, although it can end early."


@dataclass(frozen=True)
class WorkNotCounted:
    """Pending work is left out of the forecast."""

    reason: Unknown

    def sentence(self) -> str:
        return f"{upper_first(self.reason.clause())}. It is not counted."


@dataclass(frozen=True)
class OnGpu:
    """An assumption that only the GPU's forecast makes."""

    assumption: Assumption

    def sentence(self) -> str:
        return f"On the GPU: {self.assumption.sentence()}"
