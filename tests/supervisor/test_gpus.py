import shutil
from pathlib import Path

import pytest
from support import run, script, watch

GIB = 1 << 30
JOB = "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(1)"


def watch_with_stand_in(folder, pid_file, *flags):
    source = Path(__file__).with_name("stand_in_nvml.c")
    library = folder / "libnvidia-ml.so.1"
    run(
        ["cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *flags, source, "-o", library],
        check=True,
    )
    env = {"LD_LIBRARY_PATH": str(folder), "NVML_PID_FILE": pid_file}
    return watch(folder, script(folder, JOB), env=env, cwd=folder)


@pytest.mark.parametrize("flags", [[], ["-DOLD_DRIVER"]])
def test_the_device_and_the_jobs_share_of_it_are_recorded(tmp_path, flags):
    watched = watch_with_stand_in(tmp_path, "pid", *flags)
    [gpu] = watched.report["gpus"]
    assert (gpu["name"], gpu["total_bytes"]) == ("Stand-in", 16 * GIB)
    assert (gpu["peak_device_bytes"], gpu["peak_process_bytes"]) == (5 * GIB, 3 * GIB)
    assert "this job 3 GiB" in watched.done.stderr and "No GPU" not in watched.done.stderr


def test_a_share_under_another_pid_is_unknown_and_not_zero(tmp_path):
    assert watch_with_stand_in(tmp_path, "absent").report["gpus"][0]["peak_process_bytes"] is None


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a GPU")
def test_no_gpu_is_said_in_one_line(tmp_path):
    watched = watch(tmp_path, script(tmp_path, ""))
    assert watched.report["gpus"] == []
    assert watched.done.stderr.count("GPU") == 1


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_real_devices_match_nvidia_smi(tmp_path):
    listed = run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]).stdout.splitlines()
    gpus = watch(tmp_path, script(tmp_path, JOB), cwd=tmp_path).report["gpus"]
    assert [gpu["name"] for gpu in gpus] == listed
