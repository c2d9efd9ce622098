"""Summarises the native stacks under which a line's surviving memory was allocated."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tfleak.recording.events import NativeStacks, Symbol
from tfleak.report import NativeFrame

Stack = tuple[NativeFrame, ...]
XLA = r"DeviceCompiler|XlaCompilationCache|xla::"  # matches the functions of XLA


@dataclass(frozen=True)
class Stacks:
    votes: Mapping[Stack, int]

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


def find_stacks(events: Sequence[NativeStacks], symbols: Sequence[Symbol]) -> dict[int, Stacks]:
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
        found[line_id] = Stacks(votes)
    return found
