"""GPU memory, through NVML. A reading that fails is unknown, never zero."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import pynvml

from tfleak.recording.events import Gpu, GpuSample, NoGpu, UserText

_REASONS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not ask the NVIDIA driver",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA driver and its library do not match",
}


class Gpus:
    def __init__(self) -> None:
        self._handles: dict[int, Any] = {}
        self._problem = "the NVIDIA driver lists no device"
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self._problem = _REASONS.get(error.value) or f"NVML failed with error {error.value}"
            return
        for index in range(count):
            with contextlib.suppress(pynvml.NVMLError):
                self._handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)

    def describe(self) -> list[Gpu | NoGpu]:
        found: list[Gpu | NoGpu] = []
        for index, handle in self._handles.items():
            uuid = _ask(pynvml.nvmlDeviceGetUUID, handle)
            memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            name = _ask(pynvml.nvmlDeviceGetName, handle)
            found.append(Gpu(index, name, uuid and UserText(uuid), memory and memory.total))
        return found or [NoGpu(self._problem)]

    def sample(self, time: float, steps: int, pids: Collection[int]) -> list[GpuSample]:
        samples = []
        for index, handle in self._handles.items():
            memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            samples.append(
                GpuSample(time, steps, index, memory and memory.used, _share(handle, pids))
            )
        return samples


def _share(handle: Any, pids: Collection[int]) -> int | None:
    """In a container NVML may give the host's pids, or zero bytes. Both mean unknown."""
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    if processes is None:  # pynvml does not fall back by itself on a driver older than 510
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses_v2, handle)
    used = [process.usedGpuMemory for process in processes or () if process.pid in pids]
    return sum(used) if used and all(used) else None


def _ask(question: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return question(handle)
    except Exception:  # pynvml also raises errors that are not an NVMLError
        return None
