"""Measures TensorFlow's memory pools, and finds out which GPU each one is on.

The ledger measures the pools that it has hooked. For the others, the eager context is asked:
https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/context.py
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from typing import Any

from tfleak.agent.ledger.library import Ledger
from tfleak.agent.ledger.peaks import PoolReading
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Device, Event, Pool, Sample, UserText
from tfleak.recording.events.holders import POOL_BYTES_PER_INDEX_BYTE

# Counting the pools' resident pages is slow, so it waits until the process has changed this much.
_CHANGE_TO_RECOUNT = 2 << 20


class Devices:
    """Reads TensorFlow's pools at each sample, in RAM and on each GPU."""

    def __init__(self, ledger: Ledger | None, accounts: Accounts) -> None:
        self._ledger = ledger
        self._accounts = accounts
        self._written: dict[str, Pool] = {}
        self._resident = 0
        self._anonymous_at_last_count = 0
        self._highest: dict[str, int] = {}  # the peak that the context last gave
        self._reserved: dict[str, int] = {}  # the most so far, as a pool does not shrink
        self._limits: dict[str, int | None] = {}

    def read(self, sample: Sample) -> list[Event]:
        """Fill in the sample's figures for host pools, and return events for changed GPU pools."""
        ledger, forked = self._ledger, self._accounts.forked
        readings: list[PoolReading] = []
        if ledger and ledger.hooked:
            readings = ledger.pools.read(ask_pools=not forked)
            self._fill_host_pools(ledger, sample, readings)
        events: list[Event] = []
        if not forked:
            pools = self._register_ledger_pools(readings)
            pools.update(self._poll_context_pools(skip=_measured_devices(readings)))
            events = self._record_changes(pools)
        # This needs the host pools' sizes in the sample, and `_reserved` from `_record_changes`.
        self._add_bookkeeping(sample, readings)
        return events

    @property
    def live_bytes(self) -> int:
        """The bytes in use on all GPUs, as of the last sample."""
        return sum(pool.live for pool in self._written.values())

    def _fill_host_pools(self, ledger: Ledger, sample: Sample, readings: list[PoolReading]) -> None:
        """Set the sample's figures for the pools inside malloc's heap, and for pinned memory."""
        in_heap = [pool for pool in readings if _is_in_heap(pool)]
        host = [pool for pool in in_heap if not pool.device]
        # `reserved` and `in_use` are a pool's own figures. They are set only if the pool may be
        # older than the ledger.
        sample.pool_size = sum(max(pool.heap_bytes, pool.reserved) for pool in in_heap)
        sample.pool_used = sum(_used_bytes(pool) for pool in host)
        sample.pool_peak = sum(max(pool.peak_bytes, pool.in_use) for pool in host)
        pinned = [pool for pool in readings if not _is_in_heap(pool) and not pool.device]
        if pinned:
            sample.pinned_used = sum(pool.live_bytes for pool in pinned)
            sample.pinned_size = sum(max(pool.reserved, pool.live_bytes) for pool in pinned)
        anonymous = sample.anonymous or 0
        if abs(anonymous - self._anonymous_at_last_count) >= _CHANGE_TO_RECOUNT:
            self._resident = ledger.pools.resident()
            self._anonymous_at_last_count = anonymous
        sample.pool_resident = self._resident

    def _add_bookkeeping(self, sample: Sample, readings: list[PoolReading]) -> None:
        """Add the RAM in which TensorFlow's pools keep track of their chunks.

        The bookkeeping of a pool in malloc's heap counts as a part of that pool. That of the GPUs'
        pools and of the pinned pool also goes in `Sample.pool_index`. The ledger measures the total
        if it sees malloc, one sample late. Otherwise it is estimated from the pools' sizes.
        """
        measured_total = self._accounts.pool_bookkeeping
        for_heap_pools = measured_total
        if not all(map(_is_in_heap, readings)):
            # The total covers other pools too, so the heap's get only what their size explains.
            expected = (sample.pool_size or 0) // POOL_BYTES_PER_INDEX_BYTE
            for_heap_pools = min(measured_total, expected)

        other_pools_size = (sample.pinned_size or 0) + sum(self._reserved.values())
        estimated_for_others = other_pools_size // POOL_BYTES_PER_INDEX_BYTE
        for_other_pools = max(measured_total - for_heap_pools, estimated_for_others)

        if for_heap_pools:
            sample.pool_resident = (sample.pool_resident or 0) + for_heap_pools
        if for_heap_pools or for_other_pools:
            sample.pool_size = (sample.pool_size or 0) + for_heap_pools + for_other_pools
        sample.pool_index = for_other_pools or None

    def _register_ledger_pools(self, readings: list[PoolReading]) -> dict[str, Pool]:
        """Return the GPU pools that the ledger measures, and tell the accounts each GPU's name."""
        pools: dict[str, Pool] = {}
        for reading in readings:
            if not reading.device:
                continue
            # Logical devices of one card have async pools of the same name.
            names = _device_names(reading)
            name = next((name for name in names if name not in pools), names[-1])
            pools[name] = _pool_event(reading, name)
            self._accounts.device_names[reading.device] = name
        return pools

    def _record_changes(self, pools: dict[str, Pool]) -> list[Event]:
        """Remember each pool's figures, and return events for the new and the changed pools."""
        changed: list[Event] = []
        for name, pool in pools.items():
            if name not in self._written:
                changed.append(_device_event(name))
            if pool != self._written.get(name):
                self._written[name] = pool
                self._reserved[name] = max(self._reserved.get(name, 0), _reserved_by(pool))
                changed.append(pool)
        return changed

    def _poll_context_pools(self, skip: set[str]) -> dict[str, Pool]:
        """Return the GPU pools that are not in `skip`, from TensorFlow's own statistics."""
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
            # Its peak is that of the whole run, so it belongs to this sample only if it has risen.
            live, highest = int(info["current"]), int(info["peak"])
            peak = highest if highest > self._highest.get(name, 0) else live
            self._highest[name] = highest
            pools[name] = Pool(name, live, peak, limit=self._limits[name])
        return pools


