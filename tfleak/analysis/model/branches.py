"""Works out from a loop's counters which of its branches have run, and when the others will."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tfleak.analysis.model.progress import Progress
from tfleak.analysis.model.rounds import Rounds
from tfleak.recording.events import Activity, Branch, Condition, Frame, Line, Loop

_COMPARE: dict[str, Callable[[float, float], bool]] = {
    "==": lambda a, b: math.isclose(a, b, abs_tol=1e-6),
    "!=": lambda a, b: not math.isclose(a, b, abs_tol=1e-6),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_START = -1  # stands for the loop's first round, before any sample


@dataclass(frozen=True)
class History:
    """What one branch has done. Distances are positions, as in Progress."""

    branch: Branch
    has_run: bool
    # For each of its runs that could be told apart, the first sample after it.
    runs: Sequence[int] = ()
    next_in: float | None = None  # to the end of its next run; infinite if there is none
    spacing: float | None = None  # between two runs, if it is periodic


@dataclass
class _Track:
    """One condition's counter, by the sample's number among those of the Progress.

    Unless the condition is periodic, its limit has been subtracted and is 0.
    """

    condition: Condition
    values: dict[int, float]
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


def find_histories(progress: Progress) -> list[History]:
    """Return the history of each branch of the loops that the job is in."""
    reader = _Reader(progress)
    histories = map(reader.history, progress.process.timeline.all(Branch))
    return [history for history in histories if history]


class _Reader:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._rounds = Rounds(progress)
        self._readings: dict[float | None, dict[int, list[float | None]]] = {}
        for number, index in enumerate(progress.indices):
            for reading in progress.process.timeline.samples[index].counters or ():
                if len(reading) == 4:
                    self._readings.setdefault(reading[0], {})[number] = reading[1:]

    def history(self, branch: Branch) -> History | None:
        """Return None for a branch that turns out not to depend on the loop's progress."""
        ways = [
            self._history_of_alternative(branch, conditions) for conditions in branch.alternatives
        ]
        found = [way for way in ways if way]
        if not found:
            return None
        runs = sorted({index for way in found for index in way.runs})
        has_run = any(way.has_run for way in found)
        if not has_run:
            runs = self._seen_running(branch)
        distances = [way.next_in for way in found if way.next_in is not None]
        next_in = min(distances, default=None)
        if len(distances) < len(found) and next_in == math.inf:
            next_in = None
        spacing = min((way.spacing for way in found if way.spacing), default=None)
        return History(branch, has_run or bool(runs), runs, next_in, spacing)

    def _history_of_alternative(
        self, branch: Branch, conditions: list[Condition]
    ) -> History | None:
        """Return the history of one way into a branch, on which all `conditions` must hold."""
        tracks = []
        for condition in conditions:
            if condition.id not in self._readings:
                return None  # it belongs to another loop
            track = self._track(condition, branch)
            if track is None and condition.is_certain:
                return History(branch, has_run=False)
            if track and (condition.is_certain or len(set(track.values.values())) > 1):
                tracks.append(track)
        if not tracks:
            return None
        open_tracks = [track for track in tracks if not track.has_cycled]
        if not open_tracks:
            return self._history_from_resets(
                branch, min((track.resets for track in tracks), key=len)
            )

        runs = [self._progress.indices[number] for number in self._runs(open_tracks, branch)]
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
        return History(branch, bool(runs), runs, next_in, max(spacings, default=None))

    def _history_from_resets(self, branch: Branch, resets: list[int]) -> History:
        """Return the history of a branch whose counters restart, taking each reset as a run."""
        if not resets:
            return History(branch, has_run=True)
        positions = self._progress.positions
        spacing = (positions[resets[-1]] - positions[0]) / len(resets)
        next_in = max(positions[resets[-1]] + spacing - self._progress.now, 0)
        # Code may reset its counter before it does the work, so the following sample is taken.
        indices = self._progress.indices
        runs = []
        for reset in resets:
            after = self._after_round(reset, branch)
            if after:
                runs.append(indices[after])
        return History(branch, bool(runs), runs, next_in if runs else 0, spacing or None)

    def _track(self, condition: Condition, branch: Branch) -> _Track | None:
        """Return a condition's counter over time, or None if its numbers could not be read."""
        readings = {
            number: (counter, limit, period)
            for number, (counter, limit, period) in self._readings[condition.id].items()
            if limit is not None and (period or not condition.is_periodic)
        }
        if condition.sign not in _COMPARE or not readings:
            return None
        _, limit, period = readings[max(readings)]
        values = {
            number: counter for number, (counter, _, _) in readings.items() if counter is not None
        }
        if not values:
            if not (condition.is_certain or condition.is_periodic):
                return None
            # An unreadable counter, such as a TensorFlow variable, is taken to count the rounds.
            depth = branch.depth if condition.loop_depth is None else condition.loop_depth
            rounds = self._rounds.at_depth(depth)
            values = {number: (condition.first or 0) + rounds[number] for number in readings}
            if condition.is_periodic and condition.first is None and condition.sign == "==":
                limit = 0  # wherever it began, it takes no more than one whole period

        if period:
            track = _Track(condition, values, limit, period)
        else:
            track = _Track(condition, {n: value - readings[n][1] for n, value in values.items()})
        reversals = _reversals(track.values)
        if condition.loop_depth is None:
            track.has_cycled, track.resets = bool(reversals), reversals
            return track
        track.has_cycled = self._rounds.has_turned(condition.loop_depth - 1)
        # Until a loop assigns its variable, that still has the value from an earlier loop.
        since = reversals[-1] if reversals else 0
        track.values = {number: value for number, value in track.values.items() if number >= since}
        if condition.first is not None and not self._progress.process.is_injected:
            track.values = {_START: condition.first - (0 if period else limit), **track.values}
        return track

    def _runs(self, tracks: list[_Track], branch: Branch) -> list[int]:
        """Return the number of the first sample after each run."""
        numbers = [n for n in tracks[0].values if all(n in track.values for track in tracks)]
        rows = [[track.values[number] for track in tracks] for number in numbers]
        rounds = self._rounds.at_depth(branch.depth)
        ends: list[int] = []
        waiting: tuple[list[float], float] | None = None  # a run's counters, and its round
        for at, (number, row) in enumerate(zip(numbers, rows, strict=True)):
            if waiting is None and at > 0:
                between = _hit_between(tracks, rows[at - 1], row)
                if between:
                    previous = numbers[at - 1]
                    waiting = (between, -1 if previous == _START else rounds[previous])
            if waiting and row != waiting[0] and rounds[number] > waiting[1]:
                ends.append(number)
                waiting = None
            # A counter that is kept by hand may advance before it is first tested.
            is_tested = numbers[0] == _START or row != rows[0]
            if waiting is None and is_tested and _all_hold(tracks, row):
                waiting = (row, 0 if number == _START else rounds[number])
        return ends

    def _rate(self, track: _Track) -> float | None:
        """Return how much the counter changes for one position."""
        depth, periods = track.condition.loop_depth, self._progress.periods
        points = [
            (self._progress.positions[number], value)
            for number, value in track.values.items()
            if number != _START
        ]
        changes = [after for before, after in pairwise(points) if after[1] != before[1]]
        if changes:
            first_position, first_value = points[0]
            last_position, last_value = changes[-1]
            if last_position > first_position:
                return (last_value - first_value) / (last_position - first_position)
        if depth is not None and depth < len(periods):
            return 1 / periods[depth]
        return None

    def _distance(self, track: _Track) -> float | None:
        """Return how far ahead the round ends in which the condition next holds."""
        rate, depth = self._rate(track), track.condition.loop_depth
        value = track.values[max(track.values)]
        rest_of_round = 0.0 if depth is None else self._progress.left_of_round(depth)
        if track.holds(value):
            is_innermost = depth == len(self._progress.levels) - 1
            return 0 if rest_of_round is None and is_innermost else rest_of_round
        if not rate:
            return None
        hit = track.nearest_hit(value, math.copysign(1, rate))
        if hit is None:
            return 0 if track.condition.sign == "!=" else math.inf
        return (hit - value) / rate + (rest_of_round or 0)

    def _seen_running(self, branch: Branch) -> list[int]:
        """Return the first sample after a run that was seen to allocate, loop or call Keras."""
        timeline, indices = self._progress.process.timeline, self._progress.indices
        seen: list[tuple[int, list[Frame]]] = [(at, [e.frame]) for at, e in timeline.of(Loop)]
        seen += [(at, line.frames) for at, line in timeline.of(Line)]
        seen += [(at, activity.frames) for at, activity in timeline.of(Activity)]
        inside = [at for at, frames in seen if any(is_inside(frame, branch) for frame in frames)]
        if not inside:
            return []
        # A Loop or an Activity is written before the sample that follows it.
        began = next((n for n, index in enumerate(indices) if index > min(inside)), None)
        if began is None:
            return []
        after = self._after_round(began, branch)
        return [] if after is None else [indices[after]]

    def _after_round(self, number: int, branch: Branch) -> int | None:
        """Return the number of the first sample in a later round of the branch's loop."""
        rounds = self._rounds.at_depth(branch.depth)
        return next((n for n in range(number, len(rounds)) if rounds[n] > rounds[number]), None)


def is_inside(frame: Frame, branch: Branch) -> bool:
    if not branch.lines or frame.file != branch.frame.file:
        return False
    return branch.lines[0] <= frame.line <= branch.lines[-1]


def _all_hold(tracks: list[_Track], row: list[float]) -> bool:
    return all(track.holds(value) for track, value in zip(tracks, row, strict=True))


def _hit_between(
    tracks: list[_Track], before: list[float], after: list[float]
) -> list[float] | None:
    """Return the counters at a point strictly between two samples where every condition held."""
    for share in _shares_with_a_hit(tracks, before, after):
        row = [a + share * (b - a) for a, b in zip(before, after, strict=True)]
        if _all_hold(tracks, row):
            return row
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
    moves = [(n, values[n] - values[m]) for m, n in pairwise(values) if values[n] != values[m]]
    rises = [number for number, move in moves if move > 0]
    falls = [number for number, move in moves if move < 0]
    return falls if len(falls) <= len(rises) else rises
