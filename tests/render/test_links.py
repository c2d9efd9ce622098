"""The bands of each finding, the sections that come first, and what a comparison overlays."""

import itertools
import re
from dataclasses import replace

import archives
import pytest
from madeup import Job
from sample_reports import SAMPLES, leaking, sample
from sharing import leaking as recording_that_leaks
from sharing import saved, tfleak

from tfleak.experiments.compare import compare
from tfleak.render.formats import FORMATS
from tfleak.render.overlay import overlays
from tfleak.render.pages import render_comparison_html
from tfleak.render.plots import plots


def linked(report):
    """Map the number of each finding to the labels of its bands."""
    bands = {}
    for plot in plots(report):
        for series in plot.legend:
            for link in series.links:
                label = f"part of {series.label}" if link.is_shared else series.label
                bands.setdefault(link.number, []).append(label)
    return bands


def test_each_finding_has_its_own_band():
    assert linked(sample("leak")) == {1: ["train.py:30"], 2: ["shuffle at train.py:11"]}


def test_a_finding_on_a_gpu_is_part_of_its_tensors_and_not_of_the_same_line_in_ram():
    report = archives.report_of("simulated_gpu_leak")
    assert report.findings[0].line in [band.line for band in report.history.bands]
    assert linked(report) == {1: ["part of tensors in use between steps"]}


def test_a_finding_with_no_line_is_part_of_what_has_its_memory():
    assert linked(archives.report_of("allocator_fragmented"))[1] == [
        "part of freed but kept for reuse"
    ]


def test_a_finding_whose_holder_has_no_band_is_part_of_the_other_lines():
    job = Job()
    lines = [job.line(10 * number, f"kept{number}.append(x)") for number in range(1, 9)]
    for step in range(40):
        job.step(holding={line: (10 - index) * step for index, line in enumerate(lines)})
    report = job.report()
    assert len(report.findings) == 8
    bands = linked(report)
    assert bands[6] == ["train.py:60"] and bands[8] == ["part of other lines of your code"]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_link_in_a_page_has_one_target(name):
    page = FORMATS["html"](sample(name))
    ids = re.findall(r' id="([^"]+)"', page)
    assert len(ids) == len(set(ids)) and set(re.findall(r'<a [^>]*href="#([^"]+)"', page)) <= {*ids}


def open_sections(name):
    page = FORMATS["html"](sample(name) if name in SAMPLES else archives.report_of(name))
    return " ".join(re.findall(r'class="card section" open>\n<summary>([^<]*)', page))


def test_only_the_sections_that_bear_on_the_answer_are_open():
    assert open_sections("attribute") == ""
    assert open_sections("records_shuffle_decoded").startswith("Pipeline")
    assert "peaked" in open_sections("simulated_gpu_huge_batch")
    assert "peaked" not in open_sections("framework_shuffled")
    assert "Ranks" in open_sections("ranks") and "Ranks" not in open_sections("ranks_flat")


def test_the_page_of_a_long_run_is_small():
    assert len(FORMATS["html"](leaking(steps=1500, on_gpu=True).report())) < 150_000


def test_runs_are_overlaid_by_step_unless_one_has_no_steps():
    host, gpu = overlays(sample("gpu"), sample("healthy"))
    assert host.axis.title == "step" and [series.colour for series in gpu.series] == ["before"]
    peaks = {series.label: series.peak for series in host.series}
    assert peaks["before, in all"] == max(sample("gpu").history.total_bytes)
    assert peaks["after, in all"] == max(sample("healthy").history.total_bytes)
    assert overlays(sample("leak"), sample("no steps"))[0].axis.title == "seconds"


def test_any_two_runs_can_be_compared():
    names = ("gpu", "one sample", "attached", "nothing watched", "ranks")
    for before, after in itertools.product(map(sample, names), repeat=2):
        page = render_comparison_html(compare(before, after), before, after)
        assert f'<span class="badge">{after.verdict}</span>' in page


def test_the_page_of_a_comparison_is_redacted_and_its_gate_still_works(tmp_path):
    source = 'kept.append(load("/data/acme"))'
    command = ["python", "train.py", "--password", "hunter2"]
    before = saved(recording_that_leaks(source=source, command=command), tmp_path / "before")
    after = saved(recording_that_leaks(source=source), tmp_path / "after")
    done = tfleak("compare", before, after, "--format", "html", "--fail-on", "still-there")
    assert done.exit_code == 10 and done.stdout.startswith("<!DOCTYPE html>")
    assert "kept.append(load(" in done.stdout and "--password" in done.stdout
    assert "acme" not in done.stdout and "hunter2" not in done.stdout


def test_a_forecast_that_would_flatten_a_findings_band_has_its_own_chart():
    measured, ahead = plots(archives.report_of("killed_late"))
    assert not measured.forecast and measured.main_series.peak > measured.top / 2
    assert ahead.forecast and [series.label for series in ahead.series] == ["in all"]
    [both] = plots(archives.report_of("forecast_replay_buffer"))
    assert both.forecast and both.main_series.links


def test_the_image_of_an_interim_report_says_so():
    report = sample("leak")
    report = replace(report, run=replace(report.run, ending="This is an interim report."))
    assert "interim" not in FORMATS["svg"](report)
    assert "interim" in FORMATS["svg"](replace(report, interim_as_of="2026-01-01T12:00:00Z"))
