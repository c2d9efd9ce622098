"""Judges the ranks on one node together against the memory limit that they share.

Each rank's forecast holds that rank alone against the whole limit. Here their needs are added up.
A rank whose report is not at hand is taken to be like those that are.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfleak.report import Finding, Forecast, Report
from tfleak.report.words import duration, roughly, size

_HALVINGS = 50


def judge_shared_limits(reports: Sequence[Report]) -> list[Report]:
    """Return the reports in the same order, each with the answer for its whole node."""
    members: dict[tuple[str | None, str], list[int]] = {}
    for place, report in enumerate(reports):
        run = report.run
        if run.shared_limit and run.limit_bytes and run.peak_host_bytes and report.forecast:
            members.setdefault((run.host, run.shared_limit), []).append(place)
    judged = list(reports)
    for places in members.values():
        run = reports[places[0]].run
        # Where the launcher does not say, every rank that is not accounted for may be here.
        unseen = max((run.ranks or 0) - len(reports), 0)
        count = max(run.ranks_on_node or len(places) + unseen, len(places))
        if count == 1:
            continue
        node = _Node([reports[place] for place in places], count, run.limit_bytes or 0)
        answer = _answer(node)
        for place in places:
            judged[place] = _with_answer(reports[place], answer)
    return judged


@dataclass(frozen=True)
class _Node:
    reports: Sequence[Report]
    count: int  # of its ranks, with those that have no report here
    limit: int

    @property
    def forecasts(self) -> list[Forecast]:
        return [report.forecast for report in self.reports if report.forecast]

    @property
    def has_finished(self) -> bool:
        return all((r.run.end, r.run.exit_code) == ("exited", 0) for r in self.reports)

    @property
    def is_polled(self) -> bool:
        """Whether Slurm adds up the ranks' RSS now and then, where the kernel would count pages."""
        return self.reports[0].run.limit_source == "Slurm"

    def total(self, sizes: Sequence[float], with_unseen: bool = True) -> float:
        """Add up one size for each report. The kernel holds one copy of the ranks' libraries."""
        files = [(r.memory.peak.files or 0) if r.memory else 0 for r in self.reports]
        common = 0 if self.is_polled else min(*files, *sizes)
        own = sum(sizes) - common * len(sizes)
        return common + own * (self.count / len(sizes) if with_unseen else 1)

    def measured_together(self) -> float:
        """Return the most that the ranks held at one time, counting from the start of each."""
        histories = [report.history for report in self.reports if report.history]
        if len(histories) < len(self.reports):
            return self.total([r.run.late_host_bytes or 0 for r in self.reports], with_unseen=False)
        most = 0.0
        for moment in {seconds for history in histories for seconds in history.seconds}:
            sizes = []
            for history in histories:
                earlier = bisect_right(history.seconds, moment)
                is_running = earlier and moment <= history.seconds[-1]
                sizes.append(history.total_bytes[earlier - 1] if is_running else 0)
            most = max(most, self.total(sizes, with_unseen=False))
        return most

    def seconds_to_limit(self) -> float | None:
        """Return when the ranks' growth takes the node to its limit, or None if it does not."""
        curves = [_curve(report) for report in self.reports]

        def size_at(seconds: float) -> float:
            return self.total([_value_at(curve, seconds) for curve in curves])

        near, far = 0.0, max(curve[-1][0] for curve in curves)
        if size_at(near) >= self.limit or size_at(far) < self.limit:
            return None
        for _ in range(_HALVINGS):
            middle = (near + far) / 2
            if size_at(middle) < self.limit:
                near = middle
            else:
                far = middle
        return far


def _curve(report: Report) -> list[tuple[float, float]]:
    """Return a rank's likely size, as points of seconds from now and bytes."""
    forecast = report.forecast
    assert forecast
    points: list[tuple[float, float]] = [(0, report.run.peak_host_bytes or 0)]
    if forecast.ahead:
        now = forecast.ahead[0].seconds
        points = [(point.seconds - now, point.bytes) for point in forecast.ahead]
    if (forecast.limit_reached_in_seconds or 0) > points[-1][0]:
        points.append((forecast.limit_reached_in_seconds or 0, forecast.limit_bytes or 0))
    return points


def _value_at(points: Sequence[tuple[float, float]], seconds: float) -> float:
    after = bisect_right(points, seconds, key=lambda point: point[0])
    if after == len(points):
        return points[-1][1]
    (x0, y0), (x1, y1) = points[after - 1], points[after]
    return y0 + (y1 - y0) * (seconds - x0) / (x1 - x0)


@dataclass(frozen=True)
class _Answer:
    fits: bool | None  # True only means that the node is no obstacle
    summary: str | None  # None where the ranks' own sentences say all that is known
    seconds: float | None  # to the limit


