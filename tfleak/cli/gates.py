"""Decides whether a run passes --fail-on and --fail-over.

A gate passes only a run that it could judge. When it fails a run it says why on stderr, unless the
report's own verdict is the reason.
"""

import contextlib
from typing import TYPE_CHECKING

from tfleak.cli.messages import say

if TYPE_CHECKING:
    from tfleak.report import Report
    from tfleak.session.reports import RunReports

GATE_FAILED = 10  # the exit code


def passes(
    reports: "RunReports | None",
    fail_on: frozenset[str],
    fail_over: int | None = None,
    was_signalled: bool = False,
) -> bool:
    """Tell whether a run passes the gates that were asked for, if any.

    `was_signalled` means that the job was told to stop, so that even a clean exit was not its end.
    """
    options = []
    if fail_on:
        options.append("--fail-on")
    if fail_over is not None:
        options.append("--fail-over")
    if not options:
        return True
    if reports is None:
        refuse(" and ".join(options), "this run", "there is no report")
        return False
    if reports.gap:
        refuse(" and ".join(options), "this run", reports.gap)
        return False

    if fail_over is not None:
        problem = _why_over(reports.at_gate_limit, fail_over, was_signalled)
        if problem:
            _explain(problem)
            return False
    report = reports.own
    verdicts = {report.verdict, *(finding.verdict for finding in report.findings)}
    return verdicts.isdisjoint(fail_on)


def refuse(options: str, run: str, reason: str) -> None:
    """Say that the gate `options` fails a run because it cannot judge it."""
    _explain(f"{options} cannot judge {run}: {reason}.")


def _why_over(report: "Report", most: int, was_signalled: bool) -> str | None:
    """Say why the whole job is not known to stay within `most` bytes, or return None if it is."""
    from tfleak.report import Verdict
    from tfleak.report.words import size

    forecast = report.forecast
    peaks = {"peak": report.run.peak_host_bytes}
    if forecast:
        peaks["forecast peak"] = forecast.peak_host_bytes
    for name, peak in peaks.items():
        if peak and peak > most:
            return f"the {name} is {size(peak - most)} over {size(most)}, the size of --fail-over."

    was_stopped = report.run.end == "limit"
    has_leak = any(f.verdict is Verdict.LEAK and f.device == "host" for f in report.findings)
    has_forecast = was_stopped and forecast is not None and forecast.peak_host_bytes is not None
    if has_leak and (was_stopped or was_signalled) and not has_forecast:
        return f"the job leaks and has no known end, so it would pass {size(most)} of --fail-over."

    problem = "--fail-over cannot judge this run: it was stopped before its peak was known."
    if not was_stopped:
        # After a signal there is no forecast, so only level memory says anything of the rest.
        if was_signalled and report.verdict is not Verdict.HEALTHY:
            return problem
        return None
    if forecast is None:
        return problem
    if not has_forecast or forecast.fits is None:
        return f"{problem} {forecast.summary}" if forecast.summary else problem
    if forecast.pending:  # `fits` may be false for the GPU's sake
        return f"{problem} It may need more, as {forecast.pending[0].reason}."
    return None


def _explain(text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk or a closed terminal must not change the code
        say(f"tfleak: {text}", err=True)
