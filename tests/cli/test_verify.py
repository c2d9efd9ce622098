"""tfleak verify and --try, on real reruns."""

import json
import os
import pty
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import JOBS, MIB, line_of, script, slow, tfleak, watch, watch_job

from tfleak.agent.trials import changes

GARBAGE = """
import gc, time, tfleak
gc.set_threshold(10**7)
open("runs", "a").write("x")
for _ in range(60):
    tfleak.step()
    cycle = [b"x" * (3 << 20)]
    cycle.append(cycle)
    time.sleep(0.005)
"""


@pytest.fixture
def recorded(tmp_path):
    watched = watch(tmp_path, script(tmp_path, GARBAGE).name, cwd=tmp_path)
    assert watched.first["kind"] == "garbage-cycles"
    return watched


def runs(folder):
    return len((folder / "runs").read_text())


def outcomes(watched):
    return {trial["change"]: trial["outcome"] for trial in watched.report["trials"]}


def test_each_folk_remedy_is_judged_and_added_to_the_report(recorded, tmp_path):
    done = tfleak("verify", "--yes", recorded.folder, cwd="/")
    assert done.returncode == 0, done.stderr
    found = outcomes(recorded)
    assert (found["gc"], found["malloc-trim"], found["arena-max=2"]) == (
        "helps",
        *["no effect"] * 2,
    )
    assert found["clear-session"] == "not tried"
    assert {found["tcmalloc"], found["jemalloc"]} <= {"no effect", "not tried"}
    assert "gc.collect(): peak" in done.stdout
    recommended = [trial for trial in recorded.report["trials"] if "recommends" in trial["text"]]
    assert [trial["change"] for trial in recommended] == ["gc"]
    assert "Tried with tfleak verify" in (recorded.folder / "report.md").read_text()
    assert (
        json.loads(tfleak("report", recorded.folder, "--format", "json").stdout) == recorded.report
    )
    assert (tmp_path / "job.py").read_text() == GARBAGE


def test_it_runs_nothing_without_consent(recorded, tmp_path):
    unasked = tfleak("verify", recorded.folder, input="y\n")
    assert (unasked.returncode, "--yes" in unasked.stderr) == (2, True)
    assert "overwriting checkpoints" in unasked.stderr
    for answer, code, count in (b"n\n", 1, 1), (b"y\n", 0, 3):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        assert tfleak("verify", "--try", "gc", recorded.folder, stdin=theirs).returncode == code
        assert runs(tmp_path) == count
        os.close(ours), os.close(theirs)


def test_a_copy_of_a_recording_is_never_run(recorded, tmp_path):
    shutil.copytree(recorded.folder, tmp_path / "received")
    done = tfleak("verify", "--yes", tmp_path / "received")
    assert (done.returncode, "not recorded here by you" in done.stderr) == (2, True)
    assert runs(tmp_path) == 1


def test_a_change_that_breaks_the_job_is_said_to(tmp_path):
    job = GARBAGE + "import os\nassert 'MALLOC_ARENA_MAX' not in os.environ\n"
    watched = watch(tmp_path, script(tmp_path, job), cwd=tmp_path)
    done = tfleak("verify", "--yes", "--try", "arena-max", watched.folder)
    assert "Broke the run. The job stopped with AssertionError" in done.stdout


def test_a_job_that_fails_unchanged_is_not_compared(recorded, tmp_path):
    (tmp_path / "job.py").write_text("raise SystemExit(3)")
    done = tfleak("verify", "--yes", recorded.folder)
    assert (done.returncode, "failed with nothing changed" in done.stderr) == (2, True)


def test_a_remedy_that_the_job_applies_is_left_out(tmp_path):
    watched = watch_job(
        tmp_path, "keepers.py", arguments=["two_faults"], env={"MALLOC_ARENA_MAX": "4"}
    )
    assert watched.report["remedies"] == ["arena-max", "gc"]
    asked = tfleak("verify", watched.folder).stderr
    assert "malloc_trim" in asked and "gc.collect" not in asked and "ARENA" not in asked


@pytest.mark.tensorflow
def test_the_printed_fix_is_the_one_that_is_tried_and_confirmed(tmp_path):
    watched = watch_job(tmp_path, "stages_to_change.py")
    assert "`shuffle(100)`" in watched.first["fix"]
    change = f"shuffle@stages_to_change.py:{line_of('stages_to_change.py', 'shuffle')}=100"
    assert changes.parse(change).in_words in tfleak("verify", watched.folder).stderr
    said = " ".join(tfleak("verify", "-y", "--try", change, watched.folder).stdout.split())
    assert "Confirmed. The report recommends this fix, but it can change results." in said
    [trial] = watched.report["trials"]
    assert trial["before_bytes"] - trial["after_bytes"] == pytest.approx(75 * MIB, rel=0.25)


@pytest.mark.tensorflow
@pytest.mark.parametrize("version", [slow("newest"), "2.15"])
def test_try_changes_only_the_stage_at_that_line(tmp_path, python_for, version):
    other = f"shuffle@{JOBS}/stages_to_change.py:{line_of('stages_to_change.py', 'other')}=off"
    tried = ["--try", other, "--try", "cache@stages_to_change.py:1=off", "--try", "clear-session"]
    watched = watch_job(tmp_path, "stages_to_change.py", *tried, python=python_for(version))
    assert watched.done.stdout == f"{sum(range(500))} [0, 1, 2, 3, 4]\n"
    assert watched.first["held_bytes"] == pytest.approx(100 * MIB, rel=0.05)
    assert [change["applied"] for change in watched.report["run"]["changes"]] == [True, False, True]
    assert "never took effect" in watched.done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("faster", "not a change"),
        ("shuffle@train.py=3", "not a change"),
        ("shuffle@train.py:3=0", "above zero"),
        ("map@train.py:3=off", "cannot be bypassed"),
        ("cache@train.py:3=5", "cannot be capped"),
        ("arena-max=two", "whole number"),
    ],
)
def test_a_bad_change_is_refused_before_anything_runs(tmp_path, text, words):
    watched = watch(tmp_path, "--try", text, script(tmp_path, "print(1)"))
    assert (watched.done.returncode, words in watched.done.stderr) == (2, True)
    assert not watched.folder.exists()


@given(st.text(min_size=1), st.integers(0, 10**6), st.none() | st.integers(1, 10**9))
def test_a_change_reads_back_whatever_the_file_is_called(file, line, value):
    change = changes.Change("shuffle", value, file, line)
    assert changes.parse(str(change)) == change
