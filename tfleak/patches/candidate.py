"""A candidate patch, and what is known when one is proposed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tfleak.analysis import Analysis
from tfleak.patches.program import Program
from tfleak.report import Finding


@dataclass(frozen=True)
class Problem:
    """One finding, with the run that it was found in and the source that this run executed."""

    finding: Finding
    analysis: Analysis
    program: Program


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An edit that should save a finding's memory, and that has not been run yet.

    Exactly one of `argument` and `risk` is set. A rerun cannot make up for a missing argument: it
    may never reach the code that the edit breaks.
    """

    summary: str  # such as "Move the shuffle at train.py:14 before the map at train.py:13."
    texts: Mapping[str, str]  # the whole new text of each changed file, by its key in the Program
    # A sentence on why the program computes the same results after the edit, in any run.
    argument: str | None = None
    # A sentence on what the edit changes, or on what could not be ruled out.
    risk: str | None = None
    saving: int | None = None  # the expected bytes, if that is not all that the finding holds
    # The environment variables to set, or with None to unset, where the remedy is a setting.
    variables: Mapping[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.argument is None) == (self.risk is None):
            raise ValueError("A candidate needs either an argument or a risk.")


@dataclass(frozen=True)
class NoCandidate:
    """Why an edit that applies to this kind of finding cannot be made in this program."""

    reason: str  # a clause with no full stop, as in `CannotEdit`


Proposal = Candidate | NoCandidate
