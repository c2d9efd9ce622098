"""The top-level record of a report."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.enums import Verdict
from tfleak.report.findings import Finding
from tfleak.report.forecast import Forecast
from tfleak.report.holders import History, HolderRow, InFlight, LineRow, Memory, StageRow
from tfleak.report.peaks import Peak
from tfleak.report.run import Cgroup, GpuRow, RankRow, Run, Stall, TrialRow

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Report:
    """What report.json holds. Sizes are bytes, and an unknown figure is null, never 0."""

    schema: Annotated[int, "The version of this format."] = SCHEMA
    verdict: Verdict
    headline: Annotated[str, "The answer, and whether the job fits."]
    details: Annotated[list[str], "What else the run showed, and what to run next."]
    run: Run
    findings: Annotated[list[Finding], "The problems found, worst first."]
    stages: Annotated[list[StageRow], "The tf.data stages, in pipeline order."]
    lines: Annotated[list[LineRow], "The lines that held the most outside any stage."]
    memory: Memory | None
    gpus: list[GpuRow]
    notes: Annotated[list[str], "What could not be measured, and why."]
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
    forecast: Forecast | None = None
    in_flight: list[InFlight] = field(default_factory=list)
    ranks: list[RankRow] = field(default_factory=list)
    shown_rank: Annotated[
        int | None, "In a report that merges ranks, the rank whose figures are shown."
    ] = None