def _answer(node: _Node) -> _Answer:
    is_complete = len(node.reports) == node.count
    ranks = f"the {node.count} ranks on this node"
    if not is_complete:
        ranks = f"{node.count} ranks like {'this one' if len(node.reports) == 1 else 'these'}"
    limit, seconds = f"the {size(node.limit)} limit that they share", node.seconds_to_limit()
    when = f"in about {duration(seconds)}" if seconds else None
    peaks = [report.run.peak_host_bytes or 0 for report in node.reports]
    measured = node.measured_together()

    if node.has_finished:
        total = node.total(peaks)
        has_survived = is_complete and not node.is_polled  # or the kernel would have killed one
        if measured > node.limit and not has_survived:
            held = f"{size(measured)} together"
            return _Answer(
                False, f"Will not fit: this node's ranks held {held}, above {limit}.", None
            )
        if total > node.limit and not has_survived:
            need = f"need {size(total)} if they peak together"
            return _Answer(None, f"May not fit: {ranks} {need}, above {limit}.", None)
        if seconds:
            length = duration(roughly(seconds + (node.reports[0].run.seconds or 0)))
            longer = f"This run fitted, but {ranks} reach {limit} after about {length}."
            return _Answer(True, longer, seconds)
        return _Answer(True, f"Fits: {ranks} need {size(min(total, node.limit))} of {limit}.", None)

    forecasts = node.forecasts
    lows = [forecast.low_bytes or 0 for forecast in forecasts]
    if any(forecast.can_end_early for forecast in forecasts):
        lows = [0] * len(lows)
    # Only growth that is still to come is sure to be there on all ranks at once.
    grown = [low if low > peak else 0 for low, peak in zip(lows, peaks, strict=True)]
    lasting = [report.run.late_host_bytes or 0 for report in node.reports]
    at_least = max(measured, node.total([*map(max, grown, lasting)], with_unseen=False))
    reached = f" That is reached {when}." if when else ""
    if at_least > node.limit:
        need = f"need at least {size(at_least)}"
        return _Answer(
            False, f"Will not fit: this node's ranks {need}, above {limit}.{reached}", seconds
        )
    if not all(forecast.peak_host_bytes for forecast in forecasts):
        if when:
            return _Answer(None, f"At this rate, {ranks} reach {limit} {when}.", seconds)
        if node.total(peaks) > node.limit:
            need = f"need {size(node.total(peaks))} already"
            return _Answer(None, f"May not fit: {ranks} {need}, above {limit}.", None)
        return _Answer(None, None, None)
    likely = node.total([forecast.peak_host_bytes or 0 for forecast in forecasts])
    high = node.total([forecast.high_bytes or 0 for forecast in forecasts])
    peak = f"{ranks} will peak at about {size(likely)} (up to {size(high)})"
    if high > node.limit:
        reached = f" The limit may be reached {when}." if when and likely > node.limit else ""
        return _Answer(None, f"May not fit: {peak}, against {limit}.{reached}", seconds)
    return _Answer(True, f"Fits: {peak} of {limit}.", seconds)


def _with_answer(report: Report, answer: _Answer) -> Report:
    own = report.forecast
    assert own
    fits, summary = own.fits, answer.summary or own.summary
    if own.fits is False:
        if answer.fits is not False or report.run.end == "oom-killed":
            summary = own.summary
    elif answer.fits is not True:
        fits = answer.fits
    elif own.fits is None:
        summary = own.summary  # it gives the reason why even this rank is in doubt

    # All that grows on the node shortens the way to the limit by the same factor.
    factor = None
    if answer.seconds and own.limit_reached_in_seconds:
        factor = answer.seconds / own.limit_reached_in_seconds
    forecast = replace(
        own,
        fits=fits,
        summary=summary,
        limit_reached_in_seconds=answer.seconds and round(answer.seconds, 1),
        limit_reached_at_step=_sooner(report.run.steps, own.limit_reached_at_step, factor),
    )
    headline, details = report.headline, list(report.details)
    if own.summary and own.summary in headline:
        headline = headline.replace(own.summary, summary)
    elif own.summary in details:
        details[details.index(own.summary)] = summary
    elif summary != own.summary and fits is not True:
        details.insert(0, summary)
    findings = [_with_sooner_limit(finding, report, factor) for finding in report.findings]
    return replace(report, headline=headline, details=details, findings=findings, forecast=forecast)


def _with_sooner_limit(finding: Finding, report: Report, factor: float | None) -> Finding:
    growth = finding.growth
    if growth is None or finding.device != "host":
        return finding
    seconds = None
    if factor and growth.limit_reached_in_seconds:
        seconds = round(growth.limit_reached_in_seconds * factor, 1)
    growth = replace(
        growth,
        limit_reached_at=_sooner(growth.repetitions, growth.limit_reached_at, factor),
        limit_reached_at_step=_sooner(report.run.steps, growth.limit_reached_at_step, factor),
        limit_reached_in_seconds=seconds,
    )
    return replace(finding, growth=growth)


def _sooner(done: int, reached_at: int | None, factor: float | None) -> int | None:
    if reached_at is None or factor is None:
        return None
    return round(done + (reached_at - done) * factor)
