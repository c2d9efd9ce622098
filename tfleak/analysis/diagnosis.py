"""The result of the analysis, from which a `Report` is written last.

Whether a rank fits depends on the other ranks of its node and of its job. Their diagnoses are
therefore combined first, and the headline is written once the forecast is final.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tfleak.analysis import headline
from tfleak.analysis.verdict import Conclusion
from tfleak.report import Forecast, Report
from tfleak.report.notes import HeadlineNote, Remark


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What the analysis found. It does not refer to the recording, so many can be held at once."""

    draft: Report  # complete, except that its headline and details are empty
    conclusion: Conclusion
    remarks: Sequence[str] = ()  # the last of the details
    rank_summary: str | None = None  # the first of the details, if there are several ranks
    # The forecast was overruled by a worse answer for the whole node, or for another rank.
    is_forecast_overruled: bool = False

    @property
    def forecast(self) -> Forecast:
        assert self.draft.forecast
        return self.draft.forecast

    @cached_property
    def report(self) -> Report:
        """Return the finished report, with its headline and details."""
        first_line, details = headline.write(
            self.conclusion, self.forecast, always_show_host=self.is_forecast_overruled
        )
        if self.rank_summary:
            details = [HeadlineNote(self.rank_summary), *details]
        details += map(Remark, self.remarks)
        return replace(self.draft, headline=first_line, details=details)
