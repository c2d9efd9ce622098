"""Finds this process's rank in a distributed job, from the variables that its launcher sets."""

from __future__ import annotations

import json
import os
import zlib
from typing import Any, Mapping, NamedTuple


class _Launcher(NamedTuple):
    """The names of a launcher's variables."""

    rank: str
    size: str
    local_size: tuple[str, ...]  # the number of ranks on this node
    job: tuple[str, ...]  # together these identify one launch


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", ("LOCAL_WORLD_SIZE",), ("SLURM_STEP_ID",))
_SLURM = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", (), ("SLURM_STEP_ID",))
# The inner launchers come first: Horovod may run under mpirun, and mpirun under Slurm.
_LAUNCHERS = (
    _Launcher(
        "HOROVOD_RANK",
        "HOROVOD_SIZE",
        ("HOROVOD_LOCAL_SIZE",),
        ("HOROVOD_GLOO_RENDEZVOUS_PORT", "PMIX_NAMESPACE"),
    ),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"), ("PMI_JOBID",)),
    _SLURM,
)
_SLURM_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT")
_ROLES = ("chief", "master", "worker", "ps", "evaluator")


class Rank(NamedTuple):
    """A process's place among the `size` processes of a distributed job."""

    number: int
    size: int
    job: str  # the same for all ranks of one launch; empty if the launcher does not say
    cluster: str  # the same for all ranks, and perhaps for every launch
    on_node: int | None  # how many ranks this node runs, if the launcher says
    variable: str  # an environment variable that each rank has, and its launcher lacks


def find(environment: Mapping[str, str]) -> Rank | None:
    """Return the rank that this environment belongs to, or None for a job of one process."""
    slurm = [environment.get(name, "") for name in _SLURM_JOB_VARIABLES]
    launcher = _innermost_launcher(environment)
    if launcher is None:
        return _rank_from_tf_config(environment.get("TF_CONFIG", ""), "-".join(filter(None, slurm)))
    size = _number(environment, launcher.size)
    name = "-".join(filter(None, (*slurm, *map(environment.get, launcher.job))))
    on_node = _number(environment, *launcher.local_size) or _ranks_on_slurm_node(environment, size)
    number = _number(environment, launcher.rank)
    variable = launcher.rank
    if launcher is _TORCHRUN and "LOCAL_RANK" in environment:
        variable = "LOCAL_RANK"  # a Kubernetes operator gives torchrun itself a RANK
    return Rank(number, size, name, _short_hash(name or str(size)), on_node or None, variable)


def _innermost_launcher(environment: Mapping[str, str]) -> _Launcher | None:
    """Return the launcher that started this process as one of several, if any did."""

    def has_started_several(launcher: _Launcher) -> bool:
        if launcher is _SLURM and _is_in_srun_shell(environment):
            return False
        has_rank = environment.get(launcher.rank, "").isdecimal()
        return has_rank and _number(environment, launcher.size) > 1

    outer = next(filter(has_started_several, _LAUNCHERS), None)
    if not has_started_several(_TORCHRUN):
        return outer
    # RANK is not always torchrun's. A batch script may have exported one value for all its tasks.
    is_torchrun = any(name in environment for name in ("LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"))
    if outer is None or is_torchrun:
        return _TORCHRUN
    has_more_ranks = _number(environment, _TORCHRUN.size) > _number(environment, outer.size)
    return _TORCHRUN if has_more_ranks else outer


def _number(environment: Mapping[str, str], *names: str) -> int:
    """Return the first of these variables that is a whole number, or else 0."""
    texts = (environment.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal()), 0)


def _ranks_on_slurm_node(environment: Mapping[str, str], size: int) -> int:
    """Return how many of `size` ranks Slurm's layout puts on this node, or 0 if it is unknown."""
    if _number(environment, "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES") == 1:
        return size
    layout = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    runs = []  # "4(x2),3" is two nodes with four tasks each, and then one with three
    for part in (layout or "").split(","):
        tasks, has_repeats, nodes = part.rstrip(")").partition("(x")
        if not has_repeats:
            nodes = "1"
        if not (tasks.isdecimal() and nodes.isdecimal()):
            return 0
        runs.append((int(tasks), int(nodes)))
    all_tasks = sum(count * repeats for count, repeats in runs)
    node = _number(environment, "SLURM_NODEID")
    for tasks_here, nodes_alike in runs:
        if node < nodes_alike and all_tasks:
            return tasks_here * size // all_tasks  # each task may have started several ranks
        node -= nodes_alike
    return 0


def _is_in_srun_shell(environment: Mapping[str, str]) -> bool:
    """Return whether this runs in the shell of `srun --pty`, which only looks like a rank.

    A real task of an `srun` inside that shell has the same variables, but no terminal.
    """
    if "SLURM_PTY_PORT" not in environment:
        return False
    try:
        stdin = os.readlink(f"/proc/{environment.get('SLURM_TASK_PID', 0)}/fd/0")
    except OSError:
        return True
    return stdin.startswith("/dev/pts/")


def _rank_from_tf_config(text: str, job: str) -> Rank | None:
    """Return the rank that a TF_CONFIG value gives, numbering the tasks in the order of _ROLES."""
    try:
        config = json.loads(text)
        cluster = config["cluster"]
        role = config["task"]["type"]
        index = int(config["task"]["index"])
        sizes = {name: len(cluster.get(name, ())) for name in (*_ROLES, *sorted(cluster))}
        sizes[role] = max(sizes.get(role, 0), index + 1)  # an evaluator is not in the cluster
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    size = sum(sizes.values())
    if size < 2 or index < 0:
        return None
    roles = list(sizes)
    number = index + sum(sizes[earlier] for earlier in roles[: roles.index(role)])
    name = _short_hash(job + json.dumps(cluster, sort_keys=True))
    return Rank(number, size, job, name, _tasks_on_same_host(cluster, role, index), "TF_CONFIG")


def _tasks_on_same_host(cluster: Mapping[str, Any], role: str, index: int) -> int | None:
    """Return how many tasks of a TF_CONFIG cluster have this task's host in their address."""
    try:
        own = cluster[role][index].rpartition(":")[0]
        return sum(task.rpartition(":")[0] == own for tasks in cluster.values() for task in tasks)
    except (LookupError, TypeError, AttributeError):  # an evaluator has no address
        return None


def _short_hash(text: str) -> str:
    return f"{zlib.crc32(text.encode('utf-8', 'replace')):08x}"
