"""AUTOTUNE takes its budget from the machine's free RAM, and knows nothing of the job's limit."""

from collections.abc import Iterator
from itertools import islice

from tfleak.analysis.model.job import Job
from tfleak.analysis.model.stages import Pipeline, Usage
from tfleak.analysis.policy import Policy
from tfleak.recording.events import AUTOTUNE
from tfleak.report.words import round_down, size

_SHARE_OF_FREE_RAM = (
    0.5  # kRamBudgetShare in TensorFlow's model.h. Its cache does not count as free
)


def over_budget(job: Job) -> Iterator[str]:
    launch = job.launch
    if not (launch and launch.available_bytes and launch.limit_bytes):
        return
    free = launch.free_bytes or launch.available_bytes  # an older recording has only the latter
    budget, limit = free * _SHARE_OF_FREE_RAM, launch.limit_bytes
    for space in job.hosts.values() if budget > limit else ():
        for usage in islice(
            (u for each in space.pipelines for u in _tuned(each, limit, job.policy)), 1
        ):
            fix = "Give it a number in place of AUTOTUNE."
            if option := space.process.api.name("ram_budget"):
                fix = (
                    f"Cap it with `options.{option} = {round_down(limit / 4):_}` in a"
                    " `tf.data.Options()`, and `dataset.with_options(options)`."
                )
            yield (
                f"AUTOTUNE in {space.process.mention(usage.node)} may use half of the machine's"
                f" free RAM, {size(budget)}, which is more than the {size(limit)} limit. {fix}"
            )


def _tuned(pipeline: Pipeline, limit: int, policy: Policy) -> Iterator[Usage]:
    arguments = [usage.node.arguments for usage in pipeline.usages]
    if any(a.get("autotune") == 0 or 0 < (a.get("ram_budget") or 0) <= limit for a in arguments):
        return
    for usage, given in zip(pipeline.usages, arguments, strict=True):
        is_tuned = AUTOTUNE in (given.get("buffer_size"), given.get("num_parallel_calls"))
        # TensorFlow adds a tuned prefetch to nearly every pipeline, and it is usually small.
        matters = not usage.stage.added_by_tensorflow or usage.peak >= policy.minor / 2 * limit
        if is_tuned and matters and usage.node.op != "Shuffle":
            yield usage
