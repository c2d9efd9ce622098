"""Works out from a loop's counters which of its branches have run, and when the others will."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tfleak.analysis.model.counters import ConditionReading
from tfleak.analysis.model.progress import Progress
from tfleak.recording.events import Activity, Branch, Condition, Frame, Line, Loop

_COMPARE: dict[str, Callable[[float, float], bool]] = {
    "==": lambda a, b: math.isclose(a, b, abs_tol=1e-6),
    "!=": lambda a, b: not math.isclose(a, b, abs_tol=1e-6),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_START = -1  # stands for the loop's first iteration, before any sample


@dataclass(frozen=True)
class BranchHistory:
    """The past runs and the next run of one branch. Distances are positions, as in `Progress`."""

    branch: Branch
    has_run: bool
    # For each of its runs that could be told apart, the first sample after it.
    runs: Sequence[int] = ()
    next_in: float | None = None  # to the end of its next run; infinite if there is none
    spacing: float | None = None  # between two runs, if it is periodic


@dataclass
class _Track:
    """The values that one condition's counter has had.

    Here and below, a sample's "number" is its position among the samples of the Progress.
    Unless the condition is periodic, its limit has been subtracted and is 0.
    """

    condition: Condition
    values: dict[int, float]  # by sample number
    limit: float = 0
    period: float | None = None
    # The numbers of the samples that found the counter reset, as `last_save = now` resets one.
    resets: list[int] = field(default_factory=list)
    has_cycled: bool = False  # it has been through every value that it takes

    def holds(self, value: float) -> bool:
        """Return whether the condition is true when the counter has this value."""
        if self.period:
            value = round(value, 6) % self.period
        return _COMPARE[self.condition.sign](value, self.limit)

    def nearest_hit(self, value: float, direction: float) -> float | None:
        """Return the first value beyond this one at which the condition becomes true."""
        if not self.period:
            approaches_zero = value * direction < 0
            return 0 if approaches_zero and self.holds_near_zero(direction) else None
        remainders = {"==": self.limit, "!=": self.limit + 1, "<": 0, "<=": 0}
        remainder = remainders.get(self.condition.sign, self.period - 1)
        distance = (direction * (remainder - value)) % self.period
        if distance == 0:
            distance = self.period
        return value + direction * distance

    def holds_near_zero(self, direction: float) -> bool:
        return self.holds(0) or self.holds(direction)


@dataclass(frozen=True)
class _Run:
    """A run of a branch that may not have ended yet."""

    values: list[float]  # of the conditions' counters as it began
    iteration: int  # the iterations that the branch's loop had finished by then


def find_histories(progress: Progress) -> list[BranchHistory]:
    """Return the history of each branch of the loops that the job is in."""
    finder = _HistoryFinder(progress)
    histories = map(finder.history, progress.process.timeline.all(Branch))
    return [history for history in histories if history]


class _HistoryFinder:
    """Reconstructs when each branch ran from the sampled values of its conditions' counters."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        # Maps a condition's id to its readings, by sample number.
        self._readings: dict[float | None, dict[int, ConditionReading]] = {}
        for number, index in enumerate(progress.indices):
            for condition_id, reading in progress.process.counters.conditions_at(index):
                self._readings.setdefault(condition_id, {})[number] = reading

    def history(self, branch: Branch) -> BranchHistory | None:
        """Return a branch's history, or None if it does not depend on the loop's progress."""
        alternatives = [
            self._history_of_alternative(branch, conditions) for conditions in branch.alternatives
        ]
        found = [history for history in alternatives if history]
        if not found:
            return None
        runs = sorted({index for history in found for index in history.runs})
        has_run = any(history.has_run for history in found)
        if not has_run:
            runs = self._seen_running(branch)
        distances = [history.next_in for history in found if history.next_in is not None]
        next_in = min(distances, default=None)
        if len(distances) < len(found) and next_in == math.inf:
            next_in = None
        spacing = min((history.spacing for history in found if history.spacing), default=None)
        return BranchHistory(branch, has_run or bool(runs), runs, next_in, spacing)

    def _history_of_alternative(
        self, branch: Branch, conditions: list[Condition]
    ) -> BranchHistory | None:
        """Return the history of one way into a branch, on which all `conditions` must hold."""
        tracks = []
        for condition in conditions:
            if condition.id not in self._readings:
                return None  # it belongs to another loop
            track = self._build_track(condition, branch)
            if track is None and condition.is_certain:
                return BranchHistory(branch, has_run=False)
            # An uncertain condition is about progress only if its counter was seen to change.
            if track and (condition.is_certain or len(set(track.values.values())) > 1):
                tracks.append(track)
        if not tracks:
            return None
        open_tracks = [track for track in tracks if not track.has_cycled]
        if not open_tracks:
            return self._history_from_resets(
                branch, min((track.resets for track in tracks), key=len)
            )

        run_ends = self._find_run_ends(open_tracks, branch)
        runs = [self._progress.indices[number] for number in run_ends]
        distances = [self._distance(track) for track in open_tracks]
        next_in = None
        if None not in distances or math.inf in distances:
            next_in = max(distance for distance in distances if distance is not None)
        spacings = []
        for track in open_tracks:
            if track.period and track.condition.sign == "==":
                rate = self._rate(track)
                if rate:
                    spacings.append(track.period / abs(rate))
        return BranchHistory(branch, bool(runs), runs, next_in, max(spacings, default=None))

    def _history_from_resets(self, branch: Branch, resets: list[int]) -> BranchHistory:
        """Return the history of a branch whose counters restart, taking each reset as a run."""
        if not resets:
            return BranchHistory(branch, has_run=True)
        positions = self._progress.positions
        spacing = (positions[resets[-1]] - positions[0]) / len(resets)
        next_in = max(positions[resets[-1]] + spacing - self._progress.now, 0)
        # Code may reset its counter before it does the work, so the following sample is taken.
        indices = self._progress.indices
        runs = []
        for reset in resets:
            after = self._sample_after_iteration(reset, branch)
            if after:
                runs.append(indices[after])
        return BranchHistory(branch, bool(runs), runs, next_in if runs else 0, spacing or None)

    def _build_track(self, condition: Condition, branch: Branch) -> _Track | None:
        """Return a condition's counter over time, or None if its numbers could not be read."""
        readings = {}
        for number, reading in self._readings[condition.id].items():
            if reading.limit is not None and (reading.period or not condition.is_periodic):
                readings[number] = reading
        if condition.sign not in _COMPARE or not readings:
            return None
        latest = readings[max(readings)]
        limit = latest.limit or 0

        values = {}
        for number, reading in readings.items():
            if reading.counter is not None:
                values[number] = reading.counter
        if not values:
            if not (condition.is_certain or condition.is_periodic):
                return None
            values = self._assumed_values(condition, branch, readings)
            if condition.is_periodic and condition.first is None and condition.sign == "==":
                limit = 0  # wherever it began, it takes no more than one whole period

        if latest.period:
            track = _Track(condition, values, limit, latest.period)
            first_value = condition.first
        else:
            for number in values:
                values[number] -= readings[number].limit or 0
            track = _Track(condition, values)
            first_value = None if condition.first is None else condition.first - limit
        self._mark_restarts(track, first_value)
        return track

    def _assumed_values(
        self, condition: Condition, branch: Branch, numbers: Iterable[int]
    ) -> dict[int, float]:
        """Take an unreadable counter, such as a TensorFlow variable, to count the iterations."""
        depth = branch.depth if condition.loop_depth is None else condition.loop_depth
        iterations = self._progress.iterations_done(depth)
        return {number: (condition.first or 0) + iterations[number] for number in numbers}

    def _mark_restarts(self, track: _Track, first_value: float | None) -> None:
        """Note whether a track's counter has started again, and trim a loop variable's values.

        `first_value` is the value that the source gives the counter at the start, if it is known.
        """
        reversals = _reversals(track.values)
        loop_depth = track.condition.loop_depth
        if loop_depth is None:  # the job keeps this counter by hand, and may reset it
            track.has_cycled = bool(reversals)
            track.resets = reversals
            return

        track.has_cycled = self._progress.has_finished_iteration(loop_depth - 1)
        values = {}
        if first_value is not None and not self._progress.process.is_injected:
            values[_START] = first_value
        # Until a loop assigns its variable, that still has the value from an earlier loop.
        first_valid = reversals[-1] if reversals else 0
        for number, value in track.values.items():
            if number >= first_valid:
                values[number] = value
        track.values = values

    def _find_run_ends(self, tracks: list[_Track], branch: Branch) -> list[int]:
        """Return the number of the first sample after each run of a branch.

        A run begins where all the conditions hold, at a sample or between two. It is known to be
        over once the counters have moved on and the branch's loop has finished that iteration.
        """
        values_at = _values_by_sample(tracks)
        iterations = self._progress.iterations_done(branch.depth)
        ends = []
        run: _Run | None = None
        previous: int | None = None
        for number, values in values_at.items():
            if run is None and previous is not None:
                hit = _hit_between(tracks, values_at[previous], values)
                if hit:
                    run = _Run(hit, -1 if previous == _START else iterations[previous])
            if run and values != run.values and iterations[number] > run.iteration:
                ends.append(number)
                run = None
            if run is None and _all_hold(tracks, values) and _was_tested(values, values_at):
                run = _Run(values, 0 if number == _START else iterations[number])
            previous = number
        return ends

    def _rate(self, track: _Track) -> float | None:
        """Return how much the counter changes for one position."""
        depth, periods = track.condition.loop_depth, self._progress.periods
        points = [
            (self._progress.positions[number], value)
            for number, value in track.values.items()
            if number != _START
        ]
        changes = []
        for (_, earlier_value), (position, value) in pairwise(points):
            if value != earlier_value:
                changes.append((position, value))
        if changes:
            first_position, first_value = points[0]
            last_position, last_value = changes[-1]
            if last_position > first_position:
                return (last_value - first_value) / (last_position - first_position)
        if depth is not None and depth < len(periods):
            return 1 / periods[depth]
        return None

    def _distance(self, track: _Track) -> float | None:
        """Return how far ahead the iteration ends in which the condition next holds."""
        rate, depth = self._rate(track), track.condition.loop_depth
        value = track.values[max(track.values)]
        rest_of_iteration = 0.0 if depth is None else self._progress.left_of_iteration(depth)
        if track.holds(value):
            is_innermost = depth == len(self._progress.levels) - 1
            return 0 if rest_of_iteration is None and is_innermost else rest_of_iteration
        if not rate:
            return None
        hit = track.nearest_hit(value, math.copysign(1, rate))
        if hit is None:
            return 0 if track.condition.sign == "!=" else math.inf
        return (hit - value) / rate + (rest_of_iteration or 0)

    def _seen_running(self, branch: Branch) -> list[int]:
        """Return the first sample after a run that was seen to allocate, loop or call Keras."""
        timeline, indices = self._progress.process.timeline, self._progress.indices
        seen = [(at, [loop.frame]) for at, loop in timeline.indexed(Loop)]
        seen += [(at, line.frames) for at, line in timeline.indexed(Line)]
        seen += [(at, activity.frames) for at, activity in timeline.indexed(Activity)]
        inside = [at for at, frames in seen if any(is_inside(frame, branch) for frame in frames)]
        if not inside:
            return []
        # A Loop or an Activity is written before the sample that follows it.
        began = next((n for n, index in enumerate(indices) if index > min(inside)), None)
        if began is None:
            return []
        after = self._sample_after_iteration(began, branch)
        return [] if after is None else [indices[after]]

    def _sample_after_iteration(self, number: int, branch: Branch) -> int | None:
        """Return the number of the first sample in a later iteration of the branch's loop."""
        iterations = self._progress.iterations_done(branch.depth)
        for later in range(number, len(iterations)):
            if iterations[later] > iterations[number]:
                return later
        return None


