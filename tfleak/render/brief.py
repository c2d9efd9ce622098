"""Writes the two shortest outputs: the early warning, and the verdict for --verdict-file."""

from tfleak.render import wording
from tfleak.report import Finding, Report
from tfleak.report.alarm import Alarm
from tfleak.report.words import duration, size

# Kubernetes keeps only the last 4,096 bytes of a termination message, which would lose the verdict.
# https://kubernetes.io/docs/tasks/debug/debug-application/determine-reason-pod-failure/
MAX_VERDICT_BYTES = 4096
_MAX_FINDINGS = 3
_MAX_LINE_LENGTH = 400


def alarm_lines(alarm: Alarm) -> list[str]:
    """Return the early warning: the time left, the line, and the cause."""
    leak = alarm.leak
    limit = f"the {size(alarm.limit_bytes)} limit"
    if alarm.is_max_memory:
        limit = f"the {size(alarm.limit_bytes)} of --max-memory"
    elif alarm.ranks > 1:
        limit += f" of {alarm.ranks} ranks like this one"
    elif leak.device != "host":
        limit += f" of {leak.device_in_words}"

    reaches = f"reaches {limit} in about {duration(alarm.seconds_left)}"
    if not alarm.seconds_left:
        when = f"The job has already passed {limit}."
    elif alarm.is_end_known:
        when = f"The job {reaches}, before it ends."
    else:
        when = f"Unless the job ends first, it {reaches}."
    return _as_plain_lines([f"Early warning of a leak. {when}", *_line_and_cause(leak)])


def render_verdict(report: Report, folder: str) -> bytes:
    """Return a few lines with the verdict first, short enough for a termination message."""
    lines = [f"{report.verdict.upper()}  {report.headline}"]
    if report.run.ending:
        lines.append(report.run.ending)
    for finding in report.findings[:_MAX_FINDINGS]:
        lines += _line_and_cause(finding)
    if report.forecast and report.forecast.request:
        lines.append(report.forecast.request.summary)
    lines.append(f"Report: {folder}")

    text = b""
    for line in _as_plain_lines(lines):
        encoded = f"{line}\n".encode("utf-8", "backslashreplace")
        if len(text) + len(encoded) <= MAX_VERDICT_BYTES:
            text += encoded
    return text


def _line_and_cause(finding: Finding) -> list[str]:
    cause = wording.finding_summary(finding)
    location = wording.location(finding)
    if location is None:
        return [cause]
    return [f"{location}   {finding.source or ''}".rstrip(), f"  {cause}"]


def _as_plain_lines(lines: list[str]) -> list[str]:
    return [wording.truncate(line, _MAX_LINE_LENGTH) for line in lines]
