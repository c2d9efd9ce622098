"""Judges the ranks on one node together against the memory limit that they share.

Each rank's forecast holds that rank alone against the whole limit. Here their needs are added up.
A rank whose diagnosis is not at hand is assumed to be like those that are.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tfleak.analysis.diagnosis import Diagnosis
from tfleak.analysis.forecast.projection import find_crossing
from tfleak.analysis.trend import Point, interpolate
from tfleak.report import Finding, History, Run
from tfleak.report.words import duration, roughly, size


@dataclass(frozen=True)
class _NodeAnswer:
    """Whether the ranks of one machine fit together under the limit that they share."""

    fits: bool | None  # True means only that the node is no obstacle
    summary: str | None = None  # None where the ranks' own answers say all that is known
    seconds: float | None = None  # until the limit is reached


def judge_shared_limits(diagnoses: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Return the diagnoses in the same order, each with the forecast for its whole node."""
    by_node: dict[tuple[str | None, str], list[int]] = {}
    for index, diagnosis in enumerate(diagnoses):
        run = diagnosis.draft.run
        if run.shared_limit and run.limit_bytes and run.peak_host_bytes:
            by_node.setdefault((run.host, run.shared_limit), []).append(index)

    judged = list(diagnoses)
    for indices in by_node.values():
        members = [diagnoses[index] for index in indices]
        run = members[0].draft.run
        # Where the launcher does not say, every rank that is not accounted for may be here.
        unseen = max((run.ranks or 0) - len(diagnoses), 0)
        count = max(run.ranks_on_node or len(members) + unseen, len(members))
        if count == 1:
            continue
        answer = _ClusterNode(members, count, run.limit_bytes or 0).judge()
        for index in indices:
            judged[index] = _apply_answer(diagnoses[index], answer)
    return judged


class _ClusterNode:
    """The ranks that share one limit. `count` includes those that are not among `members`."""

    def __init__(self, members: Sequence[Diagnosis], count: int, limit: int) -> None:
        self._members = members
        self._count = count
        self._limit = limit
        self._runs = [member.draft.run for member in members]
        self._forecasts = [member.forecast for member in members]
        self._peaks = [run.peak_host_bytes or 0 for run in self._runs]
        self._late_sizes = [run.late_host_bytes or 0 for run in self._runs]
        # Slurm adds up the ranks' RSS now and then, where a cgroup counts each page once.
        self._is_polled = self._runs[0].limit_source == "Slurm"
        self._file_bytes = []
        for member in members:
            memory = member.draft.memory
            self._file_bytes.append((memory.peak.files or 0) if memory else 0)

    def judge(self) -> _NodeAnswer:
        if all(run.end == "exited" and run.exit_code == 0 for run in self._runs):
            return self._judge_finished_ranks()
        return self._judge_unfinished_ranks()

    def _judge_finished_ranks(self) -> _NodeAnswer:
        """Answer from the measured peaks of ranks that all ran to their end."""
        ranks, limit = self._ranks_phrase, self._limit_phrase
        total = self._sum_for_node(self._peaks)
        # If every rank finished under a limit that the kernel enforces, they fitted.
        has_survived = len(self._members) == self._count and not self._is_polled
        if not has_survived and self._measured_peak > self._limit:
            held = f"held {size(self._measured_peak)} together"
            return _NodeAnswer(False, f"Will not fit: this node's ranks {held}, above {limit}.")
        if not has_survived and total > self._limit:
            need = f"need {size(total)} if they peak together"
            return _NodeAnswer(None, f"May not fit: {ranks} {need}, above {limit}.")
        seconds = self._seconds_to_limit()
        if seconds:
            length = duration(roughly(seconds + (self._runs[0].seconds or 0)))
            summary = f"This run fitted, but {ranks} reach {limit} after about {length}."
            return _NodeAnswer(True, summary, seconds)
        return _NodeAnswer(True, f"Fits: {ranks} need {size(min(total, self._limit))} of {limit}.")

    def _judge_unfinished_ranks(self) -> _NodeAnswer:
        """Answer from the ranks' forecasts, since at least one did not run to its end."""
        ranks, limit = self._ranks_phrase, self._limit_phrase
        seconds = self._seconds_to_limit()
        when = f"in about {duration(seconds)}" if seconds else None

        at_least = self._certain_need()
        if at_least > self._limit:
            need = f"need at least {size(at_least)}"
            summary = f"Will not fit: this node's ranks {need}, above {limit}."
            if when:
                summary += f" That is reached {when}."
            return _NodeAnswer(False, summary, seconds)

        if not all(forecast.peak_host_bytes for forecast in self._forecasts):
            if when:
                return _NodeAnswer(None, f"At this rate, {ranks} reach {limit} {when}.", seconds)
            so_far = self._sum_for_node(self._peaks)
            if so_far > self._limit:
                need = f"need {size(so_far)} already"
                return _NodeAnswer(None, f"May not fit: {ranks} {need}, above {limit}.")
            return _NodeAnswer(None)

        likely = self._sum_for_node([forecast.peak_host_bytes or 0 for forecast in self._forecasts])
        high = self._sum_for_node([forecast.high_bytes or 0 for forecast in self._forecasts])
        will_peak = f"{ranks} will peak at about {size(likely)} (up to {size(high)})"
        if high <= self._limit:
            return _NodeAnswer(True, f"Fits: {will_peak} of {limit}.", seconds)
        summary = f"May not fit: {will_peak}, against {limit}."
        if when and likely > self._limit:
            summary += f" The limit may be reached {when}."
        return _NodeAnswer(None, summary, seconds)

    @property
    def _ranks_phrase(self) -> str:
        if len(self._members) == self._count:
            return f"the {self._count} ranks on this node"
        if len(self._members) == 1:
            return f"{self._count} ranks like this one"
        return f"{self._count} ranks like these"

    @property
    def _limit_phrase(self) -> str:
        return f"the {size(self._limit)} limit that they share"

    def _sum_for_node(self, sizes: Sequence[float]) -> float:
        """Add up one size for each member, and as much again for the ranks that were not seen."""
        return self._sum(sizes, scale=self._count / len(sizes))

    def _sum(self, sizes: Sequence[float], scale: float = 1) -> float:
        """Add up one size for each member. The kernel holds one copy of the ranks' libraries."""
        shared = 0 if self._is_polled else min(*self._file_bytes, *sizes)
        private = sum(sizes) - shared * len(sizes)
        return shared + private * scale

    @cached_property
    def _measured_peak(self) -> float:
        """Return the most that the members held at one time, counting from the start of each."""
        histories = [member.draft.history for member in self._members if member.draft.history]
        if len(histories) < len(self._members):
            return self._sum(self._late_sizes)
        peak = 0.0
        for moment in {seconds for history in histories for seconds in history.seconds}:
            peak = max(peak, self._sum([_size_at(history, moment) for history in histories]))
        return peak

    def _certain_need(self) -> float:
        """Return the least that the members will hold at one time."""
        can_end_early = any(forecast.can_end_early for forecast in self._forecasts)
        sizes = []
        for forecast, peak, late in zip(
            self._forecasts, self._peaks, self._late_sizes, strict=True
        ):
            # Only growth that is still to come is sure to be there on all ranks at once.
            low = forecast.low_bytes or 0
            will_grow = low > peak and not can_end_early
            sizes.append(max(low, late) if will_grow else late)
        return max(self._measured_peak, self._sum(sizes))

    def _seconds_to_limit(self) -> float | None:
        """Return when the ranks' growth takes the node to its limit, or None if it does not."""
        curves = [_forecast_points(member) for member in self._members]

        def size_at(seconds: float) -> float:
            return self._sum_for_node([interpolate(curve, seconds) for curve in curves])

        if size_at(0) >= self._limit:
            return None
        return find_crossing(size_at, self._limit, max(curve[-1][0] for curve in curves))


