"""A recording is its owner's alone, and a process that changes its user is still watched."""

import os
import shutil
import socket
import stat
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT, script, tfleak, watch

from tfleak.recording import private_files
from tfleak.recording.reader import RecordingError, read_recording
from tfleak.supervisor.file_server import FileServer

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses an abstract socket")
WORKER = f"""
import os, subprocess, sys, time
def work():
    kept = []
    for step in range(150):
        kept.append(b"x" * 500_000)
        time.sleep(0.01)
def drop():
    os.setgid({NOBODY})
    os.setuid({NOBODY})
if sys.argv[1] == "work":
    work()
elif sys.argv[1] == "exec":
    drop()
    os.execv(sys.executable, [sys.executable, __file__, "work"])
elif os.fork():
    os.wait()
else:
    os.closerange(3, 100)
    drop()
    work()
    os._exit(0)
"""


@pytest.fixture
def public():
    """A folder that any user can read, with a copy of tfleak. pytest's own are private."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copytree(ROOT / "tfleak", Path(folder, "tfleak"))
        yield Path(folder)


def check_private(recording):
    modes = {stat.S_IMODE(file.stat().st_mode) for file in recording.iterdir()}
    assert (stat.S_IMODE(recording.stat().st_mode), modes) == (0o700, {0o600})
    assert {file.stat().st_uid for file in recording.iterdir()} == {os.geteuid()}


def test_a_recording_is_private_whatever_the_umask(tmp_path):
    watched = watch(tmp_path, script(tmp_path, "import time\ntime.sleep(0.5)"), umask=0)
    check_private(watched.folder / "recording")


@needs_root
@pytest.mark.parametrize("how", ["fork", "exec"])
def test_a_process_that_drops_its_privileges_is_watched(public, how):
    python = "/usr/bin/python3"  # the tests' own may be in root's home
    if not os.path.exists(python):
        python = sys.executable
    watched = watch(public, "--python", python, script(public, WORKER), how, cwd=public)
    assert (watched.first["verdict"], watched.first["line"]) == ("leak", 6), watched.done.stderr
    assert watched.first["kept_by"] == "kept"
    check_private(watched.folder / "recording")


@needs_root
@pytest.mark.parametrize("first", ["os.fork() and os._exit(os.wait()[1])", "pass"])
def test_such_a_process_may_be_unable_to_read_its_own_source(tmp_path, first):
    loop = "for _ in range(150):\n        kept.append(b'x' * 500_000)\n        time.sleep(0.01)"
    work = f"import time\nkept = []\ndef work():\n    {loop}\n"
    if "fork" in first:
        script(tmp_path, work, "worker.py").chmod(0o600)
        work = "from worker import work\n"
    job = script(tmp_path, f"{work}import os\n{first}\nos.setuid({NOBODY})\nwork()")
    job.chmod(0o600)
    found = watch(tmp_path, job).first
    assert (found["verdict"], found["source"]) == ("leak", "kept.append(b'x' * 500_000)")


@needs_root
def test_such_a_process_is_stopped_between_two_steps(public):
    text = f"""
import os, signal, sys, tfleak, time
os.setuid({NOBODY})
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("between" if is_between else "within")))
is_between = True
while True:
    tfleak.step()
    is_between = False
    time.sleep(0.05)
    is_between = True
"""
    watched = watch(public, "--max-seconds", 4, script(public, text), cwd=public)
    assert watched.done.stdout == "between\n", watched.done.stderr


@needs_root
def test_another_user_is_told_why_there_is_no_report(public):
    folder = watch(public, script(public, "pass"), cwd=public).folder
    os.seteuid(NOBODY)
    try:
        with pytest.raises(RecordingError, match="only its owner"):
            read_recording(str(folder / "recording"))
    finally:
        os.seteuid(0)
    assert tfleak("report", folder).returncode == 0


@needs_linux
def test_the_server_opens_only_agents_files_and_only_for_the_job(tmp_path):
    def ask(name, flags=os.O_WRONLY | os.O_CREAT, password=None):
        address, _, real_password = server.variables[private_files.SERVER_VARIABLE].split()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect("\0" + address)
            connection.send(f"{password or real_password} {flags} {tmp_path}/{name}".encode())
            descriptors = socket.recv_fds(connection, 100, 1)[1]
        for descriptor in descriptors:
            os.close(descriptor)
        return bool(descriptors)

    with FileServer(tmp_path) as server:
        assert not ask("agent-1-0.jsonl", password="wrong")
        assert not ask("supervisor-1-0.jsonl") and not ask("../agent-1-0.jsonl")
        assert ask("agent-1-0.jsonl")
        (tmp_path / "agent-1-0.jsonl").write_text("kept")
        assert not ask("agent-1-0.jsonl", os.O_RDONLY) and not ask("agent-1-0.jsonl", os.O_RDWR)
        assert ask("agent-1-0.jsonl", os.O_WRONLY | os.O_TRUNC)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("agent-1-0.jsonl", "kept")
    ]
