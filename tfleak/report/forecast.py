"""The forecast of whether the job will fit in memory."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.enums import Method


@dataclass(frozen=True, kw_only=True)
class ForecastPoint:
    """The predicted host memory at a future moment, with its range."""

    step: int | None
    seconds: Annotated[float, "Counted from the start of the recording."]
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
    due_in_seconds: Annotated[float | None, "Counted from the end of the recording."] = None


@dataclass(frozen=True, kw_only=True)
class MemoryRequest:
    """How much RAM to ask a scheduler for."""

    bytes: int
    kubernetes: Annotated[str, "The value for `memory:`, such as 12Gi."]
    slurm: Annotated[str, "The value for --mem, such as 12G."]
    peak_bytes: Annotated[int, "The forecast's high estimate, to which a margin was added."]
    includes_leak: Annotated[bool, "Whether it covers a leak, and so only the planned length."]
    ranks: Annotated[int | None, "In a job of ranks, how many of them on a node it is for."]

    @property
    def summary(self) -> str:
        """The recommendation as a sentence."""
        scope = ""
        if self.ranks == 1:
            scope = " for each rank on a node"
        elif self.ranks:
            scope = f" for a node's {self.ranks} ranks"
        if self.includes_leak:
            scope += ", with the leak, for a run of this length"
        return (
            f"Memory to request{scope}: `memory: {self.kubernetes}` in Kubernetes,"
            f" `--mem={self.slurm}` in Slurm."
        )


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The peak at the job's planned end. For a job that finished, it is what was measured."""

    summary: str
    fits: Annotated[
        bool | None, "Whether the job fits on both the host and the GPU. Null if that is not known."
    ] = None
    peak_host_bytes: int | None = None
    low_bytes: int | None = None
    high_bytes: int | None = None
    limit_bytes: int | None = None
    planned_steps: int | None = None
    limit_reached_at_step: Annotated[
        int | None, "The step at which the limit is reached, if the job runs that long."
    ] = None
    limit_reached_in_seconds: Annotated[float | None, "Counted from the end of the recording."] = (
        None
    )
    assumptions: list[str] = field(default_factory=list)
    is_settled: Annotated[
        bool, "Whether more of the same steps would change the forecast little."
    ] = False
    pending: Annotated[
        list[PendingWork], "Work that is not counted. If there is any, `fits` is not true."
    ] = field(default_factory=list)
    can_end_early: Annotated[
        bool, "Whether the job may stop early. The peak still assumes its full length."
    ] = False
    peak_gpu_bytes: Annotated[int | None, "The peak of live bytes in the fullest GPU pool."] = None
    gpu_low_bytes: int | None = None
    gpu_high_bytes: int | None = None
    gpu_limit_bytes: int | None = None
    gpu_method: Annotated[
        Method | None, "The GPU's figures are estimated if they come from a run on a CPU."
    ] = None
    gpu_summary: str | None = None
    largest_batch: Annotated[
        int | None, "The largest batch size that fits, from the reruns of tfleak forecast."
    ] = None
    batch_summary: str | None = None
    batches: list[BatchRow] = field(default_factory=list)
    ahead: list[ForecastPoint] = field(default_factory=list)
    request: Annotated[
        MemoryRequest | None, "Null unless the job is known to fit in some amount of RAM."
    ] = None
