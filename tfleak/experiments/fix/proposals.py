"""Gathers what could be done about each finding of a run."""

from collections.abc import Iterable
from dataclasses import dataclass

from tfleak.analysis import Analysis
from tfleak.experiments.fix import settings
from tfleak.patches.candidate import Candidate, NoCandidate, Problem
from tfleak.patches.program import Program
from tfleak.patches.propose import propose
from tfleak.report import Finding


@dataclass(frozen=True)
class Proposals:
    """The candidates for one finding, the best first, and the reasons for those it lacks."""

    finding: Finding
    candidates: list[Candidate]
    obstacles: list[str]  # clauses, as in `NoCandidate`

    def expected_saving(self, candidate: Candidate) -> int:
        if candidate.saving is not None:
            return candidate.saving
        return self.finding.held_bytes or 0


def gather(findings: Iterable[Finding], analysis: Analysis, program: Program) -> list[Proposals]:
    """Return the proposals for some findings of a run that executed `program`."""
    gathered = []
    for finding in findings:
        problem = Problem(finding, analysis, program)
        found = [*propose(problem), *settings.propose(problem)]
        candidates = [one for one in found if isinstance(one, Candidate)]
        obstacles = [one.reason for one in found if isinstance(one, NoCandidate)]
        gathered.append(Proposals(finding, candidates, obstacles))
    return gathered
