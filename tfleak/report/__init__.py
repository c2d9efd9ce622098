"""The result of analysis. report.json is this, field for field."""

from tfleak.report.findings import Finding, Growth, NativeFrame
from tfleak.report.forecast import BatchRow, Forecast, ForecastPoint, PendingWork
from tfleak.report.holders import (
    Band,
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
from tfleak.report.names import Kind, Method, Role, Verdict
from tfleak.report.peaks import Peak, PeakHolder, Saving
from tfleak.report.run import (
    Cgroup,
    ChangeRow,
    GpuPoint,
    GpuRow,
    RankRow,
    Run,
    Stall,
    ThreadRow,
    TrialRow,
)
from tfleak.report.whole import Report

__all__ = [
    "Band", "BatchRow", "Cgroup", "ChangeRow", "EpochStart", "Finding", "Forecast", "ForecastPoint",
    "GpuPoint", "GpuRow", "Growth", "History", "HolderRow", "InFlight", "InFlightStage", "Kind",
    "LineRow", "Memory", "Method", "NativeFrame", "Peak", "PeakHolder", "PendingWork", "RankRow",
    "Report", "Role", "Run", "Saving", "Split", "StageRow", "Stall", "ThreadRow", "TrialRow",
    "Verdict",
]  # fmt: skip
