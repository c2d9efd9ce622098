"""What `tfleak fix` was asked to do, and what it can try before anything has been run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tfleak.experiments.fix import fitting, proposals
from tfleak.experiments.fix.proposals import Proposals
from tfleak.experiments.fix.versions import rerun_options
from tfleak.experiments.rerun import RecordedJob
from tfleak.patches.candidate import Candidate
from tfleak.patches.loading import load_program
from tfleak.patches.program import Program
from tfleak.session.run import Options


@dataclass(frozen=True)
class Request:
    """The options of `tfleak fix` that decide which patch it offers."""

    unsafe: bool = False
    limit: int | None = None
    max_steps: int | None = None


@dataclass(frozen=True)
class FixPlan:
    """A recorded job, and what can be tried on it."""

    job: RecordedJob
    program: Program
    request: Request

    @classmethod
    def load(cls, folder: Path, request: Request) -> "FixPlan":
        """Read a run and its source. Raise Misuse or SourceChanged if it cannot be repeated."""
        job = RecordedJob.load(folder)
        return cls(job, load_program(job.recording, job.launch), request)

    @cached_property
    def proposals(self) -> list[Proposals]:
        return proposals.gather(self.job.report.findings, self.job.analysis, self.program)

    @cached_property
    def options(self) -> Options:
        return rerun_options(self.job, self.request.max_steps, self.request.limit)

    @property
    def is_over_limit(self) -> bool:
        limit = self.request.limit
        return limit is not None and not fitting.fits(self.job.report, limit)

    @property
    def allows_unsafe(self) -> bool:
        """Whether unsafe patches may be tried. A job that is within its limit needs none."""
        return self.request.unsafe and (self.request.limit is None or self.is_over_limit)

    @property
    def candidates(self) -> list[Candidate]:
        """The candidates that may be tried first."""
        found = [candidate for one in self.proposals for candidate in one.candidates]
        return [candidate for candidate in found if candidate.argument or self.allows_unsafe]

    @property
    def needs_reruns(self) -> bool:
        return bool(self.candidates) or (self.request.unsafe and self.is_over_limit)
