"""Models the lines of the user's code: what each held, under which native stacks, and its name."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.recording.events import Call, Frame, Holding, Line, NativeStacks, Symbol, UserText
from tfleak.report import NativeFrame
from tfleak.report.words import CELL, format_location

Place = tuple[str, int]  # a file and a line number, for comparing lines

Stack = tuple[NativeFrame, ...]


@dataclass(frozen=True, eq=False)
class LineUsage:
    """What one line held over the run. A line has one of these for each call path."""

    id: int
    frames: list[Frame]  # the line, then its callers
    bytes: Series
    tensor_share: float  # the fraction that was in tensors, at its peak
    framework_share: float  # the fraction that TensorFlow or Keras allocated for other uses
    kernels: int  # how many it added to the cache of eager kernels
    detached: int  # at its peak: shared memory that it closed and did not unlink
    coarse: int  # at its peak: the bytes from before the ledger's detail was switched on
    with_room: Series | None  # `bytes`, plus the pages of its mappings that are not resident yet

    @property
    def call(self) -> Call:
        return call_at(self.frames)

    @property
    def place(self) -> Place:
        return place_of(self.frames[0])

    @cached_property
    def places(self) -> set[Place]:
        """Return the place of the line and of each of its callers."""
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


def find_spikes(
    timeline: Timeline, inherited: Mapping[int, float]
) -> Iterator[tuple[list[Frame], float]]:
    """Yield a line's call path and its bytes, for each peak that came and went between samples."""
    holdings = timeline.holdings_on("host")
    for line in timeline.all(Line):
        for _, holding in holdings.get(line.id, ()):
            if line.frames and holding.peak_bytes > holding.bytes:
                yield line.frames, holding.peak_bytes - inherited.get(line.id, 0)


def _usage(
    line: Line, changes: list[tuple[int, Holding]], timeline: Timeline, inherited: float
) -> LineUsage:
    """Return one line's bytes over the run, from the ledger's record of its changes."""
    fullest = max((holding for _, holding in changes), key=lambda holding: holding.bytes)
    peak = max(fullest.bytes, 1)
    with_room = None
    if any(holding.room for _, holding in changes):
        with_room = timeline.to_series(changes, lambda holding: holding.bytes + (holding.room or 0))
    return LineUsage(
        id=line.id,
        frames=line.frames,
        bytes=timeline.to_series(changes, lambda holding: max(holding.bytes - inherited, 0)),
        tensor_share=(fullest.tensor_bytes or 0) / peak if fullest.device == "host" else 1,
        framework_share=(fullest.framework_bytes or 0) / peak,
        kernels=changes[-1][1].kernels or 0,
        detached=fullest.detached or 0,
        coarse=fullest.coarse or 0,
        with_room=with_room,
    )


@dataclass(frozen=True)
class AllocationStacks:
    """The native stacks under which a line's surviving memory was allocated."""

    votes: Mapping[Stack, int]  # each stack's weight, in proportion to its bytes
    size_votes: Mapping[int, int] = field(default_factory=dict)  # the same for each size of block

    def share(self, pattern: str) -> float:
        """Return the share of the bytes whose stack has a function that matches `pattern`."""
        matching = 0
        for stack, votes in self.votes.items():
            if any(re.search(pattern, frame.function) for frame in stack):
                matching += votes
        return matching / max(sum(self.votes.values()), 1)

    def typical(self) -> Stack:
        """Return the most representative stack.

        Only the stacks that have the commonest frame are kept, and this repeats until one is left.
        """
        left = dict(self.votes)
        settled: set[NativeFrame] = set()
        while len(left) > 1:
            counts: Counter[NativeFrame] = Counter()
            for stack, votes in left.items():
                counts.update({frame: votes for frame in stack if frame not in settled})
            if not counts:
                break
            commonest = max(counts, key=counts.__getitem__)
            settled.add(commonest)
            left = {stack: votes for stack, votes in left.items() if commonest in stack}
        return max(left, key=left.__getitem__, default=())


def find_stacks(
    events: Sequence[NativeStacks], symbols: Sequence[Symbol]
) -> dict[int, AllocationStacks]:
    """Map each line id to the native stacks last recorded for it, with their function names."""
    names = {(symbol.library, symbol.offset): symbol.name for symbol in symbols}
    latest = {event.line: event for event in events}
    found = {}
    for line_id, event in latest.items():
        frames = []
        for function in event.functions:
            path = event.libraries[function.library]
            name = names.get((path, function.offset)) or hex(function.offset)
            frames.append(NativeFrame(function=name, library=posixpath.basename(path)))
        votes: Counter[Stack] = Counter()
        for stack, count in zip(event.stacks, event.votes, strict=True):
            votes[tuple(frames[number] for number in stack)] += count
        size_votes = dict(zip(event.sizes, event.size_votes, strict=True))
        found[line_id] = AllocationStacks(votes, size_votes)
    return found


class LocationFormatter:
    """Formats files and lines for the report, with paths as short as can still be told apart."""

    def __init__(self, directory: str | None, frames: Iterable[Frame]) -> None:
        """Make paths relative to the job's `directory`, or else to the frames' common folder."""
        self._roots = [directory] if directory else []
        outside = [
            posixpath.dirname(frame.file)
            for frame in frames
            if frame.file.startswith("/") and self.file(frame) == frame.file
        ]
        if outside:
            self._roots.append(posixpath.commonpath(outside))

    def file(self, frame: Frame) -> str:
        for root in self._roots:
            if root != "/" and frame.file.startswith(root + "/"):
                return frame.file[len(root) + 1 :]
        return frame.file

    def line(self, frame: Frame) -> str:
        """Return a frame's location, such as "train.py:7"."""
        return format_location(self.file(frame), frame.line)

    def quoted(self, frame: Frame) -> str:
        """Return a frame's source in backticks, followed by its location."""
        return f"`{frame.source}` at {self.line(frame)}"

    def callers(self, frames: Sequence[Frame]) -> list[str]:
        """Return the lines that called the first frame, innermost first."""
        shown = [*frames[:1], *(frame for frame in frames[1:] if not _is_cell_magic(frame))]
        # A comprehension or lambda has a frame of its own on its caller's line, so drop repeats.
        lines = [line for line, _ in groupby(map(self.line, shown))]
        return lines[1:]

    def of_call(self, call: Call) -> str:
        """Return the file and line of a call."""
        return self.line(call.frames[0]) if call.frames else "an unknown line"


def _is_cell_magic(frame: Frame) -> bool:
    """Return whether a frame is the call that IPython generates for a `%%` line."""
    is_call = not frame.source or frame.source.startswith("get_ipython().run_cell_magic(")
    return is_call and bool(CELL.search(frame.file))
