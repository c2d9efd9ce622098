"""The figures that are published agree with the reports of real runs."""

from dataclasses import replace

import archives
import pytest
from published import status
from support import MIB

from tfleak.recording.events import GpuSample
from tfleak.render.wording import band_label
from tfleak.report import Band, HolderRow
from tfleak.session.metrics.figures import MAX_NAMES, OTHER_HOLDERS, Tracker


def with_one_band(report, **fields):
    band = replace(report.history.bands[0], **fields)
    return replace(
        report, findings=[], last_holders=[], history=replace(report.history, bands=[band])
    )


@pytest.mark.parametrize(
    "name", ["patchable_history", "cache_still_filling", "workers_fork", "notebook"]
)
def test_holders_have_the_names_of_the_reports_chart_and_their_sizes_before_the_exit(name):
    report = archives.report_of(name)
    figures = Tracker().at_end(report)
    bands = [band for band in report.history.bands if band.file]
    assert set(figures.holders) == {band_label(band, report.history) for band in bands}
    assert max(figures.holders.values()) > 0.8 * report.findings[0].held_bytes
    assert sum(figures.holders.values()) + sum(figures.other_parts.values()) == figures.ram
    assert next(iter(figures.findings.values())) == report.findings[0].held_bytes


def test_a_line_in_processes_that_the_chart_leaves_out_has_the_bytes_of_them_all():
    report = archives.report_of("patchable_history")
    alone = Tracker().at_end(report)
    band = report.history.bands[0]
    name = band_label(band, report.history)
    peers = Band(part="other_processes", bytes=[900 * MIB] * len(band.bytes))
    rows = [
        HolderRow(file=band.file, line=line, source=None, stage=None, pid=1, bytes=size)
        for line, size in ((band.line, alone.holders[name] + 500 * MIB), (9999, 100 * MIB))
    ]
    history = replace(report.history, bands=[band, peers])
    figures = Tracker().at_end(replace(report, history=history, last_holders=rows))
    assert figures.holders == {name: rows[0].bytes, f"{band.file}:9999": 100 * MIB}
    assert figures.other_parts == {"other_processes": 300 * MIB}


def test_a_holder_follows_the_polls_between_two_reports():
    report = with_one_band(
        archives.report_of("cache_still_filling"), stage="cache", file="data/load.py", line=7
    )
    tracker = Tracker()

    def held(*polled):
        return tracker.at_poll(status(holders=polled), report, None).holders

    [reported] = held((100 * MIB, "cache at load.py:7")).values()
    later = held((130 * MIB, "cache at load.py:7"), (MIB, "load.py:9  key = 'not redacted'"))
    assert later == {"cache at data/load.py:7": reported + 30 * MIB}
    assert held() == {"cache at data/load.py:7": reported}


def test_a_holders_peak_does_not_fall_when_the_holder_does():
    report = with_one_band(
        archives.report_of("cache_still_filling"), stage=None, file="a.py", line=7
    )
    tracker = Tracker()

    def poll(mebibytes, latest):
        return tracker.at_poll(status(holders=[(mebibytes * MIB, "a.py:7")]), latest, None)

    poll(100, report)
    highest = poll(5000, report).holders
    assert poll(100, report).holder_peaks == highest
    assert poll(100, replace(report)).holder_peaks == highest


def test_a_run_has_a_bounded_number_of_names():
    report, tracker, names = archives.report_of("patchable_history"), Tracker(), set()
    for line in range(1, 3 * MAX_NAMES):
        names.update(tracker.at_poll(status(), with_one_band(report, line=line), None).holders)
    assert len(names) == MAX_NAMES + 1
    assert OTHER_HOLDERS in names


def test_the_given_limit_replaces_the_machines_and_steps_never_fall():
    tracker = Tracker(given_limit=64 << 30)
    tracker.at_poll(status(steps=9), None, 100.0)
    figures = tracker.at_poll(status(steps=0), None, 90.0)
    assert (figures.limit, figures.steps, figures.seconds_to_limit) == (64 << 30, 9, 90.0)
    last = tracker.at_end(None)
    assert (last.is_running, last.seconds_to_limit, last.ram) == (False, None, figures.ram)


def test_a_gpu_has_the_reports_live_bytes_and_the_drivers_latest_reading():
    report = archives.report_of("simulated_gpu_leak")
    [row] = report.gpus
    polled = status(gpus=[GpuSample(0, 1, row.index, 900 * MIB, None)])
    [(name, gpu)] = Tracker().at_poll(polled, report, None).gpus.items()
    assert (name, gpu.used, gpu.job, gpu.total) == ("0", 900 * MIB, None, row.total_bytes)
    assert gpu.live > 0.8 * report.findings[0].held_bytes

    unused = replace(row, tensorflow_name=None, peak_process_bytes=None, visible=False)
    assert Tracker().at_poll(polled, replace(report, gpus=[unused]), None).gpus == {}
