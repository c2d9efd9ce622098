"""The short answer in the terminal, for real runs. `pytest --update-goldens` rewrites them."""

import functools
import io
import re
from pathlib import Path

import archives
import pytest
from rich.cells import cell_len
from rich.console import Console

from tfleak.analysis.diagnose import diagnose
from tfleak.render import peaks
from tfleak.render.terminal import print_report
from tfleak.report import Verdict

SCREENS = Path(__file__).parent / "screens"
CLOSING = (
    "Report: tfleak-reports/train-20260101-120000/report.html",
    "Details: tfleak report tfleak-reports/train-20260101-120000 --verbose",
)
PINNED = {
    "leak-in-a-callback": "tf2.15_callback",
    "leak-in-a-stage": "cache_prefetch_cache_after_repeat",
    "leak-on-a-gpu": "simulated_gpu_leak",
    "leak-with-a-forecast": "forecast_growing_snapshots",
    "retained-in-a-stage": "records_shuffle_decoded",
    "retained-gpu-out-of-memory": "simulated_gpu_huge_batch",
    "allocator": "allocator_fragmented",
    "healthy": "loading_first",
    "healthy-on-a-gpu": "simulated_gpu_fit",
    "inconclusive-stopped-early": "many_epochs",
    "inconclusive-stuck": "killed_while_hanging",
}
every_run = pytest.mark.parametrize("name", archives.NAMES)


@functools.cache
def report_of(name):
    return diagnose(archives.load(name))


def shown(name, width=80, verbose=False):
    text = io.StringIO()
    console = Console(file=text, width=width, color_system=None)
    print_report(report_of(name), console, verbose, CLOSING)
    return text.getvalue()


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize("screen", PINNED)
def test_the_screen_of_each_verdict(screen, width, request):
    golden, text = SCREENS / f"{screen}-{width}.txt", shown(PINNED[screen], width)
    if request.config.getoption("--update-goldens"):
        golden.write_text(text)
    assert text == golden.read_text() and text.split()[0] == screen.split("-")[0].upper()


def test_every_verdict_is_pinned():
    assert {report_of(name).verdict for name in PINNED.values()} == set(Verdict)


@every_run
def test_the_whole_answer_fits_80_by_24_with_the_prompt(name):
    report, rows = report_of(name), shown(name).splitlines()
    assert len(rows) <= 23 and max(map(cell_len, rows)) <= 80
    needed = [report.headline, *(text for f in report.findings[:1] for text in (f.fix, f.source))]
    needed += [finding.evidence[0] for finding in report.findings[:1]]
    for text in filter(None, needed):
        assert " ".join(text.split()) in " ".join(" ".join(rows).split())
    named = len(report.findings[:1]) + sum(row.startswith("Also ") for row in rows)
    counted = re.findall(r"has (\d+) more finding", "\n".join(rows))
    assert named + sum(map(int, counted)) == len(report.findings)


@every_run
def test_the_whole_report_breaks_no_word(name):
    narrow, wide = (shown(name, width, verbose=True) for width in (80, 120))
    assert max(map(cell_len, narrow.splitlines())) <= 80
    broken = set(re.findall(r"[\w./]+", narrow)) - set(re.findall(r"[\w./]+", wide))
    # A native function's name can be longer than a whole line, once it is indented.
    too_long = [word for word in wide.split() if len(word) > 76]
    assert [part for part in broken if not any(part in word for word in too_long)] == []


@every_run
def test_a_table_is_only_for_a_finding_in_a_pipeline_of_the_users(name):
    report, text = report_of(name), shown(name)
    if "can reach" in text:
        own = [row for row in report.stages if row.pipeline == report.findings[0].pipeline]
        assert not all(row.added_by for row in own)
    assert not re.search(r"with_options|slack(?!\.py)|[Ii]n flight|No GPU", text)


@every_run
def test_the_shares_add_up_to_the_peak_and_a_healthy_run_shows_them(name):
    report = report_of(name)
    if report.memory:
        whole = sum(share.bytes for share in peaks.largest_ram_shares(report, 5, 0.01))
        assert 0.999 * report.run.peak_host_bytes <= whole
        assert whole <= 1.001 * max(report.run.peak_host_bytes, *report.history.total_bytes)
    assert report.verdict != "healthy" or "Peak RAM" in shown(name)
