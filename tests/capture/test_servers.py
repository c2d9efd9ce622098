"""Jobs with no loop of their own: real servers on the loopback address, pools and coroutines."""

import json
import runpy
import signal
import socket
import subprocess

import pytest
from support import ENVIRONMENT, JOBS, MIB, TFLEAK, line_of, watch_job

SERVERS = runpy.run_path(str(JOBS / "servers.py"))


def assert_leaks_a_mebibyte(report, unit):
    assert report["findings"], report["headline"]
    for found in report["findings"]:
        assert (found["line"], found["kept_by"]) == (line_of("servers.py", "allocates"), "answers")
        assert found["growth"]["per"] == unit
        assert found["growth"]["bytes"] == pytest.approx(MIB, rel=0.15)


@pytest.mark.parametrize(
    ("job", "unit"),
    [
        ("http_server", "request"),
        ("flask_with_health_checks", "request"),
        ("grpc_server", "request"),
        ("thread_pool", "task"),
        ("coroutines", "task"),
    ],
)
def test_growth_is_given_for_each_call_of_a_handler(tmp_path, job, unit):
    assert_leaks_a_mebibyte(watch_job(tmp_path, "servers.py", arguments=[job]).report, unit)


@pytest.mark.parametrize("python", ["3.7", "3.14"])
@pytest.mark.parametrize("job", ["http_server", "coroutines"])
def test_calls_are_counted_on_the_oldest_and_newest_python(tmp_path, bare_python, job, python):
    watched = watch_job(tmp_path, "servers.py", arguments=[job], python=bare_python(python))
    assert watched.first["growth"]["bytes"] == pytest.approx(MIB, rel=0.15)


def test_a_keeper_among_a_librarys_globals_is_found_between_requests(tmp_path):
    found = watch_job(tmp_path, "servers.py", arguments=["logged"]).first
    assert found["line"] == line_of("servers.py", "hidden")
    assert found["kept_by"].endswith(".buffer")


def test_a_server_that_keeps_nothing_is_healthy(tmp_path):
    arguments = ["flask_with_health_checks"]
    report = watch_job(tmp_path, "servers.py", arguments=arguments, env={"FIXED": "1"}).report
    assert report["verdict"] == "healthy" and "requests" in report["headline"]


@pytest.mark.parametrize(
    "command",
    [
        "gunicorn --workers 2 --bind fd://{} servers:flask_app()",
        "uvicorn --workers 2 --fd {} --factory servers:fastapi_app",
    ],
    ids=lambda command: command.split()[0],
)
def test_workers_that_are_stopped_while_idle_have_a_leak_and_no_hang(tmp_path, command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = command.format(listener.fileno()).split()
        with subprocess.Popen(
            [*TFLEAK, "run", "-o", tmp_path / "out", "--", "python", "-m", *words],
            cwd=JOBS,
            env=ENVIRONMENT,
            pass_fds=[listener.fileno()],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as watching:
            try:
                SERVERS["send"](listener.getsockname()[1], ["/"] * 160)
            finally:
                watching.send_signal(signal.SIGTERM)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert_leaks_a_mebibyte(report, "request")
    assert report["stall"] is None
