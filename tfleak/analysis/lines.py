"""What each line of the user's code held over the run."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.thresholds import MIB
from tfleak.analysis.timeline import Timeline, total
from tfleak.recording.events import Call, Frame, Line, UserText
from tfleak.recording.streams import Stream


@dataclass(eq=False)
class LineUsage:
    frames: list[Frame]  # the line, then its callers on the path that held the most
    bytes: list[float]  # over all paths

    @property
    def call(self) -> Call:
        return Call(self.frames, UserText(""))

    @cached_property
    def peak(self) -> int:
        return round(max(self.bytes))


def find_lines(stream: Stream, timeline: Timeline) -> list[LineUsage]:
    """Those that ever held a MiB, largest first."""
    paths: dict[tuple[str, int], list[LineUsage]] = defaultdict(list)
    for line in stream.all(Line):
        changes = timeline.holdings.get(line.id)
        if changes and line.frames:
            held = timeline.spread(changes, lambda holding: holding.bytes)
            paths[line.frames[0].file, line.frames[0].line].append(LineUsage(line.frames, held))
    lines = (
        LineUsage(
            max(same, key=lambda usage: usage.peak).frames,
            total([usage.bytes for usage in same], len(timeline.samples)),
        )
        for same in paths.values()
    )
    return sorted((line for line in lines if line.peak >= MIB), key=lambda line: -line.peak)
