"""What each line of the user's code held over the run, apart for each path that calls it."""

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
    tensor_share: float  # at its peak
    framework_share: float  # what TensorFlow or Keras allocated, other than for tensors
    kernels: int
    detached: int  # at its peak
    with_room: Series | None  # with the pages of its mappings that are not resident yet

    @property
    def call(self) -> Call:
        return call_at(self.frames)

    @property
    def place(self) -> Place:
        return place_of(self.frames[0])

    @cached_property
    def places(self) -> set[Place]:
        return {*map(place_of, self.frames)}

    @cached_property
    def peak(self) -> int:
        return round(max(self.bytes))


def place_of(frame: Frame) -> Place:
    return frame.file, frame.line


def call_at(frames: list[Frame]) -> Call:
    return Call(frames, UserText(""))


def find_lines(timeline: Timeline, device: str, inherited: Mapping[int, float]) -> list[LineUsage]:
    """Largest first. What a forked child inherits is its parent's."""
    holdings = timeline.holdings_on(device)
    lines = (
        _usage(line, holdings[line.id], timeline, inherited.get(line.id, 0))
        for line in {line.id: line for line in timeline.all(Line)}.values()
        if line.frames and line.id in holdings
    )
    return sorted((line for line in lines if line.peak), key=lambda line: -line.peak)


def _usage(
    line: Line, changes: list[tuple[int, Holding]], timeline: Timeline, inherited: float
) -> LineUsage:
    fullest = max((holding for _, holding in changes), key=lambda holding: holding.bytes)
    most = max(fullest.bytes, 1)
    has_room = any(holding.room for _, holding in changes)
    return LineUsage(
        id=line.id,
        frames=line.frames,
        bytes=timeline.spread(changes, lambda holding: max(holding.bytes - inherited, 0)),
        tensor_share=(fullest.tensor_bytes or 0) / most if fullest.device == "host" else 1,
        framework_share=(fullest.framework_bytes or 0) / most,
        kernels=changes[-1][1].kernels or 0,
        detached=fullest.detached or 0,
        with_room=timeline.spread(changes, lambda h: h.bytes + (h.room or 0)) if has_room else None,
    )
