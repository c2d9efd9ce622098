"""However a job ends, or hangs, the report says so and names the holder."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
from support import (
    ENVIRONMENT,
    JOBS,
    MIB,
    TFLEAK,
    line_of,
    run,
    script,
    tfleak,
    wait_until,
    watch,
    watch_job,
)

GROWS = """
import ctypes, os, signal, time, tfleak
kept = []
for step in range(STEPS):
    tfleak.step()
    kept.append(b"x" * (4 << 20))
    time.sleep(0.02)
"""


def job(folder, then="", steps=30):
    return script(folder, GROWS.replace("STEPS", str(steps)) + then)


def start(folder, *arguments, **options):
    command = [*TFLEAK, *map(str, arguments)]
    return subprocess.Popen(
        command, env=ENVIRONMENT, cwd=folder, stderr=subprocess.PIPE, text=True, **options
    )


def report_in(folder):
    return json.loads(tfleak("report", folder, "--format", "json").stdout)


@pytest.mark.parametrize(
    ("death", "words"),
    [
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("ctypes.string_at(1)", "native code crashed"),
        ("os.kill(os.getppid(), 15); time.sleep(60)", "as a scheduler sends"),
    ],
)
def test_a_death_is_named_with_the_last_holder(tmp_path, death, words):
    report = watch(tmp_path, job(tmp_path, death), cwd=tmp_path).report
    assert (report["verdict"], report["run"]["end"]) == ("leak", "signal")
    assert words in report["run"]["ending"]
    assert report["last_holders"][0]["line"] == 6
    assert report["last_holders"][0]["bytes"] == pytest.approx(120 * MIB, rel=0.1)


def test_growth_within_one_call_that_keeps_the_gil_is_seen(tmp_path):
    then = "big = (b'y' * (300 + step << 20), ctypes.PyDLL(None).kill(os.getpid(), 9))"
    [largest, *_] = watch(tmp_path, job(tmp_path, then)).report["last_holders"]
    assert (largest["line"], largest["bytes"] // MIB) == (8, 329)


def test_a_report_can_be_had_while_it_runs_and_after_tfleak_is_killed_too(tmp_path):
    then = "open('grown', 'w').close()\ntime.sleep(120)"
    running = start(tmp_path, "run", "-o", "out", job(tmp_path, then), start_new_session=True)
    try:
        wait_until((tmp_path / "grown").exists)
        live = report_in(tmp_path / "out")
        assert (live["verdict"], live["run"]["is_running"]) == ("leak", True)
        assert not (tmp_path / "out/report.json").exists()
    finally:
        os.killpg(running.pid, signal.SIGKILL)
        running.communicate()
    with next((tmp_path / "out/recording").glob("agent*.jsonl")).open("a") as stream:
        stream.write('{"event":"Sample","ti')
    after = report_in(tmp_path / "out")
    assert (after["findings"][0]["line"], after["run"]["end"]) == (6, None)
    assert not [note for note in after["notes"] if "damaged" in note]


def test_a_disk_that_fills_stops_the_recording_and_not_the_job(tmp_path):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    watched = watch(tmp_path, job(tmp_path, "print('done')", 60), env=env, preexec_fn=small_files)
    assert (watched.done.returncode, watched.done.stdout) == (0, "done\n")
    assert "The recording stops early" in watched.done.stderr


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        ("[open(path, 'w').close() for path in glob.glob('out/recording/*')]", "tfleak"),
        ("shutil.rmtree('out', True)", "out was deleted while the job ran"),
    ],
)
def test_the_job_outlives_its_recording(tmp_path, harm, said):
    then = f"    if step > 10:\n        {harm}\nprint('done')"
    path = script(tmp_path, "import glob, shutil" + GROWS.replace("STEPS", "30") + then)
    done = watch(tmp_path, path, cwd=tmp_path).done
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert said in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("room", [0, 600])
def test_a_disk_that_is_full_from_the_start_is_named(tmp_path, room):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    done = watch(tmp_path, job(tmp_path, "print('done')"), env=env, preexec_fn=no_room).done
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "writing failed (EFBIG)" in done.stderr
    assert "still running" not in done.stderr and "Traceback" not in done.stderr


def test_an_agent_that_cannot_start_says_why(tmp_path):
    path = script(tmp_path, "print('done')")
    command = ["--", "sh", "-c", f"_TFLEAK_SETTINGS=damaged python {path}"]
    watched = watch(tmp_path, *command, cwd=tmp_path)
    assert (watched.done.returncode, watched.done.stdout) == (0, "done\n")
    assert "failed to start" in watched.done.stderr and "JSONDecodeError" in watched.done.stderr


def test_max_memory_lets_the_job_save_its_work(tmp_path):
    saves = "import signal, sys\nsignal.signal(15, lambda *_: sys.exit(print('saved')))"
    path = script(tmp_path, saves + GROWS.replace("STEPS", "500"))
    watched = watch(tmp_path, "--max-memory", "200M", path)
    assert (watched.done.returncode, watched.done.stdout) == (0, "saved\n")
    assert (watched.report["verdict"], watched.report["run"]["end"]) == ("leak", "limit")
    assert (
        "--max-memory" in watched.report["run"]["ending"] and watched.report["run"]["steps"] < 100
    )


def test_a_mapped_file_is_neither_a_leak_nor_a_reason_to_stop(tmp_path):
    (tmp_path / "data").write_bytes(bytes(200 * MIB))
    reads = (
        "import mmap, time, tfleak\nfile = open('data')\n"
        "data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)\n"
        "for at in range(0, len(data), 2 << 20):\n"
        "    tfleak.step(), data[at : at + (2 << 20) : 4096], time.sleep(0.01)\n"
    )
    if run(["stat", "-f", "-c", "%T", tmp_path]).stdout.strip() == "tmpfs":
        pytest.skip("a file in tmpfs is memory")
    report = watch(tmp_path, "--max-memory", "100M", script(tmp_path, reads), cwd=tmp_path).report
    assert (report["verdict"], report["run"]["end"]) == ("healthy", "exited")


IN_A_MADE_UP_CGROUP = """
import pathlib
from tfleak.supervisor import limits
from tfleak.cli.main import main
limits.ROOT = pathlib.Path("root").absolute()
main()
"""
REPORTS_ITS_USE = """
    with open("root/stat", "w") as file:
        file.write(f"anon {step * (4 << 20)}\\nshmem {20 << 20}\\nfile {900 << 20}\\n")
    os.replace("root/stat", "root/sys/fs/cgroup/memory.stat")
    time.sleep(0.03)
