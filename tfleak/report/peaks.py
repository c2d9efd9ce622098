"""The tensors that were live when a device's memory peaked."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.enums import Role
from tfleak.report.fixes import Fix
from tfleak.report.json_values import NOT_IN_JSON
from tfleak.report.words import format_location, size

# Values of `PeakHolder.note` that other code recognizes.
BLOCKS = "arrays, graphs or scratch space"
ROUNDING = "padding in TensorFlow's pool"
XLA_BLOCK = "XLA's block, which could not be split"


@dataclass(frozen=True, kw_only=True)
class PeakHolder:
    """A group of similar tensors of one layer and role, or the rest of a line's or stage's."""

    bytes: int
    role: Role
    layer: str | None = None
    op: Annotated[
        str | None, "The op that allocated the most of it. A later op may reuse a buffer."
    ] = None
    shape: list[int] | None = None
    dtype: str | None = None
    count: Annotated[int | None, "The number of tensors."] = None
    file: str | None = None
    line: Annotated[int | None, "Where the layer was made, or the op was called."] = None
    stage: str | None = None
    note: Annotated[str | None, "What it is, if it is not one kind of tensor."] = None

    @property
    def place(self) -> str | None:
        return format_location(self.file, self.line) if self.file else None

    @property
    def what(self) -> str:
        """A description of the contents, such as "3 x float32 [64, 128]"."""
        if self.shape is not None:
            tensor = f"{self.dtype} {self.shape}"
            if self.count is not None and self.count > 1:
                return f"{self.count:,} x {tensor}"
            return tensor
        if self.note:
            return self.note
        return f"in {self.stage}" if self.stage else "tensors"

    @property
    def phrase(self) -> str:
        """The holder in words: "8 KiB of weights in layer `wide` at a.py:7 (float32 [2048])"."""
        text = size(self.bytes)
        if self.role is not Role.OTHER:
            text += f" of {self.role.noun}"
        if self.layer:
            text += f" in layer `{self.layer}`"
        if self.place:
            text += f" at {self.place}"
        return f"{text} ({self.what})"


@dataclass(frozen=True, kw_only=True)
class Saving:
    """A change that would lower a peak."""

    change: Annotated[str, "batch, sequence, precision, optimizer, recompute or captured."]
    bytes: Annotated[int, "The saving, as estimated from the tensors' shapes."]
    text: str
    # The value that `text` was written from.
    fix: Fix | None = field(default=None, metadata=NOT_IN_JSON)


@dataclass(frozen=True, kw_only=True)
class Peak:
    """One device of one process, at its fullest moment. The holders add up to live_bytes."""

    device: Annotated[str, "host, gpu:N by NVML's index, or gpu if that is unknown."]
    pid: int
    rank: int | None = None
    live_bytes: int
    step: Annotated[int | None, "The step by which the peak had occurred, if the job has steps."]
    holders: Annotated[list[PeakHolder], "Largest first."]
    beside_bytes: Annotated[
        int | None, "On the host, the large blocks that are neither tensors nor listed as holders."
    ] = None
    later_bytes: Annotated[
        int | None, "If the peak was brief, the most that was live in later steps."
    ] = None
    savings: Annotated[list[Saving], "Largest first."]

    @property
    def roles(self) -> dict[Role, int]:
        return by_role(self.holders)


def by_role(holders: list[PeakHolder]) -> dict[Role, int]:
    """Return the total bytes of each role that has any, largest first."""
    totals = dict.fromkeys(Role, 0)
    for holder in holders:
        totals[holder.role] += holder.bytes
    largest_first = sorted(totals.items(), key=lambda item: -item[1])
    return {role: total for role, total in largest_first if total}


def roles_in_words(holders: list[PeakHolder]) -> str:
    """List each role with its size, and then the pool's padding, omitting those under 0.5%."""
    tensors = [holder for holder in holders if holder.note != ROUNDING]
    sizes = [(role.noun, total) for role, total in by_role(tensors).items()]
    sizes += [(ROUNDING, holder.bytes) for holder in holders if holder.note == ROUNDING]
    min_bytes = sum(total for _, total in sizes) / 200
    return ", ".join(f"{name} {size(total)}" for name, total in sizes if total >= min_bytes)
