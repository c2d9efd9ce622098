"""Keeps a recording small however long the job runs. It works beside the job, not inside it."""

import contextlib
import os
import threading
from collections.abc import Collection
from pathlib import Path

from tfleak.recording import parts, status_file, thinning
from tfleak.recording.writer import PART_BYTES

_BUDGET = 9_000_000  # for all heads together. Parts that wait to be thinned come on top.
_LARGEST_HEAD = 3_000_000
_SMALLEST_HEAD = 40_000
_INTERVAL_SECONDS = 5
# Of the workers that have ended, the streams of this many are kept.
_FIRST_WORKERS = 8
_LAST_WORKERS = 40


class Housekeeper:
    """Thins the streams and deletes those of old workers, on a thread of the supervisor."""

    def __init__(self, recording: Path) -> None:
        self._recording = str(recording)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thinned_to: dict[str, int] = {}  # each stream's budget when it was last thinned
        self.running_pids: Collection[int] = ()
        self.dropped_streams = 0

    def __enter__(self) -> "Housekeeper":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def tidy(self) -> None:
        """Delete the surplus streams, and thin the others to their share of the budget."""
        streams = parts.list_streams(self._recording)
        for stem in self._surplus(streams):
            _delete_stream(stem, streams.pop(stem))
            self.dropped_streams += 1
        share = _BUDGET // max(len(streams), 1)
        budget = min(max(share, _SMALLEST_HEAD), _LARGEST_HEAD)
        for stem, numbers in streams.items():
            # Copies of source can keep a head large, so trying again needs a much smaller budget.
            last_budget = self._thinned_to.get(stem)
            can_shrink = last_budget is None or 2 * budget <= last_budget
            if _thin_if_over_budget(stem, numbers, budget, can_shrink):
                self._thinned_to[stem] = budget

    def _run(self) -> None:
        while not self._done.wait(_INTERVAL_SECONDS):
            with contextlib.suppress(OSError):  # on a full disk, the parts stay as they are
                self.tidy()

    def _surplus(self, streams: Collection[str]) -> list[str]:
        """Return the streams of ended workers, except for the first few and the latest.

        Workers that are started anew in every epoch would otherwise add streams without end.
        """
        if len(streams) <= _FIRST_WORKERS + _LAST_WORKERS:
            return []
        ended = [stem for stem in streams if self._is_an_ended_worker(stem)]
        ended.sort(key=lambda stem: os.path.getmtime(stem + parts.STREAM_SUFFIX))
        return ended[_FIRST_WORKERS:-_LAST_WORKERS]

    def _is_an_ended_worker(self, stem: str) -> bool:
        pid = parts.agent_pid(stem)
        if pid is None or pid in self.running_pids:
            return False
        progress = status_file.read(stem + status_file.SUFFIX)
        if progress and progress.steps:  # a process that took steps is not a worker
            return False
        return not os.path.exists(f"/proc/{pid}")


def _delete_stream(stem: str, part_numbers: list[int]) -> None:
    for suffix in (parts.STREAM_SUFFIX, status_file.SUFFIX, status_file.STACKS_SUFFIX):
        Path(stem + suffix).unlink(missing_ok=True)
    for number in part_numbers:
        os.remove(parts.part_path(stem, number))


def _thin_if_over_budget(stem: str, part_numbers: list[int], budget: int, can_shrink: bool) -> bool:
    """Thin a stream if enough closed parts have piled up, or if its head is far over budget.

    Return whether it was thinned.
    """
    # The last part is being written. If there is room, the one before it is spared too, so that
    # the recent past stays in full.
    spared = 2 if budget == _LARGEST_HEAD else 1
    closed = part_numbers[:-spared]
    closed_bytes = sum(os.path.getsize(parts.part_path(stem, number)) for number in closed)
    head_is_too_large = False
    if part_numbers:  # otherwise the head itself is still being written
        # A head's share shrinks as more streams appear.
        head_bytes = os.path.getsize(parts.part_path(stem, 0))
        head_is_too_large = can_shrink and head_bytes > 2 * max(budget, PART_BYTES)
    # Thinning rewrites the whole head, so it waits until there is a good deal to merge.
    if closed_bytes >= budget // 3 or head_is_too_large:
        thinning.thin(stem, closed, budget)
        return True
    return False
