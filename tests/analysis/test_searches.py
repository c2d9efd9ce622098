"""The trials of a search are repetitions, though their loop is a library's."""

import pytest
from madeup import Job, frame

from tfleak.recording import events as e


def search(trials, kept_mib, unit="trial", planned=None):
    """Return a job whose every trial is a `fit` of 12 steps, and keeps this much."""
    job = Job()
    handler = e.Handler(job.new_id(), frame(20, "study.optimize(objective)"), unit, None, planned)
    line = job.line(7, "kept.append(weights)")
    job.phase = job.new_id()
    job.events += [handler, e.Phase(job.phase, "fit", frame(8), handlers=[handler.id])]
    for trial in range(trials):
        for step in range(12):
            job.epochs += step % 4 == 0
            job.step(holding={line: kept_mib * (trial + 1)})
            job.events.append(e.Handled(handler.id, trial + 1, trial, 0, 0))
    return job


@pytest.mark.parametrize("unit", ["trial", "call"])
def test_a_leak_is_given_for_each_trial(unit):
    [finding] = search(10, 8, unit).report().findings
    assert (finding.verdict, finding.growth.per) == ("leak", unit)
    assert finding.growth.bytes == pytest.approx(8 << 20, rel=0.05)


@pytest.mark.parametrize("trials", [1, 2])
def test_one_or_two_trials_are_not_called_healthy(trials):
    report = search(trials, 0).report()
    assert report.verdict == "inconclusive"
    assert f"train.py:20 began only {trials} trial" in report.headline


def test_a_short_search_says_that_a_leak_between_trials_may_not_have_shown():
    report = search(4, 0).report()
    assert report.verdict == "healthy"
    assert any("per trial, run at least 6 trials" in str(remark) for remark in report.details)


def test_the_forecast_runs_to_the_last_planned_trial():
    report = search(10, 100, planned=1000).report(end="limit", exit_code=143)
    assert report.forecast.fits is False
