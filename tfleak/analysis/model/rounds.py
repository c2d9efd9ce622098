"""Counts the rounds that the job has finished of the loop at each depth."""

from tfleak.analysis.model.progress import Progress


class Rounds:
    """The counts are lower bounds, and go on rising when an inner loop starts again."""

    def __init__(self, progress: Progress) -> None:
        self._counters = progress.process.counters
        self._samples = progress.indices
        self._saw_the_start = not progress.process.is_injected
        self._counts: dict[int, list[int]] = {}

    def has_turned(self, depth: int) -> bool:
        """Return whether the loop at this depth has been seen to finish a round."""
        return depth >= 0 and self.at_depth(depth)[-1] > 0

    def at_depth(self, depth: int) -> list[int]:
        """Return the count at each sample of the Progress."""
        if depth < 0:
            return [0] * len(self._samples)
        depth = min(depth, max(len(self._counters.running_at(at)) for at in self._samples))
        if depth not in self._counts:
            self._counts[depth] = self._count(depth)
        return self._counts[depth]

    def _count(self, depth: int) -> list[int]:
        outer = self.at_depth(depth - 1)
        counts: list[int] = []
        total = 0
        last_done = 0 if self._saw_the_start else None
        for number, at in enumerate(self._samples):
            # Each iteration of the loop around this one finishes at least one of this one.
            outer_gain = outer[number] - outer[number - 1] if number else outer[0]
            gain = 0
            loops = self._counters.running_at(at)
            if len(loops) > depth:
                loop = loops[depth]
                done = loop.counts.get(at)
                if done is not None:
                    if last_done is not None:
                        gain = outer_gain * loop.planned.get(at, 0) + done - last_done
                    last_done = done
                elif number:
                    stand_in = self._counters.stand_in_for(loop, is_innermost=loop is loops[-1])
                    if stand_in:
                        gain = stand_in.counts[at] - stand_in.counts[self._samples[number - 1]]
            total += max(gain, outer_gain)
            counts.append(total)
        return counts
