"""A job prints and ends the same with and without tfleak, whatever it looks at."""

import sys

import pytest
from generated_jobs import GREEN_THREADS, LEAK, both_ways, job, seeded_job
from jobs.habits import HABITS
from support import JOBS, ROOT, run, script, slow, watch, watch_job

PYTHONS = [f"3.{minor}" for minor in range(7, 15)]
STARTS_A_WORKER = """
import os, signal, subprocess, sys, time, warnings
if len(sys.argv) == 1:
    sys.exit(subprocess.call([sys.executable, __file__, "worker"]))
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
kept = []
for step in range(70):
    kept.append(bytearray(b"x") * (1 << 20))
    time.sleep(0.02)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(0.2)
print(signal.sigwait({signal.SIGTERM}))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    os.fork() or os._exit(0)
print(caught)
"""
LETS_GO_WHILE_HELD = """
import ctypes, queue, threading, time
from tfleak.agent.python import gil
turns, asked, answered = [], queue.Queue(), queue.Queue()
def work():
    while asked.empty():
        turns.append(time.sleep(0.0001))
    answered.put("answered")
threading.Thread(target=work).start()
pause, missed = ctypes.CDLL(None).usleep, 0
for _ in range(20):
    with gil.pause_other_threads():
        before = len(turns)
        pause(2000), pause(2000)
        missed += len(turns) - before
with gil.pause_other_threads():
    asked.put(None)
    print(missed, answered.get())
"""
RESIZES_BESIDE_TENSORS = """
import threading, time, numpy as np, tensorflow as tf
is_over = False
def load():
    rows = np.zeros((0, 4))
    while not is_over:
        rows.resize((len(rows) % 100 + 1, 4))
    print("loader finished")
loader = threading.Thread(target=load)
loader.start()
kept = []
for x in tf.data.Dataset.range(60).map(lambda i: [tf.fill([1 << 13], i + n) for n in range(32)]):
    kept.extend(x)
    time.sleep(0.02)
is_over = True
"""


def check_unchanged_and_diagnosed(text, folder, python=sys.executable):
    alone, watched, report = both_ways(text, folder, python)
    assert watched == alone
    assert not [note for note in report["notes"] if "tfleak failed" in note]
    return report


def leak_line(text):
    return [line.strip() for line in text.splitlines()].index(LEAK) + 1


@pytest.mark.parametrize(
    ("left_out", "version"),
    [
        *[("slow_tracer", version) for version in ("3.7", "3.11", "3.12")],
        *[slow("slow_tracer", version) for version in ("3.8", "3.9", "3.10", "3.13", "3.14")],
        ("debugger", "3.14"),
        *[slow("debugger", version) for version in PYTHONS[:-1]],
    ],
)
def test_every_habit_on_every_python(tmp_path, bare_python, version, left_out):
    text = job([name for name in HABITS if name not in (left_out, "closing_descriptors")])
    report = check_unchanged_and_diagnosed(text, tmp_path, bare_python(version))
    [finding] = report["findings"]  # so the agent was at work, surveys included
    assert (finding["line"], finding["kept_by"]) == (leak_line(text), "kept")


@pytest.mark.parametrize("version", PYTHONS)
def test_no_thread_runs_when_a_held_job_lets_go_unless_that_lasts(tmp_path, bare_python, version):
    path = script(tmp_path, LETS_GO_WHILE_HELD)
    assert watch(tmp_path, "--python", bare_python(version), path).done.stdout == "0 answered\n"


@pytest.mark.tensorflow
def test_a_thread_resizes_its_array_while_tensors_are_weighed(tmp_path):
    watched = watch(tmp_path, script(tmp_path, RESIZES_BESIDE_TENSORS))
    assert (watched.done.stdout, watched.first["kept_by"]) == ("loader finished\n", "kept")


def test_samples_leave_no_garbage_for_the_jobs_collector(tmp_path):
    text = (
        "import gc, time, tfleak\ngc.disable()\nfound = []\nfor _ in range(40):\n"
        "    tfleak.step(), time.sleep(0.02), found.append(gc.collect())\nprint(sum(found[10:]))\n"
    )
    watched = watch(tmp_path, script(tmp_path, text), cwd=tmp_path)
    assert (watched.done.stdout, watched.report["run"]["steps"]) == ("0\n", 40)


def test_nothing_is_written_to_a_file_that_takes_a_descriptors_number(tmp_path):
    text = job(["closing_descriptors"], first="import time; time.sleep(0.5)")
    check_unchanged_and_diagnosed(text, tmp_path)


@pytest.mark.parametrize("library", GREEN_THREADS)
def test_green_threads(tmp_path, library):
    text = job(["counting_references", "listing_threads"], first=GREEN_THREADS[library])
    report = check_unchanged_and_diagnosed(text, tmp_path)
    # The loop of a greenlet that sleeps is on no thread's stack, so there may be no verdict.
    assert (report["verdict"] != "healthy", report["lines"][0]["line"]) == (True, leak_line(text))


@pytest.mark.parametrize("version", ["3.7", "3.14"])
def test_a_blocked_signal_waits_and_a_fork_finds_no_threads(tmp_path, bare_python, version):
    path, python = script(tmp_path, STARTS_A_WORKER), bare_python(version)
    watched = watch(tmp_path, "--python", python, path)
    assert (watched.done.returncode, watched.done.stdout) == (0, run([python, path]).stdout)
    assert watched.first["line"] == 8


@pytest.mark.parametrize("version", ["3.7", "3.14"])
@pytest.mark.parametrize("error", ["ImportError", "KeyError"])
def test_a_broken_tensorflow_warns_and_fails_as_it_did(tmp_path, bare_python, version, error):
    broken = f"import warnings\nwarnings.warn('old', stacklevel=2)\nraise {error}\n"
    (tmp_path / "tensorflow.py").write_text(broken)
    path, python = script(tmp_path, "import tensorflow"), bare_python(version)
    alone = run([python, path]).stderr
    assert "UserWarning" in alone
    assert watch(tmp_path, "--python", python, path).done.stderr.startswith(alone)


@pytest.mark.tensorflow
@pytest.mark.parametrize("seed", [0, slow(1), slow(2), slow(3)])
def test_generated_jobs(tmp_path, seed):
    check_unchanged_and_diagnosed(seeded_job(seed), tmp_path)


@pytest.mark.tensorflow
@pytest.mark.parametrize("version", ["newest", slow("2.15")])
def test_hooked_methods_look_and_work_as_they_did(tmp_path, python_for, version):
    python = python_for(version)
    watched = watch_job(tmp_path, "introspection.py", python=python)
    assert watched.done.stdout == run([python, "introspection.py"], cwd=JOBS).stdout
    assert watched.report["run"]["steps"] >= 30


@pytest.mark.parametrize(
    "tool",
    [
        ["coverage", "run", "--pylib"],
        slow(["trace", "--count", "--summary", "-C", "counts"]),
    ],
)
def test_a_coverage_report_has_none_of_our_files(tmp_path, tool):
    text = job(["forking"], first="import subprocess; subprocess.run('true')")
    script(tmp_path, text)
    done = watch(tmp_path, "-m", *tool, "job.py", cwd=tmp_path, env={"PYTHONPATH": str(JOBS)}).done
    listed = done.stdout + run([sys.executable, "-m", "coverage", "report"], cwd=tmp_path).stdout
    assert (done.returncode, "job.py" in listed) == (0, True)
    # The checkout may itself be named tfleak.
    listed = listed.replace(str(tmp_path), "").replace(f"{ROOT}/", "")
    assert "tfleak/" not in listed and "<tfleak>" not in listed
