"""Collects the candidate patches for a finding."""

from tfleak.patches import pipelines, python, tracing
from tfleak.patches.candidate import NoCandidate, Problem, Proposal
from tfleak.source.document import CannotEdit


def propose(problem: Problem) -> list[Proposal]:
    """Return each edit that may save a finding's memory, or the reason why it cannot be made."""
    proposals: list[Proposal] = []
    for subject in (pipelines, tracing, python):
        try:
            for proposal in subject.propose(problem):
                proposals.append(proposal)
        except CannotEdit as error:
            proposals.append(NoCandidate(str(error)))
    return proposals
