"""Jobs of more than one process: children, and ranks."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import JOBS, MIB, line_of, script, tfleak, watch, watch_job

from tfleak.agent import ranks


@pytest.mark.parametrize(("kind", "mib"), [("fork", 200), ("spawn", 200), ("program", 120)])
def test_a_leak_in_children_is_one_finding_at_its_line(tmp_path, kind, mib):
    [finding] = watch_job(tmp_path, "children.py", arguments=[kind]).report["findings"]
    assert (finding["verdict"], finding["line"]) == ("leak", line_of("children.py", "kept"))
    assert (finding["kept_by"], finding["growth"]["per"]) == ("KEPT", "step")
    assert finding["held_bytes"] == pytest.approx(mib * MIB, rel=0.35)


def test_workers_that_are_replaced_every_epoch_do_not_leak(tmp_path):
    report = watch_job(tmp_path, "children.py", arguments=["replaced_every_epoch"]).report
    assert [finding["verdict"] for finding in report["findings"]] == ["retained"]


def test_workers_whose_small_buffers_are_filling_do_not_leak(tmp_path):
    assert watch_job(tmp_path, "children.py", arguments=["bounded"]).report["verdict"] == "healthy"


def test_children_that_pile_up(tmp_path):
    [finding] = watch_job(tmp_path, "children.py", arguments=["piling_up"]).report["findings"]
    assert (finding["kind"], finding["line"]) == (
        "children-pile-up",
        line_of("children.py", "started"),
    )


RANKED = """
import os, time, tfleak
kept = []
for _ in range(30):
    tfleak.step()
    kept.append(b"x" * (2 << 20) if os.environ["SLURM_PROCID"] == os.environ["LEAKS"] else None)
    time.sleep(0.003)
