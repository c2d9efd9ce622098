"""The result of analysis, as frozen dataclasses. report.json has the same fields.

The class docstrings and the `Annotated` descriptions are published in docs/report.schema.json.

    report                `Report`, the root, with the records of the run and its GPUs
    findings, forecast    the answer: what is wrong, and whether the job fits
    holders, peaks        the measurements: stages, lines, and the tensors at a peak
    call_paths            the same memory by call path, for flame graphs
    enums                 `Verdict`, `Kind`, `Method` and `Role`
    fixes, fix_wording    recommended changes as values, and their sentences
    notes                 notes and details as values, each with its sentence
    comparison            the result of comparing two reports
    json_values, schema   report.json and its schema
    words                 formats sizes, counts, durations and locations
"""

from tfleak.report.enums import Kind, Method, Role, Verdict
from tfleak.report.findings import (
    Finding,
    Growth,
    LibraryCondition,
    LibraryLine,
    NativeFrame,
    Patch,
    SourceLine,
)
from tfleak.report.forecast import BatchRow, Forecast, ForecastPoint, PendingWork
from tfleak.report.holders import (
    Band,
    BandKey,
    EpochStart,
    History,
    HolderRow,
    InFlight,
    InFlightStage,
    LineRow,
    Memory,
    Split,
    StageRow,
)
from tfleak.report.peaks import Peak, PeakHolder, Saving
from tfleak.report.report import (
    Cgroup,
    ChangeRow,
    GpuPoint,
    GpuRow,
    RankRow,
    Report,
    Run,
    Stall,
    ThreadRow,
    TrialRow,
)

__all__ = [
    "Band",
    "BandKey",
    "BatchRow",
    "Cgroup",
    "ChangeRow",
    "EpochStart",
    "Finding",
    "Forecast",
    "ForecastPoint",
    "GpuPoint",
    "GpuRow",
    "Growth",
    "History",
    "HolderRow",
    "InFlight",
    "InFlightStage",
    "Kind",
    "LibraryCondition",
    "LibraryLine",
    "LineRow",
    "Memory",
    "Method",
    "NativeFrame",
    "Patch",
    "Peak",
    "PeakHolder",
    "PendingWork",
    "RankRow",
    "Report",
    "Role",
    "Run",
    "Saving",
    "SourceLine",
    "Split",
    "StageRow",
    "Stall",
    "ThreadRow",
    "TrialRow",
    "Verdict",
]  # fmt: skip
