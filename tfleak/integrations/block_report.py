"""The report that `with tfleak.watch() as w` leaves in `w.report`."""

import html
import importlib.util
import io
import json
from dataclasses import replace
from functools import cached_property
from typing import Any

from tfleak.analysis import Analysis, Policy
from tfleak.recording.streams import Recording
from tfleak.render.formats import FORMATS
from tfleak.report import Finding, Report

_WIDTH = 100


class BlockReport:
    """The diagnosis of one block. It prints as the terminal's report, and notebooks show HTML."""

    def __init__(
        self, recording: Recording, exception: str | None = None, policy: Policy | None = None
    ) -> None:
        self._policy = policy
        self._recording = recording
        self._exception = exception

    @property
    def verdict(self) -> str:
        """One of leak, retained, allocator, healthy or inconclusive."""
        return self._report.verdict

    @property
    def headline(self) -> str:
        return self._report.headline

    @property
    def findings(self) -> list[Finding]:
        """The findings, worst first. Each has the fields of one in report.json as attributes."""
        return self._report.findings

    @property
    def notes(self) -> list[str]:
        """What could not be measured, and why."""
        return [str(note) for note in self._report.notes]

    def to_dict(self) -> dict[str, Any]:
        """Return everything that report.json would contain."""
        fields: dict[str, Any] = json.loads(FORMATS["json"](self._report))
        return fields

    def __str__(self) -> str:
        # Under `tfleak run`, the job may be in an environment without tfleak's dependencies.
        if not importlib.util.find_spec("rich"):
            return FORMATS["markdown"](self._report)
        from rich.console import Console

        from tfleak.render.terminal import print_report

        text = io.StringIO()
        console = Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False)
        print_report(self._report, console)
        return text.getvalue().rstrip()

    __repr__ = __str__

    def _repr_html_(self) -> str | None:
        try:
            page = FORMATS["html"](self._report)
        except ImportError:
            return None
        return (
            f'<iframe title="tfleak report" sandbox srcdoc="{html.escape(page)}" style="width: '
            '100%; height: 34em; border: 1px solid #8884; resize: vertical"></iframe>'
        )

    @cached_property
    def _report(self) -> Report:
        """Analyse the recording when the report is first needed."""
        from tfleak.resolve import symbols

        self._recording.streams[0].events += symbols.missing(self._recording)
        report = Analysis(self._recording, self._policy).report
        run = replace(report.run, exit_code=None)
        if self._exception:
            end = "interrupted" if self._exception == "KeyboardInterrupt" else "exception"
            run = replace(run, end=end, ending=f"The block stopped with {self._exception}.")
        return replace(report, run=run)
