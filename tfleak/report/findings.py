"""The problems that a report names."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.enums import Kind, Method, Verdict
from tfleak.report.fixes import Fix
from tfleak.report.holders import BandKey
from tfleak.report.json_values import NOT_IN_JSON
from tfleak.report.words import device_name, upper_first


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The rate of a leak."""

    bytes: int
    per: Annotated[str, "The unit of repetition, such as step or epoch."]
    repetitions: Annotated[int, "How many repetitions were recorded."]
    total_bytes: Annotated[
        int | None, "The combined rate of all the leaks in the same loop and device."
    ] = None
    limit_reached_at: Annotated[
        int | None, "The repetition at which all the growth together reaches the limit."
    ] = None
    limit_reached_at_step: int | None = None
    limit_reached_in_seconds: Annotated[float | None, "Counted from the end of the recording."] = (
        None
    )
    seconds_each: Annotated[float | None, "The duration of one repetition."] = None


@dataclass(frozen=True, kw_only=True)
class NativeFrame:
    """A frame of a C or C++ stack."""

    function: Annotated[str, "The demangled, shortened name, or an offset if there is no symbol."]
    library: str


@dataclass(frozen=True, kw_only=True)
class LibraryCondition:
    """A condition in a library that decides whether one of its lines runs."""

    line: int
    source: str
    outcome: Annotated[bool, "The outcome for which the line runs."]
    values: Annotated[dict[str, str], "The values that it reads, as source text."]


@dataclass(frozen=True, kw_only=True)
class LibraryLine:
    """A line of a library that ran below the user's line."""

    package: str
    file: Annotated[str, "The path from the package's name on."]
    line: int
    function: str
    source: str
    conditions: Annotated[list[LibraryCondition], "Those in its function, the nearest first."]
    values: Annotated[
        dict[str, str], "The line's arguments and its function's parameters, as source text."
    ]


@dataclass(frozen=True, kw_only=True)
class SourceLine:
    """A line in an excerpt of the user's source."""

    line: int
    indent: int  # in spaces
    source: str


@dataclass(frozen=True, kw_only=True)
class Patch:
    """A remedy that tfleak fix has tested. The diff is in fix.patch, and not in any report."""

    safe: bool
    changes: Annotated[str | None, "What an unsafe patch changes, or may change, in the results."]
    before_bytes: Annotated[int, "The job's memory in a rerun without the patch, usually its peak."]
    after_bytes: int
    step_time_ratio: Annotated[float | None, "A step's time with the patch over that without it."]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One memory problem, with its evidence and fix. Its sentences mark code with backticks."""

    verdict: Annotated[Verdict, "leak, retained or allocator."]
    kind: Annotated[Kind, "See causes.md."]
    summary: str
    file: str | None = None
    line: int | None = None
    source: str | None = None
    called_from: list[str] = field(default_factory=list)
    library_path: Annotated[
        list[LibraryLine], "The calls below that line, outermost first, up to TensorFlow or Keras."
    ] = field(default_factory=list)
    stage: Annotated[str | None, "The tf.data method or class at that line."] = None
    pipeline: str | None = None
    device: Annotated[str, "host, gpu:N by NVML's index, or gpu if that is unknown."] = "host"
    rank: int | None = None
    ranks: Annotated[list[int], "In a job of several ranks, all those that have this finding."] = (
        field(default_factory=list)
    )
    limit_bytes: Annotated[int | None, "The memory limit of the device."] = None
    in_use_bytes: Annotated[int | None, "The peak memory in use on the device."] = None
    pid: int | None = None
    held_bytes: Annotated[int | None, "The holder's peak. For a leak, what it added over the run."]
    ceiling_bytes: int | None = None
    still_filling: bool = False
    method: Method
    growth: Growth | None = None
    kept_by: Annotated[
        str | None, "An expression for the Python object that retains the memory."
    ] = None
    evidence: list[str]
    fix: str
    # Whether `summary` begins with a stage's name, which must keep its case.
    starts_with_name: bool = field(default=False, metadata=NOT_IN_JSON)
    # The values that `fix` was written from.
    fixes: tuple[Fix, ...] = field(default=(), metadata=NOT_IN_JSON)
    native_stack: Annotated[
        list[NativeFrame] | None,
        "The allocating stack, innermost first, if no Python object retains the memory.",
    ] = None
    patch: Patch | None = None
    # The holders in its rank's history whose memory the finding explains.
    holders: tuple[BandKey, ...] = field(default=(), metadata=NOT_IN_JSON)
    # Its line with a few neighbours. Only report.html has them, and never that of a bundle.
    excerpt: tuple[SourceLine, ...] = field(default=(), metadata=NOT_IN_JSON)

    @property
    def opening(self) -> str:
        """The summary as the start of a sentence."""
        return self.summary if self.starts_with_name else upper_first(self.summary)

    @property
    def device_in_words(self) -> str:
        """The device in words, such as "the host" or "GPU 0"."""
        return device_name(self.device)
