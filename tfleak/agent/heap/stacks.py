"""Follows the lines that grow with no Python object to keep their memory, into native code."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Iterable, Tuple

from tfleak.agent.ledger.blocks import Stacks
from tfleak.agent.ledger.library import LIBRARY
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.process_memory import LoadedLibraries
from tfleak.recording.events import Event, NativeFunction, NativeStacks, Sample, UserText

_FIRST_GROWTH, _ENOUGH_GROWTH, _ENOUGH_BLOCKS = 2 << 20, 16 << 20, 64
_MOST_LINES, _MOST_READINGS, _DRAWN = 12, 6, 48
_YOUNGEST = 2  # generations. A step's own temporaries are no older
_LONGEST_GENERATION = 1.0

Addresses = Tuple[int, ...]


@dataclass
class _Followed:
    level: int  # these two as they were at first
    generation: int
    readings: int = 0


class StackWatcher:
    def __init__(self, stacks: Stacks, accounts: Accounts) -> None:
        self._stacks = stacks
        self._accounts = accounts
        self._followed: dict[int, _Followed] = {}
        self._generation, self._progress, self._began = 0, 0, 0.0

    def follow(self, accounts: Iterable[int]) -> None:
        for account in accounts:
            is_new = account not in self._followed and len(self._followed) < _MOST_LINES
            if is_new and self._stacks.want(account, True):
                self._followed[account] = _Followed(self._accounts.level(account), self._generation)

    def events(self, sample: Sample, is_last: bool) -> list[Event]:
        """A reading each time that a line's growth has doubled, as the job may be killed."""
        if not self._followed:
            return []
        progress = sample.steps + sample.rounds + sample.inner_rounds
        if progress != self._progress or sample.time > self._began + _LONGEST_GENERATION:
            self._generation, self._progress = self._generation + 1, progress
            self._began = sample.time
            self._stacks.begin(self._generation)
        due = (a for a, line in self._followed.items() if self._is_due(a, line, is_last))
        return [event for event in map(self._read, due) if event]

    def forget_parent(self) -> None:
        self._followed.clear()

    def _is_due(self, account: int, line: _Followed, is_last: bool) -> bool:
        if self._generation < line.generation + _YOUNGEST or line.readings >= _MOST_READINGS:
            return False
        growth = self._accounts.level(account) - line.level
        return growth >= _FIRST_GROWTH << line.readings or (is_last and growth > 0)

    def _read(self, account: int) -> NativeStacks | None:
        """Of the older half of its blocks, since the younger may yet be freed."""
        line = self._followed[account]
        line.readings += 1
        middle = min((line.generation + self._generation) // 2, self._generation - _YOUNGEST)
        votes, blocks = self._stacks.read(account, middle)
        if blocks >= _ENOUGH_BLOCKS and self._accounts.level(account) > line.level + _ENOUGH_GROWTH:
            self._stacks.want(account, False)
        return _event(self._accounts.holder_of(account), _drawn(votes), blocks) if votes else None


def _drawn(votes: Counter[Addresses]) -> Counter[Addresses]:
    """Evenly by their votes, so that many rare stacks still show what they have in common."""
    stacks, whole = sorted(votes), sum(votes.values())
    marks = [
        0,
        *(round(_DRAWN * n / whole) for n in accumulate(votes[s] for s in stacks)),
    ]
    return +Counter({stack: marks[n + 1] - marks[n] for n, stack in enumerate(stacks)})


def _event(line: int, drawn: Counter[Addresses], blocks: int) -> NativeStacks:
    libraries, own = LoadedLibraries(), os.path.basename(LIBRARY)
    places = {address: libraries.at(address) for stack in drawn for address in stack}
    known = {a: place for a, place in places.items() if place and not place[0].endswith(own)}
    paths = sorted({path for path, _ in known.values()})
    numbers = {address: number for number, address in enumerate(known)}
    return NativeStacks(
        line,
        blocks,
        libraries=[UserText(path) for path in paths],
        functions=[NativeFunction(paths.index(path), offset) for path, offset in known.values()],
        stacks=[[numbers[address] for address in stack if address in known] for stack in drawn],
        votes=list(drawn.values()),
    )
