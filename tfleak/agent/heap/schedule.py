"""Decides when the heap is worth a survey, which pauses the job, and a search as its part."""

from __future__ import annotations

from typing import Container, Hashable, Mapping

from tfleak.recording.writer import now

_FIRST_GROWTH = 5 << 20  # this much growth earns the first survey
_SMALLEST_RISE = _FIRST_GROWTH // 32
_MIN_RISES = 3  # fewer are a jump, and not growth
# A size has settled once it has stayed within 1/50 of itself for this many samples.
_SAMPLES_TO_SETTLE, _SETTLED_WITHIN = 4, 50
# The first two times that a size settles, a gain of a tenth of it earns a survey.
_EARLY_SETTLINGS, _EARLY_GAIN_DIVISOR = 2, 10
# All surveys together may take this many seconds, and this share of the run.
_FREE_SECONDS, _SHARE_OF_RUN = 1.5, 0.05


class _Level:
    """The history of the bytes of one line, or of the whole process if lines are not measured."""

    def __init__(self, start: int) -> None:
        self.start = self.size = start
        self._surveyed_size = start
        self._highest = start
        self._highest_at_full_walk = start
        self._rises = 0  # since the last survey
        self._steady_size = start
        self._steady_samples = 0
        self._settled_size = start
        self._times_settled = 0
        self._has_been_tensorflows = False
        # These three are of the sizes at the ends of repetitions.
        self._first_kept: int | None = None
        self._highest_kept = start
        self._rises_kept = 0
        self._at_repetition = (start, 0)  # the size and `_all_rises` as this repetition began
        self._all_rises = 0

    def update(self, size: int, has_advanced: bool, is_tensorflows: bool) -> None:
        self.size = size
        self._has_been_tensorflows |= is_tensorflows
        may_rise = has_advanced or not is_tensorflows
        if may_rise and size > self._highest + _SMALLEST_RISE:
            self._highest = size
            self._rises += 1
            self._all_rises += 1
        if abs(size - self._steady_size) > size // _SETTLED_WITHIN:
            self._steady_size, self._steady_samples = size, 0
        else:
            self._steady_samples += 1

    def end_repetition(self) -> None:
        """Note that the present size is what a repetition has left behind."""
        if self._first_kept is None:
            self._first_kept = self.size
        if self.size > self._highest_kept + _SMALLEST_RISE:
            self._highest_kept = self.size
            self._rises_kept += 1
        self._at_repetition = (self.size, self._all_rises)

    def is_suspect(self) -> bool:
        """Return whether the size could become a finding, and so is worth a search.

        Every job has a first trace, and tensors that come and go within a step. Those are not.
        """
        if self._times_settled:  # only a large size is checked for that
            return True
        size, rises = self._at_repetition
        is_gained_by_repeating = size - (self._first_kept or 0) >= _FIRST_GROWTH
        if self._rises_kept >= _MIN_RISES and is_gained_by_repeating:
            return True
        # No repetition may be seen to end while data is loaded, say.
        is_rising = self._all_rises - rises >= _MIN_RISES and self.size - size >= _FIRST_GROWTH
        return is_rising and not self._has_been_tensorflows

    def has_grown_by(self, least: int) -> bool:
        """Return whether it has risen several times since its last survey, by `least` in all."""
        return self._rises >= _MIN_RISES and self.size - self._surveyed_size >= least

    def has_risen_since_full_walk(self) -> bool:
        return self.size > self._highest_at_full_walk + _SMALLEST_RISE

    def mark_fully_walked(self) -> None:
        self._highest_at_full_walk = max(self._highest, self.size)

    def has_doubled(self) -> bool:
        return self.has_grown_by(max(_FIRST_GROWTH, self._surveyed_size - self.start))

    def check_settled(self) -> bool:
        """Return True once for each clearly higher size at which the level comes to rest.

        Surveys during the growth do not count: in `data = [load(f) for f in files]`, no variable
        refers to the list until it is complete.
        """
        if self._steady_samples != _SAMPLES_TO_SETTLE:
            return False
        if self._times_settled < _EARLY_SETTLINGS:
            least_gain = self.size // _EARLY_GAIN_DIVISOR
        else:
            # What settles again and again is growing in stairs, and must double like any growth.
            least_gain = self.size // 2
        if self.size - self._settled_size <= least_gain:
            return False
        self._settled_size = self.size
        self._times_settled += 1
        self._highest_at_full_walk = self.start  # so all of it is to be looked for again
        return True

    def mark_surveyed(self) -> None:
        """Count further growth from the present size, unless the level has hardly grown yet.

        A survey for another line's sake may have come too early to say much about this one.
        """
        if self.size - self.start >= _FIRST_GROWTH // 2 and self.size > self._surveyed_size:
            self._surveyed_size, self._rises = self.size, 0


class Schedule:
    """Asks for a survey each time that growth doubles, and when a large amount has settled."""

    def __init__(self, large: int) -> None:
        self._large = large
        self._levels: dict[Hashable, _Level] = {}
        self._began = now()
        self._seconds_spent = 0.0
        self._progress = 0
        self._is_requested = False

    def update(
        self,
        sizes: Mapping[Hashable, int],
        from_zero: bool,
        progress: int,
        in_tensorflow: Container[Hashable],
    ) -> None:
        """Take in the sizes of one sample. Unless `from_zero`, each counts from its first value.

        Every job's first trace grows and then settles. So the sizes that are mostly TensorFlow's
        own memory count only while the job makes progress.
        """
        has_advanced = progress != self._progress
        self._progress = progress
        for key, size in sizes.items():
            if key not in self._levels:
                self._levels[key] = _Level(0 if from_zero else size)
            level = self._levels[key]
            level.update(size, has_advanced, key in in_tensorflow)
            is_large = size - level.start >= self._large and key not in in_tensorflow
            if level.has_doubled() or (is_large and level.check_settled()):
                self.request()

    def end_repetition(self) -> None:
        """Note that the last sizes were taken between two repetitions."""
        for level in self._levels.values():
            level.end_repetition()

    def suspects(self) -> set[Hashable]:
        """Return the keys of the sizes for which the whole heap is worth searching."""
        return {key for key, level in self._levels.items() if level.is_suspect()}

    def request(self) -> None:
        self._is_requested = True

    def is_due(self) -> bool:
        allowed = _FREE_SECONDS + _SHARE_OF_RUN * (now() - self._began)
        return self._is_requested and self._seconds_spent <= allowed

    def growing(self) -> set[Hashable]:
        """Return the keys of the sizes that have grown since they were last surveyed."""
        return {key for key, level in self._levels.items() if level.has_grown_by(_FIRST_GROWTH)}

    def risen_since_full_walk(self) -> set[Hashable]:
        """Return the keys of the sizes that have a new high, or have settled, since a full walk."""
        return {key for key, level in self._levels.items() if level.has_risen_since_full_walk()}

    def mark_fully_walked(self) -> None:
        """Note that a walk has gone into libraries' objects too."""
        for level in self._levels.values():
            level.mark_fully_walked()

    def charge(self, seconds: float) -> None:
        """Count CPU time against what all surveys together may take."""
        self._seconds_spent += seconds

    def surveyed(self, seconds: float) -> None:
        """Note that a survey was made, and how long it took."""
        self.charge(seconds)
        self._is_requested = False
        for level in self._levels.values():
            level.mark_surveyed()
