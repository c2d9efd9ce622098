"""The memory limit that the job lives under, and whether the kernel killed for it."""

from collections.abc import Iterator
from pathlib import Path

import psutil


class MemoryLimit:
    """The job inherits the supervisor's cgroup, so this reads the supervisor's own."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._groups = list(_cgroup_and_ancestors(root))
        self._kills_before = self._kills()
        self.bytes: int = psutil.virtual_memory().total
        self.source = "RAM"
        for group in self._groups:
            for name in ("memory.max", "memory.limit_in_bytes"):
                limit = _read(group / name).strip()
                if limit.isdigit() and int(limit) < self.bytes:
                    self.bytes, self.source = int(limit), "cgroup"

    def killed_something(self) -> bool:
        return self._kills() > self._kills_before

    def _kills(self) -> int:
        for group in self._groups:
            for line in (
                _read(group / "memory.events") + _read(group / "memory.oom_control")
            ).splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return 0


def _cgroup_and_ancestors(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            relative = Path(path.lstrip("/"))
            # A container often mounts its own group at the top, under a path that it cannot see.
            yield from (mount / folder for folder in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
