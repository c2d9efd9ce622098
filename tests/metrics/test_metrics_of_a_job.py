"""The three options on real jobs, under `run` and `attach`."""

import json
import re
import socket
import subprocess
import sys

from published import scalars, scrape, value, values
from support import ENVIRONMENT, MIB, TFLEAK, run, script, tfleak, wait_until, watch

# It leaks until its standard input ends, and then lists its descriptors.
LEAKS = """import os, select, sys, tfleak
kept = []
while not select.select([sys.stdin], [], [], 0.01 if len(kept) < 600 else None)[0]:
    kept.append(b"x" * (1 << 19))
    tfleak.step()
print([os.readlink(entry.path) for entry in os.scandir("/proc/self/fd")])
"""


def test_a_leak_is_published_while_the_job_runs_and_after_it(tmp_path):
    secret = "tok-3f9a1c77e2b04d58"
    script(tmp_path, LEAKS, f"{secret}/train.py")
    options = ["--metrics-file", "job.prom", "--metrics-port", "0", "--tensorboard", "logs"]
    with subprocess.Popen(
        [*TFLEAK, "run", "-o", "out", "--limit", "1T", *options, f"{secret}/train.py"],
        cwd=tmp_path,
        env={**ENVIRONMENT, "API_TOKEN": secret},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        announcement = next(line for line in process.stderr if "/metrics" in line)
        port = int(re.search(r"http://127.0.0.1:(\d+)/", announcement)[1])
        wait_until(lambda: sum(values(scrape(port), "holder_bytes", "holder").values()) > 100 * MIB)
        live = scrape(port)
        wait_until(lambda: any(tmp_path.glob("logs/tfleak/events*")))
        wait_until(lambda: "tfleak/RAM (MiB)" in scalars(tmp_path / "logs/tfleak"))
        descriptors, _ = process.communicate()
    assert process.returncode == 0
    assert "/dev/" in descriptors or "pipe:" in descriptors
    assert "socket:" not in descriptors

    lines = json.loads((tmp_path / "out/report.json").read_text())["lines"]
    [line] = [row for row in lines if row["line"] == 4]
    holder = f"{line['file']}:4"
    last = (tmp_path / "job.prom").read_text()
    assert (value(live, "running"), value(last, "running")) == (1, 0)
    assert value(live, "memory_limit_bytes") == value(last, "memory_limit_bytes") == 1 << 40
    assert holder in values(live, "holder_bytes", "holder")
    assert values(last, "holder_bytes", "holder")[holder] > 0.8 * line["peak_bytes"]
    charts = scalars(tmp_path / "logs/tfleak")
    steps, sizes = zip(*charts[f"tfleak/holders (MiB)/{holder}"], strict=True)
    assert list(steps) == sorted(steps)
    assert 0.4 < (sizes[-1] - sizes[0]) / (steps[-1] - steps[0]) < 0.6
    assert secret not in live + last + str(list(charts))


def test_destinations_that_fail_leave_the_job_and_its_exit_code_alone(tmp_path):
    job = script(tmp_path, "print('done'); raise SystemExit(3)")
    options = ["--metrics-file", job / "job.prom", "--tensorboard", job / "logs"]
    watched = watch(tmp_path, *options, job)
    assert (watched.done.returncode, watched.done.stdout) == (3, "done\n")
    assert watched.done.stderr.count("cannot publish metrics") == 2
    assert watched.report["run"]["exit_code"] == 3


def test_attach_publishes_under_the_rank_of_the_job_and_survives_a_busy_port(tmp_path):
    code = "import sys; kept = b'x' * (64 << 20); print(flush=True); sys.stdin.read()"
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        subprocess.Popen(
            [sys.executable, "-c", code],
            env={**ENVIRONMENT, "RANK": "1", "WORLD_SIZE": "2"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as job,
    ):
        job.stdout.readline()
        options = ["--metrics-file", "job.prom", "--metrics-port", taken.getsockname()[1]]
        done = tfleak("attach", "--max-seconds", "0.5", *options, job.pid, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (
        values((tmp_path / "job.rank-1.prom").read_text(), "memory_bytes", "rank")["1"] > 64 * MIB
    )


def test_a_wrong_value_is_refused_before_the_job_starts(tmp_path):
    watched = watch(tmp_path, "--metrics-port", "http", script(tmp_path, "print('ran')"))
    assert (watched.done.returncode, watched.done.stdout) == (2, "")
    assert "--metrics-port takes a port" in watched.done.stderr
    assert not watched.folder.exists()


def test_the_libraries_are_imported_only_for_their_options(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tfleak", "run", script(tmp_path, "")]
    done = run(command, cwd=tmp_path)
    assert "tfleak.session.live" in done.stderr
    assert not re.search(r"\| +(prometheus_client|tensorboard)$", done.stderr, re.MULTILINE)
