"""Finds TensorFlow's memory pools on GPUs, and which of NVML's GPUs each is on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.model.timeline import Timeline
from tfleak.recording.events import Device, Gpu, GpuSample, Pool

_ON_DEMAND_SHARE = 0.75  # a pool that begins below this share of its limit grows on demand


@dataclass(frozen=True)
class NvmlReadings:
    """The GPUs that NVML listed, and its readings of them."""

    gpus: list[Gpu]
    readings: dict[int, list[GpuSample]]  # by index
    is_attached: bool = False  # the job was running before the first reading

    def taken_by_others(self, gpu: Gpu) -> int | None:
        """Return the bytes that other processes have on the GPU, or None if that is unknown.

        Where NVML does not give the job's share, this is what the GPU held before the job used it.
        """
        for reading in reversed(self.readings[gpu.index]):
            if reading.device_bytes and reading.process_bytes:
                return max(reading.device_bytes - reading.process_bytes, 0)
        return None if self.is_attached else gpu.used_at_start


@dataclass(frozen=True, eq=False)
class DevicePool:
    """The pool from which TensorFlow allocates one process's tensors on one GPU."""

    name: str  # TensorFlow's
    gpu: Gpu | None  # NVML's, if it is known which
    states: Sequence[Pool]  # at each sample

    @property
    def label(self) -> str:
        return f"gpu:{physical_index(self.gpu)}" if self.gpu else "gpu"

    @cached_property
    def peak(self) -> int:
        return max(state.peak for state in self.states)

    @cached_property
    def peak_workspace(self) -> int:
        """Return the most optional workspace that cuDNN had. It is not a part of `peak`."""
        return max(state.workspace or 0 for state in self.states)

    @property
    def limit(self) -> int | None:
        if self.states[-1].limit:
            return self.states[-1].limit
        return self.gpu.total_bytes if self.gpu else None

    @property
    def grows_on_demand(self) -> bool:
        """Whether the pool began well below its limit. By default it takes all at once."""
        first = next((state.reserved for state in self.states if state.reserved), None)
        return bool(first and self.limit and first < _ON_DEMAND_SHARE * self.limit)


def physical_index(gpu: Gpu) -> int:
    """Return the index of the physical GPU, of which `gpu` may be a MIG instance."""
    return gpu.index if gpu.part_of is None else gpu.part_of


def find_pools(
    timeline: Timeline, nvml: NvmlReadings, environment: Mapping[str, str]
) -> list[DevicePool]:
    """Return a pool for each GPU that a process used, with its state at every sample."""
    changes: dict[str, dict[int, Pool]] = defaultdict(dict)
    for at, state in timeline.indexed(Pool):
        changes[state.device][at] = state
    for at, sample in enumerate(timeline.samples):  # format 1 had the live bytes in its samples
        for name, live in (sample.device_used or {}).items():
            if name.startswith("GPU_"):
                device = f"GPU:{name.split('_')[1]}"
                changes[device][at] = Pool(device, live, live)
    devices = {device.name: device for device in timeline.all(Device)}
    pools = []
    for name, changed in changes.items():
        states = [changed.get(0, Pool(name, 0, 0))]
        for at in range(1, len(timeline.samples)):
            states.append(changed.get(at, states[-1]))
        gpu = _gpu_of(devices.get(name), len(changes), nvml, environment)
        pools.append(DevicePool(name, gpu, states))
    return pools


def visible_gpus(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu] | None:
    """Return the GPUs that CUDA can see, in its order, or None if that cannot be known."""
    # CUDA puts the fastest first, unless it is told not to or they are all alike.
    alike = len({gpu.name for gpu in gpus}) == 1 and all(gpu.part_of is None for gpu in gpus)
    in_order = alike or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return gpus if in_order else None
    found = []
    for entry in (word.strip() for word in environment["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal() and not in_order:
            return None
        if entry.isdecimal():
            matches = [gpu for gpu in gpus if physical_index(gpu) == int(entry)]
        else:
            named = entry.startswith(("GPU-", "MIG-"))
            matches = [gpu for gpu in gpus if named and (gpu.uuid or "").startswith(entry)]
        if len(matches) != 1:  # CUDA ignores all from the first invalid entry on
            break
        found += matches
    return found


def _gpu_of(
    device: Device | None, pools: int, nvml: NvmlReadings, environment: Mapping[str, str]
) -> Gpu | None:
    """Return NVML's GPU for one of TensorFlow's devices, if it can be known which that is."""
    gpus = nvml.gpus
    if device and device.uuid:
        return next((gpu for gpu in gpus if (gpu.uuid or "").endswith(device.uuid)), None)
    used = [
        gpu for gpu in gpus if any(reading.process_bytes for reading in nvml.readings[gpu.index])
    ]
    if len(gpus) == 1:
        return gpus[0]
    if pools == 1 and len(used) == 1:
        return used[0]
    order = visible_gpus(gpus, environment) or []
    return order[device.ordinal] if device and device.ordinal < len(order) else None
