"""The agent neither starts the job's garbage collector nor changes when it runs."""

import json
import sys

import pytest
from support import JOBS, run, script, slow, watch, watch_job

# Each of these would be finalized on the wrong thread by a collection that the agent started.
THREAD_BOUND_GARBAGE = """
import gc, sqlite3, time
closed = []
class Logger:
    def __init__(self):
        self.connection, self.owner = sqlite3.connect(":memory:"), self
    def __del__(self):
        self.connection.close()
        closed.append(True)
for _ in range(8):
    gc.collect()
    Logger()
    gc.set_threshold(gc.get_count()[0] + 5)  # a few more objects will start a collection
    time.sleep(0.12)
    gc.set_threshold(700)
gc.collect()
print(len(closed))
"""
CHANGES_THE_SETTINGS = """
import gc, time
kept, wrong = [], 0
for number in range(120):
    is_on, threshold = number % 2 == 0, 500 + number
    gc.enable() if is_on else gc.disable()
    gc.set_threshold(threshold)
    kept.append(b"x" * 300_000)
    until = time.monotonic() + 0.01
    while time.monotonic() < until:
        wrong += gc.isenabled() != is_on or gc.get_threshold()[0] != threshold
print(wrong)
"""
# Its garbage is old when it dies, so only a full collection frees it.
OLD_GARBAGE = """
import collections, gc
gc.collect()
before, recent = gc.get_stats()[2]["collections"], collections.deque(maxlen=30)
gc.set_threshold(10, 1, 1)
for _ in range(200_000):
    cycle = []
    cycle.append(cycle)
    recent.append(cycle)
print(gc.get_stats()[2]["collections"] - before)
"""
COUNTS_TUPLES = """
import sys, tfleak, time
for number in range(1500):
    with_sample = sys.modules["tfleak.agent.python.collector"].paused()
    with with_sample:
        made = [(number, each, each) for each in range(1000 if number == 0 else 5)]
        del made
    if number == 100:
        before = sys.getallocatedblocks()
print(sys.getallocatedblocks() - before)
"""


@pytest.mark.parametrize(
    ("python", "options", "arguments"),
    [
        ("3.7", [], ["tuples"]),
        ("3.11", [], ["instances"]),
        ("3.12", ["--no-ledger"], ["dicts"]),
        ("3.14", [], ["methods", "steps"]),
        slow("3.8", ["--no-ledger"], ["methods"]),
        slow("3.9", [], ["dicts", "steps"]),
        slow("3.10", ["--no-ledger"], ["instances", "steps"]),
        slow("3.13", [], ["tuples", "steps"]),
    ],
)
def test_collections_come_when_they_would_alone(tmp_path, bare_python, python, options, arguments):
    python = bare_python(python)
    alone, _ = json.loads(run([python, JOBS / "makes_garbage.py", *arguments]).stdout)
    watched = watch_job(tmp_path, "makes_garbage.py", *options, python=python, arguments=arguments)
    rounds, on_other_threads = json.loads(watched.done.stdout)
    assert len(alone) >= 2 and not on_other_threads
    # The first call of `tfleak.step()` allocates a few dozen objects, as any library's would.
    assert rounds[0] == pytest.approx(alone[0], abs=50 if "steps" in arguments else 10)
    assert rounds[1] - rounds[0] == pytest.approx(alone[1] - alone[0], rel=0.15)


@pytest.mark.parametrize("options", [[], ["--no-ledger"]])
def test_finalizers_run_on_the_jobs_thread(tmp_path, options):
    done = watch(tmp_path, *options, script(tmp_path, THREAD_BOUND_GARBAGE)).done
    assert done.stdout == "8\n" and "ProgrammingError" not in done.stderr


@pytest.mark.parametrize("options", [slow([]), ["--no-ledger"]])
def test_the_collectors_settings_stay_the_jobs(tmp_path, options):
    assert watch(tmp_path, *options, script(tmp_path, CHANGES_THE_SETTINGS)).done.stdout == "0\n"


def test_the_agents_modules_do_not_make_full_collections_rarer(tmp_path):
    job = script(tmp_path, OLD_GARBAGE)
    alone = int(run([sys.executable, job]).stdout)
    assert alone > 10
    assert int(watch(tmp_path, job).done.stdout) == pytest.approx(alone, rel=0.15)


def test_pauses_keep_no_memory(tmp_path):
    assert int(watch(tmp_path, script(tmp_path, COUNTS_TUPLES)).done.stdout) < 1400
