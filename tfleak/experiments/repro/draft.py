"""What a recipe is given, and what it makes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tfleak.analysis.accounts.segmenter import is_climbing
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.policy import DEFAULT
from tfleak.report import Finding
from tfleak.report.words import size

FEWEST_ROUNDS = 2 * DEFAULT.fewest_repetitions
_FEWEST_TO_TELL = DEFAULT.fewest_repetitions + 2
_ENOUGH = 1.75 * DEFAULT.least_leak  # to be called a leak, with a margin
_VERSION = re.compile(r"([0-9]{1,2})\.([0-9]{1,3})")


class CannotRebuild(Exception):
    """Its text is the reason, to follow "because"."""


@dataclass
class Draft:
    title: str
    body: list[str]
    expected_bytes: int  # what the finding should hold in the script
    graph_mode: bool = False
    remarks: list[str] = field(default_factory=list)  # how it differs from the job


@dataclass(frozen=True)
class Rounds:
    """A leaking loop, cut to what is quick and fits."""

    count: int
    each: int  # bytes
    each_in_job: int

    def draft(
        self, title: str, body: list[str], graph_mode: bool = False, remarks: Sequence[str] = ()
    ) -> Draft:
        draft = Draft(title, body, self.bytes, graph_mode, list(remarks))
        if self.each != self.each_in_job:
            own, jobs = size(self.each), size(self.each_in_job)
            draft.remarks.append(f"Each round leaves {own}, where one of the job's left {jobs}.")
        return draft

    @property
    def bytes(self) -> int:
        return self.count * self.each


@dataclass(frozen=True)
class Original:
    finding: Finding
    process: Process
    stages: Mapping[int, Usage]
    room: int  # the most bytes that the script's finding may hold

    @property
    def held(self) -> int:
        return max(int(self.finding.held_bytes or 0), 1)

    @property
    def version(self) -> tuple[int, int] | None:
        """Of the job's TensorFlow."""
        tensorflow = self.process.tensorflow
        found = _VERSION.match(tensorflow.version) if tensorflow else None
        return (int(found[1]), int(found[2])) if found else None

    def is_before(self, major: int, minor: int) -> bool:
        return self.version is not None and self.version < (major, minor)

    def is_filling(self, usage: Usage) -> bool:
        policy = self.process.policy
        is_short = usage.ceiling is None or usage.peak < policy.nearly_all * usage.ceiling
        return is_short and is_climbing(usage.bytes, policy)

    def repeats(self, *kinds: str) -> list[Repeat]:
        """What the finding's own line did again and again, the most frequent first."""
        of_kind = (repeat for repeat in self.process.repeats if repeat.activity.kind in kinds)
        found = [repeat for repeat in of_kind if repeat.frame.line == self.finding.line]
        if not found:
            raise CannotRebuild("the recording does not say what its line did")
        return found

    def is_kept(self, repeats: list[Repeat]) -> bool:
        """Whether the job's own code stores what these made."""
        ids = {repeat.activity.id for repeat in repeats}
        return any(
            kept.is_users and ids.intersection(keeper.subjects) and (keeper.items or 0) >= 3
            for kept in self.process.heap.kept
            for _, keeper in kept.sightings
        )

    def rounds(self, recorded: int | None, most: int, is_elastic: bool = True) -> Rounds:
        """Up to `most`. If so few would not add up to a leak, each is made larger, or else there
        are more of them."""
        growth = self.finding.growth
        recorded = max(recorded or (growth.repetitions if growth else 0), 1)
        each = max(self.held // recorded, 1)
        enough = math.ceil(_ENOUGH / each)
        if enough > most and is_elastic:
            return Rounds(most, math.ceil(_ENOUGH / most), each)
        if enough > 30 * most:
            raise CannotRebuild(f"at {size(each)} a time, it would take too long to show")
        count = min(recorded, max(most, enough), self.room // each)
        count = max(
            count, min(max(recorded, _FEWEST_TO_TELL), FEWEST_ROUNDS), min(enough, 2 * recorded)
        )
        return Rounds(count, min(each, self.room // count), each)
