"""report.md and report.txt."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from sample_reports import SAMPLES, many_stages, sample

from tfleak.render.formats import FILES, FORMATS
from tfleak.report import ChangeRow
from tfleak.report.notes import Remark

GITHUB_LIMIT = 65_536
markdown, text = FORMATS["markdown"], FORMATS["text"]
counts = st.sampled_from([1, 3, 20, 120])


@pytest.mark.parametrize("name", SAMPLES)
def test_every_file_is_made_for_every_kind_of_run(name):
    report = sample(name)
    assert all(report.verdict in render(report).lower() for render in FILES.values())
    assert "Left out" not in markdown(report)


@pytest.mark.parametrize("form", ["markdown", "text", "html", "json"])
def test_the_records_in_flight_are_given_with_how_to_flush_them(form):
    report = sample("leak")
    flight = replace(report.in_flight[0], summary="Up to 9 are in flight.", flush="Drain them.")
    written = FORMATS[form](replace(report, in_flight=[flight]))
    assert flight.summary in written and flight.flush in written


def swollen(words, findings, stages, lines, ranks, threads, others):
    report, stall = sample("ranks"), sample("stalled").stall
    finding = replace(
        report.findings[0], file=words, source=words, fix=words, evidence=[words] * min(others, 5)
    )
    return replace(
        report,
        headline=words,
        findings=[finding] * findings,
        stages=[replace(report.stages[0], pipeline=f"{n // 3} {words}") for n in range(stages)],
        lines=[replace(report.lines[0], source=words, called_from=[words] * 3)] * lines,
        ranks=[replace(report.ranks[0], host=words)] * ranks,
        gpus=report.gpus[:1] * ranks,
        stall=replace(stall, threads=[replace(stall.threads[0], stack=[words] * 9)] * threads),
        notes=[Remark(words)] * others,
        trials=sample("stalled").trials * others,
        environment={f"{n} {words}": words for n in range(others)},
        run=replace(
            report.run,
            command=[words] * others,
            changes=[ChangeRow(change=words, applied=True, error=None)] * others,
        ),
    )


@settings(max_examples=12)
@given(
    st.sampled_from(["train.py", "`|<b>", "\U0001f600", "\U000e0001", "``` \n# "]),
    st.sampled_from([1, 10, 60]),
    st.tuples(*[counts] * 6),
)
def test_any_report_fits_a_ticket_and_stays_whole(piece, times, sizes):
    report = swollen("a" + piece * times, *sizes)
    written = markdown(report)
    assert (
        max(len(ticket.encode("utf-16")) // 2 for ticket in (written, text(report))) < GITHUB_LIMIT
    )
    tokens = MarkdownIt("commonmark").enable("table").parse(written)
    kinds = {part.type for token in tokens for part in (token, *(token.children or ()))}
    assert not kinds & {"html_block", "html_inline", "fence"}
    assert "**Fix:**" in written and "\n## Run\n" in written
    is_whole = written.count("**Fix:**") == sizes[0] and written.count("| range |") == sizes[1]
    assert is_whole or "Left out to fit a ticket" in written


def test_it_fits_even_when_every_character_needs_a_long_escape():
    assert len(markdown(swollen("\U000e0001" * 700, 2, 2, 2, 2, 2, 12))) < GITHUB_LIMIT


def test_one_enormous_text_is_clipped():
    report = sample("leak")
    written = markdown(replace(report, run=replace(report.run, command=["x" * 200_000])))
    assert "Left out to fit a ticket: the ends of long texts and lists." in written
    assert len(written) < 10_000


def test_the_smallest_pipelines_go_first_and_are_counted():
    report = many_stages(pipelines=400).report()
    written = markdown(report)
    assert "### train.py:3991\n" in written and "### train.py:11\n" not in written
    missing = re.search(r"Left out to fit a ticket: ([\d,]+) stages\.", written)[1]
    shown = len(re.findall(r"^\| (?:map|range) \|", written, re.MULTILINE))
    assert shown + int(missing.replace(",", "")) == len(report.stages)


def test_text_answers_the_bug_forms_fields():
    known = {
        "tensorflow": "2.23.0-dev20260101",
        "tensorflow installed from": "binary",
        "OS": "Debian 12",
        "CUDA build": "12.5",
        "cuDNN build": "9",
        "GPU driver": "550.54",
    }
    lines = text(replace(sample("ranks"), environment=known)).splitlines()
    assert {
        "Have you reproduced the bug with TensorFlow Nightly?: Yes",
        "Source: binary",
        "OS platform and distribution: Debian 12",
        "Python version: unknown",
        "CUDA/cuDNN version: built for CUDA 12.5 and cuDNN 9, driver 550.54",
        "GPU model and memory: 3 x Test card, 16 GiB",
        "==== Current behavior? ====",
        "==== Standalone code to reproduce the issue ====",
        "==== Relevant log output ====",
    } <= set(lines)


def test_text_has_no_markdown():
    written = text(sample("stalled"))
    assert "train.py:40 queue.get()" in written
    assert not re.search(r"^#+ [A-Z\d]|\*\*|\\|^\|", written, re.MULTILINE)