def _size_at(history: History, seconds: float) -> int:
    """Return a rank's last recorded size by this time, or 0 if it was not running."""
    earlier = bisect_right(history.seconds, seconds)
    if not earlier or seconds > history.seconds[-1]:
        return 0
    return history.total_bytes[earlier - 1]


def _forecast_points(diagnosis: Diagnosis) -> list[Point]:
    """Return a rank's likely size, as points of seconds from now and bytes."""
    forecast = diagnosis.forecast
    points: list[Point] = [(0, diagnosis.draft.run.peak_host_bytes or 0)]
    if forecast.ahead:
        now = forecast.ahead[0].seconds
        points = [(point.seconds - now, point.bytes) for point in forecast.ahead]
    seconds_to_limit = forecast.limit_reached_in_seconds or 0
    if seconds_to_limit > points[-1][0]:
        points.append((seconds_to_limit, forecast.limit_bytes or 0))
    return points


def _apply_answer(diagnosis: Diagnosis, answer: _NodeAnswer) -> Diagnosis:
    """Give one rank its node's answer, unless its own is worse."""
    forecast, run = diagnosis.forecast, diagnosis.draft.run
    is_overruled = False
    if answer.summary and _node_answer_prevails(forecast.fits, answer.fits, run):
        forecast = replace(forecast, summary=answer.summary)
        is_overruled = answer.fits is not True
    if forecast.fits is not False and answer.fits is not True:
        forecast = replace(forecast, fits=answer.fits)

    # All that grows on the node shortens the way to the limit by the same factor.
    factor = None
    if answer.seconds and forecast.limit_reached_in_seconds:
        factor = answer.seconds / forecast.limit_reached_in_seconds
    forecast = replace(
        forecast,
        limit_reached_in_seconds=round(answer.seconds, 1) if answer.seconds else None,
        limit_reached_at_step=_bring_forward(run.steps, forecast.limit_reached_at_step, factor),
    )
    findings = [_bring_limit_forward(finding, run, factor) for finding in diagnosis.draft.findings]
    draft = replace(diagnosis.draft, findings=findings, forecast=forecast)
    return replace(diagnosis, draft=draft, is_forecast_overruled=is_overruled)


def _node_answer_prevails(rank_fits: bool | None, node_fits: bool | None, run: Run) -> bool:
    """Return whether the report should give the node's reason, and not the rank's own."""
    if rank_fits is False:
        return node_fits is False and run.end != "oom-killed"
    if rank_fits is None:
        return node_fits is not True  # or the rank's own answer says why even it is in doubt
    return True


def _bring_limit_forward(finding: Finding, run: Run, factor: float | None) -> Finding:
    """Scale a leak's distance to the limit by `factor`, or remove it if that is unknown."""
    growth = finding.growth
    if growth is None or finding.device != "host":
        return finding
    seconds = None
    if factor and growth.limit_reached_in_seconds:
        seconds = round(growth.limit_reached_in_seconds * factor, 1)
    growth = replace(
        growth,
        limit_reached_at=_bring_forward(growth.repetitions, growth.limit_reached_at, factor),
        limit_reached_at_step=_bring_forward(run.steps, growth.limit_reached_at_step, factor),
        limit_reached_in_seconds=seconds,
    )
    return replace(finding, growth=growth)


def _bring_forward(done: int, reached_at: int | None, factor: float | None) -> int | None:
    if reached_at is None or factor is None:
        return None
    return round(done + (reached_at - done) * factor)
