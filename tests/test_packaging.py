"""tfleak installs and runs away from its checkout."""

import json
import os
import platform
import shutil
import sys
import sysconfig
import zipfile

import pytest
from emulated_arm import ARM_GCC, ON_ARM, needs_arm
from support import ROOT, run, script, slow

from tfleak import __version__

pytestmark = pytest.mark.tensorflow
NOT_SOURCE = shutil.ignore_patterns(
    ".*", "*.so", "*.egg-info", "build", "dist", "__pycache__", "tfleak-reports"
)


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "source", ignore=NOT_SOURCE)


def reinit_after_installing(folder, requirement, env=None):
    """The new environment borrows this one's dependencies, but not its tfleak."""
    run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    [packages] = (folder / "venv").glob("lib/*/site-packages")
    installed = run([folder / "venv/bin/pip", "install", "--no-deps", requirement], env=env)
    assert installed.returncode == 0, installed.stderr
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(folder / "source")
    done = run(
        [
            folder / "venv/bin/tfleak",
            "scenario",
            "run",
            "reinit/rebuild",
            "--python",
            folder / "venv/bin/python",
        ],
        cwd=folder,
    )
    assert done.returncode == 0, done.stderr
    [path] = folder.glob("tfleak-reports/reinit-*/report.json")
    report = json.loads(path.read_text())
    assert (packages / "tfleak/_scenarios/reinit/rebuild.py").exists()
    assert report["findings"][0]["kind"] == "pipeline-rebuilt"
    assert report["findings"][0]["file"].endswith("rebuild.py")
    return " ".join(report["notes"])


def make_wheel(source, processor):
    tools = ["--old-file=.venv/installed", f"BIN={os.path.dirname(sys.executable)}"]
    made = run(["make", "-C", source, *tools, "dist", f"WHEELS={processor}"])
    assert made.returncode == 0, made.stderr
    assert (source / f"dist/tfleak-{__version__}.tar.gz").exists()
    [wheel] = source.glob(f"dist/tfleak-{__version__}-py3-none-*manylinux2014_{processor}*.whl")
    return wheel


@pytest.mark.skipif(sys.platform != "linux", reason="the ledger's only system")
def test_the_wheel_serves_any_python_and_needs_no_compiler(tmp_path, source):
    wheel = make_wheel(source, platform.machine())
    assert "estimated" not in reinit_after_installing(tmp_path, wheel, env={"CC": "false"})


@needs_arm
def test_the_ledger_in_the_wheel_for_arm_loads(tmp_path, source):
    with zipfile.ZipFile(make_wheel(source, "aarch64")) as wheel:
        ledger = wheel.extract("tfleak/agent/ledger/libtfleak_ledger.so", tmp_path)
    text = """#include <dlfcn.h>
#include <stdlib.h>
int main(void) { free(malloc(1 << 20)); return !dlsym(0, "tfleak_read_holders"); }
"""
    program = tmp_path / "program"
    run([ARM_GCC, "-fno-builtin", script(tmp_path, text, "main.c"), "-o", program], check=True)
    done = run([*ON_ARM, "-E", f"LD_PRELOAD={ledger}", program])
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("compiler", [slow("warns"), "fails"])
def test_a_git_url_installs_whatever_the_compiler(tmp_path, source, compiler):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run([*git, *command], check=True)
    twice_defined = "cc -DNDEBUG=2"
    env = {"CC": twice_defined if compiler == "warns" else "false", "TFLEAK_STRICT_BUILD": ""}
    notes = reinit_after_installing(tmp_path, f"git+file://{source}", env=env)
    assert ("installed without a working C compiler" in notes) == (compiler == "fails")
    assert ("estimated" in notes) == (compiler == "fails")
