"""Finds the job's processes, and measures their memory from outside."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import psutil

# A costly reading is repeated after this many times its own cost, or sooner if it is known stale.
_TIME_PER_COST = 50
_TIME_PER_COST_IF_STALE = 10
# The tree is still while it has the same members, and its size stays within this many bytes.
_STILL_WITHIN = 4 << 20
# PSS is then read at intervals of this share of the time that it has been still, up to a limit.
_PSS_SHARE_OF_STILL_TIME, _MAX_SECONDS_BETWEEN_PSS = 0.5, 5.0
_SIZE = re.compile(rb"\n(Vm\w+|RssFile|Pss\w*|Private_Dirty):\s+(\d+) kB")
_MAX_SECONDS_BETWEEN_LISTINGS = 1.0
_COUNTER_ERROR = 512 << 10  # the kernel counts resident pages in batches, so a peak can dip a bit


@dataclass(frozen=True)
class TreeMemory:
    """The memory of all the job's processes at one moment."""

    bytes: int  # resident, with pages that members share counted once
    files: int | None  # the part of that which the kernel can drop
    highest: int  # the kernel's own record of any one member's peak, which no sampling can miss
    swapped: int
    pids: list[int]
    mapped: int = 0  # the largest address space
    all_mapped: int = 0  # the address spaces of all members together
    writable: int = 0  # the private, writable part of those
    seconds_still: float = 0.0  # since its members changed, or its size by more than a little

    @property
    def lasting(self) -> int:
        """The resident bytes that the kernel cannot drop."""
        return self.bytes - (self.files or 0)


class _Sizes(NamedTuple):
    """The memory counters of one process, in bytes. Those that the system lacks are 0."""

    resident: int
    files: int = 0  # the part of `resident` that is mapped files
    swapped: int = 0
    mapped: int = 0
    writable: int = 0
    peak_resident: int = 0
    peak_mapped: int = 0

    @property
    def lasting(self) -> int:
        return self.resident - self.files


class _RateLimit:
    """Keeps a costly reading to a fixed share of the time."""

    def __init__(self) -> None:
        self._ended = 0.0
        self._cost = 0.0

    def is_due(self, time_per_cost: int, least_seconds: float = 0.0) -> bool:
        return time.monotonic() - self._ended >= max(self._cost * time_per_cost, least_seconds)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._ended = time.monotonic()
        self._cost = time.thread_time() - began


