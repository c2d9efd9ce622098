import platform
import sys
from pathlib import Path

import pytest
from support import MIB, ROOT, run, script, watch

from tfleak.agent.ledger.library import Ledger, LedgerUnavailable

NATIVE = ROOT / "tfleak/agent/ledger/native"
native = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the ledger's only platform"
)


@native
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_accounts_balance_under_a_sanitizer(tmp_path, sanitizer):
    sources = [path for path in NATIVE.glob("*.c") if path.name not in ("heap.c", "start.c")]
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"]
    flags += [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", f"-I{NATIVE}"]
    program = tmp_path / "stress"
    built = run(
        ["cc", *flags, Path(__file__).with_name("stress_ledger.c"), *sources, "-o", program, "-ldl"]
    )
    assert built.returncode == 0, built.stderr
    # Older sanitizers cannot cope with the address randomization of newer kernels.
    done = run(["setarch", "x86_64", "-R", program])
    assert (done.returncode, done.stdout, done.stderr) == (0, "balanced\n", "")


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
