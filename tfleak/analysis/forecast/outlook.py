"""One device's memory from here on: what it has now, and what is to come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tfleak.analysis.forecast.term import Term
from tfleak.analysis.model.phases import HANDLED
from tfleak.analysis.model.progress import Progress

_NOISE = 0.03  # between two runs of one job
_FURTHEST, _HALVINGS = 1e9, 60  # times what was seen

Range = tuple[float, float, float]  # low, likely and high


@dataclass(frozen=True)
class Share:
    """One process's."""

    progress: Progress | None
    terms: Sequence[Term]


@dataclass(frozen=True)
class Outlook:
    peak: float  # so far
    recent: float  # the most of late, which is what growth adds to
    shares: Sequence[Share]  # the main process's first

    @property
    def progress(self) -> Progress | None:
        return self.shares[0].progress if self.shares else None

    @property
    def terms(self) -> list[Term]:
        return [term for share in self.shares for term in share.terms]

    @property
    def left(self) -> float:
        left = self.progress.left if self.progress else None
        return math.inf if left is None else left

    def at(self, ahead: float) -> Range:
        """Other processes are taken to keep step with the main one."""
        low, likely, high = (
            sum(
                t.curves[n].at(self._own(share, ahead))
                for share in self.shares
                for t in share.terms
            )
            for n in range(3)
        )
        spread = _NOISE * (self.recent + likely) if likely < math.inf else 0
        return (
            self.recent + low - spread,
            self.recent + likely,
            self.recent + max(high, likely) + spread,
        )

    def at_the_end(self) -> Range:
        low, likely, high = self.at(self.left)
        if math.isinf(self.left) and likely < math.inf and self.progress:
            high = max(self.at(self.progress.span * 10)[2], likely * (1 + _NOISE))
        peak = self.peak
        return max(low, peak * (1 - _NOISE)), max(likely, peak), max(high, peak * (1 + _NOISE))

    def reaches(self, limit: float) -> float | None:
        """How far ahead, if the job went on for ever."""
        near, far = 0.0, _FURTHEST * (self.progress.span if self.progress else 0)
        if not far or self.at(far)[1] < limit:
            return None
        for _ in range(_HALVINGS):
            middle = (near + far) / 2
            near, far = (middle, far) if self.at(middle)[1] < limit else (near, middle)
        return far

    def count_at(self, progress: Progress, unit: str, ahead: float) -> float | None:
        """Return how many of a process's repetitions will have run this far ahead.

        A server's workers share out its requests, so those are counted over all the workers.
        """
        is_served = progress.phase.kind in HANDLED
        counts = {}
        for share in self.shares:
            own = share.progress
            if own and (own is progress or (is_served and own.phase.kind in HANDLED)):
                counts[own.process] = own.count_at(unit, self._own(share, ahead)) or 0
        return sum(counts.values()) or None

    def _own(self, share: Share, ahead: float) -> float:
        own, main = share.progress, self.progress
        if own is main or not (own and main) or math.isinf(ahead):
            return ahead
        if own.left is not None and main.left:
            return ahead * own.left / main.left
        return ahead * (main.pace("second") or 0) / (own.pace("second") or math.inf)