def is_inside(frame: Frame, branch: Branch) -> bool:
    """Return whether a frame's line is in the body of a branch."""
    if not branch.lines or frame.file != branch.frame.file:
        return False
    return branch.lines[0] <= frame.line <= branch.lines[-1]


def _values_by_sample(tracks: list[_Track]) -> dict[int, list[float]]:
    """Map the number of each sample that every track has to the tracks' values there."""
    values_at = {}
    for number in tracks[0].values:
        if all(number in track.values for track in tracks):
            values_at[number] = [track.values[number] for track in tracks]
    return values_at


def _was_tested(values: list[float], values_at: dict[int, list[float]]) -> bool:
    """Return whether the branch's condition is sure to have been evaluated with these values.

    A counter that is kept by hand may advance from its first value before it is first tested.
    """
    return _START in values_at or values != next(iter(values_at.values()))


def _all_hold(tracks: list[_Track], values: list[float]) -> bool:
    return all(track.holds(value) for track, value in zip(tracks, values, strict=True))


def _hit_between(
    tracks: list[_Track], before: list[float], after: list[float]
) -> list[float] | None:
    """Return the counters at a point strictly between two samples where every condition held."""
    for share in _shares_with_a_hit(tracks, before, after):
        values = [a + share * (b - a) for a, b in zip(before, after, strict=True)]
        if _all_hold(tracks, values):
            return values
    return None


def _shares_with_a_hit(
    tracks: list[_Track], before: list[float], after: list[float]
) -> Iterator[float]:
    """Yield how far through the interval each condition first, and last, became true."""
    for track, start, end in zip(tracks, before, after, strict=True):
        direction = math.copysign(1, end - start)
        for hit in (track.nearest_hit(start, direction), track.nearest_hit(end, -direction)):
            if hit is not None and min(start, end) < hit < max(start, end):
                yield (hit - start) / (end - start)


def _reversals(values: dict[int, float]) -> list[int]:
    """Return the numbers of the samples at which a counter moved against its usual direction."""
    rises, falls = [], []
    for earlier, number in pairwise(values):
        if values[number] > values[earlier]:
            rises.append(number)
        elif values[number] < values[earlier]:
            falls.append(number)
    return falls if len(falls) <= len(rises) else rises
