"""Whether the job will fit."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.names import Method


@dataclass(frozen=True, kw_only=True)
class ForecastPoint:
    """Host memory at a moment that is still to come."""

    step: int | None
    seconds: Annotated[float, "From the start of the recording."]
    bytes: int
    low_bytes: int
    high_bytes: int


@dataclass(frozen=True, kw_only=True)
class BatchRow:
    """What the job needs at one batch size."""

    batch_size: int
    peak_host_bytes: int | None
    peak_gpu_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class PendingWork:
    """Work that the job has yet to do, and whose memory the forecast does not count."""

    reason: Annotated[str, "Why its memory is unknown, as a clause."]
    file: str
    line: int
    due_in_seconds: Annotated[float | None, "From the end of the recording."] = None


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The peak at the job's planned end. For a job that finished, it is what was measured."""

    summary: str
    fits: Annotated[bool | None, "On the host and the GPU. Null without grounds for either."] = None
    peak_host_bytes: int | None = None
    low_bytes: int | None = None
    high_bytes: int | None = None
    limit_bytes: int | None = None
    planned_steps: int | None = None
    limit_reached_at_step: Annotated[int | None, "If the job goes on for that long."] = None
    limit_reached_in_seconds: Annotated[float | None, "From the end of the recording."] = None
    assumptions: list[str] = field(default_factory=list)
    is_settled: Annotated[bool, "More of the same steps would change little."] = False
    pending: Annotated[list[PendingWork], "With any, `fits` is not true."] = field(
        default_factory=list
    )
    can_end_early: Annotated[bool, "The peak is still that of its full length."] = False
    peak_gpu_bytes: Annotated[int | None, "Live in the fullest pool."] = None
    gpu_low_bytes: int | None = None
    gpu_high_bytes: int | None = None
    gpu_limit_bytes: int | None = None
    gpu_method: Annotated[Method | None, "Estimated, from a run on a CPU."] = None
    gpu_summary: str | None = None
    largest_batch: Annotated[int | None, "From the reruns of tfleak forecast."] = None
    batch_summary: str | None = None
    batches: list[BatchRow] = field(default_factory=list)
    ahead: list[ForecastPoint] = field(default_factory=list)
