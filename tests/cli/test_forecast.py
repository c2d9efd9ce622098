import json

import pytest
from support import JOBS, MIB, line_of, script, tfleak, watch_job

from tfleak.experiments.forecast import seconds_to_watch_for_pending_work
from tfleak.report import Forecast, PendingWork

NO_BATCHES = """
import time, tfleak
for step in range(10**6):
    time.sleep(0.001)
    tfleak.step()
"""


def test_it_stops_by_itself_once_the_range_is_tight(tmp_path):
    done = tfleak("forecast", "-o", tmp_path / "out", script(tmp_path, NO_BATCHES))
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert done.returncode == 0
    assert report["run"]["seconds"] < 60
    assert (report["forecast"]["planned_steps"], report["forecast"]["fits"]) == (10**6, True)
    assert "has no `batch` stage" in done.stderr


TIMED_WORK = """
import time, tfleak
last = time.time()
for step in range(10**9):
    time.sleep(0.001)
    tfleak.step()
    if time.time() - last > {seconds}:
        bytearray(1000)
        last = time.time()
"""


@pytest.mark.parametrize(("seconds", "fits"), [(12, True), (3600, None)])
def test_it_waits_for_pending_work_only_if_that_is_near(tmp_path, seconds, fits):
    job = script(tmp_path, TIMED_WORK.format(seconds=seconds))
    assert tfleak("forecast", "-o", tmp_path / "out", job).returncode == 0
    forecast = json.loads((tmp_path / "out/report.json").read_text())["forecast"]
    assert (forecast["fits"], len(forecast["pending"])) == (fits, 0 if fits else 1)


@pytest.mark.parametrize(
    ("due", "fits", "longest"), [(100, None, 120), (115, None, 0), (None, None, 60), (5, False, 0)]
)
def test_how_long_a_look_may_last_for_pending_work(due, fits, longest):
    work = PendingWork(reason="", file="train.py", line=1, due_in_seconds=due)
    assert (
        seconds_to_watch_for_pending_work(Forecast(summary="", fits=fits, pending=[work]), 10)
        == longest
    )


@pytest.mark.tensorflow
def test_the_largest_batch_for_fit(tmp_path):
    out = tmp_path / "out"
    done = tfleak(
        "forecast", "--yes", "--limit", "1200M", "-o", out, "batch_sizes.py", "fit", cwd=JOBS
    )
    assert done.returncode == 0, done.stderr
    forecast = json.loads((out / "report.json").read_text())["forecast"]
    [own] = [row["peak_host_bytes"] for row in forecast["batches"] if row["batch_size"] == 40]
    assert 0.85 * 1200 <= own / MIB - 40 + forecast["largest_batch"] <= 1200
    assert forecast["planned_steps"] == 150_000
    assert f"`fit` at batch_sizes.py:{line_of('batch_sizes.py', 'fit')}" in done.stderr
    assert f"batch that fits is {forecast['largest_batch']}," in (out / "report.md").read_text()


@pytest.mark.tensorflow
def test_keras_2_is_given_another_batch_size_and_its_plan_is_read(tmp_path, python_for):
    change = f"fit@batch_sizes.py:{line_of('batch_sizes.py', 'fit')}=20"
    options = ("--max-steps", "20", "--try", change)
    watched = watch_job(
        tmp_path, "batch_sizes.py", *options, python=python_for("2.15"), arguments=["fit"]
    )
    assert watched.report["forecast"]["planned_steps"] == 300_000


@pytest.mark.tensorflow
def test_nothing_is_run_again_without_leave(tmp_path):
    text = "import tensorflow as tf\nfor _ in tf.data.Dataset.range(80).batch(4): pass"
    done = tfleak("forecast", "-o", tmp_path / "out", script(tmp_path, text), input="")
    assert done.returncode == 0
    assert "`batch` at " in done.stderr
    assert "Give --yes" in done.stderr
    assert not list((tmp_path / "out").glob("batch-*"))