time.sleep(0.5)
open("root/sys/fs/cgroup/memory.events", "w").write("oom_kill 1")
os.kill(os.getpid(), 9)
"""


def test_the_holders_are_logged_as_the_limit_nears_and_the_kill_is_named(tmp_path):
    script(tmp_path, "0::/\n", "root/proc/self/cgroup")
    for name, text in ("max", 300 * MIB), ("events", "oom_kill 0"), ("stat", "anon 0"):
        script(tmp_path, str(text), f"root/sys/fs/cgroup/memory.{name}")
    path = job(tmp_path, REPORTS_ITS_USE[1:], 70)
    done = run([sys.executable, "-c", IN_A_MADE_UP_CGROUP, "run", "-o", "out", path], cwd=tmp_path)
    warnings = [line for line in done.stderr.splitlines() if "of the memory limit" in line]
    assert [line.split()[1] for line in warnings] == ["80%", "90%", "95%"]
    assert done.stderr.count("job.py:6  kept.append") == 3
    report = report_in(tmp_path / "out")
    assert (done.returncode, report["run"]["end"]) == (137, "oom-killed")
    assert report["cgroup"] == {
        "anonymous_bytes": 276 * MIB,
        "shared_bytes": 20 * MIB,
        "file_bytes": 880 * MIB,
    }


@pytest.mark.parametrize(
    ("hang", "holds_gil"), [("time.sleep(300)", False), ("ctypes.PyDLL(None).sleep(300)", True)]
)
def test_a_job_that_hangs_gets_its_stacks(tmp_path, hang, holds_gil):
    path = job(tmp_path, f"def stuck():\n    {hang}\nstuck()", steps=10)
    stall = watch(tmp_path, "--max-seconds", "7", path, cwd=tmp_path).report["stall"]
    assert (stall["step"], stall["holds_gil"]) == (10, holds_gil)
    assert stall["threads"][0]["stack"] == ["job.py:9 in stuck", "job.py:10 in <module>"]


@pytest.mark.tensorflow
def test_a_hang_in_a_pipeline_names_the_stage(tmp_path):
    stall = watch(tmp_path, "--", "python", "dying.py", "hang", cwd=JOBS).report["stall"]
    assert stall["waiting_on"] == f"`map` at dying.py:{line_of('dying.py', 'waits')}"
    assert any("in read" in thread["stack"][0] for thread in stall["threads"])


@pytest.mark.tensorflow
def test_a_death_while_the_first_shuffle_fills(tmp_path):
    report = watch_job(tmp_path, "dying.py", "--max-memory", "700M", arguments=["shuffle"]).report
    [finding] = report["findings"]
    assert (report["run"]["steps"], finding["line"]) == (0, line_of("dying.py", "shuffle"))
    assert finding["ceiling_bytes"] == pytest.approx(10**6 * MIB, rel=0.01)
    assert "Will not fit" in report["headline"]


def test_attach_gives_the_trend_and_leaves_the_job_alone(tmp_path):
    text = (
        "import time\nkept = []\nwhile True:\n    kept.append(b'x' * (1 << 20))\n   "
        " time.sleep(0.04)"
    )
    running = subprocess.Popen([sys.executable, script(tmp_path, text)])
    try:
        done = tfleak(
            "attach", running.pid, "--max-seconds", "4", "-o", tmp_path / "out", "--fail-on", "leak"
        )
        assert (done.returncode, running.poll()) == (10, None)
    finally:
        running.kill()
        running.wait()
    assert "per second" in done.stderr and "reached in about" in done.stderr
    assert "`tfleak run`" in done.stderr
    gone = tfleak("attach", running.pid)
    assert (gone.returncode, "no process" in gone.stderr) == (2, True)
