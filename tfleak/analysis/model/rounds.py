"""Counts the rounds that the job has finished of the loop at each depth."""

from tfleak.analysis.model.progress import Progress
from tfleak.recording.events import Loop, Sample


class Rounds:
    """The counts are lower bounds, and go on rising when an inner loop starts again."""

    def __init__(self, progress: Progress) -> None:
        timeline = progress.process.timeline
        self._samples = [timeline.samples[index] for index in progress.indices]
        self._loops = {loop.id: loop for loop in timeline.all(Loop)}
        self._saw_the_start = not progress.process.is_injected
        self._counts: dict[int, list[int]] = {}

    def has_turned(self, depth: int) -> bool:
        """Return whether the loop at this depth has been seen to finish a round."""
        return depth >= 0 and self.at_depth(depth)[-1] > 0

    def at_depth(self, depth: int) -> list[int]:
        """Return the count at each sample of the Progress."""
        if depth < 0:
            return [0] * len(self._samples)
        depth = min(depth, max(len(sample.loops or ()) for sample in self._samples))
        if depth not in self._counts:
            self._counts[depth] = self._count(depth)
        return self._counts[depth]

    def _count(self, depth: int) -> list[int]:
        outer = self.at_depth(depth - 1)
        counts: list[int] = []
        total = 0
        last_done = 0 if self._saw_the_start else None
        for number, sample in enumerate(self._samples):
            outer_gain = outer[number] - (outer[number - 1] if number else 0)
            gain = outer_gain
            loops = sample.loops or []
            if len(loops) > depth and len(loops[depth]) == 3:
                loop_id, done, planned = loops[depth]
                if done is not None and last_done is not None:
                    gain = outer_gain * (planned or 0) + done - last_done
                elif done is None and number:
                    loop = self._loops.get(loop_id or 0)
                    before = self._samples[number - 1]
                    is_innermost = len(loops) == depth + 1
                    gain = _substitute_count(sample, loop, depth, is_innermost)
                    gain -= _substitute_count(before, loop, depth, is_innermost)
                if done is not None:
                    last_done = done
            total += max(gain, outer_gain)
            counts.append(total)
        return counts


def _substitute_count(sample: Sample, loop: Loop | None, depth: int, is_innermost: bool) -> int:
    """Return the count that stands in for that of a loop with no counter."""
    if loop and loop.kind == "fit":
        return max(sample.epochs - 1, 0)
    if loop and loop.kind != "loop":
        return sample.steps
    if depth == 0:
        return sample.rounds
    if depth == 1:
        return sample.inner_rounds
    return sample.steps if is_innermost else 0
