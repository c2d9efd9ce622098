"""Decides whether the report of a running job justifies an early warning.

Early in a run, warm-up, loading and a library's cache all look like leaks. So a warning needs more
than the verdict: the further away the limit is, the longer the leak must have been watched.
"""

import functools
from collections.abc import Iterator

from tfleak.analysis.forecast.projection import find_crossing
from tfleak.analysis.model.phases import CLOCKS
from tfleak.analysis.trend import interpolate
from tfleak.report import Finding, Forecast, Report, Verdict
from tfleak.report.alarm import Alarm

_MIN_WATCHED_SECONDS = 2  # most growth in the corpus that is no leak has ended by then
_WARM_UP_SECONDS = 10  # traces, pools and allocators usually settle within this time
# The limit may be at most this many times further ahead than the leak has been watched for.
_REACH_TO_A_KNOWN_END = 100
_REACH_WITHOUT_AN_END = 10
_REACH_IN_WARM_UP = 5
_REACH_IF_IT_MAY_BE_LOADING = 2  # a plain loop of unknown length often reads data into a list
# A leak that takes less of the room that is left is not why the limit is near. A buffer may be.
_MIN_SHARE_OF_ROOM = 0.25


def find_alarm(
    report: Report, machine_limit: int | None = None, max_memory: int | None = None
) -> Alarm | None:
    """Return the warning about the leak that reaches a limit first, if one is justified.

    `machine_limit` is the limit here, which matters if the report is judged against --limit.
    """
    alarms = []
    for leak in report.findings:
        if leak.verdict is not Verdict.LEAK or report.forecast is None:
            continue
        if leak.device == "host":
            candidates = _host_alarms(leak, report, report.forecast, machine_limit, max_memory)
        else:
            candidates = _gpu_alarms(leak, report.forecast)
        alarms += [alarm for alarm in candidates if _is_justified(alarm, report)]
    return min(alarms, key=lambda alarm: alarm.seconds_left, default=None)


def _host_alarms(
    leak: Finding,
    report: Report,
    forecast: Forecast,
    machine_limit: int | None,
    max_memory: int | None,
) -> Iterator[Alarm]:
    """Yield an alarm for each limit on RAM that even the forecast's low estimate passes."""
    is_end_known = forecast.low_bytes is not None and not forecast.can_end_early
    new_alarm = functools.partial(Alarm, leak=leak, is_end_known=is_end_known)
    run, limit = report.run, forecast.limit_bytes
    if limit and (run.peak_host_bytes or 0) >= limit:
        yield new_alarm(limit_bytes=limit, seconds_left=0)
    if not forecast.ahead:
        return

    def passes(size: float) -> bool:
        return forecast.low_bytes is None or forecast.low_bytes > size

    ranks = (run.ranks_on_node or 1) if run.shared_limit else 1
    seconds = forecast.limit_reached_in_seconds
    if limit and run.shared_limit and not run.ranks_on_node:
        # The forecast takes every rank to be on this node, which is too unsure for a warning.
        seconds = _seconds_until(forecast, limit)
    if limit and seconds and passes(_share_of_one_rank(limit, ranks, report)):
        yield new_alarm(limit_bytes=limit, seconds_left=seconds, ranks=ranks)

    if machine_limit and machine_limit != limit and passes(machine_limit):
        seconds = _seconds_until(forecast, machine_limit)
        if seconds:
            yield new_alarm(limit_bytes=machine_limit, seconds_left=seconds)

    if max_memory and passes(max_memory + _file_bytes(report)):
        seconds = _seconds_until(forecast, max_memory + _file_bytes(report))
        if seconds:
            yield new_alarm(limit_bytes=max_memory, seconds_left=seconds, is_max_memory=True)


def _share_of_one_rank(limit: int, ranks: int, report: Report) -> float:
    """Return the size at which ranks that are all alike reach a limit. Libraries count once."""
    files = _file_bytes(report)
    return files + (limit - files) / ranks


def _file_bytes(report: Report) -> int:
    """Return the size of the job's mapped files, which --max-memory does not count."""
    return report.memory.peak.files if report.memory else 0


def _seconds_until(forecast: Forecast, size: int) -> float | None:
    """Return when the forecast's course reaches this size, or None if it does not."""
    now = forecast.ahead[0].seconds
    course = [(point.seconds - now, point.bytes) for point in forecast.ahead]
    return find_crossing(lambda seconds: interpolate(course, seconds), size, course[-1][0])


def _gpu_alarms(leak: Finding, forecast: Forecast) -> Iterator[Alarm]:
    """Yield an alarm if the GPU, or the one that --gpu-limit describes, fills before the end."""
    limit, low = leak.limit_bytes, forecast.gpu_low_bytes
    if not (limit and leak.growth) or (low is not None and low <= limit):
        return
    seconds = leak.growth.limit_reached_in_seconds
    if (leak.in_use_bytes or 0) >= limit:
        seconds = 0
    if seconds is not None:
        is_end_known = low is not None and not forecast.can_end_early
        yield Alarm(leak=leak, limit_bytes=limit, seconds_left=seconds, is_end_known=is_end_known)


def _is_justified(alarm: Alarm, report: Report) -> bool:
    """Return whether the leak has gone on for long enough, and is why the limit is reached."""
    leak, growth = alarm.leak, alarm.leak.growth
    if not (growth and growth.bytes > 0 and growth.seconds_each and leak.held_bytes):
        return False
    # A leak may have begun late in its loop. Its bytes are counted from its first repetition's end.
    repetitions = min(growth.repetitions, leak.held_bytes / growth.bytes + 1)
    watched = repetitions * growth.seconds_each
    if watched < _MIN_WATCHED_SECONDS:
        return False

    room = _room(alarm, report)
    if room + leak.held_bytes <= 0:  # the job would be over the limit without this leak
        return watched >= _WARM_UP_SECONDS
    to_come = (growth.total_bytes or growth.bytes) * alarm.seconds_left / growth.seconds_each
    if to_come < _MIN_SHARE_OF_ROOM * room:
        return False

    reach = _REACH_TO_A_KNOWN_END if alarm.is_end_known else _REACH_WITHOUT_AN_END
    if watched < _WARM_UP_SECONDS:
        reach = _REACH_IN_WARM_UP
    if growth.per in ("iteration", *CLOCKS) and not alarm.is_end_known:
        reach = _REACH_IF_IT_MAY_BE_LOADING
    return alarm.seconds_left <= reach * watched


def _room(alarm: Alarm, report: Report) -> float:
    """Return how much this job, or this rank, can still add. It is negative above the limit."""
    if alarm.leak.device != "host":
        return alarm.limit_bytes - (alarm.leak.in_use_bytes or 0)
    size = report.run.peak_host_bytes or 0
    if alarm.is_max_memory:
        size -= _file_bytes(report)
    return _share_of_one_rank(alarm.limit_bytes, alarm.ranks, report) - size
