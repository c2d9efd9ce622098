"""Implements `assert_no_leak`: calls a function until it is clear whether memory keeps growing."""

import gc
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from tfleak.agent.temporary_watch import TemporaryWatch
from tfleak.analysis import DEFAULT_POLICY, fit_trend
from tfleak.integrations.watching import BlockReport, Watching
from tfleak.recording.writer import now
from tfleak.render import wording
from tfleak.report import Finding
from tfleak.report.words import MIB, parse_size, size, upper_first

_WARM_UP_CALLS = 2
_MIN_CALLS = 16
_CALLS_TO_PASS = 64
_READINGS = 4  # a round's memory is the least of the readings after its last few calls
_NOISE_BYTES = 256 << 10
# TensorFlow keeps 1 to 3 KiB for each fit, predict and dataset, and the user cannot prevent that.
_TENSORFLOW_BYTES_PER_CALL = 6 << 10
_STEADY_RATE_SHARE = 0.5  # of the previous round's rate. Growth that falls below this is ending
_MAX_GROWTH = 256 * MIB  # more than this would endanger the machine
# The part of max_seconds that a cache is given to fill, and a slow function to pass.
_GRACE_FRACTION = 0.25


class _CallWatcher(Watching):
    """A watch in which each call is a step, and the job's own step marks are ignored."""

    _own_steps = True


@dataclass(frozen=True)
class _Round:
    """The totals at the end of one round of calls."""

    calls: int
    bytes: int


def find_leak(work: Callable[[], object], tolerance: int | str, max_seconds: float) -> str | None:
    """Call `work` repeatedly. Return the test's failure message if it leaks, and otherwise None.

    Growth that is too slight or too uneven to call a leak gives a warning.
    """
    __tracebackhide__ = True
    if not callable(work):
        raise TypeError(f"assert_no_leak needs something to call, not {type(work).__name__}.")
    allowed = parse_size(tolerance) if tolerance else 0
    gc.collect()  # an earlier test's garbage would be freed in the midst of this one's growth
    with _CallWatcher() as watching:
        assert watching._block
        rounds = _run_rounds(work, watching._block, allowed, max_seconds)
    report = watching.report
    if _reports_leak(report, allowed):
        return f"Memory grows with every call.\n\n{report}"

    # The report's thresholds are meant for whole jobs, so also judge by the allocators' counts.
    calls = rounds[-1].calls
    growth = rounds[-1].bytes - rounds[1].bytes
    # Each round doubles the calls, so the last three totals cover three quarters of them.
    fitted = fit_trend([(total.calls, total.bytes) for total in rounds[-3:]])
    rate = fitted.late
    is_significant = rate > max(allowed, _TENSORFLOW_BYTES_PER_CALL)
    is_steady = fitted.early > allowed and fitted.late >= _STEADY_RATE_SHARE * fitted.early
    if rate > allowed and growth >= _NOISE_BYTES:
        sensitive_report = _with_lower_thresholds(report, growth)
        causes = [
            finding
            for finding in sensitive_report.findings
            if _is_unbounded(finding) and rate > _allowed_rate(finding, allowed)
        ]
        is_unexplained = is_significant and sensitive_report.verdict == "inconclusive"
        if is_steady and (causes or is_unexplained):
            opening = f"Memory grows by {size(rate)} per call: {size(growth)} over {calls:,} calls."
            reasons = [_describe(finding) for finding in causes]
            if not reasons:
                reasons = ["Raise max_seconds to find the cause."]
            return "\n\n".join([opening, *reasons, *report.notes])
        has_ceiling = any(finding.ceiling_bytes for finding in sensitive_report.findings)
        is_in_doubt = is_significant and not has_ceiling
    else:
        # The allocators' counts leave out memory that the job maps for itself. The report sees it.
        only_report_saw_growth = report.verdict == "inconclusive" and (
            rate <= _TENSORFLOW_BYTES_PER_CALL
        )
        is_in_doubt = (is_significant and is_steady) or only_report_saw_growth
    if is_in_doubt:
        warnings.warn(
            f"tfleak: memory was still rising after {calls:,} calls, but too little or too"
            " unevenly to call it a leak. Raise max_seconds to be sure.",
            stacklevel=3,
        )
    return None


