"""The real pynvml: on the simulated GPU, and on a stand-in for machines that it cannot show."""

import contextlib
import shutil
import sys
from subprocess import PIPE, Popen

import pynvml
import pytest
import simulated_gpu
from support import ENVIRONMENT, MIB, ROOT, Watched, run, script, tfleak, watch

GIB = 1 << 30
HAS_OLDER_CALL = hasattr(pynvml, "nvmlDeviceGetComputeRunningProcesses_v2")  # not in 12.535
PRELUDE = """
import ctypes, glob, os, time

def recorded(event):
    streams = glob.glob(os.environ["_TFLEAK_RECORDING"] + "/supervisor-*.jsonl")
    return sum(open(path).read().count(f'"{event}"') for path in streams)

def wait_for(event, more=1):
    wanted = recorded(event) + more
    while recorded(event) < wanted:
        time.sleep(0.01)

def take_a_gib():
    cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0)
    assert not cuda.cuCtxSetCurrent(handle)
    assert not cuda.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(1 << 30))
"""
JOB = PRELUDE + "open('pid', 'w').write(str(os.getpid()))\nwait_for('GpuSample', 6)\n"
TAKES_A_GIB = PRELUDE + "wait_for('GpuSample')\ntake_a_gib()\nwait_for('GpuSample', 9)\n"
HOLDS_A_GIB = PRELUDE + "take_a_gib()\ninput('ready\\n')\n"
LOSES_ITS_GPU = "open('lost', 'w')\nwhile not recorded('GpuLost'):\n    time.sleep(0.01)\n"
OUTSIDE_A_CONTAINER = {"SIMULATED_GPU_CONTAINER": "0"}
WITH_ITS_CONTEXT = GIB + 100 * MIB


