import os
import subprocess
import sys

import psutil
import pytest
from support import MIB, run, wait_until

from tfleak.supervisor import tree
from tfleak.supervisor.tree import ProcessTree

MAPS_A_FILE = """
import mmap, os, sys
file = open(sys.argv[1])
data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
data[::4096]
"""
FORKS = """
inherited = b"x" * (200 << 20)
for _ in range(3):
    if not os.fork():
        own = b"y" * (40 << 20)
        break
"""
WAITS = "os.write(1, b'.'), os.read(0, 1)"


@pytest.mark.skipif(sys.platform != "linux", reason="PSS is Linux's")
def test_shared_pages_count_once_whoever_else_maps_the_files(tmp_path):
    if run(["stat", "-f", "-c", "%T", tmp_path]).stdout.strip() == "tmpfs":
        pytest.skip("a file in tmpfs is shared memory")
    (tmp_path / "data").write_bytes(bytes(150 * MIB))

    def start(text):
        command = [sys.executable, "-c", text, tmp_path / "data"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    with start(MAPS_A_FILE + WAITS) as stranger, start(MAPS_A_FILE + FORKS + WAITS) as job:
        assert (stranger.stdout.read(1), job.stdout.read(4)) == (b".", b"....")
        memory = ProcessTree(psutil.Process(job.pid)).memory()
    assert len(memory.pids) == 4
    assert memory.bytes == pytest.approx((150 + 200 + 3 * 40) * MIB, rel=0.06)


# The child cannot reach exec until the pipe that it opens has a reader.
SPAWNS_SLOWLY = """
import os, sys
table = b"x" * (300 << 20)
os.write(1, b".")
opens_pipe = [(os.POSIX_SPAWN_OPEN, 9, sys.argv[1], os.O_WRONLY, 0)]
os.waitpid(os.posix_spawn("/bin/true", ["true"], {}, file_actions=opens_pipe), 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="vfork is Linux's")
def test_a_child_between_vfork_and_exec_adds_no_memory(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    command = [sys.executable, "-c", SPAWNS_SLOWLY, pipe]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        assert job.stdout.read(1) == b"."
        parent = psutil.Process(job.pid)
        wait_until(parent.children)
        memory = ProcessTree(parent).memory()
        pipe.read_bytes()
    assert memory.bytes == pytest.approx(300 * MIB, rel=0.1)


FORKS_AND_WAITS = """
import os
table = b"x" * (300 << 20)
if not os.fork():
    os.write(1, b".")
    os.read(0, 1)
    NEXT
os.read(0, 1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="PSS is Linux's")
@pytest.mark.parametrize("action", ["os._exit(0)", "os.execv('/bin/cat', ['cat'])"])
def test_a_child_that_lets_go_of_its_memory_during_a_reading_adds_none(monkeypatch, action):
    # Only the child reads the first byte: the parent waits for the child before it reads.
    text = FORKS_AND_WAITS.replace("NEXT\n", f"{action}\nos.wait()\n")
    command = [sys.executable, "-c", text]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        assert job.stdout.read(1) == b"."
        [child] = psutil.Process(job.pid).children()
        measure = tree._shared_by

        def measure_after_the_child_has_moved_on(pid, wholly=False):
            if pid == job.pid:
                job.stdin.write(b".")
                wait_until(lambda: not child.is_running() or child.name() == "cat")
            return measure(pid, wholly)

        monkeypatch.setattr(tree, "_shared_by", measure_after_the_child_has_moved_on)
        memory = ProcessTree(psutil.Process(job.pid)).memory()
    assert memory.bytes == pytest.approx(300 * MIB, rel=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="PSS is Linux's")
def test_a_forked_child_that_has_rewritten_its_copy_counts_in_full():
    text = """
import ctypes, os
table = bytearray(b"x") * (200 << 20)
if not os.fork():
    ctypes.memset((ctypes.c_char * 1).from_buffer(table), 1, len(table))
    os.write(1, b".")
os.read(0, 1)
"""
    command = [sys.executable, "-c", text]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.read(1) == b"."
        memory = ProcessTree(psutil.Process(job.pid)).memory()
    assert memory.bytes == pytest.approx(400 * MIB, rel=0.1)


def test_a_tree_is_still_until_its_members_change_or_its_size_drifts():
    stillness = tree.Stillness()
    seconds = []
    readings = [([1, 2], 100), ([1, 2], 102), ([1, 2], 103), ([1, 2], 105), ([1, 3], 105)]
    for now, (pids, mib) in enumerate([*readings, ([1, 3], 104)]):
        stillness.update(pids, mib * MIB, now)
        seconds.append(stillness.seconds)
    assert seconds == [0, 1, 2, 0, 0, 1]
