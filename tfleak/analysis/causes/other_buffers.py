"""Any other stage that holds a lot: readers, parallel stages, windows, batches."""

from collections.abc import Iterator

from tfleak.analysis.arithmetic import BATCHES, INTERLEAVES, MAPS, READERS
from tfleak.analysis.causes._holders import large, retained
from tfleak.analysis.process import Process
from tfleak.analysis.report import Finding
from tfleak.analysis.words import size

# By op: the finding's kind, what the stage keeps, and the fix.
_STAGES = {
    READERS: (
        "read-buffer",
        "Each open file is read through a buffer of its own.",
        "Pass a smaller `buffer_size` (it is in bytes; `1 << 20` is enough for a local disk), or "
        "read fewer files at once.",
    ),
    MAPS: (
        "parallel-buffer",
        "It keeps an input and a result for each call that runs in parallel.",
        "Pass a small fixed `num_parallel_calls`, or map before `batch`, while elements are small.",
    ),
    (*INTERLEAVES, "FlatMap"): (
        "interleave-buffer",
        "It keeps each input that it has open, and the elements read ahead from it.",
        "Lower `cycle_length`, `block_length` or `num_parallel_calls`, or make each input smaller.",
    ),
    ("Window", "GroupByWindow"): (
        "window-buffer",
        "It keeps the elements of every window or bucket until that has been filled and read.",
        "Use smaller windows, or fewer keys or buckets; or group before the elements get large.",
    ),
    BATCHES: (
        "batch-buffer",
        "It collects a whole batch of elements before it joins them.",
        "Use a smaller batch, or batch while the elements are still small.",
    ),
}
_ANY = (
    "stage-buffer",
    "It keeps the elements that it has taken in.",
    "Lower this stage's size arguments, or place it where the elements are smaller.",
)


def find(process: Process) -> Iterator[Finding]:
    for usage in large(process, None):
        kind, keeps, fix = next(
            (text for ops, text in _STAGES.items() if usage.node.op in ops), _ANY
        )
        evidence = [keeps]
        buffer_size = usage.node.arguments.get("buffer_size")
        if usage.node.op in READERS and buffer_size:
            evidence.append(f"`buffer_size` is {size(buffer_size)}.")
        yield retained(process, usage, kind, evidence, fix)