def stand_in(folder, *macros, pid_file="pid"):
    """Builds it in the folder, and returns the environment that finds it."""
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *(f"-D{macro}" for macro in macros)]
    source = ROOT / "tests/supervisor/stand_in_nvml.c"
    run(["cc", *flags, source, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "NVML_PID_FILE": str(folder / pid_file)}


def watch_with(folder, *macros, job=JOB, **options):
    env = stand_in(folder, *macros, **options)
    return watch(folder, "--verbose", script(folder, job), env=env, cwd=folder)


@contextlib.contextmanager
def job_that_holds_a_gib(env):
    command = [sys.executable, "-c", HOLDS_A_GIB]
    with Popen(command, env={**ENVIRONMENT, **env}, stdin=PIPE, stdout=PIPE) as job:
        assert job.stdout.readline() == b"ready\n"
        yield job
        job.communicate(b"\n")


def figures(watched):
    return [(g["peak_device_bytes"], g["peak_process_bytes"]) for g in watched.report["gpus"]]


@pytest.mark.parametrize(
    ("macros", "expected"),
    [
        (["OLD_DRIVER", "PROCESSES=2"], [(6 * GIB, 3 * GIB if HAS_OLDER_CALL else None)]),
        (["MIG"], [(5 * GIB, 3 * GIB), (6 * GIB, None)]),
        (["UNIFIED"], [(None, 3 * GIB)]),
        (["PROCESS_BYTES=0"], [(5 * GIB, None)]),
        (["PROCESS_BYTES=-1ull"], [(5 * GIB, None)]),
        (["LIST_REFUSED"], [(5 * GIB, None)]),
        (["LONG_ENTRIES"], [(5 * GIB, 3 * GIB)]),
        (["LONG_ENTRIES", "PROCESSES=2"], [(5 * GIB, None)]),
    ],
    ids=[
        "old driver",
        "MIG",
        "not supported",
        "zero in a container",
        "None",
        "list refused",
        "one long entry",
        "garbled entries",
    ],
)
def test_the_device_and_the_jobs_share_are_recorded_or_unknown(tmp_path, macros, expected):
    watched = watch_with(tmp_path, *macros)
    assert figures(watched) == expected
    assert watched.done.stderr.count("at its peak") == 1 and "No GPU" not in watched.done.stderr


def test_under_the_hosts_pids_the_share_is_unknown_and_others_are_what_was_there_before(tmp_path):
    watched = watch_with(tmp_path, pid_file="absent")
    assert figures(watched) == [(5 * GIB, None)]
    assert "this job unknown" in watched.done.stderr
    assert "Other processes take 5 GiB" in watched.done.stderr


def test_a_job_runs_and_ends_while_nvml_is_still_starting(tmp_path):
    watched = watch_with(tmp_path, "SLOW_START", job=PRELUDE + "wait_for('TreeSample', 3)")
    assert (watched.done.returncode, watched.report["gpus"]) == (0, [])
    assert "NVML had not started yet" in watched.done.stderr and "No GPU" not in watched.done.stderr


@pytest.mark.parametrize(("library", "others"), [("libother.so", 5 * GIB), ("libcuda.so.1", None)])
def test_a_late_first_reading_is_of_others_only_if_the_job_has_not_loaded_cuda(
    tmp_path, library, others
):
    run(["cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / library], check=True)
    job = PRELUDE + f"ctypes.CDLL('./{library}')\nopen('start', 'w')\nwait_for('GpuSample')"
    [gpu] = watch_with(tmp_path, "SLOW_START", job=job, pid_file="absent").report["gpus"]
    assert (gpu["peak_device_bytes"], gpu["others_bytes"]) == (5 * GIB, others)


def test_with_nvidia_ml_py_12_535_and_an_old_driver_only_the_share_is_unknown(tmp_path):
    as_in_12_535 = (
        "import pynvml; vars(pynvml).pop('nvmlDeviceGetComputeRunningProcesses_v2', None)\n"
        "from tfleak.cli.main import main; main()"
    )
    command = [sys.executable, "-c", as_in_12_535, "run", "-o", "out", script(tmp_path, JOB)]
    done = run(command, env=stand_in(tmp_path, "OLD_DRIVER"), cwd=tmp_path)
    assert figures(Watched(done, tmp_path / "out")) == [(6 * GIB, None)]
    assert "Traceback" not in done.stderr


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("devices", "visible"),
    [("2,0", [2, 0]), ("GPU-a1", [1]), ("1,9,2", [1]), ("", []), ("GPU-a", [])],
)
def test_the_job_is_on_the_first_card_that_cuda_visible_devices_names(tmp_path, devices, visible):
    env = {**simulated_gpu.environment(cards=3), "CUDA_VISIBLE_DEVICES": devices}
    job = TAKES_A_GIB if visible else JOB
    watched = watch(tmp_path, script(tmp_path, job), env=env | OUTSIDE_A_CONTAINER, cwd=tmp_path)
    assert [gpu["index"] for gpu in watched.report["gpus"] if gpu["visible"]] == sorted(visible)
    assert figures(watched) == [
        (WITH_ITS_CONTEXT, WITH_ITS_CONTEXT) if [card] == visible[:1] else (0, None)
        for card in range(3)
    ]


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("machine", "share"),
    [(OUTSIDE_A_CONTAINER, WITH_ITS_CONTEXT), ({}, None)],
    ids=["host", "container"],
)
def test_another_job_on_the_card_is_not_this_ones_share(tmp_path, machine, share):
    env = simulated_gpu.environment(mib=4096) | machine
    with job_that_holds_a_gib(env):
        watched = watch(tmp_path, script(tmp_path, TAKES_A_GIB), env=env)
    assert figures(watched) == [(2 * WITH_ITS_CONTEXT, share)]
    assert "Other processes take 1.1 GiB of GPU 0's 4 GiB" in watched.done.stderr


@pytest.mark.tensorflow
def test_attach_in_a_container_does_not_call_the_jobs_memory_other_processes(tmp_path):
    env, out = simulated_gpu.environment(mib=4096), tmp_path / "out"
    with job_that_holds_a_gib(env) as job:
        watched = Watched(tfleak("attach", job.pid, "--max-seconds", 2, "-o", out, env=env), out)
    [gpu] = watched.report["gpus"]
    assert (gpu["peak_device_bytes"], gpu["peak_process_bytes"]) == (WITH_ITS_CONTEXT, None)
    assert gpu["others_bytes"] is None and "Other processes" not in watched.done.stderr
    assert any("so it was not judged" in text for text in watched.report["details"])


def test_a_gpu_that_is_lost_in_mid_run_is_said_to_be(tmp_path):
    watched = watch_with(tmp_path, job=JOB + LOSES_ITS_GPU)
    assert (watched.done.returncode, figures(watched)) == (0, [(5 * GIB, 3 * GIB)])
    assert "GPU 0 was lost at step 0" in watched.done.stderr


@pytest.mark.tensorflow
def test_doctor_says_what_can_be_measured(tmp_path):
    env = {**simulated_gpu.environment(cards=2), "CUDA_VISIBLE_DEVICES": "1"}
    rows = {line[:18].strip(): line[18:] for line in tfleak("doctor", env=env).stdout.splitlines()}
    assert rows["stages"] == rows["lines"] == "measured by the ledger"
    assert rows["TensorFlow"].startswith("2.") and rows["malloc"].startswith("libc")
    assert "hidden" in rows["GPU 0"] and rows["GPU 1"] == "Simulated GPU, 0 B of 80 GiB in use"


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a GPU")
def test_no_gpu_is_said_in_one_line(tmp_path):
    watched = watch(tmp_path, "--verbose", script(tmp_path, ""))
    assert watched.report["gpus"] == []
    assert watched.done.stderr.count("GPU") == 1


@pytest.mark.gpu
def test_real_devices_match_nvidia_smi_and_show_what_the_job_takes(tmp_path):
    listed = run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]).stdout.splitlines()
    gpus = watch(tmp_path, script(tmp_path, TAKES_A_GIB)).report["gpus"]
    assert all(gpu["is_mig_instance"] or gpu["name"] in listed for gpu in gpus)
    assert max(gpu["peak_device_bytes"] or gpu["peak_process_bytes"] for gpu in gpus) >= GIB
    assert all(GIB <= (gpu["peak_process_bytes"] or GIB) < 2 * GIB for gpu in gpus)
