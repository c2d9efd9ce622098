"""Forecasts from real recordings, against the peaks that the same jobs reach when run whole."""

import copy

import archives
import pytest
from support import MIB

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.events import Launch

# In MiB, from benchmarks/forecast_errors.py.
TRUE_PEAKS = {
    "cleared_each_epoch": 1398,
    "concatenated_history": 1824,
    "embeddings_joined": 2160,
    "epoch_callback": 1704,
    "filtered_lines": 1675,
    "folds": 1861,
    "growing_snapshots": 1897,
    "preallocated_features": 1675,
    "predict_without_a_pool": 1675,
    "predicted_features": 2199,
    "replay_buffer": 1624,
    "retraced_lengths": 2688,
    "tf2.15_predict": 1942,
    "validation_records": 2369,
}


def forecast_of(name, limit_mib=None, gpu_limit_mib=None):
    recording = copy.deepcopy(archives.load(name))
    for stream in recording.streams:
        for launch in (event for event in stream.events if isinstance(event, Launch)):
            launch.given_limit_bytes = limit_mib and round(limit_mib * MIB)
            launch.given_gpu_limit_bytes = gpu_limit_mib and round(gpu_limit_mib * MIB)
    return diagnose(recording).forecast


@pytest.mark.parametrize(("name", "truth"), TRUE_PEAKS.items())
def test_a_tenth_of_the_job_gives_its_peak(name, truth):
    forecast = forecast_of(f"forecast_{name}")
    assert forecast.peak_host_bytes == pytest.approx(truth * MIB, rel=0.1)
    assert forecast.low_bytes <= truth * MIB <= forecast.high_bytes


@pytest.mark.parametrize(("limit", "fits"), [(1500, False), (1750, None), (2500, True)])
def test_it_fits_only_if_the_whole_range_does(limit, fits):
    forecast = forecast_of("forecast_epoch_callback", limit)
    assert (forecast.fits, forecast.limit_bytes) == (fits, limit * MIB)
    assert fits is not False or "near epoch" in forecast.summary


def test_the_chart_goes_on_to_the_planned_end():
    forecast = forecast_of("forecast_replay_buffer")
    assert forecast.ahead[-1].step == forecast.planned_steps == 4000
    assert forecast.ahead[-1].bytes == forecast.peak_host_bytes


@pytest.mark.parametrize("name", archives.NAMES)
def test_a_range_is_in_order_and_never_below_what_was_measured(name):
    report = diagnose(archives.load(name))
    forecast = report.forecast
    if forecast.peak_host_bytes:
        assert report.run.peak_host_bytes <= forecast.peak_host_bytes
        assert forecast.low_bytes <= forecast.peak_host_bytes <= forecast.high_bytes
    if (report.run.end, report.run.exit_code) == ("exited", 0):
        assert forecast.fits is not False
    if report.run.end == "oom-killed":
        assert forecast.fits is False


def test_a_gpus_pool_is_judged_against_another_cards():
    live = forecast_of("simulated_gpu_resnet").peak_gpu_bytes / MIB
    answers = [forecast_of("simulated_gpu_resnet", None, live * k) for k in (0.9, 1.1, 1.5)]
    assert [answer.fits for answer in answers] == [False, None, True]
    assert {answer.gpu_method for answer in answers} == {"measured"}


def test_from_a_cpu_it_is_an_estimate_with_a_wide_range():
    forecast = forecast_of("captured", None, 64 << 10)
    assert forecast.gpu_method == "estimated" and "estimated from a CPU" in forecast.gpu_summary
    assert forecast.gpu_high_bytes >= 1.5 * forecast.peak_gpu_bytes >= 2.25 * forecast.gpu_low_bytes
    assert any("simulated GPU" in assumption for assumption in forecast.assumptions)
