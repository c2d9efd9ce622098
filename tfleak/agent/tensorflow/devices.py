"""TensorFlow's pools: their sizes, and which GPU each is on."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from typing import Any

from tfleak.agent.heap.classes import module_globals
from tfleak.agent.ledger.library import Ledger
from tfleak.agent.ledger.peaks import PoolReading
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.tensorflow.hooks import find
from tfleak.recording.events import Device, Event, Pool, Sample, UserText
from tfleak.recording.events.holders import POOL_BYTES_PER_INDEX_BYTE

_SMALLEST_CHANGE_OF_MEMORY = 2 << 20


class Devices:
    def __init__(self, ledger: Ledger | None, accounts: Accounts) -> None:
        self._ledger = ledger
        self._accounts = accounts
        self._written: dict[str, Pool] = {}
        self._resident = self._anonymous_then = 0
        self._highest: dict[str, int] = {}
        self._reserved: dict[str, int] = {}  # the most so far, as a pool does not shrink
        self._limits: dict[str, int | None] = {}

    def read(self, sample: Sample) -> list[Event]:
        """Fills in the sample's figures for host pools, and returns the devices' changes."""
        ledger, forked = self._ledger, self._accounts.forked
        readings: list[PoolReading] = []
        if ledger and ledger.hooked:
            readings = ledger.pools.read(ask_pools=not forked)
            self._fill(ledger, sample, readings)
        events: list[Event] = []
        if not forked:
            pools = self._from_ledger(readings)
            pools.update(self._from_statistics(skip=_names_seen(readings)))
            events = self._changed(pools)
        self._add_indexes(sample, readings)
        return events

    @property
    def live_bytes(self) -> int:
        return sum(pool.live for pool in self._written.values())

    def _fill(self, ledger: Ledger, sample: Sample, readings: list[PoolReading]) -> None:
        host = [each for each in readings if _is_in_heap(each) and not each.device]
        # A pool's own figures are there only if it may be older than the ledger.
        in_heap = filter(_is_in_heap, readings)
        sample.pool_size = sum(max(p.heap_bytes, p.reserved) for p in in_heap)
        sample.pool_used = sum(each.in_use or each.live_bytes for each in host)
        sample.pool_peak = sum(max(each.peak_bytes, each.in_use) for each in host)
        pinned = [each for each in readings if not _is_in_heap(each) and not each.device]
        if pinned:
            sample.pinned_used = sum(each.live_bytes for each in pinned)
            sample.pinned_size = sum(max(each.reserved, each.live_bytes) for each in pinned)
        # Asking the kernel takes time for every page, so only when the answer can have changed.
        if abs((sample.anonymous or 0) - self._anonymous_then) >= _SMALLEST_CHANGE_OF_MEMORY:
            self._resident, self._anonymous_then = ledger.pools.resident(), sample.anonymous or 0
        sample.pool_resident = self._resident

    def _add_indexes(self, sample: Sample, readings: list[PoolReading]) -> None:
        """Add the RAM in which TensorFlow's pools keep track of their chunks.

        The index of a pool in RAM counts as a part of that pool. Those of the GPUs' pools and of
        the pinned pool are given apart. The ledger measures them if it sees malloc, one sample
        late. Otherwise they follow from the pools' sizes.
        """
        measured = self._accounts.pool_bookkeeping
        of_heap_pools = measured
        if not all(map(_is_in_heap, readings)):
            of_heap_pools = min(measured, (sample.pool_size or 0) // POOL_BYTES_PER_INDEX_BYTE)
        reserved = (sample.pinned_size or 0) + sum(self._reserved.values())
        index = max(measured - of_heap_pools, reserved // POOL_BYTES_PER_INDEX_BYTE)
        if of_heap_pools:
            sample.pool_resident = (sample.pool_resident or 0) + of_heap_pools
        if of_heap_pools or index:
            sample.pool_size = (sample.pool_size or 0) + of_heap_pools + index
        sample.pool_index = index or None

    def _from_ledger(self, readings: list[PoolReading]) -> dict[str, Pool]:
        pools: dict[str, Pool] = {}
        for reading in readings:
            if not reading.device:
                continue
            # Logical devices of one card have async pools of the same name.
            names = _names_of(reading)
            name = next((each for each in names if each not in pools), names[-1])
            pools[name] = _pool_of(reading, name)
            self._accounts.device_names[reading.device] = name
        return pools

    def _changed(self, pools: dict[str, Pool]) -> list[Event]:
        changed: list[Event] = []
        for name, pool in pools.items():
            if name not in self._written:
                changed.append(_identify(name))
            if pool != self._written.get(name):
                self._written[name] = pool
                self._reserved[name] = max(self._reserved.get(name, 0), _reserved_by(pool))
                changed.append(pool)
        return changed

    def _from_statistics(self, skip: set[str]) -> dict[str, Pool]:
        """For the pools that the ledger does not see."""
        context = _started_context()
        names = " ".join(getattr(context, "_context_devices", None) or ())
        pools = {}
        for name in re.findall(r"/job:localhost\S*device:(GPU:\d+)", names):
            if name in skip or not hasattr(context, "get_memory_info"):
                continue
            try:
                info = context.get_memory_info(name)
            except ValueError:  # its allocator keeps no statistics
                continue
            if name not in self._highest:
                self._limits[name] = _limit_of(context, name)
            # Its peak is of the whole run, so it is news only when it has risen.
            live, highest = int(info["current"]), int(info["peak"])
            peak = highest if highest > self._highest.get(name, 0) else live
            self._highest[name] = highest
            pools[name] = Pool(name, live, peak, limit=self._limits[name])
        return pools


def _is_in_heap(reading: PoolReading) -> bool:
    return bool(reading.heap_bytes) or b"cpu" in reading.name


def _pool_of(reading: PoolReading, name: str) -> Pool:
    live = reading.in_use or reading.live_bytes
    return Pool(
        name,
        live,
        peak=max(reading.peak_bytes, live),
        reserved=reading.reserved or reading.heap_bytes or None,
        limit=reading.limit or None,
        by_holder=True,
        workspace=reading.peak_workspace_bytes or None,
    )


def _names_of(reading: PoolReading) -> list[str]:
    """Return TensorFlow's names for the devices that a GPU's pool may belong to.

    `GPU_N_bfc` has TensorFlow's number, and `gpu_async_N` has CUDA's.
    """
    found = re.match(rb"(GPU|gpu_async)_(\d+)", reading.name)
    if not found:
        return [f"GPU:{reading.device - 1}"]
    number = int(found[2])
    names = []
    if found[1] == b"gpu_async":
        names = [f"GPU:{n}" for n, ordinal in enumerate(_cuda_ordinals()) if ordinal == number]
    return names or [f"GPU:{number}"]


def _names_seen(readings: list[PoolReading]) -> set[str]:
    return {name for reading in readings if reading.device for name in _names_of(reading)}


def _reserved_by(pool: Pool) -> int:
    """Return the size of a GPU's BFC pool, or an estimate where TensorFlow does not give it."""
    if pool.reserved:
        return pool.reserved
    if not pool.limit or not pool.peak:  # CUDA's own pool, or one that has reserved nothing yet
        return 0
    if not _has_memory_growth():
        return pool.limit
    return min(1 << (pool.peak - 1).bit_length(), pool.limit)  # it grows by doubling


