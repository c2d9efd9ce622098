"""The event that `tfleak fix` adds to a recording. The patch itself is never in a recording."""

from dataclasses import dataclass
from typing import List, Optional

from tfleak.recording.events.common import UserText
from tfleak.recording.events.kinds import PatchVerdict


@dataclass
class PatchEffect:
    """What was measured in a rerun with a patch, beside one without it."""

    measure: str  # what the two sizes are: "peak", "late in the run", "GPU peak" or "forecast peak"
    before_bytes: int
    after_bytes: int
    results: str  # a sentence on what was compared, or on what differed
    # The rate of all leaks together, in bytes for each `growth_unit`.
    growth_before: Optional[int] = None
    growth_after: Optional[int] = None
    growth_unit: Optional[UserText] = None
    # The time of a step with the patch over that without it, and the interval around that ratio.
    step_time_ratio: Optional[float] = None
    step_time_low: Optional[float] = None
    step_time_high: Optional[float] = None


@dataclass
class PatchTrial:
    """What became of one candidate patch, or why a finding has none."""

    verdict: PatchVerdict
    # What the patch does or, if there is none, which finding this is about.
    summary: UserText
    # Why the patch is safe, what an unsafe one changes, or why it is not offered.
    reason: UserText
    # The kind and line of the recorded run's finding. They are None if a patch uncovered it.
    kind: Optional[str] = None
    line: Optional[int] = None
    effect: Optional[PatchEffect] = None


@dataclass
class PatchOutcome:
    """The result of one `tfleak fix`. A later one replaces it."""

    trials: List[PatchTrial]
    combined: Optional[PatchEffect] = None  # of all the offered patches together
