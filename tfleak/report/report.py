"""The top-level record of a report, and its records of how the job ran and on which devices."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.call_paths import CallPath
from tfleak.report.enums import Verdict
from tfleak.report.findings import Finding
from tfleak.report.forecast import Forecast
from tfleak.report.holders import History, HolderRow, InFlight, LineRow, Memory, StageRow
from tfleak.report.json_values import NOT_IN_JSON
from tfleak.report.notes import Note
from tfleak.report.peaks import Peak

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class ChangeRow:
    """A change from --try."""

    change: str
    applied: bool
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Run:
    """How the job ran and ended."""

    command: list[str]
    exit_code: int | None
    end: Annotated[str | None, "exited, exception, signal, oom-killed, interrupted or limit."]
    ending: Annotated[str | None, "A sentence about how the job ended, unless it simply succeeded."]
    seconds: float | None
    steps: int
    epochs: int
    peak_host_bytes: int | None
    late_host_bytes: Annotated[
        int | None, "The median host memory over the last quarter of the steps."
    ]
    limit_bytes: int | None
    limit_source: Annotated[str | None, "cgroup, RAM, Slurm, ulimit -v or --limit."]
    is_running: bool
    host: Annotated[str | None, "The host's name, if the run is one rank of a job."]
    rank: int | None
    ranks: int | None
    changes: list[ChangeRow]
    shared_limit: Annotated[
        str | None, "A key that is the same for the ranks of a host that share one limit."
    ] = None
    ranks_on_node: Annotated[
        int | None, "How many ranks share the limit, if the launcher says."
    ] = None


@dataclass(frozen=True, kw_only=True)
class TrialRow:
    """A rerun by tfleak verify."""

    change: str
    outcome: str
    measure: str | None
    before_bytes: int | None
    after_bytes: int | None
    text: str


@dataclass(frozen=True, kw_only=True)
class RankRow:
    """One rank of a job."""

    rank: int
    host: str | None = None
    verdict: Verdict
    steps: int
    peak_host_bytes: int | None
    end: Annotated[str | None, "exited, exception, signal, oom-killed, interrupted or limit."] = (
        None
    )
    differs: Annotated[str | None, "How this rank differs from the others."] = None


@dataclass(frozen=True, kw_only=True)
class ThreadRow:
    """Where a thread was stuck."""

    pid: int
    name: str
    stack: Annotated[list[str], "The frames, innermost first."]


@dataclass(frozen=True, kw_only=True)
class Stall:
    """A period before the job's end in which it made no progress."""

    seconds: float
    step: int
    waiting_on: str | None
    holds_gil: bool
    swap_bytes: int | None
    threads: list[ThreadRow]


@dataclass(frozen=True, kw_only=True)
class Cgroup:
    """The cgroup's memory when its anonymous and shared pages together were highest."""

    anonymous_bytes: int
    shared_bytes: int
    file_bytes: int


@dataclass(frozen=True, kw_only=True)
class GpuPoint:
    """The memory of the whole device, the job and its live tensors as a step began."""

    step: int
    device_bytes: int | None
    process_bytes: int | None
    live_bytes: int | None
    peak_live_bytes: Annotated[int | None, "The most that was live before the next point."] = None


@dataclass(frozen=True, kw_only=True)
class GpuRow:
    """One GPU or MIG instance."""

    index: Annotated[int | None, "The GPU's index in NVML."]
    name: str | None
    rank: int | None = None
    is_mig_instance: bool
    tensorflow_name: str | None
    visible: bool | None = None
    total_bytes: int | None
    peak_device_bytes: int | None
    peak_process_bytes: int | None
    peak_live_bytes: int | None
    peak_workspace_bytes: Annotated[
        int | None, "Optional scratch space, mostly cuDNN's. It is not in peak_live_bytes."
    ] = None
    peak_reserved_bytes: Annotated[int | None, "The most that TensorFlow's pool reserved."]
    others_bytes: Annotated[int | None, "The memory that other processes use."]
    lost_at_step: int | None
    steps: list[GpuPoint]

    @property
    def in_use(self) -> bool:
        """Whether the job uses this GPU, or might."""
        return bool(self.tensorflow_name or self.peak_process_bytes or self.visible is not False)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What report.json holds. Sizes are bytes, and an unknown figure is null, never 0."""

    schema: Annotated[int, "The version of this format."] = SCHEMA
    verdict: Verdict
    headline: Annotated[str, "The answer, and whether the job fits."]
    details: Annotated[list[Note], "What else the run showed, and what to run next."]
    run: Run
    findings: Annotated[list[Finding], "The problems found, worst first."]
    stages: Annotated[list[StageRow], "The tf.data stages, in pipeline order."]
    lines: Annotated[list[LineRow], "The lines that held the most outside any stage."]
    memory: Memory | None
    gpus: list[GpuRow]
    notes: Annotated[list[Note], "What could not be measured, and why."]
    environment: dict[str, str]
    remedies: Annotated[
        list[str], "The remedies that the job already applies, by their --try names."
    ]
    trials: list[TrialRow]
    cgroup: Cgroup | None
    last_holders: Annotated[
        list[HolderRow], "The largest holders at the end, unless the job succeeded."
    ]
    stall: Stall | None
    history: History | None = None
    peaks: Annotated[list[Peak], "The peaks of live tensors, the fullest device first."] = field(
        default_factory=list
    )
    call_paths: list[CallPath] = field(default_factory=list, metadata=NOT_IN_JSON)
    forecast: Forecast | None = None
    patch_trials: Annotated[list[str], "What tfleak fix tested, and what came of it."] = field(
        default_factory=list
    )
    in_flight: list[InFlight] = field(default_factory=list)
    ranks: list[RankRow] = field(default_factory=list)
    interim_as_of: Annotated[
        str | None, "In a file that was saved while the job ran, the time in ISO 8601. Else null."
    ] = None
    shown_rank: Annotated[
        int | None, "In a report that merges ranks, the rank whose figures are shown."
    ] = None
