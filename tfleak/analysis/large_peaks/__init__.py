"""Finds memory that is a large share of a job's peak, although it does not grow with the steps.

A peak can be over between two samples, so it is in no account, and no rule sees it. Each is offered
to the arbiter as a candidate, which becomes a finding unless another fault explains it.

    moment         what was live at the peak, and what the job's steps usually hold
    known_causes   the peaks whose cause the recording proves
    backlogs       memory that built up while a loop ran, and drained before it ended
    intermediates  many like tensors that were alive at once
    unexplained    any other line that is far above the job's step and its data
"""

from collections.abc import Sequence

from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.arbiter.peaks import LargePeak
from tfleak.analysis.large_peaks import backlogs, intermediates, known_causes, unexplained
from tfleak.analysis.large_peaks.moment import Moment
from tfleak.report import Kind, Run

# The cause and the fix of each kind, for docs/causes.md.
KINDS = {
    Kind.PREDICT_OUTPUTS: (
        "`predict` keeps every batch's output, and then joins them.",
        "`predict_on_batch` in a loop.",
    ),
    Kind.SUMMARY_HISTOGRAM: (
        "A TensorBoard histogram makes one float64 for each value and bucket.",
        "`histogram_freq=0`, or a histogram of a sample.",
    ),
    Kind.UNROLLED_LOOP: (
        "A Python loop is unrolled into the graph while a function is traced.",
        "Loop over `tf.range` or the dataset itself.",
    ),
    Kind.BACKLOG: (
        "A line's results build up in front of a slower loop, and drain before it ends.",
        "Bound the queue, or hand out the work a few items at a time.",
    ),
    Kind.MANY_INTERMEDIATES: (
        "Many like tensors that no layer made are alive at once, as under a gradient tape.",
        "Keep the loop off the tape, or work through it in parts.",
    ),
    Kind.LARGE_PEAK: (
        "One line has much of the peak, and it is neither the job's step nor its data.",
        "None is known. The report gives the tensors, and the function that made them.",
    ),
}


def find(judgements: Sequence[Judgement], run: Run) -> list[LargePeak]:
    """Return the large peaks of each memory space, those with a known cause first."""
    candidates = []
    for judgement in judgements:
        if judgement.breakdown.space.has_lines:
            moment = Moment(judgement.breakdown, run)
            candidates += known_causes.find(moment)
            candidates += backlogs.find(moment)
            candidates += intermediates.find(moment)
            candidates += unexplained.find(moment)
    return candidates


__all__ = ["KINDS", "find"]
