"""One holder's bytes over the run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from tfleak.analysis.accounts import segmenter
from tfleak.analysis.accounts.segmenter import Shape
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.model.phases import Phase
from tfleak.analysis.model.space import Space
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.model.timeline import Series, total
from tfleak.recording.events import Call
from tfleak.report import Method


class Holder(Enum):
    """Each with its part of the report's split, and its name in a sentence."""

    STAGE = "stages", "a stage"
    OTHER_STAGES = "stages", "other stages"
    LINE = "lines", "a line"
    RESERVE = "lines", "a library's pool"
    OTHER_LINES = "lines", "other lines"
    IMPORTS = "imports", "imports"
    POOL_INDEX = "pool_index", "TensorFlow's index of its GPU pool"
    FREE_HEAP = "allocator_slack", "free space that malloc keeps"
    FREE_POOL = "allocator_slack", "free space that TensorFlow keeps"
    FREE_PINNED = "allocator_slack", "free pinned memory that TensorFlow keeps"
    FILES = "files", "mapped files"
    CHILDREN = "other_processes", "child processes"
    PEERS = "other_processes", "processes that are judged by themselves"
    SHARED = "unexplained", "shared memory"
    UNEXPLAINED = "unexplained", "memory that no stage or line accounts for"

    @property
    def part(self) -> str:
        return self.value[0]

    @property
    def is_slack(self) -> bool:
        return self.part == "allocator_slack"


@dataclass(frozen=True, eq=False, kw_only=True)
class Account:
    """Its series have a value for each sample of the process whose books it is in."""

    holder: Holder
    space: Space  # for a worker's account, the worker's
    phases: Sequence[Phase]
    bytes: Series  # allocated
    untouched: Series | None = None  # the part of that which is not resident
    reported: Series | None = None  # a stage's peaks without its bookkeeping; what a pool has idle
    stage: Usage | None = None
    line: LineUsage | None = None
    library: str | None = None
    clock: Sequence[int | None] | None = None  # a worker's own sample at each, while it lives
    own: Series | None = None  # a worker's bytes at its own samples

    @property
    def part(self) -> str:
        return "other_processes" if self.clock else self.holder.part

    @property
    def method(self) -> Method:
        return self.stage.method if self.stage else Method.MEASURED

    @property
    def call(self) -> Call | None:
        return self.stage.stage.call if self.stage else self.line.call if self.line else None

    @property
    def name(self) -> str:
        places = self.space.process.places
        if self.stage:
            return f"`{self.stage.name}` at {places.of(self.stage.stage.call)}"
        if self.line:
            return places.of(self.line.call)
        return f"the pool of `{self.library}`" if self.library else self.holder.value[1]

    @cached_property
    def resident(self) -> Series:
        if not self.untouched:
            return self.bytes
        return [size - part for size, part in zip(self.bytes, self.untouched, strict=True)]

    @cached_property
    def peak(self) -> float:
        return max(self.reported or self.bytes)

    @cached_property
    def life(self) -> tuple[int, int]:
        """The first and last samples at which it is known."""
        known = [i for i, own in enumerate(self.clock or ()) if own is not None]
        return (known[0], known[-1]) if known else (0, len(self.bytes) - 1)

    @cached_property
    def shape(self) -> Shape:
        policy = self.space.process.policy
        if not self.peak or self.holder in (Holder.FILES, Holder.PEERS):
            return Shape()
        shape = self._shape_of(self.bytes)
        if self.holder is Holder.STAGE and not shape.grows:
            again = (segmenter.of_peaks(self.reported or self.bytes, p) for p in self.phases)
            growing = [each for each in (self._until_drained(), *again) if each.grows]
            return segmenter.weightiest(growing or [shape], policy)
        # An array that is allocated at once takes its memory page by page.
        is_touched = self.untouched and not self.clock and not shape.grows
        return self._shape_of(self.resident) if is_touched else shape

    def on_clock(self, own: Series) -> Series:
        """One of its process's series, at the samples of the books."""
        return [0 if at is None else own[at] for at in self.clock] if self.clock else own

    def _shape_of(self, series: Series) -> Shape:
        return segmenter.over_the_run(series, self.phases, *self.life)

    def _until_drained(self) -> Shape:
        """When its input ends, a stage hands on or drops what it has, and steps go on meanwhile."""
        top = self.bytes.index(max(self.bytes))
        lowest, refill = self.bytes[top], self.space.process.policy.minor * self.bytes[top]
        for size in self.bytes[top:]:
            lowest = min(lowest, size)
            if size > lowest + refill:
                return Shape()
        if lowest > self.space.process.policy.most * self.bytes[top]:
            return Shape()
        return segmenter.over_the_run(self.bytes, self.phases, self.life[0], top)


def joined(accounts: Sequence[Account]) -> Account:
    """As one, in the name of the first."""
    first, length = accounts[0], len(accounts[0].bytes)
    if len(accounts) == 1:
        return first
    clocks = [account.clock for account in accounts if account.clock]
    # Once its worker has been seen, an account is known to be empty when that has gone.
    since = min(account.life[0] for account in accounts)
    is_alike = all(account.holder.part == first.holder.part for account in accounts)
    return replace(
        first,
        holder=first.holder if is_alike else Holder.OTHER_LINES,
        bytes=total((account.bytes for account in accounts), length),
        untouched=[*total(filter(None, (account.untouched for account in accounts)), length)],
        reported=total((each.reported or each.bytes for each in accounts), length),
        clock=[None if i < since else i for i in range(length)] if clocks else None,
    )
