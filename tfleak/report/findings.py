"""What a report says is wrong."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.names import Kind, Method, Verdict
from tfleak.report.words import device_name


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The rate of a leak."""

    bytes: int
    per: Annotated[str, "The repetition, such as step or epoch."]
    repetitions: Annotated[int, "How many were seen."]
    total_bytes: Annotated[int | None, "With the other leaks of the same loop and device."] = None
    limit_reached_at: Annotated[int | None, "The repetition, counting all that grows."] = None
    limit_reached_at_step: int | None = None
    limit_reached_in_seconds: Annotated[float | None, "From the end of the recording."] = None
    seconds_each: Annotated[float | None, "For one repetition."] = None


@dataclass(frozen=True, kw_only=True)
class NativeFrame:
    """A function of C or C++."""

    function: Annotated[str, "Demangled and shortened or, with no symbol, its offset."]
    library: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault. Its sentences mark code with backticks."""

    verdict: Annotated[Verdict, "leak, retained or allocator."]
    kind: Annotated[Kind, "See causes.md."]
    summary: str
    file: str | None = None
    line: int | None = None
    source: str | None = None
    called_from: list[str] = field(default_factory=list)
    stage: Annotated[str | None, "The tf.data method or class at that line."] = None
    pipeline: str | None = None
    device: Annotated[str, "host, gpu:N by NVML's index, or gpu if that is unknown."] = "host"
    rank: int | None = None
    ranks: Annotated[list[int], "All that have it, in a job of several."] = field(
        default_factory=list
    )
    limit_bytes: Annotated[int | None, "The device's."] = None
    in_use_bytes: Annotated[int | None, "The most of the device that was in use."] = None
    pid: int | None = None
    held_bytes: Annotated[int | None, "The holder's peak. For a leak, what it added over the run."]
    ceiling_bytes: int | None = None
    still_filling: bool = False
    method: Method
    growth: Growth | None = None
    kept_by: Annotated[str | None, "The expression for the Python object that keeps it."] = None
    evidence: list[str]
    fix: str
    native_stack: Annotated[
        list[NativeFrame] | None, "Where it was allocated, innermost first, if no object keeps it."
    ] = None

    @property
    def place_of_memory(self) -> str:
        return device_name(self.device)
