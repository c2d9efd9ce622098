"""Who holds the memory: stages, lines, and the parts of the whole."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.names import Method


@dataclass(frozen=True, kw_only=True)
class StageRow:
    """One stage of a pipeline, at its peak."""

    pipeline: str
    name: str
    file: str | None
    line: int | None
    source: str | None
    pid: int
    added_by: Annotated[str | None, "TensorFlow, or the library that built it."]
    peak_bytes: int | None
    peak_elements: int | None
    capacity_elements: int | None
    ceiling_bytes: int | None
    bound: Annotated[str | None, "For a stage that buffers: fixed, autotuned, none or unknown."]
    method: Method
    grows: bool
    id: Annotated[int, "Unique in its process."] = 0
    inputs: Annotated[list[int], "The ids of the stages that it reads from."] = field(
        default_factory=list
    )
    inside: Annotated[int | None, "The id of the stage in whose function it was built."] = None
    device: Annotated[str, "Where it holds the most, which is what the figures are of."] = "host"


@dataclass(frozen=True, kw_only=True)
class InFlightStage:
    """A stage that holds records in flight."""

    name: str
    file: str | None
    line: int | None
    added_by: str | None
    records: int | None


@dataclass(frozen=True, kw_only=True)
class InFlight:
    """The source's records that a pipeline has read and its consumer has not yet been given."""

    pipeline: str
    pid: int
    records: Annotated[int | None, "At most."]
    stages: list[InFlightStage]
    summary: str
    flush: Annotated[str | None, "How to be rid of them."]


@dataclass(frozen=True, kw_only=True)
class LineRow:
    """The most that one line held, outside any stage."""

    file: str
    line: int
    source: str
    called_from: list[str]
    pid: int
    peak_bytes: int
    method: Method = Method.MEASURED
    grows: bool


@dataclass(frozen=True, kw_only=True)
class HolderRow:
    """A stage or line, and what it held at the end."""

    file: str
    line: int
    source: str | None
    stage: str | None
    pid: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Split:
    """The other fields add up to total."""

    total: int
    imports: int
    stages: int
    lines: int | None
    pool_index: Annotated[int, "TensorFlow's index of its GPU pools, which is in RAM."] = 0
    allocator_slack: int | None
    files: Annotated[int, "Pages of libraries and memory-mapped files."]
    other_processes: int
    unexplained: Annotated[int, "The remainder."]


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The split of host memory."""

    peak: Annotated[Split, "At the highest sample."]
    growth: Annotated[Split, "From the end of TensorFlow's import to the peak."]
    method: Method
    pinned_bytes: Annotated[int | None, "Of the peak: the pool that GPUs copy through."] = None


@dataclass(frozen=True, kw_only=True)
class Band:
    """One stage or line, or with no file, all the rest of its part."""

    part: Annotated[str, "A field of Split."]
    stage: str | None = None
    file: str | None = None
    line: int | None = None
    bytes: list[int]


@dataclass(frozen=True, kw_only=True)
class EpochStart:
    """The first sample of an epoch."""

    epoch: int
    step: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class History:
    """Host memory at up to 200 samples. At each, the bands add up to the total."""

    seconds: Annotated[list[float], "From the start of the recording."]
    steps: list[int]
    total_bytes: list[int]
    bands: list[Band]
    epochs: list[EpochStart]
