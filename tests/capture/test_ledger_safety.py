"""The ledger survives what jobs do, and stands down where it cannot work."""

import ctypes.util
import os

import pytest
from support import JOBS, MIB, line_of, script, slow, watch, watch_job

pytestmark = pytest.mark.tensorflow
POOLS = "".join(f"{method} [0, 1, 4, 9]\n" for method in ("fork", "spawn", "forkserver"))


def allocator(name):
    found = ctypes.util.find_library(name)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"lib{name} is not installed")
    return found


@pytest.mark.parametrize(
    ("preload", "ending"),
    [
        (None, "exit"),
        slow(None, "exec"),
        slow("tcmalloc_minimal", "exit"),
        slow("jemalloc", "exit"),
    ],
)
def test_forks_spawns_exec_and_threads_at_shutdown(tmp_path, preload, ending):
    env = {"LD_PRELOAD": allocator(preload)} if preload else {}
    watched = watch(tmp_path, "unruly.py", ending, cwd=JOBS, env=env)
    assert watched.done.returncode == 0, watched.done.stderr
    expected = POOLS + "SHELL\n" + ("replaced\n" if ending == "exec" else "")
    assert sorted(watched.done.stdout.splitlines()) == sorted(expected.splitlines())
    assert (preload or "libc") in watched.report["environment"]["malloc"]
    assert not [
        note for note in watched.report["notes"] if "failed" in note or "did not load" in note
    ]


@pytest.mark.parametrize("preload", ["tcmalloc_minimal", slow("jemalloc")])
def test_a_leak_is_found_under_the_users_own_allocator(tmp_path, preload):
    finding = watch_job(tmp_path, "eager_hoarding.py", env={"LD_PRELOAD": allocator(preload)}).first
    assert (finding["verdict"], finding["line"]) == ("leak", line_of("eager_hoarding.py", "hoard"))


def test_an_allocator_that_did_not_load_is_called_out(tmp_path):
    watched = watch_job(tmp_path, "kept_iterators.py", env={"LD_PRELOAD": "/no/libtcmalloc.so"})
    assert "LD_PRELOAD names tcmalloc, but it did not load: libc" in watched.done.stderr
    assert watched.report["environment"]["LD_PRELOAD"] == ".../libtcmalloc.so"


def test_stages_are_still_measured_when_a_launcher_drops_the_preload(tmp_path):
    watched = watch(
        tmp_path, "--", "env", "-u", "LD_PRELOAD", "python", "kept_iterators.py", cwd=JOBS
    )
    assert (watched.first["kind"], watched.first["method"]) == ("iterators-kept", "measured")
    [shuffle] = [stage for stage in watched.report["stages"] if stage["name"] == "shuffle"]
    assert shuffle["peak_bytes"] == pytest.approx(62.5 * MIB, rel=0.05)
    assert "Memory is not traced to lines" in watched.done.stderr


def test_the_ledger_stands_down_on_an_unknown_tensorflow(tmp_path):
    script(tmp_path, "__version__ = '9.0'", "tensorflow/__init__.py")
    watched = watch(tmp_path, script(tmp_path, "import tensorflow\nprint('ran')"))
    assert (watched.done.returncode, watched.done.stdout) == (0, "ran\n")
    assert "the ledger cannot watch TensorFlow 9.0" in watched.done.stderr
