"""The memory limit that the job lives under, its use of that, and whether the kernel killed."""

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
_MIB = 1 << 20
ADDRESS_SPACE, SLURM, SLURM_TASK = "ulimit -v", "Slurm", "Slurm, for each task"


class MemoryLimit:
    """A job that the supervisor starts inherits its cgroup, its variables and its `ulimit`."""

    def __init__(self, root: Path | None = None, pid: int | None = None) -> None:
        self._root, self._pid = root or ROOT, pid
        self._groups = list(_cgroup_and_ancestors(self._root, pid))
        self._kills_before = self._kills()
        machine = psutil.virtual_memory()
        self.bytes: int = machine.total
        self.available: int = machine.available
        self.unused: int = machine.free
        self.source = "RAM"
        self._limiting: Path | None = None
        for group in self._groups:
            # In v1, this also covers ancestors that a container cannot see.
            inherited = _fields(group / "memory.stat").get("hierarchical_memory_limit")
            own = (_read(group / name).strip() for name in _LIMIT_FILES)
            limits = [int(text) for text in own if text.isdigit()]
            if limits and min(limits) <= self.bytes and min(limits) < machine.total:
                self.bytes, self.source, self._limiting = min(limits), "cgroup", group
            elif inherited and inherited < self.bytes:
                self.bytes, self.source, self._limiting = inherited, "cgroup", group
        self._of_variables = list(_own_limits(pid))
        for source, size in self._of_variables:
            if 0 < size < self.bytes:
                self.bytes, self.source, self._limiting = size, source, None
        self.kills_all = any(_read(g / "memory.oom.group").strip() == "1" for g in self._groups)

    def sample(self) -> CgroupSample | None:
        """Of the cgroup that has the limit, or else the job's own."""
        for group in [self._limiting] if self._limiting else self._groups:
            stat = _fields(group / "memory.stat")
            for anonymous, shared, cached in (
                ("anon", "shmem", "file"),
                ("total_rss", "total_shmem", "total_cache"),
            ):
                if anonymous in stat:  # the kernel counts shared memory as cache too
                    files = max(stat.get(cached, 0) - stat.get(shared, 0), 0)
                    return CgroupSample(stat[anonymous], stat.get(shared, 0), files)
        return None

    def in_use(self, own: int = 0) -> int:
        """Without the pages that the kernel would drop before it killed anything. `own` is the
        job's use, for a limit that nothing else shares."""
        if self.source not in ("RAM", "cgroup"):
            return own
        sample = self.sample() if self._limiting else None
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
        if self._limiting is None:
            return True
        return self._is_slurms_cgroup() or self._holds_launcher(rank_variable)

    def _is_slurms_cgroup(self) -> bool:
        """Tell whether the limiting cgroup is that of a whole Slurm job or step.

        Slurm's launcher lives outside it. A container may hide the cgroup's path, and then the
        limit is known by its size.
        """
        assert self._limiting
        if any(part.startswith("task_") for part in self._limiting.parts):
            return False
        if any(group.name.startswith("step_") for group in self._groups):
            return True
        return (SLURM, self.bytes) in self._of_variables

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
                return self._limiting in list(_cgroup_and_ancestors(self._root, pid))
            pid = self._parent_of(pid)
        return False

    def _parent_of(self, pid: int | str) -> int:
        found = re.search(r"^PPid:\s+(\d+)", _read(self._root / f"proc/{pid}/status"), re.M)
        return int(found[1]) if found else 0

    def killed_something(self) -> bool:
        return self._kills() > self._kills_before

    def _kills(self) -> int:
        """The machine's own count serves where no cgroup has one."""
        for group in self._groups:
            counts = _fields(group / "memory.events") or _fields(group / "memory.oom_control")
            if "oom_kill" in counts:
                return counts["oom_kill"]
        return _fields(Path("/proc/vmstat")).get("oom_kill", 0)


def _own_limits(pid: int | None) -> Iterator[tuple[str, int]]:
    with contextlib.suppress(psutil.Error, AttributeError):  # only Linux tells another's rlimit
        process = psutil.Process(pid)
        yield ADDRESS_SPACE, process.rlimit(psutil.RLIMIT_AS)[0]
        variables = process.environ() if pid else os.environ
        slurm = {
            n: int(v) for n, v in variables.items() if n.startswith("SLURM_") and v.isdecimal()
        }
        yield SLURM, slurm.get("SLURM_MEM_PER_NODE", 0) * _MIB
        for unit in ("CPU", "GPU"):
            size = slurm.get(f"SLURM_MEM_PER_{unit}", 0) * _MIB
            if on_node := slurm.get(f"SLURM_{unit}S_ON_NODE"):
                yield SLURM, size * on_node
            else:
                yield SLURM_TASK, size * slurm.get(f"SLURM_{unit}S_PER_TASK", 0)


def _cgroup_and_ancestors(root: Path, pid: int | None) -> Iterator[Path]:
    lines = _read(root / f"proc/{pid or 'self'}/cgroup").splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines if line.count(":") >= 2):
        if controllers == "" or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            relative = Path(path.lstrip("/"))
            # A container often mounts its own group at the top, under a path that it cannot see.
            yield from (mount / folder for folder in (relative, *relative.parents))


def _fields(path: Path) -> dict[str, int]:
    pairs = (line.partition(" ")[::2] for line in _read(path).splitlines())
    return {name: int(value) for name, value in pairs if value.isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