"""


def srun(folder, size, leaks, *options, **more):
    job = script(folder, RANKED)

    def one(rank):
        env = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(size), "SLURM_JOB_ID": "7"}
        return tfleak("run", *options, job, env={**env, "LEAKS": str(leaks), **more}, cwd=folder)

    with ThreadPoolExecutor(size) as threads:
        assert [done.returncode for done in threads.map(one, range(size))] == [0] * size


def merged(*folders):
    return json.loads(tfleak("report", *folders, "--format", "json").stdout)


def test_ranks_share_a_folder_and_a_requeued_job_gets_a_new_attempt(tmp_path):
    out = tmp_path / "out"
    srun(tmp_path, 3, 2, "-o", out)
    first = json.loads((out / "report.json").read_text())
    assert [row["rank"] for row in first["ranks"] if row["differs"]] == [2]
    assert (
        first["details"][0] == "Rank 2 of 3 differs: the others do not have the leak at job.py:6."
    )
    srun(tmp_path, 4, 0, "-o", out, SLURM_RESTART_COUNT="1")
    assert sorted(path.name for path in (out / "attempt-2").glob("rank-*")) == [
        f"rank-{n}" for n in range(4)
    ]
    assert merged(out)["findings"][0]["ranks"] == [0]
    assert json.loads((out / "report.json").read_text()) == first
    assert "Rank 1 of 3 left no recording here." in merged(out / "rank-0", out / "rank-2")["notes"]


def test_ranks_choose_the_same_default_folder(tmp_path):
    srun(tmp_path, 2, 9)
    [folder] = (tmp_path / "tfleak-reports").iterdir()
    assert merged(folder)["details"][0] == "All 2 ranks are alike."


def test_ranks_under_one_tfleak_are_told_apart(tmp_path):
    launch = "for n in 0 1; do SLURM_PROCID=$n python job.py & done; wait"
    script(tmp_path, RANKED)
    env = ["env", "SLURM_STEP_NUM_TASKS=2", "LEAKS=1"]
    report = watch(tmp_path, "--", *env, "sh", "-c", launch, cwd=tmp_path).report
    assert [(row["rank"], row["verdict"]) for row in report["ranks"]] == [
        (0, "healthy"),
        (1, "leak"),
    ]


@pytest.mark.tensorflow
def test_two_real_workers_on_loopback_one_of_them_leaking(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (a, b)]}

    def worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        env = {"TF_CONFIG": config, "no_proxy": "127.0.0.1"}
        return tfleak("run", "-o", tmp_path / "out", "two_workers.py", env=env, cwd=JOBS)

    with ThreadPoolExecutor(2) as threads:
        assert [done.returncode for done in threads.map(worker, (0, 1))] == [0, 0]
    report = merged(tmp_path / "out")
    [leak] = report["findings"]
    assert (leak["rank"], leak["line"]) == (1, line_of("two_workers.py", "leak"))
    assert [(row["steps"], bool(row["differs"])) for row in report["ranks"]] == [
        (60, False),
        (60, True),
    ]


@given(st.dictionaries(st.sampled_from(["chief", "worker", "ps"]), st.integers(1, 4), min_size=2))
def test_every_task_of_a_cluster_has_a_rank_of_its_own(sizes):
    cluster = {role: ["host:1"] * size for role, size in sizes.items()}
    tasks = [{"type": role, "index": n} for role, size in sizes.items() for n in range(size)]
    found = [ranks.find({"TF_CONFIG": json.dumps({"cluster": cluster, "task": t})}) for t in tasks]
    assert sorted(rank.number for rank in found) == list(range(len(tasks)))
    assert len({rank.cluster for rank in found}) == 1


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"},
        {"TF_CONFIG": "[1]"},
        {"RANK": "first", "WORLD_SIZE": "2"},
        {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "4000"},
    ],
    ids=["a batch script outside srun", "a broken TF_CONFIG", "not a number", "srun --pty"],
)
def test_these_are_not_ranks(environment):
    assert ranks.find(environment) is None


def test_a_task_that_is_started_from_such_a_shell_is_a_rank():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as task:
        inherited = {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(task.pid)}
        rank = ranks.find({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "8", **inherited})
    assert (rank.number, rank.size) == (2, 8)


def test_horovods_rank_comes_before_that_of_the_slurm_task_that_ran_it():
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    rank = ranks.find({"HOROVOD_RANK": "3", "HOROVOD_SIZE": "4", **slurm})
    assert (rank.number, rank.size) == (3, 4)


SRUN = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7"}
LAYOUT = {"SLURM_PROCID": "9", "SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
HOSTS = {"chief": ["a:1"], "worker": ["a:2", "b:1"]}


@pytest.mark.parametrize(
    ("environment", "number", "size", "on_node"),
    [
        ({**SRUN, "RANK": "6", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, 6, 8, 4),
        ({**SRUN, "RANK": "6", "WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 6, 8, 4),
        ({**SRUN, "RANK": "0", "WORLD_SIZE": "2"}, 1, 2, None),
        ({**SRUN, "SLURM_NNODES": "1"}, 1, 2, 2),
        ({**LAYOUT, "SLURM_NODEID": "1"}, 9, 11, 4),
        ({**LAYOUT, "SLURM_NODEID": "2"}, 9, 11, 3),
        ({**LAYOUT, "SLURM_STEP_TASKS_PER_NODE": "4(x"}, 9, 11, None),
        ({**LAYOUT, "PMI_RANK": "9", "PMI_SIZE": "11", "SLURM_NODEID": "2"}, 9, 11, 3),
        ({"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}, 1, 4, 2),
        ({"HOROVOD_RANK": "3", "HOROVOD_SIZE": "4", "HOROVOD_LOCAL_SIZE": "2"}, 3, 4, 2),
        (
            {"TF_CONFIG": json.dumps({"cluster": HOSTS, "task": {"type": "worker", "index": 0}})},
            *(1, 3, 2),
        ),
    ],
    ids=[
        "srun torchrun",
        "srun and another launcher",
        "a RANK that the batch script exported",
        "one node",
        "a full node",
        "the last node",
        "a broken layout",
        "srun with PMI",
        "MPICH",
        "Horovod",
        "TF_CONFIG",
    ],
)
def test_a_rank_and_how_many_its_node_has(environment, number, size, on_node):
    rank = ranks.find(environment)
    assert (rank.number, rank.size, rank.on_node) == (number, size, on_node)


def test_under_srun_torchrun_ranks_share_a_folder_and_the_nodes_limit(tmp_path):
    """One Slurm task starts three ranks of over 100 MiB, on a node with 250 MiB."""
    job = script(tmp_path, "import time\ntable = b'x' * (100 << 20)\ntime.sleep(2)")
    node = {**SRUN, "SLURM_MEM_PER_NODE": "250", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "3"}

    def one(rank):
        return tfleak("run", "-o", tmp_path / "out", job, env={**node, "RANK": str(rank)})

    with ThreadPoolExecutor(3) as threads:
        assert [done.returncode for done in threads.map(one, (3, 4, 5))] == [0] * 3
    folders = sorted(path for path in (tmp_path / "out").iterdir() if path.is_dir())
    assert [folder.name for folder in folders] == ["rank-3", "rank-4", "rank-5"]
    assert merged(tmp_path / "out")["forecast"]["fits"] is False
    assert json.loads((folders[0] / "report.json").read_text())["forecast"]["fits"] is None
