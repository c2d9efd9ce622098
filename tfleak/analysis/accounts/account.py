"""An account is the number of bytes that one holder has at each sample of the run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from tfleak.analysis.accounts import shapes
from tfleak.analysis.accounts.shapes import Shape
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.model.phases import Phase
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.model.timeline import Series, total
from tfleak.recording.events import Call
from tfleak.report import BandKey, Method

# A stage that falls to this share of its peak has drained. Ordinary buffers vary less.
_DRAINED_SHARE = 0.5
# A drained stage that rises again by this share of its peak is refilling, and not just jittering.
_REFILL_SHARE = 0.1


class Holder(Enum):
    """The kinds of holder. A value is (its part of the report's split, its name in a sentence)."""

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
    """One holder's memory over time.

    Each series has a value for each sample of the process whose breakdown the account is in. A
    worker's account is in the breakdown of its lead process.
    """

    holder: Holder
    space: MemorySpace  # for a worker's account, the worker's
    phases: Sequence[Phase]
    bytes: Series  # allocated
    untouched: Series | None = None  # the part of that which is not resident
    # What to report in place of `bytes`: a stage's peaks without overhead, or a pool's idle bytes.
    reported: Series | None = None
    stage: StageUsage | None = None
    line: LineUsage | None = None
    library: str | None = None
    # For a worker, the index of its own sample at each of the lead's, or None if it is not alive.
    own_sample_indices: Sequence[int | None] | None = None
    own_bytes: Series | None = None  # a worker's bytes at its own samples

    @property
    def is_worker(self) -> bool:
        """Return whether the memory is in a worker process."""
        return bool(self.own_sample_indices)

    @property
    def bytes_at_own_samples(self) -> Series:
        """Return the bytes at each sample of the process that holds them.

        For a worker, that differs from `bytes`, which has a value for each sample of the lead.
        """
        return self.own_bytes or self.bytes

    @property
    def part(self) -> str:
        """Return the part of the report's memory split that the account counts towards."""
        if self.is_worker:
            return "other_processes"
        # A library's pool is judged as a line is, but no line of the user's is known to hold it.
        return Holder.UNEXPLAINED.part if self.holder is Holder.RESERVE else self.holder.part

    @property
    def method(self) -> Method:
        return self.stage.method if self.stage else Method.MEASURED

    @property
    def call(self) -> Call | None:
        """Return the user's call that built the stage or allocated the memory, if there is one."""
        if self.stage:
            return self.stage.stage.call
        return self.line.call if self.line else None

    @property
    def band_key(self) -> BandKey:
        """Return what the chart knows the holder by. All the call paths of a line have one key."""
        if not self.call or not self.call.frames:
            return BandKey(part=self.part)
        frame = self.call.frames[0]
        return BandKey(
            part=self.part,
            stage=self.stage.name if self.stage else None,
            file=self.space.process.locations.file(frame),
            line=frame.line,
        )

    @property
    def name(self) -> str:
        """Return the holder's name in a sentence, such as "`shuffle` at train.py:12"."""
        locations = self.space.process.locations
        if self.stage:
            return f"`{self.stage.name}` at {locations.of_call(self.stage.stage.call)}"
        if self.line:
            return locations.of_call(self.line.call)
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
    def lifetime(self) -> tuple[int, int]:
        """Return the first and last samples at which the account's size is known."""
        known = [
            index for index, own in enumerate(self.own_sample_indices or ()) if own is not None
        ]
        if known:
            return known[0], known[-1]
        return 0, len(self.bytes) - 1

    @cached_property
    def shape(self) -> Shape:
        """Return how the account's size changed over the run."""
        if not self.peak or self.holder in (Holder.FILES, Holder.PEERS):
            return Shape()
        shape = self._classify(self.bytes)
        if shape.grows:
            return shape
        if self.holder is Holder.STAGE:
            return self._growth_of_drained_stage() or shape
        if self.untouched and not self.is_worker:
            # An array that is allocated all at once becomes resident page by page.
            return self._classify(self.resident)
        return shape

    def resample(self, own: Series) -> Series:
        """Resample a series of the account's own process at the breakdown's samples."""
        if not self.own_sample_indices:
            return own
        return [0 if index is None else own[index] for index in self.own_sample_indices]

    def _classify(self, series: Series) -> Shape:
        return shapes.classify(series, self.phases, *self.lifetime)

    def _growth_of_drained_stage(self) -> Shape | None:
        """Find growth in a stage that is emptied, whether once or after each epoch."""
        peaks = self.reported or self.bytes
        candidates = [self._shape_until_drained()]
        candidates.extend(shapes.classify_peaks(peaks, phase) for phase in self.phases)
        growing = [shape for shape in candidates if shape.grows]
        if not growing:
            return None
        return shapes.most_significant(growing, self.space.process.policy)

    def _shape_until_drained(self) -> Shape:
        """Return a stage's shape up to its peak, if it then drained and did not refill.

        When its input ends, a stage passes on or drops what it has while the job's steps go on.
        """
        peak = max(self.bytes)
        peak_index = self.bytes.index(peak)
        lowest = peak
        for size in self.bytes[peak_index:]:
            lowest = min(lowest, size)
            has_refilled = size > lowest + _REFILL_SHARE * peak
            if has_refilled:
                return Shape()
        if lowest > _DRAINED_SHARE * peak:
            return Shape()
        return shapes.classify(self.bytes, self.phases, self.lifetime[0], peak_index)


def sum_accounts(accounts: Sequence[Account]) -> Account:
    """Return the sum of several accounts, under the name of the first."""
    first = accounts[0]
    if len(accounts) == 1:
        return first
    length = len(first.bytes)
    sample_indices = None
    if any(account.is_worker for account in accounts):
        # The sum is known from the first worker's start on: a worker that has exited holds nothing.
        start = min(account.lifetime[0] for account in accounts)
        sample_indices = [None if index < start else index for index in range(length)]
    same_part = all(account.holder.part == first.holder.part for account in accounts)
    untouched = [account.untouched for account in accounts if account.untouched]
    return replace(
        first,
        holder=first.holder if same_part else Holder.OTHER_LINES,
        bytes=total((account.bytes for account in accounts), length),
        untouched=total(untouched, length),
        reported=total((account.reported or account.bytes for account in accounts), length),
        own_sample_indices=sample_indices,
    )
