import json
import re
import shlex

import pytest
from support import MIB, TFLEAK, run, script

from tfleak.supervisor.limits import MemoryLimit


def machine(root, files):
    for name, text in files.items():
        script(root, text, name)
    return MemoryLimit(root)


def test_an_ancestors_limit_applies_in_cgroup_v2(tmp_path):
    limit = machine(
        tmp_path,
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/memory.max": f"{300 * MIB}\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/step/memory.events": "oom 2\noom_kill 1\n",
        },
    )
    assert (limit.bytes, limit.source, limit.killed_something()) == (300 * MIB, "cgroup", False)
    script(tmp_path, "oom 3\noom_kill 2\n", "sys/fs/cgroup/job/step/memory.events")
    assert limit.killed_something()


def test_a_container_sees_its_v1_limit_at_the_top_of_the_mount(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/1\n4:memory:/docker/1\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(200 * MIB),
    }
    assert machine(tmp_path, files).bytes == 200 * MIB


def test_with_no_limit_it_is_the_ram(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
    }
    assert machine(tmp_path, files).source == "RAM"


def test_memory_high_counts_as_a_job_all_but_stops_above_it(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/memory.max": f"{300 * MIB}\n",
        "sys/fs/cgroup/job/memory.high": f"{250 * MIB}\n",
        "sys/fs/cgroup/job/memory.oom.group": "1\n",
    }
    limit = machine(tmp_path, files)
    assert (limit.bytes, limit.source, limit.kills_all) == (250 * MIB, "cgroup", True)


@pytest.mark.parametrize(
    ("variables", "source"),
    [
        ({"SLURM_MEM_PER_NODE": "600"}, "Slurm"),
        ({"SLURM_MEM_PER_CPU": "150", "SLURM_CPUS_ON_NODE": "4"}, "Slurm"),
        ({"SLURM_MEM_PER_GPU": "300", "SLURM_GPUS_ON_NODE": "2"}, "Slurm"),
        ({"SLURM_MEM_PER_NODE": "0"}, "RAM"),
    ],
)
def test_slurms_limit_counts_without_a_cgroup(tmp_path, monkeypatch, variables, source):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    limit = machine(tmp_path, {})
    assert (limit.source, limit.bytes == 600 * MIB) == (source, source == "Slurm")
    assert (limit.in_use(own=5) == 5) == (source == "Slurm")


def test_ulimit_v_counts_address_space_that_is_never_touched(tmp_path):
    job = script(tmp_path, "import mmap, time\nroom = mmap.mmap(-1, 1 << 30)\ntime.sleep(0.4)")
    words = shlex.join([*TFLEAK, "run", "-o", str(tmp_path / "out"), str(job)])
    assert run(["bash", "-c", f"ulimit -v {2 << 20}; {words}"]).returncode == 0
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["run"]["limit_bytes"], report["run"]["limit_source"]) == (2 << 30, "ulimit -v")
    room = re.search(r"of the ([\d,]+) MiB that `ulimit -v` leaves", report["forecast"]["summary"])
    assert 700 < int(room[1]) < 1024


def test_memory_for_each_cpu_is_the_tasks_own_where_only_its_cpus_are_known(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "150")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    limit = machine(tmp_path, {})
    assert (limit.bytes, limit.is_shared("SLURM_PROCID")) == (300 * MIB, False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "6")
    limit = machine(tmp_path, {})
    assert (limit.bytes, limit.is_shared("SLURM_PROCID")) == (900 * MIB, True)


@pytest.mark.parametrize(
    ("own", "launchers", "limited", "is_shared"),
    [
        ("pod", "pod", "pod", True),
        ("pod/rank", "pod/launcher", "pod", True),
        ("pod/rank", "pod", "pod/rank", False),
        ("pod", None, "pod", False),
        ("job_7/step_0/user/task_1", "job_7/step_0/slurm", "job_7/step_0/user", True),
        ("job_7/step_0/user/task_1", "job_7/step_0/slurm", "job_7/step_0/user/task_1", False),
    ],
    ids=["one container", "a parent", "its own", "its own container", "Slurm's step", "its task"],
)
def test_a_cgroup_is_shared_if_the_other_ranks_start_in_it(
    tmp_path, own, launchers, limited, is_shared
):
    """Process 20 is a shell script of the rank's, and process 10 is the launcher."""
    files = {
        f"sys/fs/cgroup/{limited}/memory.max": f"{300 * MIB}\n",
        "proc/self/cgroup": f"0::/{own}\n",
        "proc/self/status": "PPid:\t20\n",
        "proc/20/cgroup": f"0::/{own}\n",
        "proc/20/environ": "LOCAL_RANK=1\0",
        "proc/20/status": f"PPid:\t{10 if launchers else 0}\n",
        "proc/10/cgroup": f"0::/{launchers}\n",
        "proc/10/environ": "RANK=0\0",
    }
    assert machine(tmp_path, files).is_shared("LOCAL_RANK") is is_shared