def _is_in_heap(reading: PoolReading) -> bool:
    return bool(reading.heap_bytes) or b"cpu" in reading.name


def _used_bytes(reading: PoolReading) -> int:
    """Return the pool's own figure, or the ledger's count where that is 0, which means unknown."""
    return int(reading.in_use or reading.live_bytes)


def _pool_event(reading: PoolReading, name: str) -> Pool:
    live = _used_bytes(reading)
    return Pool(
        name,
        live,
        peak=max(reading.peak_bytes, live),
        reserved=reading.reserved or reading.heap_bytes or None,
        limit=reading.limit or None,
        by_holder=True,
        workspace=reading.peak_workspace_bytes or None,
    )


def _device_names(reading: PoolReading) -> list[str]:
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


def _measured_devices(readings: list[PoolReading]) -> set[str]:
    names: set[str] = set()
    for reading in readings:
        if reading.device:
            names.update(_device_names(reading))
    return names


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
    growth_by_device = getattr(hooks.eager_context(), "_memory_growth_map", None) or {}
    return any(growth_by_device.values())


def _started_context() -> Any:
    """Return the eager context if the job has initialized it, and otherwise None.

    Asking for its memory would initialize it, after which the job could no longer configure it.
    """
    context = hooks.eager_context()
    return context if getattr(context, "_initialized", False) else None


def _limit_of(context: Any, name: str) -> int | None:
    """Return the most that TensorFlow will allocate on a GPU, or None if that is unknown."""
    if os.environ.get("TF_GPU_ALLOCATOR") == "cuda_malloc_async":
        return None  # CUDA's own pool takes no notice of TensorFlow's limit
    c_api = sys.modules.get("tensorflow.python.pywrap_tfe")
    memory_bytes = hooks.find("client.pywrap_tf_session", "TF_DeviceListMemoryBytes")
    if not (c_api and memory_bytes):
        return None
    devices = c_api.TFE_ContextListDevices(context._context_handle)
    try:
        for number in range(c_api.TF_DeviceListCount(devices)):
            if c_api.TF_DeviceListName(devices, number).endswith(f":{name}"):
                return int(memory_bytes(devices, number))
        return None
    finally:
        c_api.TF_DeleteDeviceList(devices)


def _cuda_ordinals() -> list[int]:
    """Return CUDA's number for each of TensorFlow's GPUs, in TensorFlow's order.

    TensorFlow numbers the GPUs that it was told to use. CUDA numbers all those that it can see.
    """
    context = hooks.eager_context()
    logical_devices = getattr(context, "_virtual_device_map", {})
    ordinals = []
    for device in getattr(context, "_visible_device_list", None) or ():
        if device.device_type == "GPU":
            count = len(logical_devices.get(device) or [device])
            ordinals += [int(device.name.rpartition(":")[2])] * count
    return ordinals


def _device_event(name: str) -> Device:
    number = int(name.partition(":")[2])
    ordinals = _cuda_ordinals()
    ordinal = ordinals[number] if number < len(ordinals) else number
    return Device(name, ordinal, _uuid_of(ordinal))


def _uuid_of(ordinal: int) -> UserText | None:
    """Ask CUDA's driver for a GPU's UUID, if the job has loaded the driver."""
    try:
        cuda = ctypes.PyDLL("libcuda.so.1", os.RTLD_NOLOAD)
        get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    except (OSError, AttributeError):
        return None
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal) != 0 or get_uuid(uuid, device) != 0:
        return None
    return UserText(re.sub(r"(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-", uuid.raw.hex(), count=1))
