"""Finds the job's memory limit, measures its use, and detects the kernel's OOM kills."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from tfleak.recording.events import CgroupSample

ROOT = Path("/")
# Above memory.high a job is not killed, but is slowed until it all but stops.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The names in memory.stat of anonymous memory, shared memory and the page cache.
_V2_STAT_NAMES = ("anon", "shmem", "file")
_V1_STAT_NAMES = ("total_rss", "total_shmem", "total_cache")
_MIB = 1 << 20
ADDRESS_SPACE, SLURM, SLURM_TASK = "ulimit -v", "Slurm", "Slurm, for each task"


class MemoryLimit:
    """The tightest of the machine's RAM, the cgroup limits, `ulimit -v` and Slurm's limit.

    Without a `pid` these are the supervisor's own, which a job that it starts inherits.
    """

    def __init__(self, root: Path | None = None, pid: int | None = None) -> None:
        self._root, self._pid = root or ROOT, pid
        self._groups = list(_cgroup_and_ancestors(self._root, pid))
        self._oom_kills_at_start = self._count_oom_kills()
        machine = psutil.virtual_memory()
        self.bytes: int = machine.total
        self.available: int = machine.available
        self.unused: int = machine.free
        self.source = "RAM"
        self._limiting_cgroup: Path | None = None
        for group in self._groups:
            # In v1, this also covers ancestors that a container cannot see.
            inherited = _read_counters(group / "memory.stat").get("hierarchical_memory_limit")
            own = _cgroup_limit(group)
            if own is not None and own <= self.bytes and own < machine.total:
                self._set_limit(own, "cgroup", group)
            elif inherited and inherited < self.bytes:
                self._set_limit(inherited, "cgroup", group)
        self._process_limits = list(_read_process_limits(pid))
        for source, size in self._process_limits:
            if 0 < size < self.bytes:
                self._set_limit(size, source, None)
        # Whether an OOM kill takes every process in the cgroup.
        self.kills_all = any(
            _read(group / "memory.oom.group").strip() == "1" for group in self._groups
        )

    def _set_limit(self, size: int, source: str, cgroup: Path | None) -> None:
        self.bytes = size
        self.source = source
        self._limiting_cgroup = cgroup

    def sample(self) -> CgroupSample | None:
        """Return the memory use of the cgroup that has the limit, or else of the job's own."""
        groups = [self._limiting_cgroup] if self._limiting_cgroup else self._groups
        for group in groups:
            stat = _read_counters(group / "memory.stat")
            for anonymous, shared, cached in (_V2_STAT_NAMES, _V1_STAT_NAMES):
                if anonymous in stat:
                    # The kernel counts shared memory as cache too.
                    files = max(stat.get(cached, 0) - stat.get(shared, 0), 0)
                    return CgroupSample(stat[anonymous], stat.get(shared, 0), files)
        return None

    def in_use(self, own: int = 0) -> int:
        """Return the bytes that count against the limit, without reclaimable pages.

        `own` is the job's use, and is the answer for a limit that nothing else shares.
        """
        if self.source not in ("RAM", "cgroup"):
            return own
        sample = self.sample() if self._limiting_cgroup else None
        if sample:
            return sample.anonymous + sample.shared
        machine = psutil.virtual_memory()
        return machine.total - machine.available

    def free(self) -> int:
        return min(self.available, self.bytes - self.in_use())

    def is_shared(self, rank_variable: str) -> bool:
        """Tell whether the other ranks on this node live under the same limit."""
        if self.source in (ADDRESS_SPACE, SLURM_TASK):
            return False
        if self._limiting_cgroup is None:
            return True
        return self._is_slurms_cgroup() or self._holds_launcher(rank_variable)

    def _is_slurms_cgroup(self) -> bool:
        """Tell whether the limiting cgroup is that of a whole Slurm job or step.

        Slurm's launcher lives outside it. A container may hide the cgroup's path, and then the
        limit is known by its size.
        """
        assert self._limiting_cgroup
        if any(part.startswith("task_") for part in self._limiting_cgroup.parts):
            return False
        if any(group.name.startswith("step_") for group in self._groups):
            return True
        return (SLURM, self.bytes) in self._process_limits

    def _holds_launcher(self, rank_variable: str) -> bool:
        """Tell whether the process that started this rank is in the limiting cgroup as well.

        That is the nearest ancestor without the rank's number. A container that was made for one
        rank has no such process inside it.
        """
        pid = self._parent_of(self._pid or "self")
        prefix = f"{rank_variable}="
        while pid:
            variables = _read(self._root / f"proc/{pid}/environ").split("\0")
            if not any(variable.startswith(prefix) for variable in variables):
                return self._limiting_cgroup in list(_cgroup_and_ancestors(self._root, pid))
            pid = self._parent_of(pid)
        return False

    def _parent_of(self, pid: int | str) -> int:
        found = re.search(r"^PPid:\s+(\d+)", _read(self._root / f"proc/{pid}/status"), re.M)
        return int(found[1]) if found else 0

    def killed_something(self) -> bool:
        """Return whether there has been an OOM kill since this object was made."""
        return self._count_oom_kills() > self._oom_kills_at_start

    def _count_oom_kills(self) -> int:
        """Return the nearest cgroup's count of OOM kills, or else the machine's."""
        for group in self._groups:
            counts = _read_counters(group / "memory.events") or _read_counters(
                group / "memory.oom_control"
            )
            if "oom_kill" in counts:
                return counts["oom_kill"]
        return _read_counters(Path("/proc/vmstat")).get("oom_kill", 0)


