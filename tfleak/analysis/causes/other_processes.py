"""Growth in child processes that are not watched from inside, such as data-loading workers."""

from collections.abc import Iterator

from tfleak.analysis.process import Process
from tfleak.analysis.report import Finding
from tfleak.analysis.thresholds import MIN_RETAINED
from tfleak.analysis.words import size


def find(process: Process) -> Iterator[Finding]:
    rise = process.leak(process.others) if any(process.others) else None
    # Only their resident memory is known, which also creeps as they touch inherited pages.
    if rise is None or rise.trend.total < MIN_RETAINED:
        return
    yield process.leak_finding(
        rise,
        None,
        kind="child-processes",
        summary="memory grows in the job's child processes",
        evidence=[
            f"Their resident memory rose by {size(rise.trend.total)}, with shared pages counted "
            "once, and was still rising."
        ],
        fix=(
            "Run once with the workers turned off (in Keras, `use_multiprocessing=False`). Their "
            "code then runs in the main process, where tfleak can name the line."
        ),
    )
