"""tfleak stops a job between its steps, lets its saves finish, and gives it time after SIGTERM."""

import subprocess
import sys
import textwrap

import psutil
import pytest
from support import ENVIRONMENT, TFLEAK, script, slow, tfleak, watch

from tfleak.session.commands import Command
from tfleak.session.run import Options, record
from tfleak.supervisor import stopping
from tfleak.supervisor.stopping import UNHURRIED
from tfleak.supervisor.supervise import JobSpec, supervise

# Each save leaves a marker until it is complete, and takes far longer than the work between saves.
HELPERS = """
import os, signal, subprocess, sys, threading, time
import tfleak

def save_one_file(seconds=0.6):
    os.mkdir("unfinished")
    with open("checkpoint", "w") as file:
        for _ in range(6):
            file.write("x" * 500)
            file.flush()
            time.sleep(seconds / 6)
    os.rmdir("unfinished")

def save_without_an_open_file():
    os.mkdir("unfinished")
    for shard in range(6):
        time.sleep(0.1)
    os.rmdir("unfinished")
"""


def job(folder, body):
    return script(folder, HELPERS + textwrap.dedent(body))


def was_stopped_cleanly(watched, folder):
    assert watched.done.returncode == 0, watched.done.stderr
    assert watched.report["run"]["end"] == "limit"
    assert not list(watched.folder.glob("recording/*.pause"))
    return not (folder / "unfinished").exists()


def test_forecast_warns_first_and_stops_a_plain_loop_between_its_rounds(tmp_path):
    path = job(
        tmp_path,
        """
        print("started", file=sys.stderr, flush=True)
        def main():
            for epoch in range(5000):
                save_without_an_open_file()
        main()
        """,
    )
    done = tfleak("forecast", "-o", "out", path, cwd=tmp_path)
    first, second, *_ = done.stderr.splitlines()
    assert "really runs" in first and "overwrite" in first and second == "started"
    assert done.returncode == 0 and "having seen enough" in done.stderr
    assert not (tmp_path / "unfinished").exists()


def test_max_seconds_waits_for_the_next_step(tmp_path):
    body = "while True:\n    tfleak.step()\n    save_without_an_open_file()"
    watched = watch(tmp_path, "--max-seconds", "2", job(tmp_path, body), cwd=tmp_path)
    assert was_stopped_cleanly(watched, tmp_path)
    assert watched.report["stall"] is None


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=save_one_file, args=(2,), daemon=True).start()",
        "os.fork() or (save_one_file(2), os._exit(0))",
    ],
)
def test_a_save_that_runs_beside_the_steps_is_finished_first(tmp_path, start):
    body = f"""
        log = open("metrics.csv", "w")
        for step in range(5000):
            tfleak.step()
            print(step, file=log, flush=True)
            time.sleep(0.02)
            if step == 29:
                {start}
                while not os.path.exists("checkpoint"):
                    time.sleep(0.01)
        """
    watched = watch(tmp_path, "--max-steps", "30", job(tmp_path, body), cwd=tmp_path)
    assert was_stopped_cleanly(watched, tmp_path)
    assert (tmp_path / "checkpoint").stat().st_size == 3000
    assert (watched.report["run"]["steps"], watched.report["stall"]) == (30, None)


@pytest.mark.parametrize(
    "version", ["3.7", *map(slow, ("3.8", "3.9", "3.10", "3.11", "3.12", "3.13")), "3.14"]
)
def test_a_plain_loop_is_paused_at_its_header_and_its_handlers_flag_is_kept(
    tmp_path, bare_python, version
):
    body = """
        def main():
            stopping = False
            def stop(*_):
                nonlocal stopping
                stopping = True
                print("is saving:", os.path.exists("unfinished"))
            signal.signal(signal.SIGTERM, stop)
            for epoch in range(5000):
                save_without_an_open_file()
                if stopping:
                    return print("stopped by itself", sys.gettrace())
        main()
        """
    options = ("--python", bare_python(version), "--max-seconds", "3")
    watched = watch(tmp_path, *options, job(tmp_path, body), cwd=tmp_path)
    assert watched.done.stdout == "is saving: False\nstopped by itself None\n"


