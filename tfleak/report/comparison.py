"""The result of comparing the reports of two runs."""

from dataclasses import dataclass, field

from tfleak.report import Finding

# The values of `FindingChange.status`.
FIXED = "fixed"
STILL_THERE = "still-there"
NEW = "new"
NOT_SEEN = "not-seen"


@dataclass(frozen=True, kw_only=True)
class FindingChange:
    """A finding in either run, paired with its counterpart in the other if there is one."""

    status: str
    before: Finding | None
    after: Finding | None


@dataclass(frozen=True, kw_only=True)
class HolderChange:
    """The location and size of a stage, line or layer in each run."""

    name: str  # a stage's name, or a line's source
    before_place: str | None
    after_place: str | None
    before_bytes: int | None
    after_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class HigherPeak:
    """A device whose peak rose by more than a tenth."""

    device: str  # host or gpu
    before_bytes: int
    after_bytes: int
    grown: list[HolderChange]  # the layers, stages and lines that account for most of it


@dataclass(frozen=True, kw_only=True)
class Side:
    """A summary of one of the two runs."""

    verdict: str
    steps: int
    peak_host_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The differences between two runs, as `tfleak compare --format json` prints them."""

    schema: int = 1
    headline: str
    before: Side
    after: Side
    findings: list[FindingChange]
    stages: list[HolderChange]
    lines: list[HolderChange]
    environment: dict[str, tuple[str | None, str | None]]  # only what differs
    notes: list[str]
    higher_peaks: list[HigherPeak] = field(default_factory=list)

    @property
    def outcomes(self) -> set[str]:
        """The verdicts and statuses in this comparison that --fail-on can match."""
        outcomes = {self.after.verdict}
        for change in self.findings:
            outcomes.add(change.status)
            if change.after:
                outcomes.add(change.after.verdict)
        if self.higher_peaks:
            outcomes.add("peak")
        return outcomes
