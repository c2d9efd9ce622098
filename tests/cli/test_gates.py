"""A gate passes only what it could judge."""

import resource
from textwrap import dedent

import pytest
from support import script, slow, tfleak, watch

from tfleak.session import reports

LEVEL = """
import glob, shutil, time, tfleak
for step in range(30):
    tfleak.step()
    time.sleep(0.01)
"""
ENDLESS = """
import os, signal, sys, time, tfleak
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
kept = []
while True:
    tfleak.step()
    kept.append(b"x" * (1 << 20))
    time.sleep(0.01)
    if len(kept) == 60:
        os.kill(os.getppid(), signal.SIGTERM)
"""
GATES = [("--fail-on", "leak"), ("--fail-over", "10G")]


@pytest.mark.parametrize("gate", GATES)
def test_a_run_without_a_report_fails(tmp_path, gate):
    path = script(tmp_path, LEVEL + "shutil.rmtree('out')")
    done = watch(tmp_path, *gate, path, cwd=tmp_path).done
    assert done.returncode == 10
    assert f"{gate[0]} cannot judge this run: there is no report." in done.stderr


@pytest.mark.parametrize("gate", GATES)
def test_a_recording_that_a_full_disk_cut_short_fails(tmp_path, gate):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    done = watch(tmp_path, *gate, script(tmp_path, LEVEL), env=env, preexec_fn=small_files).done
    assert done.returncode == 10
    assert "cannot judge this run: the recording stops early" in done.stderr


def test_a_job_that_was_never_watched_fails_run_and_compare(tmp_path):
    path = script(tmp_path, "print('done')")
    unwatched = watch(tmp_path / "a", "--fail-on", "leak", "--", "python", "-I", path)
    assert unwatched.done.returncode == 10
    assert "cannot judge this run: no Python process" in unwatched.done.stderr

    short = watch(tmp_path / "b", "--fail-on", "leak", "--fail-over", "10G", path)
    assert (short.done.returncode, short.report["verdict"]) == (0, "inconclusive")

    compared = tfleak("compare", short.folder, unwatched.folder, "--fail-on", "new")
    assert compared.returncode == 10 and "--fail-on cannot judge" in compared.stderr
    assert tfleak("compare", short.folder, unwatched.folder).returncode == 0


def test_the_jobs_own_failure_keeps_its_exit_code(tmp_path):
    path = script(tmp_path, LEVEL + "shutil.rmtree('out')\nraise SystemExit(3)")
    assert watch(tmp_path, "--fail-on", "leak", path, cwd=tmp_path).done.returncode == 3


@pytest.mark.parametrize("stop", [("--max-steps", "50"), ()], ids=["by tfleak", "by a signal"])
def test_a_leak_without_an_end_is_over_every_size(tmp_path, stop):
    done = watch(tmp_path, *stop, "--fail-over", "1T", script(tmp_path, ENDLESS)).done
    assert done.returncode == 10
    assert "the job leaks and has no known end" in done.stderr


def test_a_run_that_is_stopped_before_its_peak_is_known_fails(tmp_path):
    path = script(tmp_path, LEVEL)
    early = watch(tmp_path / "early", "--max-steps", "1", "--fail-over", "10G", path).done
    assert early.returncode == 10 and "stopped before its peak was known" in early.stderr
    later = watch(tmp_path / "later", "--max-steps", "28", "--fail-over", "10G", path).done
    assert later.returncode == 0, later.stderr


def test_one_reading_of_the_recording_serves_the_reports_and_the_gates(tmp_path, monkeypatch):
    folder = watch(tmp_path, "--max-steps", "20", script(tmp_path, LEVEL)).folder
    readings = []
    read_recording = reports.read_recording

    def counted_read(path):
        readings.append(path)
        return read_recording(path)

    monkeypatch.setattr(reports, "read_recording", counted_read)
    result = reports.of_ended_run(folder, gate_limit=123 << 20)
    assert len(readings) == 1 and result.gap is None
    assert result.at_gate_limit.forecast.limit_bytes == 123 << 20
    assert result.own.forecast.limit_bytes == result.shared.forecast.limit_bytes != 123 << 20


@pytest.mark.parametrize(("steps", "exit_code"), [(2, 10), (80, 0)])
def test_a_job_that_is_told_to_stop_passes_only_if_it_was_level(tmp_path, steps, exit_code):
    body = f"""
        import os, signal, sys, time, tfleak
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        for step in range(100_000):
            tfleak.step()
            time.sleep(0.01)
            if step == {steps}:
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(600)
        """
    path = script(tmp_path, dedent(body))
    done = watch(tmp_path, "--fail-over", "10G", path).done
    assert done.returncode == exit_code, done.stderr


@pytest.mark.parametrize("limit", [slow("10G"), "50M"])
def test_work_that_has_not_run_fails_whatever_the_limit_is(tmp_path, limit):
    body = """
        import time, tfleak
        data = b"x" * (100 << 20)
        def evaluate():
            return len(b"x" * (2 << 30))
        for step in range(10_000):
            tfleak.step()
            time.sleep(0.01)
            if step % 5000 == 4999:
                evaluate()
        """
    path = script(tmp_path, dedent(body))
    done = watch(tmp_path, "--max-steps", "60", "--limit", limit, "--fail-over", "1G", path).done
    assert done.returncode == 10 and "stopped before its peak was known" in done.stderr


@pytest.mark.parametrize(("afterwards", "exit_code"), [("true", 10), ("python level.py", 0)])
def test_a_job_that_is_left_in_the_background_fails_but_a_helper_does_not(
    tmp_path, afterwards, exit_code
):
    script(tmp_path, LEVEL, "level.py")
    body = """
        import os, time
        time.sleep(1)
        open("ready", "w").close()
        while not os.path.exists("finished"):
            time.sleep(0.1)
        """
    script(tmp_path, dedent(body), "background.py")
    line = "python background.py >/dev/null 2>&1 & until [ -e ready ]; do sleep 0.1; done; "
    try:
        command = ("--", "sh", "-c", line + afterwards)
        done = watch(tmp_path, "--fail-over", "10G", *command, cwd=tmp_path).done
    finally:
        (tmp_path / "finished").touch()
    assert done.returncode == exit_code, done.stderr
    assert ("still running in the background" in done.stderr) == bool(exit_code)


def test_what_a_rare_branch_may_keep_is_judged_against_the_gates_size(tmp_path):
    body = """
        import time, tfleak
        kept = []
        def evaluate():
            kept.append(b"x" * (40 << 20))
        for step in range(2000):
            tfleak.step()
            time.sleep(0.01)
            if step % 100 == 20:
                evaluate()
        """
    options = ("--max-steps", "90", "--limit", "100G", "--fail-over", "300M")
    watched = watch(tmp_path, *options, script(tmp_path, dedent(body)))
    assert watched.report["forecast"]["fits"] is True
    assert watched.done.returncode == 10 and "cannot judge" in watched.done.stderr
