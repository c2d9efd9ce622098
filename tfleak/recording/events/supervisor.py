"""Events about the job as the supervisor sees it from outside."""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Thread, UserText

# The default of --min-retained. A bounded holder of less than this is not worth a change.
MIN_RETAINED_BYTES = 75 << 20

# The environment variables that are recorded: those that change where memory goes.
VARIABLES = (
    "LD_PRELOAD", "MALLOC_ARENA_MAX", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_",
    "TCMALLOC_AGGRESSIVE_DECOMMIT", "TCMALLOC_RELEASE_RATE", "MALLOC_CONF",
    "OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "TF_USE_LEGACY_KERAS",
    "TF_ENABLE_ONEDNN_OPTS", "TF_CPU_ALLOCATOR_USE_BFC", "TF_GPU_ALLOCATOR",
    "TF_GPU_HOST_MEM_LIMIT_IN_MB", "TF_FORCE_GPU_ALLOW_GROWTH",
    "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER",
)  # fmt: skip


@dataclass
class Launch:
    """Describes how, where and under which memory limit the job was started."""

    command: List[UserText]
    directory: UserText
    tfleak_version: str
    platform: str
    cpus: Optional[int]
    limit_bytes: Optional[int]
    limit_source: Optional[str]  # cgroup, RAM, Slurm or ulimit -v
    min_retained_bytes: int
    ledger: bool = True
    usable_cpus: Optional[int] = None
    environment: Dict[str, UserText] = field(default_factory=dict)
    changes: List[UserText] = field(default_factory=list)  # from --try
    origin: Optional[str] = None  # see origin.py
    available_bytes: Optional[int] = None  # the machine's available RAM, whatever the limit
    host: Optional[UserText] = None
    rank: Optional[int] = None
    ranks: Optional[int] = None
    attached: Optional[int] = None  # the pid of a job that was already running
    # These two are recorded so that a report made on another machine can hide them too.
    home: Optional[UserText] = None
    user: Optional[UserText] = None
    free_bytes: Optional[int] = None  # the part of available_bytes that is not cache
    # The limits of another machine, by which the job is to be judged.
    given_limit_bytes: Optional[int] = None
    given_gpu_limit_bytes: Optional[int] = None
    injected_after: Optional[float] = None  # the job's age in seconds, when the agent was put in
    # The length and checksum of each secret in the job's environment. See secrets.py.
    secret_checksums: List[List[int]] = field(default_factory=list)
    # Where other ranks may live under the same limit: a name that is the same for all of those on
    # this host, and how many they are if the launcher says.
    shared_limit: Optional[str] = None
    ranks_on_node: Optional[int] = None

    @property
    def judged_limit_bytes(self) -> Optional[int]:
        return self.given_limit_bytes or self.limit_bytes


@dataclass
class TreeSample:
    """The memory of the job's whole process tree, and its highest since the last sample."""

    time: float
    steps: int
    bytes: int
    peak_bytes: int
    processes: int
    file_bytes: Optional[int] = None  # the part of `bytes` that the kernel can drop
    swap_bytes: Optional[int] = None
    address_bytes: Optional[int] = None  # under `ulimit -v`: the most that one member has mapped
    # While no agent is in the job: all members' address space, and its private, writable part.
    mapped_bytes: Optional[int] = None
    writable_bytes: Optional[int] = None


@dataclass
class CgroupSample:
    """The use of the cgroup that limits the job, at the time of the TreeSample before it."""

    anonymous: int
    shared: int
    files: int


@dataclass
class Gpu:
    """One GPU or MIG instance, as NVML lists it."""

    index: int
    name: Optional[str]
    uuid: Optional[UserText]
    total_bytes: Optional[int]
    part_of: Optional[int] = None  # a MIG instance's card. Its own index is then tfleak's
    used_at_start: Optional[int] = None


@dataclass
class GpuSample:
    """The memory in use on one Gpu, by everyone and by the job's own processes."""

    time: float
    steps: int
    index: int
    device_bytes: Optional[int]
    process_bytes: Optional[int]


@dataclass
class GpuLost:
    """The driver can no longer reach this Gpu, so it has no further samples."""

    time: float
    steps: int
    index: int


@dataclass
class NoGpu:
    """Says why no GPU can be measured."""

    reason: str


@dataclass
class Frozen:
    """One call in this process has held the GIL since `since`, so its agent is silent."""

    pid: int
    since: float
    threads: List[Thread]


@dataclass
class Ended:
    """Says when and how the job ended, or why tfleak stopped watching it."""

    time: float
    end: str  # exited, signal, oom-killed, interrupted or limit
    exit_code: Optional[int]  # unknown for a job that tfleak did not start
    signal: Optional[str] = None
    limit: Optional[str] = None  # steps, seconds, memory or forecast
    oom_kill: bool = False  # the kernel killed some process for memory
