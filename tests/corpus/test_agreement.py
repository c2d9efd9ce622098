"""The forecast must agree with the findings, wherever a real run is stopped."""

import math

import archives
import pytest
from stopping import stopped_at
from support import MIB, slow

from tfleak.analysis.diagnose import diagnose


def grows(finding):
    return finding.still_filling or finding.verdict == "leak"


def check_nothing_grows_only_without_growth(report):
    assumptions = report.forecast.assumptions
    if any(map(grows, report.findings)):
        assert "Nothing grows." not in assumptions
    if any(grows(finding) and finding.device == "host" for finding in report.findings):
        assert "Nothing grows in RAM." not in assumptions


def check_no_ceiling_is_passed(report):
    """The margin is for the allocator's free space, and any overhead that the forecast states."""
    findings, forecast = report.findings, report.forecast
    if not (findings and forecast.peak_host_bytes and report.forecast.ahead):
        return
    if all(finding.ceiling_bytes and finding.verdict == "retained" for finding in findings):
        to_come = sum(finding.ceiling_bytes - finding.held_bytes for finding in findings)
        margin = 4 if any("bookkeeping" in text for text in forecast.assumptions) else 1.2
        assert forecast.peak_host_bytes <= report.run.peak_host_bytes + margin * to_come + 64 * MIB


def check_the_limit_is_reached_by_all_leaks_together(report):
    for leak in report.findings:
        growth = leak.growth
        if not (growth and growth.limit_reached_at and growth.per != "second"):
            continue
        assert growth.total_bytes >= growth.bytes
        room = leak.limit_bytes / growth.total_bytes
        assert growth.limit_reached_at <= 1.35 * room + max(report.run.steps, growth.repetitions)


def check_there_is_one_time_to_the_limit(report):
    said = report.forecast.limit_reached_in_seconds
    times = [
        finding.growth.limit_reached_in_seconds or math.inf
        for finding in report.findings
        if finding.growth and finding.device == "host"
    ]
    if said and times:
        assert any(time == pytest.approx(said, rel=0.02, abs=0.2) for time in times)


@pytest.mark.parametrize("share", [1, 0.8, slow(0.4), slow(0.6)])
@pytest.mark.parametrize("name", archives.NAMES)
def test_the_forecast_agrees_with_the_findings(name, share):
    recording = archives.load(name)
    report = diagnose(recording if share == 1 else stopped_at(recording, share))
    check_nothing_grows_only_without_growth(report)
    check_no_ceiling_is_passed(report)
    check_the_limit_is_reached_by_all_leaks_together(report)
    check_there_is_one_time_to_the_limit(report)


def test_two_leaks_count_together():
    """One keeps 2 MiB a step, and the other 1 MiB."""
    report = diagnose(archives.load("two_faults"))
    steps = (report.run.limit_bytes - report.run.peak_host_bytes) / (3 * MIB)
    assert report.headline.startswith("3 MiB per step in all (2 MiB from the worst leak)")
    for finding in report.findings:
        assert finding.growth.limit_reached_at == pytest.approx(steps, rel=0.05)
    assert report.forecast.limit_reached_at_step == pytest.approx(steps, rel=0.05)


def test_leaks_in_different_loops_do_not_add_up():
    report = diagnose(archives.load("two_phases"))
    assert [round(found.growth.total_bytes / MIB) for found in report.findings] == [2, 1]