def test_a_job_behind_a_shell_script_gets_time_to_save(tmp_path):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5), save_one_file(), sys.exit()))
        while True:
            tfleak.step()
            time.sleep(0.01)
        """
    script(tmp_path, f"python {job(tmp_path, body)}\necho finished\n", "launch.sh")
    watched = watch(tmp_path, "--max-steps", "5", "--", "sh", "launch.sh", cwd=tmp_path)
    assert was_stopped_cleanly(watched, tmp_path)
    assert (tmp_path / "checkpoint").stat().st_size == 3000


def supervised(folder, monkeypatch, handler):
    """Run a job without an agent, stop it as soon as it is ready, and give it little grace."""
    monkeypatch.setattr(stopping, "_GRACE_SECONDS", 0.5)
    path = job(
        folder,
        f"""
        signal.signal(signal.SIGTERM, {handler})
        open("ready", "w").close()
        time.sleep(600)
        """,
    )
    (folder / "recording").mkdir()
    stopped = JobSpec(
        [sys.executable, str(path)],
        ENVIRONMENT,
        min_retained_bytes=0,
        directory=str(folder),
        is_enough=lambda _: (folder / "ready").exists(),
    )
    return supervise(stopped, folder / "recording", lambda _: None).ended


def test_sigkill_waits_for_a_save_that_outlasts_the_grace_period(tmp_path, monkeypatch):
    ended = supervised(tmp_path, monkeypatch, "lambda *_: (save_one_file(2), sys.exit(3))")
    assert (ended.exit_code, (tmp_path / "checkpoint").stat().st_size) == (3, 3000)


def test_a_job_that_ignores_sigterm_is_killed(tmp_path, monkeypatch):
    assert supervised(tmp_path, monkeypatch, "signal.SIG_IGN").signal == "SIGKILL"


def test_a_paused_job_goes_on_if_tfleak_is_killed(tmp_path):
    body = """
        for step in range(10):
            if step == 5:
                os.kill(os.getppid(), signal.SIGKILL)
            tfleak.step()
        print("finished")
        """
    command = [*TFLEAK, "run", "-o", "out", "--max-steps", "5", job(tmp_path, body)]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, timeout=120)
    assert done.stdout == b"finished\n"


def stop_when_ready(folder, body, command="{python} {job}", python=sys.executable):
    """Run a job with its agent, and begin to stop it once it has made the file `ready`."""
    line = command.format(python=python, job=job(folder, body))
    options = Options(
        folder / "out",
        is_enough=lambda *_: (folder / "ready").exists(),
        directory=str(folder),
        environment=ENVIRONMENT,
    )
    _, outcome = record(Command(["sh", "-c", line], "job"), options)
    assert outcome.ended.end == "limit"


ONE_FILE_IN_A_LOOP = """
def save():
    with open("checkpoint", "w") as file:
        open("ready", "w").close()
        for part in range(35):
            file.write("x")
            file.flush()
            time.sleep(0.1)
    os.rmdir("unfinished")
"""
MANY_FILES_IN_A_LOOP = """
def save():
    for part in range(35):
        with open(f"part-{part}", "wb") as file:
            file.write(bytes(200_000))
        open("ready", "w").close()
        time.sleep(0.1)
    os.rmdir("unfinished")
"""
TRAIN = """
for step in range(10):
    tfleak.step()
    time.sleep(0.1)
"""
IN_A_CHILD = """
if sys.argv[1:]:
    save()
else:
    for epoch in range(5000):
        time.sleep(3)
        os.mkdir("unfinished")
        subprocess.run([sys.executable, __file__, "save"])
"""
AT_THE_END = "os.mkdir('unfinished')\nsave()\ntime.sleep(600)"


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(ONE_FILE_IN_A_LOOP + "time.sleep(3)\n" + AT_THE_END, id="no steps"),
        pytest.param(MANY_FILES_IN_A_LOOP + TRAIN + AT_THE_END, id="after the steps"),
        pytest.param(ONE_FILE_IN_A_LOOP + IN_A_CHILD, id="in a child", marks=pytest.mark.slow),
    ],
)
def test_a_loop_that_saves_is_not_taken_for_the_main_loop(tmp_path, monkeypatch, body):
    monkeypatch.setattr("tfleak.supervisor.supervise.UNHURRIED", UNHURRIED._replace(any_loop=2))
    stop_when_ready(tmp_path, body)
    assert not (tmp_path / "unfinished").exists()


def test_a_thread_that_saves_many_files_too_quickly_to_be_seen_is_waited_for(tmp_path):
    before = psutil.Process().io_counters().write_bytes
    (tmp_path / "probe").write_bytes(bytes(100_000))
    if psutil.Process().io_counters().write_bytes == before:
        pytest.skip("the kernel does not count what is written to this file system")
    body = """
for step in range(5000):
    tfleak.step()
    time.sleep(0.02)
    if step == 20:
        os.mkdir("unfinished")
        threading.Thread(target=save).start()
"""
    stop_when_ready(tmp_path, MANY_FILES_IN_A_LOOP + body)
    assert not (tmp_path / "unfinished").exists()


def test_a_program_that_saves_through_its_stdout_is_waited_for(tmp_path):
    body = """
        SAVE = "touch ready; for part in 1 2 3 4; do echo x; sleep 0.5; done"
        for step in range(5000):
            tfleak.step()
            time.sleep(0.02)
            if step == 50:
                with open("checkpoint", "w") as file:
                    subprocess.Popen(SAVE, shell=True, stdout=file)
        """
    stop_when_ready(tmp_path, body)
    assert (tmp_path / "checkpoint").read_text() == "x\n" * 4


@pytest.mark.parametrize("version", ["3.7", slow("3.8"), "3.9", slow("3.10"), slow("3.14")])
def test_a_while_true_loop_is_paused_between_its_rounds(tmp_path, bare_python, version):
    body = """
        while True:
            for batch in range(3):
                os.makedirs("in-a-round", exist_ok=True)
                time.sleep(0.05)
            save_without_an_open_file()
            open("ready", "w").close()
            os.rmdir("in-a-round")
        """
    stop_when_ready(tmp_path, body, python=bare_python(version))
    assert not (tmp_path / "in-a-round").exists()


def test_the_programs_that_read_the_jobs_output_outlive_its_save(tmp_path):
    body = """
        def stop(*_):
            time.sleep(0.5)
            print("saving", flush=True)
            save_one_file()
            sys.exit()
        signal.signal(signal.SIGTERM, stop)
        while True:
            tfleak.step()
            open("ready", "w").close()
            time.sleep(0.01)
        """
    stop_when_ready(tmp_path, body, "sh -c '{python} {job} 2>&1 | cat | tee log'; touch went-on")
    assert (tmp_path / "log").read_text() == "saving\n"
    assert (tmp_path / "checkpoint").stat().st_size == 3000
    assert not (tmp_path / "went-on").exists()
