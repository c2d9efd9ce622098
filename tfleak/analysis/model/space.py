"""A memory space is a memory that a process can fill: the host's RAM, or one GPU's pool."""

from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.model.devices import DevicePool
from tfleak.analysis.model.lines import LineUsage, find_lines
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Pipeline, StageUsage, find_pipelines, find_usages


@dataclass(frozen=True, eq=False)
class MemorySpace:
    """One process's RAM or, if `pool` is set, its pool on one GPU, with its lines and stages."""

    process: Process
    pool: DevicePool | None = None

    @property
    def device(self) -> str:
        """Return the device's name as the recording has it."""
        return self.pool.name if self.pool else "host"

    @property
    def limit(self) -> int | None:
        launch = self.process.launch
        if not self.pool:
            return launch.judged_limit_bytes if launch else None
        if launch and launch.given_gpu_limit_bytes:
            return launch.given_gpu_limit_bytes
        return self.pool.limit

    @cached_property
    def lines(self) -> list[LineUsage]:
        process = self.process
        return find_lines(process.timeline, self.device, {} if self.pool else process.inherited)

    @cached_property
    def line_by_id(self) -> dict[int, LineUsage]:
        return {line.id: line for line in self.lines}

    @cached_property
    def has_lines(self) -> bool:
        """Return whether allocations in this space were attributed to lines of code."""
        if self.lines:
            return True
        if self.pool and not self.pool.states[-1].by_holder:
            return False
        return any(sample.line_bytes is not None for sample in self.process.timeline.samples)

    @cached_property
    def stages(self) -> dict[int, StageUsage]:
        """Map each stage id to its usage. `Breakdown.stages` has the final estimates."""
        process = self.process
        is_measured = self.pool.states[-1].by_holder if self.pool else process.has_ledger
        version = process.tensorflow.version if process.tensorflow else ""
        return find_usages(
            process.timeline, process.exact_sizes, self.device, is_measured, self.has_lines, version
        )

    @cached_property
    def pipelines(self) -> list[Pipeline]:
        return find_pipelines(self.process.topology, self.stages, self.process.locations)

    @cached_property
    def pipeline_of(self) -> dict[int, str]:
        """Map each stage id to the name of its pipeline."""
        return {
            usage.stage.id: pipeline.label
            for pipeline in self.pipelines
            for usage in pipeline.usages
        }
