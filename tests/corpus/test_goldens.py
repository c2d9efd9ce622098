"""Each real recording has its report pinned. `pytest --update-goldens` rewrites them."""

import io
import re
from pathlib import Path

import archives
import pytest
from rich.console import Console

from tfleak.render.terminal import print_report

GOLDEN = Path(__file__).parent / "golden"


def as_golden(report):
    text = io.StringIO()
    print_report(report, Console(file=text, width=100, color_system=None), verbose=True)
    rows = (
        f"{f.verdict} {f.kind} on {f.device}, line {f.line}, kept by {f.kept_by}, {f.method}:"
        f" held {f.held_bytes}, ceiling {f.ceiling_bytes}"
        for f in report.findings
    )
    # The environment is only copied from the recording.
    return "\n".join([*rows, "", re.sub(r"(?s)\nRun\n.*?(?=\nNotes\n|$)", "", text.getvalue())])


@pytest.mark.parametrize("name", archives.REPORTS)
def test_the_report_of_a_real_run(name, request):
    golden, report = GOLDEN / f"{name}.txt", as_golden(archives.report_of(name))
    if request.config.getoption("--update-goldens"):
        golden.write_text(report)
    assert report == golden.read_text()
