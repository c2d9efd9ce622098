"""Reads GPU memory through NVML. A reading that fails is unknown, never zero."""

import ctypes
import itertools
import re
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from tfleak.recording.events import Gpu, GpuLost, GpuSample, NoGpu, UserText

_REASONS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not ask the NVIDIA driver",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA driver and its library do not match",
}
_MAX_WAIT_SECONDS = 0.2  # for the readings of one sample
_MAX_AGE_SECONDS = 10  # an older reading is from a device that is lost, or a driver that hangs
_INVALID_PIDS = (0, 0xFFFFFFFF)
_CUDA_LIBRARY = re.compile(rb"cuda[^/\n]*\.so")

GpuEvent = Gpu | NoGpu | GpuSample | GpuLost


@dataclass
class _Device:
    gpu: Gpu
    handle: Any
    first_used: int | None
    lost: bool = False


class Gpus:
    """Reads NVML on a background thread, and waits at most `_MAX_WAIT_SECONDS` for a reading.

    Without persistence mode, NVML takes 1 to 3 seconds for each card to start. It is started by the
    first call of `sample`, when the job already runs, and the devices are reported later.
    """

    def __init__(self) -> None:
        self._is_installed = _is_nvml_installed()
        self._devices: list[_Device] = []
        self._discovery: threading.Thread | None = None
        self._problem = "the NVIDIA driver lists no device"
        self._is_described = False
        self._reader: threading.Thread | None = None
        self._readings: list[GpuSample | GpuLost] = []
        self._latest: dict[int, GpuSample] = {}  # by index

    def describe(self) -> list[NoGpu]:
        """Return what is known without starting NVML."""
        if self._is_installed:
            return []
        return [NoGpu(_REASONS[pynvml.NVML_ERROR_LIBRARY_NOT_FOUND])]

    def sample(self, time: float, steps: int, pids: Collection[int]) -> list[GpuEvent]:
        """Return the events that are ready, and ask for the next readings."""
        if not self._is_installed:
            return []
        if self._discovery is None:
            self._discovery = threading.Thread(target=self._discover, daemon=True)
            self._discovery.start()
        if self._discovery.is_alive():
            return []

        events: list[GpuEvent] = []
        if not self._is_described:
            self._is_described = True
            events += self._describe_devices(pids)
        is_reading = self._reader is not None and self._reader.is_alive()
        if self._devices and not is_reading:
            # A driver in trouble can take minutes to answer.
            self._reader = threading.Thread(
                target=self._read, args=(time, steps, pids), daemon=True
            )
            self._reader.start()
            self._reader.join(_MAX_WAIT_SECONDS)
        while self._readings:
            events.append(self._readings.pop(0))
        return events

    def latest(self, time: float) -> list[GpuSample | None]:
        """Return each device's last reading, or None if it has no recent one."""
        if not self._is_described:
            return []
        readings = [self._latest.get(device.gpu.index) for device in self._devices]
        oldest = time - _MAX_AGE_SECONDS
        return [reading if reading and reading.time > oldest else None for reading in readings]

    def _discover(self) -> None:
        """Start NVML, and list the GPUs and their MIG instances. It runs on its own thread."""
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self._problem = _REASONS.get(error.value) or f"NVML failed with error {error.value}"
            return
        spare_indices = itertools.count(count)
        for index in range(count):
            handle = _call_or_none(pynvml.nvmlDeviceGetHandleByIndex, index)
            if not handle:
                continue
            instances = _mig_instances(handle)
            # A card that is split by MIG takes privileges to query, and is no device to CUDA.
            for instance in instances:
                self._add(instance, next(spare_indices), part_of=index)
            if not instances:
                self._add(handle, index)

    def _add(self, handle: Any, index: int, part_of: int | None = None) -> None:
        uuid = _call_or_none(pynvml.nvmlDeviceGetUUID, handle)
        memory = _call_or_none(_memory, handle)
        name = _call_or_none(pynvml.nvmlDeviceGetName, handle)
        total, used = (memory.total, memory.used) if memory else (None, None)
        gpu = Gpu(index, name, uuid and UserText(uuid), total, part_of)
        self._devices.append(_Device(gpu, handle, first_used=used))

    def _describe_devices(self, pids: Collection[int]) -> list[Gpu | NoGpu]:
        """Return the devices. Set `used_at_start` only if no process of the job may use CUDA yet.

        Otherwise a device's first reading could include the job's own memory.
        """
        if not self._devices:
            return [NoGpu(self._problem)]
        if not any(_may_use_cuda(pid) for pid in pids):
            for device in self._devices:
                device.gpu.used_at_start = device.first_used
        return [device.gpu for device in self._devices]

    def _read(self, time: float, steps: int, pids: Collection[int]) -> None:
        """Queue a GpuSample for each device, or a GpuLost. It runs on its own thread."""
        for device in self._devices:
            if device.lost:
                continue
            try:
                used = _memory(device.handle).used
            except Exception as error:
                used = None
                device.lost = isinstance(error, pynvml.NVMLError_GpuIsLost)
            index = device.gpu.index
            if device.lost:
                self._readings.append(GpuLost(time, steps, index))
            else:
                job_bytes = _job_bytes(device.handle, pids)
                self._latest[index] = GpuSample(time, steps, index, used, job_bytes)
                self._readings.append(self._latest[index])


def wait_for_nvml() -> None:
    """Start NVML on this thread, however long that takes. Later starts then return at once."""
    _call_or_none(pynvml.nvmlInit)


def _is_nvml_installed() -> bool:
    """Return whether the library loads. Loading it is quick, unlike starting it."""
    if sys.platform == "win32":  # pynvml searches several folders there
        return True
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _may_use_cuda(pid: int) -> bool:
    """Return False only if the process has loaded no CUDA library, and so has no GPU memory."""
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return True
    # A process that has just ended has no mappings left to go by.
    return not maps or _CUDA_LIBRARY.search(maps) is not None


def _mig_instances(handle: Any) -> list[Any]:
    """Return the handles of a card's MIG instances, which are none if MIG is off."""
    mode = _call_or_none(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    instances = []
    for slot in range(_call_or_none(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if instance := _call_or_none(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot):
            instances.append(instance)
    return instances


def _memory(handle: Any) -> Any:
    """Return a device's memory figures, by the newer call if the driver has it.

    That leaves out what the driver reserves, as nvidia-smi does. One run never mixes the two.
    """
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except Exception as error:
        too_old = (
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
        )
        if isinstance(error, pynvml.NVMLError) and error.value not in too_old:
            raise
        return pynvml.nvmlDeviceGetMemoryInfo(handle)


def _job_bytes(handle: Any, pids: Collection[int]) -> int | None:
    """Return the bytes that these processes have on a device, or None if that is unknown.

    In a container NVML may give the host's pids, or zero bytes.
    """
    processes = _call_or_none(_processes, handle) or ()
    # Some 535 drivers write longer entries than pynvml reads, so all but the first are garbled.
    if any(process.pid in _INVALID_PIDS for process in processes):
        return None
    used = [process.usedGpuMemory for process in processes if process.pid in pids]
    return sum(used) if used and all(used) else None


def _processes(handle: Any) -> Any:
    try:
        return pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)
    except pynvml.NVMLError_FunctionNotFound:  # a driver older than 510
        # nvidia-ml-py has this only from 12.550.
        older = getattr(pynvml, "nvmlDeviceGetComputeRunningProcesses_v2", None)
        return older(handle) if older else None


def _call_or_none(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the result of an NVML call, or None if it fails."""
    try:
        return function(*arguments)
    except Exception:  # pynvml also raises errors that are not an NVMLError
        return None
