"""How every real run's report reads: one unit of progress, the finding first, and nothing twice."""

import io
import re
from collections import Counter

import archives
import pytest
from archives import report_of
from rich.console import Console

from tfleak.render.overlay import overlays
from tfleak.render.plots import plots
from tfleak.render.terminal import print_report

every_run = pytest.mark.parametrize("name", archives.REPORTS)

UNIT = r"(step|epoch|iteration|round|trial|request|task|episode|fold)"
# As in "40 steps", "per step", "gains 1 each step" and "near step 900". A line number is no count.
PROGRESS = re.compile(rf"(?:(?<![:\d])\d+|\bper|\d each|\bnear) {UNIT}s?\b")
# A run with too few epochs has to say so, although it is otherwise counted in steps.
ASKS_FOR_MORE = re.compile(r"[Rr]un (it for )?at least")
# Phrases that only a reader of tfleak's source could decode.
PRIVATE_WORDS = re.compile(r"\b(keeper|account|arbiter|holder|survey|census|footprint|sawtooth)\b")


def shown(name, verbose=False):
    """Return what the terminal shows, as one line."""
    text = io.StringIO()
    print_report(report_of(name), Console(file=text, width=120, color_system=None), verbose)
    return " ".join(text.getvalue().split())


def sentences(text):
    return re.split(r"(?<=\.) ", text)


@every_run
def test_a_screen_counts_progress_in_one_unit(name):
    units = set()
    for sentence in sentences(shown(name)):
        if not ASKS_FOR_MORE.search(sentence):
            units.update(PROGRESS.findall(sentence))
    assert len(units) <= 1


@every_run
def test_a_screen_has_no_sentence_twice(name):
    counts = Counter(sentences(shown(name)))
    assert [sentence for sentence, count in counts.items() if count > 1] == []


@every_run
def test_the_full_report_gives_the_first_findings_summary_once(name):
    for finding in report_of(name).findings[:1]:
        summary = " ".join(finding.summary.lower().split())
        assert shown(name, verbose=True).lower().count(summary) == 1


@every_run
@pytest.mark.parametrize("verbose", [False, True])
def test_only_the_outcome_and_the_forecast_come_before_the_finding(name, verbose):
    report = report_of(name)
    if not report.findings:
        return
    text, forecast = shown(name, verbose), report.forecast
    before_the_fix = text[: text.index("Fix: ")]
    for detail in map(str, report.details):
        is_forecast = detail in (forecast.summary, forecast.gpu_summary, forecast.batch_summary)
        is_about_ranks = report.ranks and detail == str(report.details[0])
        is_about_the_end = detail.startswith("The job made no step")
        if not (is_forecast or is_about_ranks or is_about_the_end):
            assert detail not in before_the_fix


@every_run
def test_a_finding_uses_no_term_of_the_source_code(name):
    report = report_of(name)
    texts = [report.headline]
    for finding in report.findings:
        texts += [finding.summary, *finding.evidence, finding.fix]
    for text in texts:
        assert not PRIVATE_WORDS.search(re.sub(r"`[^`]*`", "", text))


@every_run
def test_a_headline_starts_in_lower_case_only_with_a_stages_name(name):
    report = report_of(name)
    if report.headline[0].islower():
        assert report.headline.split()[0] == report.findings[0].stage


def test_a_servers_charts_count_requests_as_its_headline_does():
    server, training = report_of("server_leaking"), report_of("deleted_in_vain")
    assert "60 requests" in server.headline
    for plot in (*plots(server), *overlays(server, report_of("server_healthy"))):
        assert plot.axis.title == "request" and "step" not in str(plot.moments)
    assert plots(training)[0].axis.title == "step"
    assert overlays(server, training)[0].axis.title == "seconds"
