"""Two reports side by side."""

from dataclasses import dataclass

from tfleak.report import Finding

FIXED, STILL_THERE, NEW, NOT_SEEN = "fixed", "still-there", "new", "not-seen"


@dataclass(frozen=True, kw_only=True)
class FindingChange:
    status: str
    before: Finding | None
    after: Finding | None


@dataclass(frozen=True, kw_only=True)
class HolderChange:
    name: str  # a stage's name, or a line's source
    before_place: str | None
    after_place: str | None
    before_bytes: int | None
    after_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Side:
    verdict: str
    steps: int
    peak_host_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    schema: int = 1
    headline: str
    before: Side
    after: Side
    findings: list[FindingChange]
    stages: list[HolderChange]
    lines: list[HolderChange]
    environment: dict[str, tuple[str | None, str | None]]  # only what differs
    notes: list[str]

    @property
    def outcomes(self) -> set[str]:
        """The words that --fail-on can name."""
        remaining = (change.after.verdict for change in self.findings if change.after)
        return {self.after.verdict, *remaining, *(change.status for change in self.findings)}
