"""The events that `verify`, `forecast` and `--try` add to a recording."""

from dataclasses import dataclass
from typing import Optional

from tfleak.recording.events.common import UserText

# The values of `Trial.outcome`.
CONFIRMED = "confirmed"
HELPS = "helps"
NO_EFFECT = "no effect"
BROKE = "broke the run"
NOT_TRIED = "not tried"

# The values of `Trial.basis`, which says what the change has to do with a finding.
RECOMMENDED = "recommended"  # It is one of the finding's fixes.
STAND_IN = "stand-in"  # It caps or bypasses the stage, because `--try` cannot express any fix.
NEXT_SUSPECT = "next suspect"  # It shrinks a stage that has no finding, after the others failed.


@dataclass
class Tried:
    """A change from --try has taken effect, or has raised an error."""

    change: UserText
    error: Optional[UserText] = None


@dataclass
class Trial:
    """The result of comparing a rerun that has one change with a rerun that has none."""

    change: UserText
    words: UserText
    outcome: str  # confirmed, helps, no effect, broke the run or not tried
    reason: Optional[UserText] = None
    measure: Optional[str] = None
    before_bytes: Optional[int] = None
    after_bytes: Optional[int] = None
    # RECOMMENDED, STAND_IN or NEXT_SUSPECT. It is None for any other change, and in earlier
    # releases.
    basis: Optional[str] = None


@dataclass
class Resized:
    """The memory that the job needs at one batch size. The job's own size is written first.

    If `host_bytes` is None, the run at this size failed.
    """

    batch_size: int
    host_bytes: Optional[int] = None
    gpu_bytes: Optional[int] = None
    ran_out: bool = False
