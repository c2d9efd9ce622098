"""Memory over the run, and the charts and diagrams that are laid out from a report."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from madeup import IMPORTS, Job
from sample_reports import SAMPLES, leaking, many_stages, sample
from support import MIB, ROOT

from tfleak.analysis.diagnose import diagnose
from tfleak.analysis.sections.memory import MAX_POINTS
from tfleak.recording.events import Holding
from tfleak.recording.reader import read_recording
from tfleak.render.diagram import diagrams
from tfleak.render.plots import plots

DRAWN = [name for name in SAMPLES if name not in ("nothing watched", "one sample")]


def assert_adds_up(report):
    history = report.history
    assert [*map(sum, zip(*(b.bytes for b in history.bands), strict=True))] == history.total_bytes
    *bands, (_, total) = plots(report)[0].layers()
    top = [edge for series, edge in bands if series.peak > 0][-1]
    below = [edge for series, edge in bands if series.peak < 0]
    assert [*map(sum, zip(top, *below, strict=True))] == [*total] == history.total_bytes


@pytest.mark.parametrize("name", DRAWN)
def test_the_bands_add_up_to_the_total(name):
    assert_adds_up(sample(name))


def test_they_add_up_in_a_real_run():
    report = diagnose(read_recording(str(ROOT / "tests/recordings/format-2")))
    assert_adds_up(report)
    assert max(report.history.total_bytes) == report.memory.peak.total


def test_the_largest_holders_are_named_and_one_that_grows_comes_first():
    first, second = (band for band in sample("leak").history.bands if band.file)
    assert (first.line, first.bytes[-1]) == (30, 238 * MIB)
    assert (second.stage, second.line, second.bytes[-1]) == ("shuffle", 11, 100 * MIB)


def test_memory_that_was_never_touched_is_not_drawn():
    job = Job()
    line = job.line(5)
    for _ in range(10):
        job.counts.append(Holding(line, "host", "measured", 90 * MIB, 90 * MIB))
        job.step(10, stage_bytes=0, line_bytes=80 * MIB)
    report = job.report()
    assert_adds_up(report)
    peaks = {series.label: series.peak for series in plots(report)[0].legend}
    assert peaks["train.py:5"] == 10 * MIB and min(peaks.values()) > 0


@settings(max_examples=8)
@given(st.integers(1, 1499), st.integers(1, 1499))
def test_a_long_run_is_thinned_but_keeps_a_spike_and_a_dip(spike, dip):
    job = Job()
    for step in range(1500):
        job.step(900 if step == spike else 5 if step == dip else 50)
    history = job.report().history
    gained = {(total - IMPORTS) // MIB - 200 for total in history.total_bytes}
    assert len(history.steps) <= MAX_POINTS and history.steps[-1] == 1500
    assert 900 in gained
    assert 5 in gained or dip == spike or dip < 20  # the first slice's lowest is the start


def test_epochs_are_marked_at_their_first_steps():
    assert plots(sample("leak"))[0].epochs == tuple((20 * n + 1, str(n + 1)) for n in range(6))


def test_a_far_limit_is_named_and_a_near_one_is_drawn():
    far, near = plots(sample("leak"))[0], plots(sample("near the limit"))[0]
    assert not far.shows_limit and "limit 16 GiB, 26 times the peak" in far.limit_label
    assert near.shows_limit and near.limit_label == "limit 700 MiB"


def test_a_run_with_no_steps_is_drawn_against_time():
    units = [plots(sample(name))[0].axis.title for name in ("leak", "no steps", "attached")]
    assert units == ["step", "seconds", "minutes"]


def test_a_gpu_has_its_own_chart():
    _, gpu = plots(sample("gpu"))
    assert [series.label for series in gpu.legend] == ["whole device", "this job", "tensors in use"]


def test_branches_take_their_own_lanes_and_meet():
    [diagram] = diagrams(sample("leak"))
    steps = {step.stage.name: step for step in diagram.nodes}
    assert [*steps] == ["range", "shuffle", "from_generator", "zip", "batch"]
    left, right = steps["shuffle"].x, steps["from_generator"].x
    assert left < right and steps["from_generator"].passing == [left]
    assert steps["zip"].arriving == [(left, False), (right, False)]
    assert steps["shuffle"].radius > steps["zip"].radius and steps["shuffle"].verdict == "retained"


def test_a_functions_pipeline_joins_the_stage_that_calls_it():
    job = Job()
    outer = job.stage("flat_map", "FlatMap", job.source())
    inner = job.stage("TFRecordDataset", "TFRecord", node={"outer": outer})
    job.stage("take", "Take", inner, node={"outer": outer})
    job.step()
    [diagram] = diagrams(job.report())
    assert [s.stage.name for s in diagram.nodes] == ["range", "TFRecordDataset", "take", "flat_map"]
    assert [is_inner for _, is_inner in diagram.nodes[-1].arriving] == [False, True]


@given(st.lists(st.lists(st.integers(0, 14), max_size=3), min_size=12, max_size=12))
def test_any_graph_is_drawn_once_with_no_two_lanes_on_one_another(inputs):
    report = many_stages(pipelines=3, length=3).report()
    rows = [replace(row, id=n, inputs=inputs[n]) for n, row in enumerate(report.stages)]
    report = replace(report, stages=rows)
    steps = [step for diagram in diagrams(report) for step in diagram.nodes]
    assert sorted(step.stage.id for step in steps) == [*range(12)]
    assert not any(step.x in step.passing for step in steps)


def test_a_very_long_pipeline_is_laid_out():
    report = leaking(steps=1).report()
    row = report.stages[0]
    report = replace(report, stages=[replace(row, id=n, inputs=[n - 1]) for n in range(3000)])
    assert [len(diagram.nodes) for diagram in diagrams(report)] == [3000]


def test_a_history_that_starts_far_above_step_0_is_drawn_like_any_other():
    def positions(first_step):
        report = sample("leak")
        steps = [first_step + step for step in report.history.steps]
        steps[-5:] = [steps[-1]] * 5  # the job's exit, which gets a margin
        plot = plots(replace(report, history=replace(report.history, steps=steps)))[0]
        return [x - first_step for x in plot.xs]

    assert positions(100_000) == pytest.approx(positions(1))


def test_such_a_history_keeps_its_ticks_beside_a_forecast():
    job = Job()
    line = job.line(7)
    for step in range(100):
        job.step(holding={line: 2 * step})
    report = job.report(end="limit")
    assert report.forecast.ahead
    steps = [100_000 + step for step in report.history.steps]
    plot = plots(replace(report, history=replace(report.history, steps=steps)))[0]
    assert any(x < plot.xs[-1] for x, _ in plot.x_ticks)
