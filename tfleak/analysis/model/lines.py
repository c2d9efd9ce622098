"""Finds what each line of the user's code held over the run, separately for each call path."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.recording.events import Call, Frame, Holding, Line, UserText

Place = tuple[str, int]


@dataclass(frozen=True, eq=False)
class LineUsage:
    id: int
    frames: list[Frame]  # the line, then its callers
    bytes: Series
    tensor_share: float  # the fraction that was in tensors, at its peak
    framework_share: float  # the fraction that TensorFlow or Keras allocated for other uses
    kernels: int
    detached: int  # at its peak: shared memory that it closed and did not unlink
    with_room: Series | None  # `bytes`, plus the pages of its mappings that are not resident yet

    @property
    def call(self) -> Call:
        return call_at(self.frames)

    @property
    def place(self) -> Place:
        return place_of(self.frames[0])

    @cached_property
    def places(self) -> set[Place]:
        return {place_of(frame) for frame in self.frames}

    @cached_property
    def peak(self) -> int:
        return round(max(self.bytes))


def place_of(frame: Frame) -> Place:
    return frame.file, frame.line


def call_at(frames: list[Frame]) -> Call:
    return Call(frames, UserText(""))


def find_lines(timeline: Timeline, device: str, inherited: Mapping[int, float]) -> list[LineUsage]:
    """Return the lines that held memory on a device, the largest first.

    The bytes that a forked child `inherited` belong to its parent, and are subtracted.
    """
    holdings = timeline.holdings_on(device)
    latest = {line.id: line for line in timeline.all(Line)}
    usages = []
    for line in latest.values():
        if line.frames and line.id in holdings:
            usage = _usage(line, holdings[line.id], timeline, inherited.get(line.id, 0))
            if usage.peak:
                usages.append(usage)
    return sorted(usages, key=lambda usage: -usage.peak)


def _usage(
    line: Line, changes: list[tuple[int, Holding]], timeline: Timeline, inherited: float
) -> LineUsage:
    fullest = max((holding for _, holding in changes), key=lambda holding: holding.bytes)
    peak = max(fullest.bytes, 1)
    with_room = None
    if any(holding.room for _, holding in changes):
        with_room = timeline.spread(changes, lambda holding: holding.bytes + (holding.room or 0))
    return LineUsage(
        id=line.id,
        frames=line.frames,
        bytes=timeline.spread(changes, lambda holding: max(holding.bytes - inherited, 0)),
        tensor_share=(fullest.tensor_bytes or 0) / peak if fullest.device == "host" else 1,
        framework_share=(fullest.framework_bytes or 0) / peak,
        kernels=changes[-1][1].kernels or 0,
        detached=fullest.detached or 0,
        with_room=with_room,
    )