def _cgroup_limit(group: Path) -> int | None:
    """Return the lowest limit that is set on this cgroup itself, or None."""
    values = [_read(group / name).strip() for name in _LIMIT_FILES]
    return min((int(value) for value in values if value.isdigit()), default=None)


def _read_process_limits(pid: int | None) -> Iterator[tuple[str, int]]:
    """Yield the source and size of the process's `ulimit -v` and Slurm limits.

    A size of 0 or less means that there is no such limit.
    """
    with contextlib.suppress(psutil.Error, AttributeError):  # only Linux tells another's rlimit
        process = psutil.Process(pid)
        yield ADDRESS_SPACE, process.rlimit(psutil.RLIMIT_AS)[0]
        variables = process.environ() if pid else os.environ
        slurm = {}
        for name, value in variables.items():
            if name.startswith("SLURM_") and value.isdecimal():
                slurm[name] = int(value)
        yield SLURM, slurm.get("SLURM_MEM_PER_NODE", 0) * _MIB
        for unit in ("CPU", "GPU"):
            size = slurm.get(f"SLURM_MEM_PER_{unit}", 0) * _MIB
            if on_node := slurm.get(f"SLURM_{unit}S_ON_NODE"):
                yield SLURM, size * on_node
            else:
                yield SLURM_TASK, size * slurm.get(f"SLURM_{unit}S_PER_TASK", 0)


def _cgroup_and_ancestors(root: Path, pid: int | None) -> Iterator[Path]:
    """Yield the folder of the process's memory cgroup, and then those of its ancestors."""
    for line in _read(root / f"proc/{pid or 'self'}/cgroup").splitlines():
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if controllers == "":  # cgroup v2
            mount = root / "sys/fs/cgroup"
        elif "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup/memory"
        else:
            continue
        relative = Path(path.lstrip("/"))
        # A container often mounts its own group at the top, under a path that it cannot see.
        for folder in (relative, *relative.parents):
            yield mount / folder


def _read_counters(path: Path) -> dict[str, int]:
    """Parse a file of `name number` lines. An unreadable file has no counters."""
    counters = {}
    for line in _read(path).splitlines():
        name, _, value = line.partition(" ")
        if value.isdigit():
            counters[name] = int(value)
    return counters


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
