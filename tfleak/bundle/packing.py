"""Fits a job's redacted recordings into a bundle, however many and however long they are."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from tfleak.recording import thinning
from tfleak.recording.events import Note
from tfleak.recording.snapshot import Snapshot
from tfleak.recording.streams import Recording
from tfleak.recording.writer import encode

_THINNED = "The recording was thinned to fit in a bundle. Each holder's peaks are kept."


@dataclass
class PackedStream:
    """One process's encoded stream, as it goes into the zip."""

    name: str
    run: str  # the folder that has its recording/
    lines: bytes
    snapshot: bytes
    is_needed: bool  # without it, the rest of its run makes no sense or loses a finding
    is_thinned: bool = False

    def __len__(self) -> int:
        return len(self.lines) + len(self.snapshot)


def encode_streams(
    run: str, recording: Recording, pids_with_findings: Collection[int | None]
) -> Iterator[PackedStream]:
    """Encode each stream of a recording, for the folder `run` of the zip."""
    agent_pids = {stream.opened.pid for stream in recording.agents}
    for number, stream in enumerate(recording.streams):
        opened = stream.opened
        role = opened.role if opened.role in ("supervisor", "verify", "fix") else "agent"
        is_worker = role == "agent" and opened.parent_pid in agent_pids
        yield PackedStream(
            name=f"{run}recording/{role}-{number}.jsonl",
            run=run,
            lines=encode(opened, *stream.events),
            snapshot=encode(Snapshot.of(stream)),
            is_needed=not is_worker or opened.pid in pids_with_findings,
        )


def thin(streams: Collection[PackedStream], budget: int) -> None:
    """Thin the streams in place to about `budget` bytes in all.

    Each gets an equal share, and what the short ones do not use goes to the long ones.
    """
    for index, stream in enumerate(sorted(streams, key=len)):
        share = max(budget, 0) // (len(streams) - index)
        if len(stream) > share:
            thinner = thinning.thinned(stream.lines.splitlines(), share)
            if len(thinner) < len(stream.lines):
                stream.lines, stream.is_thinned = thinner, True
        budget -= len(stream)


def _total_size(streams: Iterable[PackedStream]) -> int:
    return sum(len(stream) for stream in streams)


class Packer:
    """Thins and drops streams until they fit, and describes what was lost."""

    def __init__(self, streams: list[PackedStream]) -> None:
        """The streams of the most informative run must come first."""
        self._streams = streams
        self._original_count = len(streams)
        self._original_runs = {stream.run for stream in streams}

    @property
    def size(self) -> int:
        return _total_size(self._streams)

    def shrink_to(self, budget: int, most_streams: int) -> None:
        """Thin the longest streams. If that is not enough, drop workers, and then whole runs."""
        self._drop_while(lambda size, count: count > most_streams)
        primary, others = [], []
        for stream in self._streams:
            if stream.is_needed and stream.run == self._streams[0].run:
                primary.append(stream)
            else:
                others.append(stream)
        reserved_for_primary = budget // 4
        thin(others, budget - min(_total_size(primary), reserved_for_primary))
        thin(primary, max(budget - _total_size(others), reserved_for_primary))
        self._drop_while(lambda size, count: size > budget)

    def files(self) -> dict[str, bytes]:
        """Return each stream's contents by its name in the zip.

        Each run's first stream gets notes that tell a later report what is missing.
        """
        notes = encode(*(Note(loss) for loss in self.losses()))
        files = {}
        runs_with_notes = set()
        for stream in self._streams:
            if stream.run in runs_with_notes:
                files[stream.name] = stream.lines + stream.snapshot
            else:
                files[stream.name] = stream.lines + notes + stream.snapshot
                runs_with_notes.add(stream.run)
        return files

    def losses(self) -> list[str]:
        """Return sentences that say what was thinned or left out."""
        losses = []
        if any(stream.is_thinned for stream in self._streams):
            losses.append(_THINNED)
        left_out = self._original_count - len(self._streams)
        if left_out:
            lost_runs = len(self._original_runs - {stream.run for stream in self._streams})
            whole = f", with {lost_runs:,} of the ranks and attempts" if lost_runs else ""
            losses.append(
                f"To fit in a bundle, {left_out:,} of the {self._original_count:,} recorded"
                f" processes were left out{whole}."
            )
        return losses

    def _drop_while(self, is_too_large: Callable[[int, int], bool]) -> None:
        """Drop streams while `is_too_large(total size, number of streams)` holds."""
        size = self.size
        dropped: set[str] = set()
        for group in self._groups_in_drop_order():
            if not is_too_large(size, len(self._streams) - len(dropped)):
                break
            size -= _total_size(group)
            dropped.update(stream.name for stream in group)
        self._streams = [stream for stream in self._streams if stream.name not in dropped]

    def _groups_in_drop_order(self) -> list[list[PackedStream]]:
        """Return the groups of streams that can be dropped together, least useful first."""
        groups = [[stream] for stream in reversed(self._streams) if not stream.is_needed]
        needed_by_run: dict[str, list[PackedStream]] = {}
        for stream in self._streams:
            needed = needed_by_run.setdefault(stream.run, [])
            if stream.is_needed:
                needed.append(stream)
        first_run, *other_runs = needed_by_run.values()
        groups.extend(reversed(other_runs))
        # The first run keeps two streams. It has more if, say, a shell script ran many Pythons.
        groups.extend([stream] for stream in reversed(first_run[2:]))
        return groups
