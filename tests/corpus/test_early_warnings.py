"""What the first part of a real recording gives: early warnings, and memory requests."""

import archives
import pytest
from stopping import running_at, stopped_at
from support import MIB, slow
from test_forecasts import TRUE_PEAKS
from test_labels import TABLES

from tfleak.analysis import Analysis, find_alarm, report_for_run
from tfleak.render.brief import MAX_VERDICT_BYTES, alarm_lines, render_verdict

SHARES = (0.3, 0.6, 0.95)
# With a tenth to spare, these look like leaks for two to five seconds, and then stop by surprise.
STOP_BY_SURPRISE = {"peak_backlog", "peak_taped_solver", "plain_larger_than_memory"}


def fresh(name):
    return archives.recording_from(archives.streams_of(name))


def alarms(name, limit=None, gpu_limit=None, max_memory=None, shares=SHARES):
    recording = fresh(name)
    recording.launch.given_limit_bytes = limit and round(limit)
    recording.launch.given_gpu_limit_bytes = gpu_limit
    found = []
    for share in shares:
        report = report_for_run(Analysis(running_at(recording, share)).diagnosis)
        found.append(find_alarm(report, recording.launch.limit_bytes, max_memory))
    return [alarm for alarm in found if alarm]


@pytest.mark.parametrize(
    "name", [name for name in archives.NAMES if TABLES[name]["verdict"] != "leak"]
)
@pytest.mark.parametrize("share", [slow(0.3), 0.6, slow(0.95)])
def test_a_job_without_a_leak_gets_no_warning_under_a_limit_that_it_fits(name, share):
    report = archives.report_of(name)
    peak = report.forecast.peak_host_bytes or report.run.peak_host_bytes
    spare = 2.5 if name in STOP_BY_SURPRISE else 1.1
    assert alarms(name, limit=spare * peak, shares=[share]) == []


def test_a_leak_is_told_only_if_it_will_not_fit():
    name = "epoch_callback"
    peak_so_far = archives.report_of(f"forecast_{name}").run.peak_host_bytes
    assert alarms(f"forecast_{name}", limit=1.1 * TRUE_PEAKS[name] * MIB) == []
    alarm = alarms(f"forecast_{name}", limit=1.1 * peak_so_far)[0]
    when, line, _ = alarm_lines(alarm)
    assert "limit in about" in when
    assert when.endswith("before it ends.")
    assert TABLES[f"forecast_{name}"]["line"] in line


def test_a_leak_on_a_gpu_is_judged_against_the_gpus_limit():
    assert alarms("simulated_gpu_mirrored") == []
    alarm = alarms("simulated_gpu_mirrored", gpu_limit=300 * MIB)[0]
    assert "the 300 MiB limit of GPU" in alarm_lines(alarm)[0]


def test_max_memory_is_a_limit_too():
    report = archives.report_of("forecast_epoch_callback")
    lasting = report.run.peak_host_bytes - report.memory.peak.files
    alarm = alarms("forecast_epoch_callback", max_memory=lasting + 100 * MIB)[0]
    assert "of --max-memory in about" in alarm_lines(alarm)[0]


@pytest.mark.parametrize("name", TRUE_PEAKS)
def test_a_request_covers_the_peak_of_the_whole_job_without_much_waste(name):
    request = report_for_run(Analysis(fresh(f"forecast_{name}")).diagnosis).forecast.request
    if name in ("cleared_each_epoch", "embeddings_joined"):  # an epoch, and a call, were not seen
        assert request is None
    else:
        assert 1.1 < request.bytes / MIB / TRUE_PEAKS[name] < 1.7


@pytest.mark.parametrize(
    "name", ["attached", "attached_ring", "killed_late", "killed_at_once", "killed_while_filling"]
)
def test_there_is_no_request_for_growth_without_a_known_end(name):
    report = report_for_run(Analysis(fresh(name)).diagnosis)
    assert report.forecast.request is None
    assert not any("--mem" in str(detail) for detail in report.details)


def test_there_is_no_request_while_the_verdict_is_open():
    recording = stopped_at(fresh("tf1.15_reinit_rebuild"), 0.3)
    assert report_for_run(Analysis(recording).diagnosis).forecast.request is None


def test_a_verdict_comes_first_and_fits_a_termination_message():
    report = archives.report_of("two_faults")
    text = render_verdict(report, "\N{CJK UNIFIED IDEOGRAPH-6F22}" * 5000)
    assert text.decode().startswith(f"LEAK  {report.headline}\n")
    assert len(text) <= MAX_VERDICT_BYTES
    assert all(finding.source in text.decode() for finding in report.findings)