def _run_rounds(
    work: Callable[[], object], block: TemporaryWatch, allowed: int, max_seconds: float
) -> list[_Round]:
    """Call `work` in rounds until the answer is clear or there is no time for another round.

    Each round doubles the number of calls so far, so that even a slow leak soon shows. There are
    always at least three rounds.
    """
    __tracebackhide__ = True
    rounds: list[_Round] = []
    calls = 0
    start = now()
    while True:
        round_start = now()
        target_calls = max(2 * calls, _WARM_UP_CALLS)
        readings = []
        while calls < target_calls:
            block.step("call")
            work()
            calls += 1
            # Read only in the round's last sixteenth, so that a leak has had time to show.
            if target_calls - calls <= min(target_calls // 16, _READINGS):
                readings.append(block.bytes_in_use())

        in_use = min(readings)
        in_use_before = rounds[-1].bytes if rounds else in_use
        allowed_growth = allowed * calls // 2
        if in_use - in_use_before > allowed_growth or not rounds:
            gc.collect()  # garbage is not a leak
            in_use = min(in_use, block.bytes_in_use())
        rounds.append(_Round(calls, in_use))
        if len(rounds) == 1:
            start = now()  # tracing and compiling in the warm-up do not count towards max_seconds

        growth = in_use - in_use_before
        elapsed = now() - start
        in_grace_period = elapsed < _GRACE_FRACTION * max_seconds
        is_conclusive = _is_conclusive(growth, allowed_growth, calls, in_grace_period)
        has_enough_calls = calls >= _MIN_CALLS or (len(rounds) > 2 and growth >= _MAX_GROWTH)
        next_round_seconds = 2 * (now() - round_start)
        if has_enough_calls and (is_conclusive or elapsed + next_round_seconds > max_seconds):
            if growth > allowed_growth:
                block.survey_at_end()
            return rounds


def _is_conclusive(growth: int, allowed_growth: int, calls: int, in_grace_period: bool) -> bool:
    """Return whether the growth in the last round settles the question, one way or the other."""
    if growth <= allowed_growth:
        if growth <= -_NOISE_BYTES:
            return False  # something large was freed, which could hide a leak
        return calls >= _CALLS_TO_PASS or not in_grace_period
    if in_grace_period:
        return growth >= _MAX_GROWTH // 2
    if growth <= _TENSORFLOW_BYTES_PER_CALL * calls // 2:
        return growth >= 4 * _NOISE_BYTES
    return growth >= 2 * DEFAULT_POLICY.least_leak


def _reports_leak(report: BlockReport, allowed: int) -> bool:
    """Return whether the report's main finding is a leak that is faster than the test allows."""
    if report.verdict != "leak":
        return False
    finding = report.findings[0]
    return finding.growth is not None and finding.growth.bytes > _allowed_rate(finding, allowed)


def _with_lower_thresholds(report: BlockReport, growth: int) -> BlockReport:
    """Analyse the recording again, with thresholds low enough to name the cause of `growth`."""
    factor = max(2 * DEFAULT_POLICY.least_retained / growth, 1)
    return BlockReport(report._recording, policy=DEFAULT_POLICY.with_floors_divided(factor))


def _is_unbounded(finding: Finding) -> bool:
    is_open_cache = finding.kind == "cache" and finding.still_filling and not finding.ceiling_bytes
    return finding.verdict == "leak" or is_open_cache


def _allowed_rate(finding: Finding, allowed: int) -> int:
    """Return the bytes per call to tolerate. Growth with no known owner may be TensorFlow's own."""
    if finding.kept_by or finding.stage:
        return allowed
    return max(allowed, _TENSORFLOW_BYTES_PER_CALL)


def _describe(finding: Finding) -> str:
    """Return the finding's location, reason and fix, for a failure message."""
    lines = []
    if location := wording.location(finding):
        lines.append(wording.printable(f"{location}   {finding.source or ''}"))
    reason = finding.summary if finding.growth else "this keeps filling, with no known ceiling"
    for sentence in (f"{upper_first(reason)}.", f"Fix: {finding.fix}"):
        text = wording.printable(sentence)
        lines.append(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  "))
    return "\n".join(lines)
