"""Decides which sections of report.html bear on the answer. The page folds the others away."""

from collections.abc import Sequence

from tfleak.render import peaks
from tfleak.render.diagram import Diagram
from tfleak.report import Finding, Kind, Peak, Report, Verdict

_MAX_OPEN_DIAGRAMS = 3
# The tensors that were live at one moment explain these findings better than a chart can.
_KINDS_ABOUT_A_PEAK = (
    Kind.POOL_EXHAUSTED,
    Kind.LARGE_PEAK,
    Kind.MANY_INTERMEDIATES,
    Kind.PREDICT_OUTPUTS,
    Kind.SUMMARY_HISTOGRAM,
)


def of_peak(report: Report, peak: Peak) -> bool:
    """Return whether a finding is about the peak, or the peak is all that there is to explain."""
    if not report.findings:
        return peak is peaks.peak_for_screen(report)
    return any(is_about_peak(finding, peak) for finding in report.findings)


def is_about_peak(finding: Finding, peak: Peak) -> bool:
    return finding.kind in _KINDS_ABOUT_A_PEAK and finding.device == peak.device


def split_diagrams(diagrams: Sequence[Diagram]) -> tuple[list[Diagram], list[Diagram]]:
    """Return the first few diagrams that have a stage with a finding, and all the others."""
    at_fault: list[Diagram] = []
    others = []
    for diagram in diagrams:
        if len(at_fault) < _MAX_OPEN_DIAGRAMS and any(node.verdict for node in diagram.nodes):
            at_fault.append(diagram)
        else:
            others.append(diagram)
    return at_fault, others


def of_forecast(report: Report) -> bool:
    """Return whether the answer rests on the forecast, because the job was stopped early."""
    return report.run.end == "limit"


def of_last_holders(report: Report) -> bool:
    """Return whether the largest holders at the end may explain why the job ended."""
    return not report.findings or report.run.end == "oom-killed"


def of_notes(report: Report) -> bool:
    """Return whether what could not be measured may be why there is no answer."""
    return report.verdict is Verdict.INCONCLUSIVE
