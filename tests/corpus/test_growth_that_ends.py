"""Growth that must end is not carried on for ever, and real leaks beside it still are."""

import copy
from dataclasses import replace

import archives
import pytest
from support import MIB

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.events import Sample

RING = 400 * MIB


@pytest.mark.parametrize(
    "name", ["attached_ring", "attached_shared_ring", "injected_preallocated_ring"]
)
def test_a_ring_that_was_mapped_earlier_never_reaches_the_limit(name):
    report = archives.report_of(name)
    forecast = report.forecast
    assert (forecast.fits, forecast.limit_reached_in_seconds) == (None, None)
    assert forecast.high_bytes < report.run.peak_host_bytes + 2 * RING


@pytest.mark.parametrize(
    ("name", "mib_per_second"),
    [
        ("attached_ring_beside_a_leak", 5),
        ("injected_ring_beside_a_leak", 5),
        ("attached_leak_in_a_thread", 2.9),
        ("attached_leak_of_shared_mappings", 10),
    ],
)
def test_a_leak_under_attach_reaches_the_limit_at_its_own_rate(name, mib_per_second):
    report = archives.report_of(name)
    seconds = report.run.limit_bytes / MIB / mib_per_second
    assert report.forecast.limit_reached_in_seconds == pytest.approx(seconds, rel=0.2)


@pytest.mark.parametrize("name", ["recycled_loaders", "recycled_tasks"])
def test_workers_that_are_replaced_grow_no_further(name):
    report = archives.report_of(name)
    forecast = report.forecast
    assert (forecast.fits, forecast.limit_reached_in_seconds) == (True, None)
    assert forecast.high_bytes < report.run.peak_host_bytes + 250 * MIB
    assert any("when its worker is replaced" in text for text in forecast.assumptions)


def workers_of(recording):
    """Return the streams of the processes that kept anything, oldest first."""
    workers = [
        stream
        for stream in recording.agents
        if any((sample.line_bytes or 0) > 8 * MIB for sample in stream.all(Sample))
    ]
    return sorted(workers, key=lambda stream: stream.opened.time)


def without(recording, dropped):
    streams = [
        stream for stream in recording.streams if all(stream is not gone for gone in dropped)
    ]
    return replace(recording, streams=streams)


def test_workers_that_nothing_replaces_are_forecast_to_reach_the_limit():
    recording = copy.deepcopy(archives.load("recycled_tasks"))
    forecast = diagnose(without(recording, workers_of(recording)[2:])).forecast
    assert forecast.fits is None and forecast.limit_reached_in_seconds


def test_one_replacement_may_be_an_accident():
    recording = copy.deepcopy(archives.load("recycled_tasks"))
    _, second, _, *later = workers_of(recording)
    forecast = diagnose(without(recording, [second, *later])).forecast
    assert forecast.fits is None and "only one was seen to be replaced" in forecast.summary


def test_the_overhead_of_a_cache_ends_with_the_cache():
    """Its bookkeeping is about as large as its data. The loop goes on for 99 more epochs."""
    report = archives.report_of("cache_of_tiny_elements")
    [cache] = report.findings
    assert report.forecast.high_bytes < report.run.peak_host_bytes + 4 * cache.ceiling_bytes
    assert any("with TensorFlow's bookkeeping" in text for text in report.forecast.assumptions)
