"""Where real jobs are forecast to end. tests/resolve has quicker tests of more kinds of loop."""

import pytest
from support import JOBS, MIB, line_of, script, slow, watch, watch_job


def forecast(folder, loop, *options, python=None):
    watched = watch_job(
        folder, "loops.py", "--max-steps", "40", *options, arguments=[loop], python=python
    )
    return watched.report["forecast"], watched.report["run"]["peak_host_bytes"]


@pytest.mark.parametrize(
    ("loop", "version"),
    [
        ("stepped_range", "3.7"),
        slow("nested", "3.8"),
        ("nested", "3.14"),
        ("through_a_call", "3.10"),
        ("by_key", "3.12"),
        slow("counted", "3.7"),
        ("counted", "3.13"),
        ("broken_off", "3.9"),
        slow("listed", None),
        slow("with_a_bar", None),
        slow("bar_over_a_generator", None),
        ("unknown_inside", None),
        ("other_branch", None),
    ],
)
def test_a_loops_end_is_read_from_the_jobs_own_values(tmp_path, bare_python, loop, version):
    said, so_far = forecast(tmp_path, loop, python=version and bare_python(version))
    is_timed = loop == "unknown_inside"  # the length of its rounds comes from a timer
    assert said["planned_steps"] == pytest.approx(200, abs=30 if is_timed else 4)
    assert said["peak_host_bytes"] == pytest.approx(
        so_far + 160 * MIB, rel=0.2 if is_timed else 0.1
    )
    assert said["fits"] is True


@pytest.mark.parametrize("loop", ["endless", "touchy"])
def test_with_no_known_end_it_says_when_the_limit_is_reached(tmp_path, loop):
    said, so_far = forecast(tmp_path, loop, "--limit", "2G")
    assert (said["fits"], said["peak_host_bytes"], said["planned_steps"]) == (None, None, None)
    assert said["limit_reached_at_step"] == pytest.approx(40 + 2048 - so_far / MIB, rel=0.1)
    assert "near step" in said["summary"]


def test_work_that_has_not_begun_keeps_it_from_saying_that_the_job_fits(tmp_path):
    said, _ = forecast(tmp_path, "before_more")
    assert said["fits"] is None
    assert f"`fit` at loops.py:{line_of('loops.py', 'fit')} has not run yet" in said["summary"]


PERIODIC = """
import time, tfleak

class Trainer:
    done = 0

    def step(self, every=50):
        time.sleep(0.005)
        tfleak.step()
        self.done += 1
        if self.done % every == 0:
            self.snapshot = bytearray(1000)

trainer = Trainer()
for step in range(10000):
    trainer.step()
    if step % 5000 == 4999:
        print("half way")
"""


@pytest.mark.parametrize("version", ["3.7", slow("3.9"), "3.14"])
def test_a_helpers_periodic_work_is_pending_until_it_has_run(tmp_path, bare_python, version):
    options = ("--python", bare_python(version), script(tmp_path, PERIODIC))
    before = watch(tmp_path / "before", "--max-steps", "40", *options).report["forecast"]
    assert (before["fits"], [work["line"] for work in before["pending"]]) == (None, [12])
    after = watch(tmp_path / "after", "--max-steps", "70", *options).report["forecast"]
    assert (after["fits"], after["pending"]) == (True, [])


def forecast_of_fit(folder, variant, steps, limit, python=None):
    options = ("--max-steps", steps, "--limit", limit)
    name = "fit_with_callbacks.py"
    return watch_job(folder, name, *options, arguments=[variant], python=python).report["forecast"]


@pytest.mark.tensorflow
@pytest.mark.parametrize("version", [None, slow("2.15"), slow("2.4")])
def test_validation_checkpoints_and_callbacks_are_pending_until_they_have_run(
    tmp_path, python_for, version
):
    python = version and python_for(version)
    before = forecast_of_fit(tmp_path / "before", "periodic", 50, "64G", python)
    fit, samples = (line_of("fit_with_callbacks.py", marker) for marker in ("fit", "samples"))
    assert before["fits"] is None
    assert sorted(work["reason"] for work in before["pending"]) == [
        f"`predict` at fit_with_callbacks.py:{samples} has not run yet",
        f"the checkpoint at fit_with_callbacks.py:{fit} has not run yet",
        f"validation in `fit` at fit_with_callbacks.py:{fit} has not run yet",
    ]
    after = forecast_of_fit(tmp_path / "after", "periodic", 130, "64G", python)
    assert (after["fits"], after["pending"]) == (True, [])


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("variant", "limit", "fits", "can_end_early"),
    [
        ("early_stopping", "4G", None, True),
        slow("early_stopping", "1G", False, True),  # within its patience
        slow("own_stopping", "4G", None, True),
        slow("stops_on_nan", "4G", False, False),
    ],
)
def test_a_fit_that_can_end_early(tmp_path, variant, limit, fits, can_end_early):
    said = forecast_of_fit(tmp_path, variant, 90, limit)
    assert (said["fits"], said["can_end_early"]) == (fits, can_end_early)
    assert "is reached near" in said["summary"]


def test_another_machines_limit_and_a_gate_on_the_forecast(tmp_path):
    options = ("--max-steps", "40", "--limit", "150M", "--fail-over")
    over = watch(tmp_path / "over", *options, "150M", "loops.py", "nested", cwd=JOBS)
    assert over.done.returncode == 10
    assert "the forecast peak is" in over.done.stderr
    assert over.report["forecast"]["fits"] is False
    assert over.report["run"]["limit_source"] == "--limit"
    under = watch(tmp_path / "under", *options, "1G", "loops.py", "nested", cwd=JOBS)
    assert under.done.returncode == 0
