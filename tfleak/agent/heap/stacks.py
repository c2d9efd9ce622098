"""Records native stacks for the lines that grow with no Python object to keep their memory.

The ledger stamps each block of a followed line with its stack and with the current generation,
which advances with each iteration of the job. Only blocks that have survived for a while count.
"""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from typing import Iterable, Tuple, TypeVar

from tfleak.agent.ledger.blocks import SampledBlocks, StackSampler
from tfleak.agent.ledger.library import LIBRARY
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.process_memory import LoadedLibraries
from tfleak.recording.events import Event, NativeFunction, NativeStacks, Sample, UserText

_FIRST_GROWTH = 2 << 20  # this much growth earns the first reading
# Once a line has grown this much and has this many old blocks, the ledger stops taking its stacks.
_ENOUGH_GROWTH, _ENOUGH_BLOCKS = 16 << 20, 64
_MAX_LINES, _MAX_READINGS = 12, 6
_VOTES_RECORDED = 48
_YOUNGEST = 2  # generations. A step's own temporaries are no older
_LONGEST_GENERATION = 1.0  # seconds

_Key = TypeVar("_Key", int, Tuple[int, ...])  # a size, or the addresses of a stack


@dataclass
class _FollowedLine:
    first_level: int
    first_generation: int
    readings: int = 0


class StackWatcher:
    def __init__(self, stacks: StackSampler, accounts: Accounts) -> None:
        self._stacks = stacks
        self._accounts = accounts
        self._followed: dict[int, _FollowedLine] = {}
        self._generation = 0
        self._generation_began = 0.0
        self._progress = 0

    def follow(self, accounts: Iterable[int]) -> None:
        """Have the ledger take the stacks of these accounts' allocations from now on."""
        for account_id in accounts:
            if account_id in self._followed or len(self._followed) >= _MAX_LINES:
                continue
            if self._stacks.want(account_id, True):
                level = self._accounts.level(account_id)
                self._followed[account_id] = _FollowedLine(level, self._generation)

    def events(self, sample: Sample, is_last: bool) -> list[Event]:
        """Read a line's stacks each time that its growth has doubled, as the job may be killed."""
        if not self._followed:
            return []
        progress = sample.steps + sample.rounds + sample.inner_rounds
        if progress != self._progress or sample.time > self._generation_began + _LONGEST_GENERATION:
            self._generation += 1
            self._progress, self._generation_began = progress, sample.time
            self._stacks.begin(self._generation)
        events: list[Event] = []
        for account_id, line in self._followed.items():
            if self._is_due(account_id, line, is_last):
                events += self._read(account_id, line)
        return events

    def forget_parent(self) -> None:
        self._followed.clear()

    def _is_due(self, account_id: int, line: _FollowedLine, is_last: bool) -> bool:
        if self._generation < line.first_generation + _YOUNGEST or line.readings >= _MAX_READINGS:
            return False
        growth = self._accounts.level(account_id) - line.first_level
        return growth >= _FIRST_GROWTH * 2**line.readings or (is_last and growth > 0)

    def _read(self, account_id: int, line: _FollowedLine) -> list[Event]:
        """Read the stacks of the older half of a line's blocks. The younger may yet be freed."""
        line.readings += 1
        middle = (line.first_generation + self._generation) // 2
        sampled = self._stacks.read(account_id, min(middle, self._generation - _YOUNGEST))
        growth = self._accounts.level(account_id) - line.first_level
        if sampled.blocks >= _ENOUGH_BLOCKS and growth > _ENOUGH_GROWTH:
            self._stacks.want(account_id, False)
        if not sampled.blocks:
            return []
        return [_stacks_event(self._accounts.holder_id_of(account_id), sampled)]


def _resample(votes: Counter[_Key]) -> Counter[_Key]:
    """Scale the votes down to a fixed total, by systematic sampling of the sorted keys.

    Unlike taking the commonest, this lets many rare stacks still show what they have in common.
    """
    total = sum(votes.values())
    resampled: Counter[_Key] = Counter()
    passed = given = 0
    for key in sorted(votes):
        passed += votes[key]
        due = round(_VOTES_RECORDED * passed / total)
        if due > given:
            resampled[key] = due - given
            given = due
    return resampled


def _stacks_event(line: int, sampled: SampledBlocks) -> NativeStacks:
    """Return the event for these stacks, with addresses as offsets, and without the ledger's."""
    votes, sizes = _resample(sampled.weight_by_stack), _resample(sampled.weight_by_size)
    libraries, ledger_file = LoadedLibraries(), os.path.basename(LIBRARY)
    locations: dict[int, tuple[str, int]] = {}
    for address in dict.fromkeys(address for stack in votes for address in stack):
        location = libraries.at(address)
        if location and not location[0].endswith(ledger_file):
            locations[address] = location
    paths = sorted({path for path, _ in locations.values()})
    functions = [NativeFunction(paths.index(path), offset) for path, offset in locations.values()]
    numbers = {address: number for number, address in enumerate(locations)}
    stacks = []
    for stack in votes:
        stacks.append([numbers[address] for address in stack if address in numbers])
    return NativeStacks(
        line,
        sampled.blocks,
        libraries=[UserText(path) for path in paths],
        functions=functions,
        stacks=stacks,
        votes=list(votes.values()),
        sizes=list(sizes),
        size_votes=list(sizes.values()),
    )
