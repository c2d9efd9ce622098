"""Records where, inside the libraries that a line calls, its live memory was allocated."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Sequence, Tuple

from tfleak.agent.ledger.library_samples import LibrarySamples, SampledBlock
from tfleak.agent.python import library_paths
from tfleak.agent.sampling.accounts import Accounts
from tfleak.recording.events import Event, LibraryPath, Sample

# A line is read again when it has grown by a step. The step starts small, for a short run's sake.
_FIRST_STEP, _LARGEST_STEP, _STEP_FACTOR = 2 << 20, 16 << 20, 1.3
_MAJORITY = 0.6  # of the bytes must have been allocated under a line for it to be on the path
_MAX_EVENTS = 16  # for one line

Path = Tuple[Tuple[str, int], ...]  # files and lines, outermost first


@dataclass
class _WatchedLine:
    due_at: float = _FIRST_STEP  # bytes
    step: float = _FIRST_STEP
    # The newest generation of block at the reading before last, and at the last.
    generations: tuple[int, int] = (-1, -1)
    written: dict[bool, Path] = field(default_factory=dict)  # by `is_growth`
    events: int = 0


class AllocationPaths:
    """Reads the samples of each line that has grown, and writes its paths when they change."""

    def __init__(self, samples: LibrarySamples, accounts: Accounts) -> None:
        self._samples = samples
        self._accounts = accounts
        self._lines: dict[int, _WatchedLine] = {}

    def events(self, _: Sample) -> list[Event]:
        events: list[Event] = []
        for account_id in self._accounts.line_accounts():
            level = self._accounts.level(account_id)
            if level < _FIRST_STEP:
                continue
            line = self._lines.setdefault(account_id, _WatchedLine())
            if level >= line.due_at and line.events < _MAX_EVENTS:
                line.due_at = level + line.step
                line.step = min(line.step * _STEP_FACTOR, _LARGEST_STEP)
                events += self._read(account_id, line)
        return events

    def forget_parent(self) -> None:
        self._lines.clear()

    def _read(self, account_id: int, line: _WatchedLine) -> list[Event]:
        """Return the paths of all of a line's blocks and of its growth, if they have changed.

        Its growth is what it allocated between the last two readings, and still has. That leaves
        out both what it began with and the temporaries of this moment.
        """
        blocks = self._samples.read(account_id)
        before_last, last = line.generations
        line.generations = (last, max((block.generation for block in blocks), default=last))
        growth = []
        if before_last >= 0:
            growth = [block for block in blocks if before_last < block.generation <= last]
        events: list[Event] = []
        for is_growth, chosen in ((False, blocks), (True, growth)):
            path = self._path_of_most(chosen)
            if chosen and path != line.written.get(is_growth, ()):
                line.written[is_growth] = path
                line.events += 1
                holder = self._accounts.holder_id_of(account_id)
                described = [library_paths.describe_place(*place) for place in reversed(path)]
                events.append(LibraryPath(holder, described, is_growth))
        return events

    def _path_of_most(self, blocks: Sequence[SampledBlock]) -> Path:
        """Return the longest path under which most of these blocks' bytes were allocated."""
        by_path: Counter[tuple[int, ...]] = Counter()
        for block in blocks:
            by_path[block.path] += block.weight
        by_prefix: Counter[Path] = Counter()
        for numbers, weight in by_path.items():
            places = self._samples.places(numbers)
            path = tuple(place for place in places if library_paths.is_shown(place[0]))
            for length in range(1, len(path) + 1):
                by_prefix[path[:length]] += weight
        least = _MAJORITY * sum(by_path.values())
        return max((path for path in by_prefix if by_prefix[path] >= least), key=len, default=())
