"""Counts steps and epochs from the calls that repeat."""

from __future__ import annotations

from typing import Hashable

_MAX_SITES = 1000


class Rhythm:
    """Counts a repetition each time that a call site comes round again.

    A loop that draws a batch and then calls a tf.function has two sites and makes one step.
    """

    def __init__(self) -> None:
        self.count = 0
        self._due = 1
        self._seen: set[Hashable] = set()

    def begins_repetition(self, site: Hashable) -> bool:
        begins = not self._seen or site in self._seen or len(self._seen) > _MAX_SITES
        if begins:
            self._seen.clear()
        self._seen.add(site)
        return begins

    def is_due(self) -> bool:
        """True for each of the first 64 repetitions, then ever more rarely: however fast they
        come, a trend has enough of them to go on."""
        if self.count < self._due:
            return False
        self._due = self.count + max(self.count // 32, 1)
        return True

    def close(self) -> None:
        """Whatever comes next begins a repetition."""
        self._seen.clear()