def _has_memory_growth() -> bool:
    forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")
    if forced in ("true", "false"):
        return forced == "true"
    return any((getattr(_context(), "_memory_growth_map", None) or {}).values())


def _context() -> Any:
    return module_globals(sys.modules.get("tensorflow.python.eager.context")).get("_context")


def _started_context() -> Any:
    """To ask any other for its memory would start it, and the job could no longer configure it."""
    context = _context()
    return context if getattr(context, "_initialized", False) else None


def _limit_of(context: Any, name: str) -> int | None:
    """CUDA's own pool takes no notice of TensorFlow's limit."""
    listing = sys.modules.get("tensorflow.python.pywrap_tfe")
    limit_at = find("client.pywrap_tf_session", "TF_DeviceListMemoryBytes")
    if not (listing and limit_at) or os.environ.get("TF_GPU_ALLOCATOR") == "cuda_malloc_async":
        return None
    devices = listing.TFE_ContextListDevices(context._context_handle)
    try:
        numbers = range(listing.TF_DeviceListCount(devices))
        own = (n for n in numbers if listing.TF_DeviceListName(devices, n).endswith(f":{name}"))
        return next((int(limit_at(devices, n)) for n in own), None)
    finally:
        listing.TF_DeleteDeviceList(devices)


def _cuda_ordinals() -> list[int]:
    """Return CUDA's number for each of TensorFlow's GPUs, in TensorFlow's order.

    TensorFlow numbers the GPUs that it was told to use. CUDA numbers all those that it can see.
    """
    context = _context()
    logical_devices = getattr(context, "_virtual_device_map", {})
    ordinals = []
    for device in getattr(context, "_visible_device_list", None) or ():
        if device.device_type == "GPU":
            count = len(logical_devices.get(device) or [device])
            ordinals += [int(device.name.rpartition(":")[2])] * count
    return ordinals


def _identify(name: str) -> Device:
    number, ordinals = int(name.partition(":")[2]), _cuda_ordinals()
    ordinal = ordinals[number] if number < len(ordinals) else number
    return Device(name, ordinal, _uuid_of(ordinal))


def _uuid_of(ordinal: int) -> UserText | None:
    try:
        cuda = ctypes.PyDLL("libcuda.so.1", os.RTLD_NOLOAD)  # never loaded or started for our sake
        ask = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    except (OSError, AttributeError):
        return None
    device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or ask(found, device):
        return None
    return UserText(re.sub(r"(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-", found.raw.hex(), count=1))