class Stillness:
    """Tells for how long a tree has kept its members and its size."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._since = 0.0
        self._pids: list[int] = []
        self._bytes = 0

    def update(self, pids: list[int], size: int, now: float) -> None:
        if pids != self._pids or abs(size - self._bytes) > _STILL_WITHIN:
            self._pids, self._bytes, self._since = pids, size, now
        self.seconds = now - self._since


class ProcessTree:
    """Measures a process and its descendants, counting the pages that they share once.

    Reading PSS walks page tables, so it is done rarely. In between, each member's RSS is read, less
    what it was last seen to share.

    Files' pages are kept apart: processes outside the tree map the same libraries, so their PSS
    rises and falls for reasons that are not the job's.
    """

    def __init__(self, root: psutil.Process) -> None:
        self._root = root
        self._members = [self._root]
        self._seen: set[int] = set()
        self._parents: dict[psutil.Process, psutil.Process] = {}
        self._shared: dict[int, int] = {}  # by pid: the bytes to subtract from its RSS
        self._is_stale = False
        self._newest: object = None
        self._listing = _RateLimit()
        self._sharing = _RateLimit()
        self._stillness = Stillness()

    def members(self) -> list[psutil.Process]:
        """Return the job's processes, parents first.

        Only new pids are examined, so a child whose parent has gone is still the job's.
        """
        existing = set(psutil.pids())
        new, self._seen = existing - self._seen, existing
        children: dict[int, list[psutil.Process]] = defaultdict(list)
        for pid in new - {self._root.pid}:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                children[process.ppid()].append(process)
        members = [self._root, *(child for child in self._members[1:] if child.pid in existing)]
        parents = {child: self._parents[child] for child in members[1:]}
        for member in members:
            for child in children.pop(member.pid, ()):
                members.append(child)
                parents[child] = member
        self._members, self._parents = members, parents
        return members

    def memory(self) -> TreeMemory:
        """Measure the tree, listing its members again first if any may be new."""
        if self._listing.is_due(_TIME_PER_COST) and self._may_have_new_members():
            with self._listing.timed():
                self.members()
        found = self._read_members()
        for process in self._update_shares(found):
            # It may have called exec or exited since it was read. Its old size, less the little
            # that it shares now, would count its parent's memory a second time.
            again = _sizes(process)
            if again is None:
                del found[process]
            elif again.resident < found[process].resident:
                found[process] = again
        if not found:
            return TreeMemory(bytes=0, files=None, highest=0, swapped=0, pids=[])

        own = sum(max(sizes.lasting - self._shared[p.pid], 0) for p, sizes in found.items())
        # Members map the same libraries and data, so the largest stands for them all.
        files = max(sizes.files for sizes in found.values())
        largest = max(sizes.resident for sizes in found.values())
        pids = [process.pid for process in found]
        self._stillness.update(pids, own, time.monotonic())
        return TreeMemory(
            bytes=max(own + files, largest),
            files=files or None,
            highest=max(sizes.peak_resident for sizes in found.values()),
            swapped=sum(sizes.swapped for sizes in found.values()),
            pids=pids,
            mapped=max(sizes.mapped for sizes in found.values()),
            all_mapped=sum(sizes.mapped for sizes in found.values()),
            writable=sum(sizes.writable for sizes in found.values()),
            seconds_still=self._stillness.seconds,
        )

    def _read_members(self) -> dict[psutil.Process, _Sizes]:
        """Read each living member that has an address space of its own, parents first."""
        found: dict[psutil.Process, _Sizes] = {}
        for process in self._members:
            sizes = _sizes(process)
            if sizes is None:
                continue
            parent = self._parents.get(process)
            if parent in found and _shares_address_space(sizes, parent, found[parent]):
                continue
            found[process] = sizes
        return found

    def _may_have_new_members(self) -> bool:
        """Return whether to list the processes again, going by the last pid that Linux gave out."""
        fields = _contents("/proc/loadavg").split()
        if not fields or fields[-1] == b"0":  # some sandboxes only pretend to report it
            return True
        newest = (fields[-1], time.monotonic() // _MAX_SECONDS_BETWEEN_LISTINGS)
        has_changed = newest != self._newest
        self._newest = newest
        return has_changed

    def _update_shares(self, found: dict[psutil.Process, _Sizes]) -> list[psutil.Process]:
        """Bring up to date what each member shares, and return the members that were measured."""
        # A member that has ended, or has shrunk by an exec, leaves its part to the others.
        valid = {}
        for process, sizes in found.items():
            shared = self._shared.get(process.pid)
            if shared is not None and shared <= sizes.lasting:
                valid[process.pid] = shared
        self._is_stale |= len(valid) < len(self._shared)
        self._shared = valid

        if len(found) < 2:
            self._shared = {process.pid: 0 for process in found}
            return []
        if self._is_sharing_due():
            with self._sharing.timed():
                self._shared = {process.pid: _shared_by(process.pid) for process in found}
            self._is_stale = False
            return list(found)
        newcomers = [process for process in found if process.pid not in valid]
        for process in newcomers:  # what a newcomer shares has been counted already
            self._shared[process.pid] = _shared_by(process.pid, wholly=True)
        return newcomers

    def _is_sharing_due(self) -> bool:
        if self._is_stale:
            return self._sharing.is_due(_TIME_PER_COST_IF_STALE)
        while_still = self._stillness.seconds * _PSS_SHARE_OF_STILL_TIME
        return self._sharing.is_due(_TIME_PER_COST, min(while_still, _MAX_SECONDS_BETWEEN_PSS))


def _shares_address_space(child: _Sizes, parent: psutil.Process, before: _Sizes) -> bool:
    """Tell whether a child runs in its parent's memory, as it does between vfork and exec.

    Both then report all of that memory, even as PSS. `kcmp` would answer the question, but
    containers forbid it. An address space has two peak counters that only ever rise, so it is the
    parent's if both lie between the parent's readings from just `before` and just after. A forked
    child's peak differs, because it starts without the pages of its parent's libraries.
    """
    if not child.peak_resident or child.peak_mapped < before.peak_mapped:
        return False
    if child.peak_resident < before.peak_resident - _COUNTER_ERROR:
        return False
    after = _sizes(parent)
    if after is None or child.peak_mapped > after.peak_mapped:
        return False
    return child.peak_resident <= after.peak_resident + _COUNTER_ERROR


def _shared_by(pid: int, wholly: bool = False) -> int:
    """Return how much of a process's anonymous and shared memory is counted for other processes.

    That is all beyond its PSS or, with `wholly`, all beyond its private pages.
    """
    status = _read(pid, "status")
    rollup = _read(pid, "smaps_rollup") or _read(pid, "smaps")
    if "Pss" not in rollup:
        return 0
    resident = status.get("VmRSS", 0) - status.get("RssFile", 0)
    if wholly:
        own = rollup.get("Private_Dirty", 0)
    else:  # older kernels do not split PSS
        own = rollup.get("Pss_Anon", rollup["Pss"]) + rollup.get("Pss_Shmem", 0)
    return max(resident - own, 0)


def _sizes(process: psutil.Process) -> _Sizes | None:
    """Read a process's counters, or return None if it has ended, though it may be a zombie."""
    if not psutil.LINUX:
        with contextlib.suppress(psutil.Error):
            if resident := process.memory_info().rss:
                return _Sizes(resident)
        return None
    status = _read(process.pid, "status")
    if "VmRSS" not in status:
        return None
    return _Sizes(
        resident=status["VmRSS"],
        files=status["RssFile"],
        swapped=status["VmSwap"],
        mapped=status["VmSize"],
        writable=status["VmData"],
        peak_resident=status["VmHWM"],
        peak_mapped=status["VmPeak"],
    )


def _read(pid: int, name: str) -> Counter[str]:
    """Return the sizes in /proc/PID/NAME, in bytes, summed by field."""
    sizes: Counter[str] = Counter()
    for field, kib in _SIZE.findall(_contents(f"/proc/{pid}/{name}")):
        sizes[field.decode()] += int(kib) * 1024
    return sizes


def _contents(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""
