"""A job that makes no steps is called stuck only if it is."""

import pytest
from support import JOBS, line_of, slow, watch

JOB = "pauses.py"


def report_of(folder, job, *options):
    report = watch(folder, *options, JOB, job, cwd=JOBS).report
    assert not [note for note in report["notes"] if "tfleak failed" in note]
    return report


@pytest.mark.parametrize(
    ("job", "marker"),
    [
        ("sleeps", "sleeps"),
        ("same_object", "same object"),
        ("nested", "nested"),
        slow("calls_a_helper", "helper"),
        slow("slow_rounds", "slow rounds"),
    ],
)
def test_a_leaking_loop_with_no_counter_is_a_leak(tmp_path, job, marker):
    report = report_of(tmp_path, job)
    assert (report["verdict"], report["stall"]) == ("leak", None)
    assert report["findings"][0]["line"] == line_of(JOB, marker)


def test_a_leaking_while_loop_is_a_leak_without_the_ledger(tmp_path):
    report = report_of(tmp_path, "sleeps", "--no-ledger")
    assert (report["verdict"], report["stall"]) == ("leak", None)


def test_a_loop_with_no_counter_that_keeps_nothing_is_healthy(tmp_path):
    report = report_of(tmp_path, "keeps_nothing")
    assert (report["verdict"], report["stall"]) == ("healthy", None)


@pytest.mark.parametrize("job", ["polls", "waits_beside_a_busy_thread", slow("spins")])
def test_a_job_that_waits_for_ever_is_stuck(tmp_path, job):
    report = report_of(tmp_path, job)
    assert report["verdict"] == "inconclusive"
    assert f"in {job}" in " ".join(report["stall"]["threads"][0]["stack"])


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("job", "words"), [("traces", "tracing a function"), slow("compiles", "XLA compilation")]
)
def test_tracing_and_compiling_are_work(tmp_path, job, words):
    report = report_of(tmp_path, job)
    assert (report["verdict"], report["stall"]) == ("inconclusive", None)
    [sentence] = [detail for detail in report["details"] if words in detail]
    assert f"{JOB}:{line_of(JOB, job)}" in sentence
