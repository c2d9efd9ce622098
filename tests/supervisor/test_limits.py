from support import MIB, script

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
