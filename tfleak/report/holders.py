"""What holds the memory: pipeline stages, lines of code, and the other parts of the total."""

from dataclasses import dataclass, field
from typing import Annotated

from tfleak.report.enums import Method
from tfleak.report.json_values import NOT_IN_JSON


@dataclass(frozen=True, kw_only=True)
class StageRow:
    """One stage of a pipeline, at its peak."""

    pipeline: str
    name: str
    file: str | None
    line: int | None
    source: str | None
    pid: int
    added_by: Annotated[str | None, "TensorFlow or another library, if that built the stage."]
    peak_bytes: int | None
    peak_elements: int | None
    capacity_elements: int | None
    ceiling_bytes: int | None
    bound: Annotated[str | None, "For a stage that buffers: fixed, autotuned, none or unknown."]
    method: Method
    grows: bool
    id: Annotated[int, "An id that is unique within the process."] = 0
    inputs: Annotated[list[int], "The ids of the stages that it reads from."] = field(
        default_factory=list
    )
    inside: Annotated[int | None, "The id of the stage in whose function it was built."] = None
    device: Annotated[
        str, "The device on which the stage holds the most. The figures are for that device."
    ] = "host"
    library_line: Annotated[
        str | None, "The library's own file and line that built the stage, such as kit/data.py:9."
    ] = None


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
    records: Annotated[int | None, "An upper bound on the number of records."]
    stages: list[InFlightStage]
    summary: str
    flush: Annotated[str | None, "Advice on how to flush the records."]


@dataclass(frozen=True, kw_only=True)
class LineRow:
    """The peak memory of one line of code, outside any stage."""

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
    """A breakdown of host memory in bytes. The other fields add up to total."""

    total: int
    imports: int
    stages: int
    lines: int | None
    pool_index: Annotated[int, "TensorFlow's index of its GPU pools, which is in RAM."] = 0
    allocator_slack: int | None
    files: Annotated[int, "Pages of libraries and memory-mapped files."]
    other_processes: int
    unexplained: Annotated[int, "The memory that no other field accounts for."]


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The breakdown of host memory at its peak, and of its growth."""

    peak: Annotated[Split, "The breakdown at the highest sample."]
    growth: Annotated[Split, "The growth from the end of TensorFlow's import to the peak."]
    method: Method
    pinned_bytes: Annotated[
        int | None, "The part of the peak that is pinned for copies to and from a GPU."
    ] = None


@dataclass(frozen=True, kw_only=True)
class BandKey:
    """Identifies a holder in the history, whether or not it is large enough to have a band."""

    part: str
    stage: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Band:
    """The memory of one stage or line over time. With no file, it is the rest of its part."""

    part: Annotated[str, "The name of the field of Split that the band belongs to."]
    stage: str | None = None
    file: str | None = None
    line: int | None = None
    bytes: list[int]

    @property
    def key(self) -> BandKey:
        return BandKey(part=self.part, stage=self.stage, file=self.file, line=self.line)


@dataclass(frozen=True, kw_only=True)
class EpochStart:
    """The first sample of an epoch."""

    epoch: int
    step: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class History:
    """Host memory at up to 200 samples. At each sample, the bands add up to the total."""

    seconds: Annotated[list[float], "Counted from the start of the recording."]
    steps: list[int]
    total_bytes: list[int]
    bands: list[Band]
    epochs: list[EpochStart]
    # The report's word for what `steps` counts, such as "request" in a server.
    step_unit: str = field(default="step", metadata=NOT_IN_JSON)
