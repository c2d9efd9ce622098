"""Repeats a callable until it is clear whether memory grows with the calls."""

import gc
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from tfleak.agent.block import Block
from tfleak.analysis.policy import DEFAULT
from tfleak.integrations.block_report import BlockReport
from tfleak.integrations.watching import Watching
from tfleak.recording.writer import now
from tfleak.render import wording
from tfleak.report import Finding
from tfleak.report.words import MIB, size
from tfleak.session.sizes import parse_size

_WARM_UP, _FEWEST_CALLS, _CALLS_TO_PASS = 2, 16, 64
_READINGS = 4  # a round's level is the least of its last few
_NOISE = 256 << 10
# It keeps 1 to 3 KiB for each fit, predict and dataset, and the user can do nothing about that.
_KEPT_BY_TENSORFLOW = 6 << 10
_MOST_GROWTH = 256 * MIB  # beyond which the test would endanger the machine
_PATIENCE = 0.25  # of max_seconds: what a cache is given to fill, and a slow callable to pass


class _Calls(Watching):
    _own_steps = True


@dataclass(frozen=True)
class _Level:
    calls: int
    bytes: int


def check(work: Callable[[], object], tolerance: int | str, max_seconds: float) -> str | None:
    """Returns what to tell the user, if it leaks."""
    __tracebackhide__ = True
    if not callable(work):
        raise TypeError(f"assert_no_leak needs something to call, not {type(work).__name__}.")
    allowed = parse_size(tolerance) if tolerance else 0
    gc.collect()  # an earlier test's garbage would be freed in the midst of this one's growth
    with _Calls() as watching:
        assert watching._block
        levels = _repeat(work, watching._block, allowed, max_seconds)
    report, calls = watching.report, levels[-1].calls
    *_, earlier, rate = ((b.bytes - a.bytes) / (b.calls - a.calls) for a, b in pairwise(levels))
    first = report.findings[0] if report.verdict == "leak" else None
    if first and first.growth and first.growth.bytes > _allowed_for(first, allowed):
        return f"Memory grows with every call.\n\n{report}"
    grown = levels[-1].bytes - levels[1].bytes
    is_marked = rate > max(allowed, _KEPT_BY_TENSORFLOW)
    is_steady = earlier > allowed and rate >= earlier / 2
    if rate > allowed and grown >= _NOISE:
        policy = DEFAULT.with_floors_divided(max(2 * DEFAULT.least_retained / grown, 1))
        closer = BlockReport(report._recording, policy=policy)
        causes = [f for f in closer.findings if _has_no_end(f) and rate > _allowed_for(f, allowed)]
        if is_steady and (causes or (is_marked and closer.verdict == "inconclusive")):
            opening = f"Memory grows by {size(rate)} per call: {size(grown)} over {calls:,} calls."
            reasons = [*map(_briefly, causes)] or ["Raise max_seconds to find the cause."]
            return "\n\n".join([opening, *reasons, *report.notes])
        in_doubt = is_marked and not any(finding.ceiling_bytes for finding in closer.findings)
    else:
        # The counts that `levels` come from do not have what the job maps for itself.
        in_doubt = (is_marked and is_steady) or (
            report.verdict == "inconclusive" and rate <= _KEPT_BY_TENSORFLOW
        )
    if in_doubt:
        warnings.warn(
            f"tfleak: memory was still rising after {calls:,} calls, but too little or too"
            " unevenly to call it a leak. Raise max_seconds to be sure.",
            stacklevel=3,
        )
    return None


def _repeat(
    work: Callable[[], object], block: Block, allowed: int, max_seconds: float
) -> list[_Level]:
    """Each round makes as many calls as all before it, so a leak has no time to hide in."""
    __tracebackhide__ = True
    levels: list[_Level] = []
    calls = 0
    began = now()
    while True:
        round_began, goal, readings = now(), max(2 * calls, _WARM_UP), []
        while calls < goal:
            block.step("call")
            work()
            calls += 1
            if goal - calls <= min(goal // 16, _READINGS):
                readings.append(block.bytes_in_use())
        level = min(readings)
        before = levels[-1].bytes if levels else level
        budget = allowed * calls // 2
        if level - before > budget or not levels:
            gc.collect()  # garbage is no leak
            level = min(level, block.bytes_in_use())
        levels.append(_Level(calls, level))
        if len(levels) == 1:
            began = now()  # tracing and compiling take no part of the time
        gained, spent = level - before, now() - began
        is_patient = spent < _PATIENCE * max_seconds
        if gained <= budget:
            # Something large that was freed meanwhile would hide a leak.
            is_clear = gained > -_NOISE and (calls >= _CALLS_TO_PASS or not is_patient)
        elif is_patient:
            is_clear = gained >= _MOST_GROWTH // 2
        else:
            is_slight = gained <= _KEPT_BY_TENSORFLOW * calls // 2
            is_clear = gained >= (4 * _NOISE if is_slight else 2 * DEFAULT.least_leak)
        is_enough = calls >= _FEWEST_CALLS or (len(levels) > 2 and gained >= _MOST_GROWTH)
        if is_enough and (is_clear or spent + 2 * (now() - round_began) > max_seconds):
            if gained > budget:
                block.survey_at_end()
            return levels


def _has_no_end(finding: Finding) -> bool:
    is_open_cache = finding.kind == "cache" and finding.still_filling and not finding.ceiling_bytes
    return finding.verdict == "leak" or is_open_cache


def _allowed_for(finding: Finding, allowed: int) -> int:
    return allowed if finding.kept_by or finding.stage else max(allowed, _KEPT_BY_TENSORFLOW)


def _briefly(finding: Finding) -> str:
    place = wording.location(finding)
    reason = finding.summary if finding.growth else "this keeps filling, with no known ceiling"
    lines = [f"{reason[0].upper()}{reason[1:]}.", f"Fix: {finding.fix}"]
    wrapped = (
        textwrap.fill(wording.printable(line), 100, initial_indent="  ", subsequent_indent="  ")
        for line in lines
    )
    title = [wording.printable(f"{place}   {finding.source or ''}")] if place else []
    return "\n".join([*title, *wrapped])
