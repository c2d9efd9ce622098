import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from emulated_arm import ARM_GCC, ON_ARM, needs_arm
from support import MIB, ROOT, run, script, watch

from tfleak.agent.ledger.library import Ledger, LedgerUnavailable

NATIVE = ROOT / "tfleak/native"
native = pytest.mark.skipif(sys.platform != "linux", reason="the ledger's only system")


class Target(NamedTuple):
    compile: list[str]
    launch: list[str]


def here(sanitizer):
    # Older sanitizers cannot cope with the address randomization of newer kernels.
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    return Target(["cc", *flags], ["setarch", "-R"])


EMULATED_ARM = Target([ARM_GCC, "-O2"], ON_ARM)


def on(*sanitizers, is_slow_on_arm=False):
    """Run a test on this machine under each sanitizer, and on emulated Arm."""
    targets = [pytest.param(here(name), id=name) for name in sanitizers]
    marks = [needs_arm, pytest.mark.slow] if is_slow_on_arm else [needs_arm]
    targets.append(pytest.param(EMULATED_ARM, id="arm", marks=marks))
    return pytest.mark.parametrize("target", targets)


def run_with_the_ledger(folder, target, own_sources, *arguments):
    left_out = ("malloc_hooks.c", "tf_hooks.c", "lifecycle.c", "written_files.c")
    sources = [path for path in NATIVE.glob("*.c") if path.name not in left_out]
    sources += [Path(__file__).with_name(name) for name in own_sources]
    compiler, *own = target.compile
    flags = ["-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-fexceptions", *own]
    flags += [f"-I{NATIVE}", "-pthread"]
    built = run([compiler, *flags, *sources, "-o", folder / "program", "-ldl", "-lstdc++"])
    assert built.returncode == 0, built.stderr
    done = run([*target.launch, folder / "program", *arguments])
    return done.returncode, done.stdout, done.stderr


@native
@on("address,undefined", "thread", is_slow_on_arm=True)
def test_the_accounts_balance(tmp_path, target):
    assert run_with_the_ledger(tmp_path, target, ["stress_ledger.c"]) == (0, "balanced\n", "")


@native
@on("thread")
def test_the_peak_is_exact_and_safe_under_threads(tmp_path, target):
    assert run_with_the_ledger(tmp_path, target, ["stress_peaks.c"]) == (0, "exact\n", "")


@native
@on("address")
def test_exceptions_a_destroyed_pool_and_libraries_that_come_and_go(tmp_path, target):
    source = script(tmp_path, "#include <unistd.h>\nint ask(void) { return getpid(); }", "ask.c")
    library = tmp_path / "ask.so"
    run([target.compile[0], "-shared", "-fPIC", source, "-o", library], check=True)
    sources = ["mishaps.c", "throwing.cc"]
    assert run_with_the_ledger(tmp_path, target, sources, library) == (0, "survived\n", "")


@native
def test_a_child_that_was_built_with_asan_runs(tmp_path):
    source = script(tmp_path, '#include <stdio.h>\nint main(void) { puts("ran"); }', "child.c")
    run(["cc", "-fsanitize=address", source, "-o", tmp_path / "child"], check=True)
    job = script(tmp_path, "import subprocess\nsubprocess.run('setarch -R ./child'.split())")
    assert watch(tmp_path, job, cwd=tmp_path).done.stdout == "ran\n"


@native
def test_an_old_glibcs_figures_are_right_beyond_4_gib(tmp_path):
    text = """
import ctypes
from tfleak.agent.sampling.process_memory import Glibc, MemoryCounters
from tfleak.recording.events import Sample
libc, sample = ctypes.PyDLL(None), Sample(0)
class Older:
    def __getattr__(self, name):
        return getattr(libc, name.replace("mallinfo2", "missing"))
old, new = Glibc(Older()), Glibc(libc)
for size, count in (1 << 30, 5), (100 << 10, 45000):  # apart from the heap, and in it
    for _ in range(count):
        libc.malloc(size)
    MemoryCounters(None).fill(sample)
    print(old.read(sample)[0], new.read(sample)[0])
"""
    done = run([sys.executable, "-c", text])
    readings = [list(map(int, line.split())) for line in done.stdout.splitlines()]
    assert [old >> 30 for old, _ in readings] == [5, 9], done.stderr
    assert all(old == pytest.approx(new, abs=MIB) for old, new in readings)


@native
@pytest.mark.parametrize("version", ["newest", "1.15"])
@pytest.mark.parametrize("folder", ["plain", "é 数 🙂"])
def test_lines_are_read_from_frames_whatever_the_path(tmp_path, python_for, version, folder):
    text = "import time, tfleak\nkept = []\nfor _ in range(40):\n    tfleak.step()\n"
    job = script(tmp_path, text + "    kept.append(b'x' * (1 << 20))\n", f"{folder}/job.py")
    finding = watch(tmp_path, "--python", python_for(version), job, cwd=tmp_path).first
    assert (finding["file"], finding["line"]) == (f"{folder}/job.py", 5)
    assert finding["held_bytes"] == pytest.approx(40 * MIB, rel=0.1)


def test_the_ledger_stands_down_on_other_platforms(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(LedgerUnavailable, match="only on Linux"):
        Ledger()
